"""A server with slots and a queue, under stages of load, with clients that may time out and retry.

It shares nothing with the product. `python -m tests.support.spikes` prints the figures of docs/production.md.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from llm_users.datatypes.run_info import Phase
from llm_users.metrics.findings import find
from tests.support.records import START, failure, record, run_of

PREFILL, TOKENS, BOUND = 0.05, 10, 1.0


@dataclass(frozen=True)
class Server:
    """Times are seconds. With `queue`, it answers 429 beyond that many that wait.

    It works on a request that has timed out as on any other.
    """

    slots: int = 8
    reply: float = 0.4
    queue: float = math.inf
    timeout: float = math.inf
    attempts: int = 1


def play(server, stages, seed, settings=None):
    """`stages` are (rate, seconds, judge). Gives the run, and times until which a wait was too long."""
    rng, phases, events, begin = np.random.default_rng(seed), [], [], 0.0
    for index, (rate, seconds, judge) in enumerate(stages):
        phases.append(Phase(start=START + begin, end=START + begin + seconds, rate=rate, stage=index))
        phases[-1].judge = judge
        starts = rng.uniform(begin, begin + seconds, rng.poisson(rate * seconds)).tolist()
        events += [(at, at, index, 1) for at in starts]
        begin += seconds
    heapq.heapify(events)
    free, waiting, records, too_long = [0.0] * server.slots, deque(), [], []
    while events:
        now, first, stage, attempt = heapq.heappop(events)
        while waiting and waiting[0] <= now:
            waiting.popleft()
        fields = {"stage": stage, "attempt": attempt, "retry_wait_ms": 1000 * (now - first)}
        error, ended = "http_429", now + 0.002
        if len(waiting) < server.queue:
            began, work = max(free[0], now), server.reply * rng.lognormal(-0.045, 0.3)
            heapq.heapreplace(free, began + PREFILL + work)
            waiting.append(began)
            if free[0] + PREFILL - BOUND > now:  # Whoever came before then would have waited too long.
                too_long.append(free[0] + PREFILL - BOUND)
            if began + PREFILL - now <= server.timeout:
                ttft = 1000 * (began + PREFILL - first)
                records.append(record(first, ttft, 1000 * work / (TOKENS - 1), TOKENS, **fields))
                continue
            error, ended = "timeout", now + server.timeout
        again = attempt < server.attempts
        records.append(failure(first, error, e2e_ms=1000 * (ended - first), superseded=again, **fields))
        if again:
            pause = 0.5 * 2 ** (attempt - 1) * rng.uniform(0.75, 1)
            heapq.heappush(events, (ended + pause, first, stage, attempt + 1))
    load = [{"rate": rate, "duration": seconds, "judge": judge} for rate, seconds, judge in stages]
    settings = {"load.stages": load, "slo.ttft_ms": 1000 * BOUND, **(settings or {})}
    records.sort(key=lambda each: each.start + each.e2e_ms / 1000)
    return run_of(records, settings, duration=begin, stages=phases), too_long


def spike(rate=10, peak=40, seconds=10, after=90):
    return [(rate, 20, True), (peak, seconds, False), (rate, after, True)]


def recovery_error(seed):
    """Of a drawn spike: the error in its time to recover, as a share of 10% or a second, and the truth."""
    rng = np.random.default_rng([seed, 1])
    slots = int(rng.choice([4, 8, 32]))
    capacity, seconds = slots / 0.45, float(rng.uniform(5, 15))
    stages = spike(capacity * rng.uniform(0.3, 0.7), capacity * rng.uniform(1.5, 3), seconds, 150)
    run, too_long = play(Server(slots), stages, seed)
    found, end = run.summary().stages[1].recovery_s, 20 + seconds
    # The truth needs no request to see it: it is when the backlog fell below the bound, for a good while.
    times = np.array([end, *(at for at in too_long if at > end), math.inf])
    truth = times[np.argmax(np.diff(times) > 3)] - end
    return abs(found - truth) / max(0.1 * truth, 1), truth


def healthy_outages(seed):
    """At 30 to 75% of the capacity, under a bound for each request, on p95, or on the median itself."""
    rng = np.random.default_rng([seed, 2])
    slots = int(rng.choice([4, 8, 32]))
    slo = [{"ttft_ms": 1000}, {"ttft_ms": {"p95": 800}}, {"e2e_ms": {"p50": 600}}][seed % 3]
    stages = [(slots / 0.45 * rng.uniform(0.3, 0.6 if slots == 4 else 0.75), 60, True)]
    summary = play(Server(slots), stages, seed, {"slo": slo})[0].summary()
    return summary.outages if summary.outcome.passed else None


def findings_of(run):
    return {
        type(each).__name__: each for each in find(lambda: [run.records], run.summary(), run.config).findings
    }


if __name__ == "__main__":
    errors, truths = np.array([recovery_error(seed) for seed in range(300)]).T
    print(f"recovery: {(errors <= 1).sum()} of 300 within 10% or 1 s, worst {errors.max():.2f} of that")
    print(f"true times from {truths.min():.1f} to {truths.max():.1f} s")
    passed = [found for seed in range(1000) if (found := healthy_outages(seed)) is not None]
    print(f"healthy: {sum(map(bool, passed))} of {len(passed)} runs that passed had an outage")
    for name, server in {
        "retries after timeouts": Server(timeout=2, attempts=3),
        "no retries": Server(timeout=2),
        "retries after 429s": Server(queue=8, attempts=3),
    }.items():
        runs = (play(server, spike(), seed)[0] for seed in range(100))
        print(f"{name}: {sum('RetryStorm' in findings_of(run) for run in runs)} of 100 got retry_storm")
