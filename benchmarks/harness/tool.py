"""Runs llm-users as a user would, and reads its results folder."""

import json
import socket
import sys
from functools import cache, cached_property

import yaml

from harness import CannotMeasure
from harness.process import TOOL_CORE, Process, say
from llm_users.reports.folder import read_records

LLM_USERS = (sys.executable, "-m", "llm_users")
TOKENIZER = "openai-community/gpt2"
_ENDED_IN_ORDER = (0, 1, 3)


@cache
def cached_tokenizer():
    """Download the tokenizer if need be, so that no measured run does. Gives its folder."""
    from huggingface_hub import snapshot_download, utils

    utils.disable_progress_bars()
    files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
    try:
        return snapshot_download(TOKENIZER, allow_patterns=files)
    except OSError as error:
        raise CannotMeasure(f"Cannot download the tokenizer of {TOKENIZER}: {error}") from None


def reported_means(summary):
    return tuple(summary["metrics"][name]["mean"] for name in ("ttft_ms", "tpot_ms"))


class Run(Process):
    """`llm-users run` or `search`, with its config and results in `folder`."""

    def __init__(self, folder, config, *flags, command="run", core=TOOL_CORE, env=None):
        if config["tokenizer"] == TOKENIZER:
            cached_tokenizer()
        path, self.results = folder / "config.yaml", folder / "results"
        path.write_text(yaml.safe_dump(config))
        words = [*LLM_USERS, command, path, "--out", self.results, *flags]
        super().__init__(words, folder / "llm-users.txt", core, env)
        say(f"pid {self.pid}: {self.command}")

    def finish(self, seconds):
        """Wait for the end of a load that should take `seconds`."""
        self.wait(2 * seconds + 120, _ENDED_IN_ORDER)
        if not (self.results / "summary.json").exists():
            raise self.failure("left no summary")

    def read(self, name):
        return json.loads((self.results / name).read_text())

    @cached_property
    def summary(self):
        return self.read("summary.json")

    def means(self):
        if not self.summary["requests"]["ok"]:
            raise self.failure("completed no request")
        return reported_means(self.summary)

    def records(self):
        for batch in read_records(self.results / "requests.jsonl"):
            yield from batch


def run(folder, config, seconds, *flags, **options):
    with Run(folder, config, *flags, **options) as process:
        process.finish(seconds)
    return process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def master_flags(port, workers):
    return "--master", "--master-bind-port", port, "--expect-workers", workers


def run_on_two_workers(folder, config, seconds):
    """Gives the master and the workers. Nothing is pinned, as they are more than two cores."""
    port = free_port()
    worker = [*LLM_USERS, "worker", "--master-port", port]
    with (
        Run(folder, config, *master_flags(port, 2), core=None) as master,
        Process(worker, folder / "worker1.txt") as first,
        Process(worker, folder / "worker2.txt") as second,
    ):
        master.finish(seconds)
    return master, first, second
