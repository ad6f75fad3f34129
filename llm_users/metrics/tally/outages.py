"""The stretches of time in which most requests failed or missed a bound."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from llm_users.metrics.stats.arrays import Floats, Mask, add_rows
from llm_users.metrics.stats.significance import binomial_tail
from llm_users.metrics.summary import Outage
from llm_users.metrics.tally.timeline import Slices

_SHORTEST_S, _FEWEST_REQUESTS = 1.0, 10
_SLICES = 16_384
"""They are no wider than a second for the first four and a half hours."""
_SIGNIFICANCE = 0.01
_SIGNS_OF_RECOVERY = 3
"""With no more good requests than this after it, an outage may still have been going on at the end."""


class _Load:
    def __init__(self) -> None:
        self.slices = Slices(_SLICES)
        self.counts = self.slices.table(2)
        """The requests that started in each slice, and those of them that missed."""


class Outages:
    """The main load, each tenant and the flows are followed apart, so that none hides another's outage."""

    def __init__(self) -> None:
        self._loads = defaultdict[int, _Load](_Load)

    def add(self, load: int, starts: Floats, missed: Mask) -> None:
        if len(starts):
            kept = self._loads[load]
            kept.slices.reach(starts.max())
            add_rows(kept.counts, kept.slices.rows(starts), np.column_stack((np.ones(len(starts)), missed)))

    def found(self) -> list[Outage]:
        """In the order of time. Those of several loads that overlap are one."""
        joined: list[Outage] = []
        outages = (outage for load in self._loads.values() for outage in _outages(load))
        for outage in sorted(outages, key=lambda each: each.from_s):
            if not joined or outage.from_s > joined[-1].to_s:
                joined.append(outage)
            else:
                last = joined[-1]
                last.to_s, last.ongoing = max(last.to_s, outage.to_s), last.ongoing or outage.ongoing
        return joined


def _outages(load: _Load) -> Iterator[Outage]:
    """A stretch is left out if the share that missed in the rest of the run explains it by chance."""
    rows = np.flatnonzero(load.counts[:, 0])
    (counts, misses), width = load.counts[rows].T, load.slices.width
    begins, scores = rows * width, misses - (counts - misses)
    stretches = [
        each
        for each in _stretches(begins.tolist(), scores.tolist())
        if counts[each].sum() >= _FEWEST_REQUESTS and np.ptp(begins[each]) + width >= _SHORTEST_S
    ]
    outside = np.ones(len(rows), bool)
    for each in stretches:
        outside[each] = False
    usual = misses[outside].sum() / max(counts[outside].sum(), 1)
    for each in stretches:
        count = int(counts[each].sum())
        # It could have begun at any request, and is as long as suits it best.
        if binomial_tail(int(misses[each].sum()), count, usual) * counts.sum() < _SIGNIFICANCE:
            ongoing = bool(-scores[each.stop :].cumsum().min(initial=0) <= _SIGNS_OF_RECOVERY)
            end = begins[-1 if ongoing else each.stop - 1] + width
            yield Outage(round(float(begins[each.start]), 2), round(float(end), 2), ongoing)


def _stretches(times: list[float], scores: list[float]) -> Iterator[slice]:
    """A miss scores 1, and a good request takes 1 away. Each stretch runs to where its sum is highest.

    The next is looked for once that sum is used up, or has fallen for as long as an outage takes.
    """
    first = best = 0
    total = highest = 0.0
    for at, score in enumerate(scores):
        first, total = first if total > 0 else at, total + score
        if total > highest:
            best, highest = at, total
        recovered = highest - total >= _FEWEST_REQUESTS and times[at] - times[best] >= _SHORTEST_S
        if total <= 0 or recovered or at == len(scores) - 1:
            if highest > 0:
                yield slice(first, best + 1)
            total = highest = 0.0
