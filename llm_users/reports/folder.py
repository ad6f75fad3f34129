"""Writing a results folder. Nothing is overwritten, and no file is ever seen half written."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from itertools import count
from pathlib import Path

import msgspec

from llm_users.config import Config, dump_config
from llm_users.errors import InputError
from llm_users.metrics import Tally
from llm_users.metrics.histogram import Json
from llm_users.reports import stored
from llm_users.reports.stored import decode_records, encode_records, load, read_records
from llm_users.run_info import RunInfo

__all__ = [
    "ResultsFolder", "decode_records", "encode_records", "export", "json_text", "load", "read_records",
    "write_whole",
]  # fmt: skip


def json_text(content: Json) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_whole(path: Path, text: str, *, sync: bool = True) -> None:
    """Replace `path` in one step, or raise OSError and leave it as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(text.encode(errors="replace"))
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def export(*wanted: tuple[str | None, Callable[[], str]]) -> bool:
    """Write each text for which the user named a file. True if one went to standard output, named `-`."""
    names = [name for name, _ in wanted if name is not None]
    if len(set(names)) < len(names):
        raise InputError("two formats would go to the same place. Give each a FILE of its own.")
    for name, render in wanted:
        if name == "-":
            sys.stdout.buffer.write(render().encode(errors="replace"))
        elif name is not None:
            try:
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_bytes(render().encode(errors="replace"))
            except OSError as error:
                raise InputError(f"cannot write {name}: {error.strerror}. Choose another path.") from None
    return "-" in names


class ResultsFolder:
    """A write that fails, as on a full disk, never stops a run: it sets `problem`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None
        self._written = self._unwritten = 0
        self._files: dict[Path, FileIO] = {}

    @classmethod
    def create(cls, out: str | Path | None, config: Config) -> "ResultsFolder":
        """Claim `out` if it is new or empty, else `out-2`, `out-3` and so on."""
        first = Path(out).expanduser() if out else Path("results", time.strftime("%Y-%m-%d_%H-%M-%S"))
        if first.name in ("", ".."):
            first = first.resolve()
        text, numbers = dump_config(config), count(2)
        path = first
        try:
            while not cls._claim(path):
                path = Path(f"{first}-{next(numbers)}")
            write_whole(path / stored.CONFIG, text, sync=False)
        except OSError as error:
            raise InputError(
                f"cannot write results to {path}: {error.strerror}. Name another folder with --out "
                "(under locust, --llm-out)."
            ) from None
        folder = cls(path)
        folder.append(b"")  # Opened now, as the load may use up every file descriptor.
        return folder

    @staticmethod
    def _claim(path: Path) -> bool:
        try:
            path.mkdir(parents=True, exist_ok=True)
            # A mounted volume is as good as empty.
            if any(entry.name != "lost+found" for entry in path.iterdir()):
                return False
            (path / stored.REQUESTS).touch(exist_ok=False)  # Of two runs that start at once, one wins.
        except FileExistsError:
            if not path.parent.is_dir():
                raise
            return False
        return True

    def _attempt(self, name: str, write: Callable[[Path], None]) -> bool:
        try:
            write(self.path / name)
        except OSError as error:
            self.problem = f"Could not write {self.path / name}: {error.strerror}."
            return False
        return True

    def _replace(self, name: str, text: str, *, sync: bool = True) -> bool:
        return self._attempt(name, lambda path: write_whole(path, text, sync=sync))

    def save_run(self, run: RunInfo) -> None:
        if self._unwritten:
            run = msgspec.structs.replace(run, status="incomplete")
        # No fsync: this is called on the loop that reads tokens.
        self._replace(
            stored.RUN, json_text(msgspec.to_builtins(run) | {"records": self._written}), sync=False
        )

    def append(self, lines: bytes) -> None:
        if self._attempt(stored.REQUESTS, lambda path: self._extend(path, lines)):
            self._written += lines.count(b"\n")
        else:
            self._unwritten += lines.count(b"\n")

    def append_server(self, sample: Json) -> None:
        self._attempt(stored.SERVER, lambda path: self._extend(path, msgspec.json.encode(sample) + b"\n"))

    def _extend(self, path: Path, lines: bytes) -> None:
        """All of `lines` or none, so that the file is still sound if there is room again later."""
        if path not in self._files:
            self._files[path] = path.open("ab", buffering=0)
        file, rest = self._files[path], memoryview(lines)
        size = file.seek(0, os.SEEK_END)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with suppress(OSError):
                file.truncate(size)
            raise

    def finish(self, tally: Tally, search: Json | None = None) -> Json:
        """Write run.json and the reports, and return the summary."""
        while self._files:
            with suppress(OSError):
                self._files.popitem()[1].close()
        if self._unwritten:
            tally.run.warnings.append(
                f"{self.problem} {stored.REQUESTS} lacks {self._unwritten:,} records, "
                "and so will any report that is built again from it."
            )
        self.save_run(tally.run)
        if search is not None:
            self._replace(stored.SEARCH, json_text(search))
        return self.write_reports(tally, search)

    def write_reports(self, tally: Tally, search: Json | None) -> Json:
        from llm_users.reports.html import render

        summary = tally.summary()
        written = self._replace(stored.SUMMARY, json_text(summary))
        config, server = dump_config(tally.config), stored.read_server_samples(self.path)
        written &= self._replace(stored.REPORT, render(summary, tally.charts(), config, server, search))
        if not written:
            summary["warnings"].append(
                f"{self.problem} Put that right, then run: llm-users report {self.path}"
            )
        return summary
