"""When the server worked on a reply that was not streamed."""

import math

import numpy as np

from llm_users.metrics.stats.arrays import Floats, Ints
from llm_users.metrics.tally.columns import Columns


class ServiceTimes:
    """Such a reply does not show how long it stood in a queue, but the quickest one of its scenario does."""

    def __init__(self) -> None:
        self._quickest: dict[int, float] = {}
        """By scenario: the least time so far for an output token, or without output for an input token."""

    def of(self, c: Columns, scenarios: Ints) -> Floats:
        """The seconds before its end at which the work on each such success began, and 0 for any other."""
        seconds, whole = np.zeros(len(c.records)), c.ok & ~c.streamed
        for scenario in set(scenarios[whole].tolist()):
            mine = whole & (scenarios == scenario)
            size = np.where(c.output > 0, c.output, np.fmax(c.input, 1))[mine]
            paces = np.append(self._quickest.get(scenario, math.inf), (c.end - c.start)[mine] / size)
            quickest = np.minimum.accumulate(paces)[1:]
            seconds[mine], self._quickest[scenario] = quickest * size, quickest[-1]
        return seconds
