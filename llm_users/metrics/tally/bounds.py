"""The SLOs of a run, and which bounds of its own SLO each request met."""

from typing import NamedTuple

import numpy as np

from llm_users.config import Config
from llm_users.datatypes.figures import FIGURES, REQUEST_BOUNDS
from llm_users.metrics.stats.arrays import Floats, Ints, Mask
from llm_users.metrics.tally.columns import Columns

ROW = {name: row for row, name in enumerate(REQUEST_BOUNDS)}
"""The arrays of this module have a row for each figure that can be bounded, and a column for each record."""
_TPOT, _ITL = ROW["tpot_ms"], ROW["itl_ms"]
_BETWEEN = [_TPOT, _ITL]
_TO_FIRST = [row for name, row in ROW.items() if FIGURES[name].spans == "to_first"]
_TO_END = ROW["e2e_ms"]
_STREAMED = np.array([FIGURES[name].needs_stream for name in ROW])


class Lateness(NamedTuple):
    """The most that the tester's lateness may have added to each figure, and taken from it."""

    added: Floats
    taken: Floats


def lateness_of(c: Columns) -> Lateness:
    added, taken = np.zeros((2, len(ROW), len(c.records)))
    delays = {"to_first": c.lag + c.late_first, "to_end": c.lag + c.late_last}
    for name, row in ROW.items():
        added[row] = delays.get(FIGURES[name].spans or "", 0)
    # TPOT's span may hold fewer tokens than the reply, as with hidden reasoning.
    spanned = (c.e2e - c.ttft) / np.where(c.tpot > 0, c.tpot, np.nan)
    steps = np.fmax(np.fmin(c.output - 1, spanned), 1)
    added[_TPOT], taken[_TPOT] = c.late_last / steps, c.late_first / steps
    return Lateness(added * c.touched, taken * c.touched)


class BoundResults(NamedTuple):
    """The first four have a row for each figure, and the others one value a record."""

    reached: Floats
    """What was measured, or else the least that it can be. For ITL, the longest gap."""
    exact: Mask
    """Whether `reached` is what was measured. An unfinished request has that for what it has passed."""
    misses: Mask
    unmeasured: Mask
    """A figure that the SLO bounds could not be measured, though it succeeded or the drain ended it."""
    shown_within: Mask
    """It was cut off in the middle of its text, and every figure that has a bound was measured by then."""
    unproven: Mask
    """A figure that could not be measured has a bound for each request, and not only for a percentile."""
    exempt: Mask
    """There are bounds for each request, and none applies to this one: an embedding has no TTFT."""
    misses_at_least: Mask
    """It misses a bound even if the tester's lateness accounts for as much as it can."""
    misses_at_most: Mask
    over_a_limit: Mask
    """Be that one for each request, or one on a percentile."""
    too_slow: Mask
    """Over a limit by enough to count towards an outage."""


class Slos:
    """The run's SLO, at index 0, and after it those of the scenarios that are judged apart.

    Those are any that have an SLO of their own, and the tenants beside a main load.
    """

    def __init__(self, config: Config) -> None:
        own = {
            each.name: slo
            for each in config.workload.scenarios
            if (slo := each.slo or config.slo) != config.slo
            or (each.is_tenant and not config.has_only_tenants)
        }
        self.tenants = {each.name: number for number, each in enumerate(config.workload.tenants, 1)}
        self.slos = [config.slo, *own.values()]
        self.scenarios = [None, *own]
        self.index = {name: index for index, name in enumerate(own, 1)}
        self.limits = [
            {name: limit for name, limit in slo.limits.items() if name in ROW} for slo in self.slos
        ]
        self.percentiles = [[each for each in slo.percentiles if each.figure in ROW] for slo in self.slos]
        self._limits = np.array([[each.get(name) for name in ROW] for each in self.limits], np.float64)
        self._tightest, self._too_slow = self._limits.copy(), self._limits.copy()
        for index, percentiles in enumerate(self.percentiles):
            for bound in percentiles:
                at = index, ROW[bound.figure]
                self._tightest[at] = np.fmin(self._tightest[at], bound.limit)
                self._too_slow[at] = np.fmin(self._too_slow[at], bound.too_slow)

    def first_limits(self, which: Ints) -> Floats:
        """For each record, the longest that any bound lets it wait for its first token. NaN if none does."""
        limits: Floats = np.fmin.reduce(self._tightest[:, [*_TO_FIRST, _TO_END]], axis=1)[which]
        return limits

    def apply(self, c: Columns, which: Ints, lateness: Lateness) -> BoundResults:
        """`which` is the index of each record's SLO."""
        limits, tightest = self._limits.T.take(which, axis=1), self._tightest.T.take(which, axis=1)
        longest = longest_read = np.full(len(which), np.nan)
        if (self._tightest[:, _ITL] >= 0).any():
            longest, longest_read = c.longest_gaps(c.own_gaps), c.longest_gaps(slice(None))
        seen = np.array([longest if row == _ITL else c.column(name) for name, row in ROW.items()])

        has_no_tokens = (c.items >= 0) | ((c.audio_s >= 0) & ~c.streamed)
        applies = ~(_STREAMED[:, None] & has_no_tokens)
        applies[_BETWEEN] &= ~(np.where(c.ok, c.output, c.requested) <= 1)

        reached = seen.copy()
        reached[_TO_FIRST] = np.where(np.isnan(seen[_TO_FIRST]), c.waited, seen[_TO_FIRST])
        if c.unfinished.any():
            reached[_TO_END] = c.waited
            at_best = (c.e2e - c.ttft) / np.where(c.requested > 1, np.fmax(c.requested, c.output) - 1, np.nan)
            reached[_TPOT] = np.where(c.unfinished, np.fmax(c.tpot, at_best), c.tpot)
            reached[_ITL] = np.where(c.unfinished & c.streamed, np.fmax(longest, c.silent), longest)
        reached[~applies] = np.nan

        # Tokens that were held back and came at once look quick. They count only if the whole reply was.
        # That holds whoever held them back, as a late read may hide that the server did too.
        unknown = np.isnan(seen)
        slowest_pace = c.e2e / np.fmax(c.output - 1, 1)
        unknown[_BETWEEN] |= (c.flag("buffered") | c.held_for_ack) & (slowest_pace > tightest[_BETWEEN])
        # Where our late reads hid a figure, the most that it can have been may still be within the bound.
        at_most = np.array([slowest_pace, longest_read + np.maximum(c.late_first, c.late_last)])
        hidden = [c.touched & c.streamed, np.isnan(longest)]
        unknown[_BETWEEN] &= ~((at_most <= tightest[_BETWEEN]) & hidden)
        unmeasured = unknown & applies & c.ok & (tightest >= 0)
        unmeasured[_BETWEEN] |= (applies & (tightest >= 0))[_BETWEEN] & c.cut_off & ~c.abandoned & ~c.streamed
        limited, exact = limits >= 0, applies & ~unknown
        exact[_TO_END] &= ~c.unfinished
        return BoundResults(
            reached=reached,
            exact=exact,
            misses=reached > limits,
            unmeasured=unmeasured,
            shown_within=c.giving & limited.any(axis=0) & (exact | ~applies | ~limited).all(axis=0),
            unproven=(unmeasured & limited).any(axis=0),
            exempt=has_no_tokens & limited.any(axis=0) & ~limited[~_STREAMED].any(axis=0),
            misses_at_least=np.logical_or.reduce(reached - lateness.added > limits),
            misses_at_most=np.logical_or.reduce(reached + lateness.taken > limits),
            over_a_limit=np.logical_or.reduce(reached > tightest),
            too_slow=np.logical_or.reduce(reached - lateness.added > self._too_slow.T.take(which, axis=1)),
        )
