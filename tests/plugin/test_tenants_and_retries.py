"""Tenants, retries and a spike, from the config to what the server sees."""

from collections import Counter, defaultdict

import pytest

from llm_users.config import Retries
from llm_users.plugin.worker.retries import pause_before_retry
from tests.support.mock import DONE, HANG, RESET, Mock, chat, response, stream
from tests.support.records import failure, record

QUICK = ("--ttft-ms", 20, "--tpot-ms", 2)
LENGTHS = {"input_tokens": 20, "output_tokens": 2}
GOOD = stream(chat("Hi"), chat(" you", finish="length"), DONE)
TARGET = {"preflight": False, "model": "m", "metrics_url": False}


@pytest.mark.parametrize(
    ("error", "again"),
    [
        *(
            (each, True)
            for each in ("http_408", "http_429", "http_500", "http_529", "connection_reset", "timeout")
        ),
        *((each, False) for each in ("http_400", "http_401", "bad_reply", "tester_bug", "abandoned", None)),
    ],
)
def test_which_failures_are_retried(error, again):
    assert (pause_before_retry(Retries(), failure(error=error)) is not None) == again


def test_the_pause_doubles_with_jitter_up_to_a_limit_unless_the_server_names_one():
    retries = Retries(attempts=10)
    for attempt, most in ((1, 0.5), (2, 1), (3, 2), (9, 8)):
        pauses = [pause_before_retry(retries, failure(attempt=attempt)) for _ in range(300)]
        assert 0.75 * most <= min(pauses) < 0.8 * most < 0.95 * most < max(pauses) <= most
    assert pause_before_retry(retries, failure(retry_after_s=17)) == 17
    assert pause_before_retry(retries, failure(attempt=10)) is None
    assert pause_before_retry(retries, record(status="failed", error="connection_reset")) is None


def test_retries_on_workers_are_what_the_server_read_and_count_from_the_first_attempt(runs):
    times = defaultdict(list)

    def script(seen):
        times[seen.body].append(seen.time)
        return [response(429, retry_after_ms=300), [RESET], GOOD][len(times[seen.body]) - 1]

    with Mock(script, idle=None) as mock:
        workload = {**LENGTHS, "retries": {"attempts": 3, "backoff": "100ms"}}
        config = runs.config(mock.url, "openai-chat", TARGET, workload, load={"users": 4, "requests": 6})
        run = runs.run(config, "--processes", 2).wait(0)

    summary, records = run.summary, run.records
    assert len(mock.posts) == summary["requests"]["sent"] + summary["retried"] == 18
    assert (summary["requests"]["ok"], summary["error_rate"], len(times)) == (6, 0, 6)
    assert all(second - first >= 0.3 for first, second, _ in times.values())
    assert summary["metrics"]["ttft_ms"]["min"] >= 300
    firsts = {each["id"]: each for each in records if each["attempt"] == 1}
    assert all(
        each["start"] == pytest.approx(firsts[each["first_id"]]["start"], abs=1e-4) for each in records
    )
    assert len({each["id"] for each in records}) == len(records)
    assert (run.rows["LLM", "default"]["Request Count"], run.rows["", "Aggregated"]["Failure Count"]) == (
        "6",
        "0",
    )
    assert int(run.rows["RETRIED", "default"]["Request Count"]) == summary["requests"]["superseded"]


def test_a_tenants_users_that_wait_out_a_retry_after_from_the_warm_up_are_held_off(runs):
    with Mock(lambda seen: response(429, retry_after=60) if "x-team" in seen.headers else GOOD) as mock:
        load = {"users": 60, "ramp": 0, "warmup": 2, "duration": 2, "drain": 0}
        tenant = {"name": "batch", "users": 2, "headers": {"X-Team": "batch"}}
        workload = {**LENGTHS, "retries": {}, "think_time": 1, "scenarios": [tenant]}
        run = runs.run(runs.config(mock.url, "openai-chat", TARGET, workload, load=load)).wait(1)

    assert "held the load off (http_429 in the warm-up, for batch)" in str(run.summary["slo"]["reasons"])
    assert [each.get("superseded") for each in run.records if each["error"] == "http_429"] == [None] * 2


def test_tenants_on_workers_have_their_own_loads_keys_and_models_in_every_stage(runs):
    def script(seen):
        if seen.headers.get("x-team") == "stuck":
            return [HANG]
        return response(500, seen.headers["authorization"].encode()) if len(mock.posts) == 9 else GOOD

    scenarios = [
        {"name": "chat", "model": {"values": ["a", "b"], "zipf": 1}},
        {"name": "batch", "rate": 10, "api_key_env": "BATCH_KEY", "headers": {"x-team": "batch"}},
        {"name": "stuck", "users": 3, "headers": {"X-Team": "stuck"}},
    ]
    stages = [{"rate": 20, "duration": 1}, {"users": 0, "duration": 1}, {"rate": 5, "duration": 1}]
    load = {"stages": stages, "arrivals": "constant", "drain": 1}
    target = {**TARGET, "api_key_env": "MAIN_KEY", "headers": {"X-Team": "all"}}
    with Mock(script) as mock:
        config = runs.config(mock.url, "openai-chat", target, {**LENGTHS, "scenarios": scenarios}, load=load)
        keys = {"MAIN_KEY": "main-secret", "BATCH_KEY": "batch-secret"}
        run = runs.run(config, "--processes", 2, env=keys).wait(1)

    assert Counter((seen.headers["x-team"], seen.headers["authorization"]) for seen in mock.posts) == {
        ("all", "Bearer main-secret"): 25,
        ("batch", "Bearer batch-secret"): 30,
        ("stuck", "Bearer main-secret"): 3,
    }
    assert {seen.json["model"] for seen in mock.posts if seen.headers["x-team"] == "all"} == {"a", "b"}
    assert [stage["scenarios"]["batch"]["requests"]["sent"] for stage in run.summary["stages"]] == [10] * 3
    assert len({each["worker"] for each in run.records if each["scenario"] == "stuck"}) == 2
    assert not any(b"-secret" in file.read_bytes() for file in run.folder.iterdir())


def test_a_run_ends_with_its_trace_or_its_count_whatever_the_tenants_do(runs, simulator):
    sim = simulator(*QUICK)
    trace = runs.write("trace.csv", "timestamp_s,input_tokens,output_tokens\n0,20,5\n0.5,20,5\n1.5,20,5\n")
    tenants = [{"name": "busy", "users": 2, **LENGTHS}, {"name": "timed", "rate": 20, **LENGTHS}]
    traced = runs.run(runs.config(sim.url, workload={"trace": str(trace), "scenarios": tenants}))
    counted = runs.run(runs.config(sim.url, workload={"scenarios": tenants}, load={"requests": 60}))

    assert traced.wait(0).summary["scenarios"]["default"]["requests"]["ok"] == 3
    assert Counter(each["scenario"] for each in counted.wait(0).records).keys() == {"busy", "timed"}
    assert counted.summary["requests"]["sent"] == 60
    assert len(sim.log()) == 60 + traced.summary["requests"]["sent"]
