"""The names of a results folder's files, and how any file is read and written."""

import codecs
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from llm_users.errors import InputError
from llm_users.limits import MIB
from llm_users.text.decoding import TextFile

CONFIG = "config.yaml"
RUN = "run.json"
REQUESTS = "requests.jsonl"
FLOWS = "flows.jsonl"
TEXTS = "texts.jsonl"
SERVER = "server.jsonl"
GPUS = "gpus.jsonl"
SUMMARY = "summary.json"
SEARCH = "search.json"
REPORT = "report.html"
TUNE = "tune.json"
BYPASS = ".bypass"
"""In a folder that was taken because the one asked for was in use. It holds the Unix time of that."""
DATA = (SUMMARY, SEARCH, REQUESTS, FLOWS, TEXTS, SERVER, GPUS, RUN, CONFIG)

_BLOCK = 1 << 16
_LONGEST_LINE = 64 * MIB
_NOT_UTF8 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b")


def read_lines(path: Path) -> Iterator[bytes]:
    """As bytes, since a crash may have torn the last line in the middle of a character."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(_NOT_UTF8):
                yield from map(str.encode, TextFile(path).lines())
                return
            while lines := file.read(_BLOCK) + file.readline(_LONGEST_LINE):
                for line in lines.splitlines():
                    yield line.removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def to_builtins(content: object) -> object:
    """What `json` can write. NumPy's float passes for `float` in a type check, but msgspec refuses it."""
    return msgspec.to_builtins(content, enc_hook=np.generic.item)


def json_text(content: object) -> str:
    return json.dumps(to_builtins(content), indent=2, allow_nan=False) + "\n"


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
