"""Runs of every kind that a report must show, from made-up, seeded records."""

from functools import cache

import msgspec
import numpy as np

from llm_users.config import dump_config
from llm_users.datatypes.record import Flow, pack_gaps
from llm_users.datatypes.run_info import Phase
from llm_users.metrics.server import ServerSample
from llm_users.reports import build
from llm_users.reports.folder.write import ResultsFolder
from llm_users.reports.html.pages import render
from tests.support.queues import Played, Queue
from tests.support.records import START, failure, record, run_of, synthetic_run

MARKUP = '</script><img src=x onerror="document.title=1"><!--<script>{{ 7 * 7 }}'
SLO = {"slo.ttft_ms": 250, "slo.tpot_ms": 35, "slo.attainment": 0.95, "slo.max_error_rate": 0.05}
REPLICAS = ["http://gpu-a:8000", "http://gpu-b:8000"]


def report_of(run, server=(), search=None):
    tally = run.tally()
    return render(tally.summary(), tally.charts(), dump_config(run.config), list(server), search)


def write(run, path, *, server=(), search=None):
    folder, tally = ResultsFolder.create(path, run.config), run.tally()
    folder.add(run.records)
    folder.add_flows(run.flows)
    for sample in server:
        folder.append_server(sample)
    build.finish(folder, tally, search)
    return folder.path


def samples(seconds, **more):
    return [
        ServerSample(**{"time": START + at, "queue": at % 7, "batch": 16, "cache": 0.25, **more})
        for at in seconds
    ]


@cache
def sweep():
    mix = {"workload.scenarios": [{"name": "chat"}, {"name": "rag", "slo": {"ttft_ms": 400}}]}
    settings = {**SLO, **mix, "cost_per_hour": 4.5}
    return synthetic_run(
        settings, rates=(5, 10, 20, 30), duration=15, failures=0.02, scenarios=("chat", "rag"), turns=2
    )


def searched():
    """A run and its search.json."""
    plan = {"search": {"over": "rate", "step_duration": 5, "peak": 100}, "cost_per_hour": 4.5}
    played = Played(Queue(16, 0.1, 0.02, 20), {**SLO, **plan})
    return played.run, played.search()


def batching(
    label, tpot_ms=10.0, slots=16, users=(1, 4, 16, 32), broken=None, seconds=20, seed=0, **settings
):
    """A sweep of users at a server that slows with its batch and queues beyond `slots`."""
    rng, records, stages = np.random.default_rng(seed), [], []
    for stage, count in enumerate(users):
        begin, end = stage * seconds, (stage + 1) * seconds
        stages.append(Phase(start=START + begin, end=START + end, users=count))
        gap = tpot_ms * (1 + min(count, slots) / 24)
        wait = 60 + max(count / slots - 1, 0) * (60 + 99 * gap)
        for at in (begin + rng.uniform(0, 0.5, count)).tolist():
            while at < end:
                ttft, tpot = wait * rng.lognormal(0, 0.15), gap * rng.lognormal(0, 0.03)
                made = record(at, ttft, tpot, 100, stage=stage, input_tokens=500)
                records.append(
                    failure(at, "http_503", "No capacity", stage=stage) if count == broken else made
                )
                at += made.e2e_ms / 1000
    load = {"load.stages": [{"users": count, "duration": seconds} for count in users]}
    terms = {"slo.ttft_ms": 500, "slo.tpot_ms": 30, "slo.attainment": 0.95, "cost_per_hour": 4}
    settings = {"label": label, "target.model": "demo", **load, **terms, **settings}
    return run_of(records, settings, duration=seconds * len(users), stages=stages)


def agents():
    """Conversations that reason, on two replicas whose cache lasts 20 s. Three requests hang."""
    rng, records = np.random.default_rng(0), []
    for number in range(60):
        at = rng.uniform(0, 30)
        for turn in range(1, 5):
            age, ideal = float(rng.lognormal(1.8, 1)), 2000 * (turn - 1)
            cached = ideal if age < 20 else 0
            ttft = (50 + (2000 * turn - cached) / 20) * rng.lognormal(0, 0.1)
            fields = {
                "id": f"5f1c9a7e-{number:04x}-{turn}",
                "server_id": f"chatcmpl-{rng.bytes(16).hex()}",
                "conversation": f"5f1c9a7e-{number:04x}",
                "url": REPLICAS[number % 2],
                "input_tokens": 2000 * turn,
                "cached_tokens": cached,
                "ideal_cached_tokens": ideal,
                "prefix_age_s": age if ideal else None,
                "reasoning_tokens": 30,
                "first_answer_ms": ttft + 600,
                "finish_reason": "tool_calls" if turn < 4 else "stop",
                "canary": True if number % 10 == 0 else None,
            }
            records.append(record(at, ttft, 20 * rng.lognormal(0, 0.03), 50, turn=turn, **fields))
            at += 5
    stuck = {"status": "cut_off", "error": "cut_off", "e2e_ms": 40_000.0, "silent_ms": 39_000.0}
    records += [record(10 + n, id=f"stuck-{n}", url=REPLICAS[0], **stuck) for n in range(3)]
    records += [
        failure(n, message="hiccup" if n == 0 else "out of memory", url=REPLICAS[1]) for n in range(5)
    ]
    slo = {"slo.ttft_ms": {"p90": 800, "p99": 2000}, "slo.first_answer_ms": 1500, "slo.max_error_rate": 0.05}
    settings = {"label": "agents", "target.model": "demo", "target.url": REPLICAS, "load.users": 60, **slo}
    return run_of(records, settings, duration=50)


def embeddings():
    rng = np.random.default_rng(0)
    took = (40 * rng.lognormal(0, 0.3, 400)).tolist()
    records = [
        record(n / 20, None, None, None, e2e_ms=ms, items=16, input_tokens=int(ms * 50), id=f"e-{n}")
        for n, ms in enumerate(took)
    ]
    flows = [
        Flow(name="rag", status="ok", start=START + n / 20, elapsed=n / 20, flow_ms=3 * ms)
        for n, ms in enumerate(took)
    ]
    flows[0] = msgspec.structs.replace(flows[0], status="failed", error="check_failed")
    settings = {"target.api": "openai-embeddings", "target.model": "bge", "load.rate": 20, "cost_per_hour": 1}
    return run_of(
        records, settings | {"slo.e2e_ms": 200, "slo.flow_ms": {"p95": 400}}, duration=20, flows=flows
    )


def paused():
    """Every five seconds a long prompt's prefill stops all other streams for 400 ms."""
    rng, records = np.random.default_rng(0), []
    prefills = np.arange(5.0, 58, 5)
    for at in np.sort(rng.uniform(0, 57, 500)).tolist():
        times = at + 0.06 + np.cumsum(rng.normal(0.02, 0.001, 100))
        for begin in prefills:
            times[times > begin] += 0.4 if at < begin else max(begin + 0.4 - at, 0)
        ttft, e2e = ((times[[0, -1]] - at) * 1000).tolist()
        records.append(record(at, ttft, (e2e - ttft) / 99, 100, gaps=pack_gaps(times), input_tokens=200))
    records += [record(at, 420, 20, 10, input_tokens=8000) for at in prefills.tolist()]
    return run_of(records, {"target.model": "demo", "load.rate": 9}, duration=60)


def with_markup():
    settings = {"label": MARKUP, "target.model": MARKUP, "target.params": {"stop": MARKUP}}
    odd = record(1, scenario=MARKUP, id=MARKUP, server_id=MARKUP, finish_reason=MARKUP)
    return run_of(
        [odd, record(2), failure(3, MARKUP, MARKUP + "\u202e\x1b[31m")], settings, warnings=[MARKUP]
    )


def write_every_kind(root):
    """Results folders by name."""
    search_run, search = searched()
    scraped = [*samples(range(50), url=REPLICAS[0]), *samples(range(50), url=REPLICAS[1], batch=24)]
    crowded = agents()
    for each in crowded.records:
        each.scenario, each.input_tokens = f"a_scenario_with_a_long_name_{each.turn}", 123_456
    kinds = {
        "crowded": (crowded, {}),
        "plain": (synthetic_run(SLO, duration=30, failures=0.01), {"server": samples(range(30))}),
        "sweep": (sweep(), {"server": samples(range(60))}),
        "broken": (batching("a100", users=(1, 4, 16, 32, 64), broken=64), {}),
        "search": (search_run, {"search": search}),
        "agents": (agents(), {"server": scraped}),
        "embeddings": (embeddings(), {}),
        "paused": (paused(), {}),
        "failures": (run_of([failure(at / 10) for at in range(100)], SLO), {}),
        "one": (run_of([record(0)], duration=None), {}),
        "none": (run_of([]), {}),
        "unstreamed": (synthetic_run(streams=False, duration=20), {}),
        "markup": (with_markup(), {}),
    }
    return {name: write(run, root / name, **more) for name, (run, more) in kinds.items()}
