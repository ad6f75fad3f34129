"""Which of the requests that were cut off had hung: they were silent far longer than a success ever waits."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product

import numpy as np
from numpy.typing import NDArray

from llm_users.metrics.stats.arrays import Floats, Ints, Mask
from llm_users.metrics.stats.histogram import buckets_of, value_at
from llm_users.metrics.stats.quantiles import quantiles
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.bounds import ROW

SILENCE_MS = 2000
TIMES_P99 = 10
DIMENSIONS = ("scenario", "stage", "turn", "url")

CUT_OFF = np.dtype(
    [
        *((name, np.intp) for name in (*DIMENSIONS, "slo")),
        *((name, np.float64) for name in ("start", "end", "e2e", "silent")),
        *((name, bool) for name in ("streamed", "warmup", "judgeable", "hung", "stalled")),
        ("reached", np.float64, len(ROW)),
    ]
)
"""A request that was open when a drain ended. There are no more of them than can be open at once."""
CutOffs = NDArray[np.void]


def cut_offs_of(batch: Batch, keys: dict[str, Ints]) -> CutOffs:
    rows = np.zeros(len(batch.records), CUT_OFF)
    for name in ("slo", "start", "end", "e2e", "silent", "streamed", "warmup"):
        rows[name] = getattr(batch, name)
    for name in DIMENSIONS:
        rows[name] = keys[name]
    rows["judgeable"] = batch.ordinary & ~batch.missed
    rows["reached"] = batch.bounds.reached.T
    return rows.compress(batch.cut_off & ~batch.abandoned)


def _usual_wait(buckets: Counter[int], share: float, left_out: int) -> float:
    numbers, counts = np.array(sorted(buckets.items())).T
    reached = np.cumsum(counts)
    kept = np.minimum(reached, reached[-1] - min(left_out, reached[-1] // 2))
    return float(quantiles(value_at(numbers + 0.5), share, np.diff(kept, prepend=0)))


class Waits:
    """How long successes waited for their first token, between tokens, and for the whole reply."""

    def __init__(self) -> None:
        self._cells: dict[tuple[int, int], dict[str, Counter[int]]] = defaultdict(dict)
        """By scenario and stage, then by the kind of wait: the count in each histogram bucket."""

    def add(self, batch: Batch, scenarios: Ints, stages: Ints) -> None:
        successes = batch.timed & batch.measured
        for cell in product(set(scenarios[successes].tolist()), set(stages[successes].tolist())):
            which = successes & (scenarios == cell[0]) & (stages == cell[1])
            self._count(cell, "first", batch.ttft[which & batch.streamed])
            self._count(cell, "gap", batch.gaps[batch.own_gaps_of(which)])
            self._count(cell, "whole", batch.e2e[which & (batch.e2e >= 0)])

    def _count(self, cell: tuple[int, int], kind: str, waits: Floats) -> None:
        if len(waits):
            # Most waits are too short to raise the threshold above SILENCE_MS, so they share bucket 0.
            long = waits[waits > SILENCE_MS / TIMES_P99]
            counter = self._cells[cell].setdefault(kind, Counter())
            counter[0] += len(waits) - len(long)
            if len(long):
                counter.update(buckets_of(long).tolist())

    def of(self, scenario: int, stage: int) -> list[tuple[int, int]]:
        return [(scenario, stage)] if (scenario, stage) in self._cells else []

    def during(self, stage: int) -> list[tuple[int, int]]:
        """The cells of all scenarios in that stage. If nothing succeeded in it, those of every stage."""
        return [cell for cell in self._cells if cell[1] == stage] or list(self._cells)

    def usual(
        self, cells: Iterable[tuple[int, int]], streamed: bool, share: float = 0.99, left_out: int = 0
    ) -> float:
        """The wait, in ms, of a request that has or has not had its first token; infinite with no success.

        `left_out` drops that many of the longest waits, and at most half.
        """
        kind = "gap" if streamed else "first"
        counters = [self._cells[cell].get(kind) or self._cells[cell].get("whole") for cell in cells]
        return max((_usual_wait(each, share, left_out) for each in counters if each), default=math.inf)


def find_hung(rows: CutOffs, waits: Waits, interrupted_after: float) -> Mask:
    """What was cut later than `interrupted_after` was cut by an interrupt, and may have had no drain."""
    hung: Mask = (rows["silent"] >= SILENCE_MS) & (rows["end"] < interrupted_after)
    for scenario, stage, streamed in set(rows[hung][["scenario", "stage", "streamed"]].tolist()):
        # A warm-up belongs to no stage, and has the load of the first.
        cells = waits.of(scenario, stage) or (waits.of(scenario, 0) if stage < 0 else [])
        alike = (rows["scenario"] == scenario) & (rows["stage"] == stage) & (rows["streamed"] == streamed)
        hung[alike] &= rows["silent"][alike] >= TIMES_P99 * waits.usual(cells, streamed)
    return hung


def find_stalled(rows: CutOffs, waits: Waits, interrupted_after: float) -> Mask:
    """Streams that stopped where nothing succeeded, as with one dead model among several.

    They have no successes of their own to be compared with, but a gap between tokens is much the same in
    every scenario.
    """
    stalled: Mask = rows["streamed"] & (rows["silent"] >= SILENCE_MS) & (rows["end"] < interrupted_after)
    for scenario, stage in set(rows[stalled][["scenario", "stage"]].tolist()):
        usual = math.inf if waits.of(scenario, stage) else waits.usual(waits.during(stage), streamed=True)
        alike = (rows["scenario"] == scenario) & (rows["stage"] == stage)
        stalled[alike] &= rows["silent"][alike] >= TIMES_P99 * usual
    stalled[rows["hung"]] = False
    return stalled
