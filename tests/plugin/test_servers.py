"""Servers that are loading, push back, have replicas or mix replies up."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from time import monotonic

import pytest

from llm_users.config import load_config
from tests.support.mock import Mock, response

QUICK = ("--ttft-ms", 20, "--tpot-ms", 2)
WHOLE_REPLIES = {"stream": False, "model": "m", "preflight": False}
REPLY = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Yes"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 20, "completion_tokens": 1},
}


@contextmanager
def chat_server(status_after, headers=()):
    """`status_after(seconds since the first request)` decides each answer. Gives the URL and their times."""
    times = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            times.append(monotonic())
            status = status_after(times[-1] - times[0])
            body = json.dumps(REPLY if status == 200 else {"error": {"message": "Not now"}}).encode()
            self.send_response(status)
            for header in (("Content-Type", "application/json"), ("Content-Length", len(body)), *headers):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", times
        server.shutdown()


@pytest.mark.parametrize(
    ("load", "flags"),
    [
        ({"users": 2, "requests": 6}, ("--processes", 1)),
        (
            {"stages": [{"rate": 4, "duration": 0.5}, {"rate": 8, "duration": 0.5}], "arrivals": "constant"},
            (),
        ),
    ],
)
def test_503_to_the_first_requests_is_waited_out(runs, load, flags):
    with chat_server(lambda seconds: 503 if seconds < 3 else 200) as (url, times):
        run = runs.run(runs.config(url, "openai-chat", WHOLE_REPLIES, load=load), *flags).wait(0)

    requests = run.summary["requests"]
    assert (requests["sent"], requests["ok"], requests["warmup"]) == (6, 6, len(times) - 6)
    assert any("503" in warning for warning in run.summary["warnings"])
    aggregated = run.rows["", "Aggregated"]
    assert (aggregated["Request Count"], aggregated["Failure Count"]) == ("6", "0")


def test_a_server_that_never_gets_past_503_is_bad_input(runs):
    with chat_server(lambda _: 503) as (url, _):
        config = runs.config(url, "openai-chat", {**WHOLE_REPLIES, "ready_timeout": 1}, load={"requests": 3})
        assert "target.ready_timeout" in runs.run(config).wait(2, seconds=40).output


def test_retry_after_makes_a_user_wait_while_a_rate_keeps_its_schedule(runs):
    refusing = lambda _: 429, [("Retry-After", "1")]
    with chat_server(*refusing) as (url, user_times), chat_server(*refusing) as (other_url, _):
        user = runs.run(runs.config(url, "openai-chat", WHOLE_REPLIES, load={"requests": 3}))
        load = {"rate": 10, "arrivals": "constant", "duration": 1}
        rate = runs.run(runs.config(other_url, "openai-chat", WHOLE_REPLIES, load=load))
        assert rate.wait(1).summary["requests"]["failed"] == 10
        user.wait(1)
    assert [later - earlier >= 1 for earlier, later in pairwise(user_times)] == [True, True]


def test_conversations_stay_on_their_replica_and_each_replica_is_scraped(runs, simulator):
    replicas = simulator(*QUICK), simulator(*QUICK)
    workload = {"input_tokens": 200, "output_tokens": 20, "turns": 3}
    config = runs.config(
        [each.url for each in replicas], "openai-chat", workload=workload, load={"requests": 12}
    )
    run = runs.run(config, "--processes", 1).wait(0)

    assert [len(each.log()) for each in replicas] == [6, 6]
    assert set(Counter((record["conversation"], record["url"]) for record in run.records).values()) == {3}
    samples = map(json.loads, (run.folder / "server.jsonl").read_text().splitlines())
    assert {sample["url"] for sample in samples} == {each.url for each in replicas}
    tokens = run.summary["tokens"]
    assert 0.4 < tokens["ideal_cached_share"] == pytest.approx(tokens["cached_share"], abs=0.06)


def test_crosstalk_is_found_across_workers_and_checks_fail_in_both_stats(runs, simulator):
    sim = simulator(*QUICK, "--fault", "crosstalk=0.3")
    workload = {"input_tokens": 60, "output_tokens": 8, "checks": {"canary": 0.5, "regex": "^never$"}}
    config = runs.config(
        sim.url, "openai-chat", workload=workload, load={"users": 4, "requests": 40, "ramp": 0}
    )
    run = runs.run(config, "--processes", 2).wait(1)

    errors = {name: each["count"] for name, each in run.summary["errors"].items()}
    assert errors["crosstalk"] == sum(line["outcome"] == "failed" for line in sim.log()) > 0
    assert errors["check_failed"] > 0
    assert int(run.rows["", "Aggregated"]["Failure Count"]) == sum(errors.values()) < 40


@pytest.mark.parametrize(
    ("sections", "clue"),
    [
        ({"targets": {"embedder": {"api": "openai-embeddings", "url": "DEAD"}}}, "targets.embedder.url"),
        ({"workload": {"checks": {"json_schema": {"type": "nothing"}}}}, "JSON Schema"),
    ],
)
def test_a_bad_target_or_schema_gives_status_2_before_any_load(runs, simulator, sections, clue):
    sim, dead = simulator(), simulator()
    dead.stop()
    sections = json.loads(json.dumps(sections).replace("DEAD", dead.url))
    assert clue in runs.run(runs.config(sim.url, **sections)).wait(2, seconds=40).output
    assert sim.log() == []


def test_a_wrong_api_is_told_the_right_one(runs):
    with Mock(response(404), pages={"/v1/models": response(200, {"data": [{"id": "m"}]})}) as mock:
        output = runs.run(runs.config(mock.url, "tgi", load={"requests": 1})).wait(2).output
    assert "looks like one for openai-chat; set target.api to that" in " ".join(output.split())


def test_each_targets_api_is_found_and_reaches_workers_and_results(runs, simulator):
    sim, models = simulator(*QUICK), {"/v1/models": response(200, {"data": [{"id": "m"}]})}
    with Mock(response(200, REPLY), models) as mock:
        scenarios = [{"name": "a", "audio": {"seconds": 1}}, {"name": "b", "target": "other"}]
        workload = {"input_tokens": 20, "output_tokens": 1, "scenarios": scenarios}
        sections = {"targets": {"other": {"url": sim.url}}, "load": {"requests": 20}}
        run = runs.run(runs.config(mock.url, None, {"stream": False}, workload, **sections), "--processes", 1)
        run.wait(0)
    assert {seen.path for seen in mock.posts} == {"/v1/chat/completions"}
    assert {line["api"] for line in sim.log()} == {"tgi"}
    assert len(mock.posts) + len(sim.log()) == run.summary["requests"]["ok"] == 20
    stored = load_config(run.folder / "config.yaml")
    assert (stored.target.api, stored.targets["other"].api) == (run.summary["target"]["api"], "tgi")
    assert (
        run.output.count("The API is openai-chat") == run.output.count("targets.other: The API is tgi") == 1
    )


def test_a_classs_api_wins_over_auto(runs, simulator):
    sim = simulator(*QUICK)
    locustfile = runs.write("chat.py", "from llm_users import OpenAIUser\nclass Chat(OpenAIUser): pass\n")
    runs.locust(runs.config(sim.url, "auto", load={"requests": 2}), locustfile=locustfile).wait(0)
    assert [line["api"] for line in sim.log()] == ["openai-chat"] * 2
