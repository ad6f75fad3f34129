"""A user's own tasks and workloads, under a real Locust."""

import json
from collections import Counter

import pytest

from tests.support.runs import free_port, master_flags

QUICK = ("--ttft-ms", 20, "--tpot-ms", 2)
IMPORTS = """
import json, time
import gevent, numpy
from locust import HttpUser, constant, task
from locust.clients import HttpSession
from locust.exception import StopUser
import llm_users
from llm_users import LLMUser, Request, events
"""


def locust(runs, config, code, *flags, **options):
    return runs.locust(config, *flags, locustfile=runs.write("own.py", IMPORTS + code), **options)


def count(run, kind, name, column="Request Count"):
    return int(run.rows[kind, name][column])


def test_odd_values_are_converted_and_names_stay_text(runs, simulator):
    sim = simulator(*QUICK, "--reasoning-tokens", 2)
    code = """
kinds = set()
events.token.add_listener(lambda kind, **_: kinds.add(kind))
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}

class Model(LLMUser):
    @task
    def ask(self):
        generate = self.client.generate
        generate("a", numpy.int64(5), name=5, temperature=numpy.float32(0.5), headers={"X-Request-Id": "own"})
        try:
            generate("a", 7 / 2)
        except ValueError as error:
            print("refused:", error)
        generate("a", 8 / 2, name="=1+1")
        reply = generate("a", 20, name="\\x1b[31mred", tools=[TOOL])
        print("called", reply.as_message()["tool_calls"][0]["function"]["name"], sorted(kinds))
"""
    run = locust(
        runs, runs.config(sim.url, "openai-chat", load={"users": 4, "requests": 3, "ramp": 20}), code
    )
    run.wait(0)

    first = sim.log()[0]
    assert (first["id"], first["output_tokens"], first["params"]["temperature"]) == ("own", 5, 0.5)
    assert "headers" not in first["params"]
    assert "refused: max_tokens must be a whole number" in run.output
    assert "called look ['answer', 'reasoning', 'tool_call']" in run.output
    assert {name for kind, name in run.rows if kind == "LLM"} == {"5", "'=1+1", "\\x1b[31mred"}
    assert float(run.rows["TOKENS_REASONING", "5"]["Average Response Time"]) == 2
    first_answer, ttft = (run.rows[kind, "5"]["Average Response Time"] for kind in ("FIRST_ANSWER", "TTFT"))
    assert float(first_answer) >= float(ttft)
    assert "\x1b" not in run.output and "ERROR" not in run.output


@pytest.mark.parametrize(("load", "flags"), [({"users": 3}, ("--processes", 1)), ({"rate": 30}, ())])
def test_a_task_that_always_raises_ends_a_counted_run_with_its_error(runs, simulator, load, flags):
    code = "class Model(LLMUser):\n    @task\n    def ask(self):\n        {}['question']\n"
    run = locust(runs, runs.config(simulator().url, load={**load, "requests": 5}), code, *flags)

    assert run.process.wait(90) == 2
    assert "only raise KeyError: 'question'" in run.output
    assert run.output.count("Traceback") == 1
    assert run.summary["requests"]["sent"] == 0


def test_the_count_is_exact_after_a_warm_up_for_a_task_that_sometimes_sends_nothing(runs, simulator):
    sim = simulator(*QUICK)
    code = """
calls = iter(range(10**6))

class Model(LLMUser):
    @task
    def ask(self):
        if next(calls) % 3 == 0:
            self.client.generate("Hello", 2)
"""
    load = {"rate": 40, "arrivals": "constant", "warmup": 1.5, "requests": 20}
    run = locust(runs, runs.config(sim.url, load=load), code).wait(0)

    requests = run.summary["requests"]
    assert (requests["sent"], requests["warmup"], len(sim.log())) == (20, 20, 40)
    shown = float(run.rows["", "Aggregated"]["Requests/s"])
    assert shown == pytest.approx(20 / run.summary["duration_s"], rel=0.2)


def test_a_request_is_recorded_though_its_task_has_timed_out(runs, simulator):
    sim = simulator("--ttft-ms", 600, "--tpot-ms", 0)
    code = """
class Model(LLMUser):
    @task
    def ask(self):
        with gevent.Timeout(0.5, False):
            self.client.generate("Hello", 2)
"""
    run = locust(runs, runs.config(sim.url, load={"rate": 10, "requests": 3}), code).wait(0)
    assert run.summary["requests"]["ok"] == len(sim.log()) == 3


def test_users_own_workloads_do_not_wait_for_each_other_unless_they_share_one(runs, simulator):
    sim = simulator(*QUICK)
    code = """
asleep = []

def slowly(prompt, count):
    for _ in range(count):
        asleep.append(prompt)
        time.sleep(0.2)
        print("asleep", prompt, asleep.count(prompt))
        asleep.remove(prompt)
        yield Request(prompt, 2)

class Own(LLMUser):
    def workload(self):
        return slowly("own", 1)

class Shared(LLMUser):
    workload = slowly("shared", 3)
"""
    run = locust(runs, runs.config(sim.url, load={"users": 20, "ramp": 0}), code).wait(0)
    assert Counter(line["prompt_start"] for line in sim.log()) == {"own": 10, "shared": 3}
    assert "asleep own 10" in run.output


def test_users_that_stop_and_other_users_failures_are_in_the_verdict(runs, simulator):
    sim = simulator(*QUICK)
    code = f"""
numbers = iter(range(100))

class Model(LLMUser):
    def on_start(self):
        self.stays = next(numbers) == 0

    @task
    def ask(self):
        self.client.generate("Hello", 2)
        if not self.stays:
            HttpSession("{sim.url}", self.environment.events.request, self).get("/nowhere?key=s3cr3t")
            raise StopUser
"""
    run = locust(runs, runs.config(sim.url, load={"users": 10, "ramp": 0, "duration": 2}), code).wait(1)

    summary = run.summary
    assert summary["users_stopped"] == 9
    assert summary["load"] == "1 of 10 users"
    ((failure, times),) = summary["other_failures"].items()
    assert (failure.startswith("GET /nowhere"), "s3cr3t" in failure, times) == (True, False, 9)
    runs.cli("report", run.folder).wait(0)
    assert run.summary["verdict"] == summary["verdict"] and "/nowhere" in summary["verdict"]


def test_a_listener_that_raises_on_a_worker_is_in_the_verdict(runs, simulator):
    code = "events.record.add_listener(lambda **_: 1 / 0)\nclass Model(LLMUser):\n    pass\n"
    run = locust(runs, runs.config(simulator(*QUICK).url, load={"requests": 2}), code, "--processes", 1)
    assert run.process.wait(60) == 1
    assert (run.summary["requests"]["ok"], "listener" in run.summary["verdict"]) == (2, True)


def test_a_run_is_written_when_a_task_exits_the_process(runs, simulator):
    code = """
class Model(LLMUser):
    @task
    def ask(self):
        self.client.generate("Hello", 2)
        raise SystemExit(7)
"""
    run = locust(runs, runs.config(simulator(*QUICK).url), code)
    assert run.process.wait(60) == 7
    assert (run.summary["status"], run.summary["requests"]["ok"]) == ("interrupted", 1)


def test_a_run_is_written_when_our_own_code_raises(runs, simulator):
    code = """
from llm_users.plugin.master.load_control import LoadController

observe = LoadController._observe

def fail_after_a_request(self):
    observe(self)
    assert not self._run.tally.counts.ok

LoadController._observe = fail_after_a_request

class Model(LLMUser):
    pass
"""
    sim = simulator(*QUICK)
    run = locust(runs, runs.config(sim.url), code)
    assert run.process.wait(60) == 2
    assert "failed unexpectedly, with AssertionError" in run.output
    assert run.summary["requests"]["sent"] == len(run.records) > 0


def test_a_reader_of_the_tally_may_be_killed(runs, simulator):
    code = """
from llm_users.plugin.hooks import COMMAND

class Model(LLMUser):
    @task
    def ask(self):
        self.client.generate("Hello", 2)
        for _ in range(10):
            reader = gevent.spawn(lambda: COMMAND.master.run.tally)
            gevent.sleep(0.002)
            reader.kill()
"""
    config = runs.config(simulator(*QUICK).url, load={"users": 2, "requests": 20, "ramp": 0})
    run = runs.run(config, "-f", runs.write("own.py", IMPORTS + code)).wait(0)
    assert run.summary["requests"]["ok"] == len(run.records) == 20


def test_a_locust_without_what_we_rely_on_is_named_at_start_up(runs):
    code = "import locust.stats\ndel locust.stats.bucket_response_time\nclass Model(LLMUser):\n    pass\n"
    output = locust(runs, None, code).wait(2).output
    assert "lacks bucket_response_time" in output and "pip install 'locust==" in output


def test_locust_as_a_library_sends_and_quits(runs, simulator):
    script = f"""
from llm_users import TGIUser
import gevent
from locust import task
from locust.env import Environment

class Model(TGIUser):
    @task
    def ask(self):
        with self.client.flow("whole"), self.client.generate("Hello", 5, catch_response=True) as reply:
            reply.failure("wrong")

environment = Environment(user_classes=[Model], host="{simulator("--ttft-ms", 0, "--tpot-ms", 0).url}")
runner = environment.create_local_runner()
runner.start(30, 100)
while environment.stats.total.num_requests < 60:
    gevent.sleep(0.05)
runner.quit()
stats = environment.stats
print(runner.user_count, stats.total.num_failures == stats.get("whole", "FLOW").num_failures >= 60)
"""
    assert runs.python(script).wait(0, seconds=40).output.split() == ["0", "True"]


APPLICATION = """
class Rag(LLMUser):
    def on_start(self):
        self.http = HttpSession(self.host, self.environment.events.request, self)

    @task
    def ask(self):
        with self.client.flow("rag"):
            vectors = self.client.to("embedder").embed(["a question", "another"]).vectors
            scores = self.client.to("ranker").rerank("a question", ["one", "two", "three"]).scores
            assert (len(vectors), len(scores)) == (2, 3)
            with self.client.generate("Answer it", 4, catch_response=True) as reply:
                if len(reply.text.split()) != 4:
                    reply.failure("short")
        with self.client.flow("judged"):
            with self.client.generate("Again", 3, name="again", catch_response=True) as reply:
                reply.failure("refused")
        with self.client.flow("lookup"):
            gevent.spawn(self.http.get, "/nowhere").join()
"""


@pytest.mark.parametrize(
    ("load", "flags"),
    [({"requests": 12}, ()), ({"rate": 1, "arrivals": "constant", "duration": 3}, ("--processes", 2))],
)
def test_an_applications_flows_span_targets_checks_and_plain_requests(
    runs, simulator, monkeypatch, load, flags
):
    monkeypatch.setenv("MAIN_KEY", "s3cr3t-main-0123456789")
    monkeypatch.setenv("OTHER_KEY", "s3cr3t-other-0123456789")
    main, other = (
        simulator(*QUICK, "--api-key-env", "MAIN_KEY"),
        simulator(*QUICK, "--api-key-env", "OTHER_KEY"),
    )
    targets = {
        name: {"api": api, "url": other.url, "api_key_env": "OTHER_KEY"}
        for name, api in (("embedder", "openai-embeddings"), ("ranker", "rerank"))
    }
    config = runs.config(main.url, "openai-chat", {"api_key_env": "MAIN_KEY"}, targets=targets, load=load)
    run = locust(runs, config, APPLICATION, *flags).wait(1)

    summary, flows = run.summary, run.summary["flows"]
    assert (len(main.log()), len(other.log())) == (6, 6)
    assert (flows["rag"]["ok"], flows["rag"]["failed"]) == (3, 0)
    assert flows["rag"]["metrics"]["flow_ms"]["min"] > 20
    assert flows["judged"]["errors"] == {"check_failed": 3}
    assert flows["lookup"]["failed"] == 3 and summary["other_failures"] == {}
    assert {name: each["count"] for name, each in summary["errors"].items()} == {"check_failed": 3}
    assert count(run, "LLM", "again", "Failure Count") == count(run, "FLOW", "judged", "Failure Count") == 3
    assert count(run, "LLM", "embedder") == count(run, "FLOW", "rag") == 3
    assert count(run, "", "Aggregated") == 15


def test_a_caught_reply_may_be_excused_fail_by_an_exception_or_be_forgotten(runs, simulator):
    code = """
class Model(LLMUser):
    @task
    def ask(self):
        with self.client.generate("long " * 200, 2, name="excused", catch_response=True) as reply:
            assert reply.error
            reply.success()
        try:
            with self.client.generate("Hello", 2, name="raised", catch_response=True) as reply:
                json.loads(reply.text)
        except ValueError:
            self.client.generate("Hello", 2, name="forgotten", catch_response=True)
"""
    sim = simulator(*QUICK, "--max-input-tokens", 100)
    run = locust(runs, runs.config(sim.url, load={"requests": 3}), code).wait(1)

    errors = {record["scenario"]: record["error"] for record in run.records}
    assert errors == {"excused": None, "raised": "check_failed", "forgotten": None}
    assert (count(run, "", "Aggregated"), count(run, "", "Aggregated", "Failure Count")) == (3, 1)


def test_an_unknown_target_ends_the_run_with_one_message(runs, simulator):
    code = (
        "class Model(LLMUser):\n    @task\n    def ask(self):\n        self.client.to('embeder').embed('a')\n"
    )
    run = locust(runs, runs.config(simulator().url), code).wait(2, seconds=40)
    assert run.output.count("'embeder'") == 1


def test_an_api_from_a_locustfile_without_users_works_on_a_worker(runs, simulator):
    sim = simulator(*QUICK)
    code = """
class Gateway(llm_users.HttpApi):
    name, path = "gateway", "/generate_stream"

    def body(self, request):
        return {"inputs": request.prompt, "parameters": {"max_new_tokens": request.max_tokens}}

    def on_event(self, data, reply):
        event = json.loads(data)
        reply.token(event["token"]["text"])
        if event["generated_text"] is not None:
            reply.end()
"""
    config = runs.config(sim.url, "gateway", load={"requests": 3}, save_text=True)
    port = free_port()
    run = runs.run(config, "-f", runs.write("gateway.py", IMPORTS + code), *master_flags(port, 1))
    runs.worker(port)
    run.wait(0)

    assert (run.summary["target"]["api"], run.summary["requests"]["ok"]) == ("gateway", 3)
    texts = [json.loads(line) for line in (run.folder / "texts.jsonl").read_text().splitlines()]
    assert [each["id"] for each in texts] == [record["id"] for record in run.records]
    assert {(len(e["request"]["prompt"].split()), len(e["reply"]["text"].split())) for e in texts} == {
        (20, 10)
    }
