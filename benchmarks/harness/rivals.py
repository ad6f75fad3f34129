"""How each tool is given the load, and where it writes the mean TTFT and TPOT that it measured."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import yaml

from harness.environments import compiled, install
from harness.server import FastServer, Server
from harness.tool import LLM_USERS, TOKENIZER, cached_tokenizer, reported_means

MODEL = "simulated"
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "OTEL_TRACES_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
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
    server: type[Server] = FastServer
    sends_at_a_rate: bool = False
    program: str | None = None
    """What to start in its environment, if not the script of its own name."""


def _llm_users(load, url):
    return Plan(
        ["run", CONFIG, "--out", "results"],
        "results/summary.json",
        reported_means,
        load.config(url=url, metrics_url=False),
        statuses=(0, 1, 3),
    )


def _vllm_rs(load, url):
    arguments = ["bench", "serve", "--tokenizer", Path(cached_tokenizer())]
    arguments += f"""
        --backend openai-chat --endpoint /v1/chat/completions --base-url {url} --model {MODEL}
        --dataset-name random --random-input-len {load.input_tokens}
        --random-output-len {load.pace.output_tokens} --num-prompts {load.requests}
        --request-rate {load.rate or load.streams / load.ramp_s:g} --burstiness 1000
        --disable-tqdm --save-result --result-filename result.json
    """.split()
    arguments += [] if load.rate else ["--max-concurrency", load.streams]
    return Plan(arguments, "result.json", lambda report: (report["mean_ttft_ms"], report["mean_tpot_ms"]))


def _sglang(load, url):
    rate = 1.3 * load.streams / load.ramp_s  # It oversleeps between requests, and would not fill its streams.
    arguments = [Path(__file__).with_name("sglang_bench.py"), "--tokenizer", Path(cached_tokenizer())]
    arguments += f"""
        --backend vllm-chat --base-url {url} --model {MODEL} --dataset-name random-ids --random-range-ratio 1
        --random-input-len {load.input_tokens} --random-output-len {load.pace.output_tokens}
        --num-prompts {load.requests} --request-rate {rate:g} --max-concurrency {load.streams}
        --warmup-requests 0 --disable-retokenize --disable-tqdm --output-file result.json
    """.split()
    return Plan(arguments, "result.json", lambda report: (report["mean_ttft_ms"], report["mean_tpot_ms"]))


def _read_loop(load, url):
    lengths = [load.input_tokens, load.pace.output_tokens]
    arguments = [url.rpartition(":")[2], load.streams, load.ramp_s, load.seconds, *lengths, "means.json"]
    return Plan(arguments, "means.json", tuple)


def _locust(load, url):
    arguments = ["-f", Path(__file__).parents[1] / "plain_locustfile.py"]
    arguments += f"""
        --headless --only-summary --host {url} --users {load.streams}
        --spawn-rate {load.streams / load.ramp_s:g} --run-time {load.seconds:.0f} --stop-timeout 120
        --input-tokens {load.input_tokens} --output-tokens {load.pace.output_tokens} --means means.json
    """.split()
    return Plan(arguments, "means.json", tuple, statuses=(0, 1))


def _aiperf(load, url):
    arguments = ["profile", "--tokenizer", TOKENIZER]
    arguments += f"""
        --model {MODEL} --url {url} --endpoint-type chat --streaming --concurrency {load.streams}
        --concurrency-ramp-duration {load.ramp_s} --benchmark-duration {load.seconds:g}
        --benchmark-grace-period 120 --isl {load.input_tokens} --osl {load.pace.output_tokens}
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
    prompts |= {"system_prompt_len": 10, "question_len": load.input_tokens - 10}
    stage = {"concurrency_level": load.streams, "num_requests": load.requests}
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
    "llm-users": Tool(_llm_users, note="It picks its own number of processes.", sends_at_a_rate=True),
    "vllm-rs": Tool(
        _vllm_rs,
        ("--no-deps", "vllm==0.36.0"),
        "The Rust program in vLLM's wheel. Its rate stands in for a ramp. It makes its prompts before the "
        "first request, so its CPU time leaves that out.",
        sends_at_a_rate=True,
    ),
    "sglang": Tool(
        _sglang,
        ("--no-deps", "sglang==1.0.1"),
        "The Rust module in SGLang's wheel. Its Poisson rate stands in for a ramp, and it too makes its "
        "prompts before the first request. It cannot hold the rate of the short requests.",
        program="python",
    ),
    "read_loop": Tool(_read_loop, note="Not a tester: a C loop that only reads, to show the floor."),
    "locust": Tool(
        _locust,
        ("locust==2.48.0", "text-generation==0.7.0"),
        "One process, on the simulator's TGI route, with no tokenizer.",
        Server,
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
        "requests; `shared_prefix` is its way to chat prompts of a set length. Against the simulator.",
        Server,
    ),
}


def program(name):
    if requirements := TOOLS[name].requirements:
        return [install(name, requirements, TOOLS[name].program or name)]
    return list(LLM_USERS) if name == "llm-users" else [compiled(name)]
