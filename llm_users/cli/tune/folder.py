"""A tune's folder. Each run has a results folder in it, with a note once the run has finished."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from llm_users.config import load_config
from llm_users.errors import InputError
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.tune.cells import Run
from llm_users.reports.folder import files, load

FINISHED, SERVER_LOG = "finished.json", "server.log"
_LOCK_WAIT = 10.0
"""A tune that was killed holds its folder until its server has ended."""


class _Finished(msgspec.Struct):
    status: int
    failure: str | None
    ready_timeout: float


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Makes the folder if need be. Gives the file descriptor that holds the lock."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / files.TUNE).is_file() and any(entry.name != "lost+found" for entry in folder.iterdir()):
        raise InputError(f"{folder} holds other files, and no {files.TUNE}. Name a new folder with --out.")
    lock, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LOCK_WAIT
    try:
        while not _try_lock(lock):
            if time.monotonic() > deadline:
                raise InputError(f"another tune is using {folder}. Let it end, or name another with --out.")
            time.sleep(0.1)
        yield lock
    finally:
        os.close(lock)


def _try_lock(lock: int) -> bool:
    with suppress(OSError):  # Some network file systems have no locks.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def read_result(folder: Path) -> Result | None:
    """None if the run left no whole summary."""
    with suppress(InputError):
        if summary := load.stored_summary(folder):
            config = load_config(folder / files.CONFIG, any_api=True)
            return Result(folder.name, summary, config, load.read_search(folder))
    return None


def mark_finished(folder: Path, run: Run, ready_timeout: float) -> None:
    files.write_whole(folder / FINISHED, files.json_text(_Finished(run.status, run.failure, ready_timeout)))


def finished_run(folder: Path, ready_timeout: float) -> Run | None:
    """None if it did not finish, its results have since been lost, or its server now has longer to start."""
    try:
        note = msgspec.json.decode(b"".join(files.read_lines(folder / FINISHED)), type=_Finished)
    except (InputError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    result = read_result(folder)
    stands = result or (note.failure and ready_timeout <= note.ready_timeout)
    return Run(folder.name, note.status, note.failure, result) if stands else None
