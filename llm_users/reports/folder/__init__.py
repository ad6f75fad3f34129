"""The results folder. This module has its records as lines of JSON; `write` and `load` have the rest."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import astuple

from llm_users.datatypes.record import Flow, Record
from llm_users.errors import InputError
from llm_users.reports.folder.files import FLOWS, REQUESTS, read_lines
from llm_users.text.safe import one_line

T = TypeVar("T")

_BATCH = 500
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_LARGEST = 1e11

_FIELDS = msgspec.structs.fields(Record)[: Record.__struct_fields__.index("text")]
_ALWAYS = Record.__struct_fields__[: Record.__struct_fields__.index("hung") + 1]
_Line = msgspec.defstruct(
    "Line",
    [field.name if field.name in _ALWAYS else (field.name, object, field.default) for field in _FIELDS],
    omit_defaults=True,
    gc=False,
)
"""Every line has the fields up to `hung`. The later ones are rare, and written only where set."""

_amounts = attrgetter(
    *("start", "ttft_ms", "tpot_ms", "e2e_ms", "idle_ms", "turn", "stage"),
    *("input_tokens", "output_tokens", "requested_tokens", "measured_tokens"),
)
_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(Record, strict=False)
_flow_decoder = msgspec.json.Decoder(Flow, strict=False)


def encode_records(records: Sequence[Record]) -> bytes:
    """JSON lines, without the replies' text."""
    return _encoder.encode_lines([_Line(*astuple(record)[: len(_FIELDS)]) for record in records])


def _check(amounts: Iterable[float | None]) -> None:
    for amount in filter(None, amounts):
        if not 0 < amount < _LARGEST:
            raise msgspec.ValidationError(f"{amount} is no possible time or count")


def _records(lines: Sequence[bytes]) -> list[Record]:
    records = list(map(_decoder.decode, lines))
    _check(chain.from_iterable(map(_amounts, records)))
    if any(len(record.gaps) % 2 or record.gaps.endswith(b"\xff\xff") for record in records):
        raise msgspec.ValidationError("`gaps` is cut short")
    return records


def _flows(lines: Sequence[bytes]) -> list[Flow]:
    flows = list(map(_flow_decoder.decode, lines))
    _check(amount for flow in flows for amount in (flow.start, flow.flow_ms, flow.stage))
    return flows


def _looks_torn(line: bytes) -> bool:
    """A crash leaves the start of a line, or zeros. A line that is whole but wrong is not that."""
    if not line.lstrip().startswith((b"{", b"\0")):
        return False
    if not line.rstrip(b" ,").endswith(b"}"):
        return True
    try:  # It may have been cut inside a string, just after a brace.
        msgspec.json.decode(line + b'"}')
    except _UNREADABLE:
        return False
    return True


def _read(
    path: Path, decode: Callable[[Sequence[bytes]], list[T]], what: str, torn: list[int] | None
) -> Iterator[list[T]]:
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())

    def singly(some: Iterator[tuple[int, bytes]]) -> Iterator[T]:
        for number, line in some:
            try:
                yield from decode([line])
            except _UNREADABLE as error:
                wrong = isinstance(error, msgspec.ValidationError) or not _looks_torn(line)
                if wrong or any(some) or any(lines):
                    raise InputError(
                        f"{path}, line {number} is not the record of a {what}: {one_line(str(error))}. "
                        "Restore the file, or delete that line."
                    ) from None
                if torn is not None:
                    torn.append(number)

    while some := list(islice(lines, _BATCH)):
        try:
            batch = decode([line for _, line in some])
        except _UNREADABLE:
            batch = list(singly(iter(some)))
        if batch:
            yield batch


def read_records(path: str | Path, torn: list[int] | None = None) -> Iterator[list[Record]]:
    """Batches from requests.jsonl or its folder. The number of a torn last line goes into `torn`."""
    return _read(Path(path) / REQUESTS if Path(path).is_dir() else Path(path), _records, "request", torn)


def read_flows(folder: Path, torn: list[int] | None = None) -> Iterator[list[Flow]]:
    return _read(folder / FLOWS, _flows, "flow", torn) if (folder / FLOWS).is_file() else iter(())


def mark_hung(path: Path, is_hung: Callable[[Record], bool]) -> None:
    """Only the end of a run tells what hung. `true ` is as long as `false`, so no line has to move."""
    with path.open("r+b") as file:
        for line in iter(file.readline, b""):
            # Quotes inside a string are escaped, so these match nothing but the fields.
            if b'"status":"cut_off"' in line and is_hung(_decoder.decode(line)):
                file.seek(-len(line), os.SEEK_CUR)
                file.write(line.replace(b'"hung":false', b'"hung":true '))
