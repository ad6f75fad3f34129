"""The requests and the work of one stage. A sweep's stage leaves out its start, until it has settled."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec.structs import astuple

from llm_users.metrics.stats.arrays import Floats, Mask
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.group import Breakdown, GroupTally, Part
from llm_users.metrics.tally.growth import Growth
from llm_users.metrics.tally.totals import WORK_WIDTH, Work, counts_of

SETTLING_SHARES = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5)
"""The shares of a stage that can be left out. Records are not kept, so each stretch has its own group."""


class StageTally:
    def __init__(self, offsets: list[float]) -> None:
        """`offsets` are the seconds from the stage's start at which its figures may begin."""
        self.offsets = offsets
        self.growth = Growth()
        self._groups = [GroupTally() for _ in offsets]
        self._whole = self._groups[0] if len(offsets) == 1 else GroupTally()
        self.scenarios = Breakdown(self._whole)
        """Of all of the stage."""
        self._work = np.zeros((len(offsets), WORK_WIDTH))
        self._work_of_scenarios = defaultdict[int, Floats](lambda: np.zeros(WORK_WIDTH))

    def add_requests(self, batch: Batch, which: Mask, begin: float) -> None:
        self.growth.add(batch, which, begin)
        self.scenarios.add(batch, batch.scenario, which)
        if len(self.offsets) > 1:
            self._whole.add(batch, which)
        stretches = np.searchsorted(self.offsets[1:], batch.start - begin, "right")
        for index in set(stretches[which].tolist()):
            self._groups[index].add(batch, which & (stretches == index))

    def add_work(self, batch: Batch, begin: float, end: float) -> None:
        edges = [min(begin + offset, end) for offset in (*self.offsets, math.inf)]
        earliest, latest = batch.start.min(), batch.end.max()
        for index, work in enumerate(self._work):
            if edges[index] <= latest and earliest < edges[index + 1]:
                done = np.array(astuple(batch.work_between(edges[index], edges[index + 1])))
                work += done.sum(axis=1)
                for scenario in set(batch.scenario.tolist()):
                    self._work_of_scenarios[scenario] += done[:, batch.scenario == scenario].sum(axis=1)

    def work_of(self, scenarios: Iterable[int]) -> Work[float]:
        """In all of the stage."""
        return Work(
            *sum((self._work_of_scenarios[each] for each in scenarios), np.zeros(WORK_WIDTH)).tolist()
        )

    def since(self, index: int) -> tuple[GroupTally, Work[float]]:
        """The requests and the work from one of the offsets on."""
        groups = self._groups[index:]
        return groups[0] if len(groups) == 1 else GroupTally(groups), Work(
            *self._work[index:].sum(axis=0).tolist()
        )

    def sent_before(self, index: int) -> int:
        return sum(counts_of(group.totals).sent for group in self._groups[:index])

    def settling(self, ramp: float) -> tuple[int, bool]:
        """The offset to begin at, and whether the stage had settled by then.

        That takes the ramp and one slow request: until then the server still holds the load before.
        """
        histograms = Part(self._whole.parts.values()).histograms
        (e2e,) = histograms.quantiles("e2e_ms", [0.9]) or [0]
        wanted, sent = ramp + e2e / 1000, self.sent_before(len(self.offsets))
        # A stage of a few long requests keeps at least a third of them.
        usable = [index for index in range(len(self.offsets)) if 3 * self.sent_before(index) <= 2 * sent]
        settled = [index for index in usable if self.offsets[index] >= wanted]
        return (settled[0], True) if settled else (usable[-1], False)
