"""JSON records, read one at a time: a line each, an array of any size, or indented one after another."""

import json
import re
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import msgspec

from llm_users.decoding import TextFile
from llm_users.errors import InputError
from llm_users.limits import MIB, PROMPT_BYTES
from llm_users.workload.files.reader import (
    CHECKED_RECORDS,
    BadRecord,
    Entry,
    Fields,
    Unusable,
    shown,
    to_fields,
)

_COMMENTS = r"(?:\s*+(?:#|//|```)[^\n]*+\n)*+\s*+"
_ARRAY = re.compile(
    _COMMENTS + r'(\{\s*"(?:prompts|data|requests|records|rows|items)"\s*:\s*)?\[(?=' + _COMMENTS + r'[{"\]])'
)
_OBJECT = re.compile(_COMMENTS + r'\{\s*["}]')
_INDENTED = re.compile(r'\s*\{[ \t]*\n|\s*\{[^\n]*[,\[{][ \t]*\n\s+["{]')
_BETWEEN = re.compile(r"(?:[\s,]++|(?:#|//|```)[^\n]*+\n)*+")


class _Torn(str):
    """The last line of a file, which a writer that was killed may have left unfinished."""

    __slots__ = ()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if record[key] is not value and record[key] != value:
                raise BadRecord(f"the key {shown(key)} is given twice; keep one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


class JsonRecords:
    dots_may_group = False

    def __init__(self, file: TextFile, may_be_torn: bool = False) -> None:
        self._file = file
        self._may_be_torn = may_be_torn
        start = next((chunk for chunk in file.chunks() if chunk.strip()), "")
        self._by_line = not (_ARRAY.match(start) or _INDENTED.match(start))
        self.looks_right = bool(_ARRAY.match(start) or _OBJECT.match(start))

    def entries(self) -> Iterator[Entry]:
        return self._lines() if self._by_line else _Stream(self._file).entries()

    def names(self) -> tuple[int, list[str]]:
        for entry in islice(self.entries(), CHECKED_RECORDS):
            try:
                if record := self._record(entry):
                    return entry[1], list(record)
            except BadRecord as cause:
                raise InputError(f"{self._file.path}, line {entry[1]}: {cause}") from None
            except Unusable:
                continue
        return 1, []

    def fields(self, entry: Entry) -> Fields:
        return to_fields(self._record(entry))

    def _record(self, entry: Entry) -> dict[str, Any]:
        match value := self._value(entry):
            case dict():
                return value
            case str():
                return {"prompt": value}
            case [dict(), *_]:
                return {"messages": value}
            case None:
                raise Unusable("with nothing but null")
        raise BadRecord(f"the record is {shown(value)}; write it as a JSON object")

    def _value(self, entry: Entry) -> Any:
        place, _, content = entry
        if not self._by_line:
            return content
        if place >= CHECKED_RECORDS:
            try:
                return msgspec.json.decode(content)
            except (ValueError, TypeError, RecursionError):
                pass  # The slower decoder forgives more, and explains the rest.
        try:
            return _DECODER.decode(content)
        except (ValueError, RecursionError) as error:
            if isinstance(content, _Torn) and place and not content.endswith("}"):
                raise Unusable("cut short at the end of the file") from None
            raise BadRecord(f"{_not_json(error)}; write one whole JSON object on each line") from None

    def _lines(self) -> Iterator[Entry]:
        places = count()
        held = None
        for number, line in enumerate(self._file.lines(), 1):
            if (text := line.strip().rstrip(",")) and not text.startswith(("#", "//", "```")):
                if held:
                    yield held
                held = (next(places), number, text)
        if held:
            yield (held[0], held[1], _Torn(held[2])) if self._may_be_torn else held


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
        if "trailing comma" in error.msg or (before.endswith(",") and after in ("]", "}")):
            return "JSON allows no comma before a closing bracket"
        if after == "'":
            return "JSON takes double quotes, not single ones"
        return f"this is not valid JSON ({error.msg.removesuffix(' at').lower()} at column {error.colno})"
    return "this JSON is nested too deeply, or holds too long a number"


class _Stream:
    """Holds little more than one record of a JSON text, whatever its lines are like."""

    def __init__(self, file: TextFile) -> None:
        self._path = file.path
        self._chunks = file.chunks()
        self._text = ""
        self._at = 0
        self._line = 1

    def entries(self) -> Iterator[Entry]:
        self._peek()
        self._read_more()
        opening = _ARRAY.match(self._text, self._at)
        if opening:
            self._move_to(opening.end())
        for place in count():
            if self._peek() in ("]", ""):
                break
            yield place, self._line, self._value()
        if opening and not self._peek():
            raise self._error(
                "the file ends before its closing ]; it may have been cut short, so copy it again"
            )
        self._at += bool(opening)
        if self._peek() and not (opening and opening[1]):
            raise self._error("text follows the end of the JSON; join the records in one array, or use JSONL")

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {cause}")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Double what is held, so that a long record is parsed only a few times."""
        parts = [self._text[self._at :]]
        added = 0
        for chunk in self._chunks:
            parts.append(chunk)
            if (added := added + len(chunk)) > min(len(parts[0]), PROMPT_BYTES - len(parts[0])):
                break
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0

    def _peek(self) -> str:
        """The first character after any spaces, commas and comments; none at the end."""
        while True:
            between = _BETWEEN.match(self._text, self._at)
            self._move_to(between.end() if between else self._at)
            first = self._text[self._at : self._at + 1]
            # A comment may go on in the next chunk.
            whole = first and (first not in "#/`" or "\n" in self._text[self._at :])
            if whole or not self._read_more():
                return first

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if unfinished and len(self._text) - self._at > PROMPT_BYTES:
                    raise self._error(
                        f"a record is over {PROMPT_BYTES // MIB} MiB, the limit; shorten it"
                    ) from None
                if not (unfinished and self._read_more()):
                    self._move_to(error.pos)
                    fix = "it may have been cut short, so copy it again" if unfinished else "put that right"
                    raise self._error(f"{_not_json(error)}; {fix}") from None
            except (ValueError, RecursionError) as error:
                raise self._error(f"{_not_json(error)}; remove the record") from None
            except BadRecord as cause:
                raise self._error(str(cause)) from None
            else:
                self._move_to(end)
                return value
