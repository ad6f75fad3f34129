"""The slow end of a distribution in a few numbers, so that the tails of two summaries can be counted."""

import bisect
import math
from functools import cache
from typing import NamedTuple

import numpy as np

from llm_users.metrics.stats.arrays import tidy
from llm_users.metrics.stats.histogram import Histograms
from llm_users.metrics.summary import Stats

_CONSECUTIVE = 16
_STEP = 1.25


class Beyond(NamedTuple):
    fewest: int
    most: int


@cache
def _places() -> list[int]:
    """The ranks that a tail holds, counted from the slowest: the first few, then ever further apart."""
    places = list(range(1, _CONSECUTIVE + 1))
    while places[-1] < 10**12:
        places.append(math.ceil(places[-1] * _STEP))
    return places


def tail_of(histograms: Histograms, series: str) -> list[float]:
    values, counts = histograms.ordered(series)
    places = _places()[: bisect.bisect(_places(), counts.sum())]
    return [tidy(value) for value in values[::-1][np.cumsum(counts[::-1]).searchsorted(places)].tolist()]


def count_beyond(stats: Stats, tail: list[float] | None, threshold: float) -> Beyond:
    """How many values can lie beyond the threshold, by the tail or else by the percentiles."""
    if tail:
        beyond = sum(value > threshold for value in tail)
        return Beyond(_places()[beyond - 1] if beyond else 0, min(_places()[beyond] - 1, stats.count))
    known = [(1, stats.max)]
    known += [(int((stats.count - 1) * (100 - p) / 100) + 1, stats.of(f"p{p}")) for p in (99, 95, 90, 50)]
    over = [place for place, value in known if value > threshold]
    most = min((place for place, value in known if value <= threshold), default=stats.count)
    return Beyond(max(over, default=0), most if over else 0)
