"""The SLOs of a run, and how each request stands against its own."""

from typing import NamedTuple

import numpy as np

from llm_users.config import Config
from llm_users.metrics.columns import Columns
from llm_users.metrics.histogram import Floats, Ints, Mask

BOUNDS = ("ttft_ms", "tpot_ms", "e2e_ms", "first_answer_ms", "itl_ms")
_TTFT, _TPOT, _E2E, _ANSWER, _ITL = range(len(BOUNDS))


class Standing(NamedTuple):
    """`reached`, `misses` and `unmeasured` have a row for each of BOUNDS."""

    reached: Floats
    """What was measured, or else the least that it can be. For ITL, the longest gap."""
    misses: Mask
    unmeasured: Mask
    """It succeeded, but a figure that the SLO bounds could not be measured."""
    unproven: Mask
    """One of those is a bound for each request, rather than for a percentile."""
    exempt: Mask
    """There are bounds for each request, and none applies to this one: an embedding has no TTFT."""
    misses_at_least: Mask
    """It misses a bound even if the tester's lateness accounts for as much as it can."""
    misses_at_most: Mask


class Objectives:
    """The run's SLO, at index 0, and after it those of the scenarios that have their own."""

    def __init__(self, config: Config) -> None:
        own = {s.name: s.slo for s in config.workload.scenarios if s.slo and s.slo != config.slo}
        self.slos = [config.slo, *own.values()]
        self.scenarios = [None, *own]
        self.index = {name: index for index, name in enumerate(own, 1)}
        self.limits = [{name: slo.limits[name] for name in BOUNDS if name in slo.limits} for slo in self.slos]
        self.percentiles = [[each for each in slo.percentiles if each[0] in BOUNDS] for slo in self.slos]
        self._limits = np.array([[each.get(name) for name in BOUNDS] for each in self.limits], np.float64)
        self._tightest = self._limits.copy()
        for row, percentiles in zip(self._tightest, self.percentiles, strict=True):
            for name, _, bound in percentiles:
                row[BOUNDS.index(name)] = np.fmin(row[BOUNDS.index(name)], bound)

    def bounded(self, index: int) -> bool:
        return bool(self.limits[index] or self.percentiles[index])

    def standing(self, c: Columns, which: Ints, least: Floats, most: Floats) -> Standing:
        """`least` and `most` are what the tester's lateness may take off each figure, and add to it."""
        limits, tightest = self._limits.T.take(which, axis=1), self._tightest.T.take(which, axis=1)
        longest = longest_read = np.full(len(which), np.nan)
        if (self._tightest[:, _ITL] >= 0).any():
            longest, longest_read = c.longest_gaps(c.own_gaps), c.longest_gaps(slice(None))
        seen = np.array([c.ttft, c.tpot, c.e2e, c.answer, longest])

        applies = np.ones(seen.shape, bool)
        applies[:] = ~((c.items >= 0) | ((c.audio >= 0) & ~c.streamed))
        applies[_E2E] = True
        applies[[_TPOT, _ITL]] &= ~(c.ok & (c.output <= 1))

        reached = seen.copy()
        reached[[_TTFT, _ANSWER]] = np.where(np.isnan(seen[[_TTFT, _ANSWER]]), c.e2e, seen[[_TTFT, _ANSWER]])
        if c.cut_off.any():
            at_best = (c.e2e - c.ttft) / np.where(c.requested > 1, c.requested - 1, np.nan)
            reached[_TPOT] = np.where(c.cut_off, np.fmax(c.tpot, at_best), c.tpot)
            reached[_ITL] = np.where(c.cut_off & c.streamed, np.fmax(longest, c.silent), longest)
        reached[~applies] = np.nan

        # Tokens that were held back and came at once look quick. Only the whole time shows that they were.
        unknown = np.isnan(seen)
        slowest_pace = c.e2e / np.fmax(c.output - 1, 1)
        unknown[[_TPOT, _ITL]] |= (c.buffered | c.held) & (slowest_pace > tightest[[_TPOT, _ITL]])
        # Where our late reads hid a figure, the most that it can have been may still be within the bound.
        at_most = np.array([slowest_pace, longest_read + np.maximum(c.late_first, c.late_last)])
        hidden = [c.touched & c.streamed, np.isnan(longest)]
        unknown[[_TPOT, _ITL]] &= ~((at_most <= tightest[[_TPOT, _ITL]]) & hidden)
        unmeasured = unknown & applies & c.ok & (tightest >= 0)
        limited = limits >= 0
        exempt = limited.any(axis=0) & ~limited[_E2E] & ~applies[_TTFT]
        return Standing(
            reached=reached,
            misses=reached > limits,
            unmeasured=unmeasured,
            unproven=(unmeasured & limited).any(axis=0),
            exempt=exempt,
            misses_at_least=np.logical_or.reduce(reached - least > limits),
            misses_at_most=np.logical_or.reduce(reached + most > limits),
        )
