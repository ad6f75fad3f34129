"""One way to read a file's records, be it a table or JSON."""

from collections.abc import Callable, Iterator
from typing import Protocol

from llm_users.decoding import TextFile
from llm_users.workload.files.json_records import JsonRecords
from llm_users.workload.files.reader import Entry, Fields
from llm_users.workload.files.tables import find_table


class Records(Protocol):
    dots_may_group: bool
    """Whether `1.234` could be a thousand and more, as in a spreadsheet with decimal commas."""

    def names(self) -> tuple[int, list[str]]:
        """The line of the header or the first record, and its names as they are written."""

    def entries(self) -> Iterator[Entry]:
        """The records, each still to be parsed, so that passing one over is cheap."""

    def fields(self, entry: Entry) -> Fields: ...


def open_records(
    file: TextFile, score: Callable[[list[str]], int], may_be_torn: bool = False
) -> Records | None:
    """JSON if the file starts like it or is named so; else the table whose header `score`s highest."""
    records = JsonRecords(file, may_be_torn)
    if records.looks_right:
        return records
    return find_table(file, score) or (records if file.kind in ("json", "jsonl", "ndjson") else None)
