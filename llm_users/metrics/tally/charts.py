"""The data behind the report's pictures, of a size that does not depend on the run's."""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from llm_users.datatypes.figures import LATENCIES
from llm_users.metrics.stats.arrays import Floats, tidy
from llm_users.metrics.stats.histogram import Histograms, buckets_of, value_at
from llm_users.metrics.stats.quantiles import PERCENTILES, quantiles
from llm_users.metrics.tally.cache import CacheBin
from llm_users.metrics.tally.timeline import Timeline, bucket_values
from llm_users.metrics.tally.totals import Fates

_BARS = 60
CHARTED = ("p50", "p90", "p99")

Values = list[float | None]
Percentiles = dict[str, Values]
"""For each of CHARTED, its values over time."""


class TimelineData(Struct):
    """Each list has a value for each of `times`, which are `step_s` apart. Times count from `start`."""

    start: float
    measured_from_s: float
    measured_to_s: float
    step_s: float
    times: list[float]
    sent_per_s: Values
    retries_per_s: Values
    completed_per_s: Values
    input_tokens_per_s: Values
    output_tokens_per_s: Values
    in_flight: Values
    attainment: Values
    errors: dict[str, list[float]]
    latencies: dict[str, Percentiles]


class Distribution(Struct):
    edges: list[float]
    counts: list[int]


class Scatter(Struct):
    """An even sample of the successful requests."""

    scenarios: list[str]
    figures: dict[str, Values]


class ChartData(Struct):
    timeline: TimelineData
    distributions: dict[str, Distribution]
    scatter: Scatter
    cache: list[CacheBin]


def listed(values: Floats) -> Values:
    return [None if math.isnan(value) else round(value, 4) + 0.0 for value in values.tolist()]


def timeline_data(timeline: Timeline, start: float, begin: float, end: float) -> TimelineData:
    slices = timeline.slices
    step = max(slices.width, 1.0)
    firsts = np.arange(0, slices.used, round(step / slices.width))

    def joined(table: NDArray[Any]) -> Floats:
        rows = table[: slices.used].astype(np.float64)
        return rows if step == slices.width else np.add.reduceat(rows, firsts)

    latencies = {}
    for index, name in enumerate(LATENCIES):
        counts, buckets = timeline.counts.of(index, slice(None))
        if counts.any():
            middles, rows = bucket_values(buckets + 0.5), joined(counts)
            latencies[name] = {
                key: listed(quantiles(middles, PERCENTILES[key], rows, "inverted_cdf")) for key in CHARTED
            }
    fates = Fates[Floats](*joined(timeline.fates).T)
    times = np.arange(len(firsts)) * step
    open_seconds = (times + step) * np.cumsum(joined(timeline.opened)) - np.cumsum(joined(timeline.opened_at))
    return TimelineData(
        start=start,
        measured_from_s=tidy(begin),
        measured_to_s=tidy(end),
        step_s=step,
        times=times.tolist(),
        sent_per_s=listed(joined(timeline.sent) / step),
        retries_per_s=listed(joined(timeline.retries) / step),
        completed_per_s=listed(joined(timeline.completed) / step),
        input_tokens_per_s=listed(joined(timeline.tokens_in) / step),
        output_tokens_per_s=listed(joined(timeline.tokens_out) / step),
        in_flight=listed(np.diff(open_seconds, prepend=0) / step),
        attainment=listed(fates.good / np.where(fates.judged, fates.judged, np.nan)),
        errors={name: joined(counts).tolist() for name, counts in sorted(timeline.errors.items())},
        latencies=latencies,
    )


def distribution(histograms: Histograms, name: str) -> Distribution:
    means, counts = histograms.filled(name)
    buckets = buckets_of(means)
    # A whole number of buckets to a bar, or the bars would show the buckets rather than the data.
    each = math.ceil((buckets[-1] - buckets[0] + 1) / _BARS)
    bars = np.bincount((buckets - buckets[0]) // each, counts).astype(np.int64)
    edges = value_at(buckets[0] + each * np.arange(len(bars) + 1.0))
    return Distribution([round(edge, 4) for edge in edges.tolist()], bars.tolist())
