"""A table of plain text, which the console, Markdown and HTML each lay out and escape in their own way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
ColumnKind = Literal["number", "words", "result"]

NOTHING = "-"


class IntervalBar(NamedTuple):
    """A change and its interval, from -1 to 1 across the picture; `band` is the tolerance."""

    value: float
    low: float
    high: float
    band: float


class Cell(NamedTuple):
    """Only a page has room for `small` and `interval`."""

    text: str
    small: str = ""
    tone: str = ""
    """`good`, `bad`, `warn` or none."""
    interval: IntervalBar | None = None
    few_samples: bool = False
    """Whether its text is marked with `*`, as a percentile that rests on too few samples."""


class Column(NamedTuple, Generic[T]):
    title: str
    unit: str
    cell: Callable[[T], Cell | str]
    kind: ColumnKind = "number"
    page_only: bool = False


class Header(NamedTuple):
    title: str
    unit: str
    kind: ColumnKind
    page_only: bool


class Table(NamedTuple):
    title: str
    columns: list[Header]
    rows: list[list[Cell]]
    note: str = ""
    may_be_long: bool = False
    """Whether only a page shows all of its rows."""
    worst_first: bool = False

    def narrow(self) -> "Table":
        """For the console and Markdown."""
        return self._keeping([not column.page_only for column in self.columns])

    def with_remarks(self) -> "Table":
        """The small print of the last column as notes, where there is no room for it in the cells."""
        remarks = [f"{row[0].text}: {row[-1].small}." for row in self.rows if row[-1].small]
        return self._replace(note="\n".join([*remarks, self.note]).strip())

    def _keeping(self, keep: Sequence[bool]) -> "Table":
        columns = [column for column, kept in zip(self.columns, keep, strict=True) if kept]
        rows = [[cell for cell, kept in zip(row, keep, strict=True) if kept] for row in self.rows]
        return self._replace(columns=columns, rows=rows)


def make_table(title: str, columns: Sequence[Column[T]], items: Iterable[T], note: str = "") -> Table:
    """A row for each item. A column with nothing in it does not apply, and is left out."""
    made = ([column.cell(item) for column in columns] for item in items)
    rows = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in made]
    filled = [
        any(row[at].text not in ("", NOTHING) or row[at].interval for row in rows)
        for at in range(len(columns))
    ]
    headers = [Header(column.title, column.unit, column.kind, column.page_only) for column in columns]
    return Table(title, headers, rows, note)._keeping(filled)
