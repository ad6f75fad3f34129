"""Ollama, which has no metrics: its own API counts the same prompt, and its log times each request."""

import json
import re
import urllib.request

import pytest

from tests.real.servers import install, openai_like
from tests.support.needs import need
from tests.support.runs import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

PROMPT = "Write a long story about a lighthouse."


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    need(install.is_installed(install.ollama), "Ollama is missing: run tests/real/servers/install.py")
    with openai_like.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_counts_and_times_are_ollamas_own(runs, ollama):
    options = {"num_predict": 40, "temperature": 0}
    body = {"model": "smollm2", "messages": [{"role": "user", "content": PROMPT}], "stream": False}
    request = urllib.request.Request(
        f"{ollama.url}/api/chat", json.dumps(body | {"options": options}).encode()
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
        own = json.load(reply)
    workload = {"file": str(runs.write("prompts.txt", PROMPT)), "output_tokens": 40}
    target = {"model": "smollm2", "params": {"temperature": 0}}
    config = runs.config(ollama.url, "auto", target, workload, load={"requests": 1})
    run = runs.run(config, "--allow-untrusted").wait(0)

    assert run.summary["target"]["api"] == "openai-chat"
    (record,) = run.records
    assert (record["input_tokens"], record["output_tokens"]) == (own["prompt_eval_count"], own["eval_count"])
    line = re.compile(r'([\d.]+)(m?s) \|[^|]*\| POST +"/v1/chat/completions"')
    logged = wait_for(lambda: line.search(ollama.log_file.read_text()), what="Ollama's log line")
    own_ms = float(logged[1]) * (1 if logged[2] == "ms" else 1000)
    print(record, own_ms, own["eval_duration"] / own["eval_count"] / 1e6)
    assert record["ttft_ms"] + record["tpot_ms"] * (own["eval_count"] - 1) == pytest.approx(own_ms, rel=0.1)
    assert not any("does not list" in warning for warning in run.summary["warnings"])


def test_a_prompt_that_ollama_cuts_in_silence_is_a_failure(runs, ollama):
    workload = {"input_tokens": 600, "output_tokens": 4}
    config = runs.config(
        ollama.url, "openai-chat", {}, workload, tokenizer=ollama.tokenizer, load={"requests": 1}
    )
    run = runs.run(config, "--allow-untrusted").wait(1)
    assert run.records[0]["input_tokens"] <= 256
    assert list(run.summary["errors"]) == ["prompt_cut"]
