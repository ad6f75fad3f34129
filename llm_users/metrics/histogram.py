"""Mergeable histograms whose buckets are 1% wide.

hdrhistogram and ddsketch take one value a call, which is too slow for millions of token gaps a
second, and give a bucket's edge or middle, so that a fixed length of 550 reads as 551. Here a batch
goes in with four numpy calls, and a bucket stands for the mean of the values that fell into it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]
Json = dict[str, Any]

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}

BUCKETS = 2400
"""From 0.005 to 100 million: in milliseconds, from below our resolution to more than a day."""
_SMALLEST = 0.005
_STEP = math.log(1.01)
_LARGEST = _SMALLEST * math.exp((BUCKETS - 0.5) * _STEP)


def buckets_of(values: Floats) -> Ints:
    position = np.log(values.clip(_SMALLEST, _LARGEST))
    position -= math.log(_SMALLEST)
    position /= _STEP
    buckets: Ints = position.astype(np.intp)
    return buckets


def value_at(position: Floats) -> Floats:
    """The inverse of `buckets_of`: bucket `i` runs from position `i` to `i + 1`."""
    return _SMALLEST * np.exp(position * _STEP)


def tidy(value: float) -> float:
    """Six decimals. Rounding twice keeps a tie from turning on the order in which values were added."""
    return round(round(float(value), 9), 6)


def ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else tidy(part / whole)


def add_rows(table: Floats, rows: Ints, values: Floats) -> None:
    """`table[rows] += values`, where rows may repeat. numpy is only quick at this in one dimension."""
    width = table.shape[1]
    np.add.at(table.reshape(-1), (rows[:, None] * width + np.arange(width)).reshape(-1), values.reshape(-1))


class Samples:
    """Values of several series, made ready once to be added to many histograms."""

    def __init__(self, series: Ints, values: Floats, buckets: Ints | None = None) -> None:
        self.series, self.values = series, values
        self.buckets = buckets_of(values) if buckets is None else buckets
        self.cells = series * BUCKETS + self.buckets
        # Values of one series mostly come in a row, so their extremes are found a run at a time.
        runs = np.flatnonzero(np.concatenate((series[:1] >= 0, series[1:] != series[:-1])))
        self.runs = series[runs]
        self.lows, self.highs = np.minimum.reduceat(values, runs), np.maximum.reduceat(values, runs)

    def take(self, which: Ints) -> "Samples":
        return Samples(self.series[which], self.values[which], self.buckets[which])


class Histograms:
    """One histogram for each of several series. Count, mean, min and max are exact."""

    def __init__(self, names: Sequence[str]) -> None:
        self._row = {name: row for row, name in enumerate(names)}
        self._counts = np.zeros((len(names), BUCKETS), np.int64)
        self._sums = np.zeros((len(names), BUCKETS))
        self._min = np.full(len(names), np.inf)
        self._max = np.full(len(names), -np.inf)

    def add(self, samples: Samples) -> None:
        np.add.at(self._counts.reshape(-1), samples.cells, 1)
        np.add.at(self._sums.reshape(-1), samples.cells, samples.values)
        np.minimum.at(self._min, samples.runs, samples.lows)
        np.maximum.at(self._max, samples.runs, samples.highs)

    def merge(self, other: "Histograms") -> None:
        used = other._counts > 0  # Memory that is never written costs nothing.
        self._counts[used] += other._counts[used]
        self._sums[used] += other._sums[used]
        np.minimum(self._min, other._min, out=self._min)
        np.maximum(self._max, other._max, out=self._max)

    def filled(self, name: str) -> tuple[Floats, NDArray[np.int64]]:
        """The mean and the count of each bucket that holds anything, in rising order."""
        row = self._row[name]
        used = np.flatnonzero(self._counts[row] > 0)
        counts = self._counts[row, used]
        return self._sums[row, used] / counts, counts

    def count(self, name: str) -> int:
        return int(self._counts[self._row[name]].sum())

    def count_over(self, name: str, limit: float) -> int:
        means, counts = self.filled(name)
        return int(counts[means > limit].sum())

    def at_ranks(self, name: str, ranks: Floats) -> Floats:
        """The values at whole ranks, of which 0 is the lowest. Beyond the highest they are infinite."""
        means, counts = self.filled(name)
        row, reached = self._row[name], np.cumsum(counts)
        values = np.append(means, np.inf)[np.searchsorted(reached, ranks, side="right")]
        return np.where(
            ranks == 0, self._min[row], np.where(ranks == counts.sum() - 1, self._max[row], values)
        )

    def quantiles(self, name: str, shares: Sequence[float], slower: int = 0) -> list[float] | None:
        """Interpolated between the two nearest ranks, as numpy does. `slower` adds infinite values."""
        if not (count := self.count(name) + slower):
            return None
        ranks = np.asarray(shares) * (count - 1)
        below, above = self.at_ranks(name, np.array([np.floor(ranks), np.ceil(ranks)])).tolist()
        return [
            tidy(low + (high - low) * (rank % 1)) if high < math.inf else high
            for low, high, rank in zip(below, above, ranks, strict=True)
        ]

    def stats(self, name: str) -> Json | None:
        quantiles = self.quantiles(name, [0, *PERCENTILES.values(), 1])
        if quantiles is None:
            return None
        count = self.count(name)
        spread = dict(zip(("min", *PERCENTILES, "max"), quantiles, strict=True))
        return {"count": count, "mean": tidy(self._sums[self._row[name]].sum() / count), **spread}


def samples_needed(share: float) -> int:
    """With fewer, the true percentile may well lie above them all."""
    return round(3 / (1 - share))


def samples_of(values: Floats) -> Samples:
    """For histograms of one series."""
    return Samples(np.zeros(len(values), np.intp), values)


def stats_of(values: Floats) -> Json | None:
    histograms = Histograms(["values"])
    histograms.add(samples_of(values))
    return histograms.stats("values")
