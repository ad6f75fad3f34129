"""Figures over time, in fixed memory: the slices of time grow wider as the run goes on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.datatypes.figures import LATENCIES
from llm_users.metrics.stats.arrays import Floats, Ints, Mask, add_rows
from llm_users.metrics.stats.histogram import BUCKETS, buckets_of, value_at
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.totals import FATES, FATES_WIDTH

_MERGED = 2
"""Buckets are twice as wide here. Their middle is still within 1% of whatever is in them."""
_SPARE_COLUMNS = 64
_FINER = 32
"""Output tokens have slices this much finer, as energy is divided by those of a few seconds."""


def bucket_values(positions: Floats) -> Floats:
    """Bucket `i` of a `BucketCounts` runs from position `i` to `i + 1`."""
    return value_at(positions * _MERGED)


class BucketCounts:
    """Bucket counts of several latencies, with a row for each stretch of time.

    A run uses few of the buckets, so each gets its column when it is first needed. Column 0 stays empty.
    """

    def __init__(self, rows: int, latencies: int) -> None:
        self.table: NDArray[Any] = np.zeros((rows, 1), np.uint32)
        self._columns = np.zeros((latencies, BUCKETS), np.int16)
        self._used = 1

    def add(self, rows: Ints, cells: Ints) -> None:
        """`cells` as in `Samples`."""
        if not (found := self._columns.take(cells)).all():
            new = np.flatnonzero(np.bincount(cells[found == 0] // _MERGED))
            self._columns.reshape(-1, _MERGED)[new] = self._used + np.arange(len(new))[:, None]
            self._used += len(new)
            if (lacking := self._used - self.table.shape[1]) > 0:
                self.table = np.pad(self.table, ((0, 0), (0, lacking + _SPARE_COLUMNS)))
            found = self._columns.take(cells)
        np.add.at(self.table.reshape(-1), rows * self.table.shape[1] + found, np.uint32(1))

    def of(self, latency: int, rows: slice | Ints) -> tuple[NDArray[np.uint32], Floats]:
        """The counts from its lowest bucket to its highest, and the numbers of those buckets."""
        columns = self._columns[latency, ::_MERGED]
        used = np.flatnonzero(columns).tolist() or [0]
        return self.table[rows][:, columns[used[0] : used[-1] + 1]], np.arange(used[0], used[-1] + 1.0)


class Slices:
    """Tables with a row for each slice of time. When time outgrows them, the slices double in width."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.width = 1 / 64
        self.used = 0
        self._tables: list[NDArray[Any]] = []
        self._counts: list[BucketCounts] = []

    def table(self, *shape: int) -> Floats:
        self._tables.append(np.zeros((self.count, *shape)))
        return self._tables[-1]

    def counts(self, latencies: int) -> BucketCounts:
        self._counts.append(BucketCounts(self.count, latencies))
        return self._counts[-1]

    def reach(self, time: float) -> None:
        while time >= self.count * self.width:
            half = (self.used + 1) // 2
            for table in self._tables + [counts.table for counts in self._counts]:
                table[:half] = table[0 : 2 * half : 2] + table[1 : 2 * half : 2]
                table[half : self.used] = 0
            self.width *= 2
            self.used = half
        self.used = max(self.used, int(time / self.width) + 1)

    def between(self, begin: float, end: float) -> slice:
        return slice(round(max(begin, 0) / self.width), min(round(max(end, 0) / self.width), self.used))

    def rows(self, times: Floats) -> Ints:
        rows: Ints = (times * (1 / self.width)).clip(0, self.used - 1).astype(np.intp)
        return rows


def add_latencies(batch: Batch, counts: BucketCounts, sums: Floats, rows: Ints, which: Mask) -> None:
    owners, cells = batch.owners[batch.latencies], batch.samples.cells[batch.latencies]
    if not which.all():
        owners, cells = owners[kept := which[owners]], cells[kept]
    counts.add(rows.take(owners), cells)
    add_rows(sums, rows[which], batch.latency_sums[which])


class Timeline:
    """Latencies and outcomes by when a request started, and tokens by when they arrived."""

    def __init__(self) -> None:
        self.slices = slices = Slices(256)
        self.counts = slices.counts(len(LATENCIES))
        self.sums = slices.table(len(LATENCIES))
        self.fates = slices.table(FATES_WIDTH)
        self.tokens_in, self.completed = slices.table(), slices.table()
        self.sent, self.retries = slices.table(), slices.table()
        """Attempts, by when each was due."""
        self._fine = Slices(slices.count * _FINER)
        self._fine.width /= _FINER
        self._tokens_out = self._fine.table()
        self.opened, self.opened_at = slices.table(), slices.table()
        """Starts less ends, and the same sum of their times: enough for the mean number in flight."""
        self.errors: dict[str, Floats] = {}

    @property
    def tokens_out(self) -> Floats:
        tokens: Floats = self._tokens_out.reshape(-1, _FINER).sum(axis=1)
        return tokens

    def tokens_between(self, begin: float, end: float) -> float:
        """Output tokens."""
        return float(self._tokens_out[self._fine.between(begin, end)].sum())

    def add(self, batch: Batch, errors: Sequence[tuple[int, str]]) -> None:
        slices, fine = self.slices, self._fine
        slices.reach(batch.end.max())
        fine.reach(batch.end.max())
        starts, ends = slices.rows(batch.start), slices.rows(batch.end)
        add_latencies(batch, self.counts, self.sums, starts, batch.measured)
        add_rows(self.fates, starts, batch.totals[:, FATES])
        dues = slices.rows(batch.due)
        np.add.at(self.sent, dues[batch.sent], 1.0)
        np.add.at(self.retries, dues[batch.column("attempt") > 1], 1.0)
        np.add.at(self.completed, ends[batch.ok], 1.0)
        each = batch.tokens_out / (batch.gap_counts + 1)  # Tokens are shared evenly over a reply's events.
        np.add.at(self.tokens_in, slices.rows(batch.first), batch.tokens_in)
        np.add.at(self._tokens_out, fine.rows(batch.first), each)
        np.add.at(self._tokens_out, fine.rows(batch.gap_ends), np.repeat(each, batch.gap_counts))
        for sign, where, when in ((1.0, dues, batch.due), (-1.0, ends, batch.end)):
            np.add.at(self.opened, where, sign)
            np.add.at(self.opened_at, where, sign * when)
        for index, name in errors:
            if batch.measured[index]:
                if name not in self.errors:
                    self.errors[name] = slices.table()
                self.errors[name][dues[index]] += 1


class Series:
    """Latencies by when they began, in less room than a `Timeline` takes."""

    def __init__(self, latencies: int = 1) -> None:
        self.slices = Slices(64)
        self.counts, self.sums = self.slices.counts(latencies), self.slices.table(latencies)

    def add(self, starts: Floats, values: Floats) -> None:
        """Of the first latency."""
        self.slices.reach(starts.max(initial=0))
        rows = self.slices.rows(starts)
        self.counts.add(rows, buckets_of(values))
        np.add.at(self.sums[:, 0], rows, values)

    def add_requests(self, batch: Batch, which: Mask) -> None:
        self.slices.reach(batch.start.max())
        add_latencies(batch, self.counts, self.sums, self.slices.rows(batch.start), which)
