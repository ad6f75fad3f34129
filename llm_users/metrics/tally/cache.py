"""Cache hits and TTFT by the time since the prefix was last used, which shows how long the cache lasts."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from msgspec import Struct

from llm_users.metrics.stats.arrays import Floats, Ints, ratio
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


def _bins(ages: Floats) -> Ints:
    return np.maximum(np.searchsorted(_AGES, ages, "right") - 1, 0)


def _parts(
    fresher: Sequence[Sequence[tuple[int, float]]], owners: Ints, ends: Floats, ages: Floats
) -> tuple[Ints, Floats, Floats, Floats]:
    """Cuts those records' prefixes where their age changes: each part's record, begin, end and age."""
    rows = [fresher[owner] for owner in owners.tolist()]
    more = np.fromiter(chain.from_iterable(chain.from_iterable(rows)), float).reshape(-1, 2)
    places = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    ends = np.insert(ends, places, np.minimum(more[:, 0], ends[places]))
    owners, ages = np.insert(owners, places, owners[places]), np.insert(ages, places, more[:, 1])
    return owners, np.where(np.diff(owners, prepend=-1), 0, np.roll(ends, 1)), ends, ages


class CacheAges:
    """Each part of a prompt counts for the hits at its own age, and its TTFT at the age of the oldest."""

    def __init__(self) -> None:
        self._ideal, self._hit = np.zeros((2, len(_AGES)))
        self._reported = False
        self._ttft = Histograms([str(age) for age in _AGES])

    def add(self, batch: Batch) -> None:
        which = batch.timed & batch.measured & (batch.prefix_age_s >= 0) & (batch.ideal >= _FEWEST_TOKENS)
        if not which.any():
            return
        owners, ends, ages = np.flatnonzero(which), batch.ideal[which], batch.prefix_age_s[which]
        ttft = batch.ttft[which]
        self._ttft.add(Samples(_bins(ages[ttft >= 0]), ttft[ttft >= 0]))
        self._reported |= bool((batch.cached[which] >= 0).any())
        begins, fresher = np.zeros(len(owners)), batch.values("fresher_prefixes")
        if any(fresher):
            owners, begins, ends, ages = _parts(fresher, owners, ends, ages)
        # A cache holds a prompt from its start, so the hits fill one part after the other.
        hits = np.clip(np.fmax(batch.cached[owners], 0) - begins, 0, ends - begins)
        kept = ends - begins >= _FEWEST_TOKENS
        self._ideal += np.bincount(_bins(ages), (ends - begins) * kept, len(_AGES))
        self._hit += np.bincount(_bins(ages), hits * kept, len(_AGES))

    def bins(self) -> list[CacheBin]:
        return [
            CacheBin(age, until, ratio(hit, ideal) if self._reported else None, self._ttft.stats(str(age)))
            for age, until, ideal, hit in zip(_AGES, (*_AGES[1:], None), self._ideal, self._hit, strict=True)
            if ideal or self._ttft.count(str(age))
        ]
