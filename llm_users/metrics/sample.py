"""An even sample of the successful requests, for what needs two figures of the same request."""

import numpy as np

from llm_users.metrics.batch import Batch
from llm_users.metrics.histogram import Floats, Histograms, Ints, Json, stats_of

SIZE = 2000
_MOST_WAITING = 16
_COLUMNS = ("lot", "input_tokens", "output_tokens", "ttft_ms", "e2e_ms", "scenario", "stage", "turn")


def _lots(batch: Batch) -> Floats:
    """A hash of each request, so that the sample does not depend on the order of the records."""
    bits = batch.start.view(np.uint64) + np.ascontiguousarray(batch.end).view(np.uint64) * np.uint64(3)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return bits.astype(np.float64)


class Sample:
    """Keeps the requests that drew the lowest lots."""

    def __init__(self) -> None:
        self._rows = np.empty((0, len(_COLUMNS)))
        self._waiting: list[Floats] = []
        self._bar = np.inf

    def add(self, batch: Batch, scenarios: Ints, stages: Ints, turns: Ints) -> None:
        lots = _lots(batch)
        drawn = batch.timed & batch.measured & (lots < self._bar)
        if drawn.any():
            columns = (lots, batch.input, batch.output, batch.ttft, batch.e2e, scenarios, stages, turns)
            self._waiting.append(np.column_stack(columns)[drawn])
            if len(self._waiting) > _MOST_WAITING:
                self._settle()

    def _settle(self) -> None:
        if self._waiting:
            rows = np.concatenate((self._rows, *self._waiting))
            self._rows, self._waiting = rows[np.argsort(rows[:, 0])[:SIZE]], []
            if len(self._rows) == SIZE:
                self._bar = self._rows[-1, 0]

    def columns(self, **where: int) -> dict[str, Floats]:
        self._settle()
        rows = self._rows
        for name, value in where.items():
            rows = rows[rows[:, _COLUMNS.index(name)] == value]
        return dict(zip(_COLUMNS, rows.T, strict=True))

    def estimates(self, histograms: Histograms, **where: int) -> Json:
        """Token timing for a server that does not stream: a probe's time stands in for TTFT."""
        ttft, tpot = histograms.stats("ttft_est_ms"), None
        if ttft:
            columns = self.columns(**where)
            rest, tokens = columns["e2e_ms"] - ttft["mean"], columns["output_tokens"] - 1
            usable = (rest > 0) & (tokens > 0)
            tpot = stats_of(rest[usable] / tokens[usable])
        return {"ttft_est_ms": ttft, "tpot_est_ms": tpot}
