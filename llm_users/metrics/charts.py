"""The data behind the pictures, of a size that does not depend on the run's."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.metrics.batch import LATENCIES
from llm_users.metrics.histogram import PERCENTILES, Floats, Histograms, Json, buckets_of, value_at
from llm_users.metrics.timeline import OUTCOMES, Timeline, quantile

_BARS = 60
_CURVE = (0, 1, 5, *range(10, 95, 5), 92.5, 95, 97.5, 99, 99.5, 99.9, 100)


def listed(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else round(value, 4) + 0.0 for value in values.tolist()]


def timeline_chart(timeline: Timeline) -> Json:
    slices = timeline.slices
    step = max(slices.width, 1.0)
    firsts = np.arange(0, slices.used, round(step / slices.width))

    def joined(table: NDArray[Any]) -> Floats:
        rows = table[: slices.used].astype(np.float64)
        return rows if step == slices.width else np.add.reduceat(rows, firsts)

    def spread(counts: NDArray[np.uint32], first: int) -> Json | None:
        if not counts.any():
            return None
        rows = joined(counts)
        return {key: listed(quantile(rows, PERCENTILES[key], first=first)) for key in ("p50", "p90", "p99")}

    totals = dict(zip(OUTCOMES, joined(timeline.totals).T, strict=True))
    times = np.arange(len(firsts)) * step
    open_seconds = (times + step) * np.cumsum(joined(timeline.opened)) - np.cumsum(joined(timeline.opened_at))
    return {
        "step_s": step,
        "t": times.tolist(),
        "sent_per_s": listed((totals["ok"] + totals["failed"] + totals["cut_off"] + totals["warmup"]) / step),
        "completed_per_s": listed(joined(timeline.completed) / step),
        "input_tokens_per_s": listed(joined(timeline.tokens_in) / step),
        "output_tokens_per_s": listed(joined(timeline.tokens_out) / step),
        "in_flight": listed(np.diff(open_seconds, prepend=0) / step),
        "touched": listed(totals["touched"]),
        "attainment": listed(totals["good"] / np.where(totals["judged"], totals["judged"], np.nan)),
        "errors": {name: listed(joined(counts)) for name, counts in sorted(timeline.errors.items())},
        **{name: spread(*timeline.counts.of(index, slice(None))) for index, name in enumerate(LATENCIES)},
    }


def distribution(histograms: Histograms, name: str) -> Json | None:
    curve = histograms.quantiles(name, [point / 100 for point in _CURVE])
    if curve is None:
        return None
    means, counts = histograms.filled(name)
    buckets = buckets_of(means)
    # A whole number of buckets to a bar, or the bars would show the buckets rather than the data.
    each = math.ceil((buckets[-1] - buckets[0] + 1) / _BARS)
    bars = np.bincount((buckets - buckets[0]) // each, counts).astype(np.int64)
    edges = value_at(buckets[0] + each * np.arange(len(bars) + 1.0))
    return {
        "edges": listed(edges),
        "counts": bars.tolist(),
        "percentiles": [list(point) for point in zip(_CURVE, curve, strict=True)],
    }
