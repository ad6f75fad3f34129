"""The stored runs, as the web UI lists them, and the pages that are made from them."""

import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from gevent import subprocess
from gevent.lock import Semaphore

from llm_users.errors import InputError
from llm_users.limits import STORED_RUNS
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.summary import Summary
from llm_users.plugin.system import yield_to_loop
from llm_users.reports.folder.files import REPORT, SEARCH, SUMMARY
from llm_users.reports.folder.stored import Store
from llm_users.reports.text import headline
from llm_users.reports.text.headline import Badge
from llm_users.text.wording import host_of, moment, number

_PAGE_SECONDS = 120
_LONGEST_HOLD = 0.002
"""Seconds of reading after which a run's tokens get their turn."""
_QUIET_SECONDS = 20
"""A run writes to its folder every few seconds, so one that is quiet for this long has died."""
_ONE_AT_A_TIME = Semaphore()


class Row(NamedTuple):
    name: str
    start: float
    badge: Badge
    verdict: str
    whole: bool = False
    """Whether its summary can be read. Otherwise it has none of the facts below."""
    label: str = ""
    model: str = ""
    host: str = ""
    load: str = ""

    @property
    def link(self) -> str:
        return link_of(self.name)

    @property
    def began(self) -> str:
        return moment(self.start) if self.start else ""


def link_of(name: str) -> str:
    return f"./llm/runs/{quote(name, errors='replace')}"


def _load_of(summary: Summary, search: SearchResult | None) -> str:
    if search:
        return f"a search over {search.capacity.over}"
    stages = summary.stages
    return f"{stages[0].load} to {stages[-1].load}" if summary.sweep and stages else summary.load


def sizes(store: Store, name: str) -> dict[str, str]:
    """Each file's size, in words."""
    found = {file: stat.st_size for file, stat in store.files(name).items() if stat.st_size}
    return {
        file: f"{number(size / 1e6)} MB" if size >= 1e6 else f"{max(round(size / 1e3), 1)} kB"
        for file, size in found.items()
    }


class RunList:
    """Reads a summary again only when its file has changed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, tuple[object, Row]] = {}

    def rows(self) -> list[Row]:
        """The newest first."""
        known, rested = {}, time.monotonic()
        for name in islice(self._store.names(), STORED_RUNS):
            known[name] = self._read(name)
            if time.monotonic() - rested > _LONGEST_HOLD:
                yield_to_loop()
                rested = time.monotonic()
        self._known = known
        return sorted((row for _, row in known.values()), key=lambda row: -row.start)

    def _read(self, name: str) -> tuple[object, Row]:
        stamp, written = None, 0.0
        try:
            files = self._store.files(name)
            stamp = [
                (files[each].st_mtime_ns, files[each].st_size) for each in (SUMMARY, SEARCH) if each in files
            ]
            written = max((stat.st_mtime for stat in files.values()), default=0.0)
            if not stamp and abs(time.time() - written) < _QUIET_SECONDS:
                return None, Row(name, written, Badge("RUNNING", ""), "It is under way.")
            if stamp and name in self._known and self._known[name][0] == stamp:
                return self._known[name]
            _, summary, _, search = self._store.read(name)
        except InputError as error:
            return None, Row(name, written, Badge("DAMAGED", "warn"), str(error))
        return stamp, Row(
            name,
            summary.start,
            headline.badge(summary, search),
            (search or summary).verdict,
            whole=True,
            label=summary.label or "",
            model=summary.target.model or "",
            host=", ".join(map(host_of, summary.target.urls)),
            load=_load_of(summary, search),
        )


def page_of(words: Sequence[str], folder: Path) -> bytes:
    """The page of an `llm-users` command, made in another process so that no token waits for it."""
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "page.html")
        # -P keeps a folder of results from standing in for a package.
        command = [sys.executable, "-P", "-m", "llm_users", *words, "--html", str(page)]
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, timeout=_PAGE_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"That took over {_PAGE_SECONDS} s. Use llm-users {words[0]}.") from None
        if not page.is_file():
            raise InputError(done.stderr.strip()[-1000:])
        return page.read_bytes()


def as_argument(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def missing_report(store: Store, name: str) -> bytes:
    """Made from links to the run's files, as opening a run must not change its folder."""
    with tempfile.TemporaryDirectory() as scratch:
        files = store.files(name).keys() - {REPORT}
        (copy := Path(scratch, name)).mkdir(parents=True)
        for file in files:
            (copy / file).symlink_to(store.root.absolute() / name / file)
        return page_of(["report", as_argument(name)], Path(scratch))
