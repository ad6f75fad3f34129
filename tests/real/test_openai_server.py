"""Load tests of llama.cpp, held against its own counters."""

import pytest

from tests.real.servers import install, openai_like
from tests.real.servers.counters import counted, total
from tests.support.needs import need

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def load_test(runs, server, api, workload, requests, params=None, **sections):
    target = {"model": server.model, "params": params or {}}
    sections |= {"tokenizer": server.tokenizer, "load": {"requests": requests}}
    run = runs.run(runs.config(server.url, api, target, workload, **sections), "--allow-untrusted")
    assert run.wait(0, seconds=400).summary["requests"]["ok"] == requests
    return run


@pytest.mark.parametrize("api", ["auto", "openai-completions"])
def test_synthetic_prompts_have_their_length_and_draw_long_answers(runs, openai_server, api):
    workload = {"input_tokens": 64, "output_tokens": 24, "salt": 1}
    run = load_test(runs, openai_server, api, workload, 1, {"temperature": 0})
    assert run.summary["target"]["api"] == api.replace("auto", "openai-chat")
    (record,) = run.records
    assert (record["prompt_tokens"], record["output_tokens"], record["counted_by"]) == (64, 24, "server")
    # The server's count holds the chat template.
    assert record["input_tokens"] > 64 if api == "auto" else record["input_tokens"] == 64
    assert int(run.rows["TTFT", "default"]["Request Count"]) == 1


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic-messages"])
def test_counts_and_times_are_llama_cpps_own(runs, openai_server, api):
    if not openai_server.metrics_url:
        pytest.skip("this stand-in for llama.cpp has no metrics")
    workload = {
        "file": str(runs.write("prompts.txt", f"Write a long story about {api}.")),
        "output_tokens": 24,
    }
    with counted(openai_server) as own:
        (record,) = load_test(runs, openai_server, api, workload, 1, {"temperature": 0}).records
    assert record["output_tokens"] == own["tokens_predicted_total"] == 24
    assert record["input_tokens"] - (record["cached_tokens"] or 0) == own["prompt_tokens_total"]
    tpot = 1000 * own["tokens_predicted_seconds_total"] / 23
    print(api, record["ttft_ms"], 1000 * own["prompt_seconds_total"], record["tpot_ms"], tpot)
    assert record["tpot_ms"] == pytest.approx(tpot, rel=0.05)
    assert record["ttft_ms"] == pytest.approx(1000 * own["prompt_seconds_total"], rel=0.1, abs=150)


def test_a_tool_call_is_answered_and_carried_in_the_history(runs, tmp_path):
    need(install.is_installed(install.llama_cpp), "llama.cpp is missing")
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "get_weather", "arguments": '{"city":"Rome"}'},
    }
    example = [{"role": "user", "content": "Weather in Rome?"}, {"role": "assistant", "tool_calls": [call]}]
    locustfile = runs.write(
        "agent.py",
        f"""
from locust import task
from llm_users import LLMUser

class Agent(LLMUser):
    @task
    def ask(self):
        # So small a model calls a tool only after an example.
        messages = [*{example}, {{"role": "user", "content": "Weather in Paris?"}}]
        reply = self.client.generate(messages, 48, tools=[{WEATHER}], tool_choice="required")
        results = [dict(role="tool", tool_call_id=each["id"], content="Rain") for each in reply.tool_calls]
        self.client.generate([*messages, reply.as_message(), *results], 8, tools=[{WEATHER}])
""",
    )
    with openai_like.llama_cpp_with_tools(tmp_path) as server, counted(server) as own:
        target = {"params": {"temperature": 0}}
        config = runs.config(server.url, "openai-chat", target, load={"requests": 2}, save_text=True)
        run = runs.run(config, "-f", locustfile, "--allow-untrusted").wait(0, seconds=400)
    first, second = run.records
    assert first["finish_reason"] == "tool_calls"
    assert second["input_tokens"] > first["input_tokens"] + first["output_tokens"] // 2
    assert total(run.records, "output_tokens") == own["tokens_predicted_total"]
    sent = (run.folder / "texts.jsonl").read_text().splitlines()[1]
    assert sent.count("get_weather") >= 2
    assert '"tool"' in sent


@pytest.mark.parametrize(
    ("api", "start"), [("openai-embeddings", openai_like.embedder), ("rerank", openai_like.ranker)]
)
def test_embeddings_and_rerank_have_their_lengths_by_llama_cpps_count(runs, tmp_path, api, start):
    need(install.is_installed(install.encoders), "the encoders are missing")
    with start(tmp_path) as server:
        run = load_test(runs, server, api, {"input_tokens": 20, "batch": 3}, 2)
    # The server adds two special tokens to each text, and puts the query of 16 before each document.
    each = 20 + 2 + (16 if api == "rerank" else 0)
    assert [(record["items"], record["input_tokens"]) for record in run.records] == [(3, 3 * each)] * 2
    assert {record["prompt_tokens"] for record in run.records} == {3 * (each - 2)}
    assert run.summary["metrics"]["ttft_ms"] is None


def test_teis_form_of_rerank(runs, tmp_path):
    need(install.is_installed(install.encoders), "the encoders are missing")
    with openai_like.ranker(tmp_path) as server:
        run = load_test(runs, server, "tei-rerank", {"input_tokens": 20, "batch": 3}, 1)
    assert run.records[0]["items"] == 3
