"""What a rising load shows: the bend, and the best load. Sweeps, searches and set-ups all ask here."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from llm_users.metrics.summary import Group, Stage, Summary, Sweep

BEND_EXPONENT = 0.5
"""Past the bend, throughput grows by less than this power of the load."""
_SIGMAS = 2
_DRIFT = 0.02
"""The share by which a server's speed may differ from one stage to the next, unseen within either."""


class Served(NamedTuple):
    """What one load got from the server."""

    load: float
    """The users that were held, or the requests a second that really arrived."""
    throughput: float
    """For users, output tokens or else requests a second. For a rate, requests of mean length a second."""
    error: float
    """The throughput's relative standard error, at that load."""


def _served_to_users(window: Group, users: int) -> Served:
    tokens = window.throughput.output_tokens_per_s
    name, latency = ("output_tokens_per_s", "ms_per_output_token") if tokens else ("requests_per_s", "e2e_ms")
    throughput, error = window.throughput.of(name) or 0, 0.0
    if throughput and (interval := window.intervals.get(name)):
        error = interval.stderr / throughput
    elif (stats := window.metrics.get(latency)) and stats.p50:
        # Users go as fast as their replies. From p50 to p90 is 1.28 deviations, which leaves some to spare.
        error = math.log(stats.p90 / stats.p50) / math.sqrt(stats.count)
    return Served(users, throughput, math.hypot(error, _DRIFT))


def _served_at_rate(window: Group, seconds: float) -> Served:
    """The work done is held against the work that arrived, so chance in arrivals or lengths cancels out."""
    count = window.requests.begun + window.requests.dropped
    if not (count and seconds):
        return Served(0, 0, 0)
    arrived, tokens = count / seconds, window.throughput.output_tokens_per_s
    lengths, e2e, ttft = (window.metrics.get(name) for name in ("output_tokens", "e2e_ms", "ttft_ms"))
    done = tokens / lengths.mean if tokens and lengths and lengths.mean else window.throughput.requests_per_s
    throughput = min(done or 0, arrived)
    # The noise that remains is in the requests that were being served at the stage's two ends.
    in_service = throughput * max(e2e.mean - (ttft.mean if ttft else 0), 0) / 1000 if e2e else 0
    return Served(arrived, throughput, math.hypot(math.sqrt(max(in_service, 1)) / count, _DRIFT))


def served_by(window: Stage) -> Served:
    """What tenants got beside it is no part of that."""
    users, group, seconds = window.users_held or window.users, window.main_load or window, window.duration_s
    seconds += window.settling.seconds if window.main_load and window.settling else 0
    return _served_to_users(group, users) if users else _served_at_rate(group, seconds)


def bend_of(points: Sequence[Served]) -> int | None:
    """The point with the highest throughput² / load, if at some higher load that is lower beyond noise.

    The points are of one kind, users or rates, and may come in any order.
    """
    heights = {
        index: math.log(point.throughput / point.load**BEND_EXPONENT) if point.throughput else -math.inf
        for index, point in enumerate(points)
        if point.load
    }
    if not heights:
        return None
    top = max(heights, key=heights.__getitem__)
    falls = (
        heights[top] - height > _SIGMAS * math.hypot(points[top].error, points[index].error)
        for index, height in heights.items()
        if points[index].load > points[top].load
    )
    return top if any(falls) else None


def best_of(results: Sequence[bool | None], bend: int | None = None) -> int | None:
    """Of loads in rising order, the highest that passed below the first miss: a pass above one is luck.

    With no bound on latency a load passes however long it queues, so give the `bend` to stop there.
    """
    below = takewhile(lambda index: results[index] is not False, range(len(results)))
    passed = [index for index in below if results[index]]
    return max(
        (index for index in passed if bend is None or index <= bend), default=min(passed, default=None)
    )


def _size_of(stage: Stage) -> float:
    return float(stage.users or stage.rate or 0)


def rising(stages: Sequence[Stage]) -> list[Stage]:
    return sorted((s for s in stages if s.to is None and _size_of(s) and s.duration_s), key=_size_of)


def sweep_of(stages: Sequence[Stage]) -> Sweep | None:
    """For steady stages of one kind, each at a load of its own."""
    steady = rising(stages)
    kinds, sizes = {stage.users is None for stage in steady}, [_size_of(stage) for stage in steady]
    if len(steady) < 2 or len(kinds) > 1 or len(set(sizes)) < len(sizes) or not all(s.judge for s in stages):
        return None

    def index_of(place: int | None) -> int | None:
        return None if place is None else steady[place].index

    results = [stage.outcome.result for stage in steady]
    return Sweep(
        best=index_of(best_of(results)),
        missed=index_of(results.index(False) if False in results else None),
        bend=index_of(bend_of([served_by(stage) for stage in steady])),
    )


def best_stage(summary: Summary) -> int | None:
    """The index of a sweep's best load. Unlike `sweep.best`, it stops at the bend where there is no SLO."""
    steady = rising(summary.stages)
    bend = None if summary.has_slo else bend_of([served_by(stage) for stage in steady])
    best = best_of([stage.outcome.result for stage in steady], bend)
    return None if best is None else steady[best].index
