"""Whole runs in which less load is applied than was planned."""

import shutil
import threading
from xml.etree import ElementTree

from tests.support import mock
from tests.support.runs import wait_for

SMALL = {"input_tokens": 20, "output_tokens": 2}


def with_slots(slots, **headers):
    """A server that refuses what it has no slot for."""
    free = threading.Semaphore(slots)

    def answer(_):
        if not free.acquire(blocking=False):
            yield from mock.response(429, {"error": "Too many requests"}, **headers)
            return
        yield 0.2
        free.release()
        yield from mock.stream(mock.chat("a"), mock.chat(" b"), mock.chat(finish="length"), mock.DONE)

    return mock.Mock(answer)


def test_users_that_sleep_through_the_run_after_a_refusal_in_the_warm_up(runs):
    with with_slots(2, retry_after=60) as server:
        load = {"users": 20, "ramp": 0, "warmup": 1.5, "duration": 2.5}
        summary = runs.run(runs.config(server.url, "openai-chat", workload=SMALL, load=load)).wait(1).summary
    assert summary["requests"]["failed"] == 0 and "http_429 in the warm-up" in summary["verdict"]
    assert summary["generator"]["applied_share"] < 0.15


def test_a_user_waits_half_a_second_after_an_overload(runs):
    with with_slots(2) as server:
        load = {"users": 4, "ramp": 0, "duration": 2}
        summary = runs.run(runs.config(server.url, "openai-chat", workload=SMALL, load=load)).wait(1).summary
    assert 2 <= summary["errors"]["http_429"]["count"] <= 4 * 4


def test_a_ramp_that_does_not_finish_names_the_users_that_it_reached(runs, simulator):
    config = runs.config(simulator().url, load={"users": 20, "ramp": 20, "duration": 2.6})
    summary = runs.run(config).wait(0).summary
    assert (summary["load"], summary["load_asked"]) in [(f"{n} of 20 users", "20 users") for n in (2, 3)]
    assert summary["load"] in summary["verdict"]


STOPPING = """
from locust import task
from locust.exception import StopUser
from llm_users import LLMUser

class Model(LLMUser):
    first = None

    @task
    def ask(self):
        Model.first = Model.first or self
        if Model.first is not self:
            raise StopUser
        self.client.generate("Hi", 2)
"""


def test_each_stage_is_named_by_the_users_that_stayed(runs, simulator):
    config = runs.config(simulator().url, load={"users": [4, 8], "ramp": 0, "duration": 2})
    summary = runs.run(config, "-f", runs.write("stopping.py", STOPPING)).wait(0).summary
    assert [stage["load"] for stage in summary["stages"]] == ["1 of 4 users", "1 of 8 users"]


def test_a_folder_that_is_removed_during_the_run(runs, simulator, tmp_path):
    (spare := tmp_path / "spare").mkdir()
    config = runs.config(simulator().url, load={"duration": 3})
    run = runs.run(config, "--junit", "run.xml", env={"TMPDIR": str(spare)})
    wait_for(lambda: run.records)
    shutil.rmtree(run.folder)
    assert "The results could not be stored" in run.wait(3).output and "TTFT" in run.output
    (saved,) = spare.glob("llm-users-results-*/report.html")
    assert str(saved) in run.output
    assert ElementTree.parse(runs.folder / "run.xml").find(".//failure") is not None
