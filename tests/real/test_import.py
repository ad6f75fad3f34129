"""Traffic through LiteLLM to Dynamo is logged, imported and replayed, and held against Dynamo's counts."""

import json
import os
import random
import shutil
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_users.config import load_config
from llm_users.workload.lengths import average
from llm_users.workload.words import common_words
from tests.real.servers import install, openai_like
from tests.real.servers.counters import counted, read
from tests.support.logs import MARKER, Call, lines, payload
from tests.support.needs import need
from tests.support.runs import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

LOGGER = """
import json
from litellm.integrations.custom_logger import CustomLogger

class Logger(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        with open("calls.jsonl", "a") as file:
            print(json.dumps(kwargs["standard_logging_object"], default=str), file=file)

logger = Logger()
"""
CHATS, TURNS, QUESTIONS = 8, 3, 12
CALLS = CHATS * TURNS + QUESTIONS


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Dynamo, the gateway in front of it, the gateway's key and its log."""
    installed = (
        all(map(install.is_installed, (install.dynamo, install.litellm))) and openai_like.SMOL.exists()
    )
    need(installed, "Dynamo, its model or LiteLLM is missing")
    need(os.geteuid() == 0 and shutil.which("ip"), "a network namespace needs root and iproute2")
    folder = tmp_path_factory.mktemp("servers")
    (folder / "to_file.py").write_text(LOGGER)
    with (
        openai_like.own_network(),
        openai_like.dynamo(folder, speed=1) as dynamo,
        openai_like.litellm(folder, dynamo, "to_file.logger") as (gateway, key),
    ):
        yield dynamo, gateway, key, folder / "calls.jsonl"


def send_traffic(gateway, key, redacted):
    """Chats under two system prompts, and questions so short that the template is most of them."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def text(seed, words):
        return " ".join([*random.Random(f"{redacted} {seed}").choices(common_words(), k=words), MARKER])

    def ask(messages, session, tokens):
        body = {"model": gateway.model, "messages": messages, "max_tokens": tokens, "user": f"{MARKER}-user"}
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        headers |= {"x-litellm-trace-id": f"{MARKER}-{redacted}-{session}"}
        headers |= {"x-litellm-enable-message-redaction": "true"} if redacted else {}
        request = urllib.request.Request(
            f"{gateway.url}/v1/chat/completions", json.dumps(body).encode(), headers
        )
        with opener.open(request, timeout=120) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    def chat(number):
        time.sleep(0.4 * number)
        messages = [{"role": "system", "content": text(f"system {number % 2}", 250 + 150 * (number % 2))}]
        for turn in range(TURNS):
            messages.append({"role": "user", "content": text(f"{number} {turn}", 60 + 15 * number)})
            messages.append({"role": "assistant", "content": ask(messages, number, 12 + number)})

    for number in range(QUESTIONS):
        ask([{"role": "user", "content": text(f"question {number}", 3 + number)}], f"question-{number}", 8)
    with ThreadPoolExecutor(CHATS) as pool:
        list(pool.map(chat, range(CHATS)))


@pytest.mark.parametrize(("redacted", "evidence"), [(False, "the text"), (True, "cached counts")])
def test_the_replay_is_the_same_work_for_the_server(runs, servers, redacted, evidence):
    dynamo, gateway, key, log = servers
    log.write_text("")
    with counted(dynamo) as original:
        send_traffic(gateway, key, redacted)
    wait_for(lambda: log.read_text().count("\n") == CALLS, what="the log")
    calls = [json.loads(line) for line in log.read_text().splitlines()]
    assert all(MARKER in call["trace_id"] and (MARKER in str(call["messages"])) != redacted for call in calls)

    said = runs.cli("import", log, "--out", "imported").wait(0).output
    assert f"from {evidence} for {CALLS} calls" in said
    assert f"in {CHATS + QUESTIONS} conversations" in said
    written = "".join(path.read_text() for path in (runs.folder / "imported").iterdir())
    private = [
        MARKER,
        key,
        "127.0.0.1",
        log.stem,
        *(call[name] for call in calls for name in ("id", "litellm_call_id")),
    ]
    assert [each for each in private if each in written] == []

    with counted(dynamo) as replay:
        flags = "--url", dynamo.url, "--set", f"tokenizer={dynamo.tokenizer}"
        run = runs.run("imported/config.yaml", *flags).wait(0)
    assert not [warning for warning in run.summary["warnings"] if "trace.jsonl" in warning]
    assert replay["requests_total"] == original["requests_total"] == CALLS
    totals = "input_sequence_tokens_sum", "output_sequence_tokens_sum"
    shares = [each["cached_tokens_sum"] / each[totals[0]] for each in (original, replay)]
    print(said, [(original[name], replay[name]) for name in totals], shares)
    assert [replay[name] for name in totals] == pytest.approx([original[name] for name in totals], rel=0.03)
    assert shares[0] > 0.5 and shares[1] == pytest.approx(shares[0], abs=0.05)
    shortest = [
        sorted(each[name] for each in side)[:QUESTIONS]
        for side, name in ((calls, "prompt_tokens"), (run.records, "input_tokens"))
    ]
    assert shortest[0] == shortest[1]

    runs.cli("import", dynamo.metrics_url, "--out", "page").wait(0)
    workload, counts = (
        load_config(runs.folder / "page/config.yaml", {"target.url": dynamo.url}).workload,
        read(dynamo),
    )
    means = [counts[name] / counts["requests_total"] for name in totals]
    assert [average(workload.input_tokens), average(workload.output_tokens)] == pytest.approx(means, abs=1)


def test_a_model_that_is_found_from_the_server_does_not_replace_those_of_the_rows(runs, simulator):
    calls = [Call(place / 10, 50, 5, model=model) for place, model in enumerate("aab")]
    runs.cli("import", runs.write("log", lines(map(payload, calls))), "--out", "imported").wait(0)
    run = runs.run("imported/config.yaml", "--url", simulator().url, "--api", "openai-chat").wait(0)
    assert run.summary["models"] == {"a": 2, "b": 1}
    assert load_config(run.folder / "config.yaml").target.model is None
