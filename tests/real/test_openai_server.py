"""Load tests through plain `locust` against SmolLM2 on a real OpenAI-compatible server."""

import re

import pytest

from tests.support.runs import DONE, http

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


def generated(server):
    return int(re.search(r"^llamacpp:tokens_predicted_total (\d+)", http(server.metrics_url)[1], re.M)[1])


@pytest.mark.parametrize("api", ["openai-chat", "openai-completions"])
def test_synthetic_prompts_draw_long_answers_whose_counts_agree(runs, openai_server, api):
    server = openai_server
    before = server.metrics_url and generated(server)
    target = {"model": server.model, "params": {"temperature": 0}}
    workload = {"input_tokens": 64, "output_tokens": 32, "salt": 1}
    config = runs.config(
        server.url, api, target, workload, tokenizer=server.tokenizer, load={"users": 2, "requests": 2}
    )
    run = runs.locust(config).wait(*DONE, seconds=400)
    records = run.records
    assert [(each["status"], each["output_tokens"], each["counted_by"]) for each in records] == [
        ("ok", 32, "server")
    ] * 2
    assert {record["prompt_tokens"] for record in records} == {64}
    # The server's count holds the chat template, which is the same for every prompt.
    (template,) = {record["input_tokens"] - 64 for record in records}
    assert template > 0 if api == "openai-chat" else template == 0
    for record in records:
        assert 0 < record["ttft_ms"] < record["e2e_ms"]
        assert 0 < record["tpot_ms"] * 31 <= record["e2e_ms"] - record["ttft_ms"] + 0.1
    assert int(run.rows["TTFT", "default"]["Request Count"]) == 2
    if server.metrics_url:
        assert generated(server) - before == 2 * 32
