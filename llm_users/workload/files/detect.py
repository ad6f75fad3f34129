"""Tells the kind of a file by its content, and reads a folder of recorded conversations as one."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from llm_users.config import TraceWindow
from llm_users.datatypes.api import Api
from llm_users.errors import InputError
from llm_users.text.decoding import TextFile
from llm_users.workload.files.data_file import DataFile
from llm_users.workload.files.json_records import JsonRecords
from llm_users.workload.files.message_log import MessageLog
from llm_users.workload.files.prompts import PromptFile
from llm_users.workload.files.traces import TraceFile
from llm_users.workload.files.weka import WekaFile
from llm_users.workload.job import Job

_Conversations = WekaFile | MessageLog

_FILES_CHECKED = 20
"""A bad file among the first is an error, before any load. A later one must not end a long run."""
_FILES_WARNED_OF = 5


def read_prompts(path: str | Path, api: Api | None = None) -> DataFile:
    """Refuses what `api` cannot take."""
    return _checked(_conversations(path, None, api)) or PromptFile(path, api)


def read_trace(
    path: str | Path, window: TraceWindow | None = None, block_size: int | None = None, api: Api | None = None
) -> DataFile:
    if api and api.takes == "audio":
        raise InputError(
            f"{api.name} takes audio, which a trace does not have; use workload.audio or `file`",
            key="workload.audio",
        )
    if Path(path).is_dir():
        return _Folder(path, lambda file: _conversations(file, block_size, api))
    return _checked(_conversations(path, block_size, api)) or TraceFile(path, window, block_size)


def refuse_pipe(path: str | Path) -> None:
    with suppress(OSError):  # Reading it will say why.
        if Path(path).is_fifo() or Path(path).is_char_device():
            raise InputError(f"{path} is a pipe or a device, and cannot be read twice; save it to a file")


def _checked(file: _Conversations | None) -> DataFile | None:
    if file:
        file.check()
    return file


def _conversations(path: str | Path, block_size: int | None, api: Api | None) -> _Conversations | None:
    """A file of recorded conversations, if it is one."""
    refuse_pipe(path)
    records = JsonRecords(TextFile(path))
    keys = set(re.findall(r'(?<!\\)"(\w+)"\s*:', records.start)) if records.starts_like_json else set()
    found: _Conversations
    if "requests" in keys and keys & {"in", "hash_id_scope", "block_size"} and "input_length" not in keys:
        found = WekaFile(path, block_size)
    elif keys & {"conversation_id", "role"} and {"conversation_id", "role"} <= set(records.names()[1]):
        found = MessageLog(path, api)
    else:
        return None
    if api and api.takes != "prompt":
        raise InputError(f"{path} holds recorded conversations, which {api.name} cannot take; use a chat API")
    return found


class _Folder(DataFile):
    """Its JSON files, those of the folders in it too, in the order of their names."""

    has_pauses = True

    def __init__(self, path: str | Path, read: Callable[[Path], _Conversations | None]) -> None:
        super().__init__(path)
        self._read = read
        self._paths = sorted(
            each
            for each in self.path.rglob("*")
            if TextFile(each).named_json
            and not any(part.startswith(".") for part in each.relative_to(self.path).parts)
        )
        self._warned: dict[Path, list[str]] = {}
        if not self._paths:
            raise InputError(
                f"{path} holds no .json or .jsonl file; name a trace, or a folder of conversations"
            )
        for each in self._paths[:_FILES_CHECKED]:
            self._open(each).check()

    @property
    def warnings(self) -> list[str]:
        warned = list(self._warned.copy().values())
        found = [*super().warnings, *(each for warnings in warned[:_FILES_WARNED_OF] for each in warnings)]
        more = len(warned) - _FILES_WARNED_OF
        return [*found, f"{self.path.name}: {more:,} more files have warnings."] if more > 0 else found

    def __iter__(self) -> Iterator[Job]:
        for place, path in enumerate(self._paths):
            try:
                file = self._open(path)
                file.pause, file.unused = self.pause, self.unused
                yield from file
            except InputError as error:
                if place < _FILES_CHECKED:
                    raise
                self._warned[path] = [f"Skipped a file, as {error}."]
                continue
            file.unused = {}  # The folder names them, once.
            if warnings := file.warnings:
                self._warned[path] = warnings

    def _open(self, path: Path) -> _Conversations:
        if file := self._read(path):
            return file
        raise InputError(
            f"{path} is neither Weka's nor MLPerf's conversations; move it out, or name one file"
        )
