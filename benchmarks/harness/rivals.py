"""How each tool is given the load, and where it writes the mean TTFT and TPOT that it measured."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import yaml

from harness.closed_loop import INPUT_TOKENS
from harness.environments import install
from harness.tool import LLM_USERS, TOKENIZER, reported_means

MODEL = "simulated"
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "OTEL_TRACES_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
"""The environment in which a tool speaks to the server and to nothing else."""
CONFIG = "config.yaml"


class Plan(NamedTuple):
    """Paths are relative to the run's folder."""

    arguments: list
    results: str
    means: Callable[[dict], tuple[float, float]]
    config: dict | None = None
    statuses: tuple[int, ...] = (0,)

    def prepare(self, folder):
        if self.config:
            (folder / CONFIG).write_text(yaml.safe_dump(self.config))

    def said(self, folder):
        return self.means(json.loads((folder / self.results).read_text()))


class Tool(NamedTuple):
    plan: Callable[..., Plan]
    requirements: tuple[str, ...] = ()
    note: str = ""


def _llm_users(load, url):
    return Plan(
        ["run", CONFIG, "--out", "results"],
        "results/summary.json",
        reported_means,
        load.config(url=url, metrics_url=False),
        statuses=(0, 1, 3),
    )


def _locust(load, url):
    arguments = ["-f", Path(__file__).parents[1] / "plain_locustfile.py"]
    arguments += f"""
        --headless --only-summary --host {url} --users {load.streams}
        --spawn-rate {load.streams / load.ramp_s:g} --run-time {load.seconds:.0f} --stop-timeout 120
        --input-tokens {INPUT_TOKENS} --output-tokens {load.pace.output_tokens} --means means.json
    """.split()
    return Plan(arguments, "means.json", tuple, statuses=(0, 1))


def _aiperf(load, url):
    arguments = ["profile", "--tokenizer", TOKENIZER]
    arguments += f"""
        --model {MODEL} --url {url} --endpoint-type chat --streaming --concurrency {load.streams}
        --concurrency-ramp-duration {load.ramp_s} --benchmark-duration {load.seconds:g}
        --benchmark-grace-period 120 --isl {INPUT_TOKENS} --osl {load.pace.output_tokens}
        --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir results
    """.split()
    return Plan(
        arguments,
        "results/profile_export_aiperf.json",
        lambda report: (report["time_to_first_token"]["avg"], report["inter_token_latency"]["avg"]),
    )


def _inference_perf(load, url):
    def means(report):
        latency = report["successes"]["latency"]
        return tuple(1000 * latency[f"time_{name}_token"]["mean"] for name in ("to_first", "per_output"))

    prompts = {"num_groups": 1, "num_prompts_per_group": 100, "output_len": load.pace.output_tokens}
    prompts |= {"system_prompt_len": 10, "question_len": INPUT_TOKENS - 10}
    requests = load.streams * int(load.seconds / load.pace.reply_s)
    stage = {"concurrency_level": load.streams, "num_requests": requests}
    config = {
        "api": {"type": "chat", "streaming": True},
        "server": {"type": "vllm", "model_name": MODEL, "base_url": url},
        "tokenizer": {"pretrained_model_name_or_path": TOKENIZER},
        "data": {"type": "shared_prefix", "shared_prefix": prompts},
        "load": {"type": "concurrent", "stages": [stage]},
        "storage": {"local_storage": {"path": "results"}},
    }
    return Plan(["--config_file", CONFIG], "results/summary_lifecycle_metrics.json", means, config)


TOOLS = {
    "llm-users": Tool(_llm_users, note="One process."),
    "locust": Tool(
        _locust,
        ("locust==2.48.0", "text-generation==0.7.0"),
        "One process, on TGI's route, with no tokenizer.",
    ),
    "aiperf": Tool(
        _aiperf,
        ("aiperf==0.13.0",),
        "It picks its own number of processes, and is spared the tokenizing of replies.",
    ),
    "inference-perf": Tool(
        _inference_perf,
        ("inference-perf==0.7.0",),
        "A worker for each core. Its closed loop has no ramp and no duration, so it gets a number of "
        "requests; `shared_prefix` is its way to chat prompts of a set length.",
    ),
}


def program(name):
    requirements = TOOLS[name].requirements
    return [install(name, requirements)] if requirements else list(LLM_USERS)
