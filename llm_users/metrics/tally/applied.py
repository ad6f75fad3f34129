"""How much of the planned load was lost, and to whom."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from llm_users.datatypes.run_info import RunInfo, UserTime, WorkerInfo
from llm_users.metrics.judge.evidence import LoadEvidence
from llm_users.metrics.judge.tester import FULL_CPU
from llm_users.metrics.tally.group import Requests

_ON_TIME_MS = 250
"""A request that left later than this was not sent on time."""


def _stalled_seconds(workers: Collection[WorkerInfo], begin: float, end: float, share: float) -> list[float]:
    """Of each process, between two Unix times. Of a stall whose time is not known, `share` counts."""
    return [
        sum(max(min(high, end) - max(low, begin), 0) for low, high in w.stalls)
        if w.stalls
        else w.stalled_s * share
        for w in workers
    ]


def _held_s(times: list[UserTime], unjudged: set[int]) -> dict[str, float]:
    """Of one load, by the cause, in seconds of all its users."""
    held, planned_s = defaultdict[str, float](float), sum(each.planned_s for each in times)
    for_each_user = sum(each.seconds for each in times) / planned_s if planned_s else 0
    for each in times:
        for cause, user_s in () if each.stage in unjudged else each.held_s.items():
            held[f"{cause}, for {each.tenant}" if each.tenant else cause] += user_s * for_each_user
    return held


def load_evidence(
    requests: Requests, run: RunInfo, stage: int | None, span: tuple[float, float], run_end: float
) -> LoadEvidence:
    """`stage` is None for the whole run. Times are seconds since the load began."""
    (begin, end), totals, workers = span, requests.totals, run.workers.values()
    seconds, arrivals = end - begin, max(requests.counts.sent + totals.dropped, 1)
    times = [each for each in run.user_time if stage in (None, each.stage)]

    # A process with time to spare loses less between two requests than any real client does.
    full = any(worker.cpu_mean >= FULL_CPU for worker in workers)
    idle_s = (totals.idle_ms + full * totals.brief_idle_ms) / 1000
    closed_s = sum({each.stage: each.seconds for each in times}.values())  # Loads share a stage's time.
    planned_s = sum(each.planned_s for each in times)
    if not planned_s:
        closed_s, planned_s = seconds, idle_s + totals.open_ms / 1000
    for_each_user = closed_s / planned_s if planned_s else 0
    unjudged = {index for index, phase in enumerate(run.stages) if not phase.judge} - {stage}
    by_load = [
        [each for each in times if each.tenant == tenant] for tenant in dict.fromkeys(t.tenant for t in times)
    ]
    held = max((_held_s(own, unjudged) for own in by_load), key=lambda each: sum(each.values()), default={})
    if times:
        stuck = requests.hung_warmups
        inside = np.minimum(stuck["end"], end) - np.maximum(stuck["end"] - stuck["textless"] / 1000, begin)
        held["requests of the warm-up hung"] = float(inside.clip(0).sum()) * for_each_user
    dropped = (requests.judged if stage is None or run.stages[stage].judge else requests).totals.dropped
    held["load.max_in_flight was reached"] = dropped / arrivals * seconds

    # A late request stands for its share of the time, or for its own delay if that is less.
    lags, counts = requests.histograms.filled("send_lag_ms")
    late_s = float((np.minimum(lags / 1000, seconds / arrivals) * counts)[lags > _ON_TIME_MS].sum())
    waiting_s = (idle_s + sum(each.unstarted_s for each in times)) * for_each_user
    stalls = _stalled_seconds(
        workers, run.start + begin, run.start + end, min(seconds / max(run_end, 1e-9), 1)
    )
    return LoadEvidence(
        seconds=seconds,
        waiting_s=waiting_s,
        late_s=late_s,
        stalled_s=sum(stalls) / max(len(stalls), 1),
        longest_stalled_s=max(stalls, default=0),
        held_s=dict(held),
    )
