"""Where one figure shifted in a series of runs that did the same work.

Binary segmentation: the likeliest step, or else the likeliest stretch that stands out, is tested as `compare`
tests two sets of repeats. Then each part is searched in the same way. The level of each test is divided by
the number of places that were looked at (Bonferroni).
"""

import math
from collections.abc import Callable, Sequence
from statistics import geometric_mean

import numpy as np

from llm_users.metrics.answers.changes import ERROR_RATE, estimate_of
from llm_users.metrics.answers.compare import is_worse
from llm_users.metrics.stats.significance import student_t
from llm_users.metrics.summary import Stage, Summary

FEWEST_RUNS = 4
"""Fewer do not show how much runs differ by chance."""

Differ = Callable[[list[int], list[int], float], bool]
"""Whether two sets of runs, by their indexes, differ at a level of significance."""


def figure_differs(name: str, windows: Sequence[Stage | Summary]) -> Differ:
    def differ(one: list[int], other: list[int], level: float) -> bool:
        sides = [[windows[index] for index in side] for side in (one, other)]
        if name != ERROR_RATE:  # `is_worse` would also count slow requests, which ignores the runs' scatter.
            found = estimate_of(name, sides, min(each.duration_s for side in sides for each in side))
            # A few runs may lie close by chance, so their scatter is never taken as better known than that.
            freedom = min(found.freedom if found else 1, len(one) + len(other) - 2)
            if not found or abs(found.change) <= student_t(1 - level, freedom) * found.stderr:
                return False
        return is_worse(name, sides[0], sides[1], 1 - level) or is_worse(name, sides[1], sides[0], 1 - level)

    return differ


def capacity_differs(intervals: Sequence[tuple[float, float]]) -> Differ:
    """A search has an interval and no standard error, so the mean intervals must not overlap."""

    def differ(one: list[int], other: list[int], level: float) -> bool:
        lower, higher = sorted(
            [geometric_mean(intervals[index][end] for index in side) for end in (0, 1)]
            for side in (one, other)
        )
        return lower[1] < higher[0]

    return differ


def _likeliest(values: Sequence[float], to_the_end: bool) -> tuple[int, int]:
    """The start and end of the stretch whose mean differs most from the rest, weighed by their sizes."""
    count, sums = len(values), np.cumsum(np.array(values) - np.mean(values))
    starts, ends = np.triu_indices(count, 1)
    kept = (ends == count - 1) == to_the_end
    starts, ends = starts[kept], ends[kept]
    sizes = ends - starts
    best = int(np.argmax((sums[ends] - sums[starts]) ** 2 / (sizes * (count - sizes))))
    return int(starts[best]) + 1, int(ends[best]) + 1


def shifts(values: Sequence[float], differ: Differ, level: float) -> list[int]:
    """The index of the first run after each shift. `level` is the allowed chance of a false one."""
    found, waiting = [], [range(len(values))]
    while waiting:
        if len(part := waiting.pop()) < FEWEST_RUNS:
            continue
        for to_the_end, places in ((True, len(part) - 1), (False, math.comb(len(part) - 1, 2))):
            start, end = _likeliest([values[index] for index in part], to_the_end)
            share = len(part) / len(values) / 2 / places
            if differ([*part[:start], *part[end:]], list(part[start:end]), level * share):
                found += [part[start], *part[end : end + 1]]
                waiting += [part[:start], part[start:end], part[end:]]
                break
    return sorted(found)
