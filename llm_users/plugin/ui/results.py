"""The results folders of this process: listing them, handing out their files, and comparing them."""

import sys
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TypedDict

from gevent import subprocess
from gevent.lock import Semaphore

from llm_users.errors import InputError
from llm_users.reports.folder.files import DATA, REPORT
from llm_users.reports.folder.load import read_search, stored_summary
from llm_users.reports.text import headline
from llm_users.text.wording import number

_COMPARE_SECONDS = 120
_ONE_AT_A_TIME = Semaphore()


def files(folder: Path) -> dict[str, str]:
    """Each file's size, in words. No other file is handed out, whatever else the folder holds."""
    sizes = {name: (folder / name).stat().st_size for name in (REPORT, *DATA) if (folder / name).is_file()}
    return {name: _size(size) for name, size in sizes.items() if size}


def _size(size: int) -> str:
    return f"{number(size / 1e6)} MB" if size >= 1e6 else f"{max(round(size / 1e3), 1)} kB"


class Row(TypedDict):
    """What the list of runs shows for a run that has ended."""

    name: str
    facts: str
    verdict: str
    tone: str
    files: dict[str, str]


@cache
def row(folder: Path) -> Row:
    try:
        summary, search = stored_summary(folder), read_search(folder)
    except InputError:
        summary = None
    if summary is None:
        verdict = "Its summary cannot be read."
        return {"name": folder.name, "facts": "", "verdict": verdict, "tone": "warn", "files": files(folder)}
    began = datetime.fromtimestamp(summary.start, UTC).strftime("%H:%M:%S UTC")
    return {
        "name": summary.label or folder.name,
        "facts": f"{began} · {summary.target.api} · {'a search' if search else summary.load}",
        "verdict": (search or summary).verdict,
        "tone": headline.badge(summary, search).tone,
        "files": files(folder),
    }


def comparison(command: str, folders: Sequence[Path]) -> bytes:
    """The page of `llm-users report` or `compare`, made in another process so that no token waits for it."""
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "page.html")
        words = [sys.executable, "-m", "llm_users", command, *map(Path.absolute, folders), "--html", page]
        try:
            done = subprocess.run(
                words, capture_output=True, text=True, timeout=_COMPARE_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"That took over {_COMPARE_SECONDS} s. Use `llm-users {command}`.") from None
        if not page.is_file():
            raise InputError(done.stderr.strip()[-1000:])
        return page.read_bytes()
