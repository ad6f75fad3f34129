"""Whether a search's answer holds, on queueing models. benchmarks/capacity.py runs 100 seeds."""

import numpy as np
import pytest

from tests.support.queues import Played, Queue, meets, true_capacity

SHORT, LONG = Queue(16, 0.3, 0.1, 15), Queue(8, 0.5, 0.025, 400)
BATCH = Queue(128, 0.05, 0.01, 100, per_request=0.0005)
MODELS = {
    "slots-p95": (SHORT, "rate", {"ttft_ms": {"p95": 800}}),
    "slots-each": (SHORT, "rate", {"ttft_ms": 800}),
    "slots-loose": (SHORT, "rate", {"ttft_ms": {"p95": 5000}}),
    "slots-users": (SHORT, "users", {"ttft_ms": 1500}),
    "one-slot": (Queue(1, 0.1, 0.02, 20), "rate", {"ttft_ms": {"p95": 2000}}),
    "long-p95": (LONG, "rate", {"ttft_ms": {"p95": 2000}}),
    "long-each": (LONG, "rate", {"ttft_ms": 2000}),
    "batch-each": (BATCH, "rate", {"tpot_ms": 30}),
    "batch-e2e": (BATCH, "rate", {"e2e_ms": 5000}),
    "batch-ttft": (Queue(256, 0.05, 0.01, 150, per_request=0.0002), "rate", {"ttft_ms": {"p95": 1000}}),
    "batch-users": (BATCH, "users", {"e2e_ms": {"p95": 6000}}),
    "batch-long": (Queue(128, 0.1, 0.01, 500, per_request=0.0005), "rate", {"tpot_ms": {"p95": 30}}),
}


def trial(queue, over, slo, true, seed, **settings):
    """Whether the answer holds ten times as long, its share of the truth, whether the interval covers that,
    and the search's requests and seconds."""
    played = Played(queue, {"search.over": over, "slo": slo, **settings}, seed)
    result = played.search()
    cost = len(played.run.records), played.now
    if result.best is None:
        return False, 0, False, *cost
    value, (low, high) = result.capacity.value, result.capacity.interval
    longer = queue.play(over, value, 10 * result.steps[result.best].duration_s, (seed, 999), queue.reply)
    return meets(slo, longer), value / true, low <= true <= high, *cost


@pytest.mark.parametrize("name", ["slots-p95", "batch-each"])
def test_the_answer_holds_and_is_near_the_truth(name):
    true = true_capacity(*MODELS[name], requests=40_000)
    holds, share, covers, _, _ = np.array([trial(*MODELS[name], true, seed) for seed in range(10)]).T
    assert holds.mean() >= 0.9 and covers.mean() >= 0.9 and 0.85 <= np.median(share) <= 1
