"""Rates, stages, traces and shapes, from the config to what the server sees."""

import csv
import json
from collections import Counter

import pytest

from tests.support.runs import LOCUSTFILE, ROOT

QUICK = ("--ttft-ms", 20, "--tpot-ms", 2)
TRACES = ROOT.parent / "shared" / "data" / "traces"
TWO_WORKERS = ("--processes", 2)


def test_an_overloaded_server_shows_its_queue_while_the_rate_stays_put(runs, simulator):
    sim = simulator("--slots", 1, "--ttft-ms", 100, "--tpot-ms", 0)  # It serves 10 requests/s.
    run = runs.run(runs.config(sim.url, load={"rate": 20, "arrivals": "constant", "duration": 2})).wait(0)

    records = sorted(run.records, key=lambda record: record["start"])
    assert [record["elapsed"] for record in records] == pytest.approx([n / 20 for n in range(40)], abs=1e-3)
    received = sorted(line["received"] for line in sim.log())
    assert received[-1] - received[0] < 3.5  # Waiting for replies would have taken 3.9 s.
    assert all(record["ttft_ms"] >= 100 + 50 * n - 1 for n, record in enumerate(records))


def test_the_cap_drops_requests_as_failures(runs, simulator):
    sim = simulator("--ttft-ms", 60_000)
    load = {"rate": 20, "arrivals": "constant", "duration": 1, "max_in_flight": 5, "drain": 0.5}
    run = runs.run(runs.config(sim.url, load=load)).wait(1)

    assert run.summary["requests"] == {
        "sent": 5,
        "ok": 0,
        "failed": 0,
        "cut_off": 5,
        "hung": 0,
        "warmup": 0,
        "dropped": 15,
    }
    assert [line["outcome"] for line in sim.log(at_least=5)] == ["cancelled"] * 5
    assert run.rows["", "Aggregated"]["Failure Count"] == "15"


def test_stages_step_and_ramp_users_and_rates(runs, simulator):
    sim = simulator("--ttft-ms", 200, "--tpot-ms", 0)
    stages = [
        {"users": 4, "duration": 1.5},
        {"rate": 10, "duration": 1},
        {"rate": 0, "to": 40, "duration": 1},
        {"users": 1, "to": 5, "duration": 2},
    ]
    load = {"stages": stages, "arrivals": "constant", "warmup": 0.5, "ramp": 0}
    run = runs.run(runs.config(sim.url, load=load)).wait(0)

    summary = run.summary
    sent = [stage["requests"]["sent"] for stage in summary["stages"]]
    assert sent[1:3] == [10, 20]
    assert 4 <= sent[0] <= 4 * 8
    assert 1 <= sent[3] <= 5 * 10
    assert [stage["start_s"] for stage in summary["stages"]] == pytest.approx([0.5, 2, 3, 4])
    assert sum(sent) + summary["requests"]["warmup"] == len(sim.log())
    assert int(run.rows["", "Aggregated"]["Request Count"]) == sum(sent)
    ramp = sorted(record["elapsed"] for record in run.records if record["stage"] == 2)
    assert ramp == pytest.approx([3 + (n / 20) ** 0.5 for n in range(20)], abs=1e-3)


@pytest.mark.parametrize("load", [{"users": 6, "ramp": 0}, {"rate": 15}])
def test_the_total_is_exact_over_workers_with_warm_up_conversations_and_failures(runs, simulator, load):
    sim = simulator(*QUICK, "--fault", "error=0.2")
    workload = {"input_tokens": 40, "output_tokens": 5, "turns": 3, "think_time": 0.02}
    config = runs.config(
        sim.url, "openai-chat", workload=workload, load={**load, "requests": 47, "warmup": 0.7}
    )
    run = runs.run(config, *TWO_WORKERS).wait(1)

    requests, log = run.summary["requests"], sim.log()
    assert requests["sent"] == 47
    assert requests["warmup"] == len(log) - 47 > 0
    assert len({record["worker"] for record in run.records}) == 2
    assert [turn["turn"] for turn in run.summary["turns"]] == [1, 2, 3]
    openings = [
        line["prompt_start"][:60]
        for line in log
        if line["input_tokens"] == min(x["input_tokens"] for x in log)
    ]
    assert len(set(openings)) == len(openings)  # No prefix repeats over workers or warm-up.


def test_abandoned_requests_are_cut_off_and_the_server_sees_the_cancel(runs, simulator):
    sim = simulator("--ttft-ms", 10, "--tpot-ms", 150)
    workload = {"input_tokens": 10, "output_tokens": 12, "abandon": {"share": 0.5, "after": 0.3}}
    run = runs.run(
        runs.config(sim.url, workload=workload, load={"users": 16, "requests": 16, "ramp": 0})
    ).wait(0)

    outcomes, requests = Counter(line["outcome"] for line in sim.log(at_least=16)), run.summary["requests"]
    assert 0 < requests["cut_off"] == outcomes["cancelled"] == 16 - requests["ok"] < 16


def test_scenarios_have_rows_and_figures_of_their_own(runs, simulator):
    sim = simulator(*QUICK)
    scenarios = [
        {"name": "short", "weight": 2, "output_tokens": 2},
        {"name": "tuned", "output_tokens": 6, "model": "lora", "slo": {"e2e_ms": 1}},
    ]
    config = runs.config(sim.url, "openai-chat", workload={"scenarios": scenarios}, load={"requests": 18})
    run = runs.run(config).wait(1)

    figures = run.summary["scenarios"]
    assert (figures["short"]["slo"]["met"], figures["tuned"]["slo"]["met"]) == (True, False)
    assert float(run.rows["TOKENS_OUT", "tuned"]["Average Response Time"]) == 6
    assert sum(line["model"] == "lora" for line in sim.log()) == figures["tuned"]["requests"]["ok"]


def test_a_mooncake_trace_plays_once_at_its_own_times(runs, simulator):
    sim = simulator(*QUICK)
    rows = [
        {"timestamp": 100 * (n // 2), "input_length": 600 + n, "output_length": 1 + n, "hash_ids": [0, n + 1]}
        for n in range(12)
    ]
    trace = runs.write("trace.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    run = runs.run(runs.config(sim.url, workload={"trace": str(trace)})).wait(0)

    assert sorted(record["elapsed"] for record in run.records) == pytest.approx(
        [r["timestamp"] / 1000 for r in rows], abs=1e-3
    )
    assert _lengths(sim) == [(row["input_length"], row["output_length"]) for row in rows]
    assert len({line["prompt_start"] for line in sim.log()}) == 1


@pytest.mark.parametrize("flags", [(), TWO_WORKERS])
@pytest.mark.parametrize("name", ["azure2023_conv_200.csv", "mooncake_conversation_200.jsonl"])
def test_public_traces_replay_with_exactly_their_lengths(runs, simulator, name, flags):
    if not (TRACES / name).exists():
        pytest.skip("the public trace samples are not here")
    lines = (TRACES / name).read_text().splitlines()
    if name.endswith(".csv"):
        expected = [(int(row[1]), int(row[2])) for row in csv.reader(lines[1:])]
    else:
        expected = [(row["input_length"], row["output_length"]) for row in map(json.loads, lines)]
    sim = simulator(
        "--ttft-ms", 1, "--tpot-ms", 0, "--max-input-tokens", 200_000, "--max-total-tokens", 201_000
    )
    workload = {"trace": str(TRACES / name), "speed": 60}
    runs.run(runs.config(sim.url, "openai-completions", {"stream": False}, workload), *flags).wait(0)
    assert _lengths(sim) == sorted(expected)


@pytest.mark.parametrize(
    ("load", "sent"), [({"ramp": 0}, 6), ({"users": 1, "requests": 9}, 9), ({"rate": 1, "requests": 5}, 5)]
)
def test_a_recorded_agent_waits_for_its_pauses_and_its_sub_agents(runs, simulator, load, sent):
    def call(t, **fields):
        return {"t": t, "type": "s", "model": "m", "in": 64, "out": 2, "hash_ids": [1], **fields}

    agents = [{"t": 1, "type": "subagent", "agent_id": n, "requests": [call(0), call(0)]} for n in "ab"]
    calls = [call(0), *agents, call(1.5, think_time=0.3)]
    trace = runs.write("agent.json", json.dumps({"id": "a", "block_size": 64, "requests": calls}))
    sim = simulator("--ttft-ms", 150, "--tpot-ms", 0)
    config = runs.config(sim.url, "openai-chat", workload={"trace": str(trace), "speed": 4}, load=load)
    run = runs.run(config).wait(0)

    assert run.summary["requests"]["ok"] == len(sim.log()) == sent
    if "rate" not in load:
        assert [line["open_requests"] for line in sim.log()[:6]].count(2) >= 1
        *earlier, last = sorted(run.records, key=lambda record: record["start"])[:6]
        assert last["start"] >= max(each["start"] + each["e2e_ms"] / 1000 for each in earlier)


def test_a_search_holds_its_answer_until_its_percentile_can_be_decided(runs, simulator):
    search = {"over": "rate", "min": 10, "max": 10, "step_duration": 0.5}
    config = runs.config(simulator(*QUICK).url, slo={"ttft_ms": {"p95": 5000}}, search=search)
    run = runs.run(config, command="search").wait(0)

    step = json.loads((run.folder / "search.json").read_text())["steps"][-1]
    (bound,) = step["slo"]["percentiles"]
    assert (bound["met"], step["duration_s"] > 4, bound["count"] >= bound["needed"]) == (True, True, True)


def _lengths(sim):
    return sorted((line["input_tokens"], line["output_tokens"]) for line in sim.log())


def test_a_users_own_shape_replaces_the_load(runs, simulator):
    sim = simulator("--ttft-ms", 200, "--tpot-ms", 0)
    locustfile = runs.write(
        "shaped.py",
        """
from locust import LoadTestShape
from llm_users import LLMUser

class Model(LLMUser):
    pass

class Steps(LoadTestShape):
    plan = iter([(2, 100), (5, 100), (5, 100)])

    def tick(self):
        return next(self.plan, None)
""",
    )
    run = runs.locust(runs.config(sim.url, load={"rate": 500, "duration": 100}), locustfile=locustfile).wait(
        0
    )

    assert "Steps sets the load" in run.output
    assert max(line["open_requests"] for line in sim.log()) == 5
    assert (run.summary["status"], run.summary["requests"]["ok"]) == ("complete", len(sim.log()))


def test_own_tasks_follow_a_rate(runs, simulator):
    sim = simulator(*QUICK)
    locustfile = runs.write(
        "own.py",
        """
from locust import task
from llm_users import TGIUser

class Support(TGIUser):
    def on_start(self):
        self.question = "Where is my order?"

    @task
    def ask(self):
        self.client.generate(self.question, max_tokens=3)
""",
    )
    config = runs.config(sim.url, load={"rate": 10, "arrivals": "constant", "duration": 1})
    run = runs.locust(config, locustfile=locustfile).wait(0)
    assert sorted(record["elapsed"] for record in run.records) == pytest.approx(
        [n / 10 for n in range(10)], abs=1e-3
    )
    assert {line["prompt_start"] for line in sim.log()} == {"Where is my order?"}


def test_a_search_across_workers_finds_the_number_of_slots(runs, simulator):
    sim = simulator("--slots", 3, "--ttft-ms", 10, "--tpot-ms", 200)
    config = runs.config(
        sim.url,
        workload={"input_tokens": 10, "output_tokens": 3},
        load={"ramp": 0},
        slo={"ttft_ms": 300, "attainment": 0.9},
        search={"over": "users", "min": 2, "max": 4, "step_duration": 0.9, "peak": 10},
        cost_per_hour=3,
    )
    run = runs.run(config, *TWO_WORKERS, command="search").wait(0)

    search = json.loads((run.folder / "search.json").read_text())
    assert search["capacity"].items() >= {"over": "users", "value": 3, "low": 3, "high": 4}.items()
    assert [step["value"] for step in search["steps"][:2]] == [2, 4]
    assert (search["plan"]["replicas"], search["plan"]["cost_per_month"]) == (4, 4 * 3 * 730)
    assert search["cost"]["per_million_output_tokens"] > 0
    assert run.summary["requests"]["sent"] + run.summary["requests"]["warmup"] == len(sim.log())


def test_a_flow_that_a_step_cuts_short_is_not_charged_for_the_wait_until_the_next(runs, simulator):
    locustfile = runs.write(
        "flow.py",
        """
from locust import task
from llm_users import TGIUser

class Rag(TGIUser):
    @task
    def ask(self):
        with self.client.flow("rag"):
            self.client.generate("first", max_tokens=1)
            self.client.generate("second", max_tokens=1)
""",
    )
    search = {"min": 30, "max": 30, "step_duration": 0.5}
    config = runs.config(simulator("--ttft-ms", 150).url, slo={"flow_ms": 1000}, search=search)
    run = runs.run(config, "-f", locustfile, "--allow-untrusted", command="search").wait(0)

    result = json.loads((run.folder / "search.json").read_text())
    assert result["steps"][-1]["flows"]["rag"]["cut_off"] and result["capacity"]["value"] == 30
    assert "count conversations or flows" in result["verdict"]


def test_under_a_rate_tasks_may_fan_out_and_generate_as_they_start_and_stop(runs, simulator):
    sim = simulator(*QUICK)
    locustfile = runs.write(
        "own.py",
        """
import gevent
from locust import task
from llm_users import TGIUser

class Support(TGIUser):
    def on_start(self):
        self.client.generate("Hello", 1)

    @task
    def ask(self):
        gevent.joinall([gevent.spawn(self.client.generate, "Why?", 2) for _ in range(2)])

    def on_stop(self):
        print("at the end:", self.client.generate("Goodbye", 1).message)
""",
    )
    run = runs.locust(runs.config(sim.url, load={"rate": 10, "requests": 7}), locustfile=locustfile).wait(0)
    assert Counter(line["prompt_start"] for line in sim.log()) == {"Hello": 1, "Why?": 7}
    assert (run.summary["requests"]["sent"], run.summary["requests"]["warmup"]) == (7, 1)
    assert "at the end: Not sent" in run.output


def test_as_many_requests_as_users_all_overlap_across_workers(runs, simulator):
    sim = simulator("--ttft-ms", 4000, "--tpot-ms", 0)
    runs.run(runs.config(sim.url, load={"users": 100, "requests": 100}), *TWO_WORKERS).wait(0)
    assert max(line["open_requests"] for line in sim.log()) == len(sim.log()) == 100


def test_a_run_in_which_no_user_is_ours_says_so(runs, simulator):
    idle = "from locust import User, constant\nclass Idle(User):\n    wait_time, tasks = constant(1), [id]\n"
    locustfile = runs.write("mixed.py", LOCUSTFILE.read_text() + idle)
    run = runs.locust(runs.config(simulator().url, load={"requests": 5}), locustfile=locustfile).wait(2)
    assert "Raise load.users" in run.output
