"""Seeded runs, healthy or with one cause planted. Each gives its records and the true figures."""

import numpy as np
from msgspec.structs import replace

from llm_users.metrics import findings
from tests.support.records import as_json, config_with, run_of
from tests.support.served import Served, retimed, token_times

URLS = [f"http://localhost:808{number}" for number in range(3)]
CONFIG = config_with({"target.url": URLS})
NOTHING_KNOWN = run_of([]).summary()


def summary_with(**parts):
    return replace(NOTHING_KNOWN, **parts)


def find(records, summary=None):
    """The findings as summary.json has them, and the picture."""
    records = sorted(records, key=lambda record: record.start + record.e2e_ms / 1000)
    found = findings.find(lambda: [records], summary or NOTHING_KNOWN, CONFIG)
    return found._replace(findings=as_json(found.findings))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def server(rng, **given):
    drawn = {
        "base": rng.uniform(20, 100),
        "per_token": rng.uniform(0.02, 0.08),
        "step": rng.uniform(15, 40),
        "step_per_request": pick(rng, 0, 0.2),
        "noise": rng.uniform(0.02, 0.25),
        "ramp": pick(rng, 0, 3000),
    }
    return Served(rng, **drawn | given)


def healthy(rng):
    load = pick(
        rng,
        *({"users": users} for users in ((1,), (4,), (16,), (2, 8, 24))),
        *({"rates": rates} for rates in ((1,), (6,), (1, 4, 10))),
        {"users": (12,), "think": 1000},
    )
    workload = {
        "prompts": pick(rng, ((550, 550),), ((200, 1000),), ((50, 200),) * 4 + ((2000, 4000),)),
        "outputs": pick(rng, (60, 61), (30, 100), (5, 150)),
        "turns": pick(rng, 1, 1, 4),
        "streams": pick(rng, True, True, True, False),
        "accepted": pick(rng, 1, 1, 1, 3),
        "noise": rng.uniform(0.01, 0.4),
        "drift": rng.uniform(0, 0.1),
    }
    seed, urls = rng.integers(1 << 32), pick(rng, URLS[:1], URLS[:1], URLS[:1], URLS[:2])
    records = []
    for url in urls:
        replica = server(np.random.default_rng(seed), url=url, **load, **workload)
        replica.rng = rng
        records += replica.run()
    return records, {}


def _waiting(model):
    records = model.run()
    return records, {"wait_ms": np.mean(model.waits), "prefill_ms_per_1000_tokens": 1000 * model.per_token}


def slots(rng):
    limit = pick(rng, 2, 4, 8, 16)
    users = pick(rng, (2 * limit,), (4 * limit,), (limit // 2, limit, 2 * limit, 4 * limit))
    duration = 30_000 * max(1, 8 // limit)
    return _waiting(server(rng, slots=limit, users=users, prompts=((200, 4000),), duration=duration))


def memory(rng):
    """A queue with no fixed number of slots: requests are let in while their tokens fit."""
    load = pick(rng, {"users": (8, 16, 48)}, {"rates": (3, 6, 20)})
    return _waiting(server(rng, kv_tokens=30_000, prompts=((200, 4000),), duration=45_000, **load))


def long_prompts(rng):
    model = server(rng, rates=(3,), per_token=rng.uniform(0.1, 0.3), prompts=((500, 12_000),))
    return model.run(), {"prefill_ms_per_1000_tokens": 1000 * model.per_token}


def blocking_prefill(rng):
    load = pick(rng, {"users": (12,), "ramp": 3000}, {"rates": (5,)})
    prompts = ((20, 100),) * pick(rng, 5, 12) + ((4000, 9000),)
    model = server(rng, blocking=True, per_token=rng.uniform(0.04, 0.08), prompts=prompts, **load)
    return model.run(), {"pause_ms": np.mean(model.pauses), "prefill_share": 1, "cause": "prefill"}


def prefill_in_step(rng):
    """As Dynamo's mocker does it: even a short prompt takes a long step, and prompts are batched."""
    load = pick(rng, {"users": (8,), "ramp": 3000}, {"rates": (3,)})
    prompts = pick(rng, ((100, 600),), ((100, 2000),), ((50, 100),) * 8 + ((7000, 7000),))
    model = server(rng, blocking=True, in_step=True, base=rng.uniform(80, 120), prompts=prompts, **load)
    records = model.run()
    streamed = sum(record.e2e_ms - record.ttft_ms for record in records)
    return records, {"lost_share": model.lost_ms / streamed, "prefill_share": 1, "cause": "prefill"}


def freezes(rng):
    starts = np.arange(2000, 28_000, 3000) + rng.uniform(0, 1000, 9)
    model = server(rng, users=(10,), freezes=[(start, rng.uniform(250, 600)) for start in starts])
    return model.run(), {"pause_ms": np.mean(model.pauses), "cause": None}


def cache_misses(rng):
    model = server(rng, users=(8,), turns=6, miss=pick(rng, 0.3, 0.6, 1), prompts=((500, 1500),))
    return model.run(), {"ttft_cost_ms": np.mean(model.missed_ms)}


def slow_replica(rng):
    factor, streams, slow = rng.uniform(1.4, 2.5), pick(rng, True, True, False), pick(rng, *URLS)
    load, records = pick(rng, {"users": (4,)}, {"rates": (2,)}), []
    for url in URLS:
        step = 20 * (factor if url == slow else 1)
        records += Served(rng, url=url, step=step, streams=streams, **load).run()
    return records, {"ratio": factor, "url": slow}


def silence(rng):
    length = rng.uniform(4000, 12_000)
    load = pick(rng, {"users": (8,)}, {"rates": (4,)})
    model = server(rng, freezes=[(rng.uniform(10_000, 40_000), length)], duration=60_000, **load)
    return model.run(), {"silent_s": length / 1000}


def held_back(rng):
    """A proxy passes on a full buffer, or the whole reply."""
    records, delays = server(rng, users=(8,), outputs=(80, 120)).run(), []
    size, part = pick(rng, (12, 1), (25, 1), (25, 0.3), (1000, 0.3))
    for record in records:
        if rng.random() < part:
            times = token_times(record)
            passed = times[np.minimum(np.arange(len(times)) // size * size + size, len(times)) - 1]
            delays.append(passed[0] - times[0])
            retimed(record, passed).buffered = True
    return records, {"delay_ms": np.mean(delays), "held_share": len(delays) / len(records)}


CAUSES = {
    slots: "waiting",
    memory: "waiting",
    long_prompts: "prefill",
    blocking_prefill: "pauses",
    prefill_in_step: "pauses",
    freezes: "pauses",
    cache_misses: "cache_misses",
    slow_replica: "slow_replica",
    silence: "silence",
    held_back: "held_back",
}


def trial(cause, seed):
    """The findings of one run, the one of the planted kind, and whether its figures are within 20%."""
    records, truth = cause(np.random.default_rng(seed))
    # Only silence is read from the summary, which takes longer to make than the findings.
    summary = run_of(records, duration=60).summary() if cause is silence else None
    found = find(records, summary).findings
    named = next((finding for finding in found if finding["kind"] == CAUSES.get(cause)), None)

    def agrees(value, true):
        return (
            value == true if value is None or isinstance(true, str | None) else abs(value / true - 1) <= 0.2
        )

    return found, named, bool(named) and all(agrees(named[key], true) for key, true in truth.items())


if __name__ == "__main__":
    # The figures of docs/findings.md, on other seeds than the tests'.
    seeds = range(1000, 1100)
    for cause in CAUSES:
        trials = [trial(cause, seed) for seed in seeds]
        named, sized = sum(bool(named) for _, named, _ in trials), sum(sized for *_, sized in trials)
        print(f"{cause.__name__}: named in {named} of {len(seeds)}, and sized within 20% in {sized}")
    alarms = sum(bool(trial(healthy, seed)[0]) for seed in range(1000, 1500))
    print(f"healthy: a finding in {alarms} of 500")
