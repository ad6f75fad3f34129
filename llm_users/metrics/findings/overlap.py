"""Two ways to tell that a pause lies within other requests' prefills."""

import numpy as np

from llm_users.metrics.findings.rows import Rows
from llm_users.metrics.findings.table import open_weight
from llm_users.metrics.stats.arrays import Floats, Mask
from llm_users.metrics.stats.quantiles import quantile

_SAME_STEP_S = 0.03


def ends_with_first_token(rows: Rows, starts: Floats, ends: Floats) -> Mask:
    """The pauses in or just after which a request that was already waiting gets its first token.

    That is what a server does that prefills and decodes in one step. A freeze can look the same, so it
    counts only if far more prompts end in pauses than the pauses' share of the time would give.
    """
    rows = rows.take(~np.isnan(rows.first) & ~rows.held)
    pause = np.maximum(np.searchsorted(starts + _SAME_STEP_S, rows.first) - 1, 0)
    inside = (rows.first >= starts[pause]) & (rows.first <= ends[pause] + _SAME_STEP_S)
    paused = (ends - starts + _SAME_STEP_S).sum() / max(ends[-1] - starts[0], 0.001)
    during = (rows.first >= starts[0]) & (rows.first <= ends[-1] + _SAME_STEP_S)
    work = rows.uncached + 1
    marked = np.zeros(len(starts), bool)
    if work[inside].sum() > min((1 + paused) / 2, 0.95) * work[during].sum() and len(starts) >= 3:
        marked[pause[inside & (rows.start <= starts[pause] + _SAME_STEP_S)]] = True
    return marked


class PrefillWork:
    """The time that a server spent on prompts' tokens, spread over the span before each first token."""

    def __init__(self, rows: Rows) -> None:
        rows = rows.take(~np.isnan(rows.first + rows.prefill) & ~rows.held)
        work = np.minimum(rows.slope_limit * rows.uncached, rows.prefill)
        # The fixed part of TTFT may lie before the work or after it.
        self._slack = quantile(rows.prefill - work) / 1000 if len(rows) else 0.0
        self._times, rate = open_weight(rows.first - rows.prefill / 1000, rows.first, work / rows.prefill)
        self._done = np.cumsum(np.concatenate(([0.0], rate[:-1] * np.diff(self._times))))

    def fills(self, starts: Floats, lengths: Floats) -> Mask:
        """The pauses of which at least half is such work. Their lengths are in seconds."""
        if not len(self._times):
            return np.zeros(len(starts), bool)
        edges = starts - self._slack, starts + lengths / 2 + self._slack, starts + lengths + self._slack
        before, halfway, after = (np.interp(times, self._times, self._done) for times in edges)
        # After a freeze many first tokens come at once, which looks like work at its very end.
        filled: Mask = (after - before >= lengths / 2) & (halfway - before >= lengths / 8)
        return filled
