"""CSV with any usual separator, and with a title, empty rows or its header again on the way."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat

from llm_users.datatypes.untyped import UserData
from llm_users.limits import PROMPT_BYTES
from llm_users.text.decoding import TextFile
from llm_users.workload.files.data_file import BadRecord, Entry, Records, Unusable, field_name
from llm_users.workload.files.json_records import JsonRecords

_LINES_SEARCHED = 50
_SEPARATORS = ",;\t|"
_TOTALS = ("total", "totals", "grand total", "sum")
_NO_SEPARATOR = "\x1f"


class Table:
    def __init__(
        self, file: TextFile, separator: str, header: list[str], line: int, title_lines: int
    ) -> None:
        self.dots_may_group = separator != ","
        self.title_lines = title_lines
        """Lines with text above the header."""
        self._file = file
        self._separator = separator
        self._header = header
        self._line = line
        self._names = [name.strip() for name in header]
        while self._names and not field_name(self._names[-1]):
            self._names.pop()

    def names(self) -> tuple[int, list[str]]:
        return self._line, self._names

    def entries(self) -> Iterator[Entry]:
        """Each row's cells, or the BadRecord that stands in for them."""
        csv.field_size_limit(max(csv.field_size_limit(), PROMPT_BYTES))
        lines = (f"{line}\n" for line in islice(self._file.lines(), self._line, None))
        rows = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        place = 0
        while True:
            line = self._line + rows.line_num + 1
            try:
                cells = next(rows)
                if cells == self._header or not "".join(cells).strip() or cells == ["```"]:
                    continue
                yield place, line, cells
            except StopIteration:
                return
            except csv.Error:
                fix = 'put the whole cell in quotes, and write a quote inside it as ""'
                yield place, line, BadRecord(f"a quote is not closed at the end of its cell; {fix}")
            place += 1

    def record(self, entry: Entry) -> UserData:
        cells, width = entry[2], len(self._names)
        if isinstance(cells, BadRecord):
            raise cells
        if len(cells) > width and "".join(cells[width:]).strip():
            raise BadRecord(
                f"the row has more cells than the header's {width}; "
                f"put quotes around a cell that holds {self._separator!r}"
            )
        return dict(zip(self._names, chain(cells, repeat("")), strict=False))


def skip_totals(record: UserData) -> None:
    """For a row of a table that may be a spreadsheet's totals: skip it if its first cell says so."""
    if len(record) > 1 and next(iter(record.values())).strip(" :").lower() in _TOTALS:
        raise Unusable("holding a spreadsheet's totals")


def open_records(
    file: TextFile, score: Callable[[list[str]], int], may_be_torn: bool = False
) -> Records | None:
    """JSON if the file starts like it or is named so; else the table under the line that `score`s highest."""
    json = JsonRecords(file, may_be_torn)
    if json.starts_like_json:
        return json
    best, table, titles = 0, None, 0
    for number, line in enumerate(islice(file.lines(), _LINES_SEARCHED), 1):
        # A single column has no separator, so a comma in a row is then part of the text.
        for separator in [each for each in _SEPARATORS if each in line] or _NO_SEPARATOR:
            header = next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])
            if (points := score([field_name(name) for name in header])) > best:
                best, table = points, Table(file, separator, header, number, titles)
        titles += bool(line.strip(f' "{_SEPARATORS}')) and not line.lower().startswith("sep=")
    return table or (json if file.named_json else None)
