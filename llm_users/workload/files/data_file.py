"""What traces and prompt files share: reading records, and warning of those skipped or corrected."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

from llm_users.datatypes.untyped import UserData
from llm_users.text.decoding import TextFile
from llm_users.text.safe import one_line
from llm_users.workload.job import Job

T = TypeVar("T")

Entry = tuple[int, int, Any]
"""A record before it is parsed: its place among the records, its first line, and its content."""

Fields = UserData
"""A record's values, by `field_name`."""

CHECKED_RECORDS = 5000
"""A bad record among the first is an error, before any load. A later one must not end a long run."""
_MOST_UNUSED = 30
_LIKE_AN_OUTPUT_LENGTH = re.compile(r"^(?!input|prompt|total).*(tokens|len|length)$")


class BadRecord(Exception):
    """A record that is wrong. The message gives the cause and the fix."""


class Ambiguous(BadRecord):
    """The file's numbers or dates can be read in two ways. Skipping the record would not help."""


class Unusable(Exception):
    """A well-formed record that holds no request. The message completes "skipped 3 records ..."."""


class Records(Protocol):
    """A table, or JSON."""

    dots_may_group: bool
    """Whether `1.234` could mean 1234, as in a spreadsheet with decimal commas."""

    def names(self) -> tuple[int, list[str]]:
        """The line of the header or the first record, and its names as they are written."""

    def entries(self) -> Iterator[Entry]:
        """The records, each still to be parsed, so that skipping one is cheap."""

    def record(self, entry: Entry) -> UserData:
        """The values, by their names as they are written."""


def shown(value: Any) -> str:
    return f"`{one_line(str(value), 40)}`"


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """A column's or a key's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", written[:100]).casefold().replace("μ", "u"))


def as_key(value: Any) -> str:
    """An id that links records, normalised, as a spreadsheet may save 7 as 7.0."""
    return unicodedata.normalize("NFC", str(value)).strip().removesuffix(".0")


def to_fields(record: UserData) -> Fields:
    return dict(zip(map(field_name, record), record.values(), strict=True))


def take(fields: Fields, *names: str, blank: bool = False) -> Any:
    """Remove and give the first of these that has a value. What stays in `fields` was not used."""
    for name in names:
        if _has_value(fields.get(name)) or (blank and isinstance(fields.get(name), str)):
            return fields.pop(name)
    return None


def untaken(record: UserData, fields: Fields) -> list[str]:
    """The written names of the values that are still in `fields`."""
    return [name for name in record if _has_value(fields.get(field_name(name)))] if fields else []


def _has_value(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


class DataFile:
    """A trace or a prompt file, which gives jobs."""

    has_times = False
    """Whether its jobs have a recorded start."""
    has_pauses = False
    """Whether it holds conversations with recorded pauses."""
    has_short_answers = False
    """Whether many of its requests would take their output length from an answer of a word or two."""
    has_models = False
    """Whether its requests name their models."""
    template_tokens = 0
    """Set by the caller to what the server will add to a prompt. Lengths that include it are cut by it."""

    def __init__(self, path: str | Path) -> None:
        self._file = TextFile(path)
        self.path = self._file.path
        self.pause: Callable[[], None] = lambda: None
        """Called for each record, so that a thread that reads the file can let others run."""
        self.unused: dict[str, str] = {}
        """The fields that were not used: each `field_name`, as it was first written."""
        self._notes: list[str] = []
        self._counts: dict[str, tuple[int, int, str]] = {}

    def __iter__(self) -> Iterator[Job]:
        """Reads the file anew."""
        raise NotImplementedError

    @property
    def warnings(self) -> list[str]:
        """What has been skipped or put right in the part of the file that was read so far."""
        notes = list(self._notes)
        for what, (count, _, first) in self._counts.copy().items():  # Another thread may be reading.
            records = "1 record" if count == 1 else f"{count:,} records"
            where = first if count == 1 else f"the first at {first}"
            notes.append(f"{what.replace('#', records)} ({where})")
        if unused := self.unused.copy():
            verb = "are" if len(unused) > 1 else "is"
            notes.append(f"{', '.join(map(shown, unused.values()))} {verb} not used")
            if any(map(_LIKE_AN_OUTPUT_LENGTH.match, unused)):
                notes[-1] += "; if one is the reply's length, name it output_tokens"
        return [*self._file.warnings, *(f"{self.path.name}: {note}." for note in notes)]

    def _note_unused(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.unused) < _MOST_UNUSED:
                self.unused.setdefault(field_name(name), name)

    def _count(self, what: str, entry: Entry, detail: str = "") -> None:
        """Count a record once, however often the file is read. `what` has a # for "3 records"."""
        place, line, _ = entry
        count, last, first = self._counts.get(what, (0, -1, f"line {line}{detail}"))
        if place > last:
            self._counts[what] = (count + 1, place, first)

    def _sample(self, entries: Iterable[Entry], parse: Callable[[Entry], T]) -> Iterator[T]:
        """A first pass, as a later row may be the first to show how numbers and dates are spelt."""
        for entry in islice(entries, CHECKED_RECORDS):
            with suppress(BadRecord, Unusable):
                yield parse(entry)

    def _parse_all(self, entries: Iterable[Entry], parse: Callable[[Entry], T]) -> Iterator[T]:
        for entry in entries:
            self.pause()
            try:
                parsed = parse(entry)
            except Unusable as why:
                self._count(f"skipped # {why}", entry)
            except BadRecord as cause:
                if entry[0] < CHECKED_RECORDS or isinstance(cause, Ambiguous):
                    raise self._file.error(entry[1], cause) from None
                self._count("skipped # that could not be read", entry, f": {cause}")
            else:
                yield parsed
