"""The data behind the pictures, of a size that does not depend on the run's."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.metrics.batch import LATENCIES, TOTALS
from llm_users.metrics.histogram import PERCENTILES, Floats, Histograms, Json
from llm_users.metrics.timeline import Timeline, quantile

_BARS = 60
_CURVE = (0, 1, 5, *range(10, 95, 5), 92.5, 95, 97.5, 99, 99.5, 99.9, 100)


def listed(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else round(value, 4) + 0.0 for value in values.tolist()]


def timeline_chart(timeline: Timeline) -> Json:
    slices = timeline.slices
    step = max(slices.width, 1.0)
    firsts = np.arange(0, slices.used, round(step / slices.width))

    def joined(table: NDArray[Any]) -> Floats:
        return np.add.reduceat(table[: slices.used], firsts, dtype=np.float64)

    def spread(counts: Floats) -> Json | None:
        keys = ("p50", "p90", "p99")
        return {key: listed(quantile(counts, PERCENTILES[key])) for key in keys} if counts.any() else None

    totals = dict(zip(TOTALS, joined(timeline.totals).T, strict=True))
    times = np.arange(len(firsts)) * step
    open_seconds = (times + step) * np.cumsum(joined(timeline.opened)) - np.cumsum(joined(timeline.opened_at))
    return {
        "step_s": step,
        "t": times.tolist(),
        "sent_per_s": listed(sum(totals[name] for name in ("ok", "failed", "cut_off", "warmup")) / step),
        "ok_per_s": listed(totals["ok"] / step),
        "failed_per_s": listed((totals["failed"] + totals["dropped"]) / step),
        "input_tokens_per_s": listed(joined(timeline.tokens_in) / step),
        "output_tokens_per_s": listed(joined(timeline.tokens_out) / step),
        "in_flight": listed(np.diff(open_seconds, prepend=0) / step),
        "touched": listed(totals["touched"]),
        "attainment": listed(totals["good"] / np.where(totals["judged"], totals["judged"], np.nan)),
        "errors": {name: listed(joined(counts)) for name, counts in sorted(timeline.errors.items())},
        **{name: spread(joined(timeline.counts[:, index])) for index, name in enumerate(LATENCIES)},
    }


def distribution(histograms: Histograms, name: str) -> Json | None:
    curve = histograms.quantiles(name, [point / 100 for point in _CURVE])
    if curve is None:
        return None
    low = max(curve[0], 0.01) / 1.005
    high = max(curve[-1], 0.01) * 1.005
    # A bar narrower than two buckets would show the buckets rather than the data.
    edges = np.geomspace(low, high, int(np.clip(math.log(high / low) / 0.02, 1, _BARS)) + 1)
    means, counts = histograms.filled(name)
    bars, _ = np.histogram(np.clip(means, low, high), edges, weights=counts)
    return {
        "edges": listed(edges),
        "counts": bars.tolist(),
        "percentiles": [list(point) for point in zip(_CURVE, curve, strict=True)],
    }
