"""NVIDIA Dynamo's frontend with its mocker, and LiteLLM in front of it, held against Dynamo's own metrics."""

import json
import os
import shutil

import pytest

from tests.real.servers import install, openai_like
from tests.real.servers.counters import counted, total
from tests.support.needs import need

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

AGENTS = {"system_tokens": 600, "input_tokens": 400, "output_tokens": 16, "turns": 4}


@pytest.fixture(scope="module", autouse=True)
def network():
    need(install.is_installed(install.dynamo) and openai_like.SMOL.exists(), "Dynamo or its model is missing")
    need(os.geteuid() == 0 and shutil.which("ip"), "a network namespace needs root and iproute2")
    with openai_like.own_network():
        yield


@pytest.fixture(scope="module")
def dynamo(network, tmp_path_factory):
    with openai_like.dynamo(tmp_path_factory.mktemp("dynamo")) as server:
        yield server


def load_test(runs, server, api, workload, users, requests, env=None, **target):
    load = {"users": users, "requests": requests, "ramp": 0}
    config = runs.config(server.url, api, target, workload, tokenizer=server.tokenizer, load=load)
    run = runs.run(config, "--allow-untrusted", env=env).wait(0)
    assert run.summary["requests"]["ok"] == requests
    return run


@pytest.mark.parametrize(
    "api", ["openai-chat", "openai-completions", "openai-responses", "anthropic-messages"]
)
def test_counts_ttft_and_tpot_are_dynamos_own(runs, dynamo, api):
    with counted(dynamo) as own:
        run = load_test(runs, dynamo, api, {"input_tokens": 400, "output_tokens": 80}, 4, 8)
    assert own["requests_total"] == 8
    assert total(run.records, "input_tokens") == own["input_sequence_tokens_sum"]
    assert total(run.records, "output_tokens") == own["output_sequence_tokens_sum"] == 8 * 80
    ttft, tpot = (
        1000 * own[f"{name}_seconds_sum"] / own[f"{name}_seconds_count"]
        for name in ("time_to_first_token", "inter_token_latency")
    )
    metrics = run.summary["metrics"]
    print(f"{api}: TTFT {metrics['ttft_ms']['mean']} / {ttft}, TPOT {metrics['tpot_ms']['mean']} / {tpot}")
    # Dynamo's clock stops before it writes, and its first write may wait 40 ms for our ACK.
    assert ttft <= metrics["ttft_ms"]["mean"] <= ttft + 100
    assert metrics["tpot_ms"]["mean"] == pytest.approx(tpot, rel=0.05)


def test_the_ideal_cached_share_is_dynamos_own_while_its_cache_is_large(runs, dynamo):
    with counted(dynamo) as own:
        summary = load_test(runs, dynamo, "auto", AGENTS, 4, 48).summary
    assert summary["target"]["api"] == "openai-chat"
    tokens = summary["tokens"]
    share = own["cached_tokens_sum"] / own["input_sequence_tokens_sum"]
    print(tokens, share)
    assert tokens["cached_share"] == pytest.approx(share, abs=0.001)
    assert tokens["ideal_cached_share"] == pytest.approx(share, abs=0.03)


def test_a_search_from_its_url_gives_a_capacity_that_a_longer_run_passes(runs, dynamo):
    """Over users: at a rate, a noisy machine could build a queue. For that, the longer run has slack too."""

    def run(command, *settings):
        sets = ("workload.input_tokens=100", "workload.output_tokens=16", *settings)
        flags = [
            "--url",
            dynamo.url,
            "--allow-untrusted",
            *(word for each in sets for word in ("--set", each)),
        ]
        return runs.run(None, *flags, command=command).wait(0, seconds=450)

    search = run("search", "slo.ttft_ms={p75: 500}", "search={over: users, step_duration: 1}")
    result = json.loads((search.folder / "search.json").read_text())
    held = result["steps"][result["best"]]
    assert (result["limit"], search.summary["target"]["api"]) == ("server", "openai-chat")
    # It has 16 slots. With twice as many users, each waits for a whole reply, which takes over 500 ms.
    assert 12 <= held["value"] < 32
    run(
        "run",
        "slo.ttft_ms={p75: 700}",
        f"load={{users: {held['value']}, duration: {2 * held['duration_s']}}}",
    )


def test_a_small_cache_falls_short_of_the_ideal(runs, tmp_path):
    with openai_like.dynamo(tmp_path, blocks=256, slots=1, speed=1) as server:
        summary = load_test(runs, server, "openai-chat", AGENTS, 8, 64).summary
    print(summary["tokens"], summary["findings"])
    assert summary["tokens"]["ideal_cached_share"] > summary["tokens"]["cached_share"] + 0.15


def test_events_that_wait_for_our_ack_are_named(runs, tmp_path):
    with openai_like.dynamo(tmp_path, speed=2) as server:
        run = load_test(runs, server, "openai-chat", {"input_tokens": 20, "output_tokens": 10}, 1, 30)
    assert any("TCP_NODELAY" in warning for warning in run.summary["warnings"])


def test_through_litellm_counts_agree_and_no_check_generates(runs, dynamo, tmp_path):
    need(install.is_installed(install.litellm), "LiteLLM is missing")
    with openai_like.litellm(tmp_path, dynamo) as (gateway, key):
        for api in ("auto", "openai-responses", "anthropic-messages"):
            with counted(dynamo) as own:
                workload = {"input_tokens": 100, "output_tokens": 80}
                run = load_test(runs, gateway, api, workload, 2, 6, {"KEY": key}, api_key_env="KEY")
            assert run.summary["target"]["api"] == api.replace("auto", "openai-chat")
            assert own["requests_total"] == 6
            assert total(run.records, "input_tokens") == own["input_sequence_tokens_sum"]
            assert total(run.records, "output_tokens") == own["output_sequence_tokens_sum"]
            tpot = 1000 * own["inter_token_latency_seconds_sum"] / own["inter_token_latency_seconds_count"]
            print(api, run.summary["metrics"]["tpot_ms"], tpot)
            assert run.summary["metrics"]["tpot_ms"]["p50"] == pytest.approx(tpot, rel=0.15)
            assert not any(key[3:] in path.read_text() for path in run.folder.iterdir())
