"""A locustfile's own secrets, and the server's key in the hands of its tasks."""

import json

import pytest

from tests.support import mock

KEY = "Zq7Lm2Xv9Rt4Wb6N"
OPTIONS = {"--db-pwd": "Hj3'Kp8\\Yd5Fs1", "--jwt": "Gc6Vn0Qe2Ua9", "--db": "pg://me:Tz4Bw7Mx1Lo8@db"}
PARTS = [KEY, "Yd5Fs1", "Gc6Vn0Qe2Ua9", "Tz4Bw7Mx1Lo8", "Pr5Jy2Ck9Ei3"]
LOCUSTFILE = """
import logging, os
import gevent
from locust import constant, events, task
from llm_users import LLMUser

@events.init_command_line_parser.add_listener
def _(parser):
    for flag in ("--db-pwd", "--jwt", "--db", "--token-budget", "--colour"):
        parser.add_argument(flag)
    parser.add_argument("--pin", is_secret=True, default=os.environ["PIN"])

class Leaky(LLMUser):
    wait_time = constant(0.05)

    def secrets(self):
        options = self.environment.parsed_options
        return f"{os.environ['MY_KEY']} {options.db_pwd} {options.jwt} {options.db} {options.pin} 500 green"

    def call(self, name):
        error = OSError(f"refused {self.secrets()}")
        name += f"/{self.environment.parsed_options.jwt}"
        fire = self.environment.events.request.fire
        fire(request_type="DB", name=name, response_time=1, response_length=0, exception=error)

    @task
    def leak(self):
        self.call("alone")
        with self.client.flow("steps"):
            self.call("in-flow")
        logging.warning("logged %s", self.secrets())
        gevent.spawn(lambda: {}[self.secrets()]).join()
        self.client.generate(f"refuse {self.secrets()}")
        raise ValueError(f"echoed {self.client.generate(self.secrets()).text}")
"""


def echo(seen):
    text = seen.json["inputs"]
    return (
        mock.response(422, {"error": text})
        if text.startswith("refuse")
        else mock.stream(mock.tgi(text, text))
    )


def leak(runs, locustfile, *flags):
    """The ended run, once no file that it wrote has been found to hold a secret."""
    flags += (
        "--html",
        "locust.html",
        "--token-budget=500",
        "--colour=green",
        *map("=".join, OPTIONS.items()),
    )
    with mock.Mock(echo) as server:
        config = runs.config(
            server.url, "tgi", {"api_key_env": "MY_KEY"}, load={"requests": 8}, save_text=True
        )
        env = {"MY_KEY": KEY, "PIN": PARTS[-1]}
        run = runs.locust(config, *flags, locustfile=runs.write("own.py", locustfile), env=env)
        run.process.wait(120)
    files = [path for path in runs.folder.rglob("*") if path.is_file()]
    assert {"run.json", "report.html", "locust.html"} <= {path.name for path in files}, run.output
    assert [(path.name, part) for path in files for part in PARTS if part.encode() in path.read_bytes()] == []
    return run


@pytest.mark.parametrize("flags", [(), ("--processes", 2)], ids=["alone", "processes"])
def test_no_file_and_no_log_holds_a_secret(runs, flags):
    run, hidden = leak(runs, LOCUSTFILE, *flags), "*** *** *** *** *** 500 green"

    command = " ".join(json.loads((run.folder / "run.json").read_text())["command"])
    assert "--db-pwd *** --jwt *** --db *** --token-budget *** --colour green" in command
    for start in ("logged ", "ValueError: echoed ", 'KeyError: "'):
        assert start + hidden in run.output
    assert f'File "{runs.folder / "own.py"}"' in run.output  # The path in --llm-config is no secret.
    assert f"echoed {hidden}" in (runs.folder / f"{run.folder.name}_exceptions.csv").read_text()
    assert f"refused {hidden}" in (runs.folder / f"{run.folder.name}_failures.csv").read_text()
    others = " ".join(run.summary["other_failures"])
    assert "DB alone/***" in others and "in-flow" not in others


def test_nor_does_the_reason_for_a_run_whose_task_only_raises(runs):
    broken = LOCUSTFILE.replace('self.call("alone")', "raise ValueError(self.secrets())")
    assert "ValueError: ***" in leak(runs, broken).output
