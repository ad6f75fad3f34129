"""An even sample of the successful requests, for what needs two figures of the same request."""

import numpy as np

from llm_users.metrics.stats.arrays import Floats, Ints
from llm_users.metrics.stats.histogram import Histograms, stats_of
from llm_users.metrics.summary import Metrics
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.hung import DIMENSIONS

SIZE = 2000
SAMPLED = ("input_tokens", "output_tokens", "ttft_ms", "e2e_ms")
_COLUMNS = (*SAMPLED, *DIMENSIONS)


def _hashes(batch: Batch) -> Floats:
    bits = batch.start.view(np.uint64) + batch.end.view(np.uint64) * np.uint64(3)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return bits.astype(np.float64)


class Sample:
    """Keeps the requests with the lowest hashes, so that the order of the records does not matter."""

    def __init__(self) -> None:
        self._rows = np.zeros((0, 1 + len(_COLUMNS)))
        """In the order of their hashes, which are the first column."""
        self._highest = np.inf

    @property
    def columns(self) -> dict[str, Floats]:
        return dict(zip(_COLUMNS, self._rows.T[1:], strict=True))

    def add(self, batch: Batch, keys: dict[str, Ints]) -> None:
        hashes = _hashes(batch)
        drawn = batch.timed & batch.measured & (hashes < self._highest)
        if drawn.any():
            columns = [hashes, *map(batch.column, SAMPLED), *map(keys.__getitem__, DIMENSIONS)]
            rows = np.concatenate((self._rows, np.array(columns).T[drawn]))
            self._rows = rows.take(np.argsort(rows[:, 0], kind="stable")[:SIZE], axis=0)
            self._highest = self._rows[-1, 0] if len(self._rows) == SIZE else np.inf

    def estimates(self, histograms: Histograms, **where: int) -> Metrics:
        """Token timing for a server that does not stream: a probe's time stands in for TTFT."""
        ttft, tpot = histograms.stats("ttft_est_ms"), None
        if ttft:
            columns = self.columns
            rest, tokens = columns["e2e_ms"] - ttft.mean, columns["output_tokens"] - 1
            usable = (rest > 0) & (tokens > 0)
            for dimension, key in where.items():
                usable &= columns[dimension] == key
            tpot = stats_of(rest[usable] / tokens[usable])
        return {"ttft_est_ms": ttft, "tpot_est_ms": tpot}
