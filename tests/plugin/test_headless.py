"""One process, under plain `locust` and `llm-users run`."""

import json
import signal
import time

import pytest
import yaml

from tests.support.runs import STRICT, Results, free_port, wait_for

QUICK = ("--ttft-ms", 20, "--tpot-ms", 2)


def test_aggregated_counts_requests_alone_and_token_figures_reach_csv_and_html(runs, simulator):
    sim = simulator(*QUICK)
    config = runs.config(
        sim.url,
        workload={"input_tokens": 30, "output_tokens": 20},
        load={"users": 3, "requests": 10, "ramp": 0},
    )
    run = runs.locust(config, "--html", "locust.html").wait(0)

    counts = {kind: int(row["Request Count"]) for (kind, _), row in run.rows.items()}
    assert counts == {
        "": 10,
        "LLM": 10,
        "TTFT": 10,
        "TPOT": 10,
        "ITL": 190 - run.summary["generator"]["late_gaps"],
        "TOKENS_IN": 10,
        "TOKENS_OUT": 10,
    }
    metrics = run.summary["metrics"]
    for row, name in (
        (("", "Aggregated"), "e2e_ms"),
        (("TTFT", "default"), "ttft_ms"),
        (("ITL", "default"), "itl_ms"),
    ):
        for column, statistic in (("Average", "mean"), ("Min", "min"), ("Max", "max")):
            shown = float(run.rows[row][f"{column} Response Time"])
            assert shown == pytest.approx(metrics[name][statistic], abs=0.01)
    assert metrics["ttft_ms"]["min"] >= 20
    assert len(sim.log()) == len(run.records) == run.summary["requests"]["ok"] == 10
    assert '"TOKENS_OUT"' in (runs.folder / "locust.html").read_text()
    assert "TOKENS_OUT" in run.output
    assert "WARNING" not in run.output


def test_the_saved_config_runs_again_with_the_same_lengths_and_new_text(runs, simulator):
    sim = simulator(*QUICK)
    lengths = "workload.input_tokens={dist: uniform, min: 40, max: 90}"
    first = runs.run(
        None,
        "--url",
        sim.url,
        "--set",
        lengths,
        "--set",
        "load.requests=4",
        "--set",
        "workload.output_tokens=3",
    )
    first.wait(0)
    assert "salt" not in yaml.safe_load((first.folder / "config.yaml").read_text())["workload"]
    runs.cli("run", first.folder / "config.yaml", "--out", first.folder).wait(0)
    runs.run(first.folder / "config.yaml", "--set", f"workload.salt={first.summary['salt']}").wait(0)

    assert Results(f"{first.folder}-2").summary["salt"] != first.summary["salt"]
    log = sim.log()
    sizes, texts = ([line[key] for line in log] for key in ("input_tokens", "prompt_start"))
    assert sizes[:4] == sizes[4:8] == sizes[8:]
    assert texts[:4] == texts[8:]
    assert not set(texts[:4]) & set(texts[4:8])
    assert "Aggregated" not in first.output
    assert "TTFT" in first.output


def test_locusts_flags_win_over_the_file(runs, simulator):
    sim = simulator("--ttft-ms", 3000)
    config = runs.config(f"http://127.0.0.1:{free_port()}", load={"users": 2, "duration": 600})
    run = runs.locust(config, "-H", sim.url, "-u", 150, "-r", 1000, "-t", "2s").wait(0)

    assert max(line["open_requests"] for line in sim.log()) == 150
    assert run.summary["duration_s"] == pytest.approx(2)
    assert run.summary["requests"]["ok"] == 150  # They started in the measured time, and ended in the drain.


def test_own_tasks_mix_with_ordinary_users_and_fire_the_hooks(runs, simulator):
    sim = simulator(*QUICK)
    locustfile = runs.write(
        "mixed.py",
        f"""
import json
from locust import HttpUser, constant, task
from llm_users import OpenAIUser, TGIUser, events

seen = {{"tokens": 0, "records": 0, "replies": []}}

class Support(TGIUser):
    @task
    def ask(self):
        reply = self.client.generate("Where is my order?", max_tokens=4, name="support", temperature=0.5)
        seen["replies"].append([reply.text, reply.ttft_ms, reply.output_tokens, reply.error])

class Chat(OpenAIUser):
    pass

class Probe(HttpUser):
    host = "{sim.url}"
    wait_time = constant(0.1)

    @task
    def health(self):
        self.client.get("/health")

@events.token.add_listener
def on_token(text, elapsed_ms, **_):
    seen["tokens"] += 1

@events.record.add_listener
def on_record(record, **_):
    seen["records"] += 1
    with open("seen.json", "w") as file:
        json.dump(seen, file)
""",
    )
    config = runs.config(sim.url, load={"users": 3, "requests": 18, "ramp": 0})
    run = runs.locust(config, locustfile=locustfile).wait(0)

    log, seen = sim.log(), json.loads((runs.folder / "seen.json").read_text())
    own = [line for line in log if line["api"] == "tgi"]
    assert len(log) == seen["records"] == 18
    assert 0 < len(own) == run.summary["scenarios"]["support"]["requests"]["ok"] < 18
    assert {(line["output_tokens"], line["params"]["temperature"]) for line in own} == {(4, 0.5)}
    assert seen["tokens"] == sum(line["output_tokens"] for line in log)
    text, ttft, tokens, error = seen["replies"][0]
    assert (len(text.split()), ttft >= 20, tokens, error) == (4, True, 4, None)
    assert int(run.rows["GET", "/health"]["Request Count"]) > 0


@pytest.mark.parametrize(("load", "sent"), [({"users": 2}, 6), ({"rate": 20}, 3)])
def test_an_iterable_of_requests_is_a_workload_and_the_run_ends_with_it(runs, simulator, load, sent):
    sim = simulator(*QUICK)
    locustfile = runs.write(
        "own.py",
        """
from llm_users import LLMUser, Request

class Reader(LLMUser):
    def workload(self):
        for length in (2, 3, 4):
            yield Request("Tell me a story", max_tokens=length)
""",
    )
    run = runs.locust(runs.config(sim.url, load={**load, "duration": 100}), locustfile=locustfile).wait(0)
    assert run.summary["requests"]["ok"] == sent
    assert sorted(line["output_tokens"] for line in sim.log()) == sorted([2, 3, 4] * (sent // 3))


def test_nemo_has_no_token_timings_and_a_row_of_its_own(runs, simulator):
    config = runs.config(simulator(*QUICK).grpc_url, "triton-hf", {"model": "hf"}, load={"requests": 3})
    run = runs.locust(config).wait(0)

    assert [run.summary["metrics"][name] for name in ("ttft_ms", "tpot_ms", "itl_ms")] == [None] * 3
    assert {kind for kind, _ in run.rows} == {"", "LLM", "MS_PER_TOKEN", "TOKENS_IN", "TOKENS_OUT"}
    shown = float(run.rows["MS_PER_TOKEN", "default"]["Average Response Time"])
    assert shown == pytest.approx(run.summary["metrics"]["ms_per_output_token"]["mean"], abs=0.01)


@pytest.mark.parametrize("client", ["fast", "stock"])
def test_grpc_streams_overlap_with_no_gevent_set_up_and_the_run_stops_on_time(runs, simulator, client):
    sim = simulator("--ttft-ms", 100, "--tpot-ms", 100)
    target = {"model": "vllm", "client": client}
    run = runs.locust(runs.config(sim.grpc_url, "triton-vllm", target), "-u", 20, "-r", 100, "-t", "3s").wait(
        0
    )

    assert max(line["open_requests"] for line in sim.log()) == 20
    assert run.summary["requests"]["ok"] == len(sim.log()) >= 20
    assert run.output.count("Aggregated") >= 3  # Stats kept printing.


def test_a_run_of_failures_writes_its_summary_and_ends_with_status_1(runs, simulator):
    sim = simulator("--fault", "503=1")
    run = runs.locust(runs.config(sim.url, load={"requests": 5})).wait(1)

    assert run.summary["errors"]["http_503"]["count"] == 5
    assert run.summary["metrics"]["e2e_ms"] is None
    assert run.rows["", "Aggregated"]["Failure Count"] == "5"
    assert "http_503" in (runs.folder / "run2_failures.csv").read_text()


def test_the_slo_decides_the_status_under_plain_locust(runs, simulator):
    sim = simulator(*QUICK, "--fault", "error=0.5")
    load = {"requests": 16}
    tolerant = runs.locust(runs.config(sim.url, load=load, slo={"max_error_rate": 1})).wait(0)
    missed = runs.locust(runs.config(sim.url, load=load, slo={"max_error_rate": 1, "ttft_ms": 5})).wait(1)
    assert tolerant.summary["requests"]["failed"] > 0
    assert (missed.summary["slo"]["met"], missed.summary["slo"]["attainment"]) == (False, 0)


@pytest.mark.parametrize(
    ("sections", "flags", "clues"),
    [
        ({"load": {"userz": 3}}, (), ("userz", "users")),
        ({"load": {"userz": 3}}, ("--processes", 2), ("userz",)),
        ({"load": {"rate": 3}}, ("-u", 4), ("users", "load.rate")),
        ({}, ("-H", "http://127.0.0.1:1"), ("127.0.0.1:1",)),
        ({}, ("-H", "http://ann:hunter2@127.0.0.1:1"), ("${",)),
        ({"tokenizer": "./nowhere"}, (), ("tokenizer",)),
        ({"api": "openai-chat", "target": {"model": "gtp"}}, (), ("404", "gtp")),
        ({"workload": {"input_tokens": 5000}}, (), ("1000",)),
    ],
)
def test_bad_input_gives_one_message_and_status_2(runs, simulator, sections, flags, clues):
    sim = simulator("--model", "gpt", "--max-input-tokens", 1000)
    run = runs.locust(runs.config(sim.url, **sections), *flags).wait(2, seconds=40)

    assert run.output.count("error: ") == 1
    message = run.output.partition("error: ")[2]
    assert all(clue in message for clue in clues), message
    assert "hunter2" not in run.output
    assert not [line for line in sim.log() if line["outcome"] == "ok"]


def test_a_refused_key_ends_the_run_and_shows_nowhere(runs, simulator, monkeypatch):
    monkeypatch.setenv("RIGHT", "s3cr3t-right-0123456789")
    monkeypatch.setenv("WRONG", "s3cr3t-wrong-0123456789")
    sim = simulator(*QUICK, "--api-key-env", "RIGHT")
    for variable, statuses, load in (("RIGHT", (0,), {"requests": 4}), ("WRONG", (2,), {"duration": 100})):
        target = {"api_key_env": variable, "headers": {"X-Team-Token": f"${{{variable}}}"}}
        flags = ("--loglevel", "DEBUG", "--html", f"{variable}.html", "--processes", 1)
        run = runs.locust(runs.config(sim.url, target=target, load=load), *flags).wait(*statuses)
    assert "http_401" in run.output
    assert "api_key_env" in run.output
    written = [path for path in runs.folder.rglob("*") if path.is_file()]
    assert len(written) > 20
    assert not [path for path in written if b"s3cr3t-" in path.read_bytes()]


def test_too_low_a_limit_on_open_files_is_said_before_the_run(runs, simulator):
    sim = simulator()
    limited = ("sh", "-c", 'ulimit -n 200 && exec "$@"', "sh")
    run = runs.run(runs.config(sim.url, load={"users": 500}), prefix=limited).wait(2)
    assert "ulimit -n" in run.output
    assert sim.log() == []


def test_a_process_that_is_frozen_again_and_again_is_not_trusted(runs, simulator):
    sim = simulator("--ttft-ms", 50, "--tpot-ms", 10)
    run = runs.run(runs.config(sim.url, load={"rate": 60, "duration": 3}), env=STRICT)
    wait_for(lambda: run.records)
    while run.process.poll() is None and not (run.folder / "summary.json").exists():
        run.signal(signal.SIGSTOP)
        time.sleep(0.15)
        run.signal(signal.SIGCONT)
        time.sleep(0.1)
    run.wait(3)

    generator = run.summary["generator"]
    assert not generator["trusted"]
    assert generator["cause"] in ("paused", "machine")
    assert run.summary["requests"]["ok"] == len(sim.log())


BUSY_TESTER = """
from time import process_time
from locust import constant
from llm_users import LLMUser, events

@events.record.add_listener
def burn(record):
    end = process_time() + 0.01
    while process_time() < end:
        pass

class Model(LLMUser):
    wait_time = constant({wait})
"""


@pytest.mark.parametrize("wait", [0, 3])
def test_a_tester_that_cannot_keep_its_users_busy_is_not_trusted(runs, simulator, wait):
    """Kernel times keep each latency right, so no request need be touched. Users that pause lose little."""
    sim = simulator("--ttft-ms", 30, "--tpot-ms", 1)
    load = {"users": 25, "requests": 50 if wait else 200, "ramp": 0}
    config = runs.config(sim.url, target={"stream": False}, load=load)
    run = runs.locust(
        config, locustfile=runs.write("busy.py", BUSY_TESTER.format(wait=wait)), env=None if wait else STRICT
    )
    generator = run.wait(0 if wait else 3).summary["generator"]
    if wait:
        assert generator["delivered"]
    else:
        assert "Users stood waiting for the tester" in generator["message"]


def test_a_server_that_restarts_fails_requests_and_the_run_goes_on(runs, simulator):
    sim = simulator(*QUICK)
    run = runs.run(runs.config(sim.url, load={"users": 3, "duration": 100, "ramp": 0}))
    wait_for(lambda: run.records)
    sim.process.kill()
    wait_for(lambda: any(record["error"] == "connect_failed" for record in run.records))
    again = simulator(*QUICK, "--port", sim.port)
    again.log(at_least=3)
    run.signal(signal.SIGINT)
    run.wait(130)
    assert run.records[-1]["status"] == "ok"


@pytest.mark.parametrize("flags", [(), ("--processes", 2)])
def test_ctrl_c_lets_open_requests_finish_and_keeps_their_records(runs, simulator, flags):
    sim = simulator("--ttft-ms", 100, "--tpot-ms", 100)
    run = runs.run(runs.config(sim.url, load={"users": 4, "duration": 100, "ramp": 0}), *flags)
    wait_for(lambda: run.records)
    run.signal(signal.SIGINT, group=True)
    run.wait(130)
    assert "Ctrl-C again cuts them off" in run.output
    assert run.summary["status"] == "interrupted"
    assert run.summary["requests"]["ok"] == len(sim.log(at_least=len(run.records)))


def test_the_demo_needs_no_network_and_says_that_it_is_simulated(runs):
    run = runs.cli("demo").wait(0)
    (folder,) = (runs.folder / "results").iterdir()
    assert "simulated" in run.output
    assert Results(folder).summary["requests"]["ok"] > 24
    assert {"summary.json", "config.yaml", "report.html", "requests.jsonl"} <= {
        each.name for each in folder.iterdir()
    }
