"""Runs `locust` and `llm-users` as a user would, and reads what they leave behind."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from itertools import count
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
LOCUSTFILE = ROOT / "locustfile.py"
ALLOW_UNTRUSTED = {"LOCUST_LLM_ALLOW_UNTRUSTED": "true"}
"""A busy machine must not change a test's status. A test of trust passes `env=STRICT`."""
STRICT = dict.fromkeys(ALLOW_UNTRUSTED)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def wait_for(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} s"
        time.sleep(0.05)
    return value


def http(url, form=None, headers=None):
    """GET, or POST a form. Gives the status and the text; status 0 where nothing listens."""
    data = None if form is None else urllib.parse.urlencode(form).encode()
    try:
        with _DIRECT.open(urllib.request.Request(url, data, headers or {}), timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


class Results:
    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def records(self):
        """The whole lines so far; none before the run has begun."""
        path = self.folder / "requests.jsonl"
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


class Process(Results):
    """A command in a process group of its own. `output` is its stdout and stderr together."""

    def __init__(self, command, cwd, name, env=None):
        super().__init__(cwd / name)
        self._log, self._csv = cwd / f"{name}.log", cwd / f"{name}_stats.csv"
        environment = {
            **os.environ,
            "HF_HUB_OFFLINE": "1",
            "COLUMNS": "200",
            **ALLOW_UNTRUSTED,
            **(env or {}),
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=cwd,
                env={key: value for key, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # As at a terminal. A job in the background ignores SIGINT, and Locust then leaves it alone.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def rows(self):
        """Locust's final stats, by type and name."""
        with self._csv.open() as file:
            return {(row["Type"], row["Name"]): row for row in csv.DictReader(file)}

    def wait(self, *expected, seconds=120):
        """Wait for the end, check that the status is one of `expected`, and that nothing crashed."""
        try:
            self.status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None
        assert not expected or self.status in expected, f"status {self.status}:\n{self.output}"
        assert "Traceback" not in self.output, self.output
        return self

    def signal(self, number, group=False):
        (os.killpg if group else os.kill)(self.process.pid, number)

    def kill(self):
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL, group=True)
        self.process.wait()


class Runs:
    """Each method starts a process and returns at once; follow it with `.wait(status)`."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []
        self._numbers = count(1)

    def config(self, url, api=None, target=None, workload=None, **sections):
        """Write a config with short prompts and no tokenizer to download. Sections are dicts."""
        config = {
            "target": {"url": url, **({"api": api} if api else {}), **(target or {})},
            "tokenizer": "words",
            "workload": {"input_tokens": 20, "output_tokens": 10} if workload is None else workload,
            **sections,
        }
        return self.write(f"config{next(self._numbers)}.yaml", yaml.safe_dump(config))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, command, name=None, env=None):
        self._started.append(Process(command, self.folder, name or f"run{next(self._numbers)}", env))
        return self._started[-1]

    def cli(self, *args, env=None):
        return self.start([sys.executable, "-m", "llm_users", *args], env=env)

    def python(self, script):
        return self.start([sys.executable, "-c", script])

    def run(self, config, *flags, command="run", env=None, prefix=()):
        """`llm-users run`, with its results and Locust's CSV where the Process looks for them."""
        name = f"run{next(self._numbers)}"
        ours = [sys.executable, "-m", "llm_users", command, *([config] if config else []), "--out", name]
        return self.start([*prefix, *ours, "--csv", name, *flags], name, env)

    def locust(self, config, *flags, locustfile=LOCUSTFILE, env=None, headless=True):
        """Plain `locust`."""
        name = f"run{next(self._numbers)}"
        command = [sys.executable, "-m", "locust", "-f", locustfile, "--llm-out", name, "--csv", name]
        command += [*(["--llm-config", config] if config else []), *(["--headless"] if headless else [])]
        return self.start([*command, *_own_ports(flags)], name, env)

    def web(self, config, *flags, **options):
        """Plain `locust` with its web UI at `.url`, once that answers."""
        port = free_port()
        flags = ("--web-host", "127.0.0.1", "--web-port", port, *flags)
        process = self.locust(config, *flags, headless=False, **options)
        process.url = f"http://127.0.0.1:{port}"
        wait_for(lambda: http(process.url)[0] or process.process.poll() is not None, what="the web UI")
        assert process.process.poll() is None, process.output
        return process

    def worker(self, port, *flags, env=None):
        return self.cli("worker", "--master-port", port, *flags, env=env)

    def close(self):
        for process in self._started:
            process.kill()


def master_flags(port, workers):
    return (
        "--master",
        "--master-bind-host",
        "127.0.0.1",
        "--master-bind-port",
        port,
        "--expect-workers",
        workers,
    )


def _own_ports(flags):
    """Tests run side by side, so `--processes` cannot use Locust's usual port."""
    if "--processes" not in flags or "--master-port" in flags:
        return flags
    port = free_port()
    return (*flags, "--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port)
