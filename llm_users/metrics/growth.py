"""Whether the server's queue keeps growing.

Offered more than it can serve, a server makes each request wait longer than the one before: at 10% over
capacity, latency gains 0.1 s every second, however loose the SLO. So the test is the slope of latency
against start time. A server that queues shows it in TTFT, and one that lets its batch grow, in e2e.
"""

import math

import numpy as np

from llm_users.metrics.batch import Batch
from llm_users.metrics.histogram import Floats, Json, Mask, tidy
from llm_users.metrics.timeline import Slices

_GROWING = 0.02
"""Seconds gained a second. Less than this is within the precision of a search."""
_SIGMAS = 3
_SETTLING = 1 / 3
"""The first part of a stage, in which an idle server fills up, is left out."""
_POINTS = 10
_FEWEST_POINTS = 5


def _slope(table: Floats) -> tuple[float, float] | None:
    """Slope and its standard error, from rows of count, summed starts and summed latencies."""
    rows = np.flatnonzero(table[:, 0])
    if len(rows):
        rows = rows[rows >= rows[-1] * _SETTLING]
    if len(rows) < _FEWEST_POINTS:
        return None
    counts, starts, waits = np.array(
        [table[block].sum(axis=0) for block in np.array_split(rows, min(_POINTS, len(rows)))]
    ).T
    starts, waits = starts / counts, waits / counts
    starts, waits = starts - starts.mean(), waits - waits.mean()
    spread = (starts**2).sum()
    slope = (starts * waits).sum() / spread
    return slope, math.sqrt(((waits - slope * starts) ** 2).sum() / (len(counts) - 2) / spread)


class Growth:
    def __init__(self) -> None:
        self._slices = Slices(128)
        self._tables = self._slices.table(3), self._slices.table(3)

    def add(self, batch: Batch, which: Mask, began: float) -> None:
        starts = batch.start - began
        self._slices.reach(starts[which].max())
        served = which & batch.measured & ~batch.failure
        kinds = (
            (batch.ttft, served & (batch.ttft >= 0)),
            (batch.e2e, served & batch.timed & (batch.e2e >= 0)),
        )
        for table, (latency, known) in zip(self._tables, kinds, strict=True):
            points = np.column_stack((np.ones(len(starts)), starts, latency / 1000))[known]
            np.add.at(table, self._slices.rows(starts[known]), points)

    def figures(self) -> Json:
        fits = [fit for table in self._tables if (fit := _slope(table))]
        if not fits:
            return {"growing": None, "growth": None}
        clear = [slope for slope, stderr in fits if slope > max(_GROWING, _SIGMAS * stderr)]
        surest = min(fits, key=lambda fit: fit[1])[0]
        return {"growing": bool(clear), "growth": tidy(max(clear, default=surest))}
