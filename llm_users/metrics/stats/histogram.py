"""Mergeable histograms whose buckets are 1% wide.

hdrhistogram and ddsketch take one value a call, which is too slow for millions of token gaps a
second, and give a bucket's edge or middle, so that a fixed length of 550 reads as 551. Here a batch
goes in with four numpy calls, and a bucket stands for the mean of the values that fell into it.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llm_users.metrics.stats.arrays import Floats, Ints, tidy
from llm_users.metrics.stats.quantiles import PERCENTILES, quantiles
from llm_users.metrics.summary import Stats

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
        used = other._counts > 0  # Pages of zeros take no memory until they are written.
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

    def ordered(self, name: str) -> tuple[Floats, Ints]:
        """Like `filled`, but the lowest and the highest value stand apart, as they are known exactly."""
        means, counts = self.filled(name)
        if not len(means):
            return means, counts
        row, reached = self._row[name], np.cumsum(counts)
        inner = np.maximum(np.minimum(reached, reached[-1] - 1), 1)
        values = np.concatenate(([self._min[row]], means, [self._max[row]]))
        return values, np.diff(np.concatenate(([0, 1], inner, reached[-1:])))

    def quantiles(
        self, name: str, shares: Sequence[float], slower: int = 0, also: str | None = None
    ) -> list[float] | None:
        """`slower` adds that many infinite values, and `also` those of another series."""
        values, counts = self.ordered(name)
        if also and self.count(also):
            others, their_counts = self.ordered(also)
            values, counts = np.append(values, others), np.append(counts, their_counts)
            order = np.argsort(values, kind="stable")
            values, counts = values[order], counts[order]
        if not counts.sum() + slower:
            return None
        found = quantiles(np.append(values, np.inf), shares, np.append(counts, slower))
        return [tidy(value) for value in found.tolist()]

    def stats(self, name: str) -> Stats | None:
        shares = {"min": 0, **PERCENTILES, "max": 1}
        if (found := self.quantiles(name, list(shares.values()))) is None:
            return None
        count = self.count(name)
        mean = tidy(self._sums[self._row[name]].sum() / count)
        return Stats(count=count, mean=mean, **dict(zip(shares, found, strict=True)))


def samples_of(values: Floats) -> Samples:
    """For histograms of one series."""
    return Samples(np.zeros(len(values), np.intp), values)


def stats_of(values: Floats) -> Stats | None:
    histograms = Histograms(["values"])
    histograms.add(samples_of(values))
    return histograms.stats("values")
