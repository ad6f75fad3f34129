"""What a rising load shows: the best load within the SLO, the first that missed it, and the bend."""

import math
from collections.abc import Sequence
from itertools import pairwise, takewhile

from llm_users.metrics.summary import Stage, Sweep

_FLAT = 0.5
"""Throughput that grows by less than this power of the load has stopped keeping up with it."""


def _size_of(stage: Stage) -> float:
    return float(stage.users or stage.rate or 0)


def below_first_miss(results: Sequence[bool | None]) -> list[int]:
    """Of loads in rising order, the indexes of those that passed. A pass above a miss is taken for luck."""
    below = takewhile(lambda index: results[index] is not False, range(len(results)))
    return [index for index in below if results[index]]


def bend_of(sizes: Sequence[float], speeds: Sequence[float]) -> int | None:
    """Of loads in rising order, the last before more load stops buying throughput."""
    for index, ((size, speed), (more, faster)) in enumerate(pairwise(zip(sizes, speeds, strict=True))):
        if speed and more > size > 0 and faster < speed * math.pow(more / size, _FLAT):
            return index
    return None


def sweep_of(stages: Sequence[Stage]) -> Sweep | None:
    """For steady stages of one kind, each at a load of its own."""
    steady = sorted((s for s in stages if s.to is None and _size_of(s) and s.duration_s), key=_size_of)
    kinds, sizes = {stage.users is None for stage in steady}, [_size_of(stage) for stage in steady]
    if len(steady) < 2 or len(kinds) > 1 or len(set(sizes)) < len(sizes):
        return None

    def index_of(place: int | None) -> int | None:
        return None if place is None else steady[place].index

    results = [stage.outcome.result for stage in steady]
    speeds = [s.throughput.output_tokens_per_s or s.throughput.requests_per_s or 0 for s in steady]
    return Sweep(
        best=index_of(max(below_first_miss(results), default=None)),
        missed=index_of(results.index(False) if False in results else None),
        bend=index_of(bend_of(sizes, speeds)),
    )
