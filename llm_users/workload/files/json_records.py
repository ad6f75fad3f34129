"""JSON records, read one at a time: a line each, an array of any size, or indented one after another."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any

import msgspec

from llm_users.datatypes.untyped import UserData
from llm_users.limits import MIB, PROMPT_BYTES
from llm_users.text.decoding import TextFile
from llm_users.workload.files.data_file import CHECKED_RECORDS, BadRecord, Entry, Unusable, shown

_COMMENTS = r"(?:\s*+(?:#|//|```)[^\n]*+\n)*+\s*+"
_ARRAY = re.compile(
    _COMMENTS + r'(\{\s*"(?:prompts|data|requests|records|rows|items)"\s*:\s*)?\[(?=' + _COMMENTS + r'[{"\]])'
)
_OBJECT = re.compile(_COMMENTS + r'\{\s*["}]')
_INDENTED = re.compile(r'\s*\{[ \t]*\n|\s*\{[^\n]*[,\[{][ \t]*\n\s+["{]')
_BETWEEN = re.compile(r"(?:[\s,]++|(?:#|//|```)[^\n]*+)*+")
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
_LAST_COMMA = re.compile(r",\s*[\]}]")
_CUT = "it may have been cut short, so copy it again"


def _without_repeats(pairs: list[tuple[str, Any]]) -> UserData:
    record = dict(pairs)
    for key, value in pairs if len(record) < len(pairs) else ():
        if record[key] is not value and record[key] != value:
            raise BadRecord(f"the key {shown(key)} is given twice; keep one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


class JsonRecords:
    dots_may_group = False

    def __init__(self, file: TextFile, may_be_torn: bool = False) -> None:
        """With `may_be_torn`, a last line that a killed writer left unfinished is skipped."""
        self._file = file
        self._may_be_torn = may_be_torn
        self._last_line = 0
        self.start = next((chunk for chunk in file.chunks() if chunk.strip()), "")
        self._by_line = not (_ARRAY.match(self.start) or _INDENTED.match(self.start))
        self.starts_like_json = bool(_ARRAY.match(self.start) or _OBJECT.match(self.start))

    def entries(self) -> Iterator[Entry]:
        return self.lines() if self._by_line else self._values()

    def names(self) -> tuple[int, list[str]]:
        for entry in islice(self.entries(), CHECKED_RECORDS):
            try:
                with suppress(Unusable):
                    if record := self.record(entry):
                        return entry[1], list(record)
            except BadRecord as cause:
                raise self._file.error(entry[1], cause) from None
        return 1, []

    def record(self, entry: Entry) -> UserData:
        match value := self._decode_line(*entry) if self._by_line else entry[2]:
            case dict():
                return value
            case str():
                return {"prompt": value}
            case [dict(), *_]:
                return {"messages": value}
            case None:
                raise Unusable("with nothing but null")
        raise BadRecord(f"the record is {shown(value)}; write it as a JSON object")

    def _decode_line(self, place: int, line: int, text: str) -> Any:
        if place >= CHECKED_RECORDS:
            with suppress(ValueError, RecursionError):  # The slower decoder below accepts more.
                return msgspec.json.decode(text)
        try:
            return _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            if self._may_be_torn and line == self._last_line and place and not text.endswith("}"):
                raise Unusable("cut short at the end of the file") from None
            raise BadRecord(f"{_not_json(error)}; write one whole JSON object on each line") from None

    def lines(self) -> Iterator[Entry]:
        places, held = count(), None
        for number, line in enumerate(self._file.lines(), 1):
            if (text := line.strip().rstrip(",")) and not text.startswith(("#", "//", "```")):
                if held:
                    yield held
                held = (next(places), number, text)
        if held:
            self._last_line = held[1]
            yield held

    def _values(self) -> Iterator[Entry]:
        """Holds little more than one record of the text, whatever its lines are like."""
        chunks, places = self._file.chunks(), count()
        text, at, line = _read_more("", chunks, len(self.start)), 0, 1
        if opening := _ARRAY.match(text):
            at, line = opening.end(), 1 + opening[0].count("\n")
        closed = False
        while True:
            start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            here = line + text.count("\n", at, start)
            try:
                if opening and not closed and text.startswith("]", start):
                    if opening[1]:  # The array is in an object, whose other keys hold no records.
                        return
                    at, line, closed = start + 1, here, True
                    continue
                value, end = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(text) - 16 or _ends_in_a_string(text, start, error.pos)
                if unfinished and len(text) - at > PROMPT_BYTES:
                    cause = f"a record is over {PROMPT_BYTES // MIB} MiB; shorten it"
                    raise self._file.error(here, cause) from None
                if unfinished and len(longer := _read_more(text[at:], chunks)) > len(text) - at:
                    text, at = longer, 0
                    continue
                if start < len(text):
                    cause = f"{_not_json(error)}; {_CUT if unfinished else 'put that right'}"
                    raise self._file.error(line + text.count("\n", at, error.pos), cause) from None
                if opening and not closed:
                    raise self._file.error(here, f"the file ends before its closing ]; {_CUT}") from None
                return
            except (ValueError, RecursionError, BadRecord) as error:
                cause = str(error) if isinstance(error, BadRecord) else _not_json(error)
                raise self._file.error(here, cause) from None
            if closed:
                raise self._file.error(
                    here, "text follows the JSON; join the records in one array, or use JSONL"
                )
            yield next(places), here, value
            at, line = end, here + text.count("\n", start, end)


def _read_more(text: str, chunks: Iterator[str], least: int = 0) -> str:
    """Doubles the text, so that a long record is parsed only a few times."""
    parts, wanted = [text], max(least, min(len(text), PROMPT_BYTES - len(text)))
    for chunk in chunks:
        parts.append(chunk)
        if (wanted := wanted - len(chunk)) < 0:
            break
    return "".join(parts)


def _ends_in_a_string(text: str, record_start: int, error_at: int) -> bool:
    """Whether the decoder stopped at a key or a value whose closing quote is not in the text."""
    may_begin_here = text[record_start:error_at].rstrip()[-1:] in ("", "{", "[", ",", ":")
    return may_begin_here and _OPEN_STRING.match(text, error_at) is not None


def _not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "this JSON is nested too deeply, or holds too long a number"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
    # Python 3.13 points at the comma, and earlier versions at the bracket.
    if _LAST_COMMA.match(error.doc, error.pos) or (before.endswith(",") and after in ("]", "}")):
        return "JSON allows no comma before a closing bracket"
    if after == "'":
        return "JSON takes double quotes, not single ones"
    return f"this is not valid JSON ({error.msg.removesuffix(' at').lower()} at column {error.colno})"
