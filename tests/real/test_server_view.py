"""The metric names that we scrape are those that real servers have, and our figures are their pages'."""

import json
import os
import shutil

import pytest

from tests.real.servers import install, openai_like
from tests.real.servers.counters import counted
from tests.support.needs import need
from tests.support.pages import Page
from tests.support.runs import http

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


def peaks(runs, server, api, users=4, **target):
    workload, load = (
        {"input_tokens": 16, "output_tokens": 8},
        {"users": users, "duration": 5, "ramp": 0, "drain": 120},
    )
    run = runs.locust(runs.config(server.url, api, target, workload, load=load)).wait(0, seconds=300)
    page = Page((run.folder / "report.html").read_text(encoding="utf-8"))
    columns = (page.chart(f"Server {name}")["series"][0]["values"] for name in ("queue", "batch"))
    return [max(value or 0 for value in column) for column in columns]


def test_llama_cpps_page_is_found_and_drawn(runs, openai_server):
    if not openai_server.metrics_url:
        pytest.skip("this stand-in for llama.cpp has no metrics")
    # It has two slots. Of four users none waits just after two replies have ended, and every scrape may
    # fall there, as a reply takes about as long as the time between scrapes. Of six, two always wait.
    queue, batch = peaks(runs, openai_server, "openai-completions", users=6, ignore_eos=True)
    assert 1 <= queue <= 4
    assert 1 <= batch <= 4


def test_tritons_batch_is_worked_out_from_its_counters(runs, nemo_server):
    queue, batch = peaks(runs, nemo_server, "triton-hf", model="hf", metrics_url=nemo_server.metrics_url)
    assert queue <= 4
    assert 1 <= batch <= 4


def view_and_page(runs, server, api, target=None, **load):
    """The summary's `server`, and how much the page rose by the test's own reading."""
    workload, load = {"input_tokens": 40, "output_tokens": 8}, {"users": 4, "requests": 12, "ramp": 0} | load
    config = runs.config(server.url, api, target, workload, tokenizer=server.tokenizer, load=load)
    with counted(server) as own:
        run = runs.run(config).wait(0, seconds=300)
    print(run.summary["server"])
    return run.summary, own


def test_the_view_of_llama_cpp_is_its_own_page(runs, openai_server):
    if not openai_server.metrics_url:
        pytest.skip("this stand-in for llama.cpp has no metrics")
    summary, own = view_and_page(runs, openai_server, "openai-completions", {"ignore_eos": True})
    view = summary["server"]
    assert view["output_tokens"] == own["tokens_predicted_total"] == 12 * 8
    assert view["version"] == json.loads(http(f"{openai_server.url}/props")[1])["build_info"]
    assert (view["requests"], view["ttft_ms"], view["queue_ms"]) == (None, None, None)


def test_the_view_of_triton_is_its_own_page(runs, nemo_server):
    target = {"model": "hf", "metrics_url": nemo_server.metrics_url}
    summary, own = view_and_page(runs, nemo_server, "triton-hf", target)
    view = summary["server"]
    assert view["requests"] == own["nv_inference_request_success_total"] == 12
    assert view["queue_ms"] == pytest.approx(own["nv_inference_queue_duration_us_total"] / 12e3, abs=0.001)


def test_the_view_of_dynamo_is_its_own_page_from_its_first_request_on(runs, tmp_path):
    need(install.is_installed(install.dynamo) and openai_like.SMOL.exists(), "Dynamo or its model is missing")
    need(os.geteuid() == 0 and shutil.which("ip"), "a network namespace needs root and iproute2")
    stages = [{"users": 2, "duration": 3}, {"users": 6, "duration": 3}]
    with openai_like.own_network(), openai_like.dynamo(tmp_path, blocks=1024) as server:
        for load in ({}, {"users": None, "requests": None, "stages": stages}):
            summary, own = view_and_page(runs, server, "openai-chat", **load)
            view, ttft = summary["server"], "time_to_first_token_seconds"
            assert view["requests"] == own["requests_total"] == summary["requests"]["sent"]
            assert view["ttft_ms"] == pytest.approx(
                1000 * own[f"{ttft}_sum"] / own[f"{ttft}_count"], abs=0.001
            )
            assert (view["output_tokens"], view["kv_cache_tokens"]) == (own["output_tokens_total"], 1024 * 16)
    assert sum(stage["server"]["requests"] for stage in summary["stages"]) == view["requests"]
