"""Faults known from other load testers, where only a whole run can show that they are absent."""

import csv
import json
from itertools import cycle

import pytest

from llm_users.cli import main
from tests.support import mock, tokenizers

SLOW_TOKENIZER = """
from gevent.monkey import get_original
from llm_users import LLMUser
from llm_users.workload import loading

def slowly(*args, read=loading._definition):
    print("reading the tokenizer", flush=True)
    get_original("time", "sleep")(1)
    return read(*args)

loading._definition = slowly

class Model(LLMUser):
    pass
"""


def test_prompts_are_128_tokens_to_a_server_that_counts_them(runs):
    tokenizer, lengths = tokenizers.trained("byte_bpe"), []

    def answer(seen):
        lengths.append(len(tokenizer.encode(seen.json["inputs"]).ids))
        return mock.response(422, {"error": "long"}) if lengths[-1] > 128 else mock.stream(mock.tgi("a", "a"))

    with mock.Mock(answer) as server:
        sections = {"workload": {"input_tokens": 128}, "load": {"requests": 20}}
        config = runs.config(server.url, "tgi", tokenizer=tokenizers.save(runs.folder / "bpe"), **sections)
        run = runs.run(config).wait(0)
    assert lengths == [record["input_tokens"] for record in run.records] == [128] * 20


def test_150_users_start_at_once_after_one_slow_load_of_the_tokenizer(runs, simulator):
    sim = simulator("--ttft-ms", 50, "--tpot-ms", 1500)
    config = runs.config(
        sim.url,
        tokenizer=tokenizers.save(runs.folder / "bpe"),
        workload={"input_tokens": 20, "output_tokens": 3},
        load={"users": 150, "ramp": 0, "requests": 150},
    )
    run = runs.locust(config, locustfile=runs.write("slow.py", SLOW_TOKENIZER)).wait(0)

    assert run.output.count("reading the tokenizer") == 1
    assert run.summary["requests"]["ok"] == max(line["open_requests"] for line in sim.log()) == 150
    assert run.summary["metrics"]["ttft_ms"]["max"] < 3000  # A wait for a connection would be a whole reply.


def test_prompts_of_30000_tokens_leave_tpot_alone(runs, simulator):
    sim = simulator("--ttft-ms", 20, "--tpot-ms", 20)
    config = runs.config(
        sim.url,
        tokenizer=tokenizers.save(runs.folder / "bpe"),
        workload={"input_tokens": 30_000, "output_tokens": 50},
        load={"users": 50, "requests": 100},
    )
    summary = runs.run(config, "--processes", 1).wait(0).summary

    assert (summary["status"], summary["requests"]["ok"]) == ("complete", 100)
    served = sum(line["tpot_ms"] for line in sim.log()) / 100
    assert summary["metrics"]["tpot_ms"]["mean"] == pytest.approx(served, rel=0.1)


def test_empty_streams_are_shown_and_stay_out_of_ttft(runs):
    empty, good = mock.stream(mock.DONE), mock.stream(0.2, mock.chat("a", "stop"), mock.DONE)
    scripts = cycle([empty, empty, good])
    with mock.Mock(lambda _: next(scripts)) as server:
        config = runs.config(server.url, "openai-chat", {"model": "m"}, load={"requests": 3})
        run = runs.run(config).wait(1)

    assert run.summary["metrics"]["ttft_ms"]["p50"] >= 200
    assert run.summary["errors"]["empty_reply"]["count"] == 2
    assert "empty_reply" in run.output
    assert "66.7% failed" in run.output


def test_a_model_with_no_tokenizer_and_answers_of_one_token_gives_blanks_and_no_zeros(runs, simulator):
    sim = simulator("--ttft-ms", 5, "--model", "demo:4b")
    settings = ("--set", "workload.output_tokens=1", "--set", "load.requests=3")
    run = runs.run(None, "--url", sim.url, "--api", "openai-chat", *settings).wait(0)

    assert {record["counted_by"] for record in run.records} == {"server"}
    summary = json.loads((run.folder / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (summary["metrics"]["tpot_ms"], summary["metrics"]["itl_ms"]) == (None, None)
    assert main(["report", str(run.folder), "--csv", str(runs.folder / "figures.csv")]) == 0
    row = next(csv.DictReader((runs.folder / "figures.csv").read_text().splitlines()))
    assert {value for name, value in row.items() if name.startswith(("tpot_ms", "itl_ms"))} == {""}


def test_no_prefix_repeats_over_two_runs_with_warm_up_and_two_workers(runs, simulator):
    sim = simulator("--ttft-ms", 50, "--tpot-ms", 2)
    workload = {"output_tokens": 5}
    config = runs.config(
        sim.url, workload=workload, load={"users": 4, "ramp": 0, "warmup": 0.5, "requests": 8}
    )
    first, second = (runs.run(config, "--processes", 2).wait(0).summary for _ in range(2))

    starts = [line["prompt_start"][:60] for line in sim.log()]
    assert len(set(starts)) == len(starts) > 16
    assert first["seed"] == second["seed"] == 1
    assert first["salt"] != second["salt"]
