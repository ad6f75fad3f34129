"""Cache hits and TTFT by the time since the prefix was last used, which shows how long the cache lasts."""

import numpy as np
from msgspec import Struct

from llm_users.metrics.stats.arrays import ratio
from llm_users.metrics.stats.histogram import Histograms, Samples
from llm_users.metrics.summary import Stats
from llm_users.metrics.tally.batch import Batch

_AGES = (0, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600)
_FEWEST_TOKENS = 16
"""A cache works in blocks, so it is not expected to hold a shorter prefix."""


class CacheBin(Struct):
    from_s: int
    to_s: int | None
    hit_share: float | None
    ttft_ms: Stats | None


class CacheAges:
    def __init__(self) -> None:
        self._ideal, self._hit = np.zeros((2, len(_AGES)))
        self._reported = False
        self._ttft = Histograms([str(age) for age in _AGES])

    def add(self, batch: Batch) -> None:
        which = batch.timed & batch.measured & (batch.prefix_age_s >= 0) & (batch.ideal >= _FEWEST_TOKENS)
        if not which.any():
            return
        bins = np.searchsorted(_AGES, batch.prefix_age_s[which], "right") - 1
        ideal, cached, ttft = batch.ideal[which], batch.cached[which], batch.ttft[which]
        np.add.at(self._ideal, bins, ideal)
        np.add.at(self._hit, bins, np.minimum(np.fmax(cached, 0), ideal))
        self._reported |= bool((cached >= 0).any())
        self._ttft.add(Samples(bins[ttft >= 0], ttft[ttft >= 0]))

    def bins(self) -> list[CacheBin]:
        return [
            CacheBin(age, until, ratio(hit, ideal) if self._reported else None, self._ttft.stats(str(age)))
            for age, until, ideal, hit in zip(_AGES, (*_AGES[1:], None), self._ideal, self._hit, strict=True)
            if ideal
        ]
