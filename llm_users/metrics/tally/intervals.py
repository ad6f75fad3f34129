"""How far a figure may be from the truth, by chance alone.

Requests close in time share a queue and a batch, so they are not independent. The unit of evidence is
therefore a block, a tenth of the run: a block bootstrap gives the standard error, which is widened where
neighbouring blocks are still alike, and Student's t allows for there being so few blocks.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.datatypes.figures import LATENCIES
from llm_users.metrics.stats.arrays import Floats, tidy
from llm_users.metrics.stats.quantiles import PERCENTILES, quantiles
from llm_users.metrics.stats.significance import CONFIDENCE, student_t, wilson
from llm_users.metrics.summary import Group, Interval, Metrics, Stats
from llm_users.metrics.tally.hung import Suspects
from llm_users.metrics.tally.timeline import Series, Timeline, bucket_values
from llm_users.metrics.tally.totals import Fates

BLOCKS = 10
_FEWEST_BLOCKS = 5
_FEWEST_REQUESTS = 20
_NEEDED = {"p50": _FEWEST_REQUESTS, "p90": 100, "p99": 300}
"""With fewer samples than these, a bootstrap gives intervals that are too narrow."""
_PIECES = 4
_MOST_CORRELATION = 0.85
_RESAMPLES = 200
_RESOLUTION = 0.003
"""The standard error that buckets 1% wide add to a percentile."""


def _blocks(table: NDArray[Any], weights: Floats, count: int = BLOCKS) -> Floats:
    """Sum consecutive rows into at most `count` blocks of about equal weight."""
    rows = np.flatnonzero(weights)
    if not len(rows):
        return np.zeros((0, *table.shape[1:]))
    reached = np.cumsum(weights[rows])
    block = ((reached - weights[rows] / 2) / reached[-1] * count).astype(np.intp)
    return np.add.reduceat(table[rows], np.flatnonzero(np.diff(block, prepend=-1)), dtype=np.float64)


def _stderr_of_ratio(parts: Floats, wholes: Floats) -> float:
    residuals = parts - wholes * parts.sum() / wholes.sum()
    return float(math.sqrt((residuals**2).sum() * len(parts) / (len(parts) - 1)) / wholes.sum())


def _widening(sums: Floats, weights: Floats) -> float:
    """How much a standard error must grow for correlation that reaches from one block into the next.

    Ten blocks are too few to show it, so it is fitted to shorter ones as an AR(1) process.
    """
    parts, wholes = _blocks(np.column_stack((sums, weights)), weights, _PIECES * BLOCKS).T
    residuals, pieces = parts - wholes * parts.sum() / wholes.sum(), max(len(parts) / BLOCKS, 1)
    if np.abs(residuals).max() <= 1e-9 * parts.sum():
        return 1
    r = min(max((residuals[1:] * residuals[:-1]).sum() / (residuals**2).sum(), 0), _MOST_CORRELATION)
    return 1 / math.sqrt(1 - 2 * r * (1 - r**pieces) / (pieces * (1 - r**2)))


def _entry(low: float, high: float, stderr: float, blocks: int) -> Interval:
    return Interval(tidy(low), tidy(high), tidy(stderr), blocks)


def _around(value: float, stderr: float, blocks: int) -> Interval:
    """Symmetric on a log scale, as these figures cannot be negative."""
    factor = math.exp(min(student_t(CONFIDENCE, blocks - 1) * stderr / value, 20))
    return _entry(value / factor, value * factor, stderr, blocks)


def _latency_intervals(
    stats: Stats, counts: NDArray[Any], buckets: Floats, sums: Floats
) -> dict[str, Interval]:
    if not counts.any() or not stats.mean or stats.count < _FEWEST_REQUESTS:
        return {}
    weights = counts.sum(axis=1, dtype=np.float64)
    blocks = _blocks(counts, weights)
    count = len(blocks)
    if count < _FEWEST_BLOCKS:
        return {}
    widening, spread = _widening(sums, weights), _RESOLUTION
    stderr = _stderr_of_ratio(_blocks(sums, weights), blocks.sum(axis=1))
    found = {"mean": _around(stats.mean, stderr * widening, count)}
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    resampled = np.einsum("rb,bk->rk", draws.astype(np.float64), blocks)
    for key, needed in _NEEDED.items():
        if stats.count >= needed and stats.of(key) > 0:
            logs = np.log(bucket_values(quantiles(buckets, PERCENTILES[key], resampled, "smooth")))
            # A tail is never surer than the percentile below it, though few samples can make it look so.
            spread = max(
                spread, math.hypot(logs.std() * widening * math.sqrt(count / (count - 1)), _RESOLUTION)
            )
            found[key] = _around(stats.of(key), spread * stats.of(key), count)
    return found


def intervals(
    group: Group, timeline: Timeline, hung: Suspects, begin: float, end: float
) -> dict[str, Interval]:
    """Intervals for the figures of the requests that started from `begin` to `end`."""
    slices, found = timeline.slices, {}
    rows = slices.between(begin, end)
    totals = Fates[Floats](*timeline.fates[rows].T)
    hung_by_row, more_judged = (
        np.bincount(slices.rows(each["start"]), minlength=slices.count)[rows]
        for each in (hung, hung[hung["judgeable"]])
    )
    failed = totals.failed - totals.superseded - totals.tester_errors + totals.dropped + hung_by_row
    for name, share, parts, wholes in (
        ("error_rate", group.error_rate, failed, failed + totals.ok),
        ("attainment", group.slo.attainment, totals.good, totals.judged + more_judged),
    ):
        if share is not None and wholes.sum() >= _FEWEST_REQUESTS:
            blocks = _blocks(np.column_stack((parts, wholes)), wholes)
            stderr = _stderr_of_ratio(*blocks.T) if len(blocks) >= _FEWEST_BLOCKS else 0
            critical = student_t(CONFIDENCE, math.inf)
            found[name] = _entry(*wilson(share, wholes.sum(), stderr, critical), stderr, len(blocks))
    if group.requests.ok < _FEWEST_REQUESTS:
        return found
    for name, amounts in (
        ("requests_per_s", timeline.completed[rows]),
        ("output_tokens_per_s", timeline.tokens_out[rows]),
    ):
        seconds = np.full(len(amounts), slices.width)
        if (value := group.throughput.of(name)) and len(amounts) >= _FEWEST_BLOCKS:
            blocks = _blocks(np.column_stack((amounts, seconds)), seconds)
            found[name] = _around(value, _stderr_of_ratio(*blocks.T), len(blocks))
    return found | latency_intervals(group.metrics, LATENCIES, timeline, begin, end)


def latency_intervals(
    metrics: Metrics, names: Sequence[str], series: Series | Timeline, begin: float, end: float
) -> dict[str, Interval]:
    """`names` are the latencies that the series holds."""
    rows, found = series.slices.between(begin, end), dict[str, Interval]()
    for index, name in enumerate(names):
        if stats := metrics[name]:
            entries = _latency_intervals(stats, *series.counts.of(index, rows), series.sums[rows, index])
            found |= {f"{name}.{key}": entry for key, entry in entries.items()}
    return found
