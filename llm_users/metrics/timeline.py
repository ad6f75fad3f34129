"""Figures over time, in fixed memory: the whole run in ever wider slices, and the last minute."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.metrics.batch import LATENCIES, TOTALS, Batch, failures
from llm_users.metrics.columns import STATUSES
from llm_users.metrics.histogram import (
    BUCKETS,
    PERCENTILES,
    Floats,
    Ints,
    Json,
    Mask,
    add_rows,
    buckets_of,
    ratio,
    value_at,
)

_MERGED = 2
"""Buckets are twice as wide here. Their middle is still within 1% of whatever is in them."""
_SPARE_COLUMNS = 64
OUTCOMES = (*STATUSES, "warmup", "hung", "tester_errors", "touched", "judged", "good")
"""The totals that are kept for each slice of time."""
_OUTCOMES = [TOTALS.index(name) for name in OUTCOMES]


class Counts:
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

    def of(self, latency: int, rows: slice | Ints) -> tuple[NDArray[np.uint32], int]:
        """The counts from its lowest bucket to its highest, and which the lowest is."""
        columns = self._columns[latency, ::_MERGED]
        used = np.flatnonzero(columns).tolist() or [0]
        return self.table[rows][:, columns[used[0] : used[-1] + 1]], used[0]


class Slices:
    """Tables with a row for each slice of time. When time outgrows them, the slices double in width."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.width = 1 / 64
        self.used = 0
        self._tables: list[NDArray[Any]] = []
        self._counts: list[Counts] = []

    def table(self, *shape: int) -> Floats:
        self._tables.append(np.zeros((self.count, *shape)))
        return self._tables[-1]

    def counts(self, latencies: int) -> Counts:
        self._counts.append(Counts(self.count, latencies))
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


def _add_latencies(batch: Batch, counts: Counts, sums: Floats, rows: Ints, which: Mask) -> None:
    owners, cells = batch.owners[batch.latencies], batch.samples.cells[batch.latencies]
    if not which.all():
        owners, cells = owners[kept := which[owners]], cells[kept]
    counts.add(rows.take(owners), cells)
    add_rows(sums, rows[which], batch.latency_sums[which])


def quantile(counts: NDArray[Any], share: float | Floats, *, first: int, smooth: bool = False) -> Floats:
    """The quantile of each row of bucket counts, which begin at bucket `first`; NaN for an empty row.

    `smooth` places it within its bucket by rank, for when small differences matter more than the value.
    """
    reached = np.cumsum(counts, axis=1, dtype=np.float64)
    rank = share * reached[:, -1]
    bucket = (reached < rank[:, None]).sum(axis=1)
    at = np.arange(len(counts)), bucket
    within = 1 - (reached[at] - rank) / np.maximum(counts[at], 1) if smooth else 0.5
    return np.where(rank > 0, value_at((first + bucket + within) * _MERGED), np.nan)


class Timeline:
    """Latencies and outcomes by when a request started, and tokens by when they arrived."""

    def __init__(self) -> None:
        self.slices = slices = Slices(256)
        self.counts = slices.counts(len(LATENCIES))
        self.sums = slices.table(len(LATENCIES))
        self.totals = slices.table(len(_OUTCOMES))
        self.tokens_in, self.tokens_out, self.completed = slices.table(), slices.table(), slices.table()
        self.opened, self.opened_at = slices.table(), slices.table()
        """Starts less ends, and the same sum of their times: enough for the mean number in flight."""
        self.errors: dict[str, Floats] = {}

    def add(self, batch: Batch, errors: Sequence[tuple[int, str]]) -> None:
        slices = self.slices
        slices.reach(batch.end.max())
        starts, ends = slices.rows(batch.start), slices.rows(batch.end)
        _add_latencies(batch, self.counts, self.sums, starts, batch.measured)
        add_rows(self.totals, starts, batch.totals[:, _OUTCOMES])
        np.add.at(self.completed, ends[batch.ok], 1.0)
        firsts, each = slices.rows(batch.first), batch.tokens_out / (batch.gap_counts + 1)
        np.add.at(self.tokens_in, firsts, batch.tokens_in)
        np.add.at(self.tokens_out, firsts, each)  # Tokens are shared evenly over a reply's events.
        np.add.at(self.tokens_out, slices.rows(batch.later), np.repeat(each, batch.gap_counts))
        for sign, where, when in ((1.0, starts, batch.start), (-1.0, ends, batch.end)):
            np.add.at(self.opened, where, sign)
            np.add.at(self.opened_at, where, sign * when)
        for index, name in errors:
            if batch.measured[index]:
                if name not in self.errors:
                    self.errors[name] = slices.table()
                self.errors[name][starts[index]] += 1


class Series:
    """One latency by when it began."""

    def __init__(self) -> None:
        self.slices = Slices(64)
        self.counts, self.sums = self.slices.counts(1), self.slices.table()

    def add(self, starts: Floats, values: Floats) -> None:
        self.slices.reach(starts.max(initial=0))
        rows = self.slices.rows(starts)
        self.counts.add(rows, buckets_of(values))
        np.add.at(self.sums, rows, values)


class Recent:
    """A ring with a row for each second, by when a request ended. Warm-up is shown like any other load."""

    _SECONDS = 64
    _NAMES = (*OUTCOMES, "input_tokens", "output_tokens", "items", "audio_s", "cached", "cache_reports")

    def __init__(self) -> None:
        self._second = np.full(self._SECONDS, -1)
        self._counts = Counts(self._SECONDS, len(LATENCIES))
        self._sums = np.zeros((self._SECONDS, len(LATENCIES)))
        self._totals = np.zeros((self._SECONDS, len(self._NAMES)))
        self._errors: list[Counter[str]] = [Counter() for _ in range(self._SECONDS)]

    def add(self, batch: Batch, errors: Sequence[tuple[int, str]]) -> None:
        seconds = np.clip(batch.end, 0, 2**31).astype(np.intp)
        rows = seconds % self._SECONDS
        for second in sorted(set(seconds[seconds > self._second[rows]].tolist())):
            row = second % self._SECONDS
            self._second[row] = second
            self._counts.table[row] = self._sums[row] = self._totals[row] = 0
            self._errors[row].clear()
        fresh = seconds == self._second[rows]
        _add_latencies(batch, self._counts, self._sums, rows, fresh)
        amounts = np.fmax([batch.items, batch.audio, batch.cached, batch.cached >= 0], 0) * batch.ok
        totals = np.column_stack(
            (batch.live_totals[:, _OUTCOMES], batch.tokens_in, batch.tokens_out, *amounts)
        )
        add_rows(self._totals, rows[fresh], totals[fresh])
        for index, name in errors:
            if fresh[index]:
                self._errors[rows[index]][name] += 1

    def figures(self, seconds: float, now: float) -> Json:
        since = max(int(now - min(seconds, self._SECONDS - 2)), 0)
        rows = np.flatnonzero(self._second >= since)
        span = max(now - since, 0)
        totals = dict(zip(self._NAMES, self._totals[rows].sum(axis=0).tolist(), strict=True))
        figures: Json = {
            "seconds": round(span, 3),
            **{name: int(totals[name]) for name in ("ok", "failed", "cut_off", "dropped", "touched")},
            "requests_per_s": ratio(totals["ok"], span),
            "input_tokens_per_s": ratio(totals["input_tokens"], span),
            "output_tokens_per_s": ratio(totals["output_tokens"], span),
            "items_per_s": ratio(totals["items"] or None, span),
            "audio_s_per_s": ratio(totals["audio_s"] or None, span),
            "cached_share": ratio(totals["cached"], totals["input_tokens"])
            if totals["cache_reports"]
            else None,
            "error_rate": ratio(*failures(totals)),
            "attainment": ratio(totals["good"], totals["judged"]),
            "errors": dict(sum((self._errors[row] for row in rows), Counter[str]())),
        }
        for index, name in enumerate(LATENCIES):
            figures[name] = self._latency(index, rows)
        return figures

    def _latency(self, index: int, rows: Ints) -> Json | None:
        counts, first = self._counts.of(index, rows)
        if not (count := int(counts.sum())):
            return None
        alike = np.tile(counts.sum(axis=0), (len(PERCENTILES), 1))
        values = quantile(alike, np.array(list(PERCENTILES.values())), first=first).tolist()
        spread = {key: round(value, 3) for key, value in zip(PERCENTILES, values, strict=True)}
        return {"count": count, "mean": ratio(self._sums[rows, index].sum(), count), **spread}
