"""Whether the server's queue keeps growing.

Offered more than it can serve, a server makes each request wait longer than the one before: at 10% over
capacity, latency gains 0.1 s every second, however loose the SLO. So the test is the slope of latency
against start time. A server that queues shows it in TTFT, and one that lets its batch grow, in e2e.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from llm_users.metrics.judge.served import GROWING
from llm_users.metrics.stats.arrays import Floats, Ints, Mask, add_rows, tidy
from llm_users.metrics.stats.significance import student_t
from llm_users.metrics.summary import Queue
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.timeline import Slices

_CONFIDENCE = 0.9973
"""That of three standard deviations."""
_SETTLING = 1 / 3
"""The first part of a stage, in which an idle server fills up, is left out."""
_POINTS = 10
_FEWEST_POINTS = 5


class _Fit(NamedTuple):
    slope: float
    stderr: float
    rows: Ints

    @property
    def is_clear(self) -> bool:
        freedom = min(_POINTS, len(self.rows)) - 2
        return bool(self.slope > max(GROWING, student_t(_CONFIDENCE, freedom) * self.stderr))


def _fit(table: Floats) -> _Fit | None:
    """A line through rows of count, summed starts and summed latencies."""
    rows = np.flatnonzero(table[:, 0])
    if len(rows):
        rows = rows[rows >= rows[-1] * _SETTLING]
    if len(rows) < _FEWEST_POINTS:
        return None
    blocks = np.array_split(rows, min(_POINTS, len(rows)))
    counts, starts, waits = np.array([table[block].sum(axis=0) for block in blocks]).T
    line, covariance = np.polyfit(starts / counts, waits / counts, 1, cov=True)
    return _Fit(line[0], math.sqrt(covariance[0, 0]), rows)


class _OfLoad:
    def __init__(self) -> None:
        self._slices = Slices(128)
        self._tables = self._slices.table(3), self._slices.table(3)
        self._arrivals = self._slices.table()

    def add(self, batch: Batch, which: Mask, began: float) -> None:
        starts = batch.start - began
        self._slices.reach(starts[which].max())
        np.add.at(self._arrivals, self._slices.rows(starts[which & ~batch.superseded]), 1.0)
        served = which & batch.measured & ~batch.failure
        kinds = (
            (batch.ttft, served & (batch.ttft >= 0)),
            (batch.e2e, served & batch.timed & (batch.e2e >= 0)),
        )
        for table, (latency, known) in zip(self._tables, kinds, strict=True):
            points = np.column_stack((np.ones(len(starts)), starts, latency / 1000))[known]
            add_rows(table, self._slices.rows(starts[known]), points)

    def figures(self) -> Queue:
        """`arrived_per_s` is the rate at which requests really came, while the slope was measured."""
        fits = [fit for table in self._tables if (fit := _fit(table))]
        if not fits:
            return Queue(None, None, None, None)
        clear = [fit for fit in fits if fit.is_clear]
        fit = min(clear or fits, key=lambda fit: fit.stderr)
        reached = np.cumsum(self._arrivals[fit.rows[0] : fit.rows[-1]])
        arrived = np.polyfit(np.arange(len(reached)) * self._slices.width, reached, 1)[0]
        return Queue(
            growing=bool(clear),
            growth=tidy(fit.slope),
            arrived_per_s=tidy(arrived),
            served_per_s=tidy(arrived / (1 + max(fit.slope, 0))),
        )


class Growth:
    """The figures are the main load's. It cannot be kept up if a tenant's queue grows beside it, either."""

    def __init__(self) -> None:
        self._loads = defaultdict[int, _OfLoad](_OfLoad)

    def add(self, batch: Batch, which: Mask, began: float) -> None:
        for tenant in set(batch.tenant[which].tolist()):
            self._loads[tenant].add(batch, which & (batch.tenant == tenant), began)

    def figures(self) -> Queue:
        queues = [self._loads[tenant].figures() for tenant in sorted(self._loads)] or [_OfLoad().figures()]
        queues[0].growing = any(queue.growing for queue in queues) or queues[0].growing
        return queues[0]
