"""Which unfinished requests had hung: they made no progress for far longer than their size needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from llm_users.metrics.stats.arrays import Floats, Ints
from llm_users.metrics.stats.histogram import buckets_of, value_at
from llm_users.metrics.stats.quantiles import quantiles
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.columns import SILENCE_MS, TIMES_USUAL

_TIMES_WHOLE_REPLY = 2
DIMENSIONS = ("scenario", "stage", "turn", "url")

Wait = Literal["first", "gap", "whole"]
Cell = tuple[int, int]
"""A scenario and a stage."""

SUSPECT = np.dtype(
    [
        *((name, np.intp) for name in (*DIMENSIONS, "part")),
        *((name, np.float64) for name in ("start", "end", "waited", "silent", "textless")),
        *((name, bool) for name in ("streamed", "warmup", "abandoned", "judgeable", "hung", "giving")),
        ("sizes", np.float64, 2),
    ]
)
"""A request that had long had no text when it was cut off, or one of the warm-up that long outlasted it."""
Suspects = NDArray[np.void]


def suspects_of(batch: Batch, keys: dict[str, Ints], measured_from: float) -> Suspects:
    # A warm-up request is in no figure, however it ends, but it keeps its user out of the measured time.
    outlasted = batch.warmup & (batch.end > measured_from) & ~batch.unfinished & batch.sent
    first_wait = np.where(batch.streamed, batch.ttft, batch.e2e)
    ended_by_us = batch.cut_off | (batch.warmup & batch.timed_out & (batch.end > measured_from))
    which = (ended_by_us & (batch.textless >= SILENCE_MS)) | (outlasted & (first_wait >= SILENCE_MS))
    which &= ~batch.superseded
    if not which.any():
        return np.zeros(0, SUSPECT)
    rows = np.zeros(len(batch.records), SUSPECT)
    for name in ("part", "start", "waited", "warmup", "abandoned", "judgeable", "sizes"):
        rows[name] = getattr(batch, name)
    for name in DIMENSIONS:
        rows[name] = keys[name]
    for name in ("silent", "textless"):
        rows[name] = np.where(outlasted, first_wait, getattr(batch, name))
    rows["end"] = np.where(outlasted, batch.first, batch.start + batch.waited / 1000)
    rows["streamed"] = batch.streamed & ~outlasted
    return rows.compress(which)


class _Waits:
    """Of one kind, in one cell."""

    def __init__(self) -> None:
        self._buckets = Counter[int]()
        self._logs = np.zeros(3)
        """The summed logarithms of the waits and of the two sizes."""

    def add(self, waits: Floats, sizes: Floats | None) -> None:
        # Most waits are too short to raise the threshold above SILENCE_MS, so they share bucket 0.
        long = waits[waits > SILENCE_MS / TIMES_USUAL]
        self._buckets[0] += len(waits) - len(long)
        if len(long):
            self._buckets.update(buckets_of(long).tolist())
        if sizes is not None:
            self._logs += np.log(np.column_stack((np.fmax(waits, 0.01), sizes))).sum(axis=0)

    def quantile(self, share: float, left_out: int) -> float:
        numbers, counts = np.array(sorted(self._buckets.items())).T
        reached = np.cumsum(counts)
        kept = np.minimum(reached, reached[-1] - min(left_out, reached[-1] // 2))
        return float(quantiles(value_at(numbers + 0.5), share, np.diff(kept, prepend=0)))

    def for_sizes(self, sizes: Floats) -> Floats:
        """The typical wait, scaled by how much larger each request is than the typical one."""
        typical = np.exp(self._logs / self._buckets.total())
        scaled: Floats = typical[0] * (sizes / typical[1:]).max(axis=1)
        return scaled


class Waits:
    """How long requests waited for their first token, between tokens, and for a whole reply."""

    def __init__(self) -> None:
        self._cells = defaultdict[Cell, dict[Wait, _Waits]](dict)

    def add(self, batch: Batch, scenarios: Ints, stages: Ints) -> None:
        served = (batch.timed | (batch.cut_off & batch.streamed)) & batch.measured
        for cell in product(set(scenarios[served].tolist()), set(stages[served].tolist())):
            which = served & (scenarios == cell[0]) & (stages == cell[1])
            first, whole = which & batch.streamed, which & batch.ok & (batch.e2e >= 0)
            self._count(cell, "first", batch.ttft[first], batch.sizes[first])
            self._count(cell, "gap", batch.gaps[batch.own_gaps_of(which)], None)
            self._count(cell, "whole", batch.e2e[whole], batch.sizes[whole])

    def _count(self, cell: Cell, kind: Wait, waits: Floats, sizes: Floats | None) -> None:
        if len(waits):
            self._cells[cell].setdefault(kind, _Waits()).add(waits, sizes)

    def of(self, scenario: int, stage: int) -> list[Cell]:
        """A warm-up belongs to no stage, and has the load of the first."""
        own = [(scenario, stage), *[(scenario, 0)] * (stage < 0)]
        return [cell for cell in own if cell in self._cells][:1]

    def during(self, stage: int) -> list[Cell]:
        """The cells of all scenarios in that stage. If nothing was served in it, those of every stage."""
        return [cell for cell in self._cells if cell[1] == stage] or list(self._cells)

    def usual(
        self,
        cells: Iterable[Cell],
        kinds: Sequence[Wait],
        sizes: Floats,
        share: float = 0.99,
        left_out: int = 0,
    ) -> Floats:
        """The wait, in ms, that requests of these sizes may need; infinite with nothing to go by.

        Each cell gives the first of `kinds` that it has. `left_out` drops that many of the longest waits,
        and at most half.
        """
        found = []
        for cell in cells:
            if kind := next((kind for kind in kinds if kind in self._cells[cell]), None):
                waits = self._cells[cell][kind]
                usual = np.full(len(sizes), waits.quantile(share, left_out))
                # The first token of a stream does not wait for the rest of the output.
                sized = sizes if kind == "whole" else sizes * [1, 0]
                found.append(usual if kind == "gap" else np.maximum(usual, waits.for_sizes(sized)))
        return np.max(found, axis=0) if found else np.full(len(sizes), math.inf)


def classify(rows: Suspects, waits: Waits, interrupted_after: float) -> None:
    """Set `hung` and `giving`. What ended later than `interrupted_after` may have had no drain."""
    for scenario, stage, streamed in set(rows[["scenario", "stage", "streamed"]].tolist()):
        alike = (rows["scenario"] == scenario) & (rows["stage"] == stage) & (rows["streamed"] == streamed)
        own, (silent, textless, sizes) = (
            waits.of(scenario, stage),
            (rows[name][alike] for name in ("silent", "textless", "sizes")),
        )
        usual = waits.usual(own, ["gap"] if streamed else ["first", "whole"], sizes)
        if streamed and math.isinf(usual[0]):  # A gap between tokens is much the same in every scenario.
            usual = waits.usual(waits.during(stage), ["gap"], sizes)
        rows["giving"][alike] = streamed & np.isfinite(usual) & (textless < TIMES_USUAL * usual)
        if streamed and math.isinf(usual[0]):
            usual = waits.usual(own, ["first"], sizes)
        # Empty events may be tokens, and a limit may be ignored, but not for longer than a reply takes.
        only_empty = (silent < textless - 1) & (
            textless >= _TIMES_WHOLE_REPLY * waits.usual(own, ["whole"], sizes)
        )
        rows["hung"][alike] = (silent >= np.maximum(TIMES_USUAL * usual, SILENCE_MS)) | only_empty
    rows["hung"] &= rows["end"] < interrupted_after
