"""`--processes auto`: how many processes a load needs, and how many the machine has room for."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from llm_users.clients.net.address import target_address
from llm_users.config import Config, Pause, Scenario
from llm_users.metrics.judge.tester import COMFORTABLE_CPU
from llm_users.plugin.machine import Machine
from llm_users.text.wording import plural
from llm_users.workload.lengths import average
from llm_users.workload.scenarios import resolve_scenarios

# A worker's CPU seconds for each, on a machine half as fast as that of docs/benchmarks.md.
_REQUEST, _OUTPUT_TOKEN, _INPUT_TOKEN, _TEXT_IN_BATCH = 500e-6, 12e-6, 0.05e-6, 40e-6
_PIXEL, _AUDIO_SECOND = 3e-9, 100e-6
_TLS_OR_GRPC = 1.6
"""Times as much."""

_REPLY_SECONDS, _TOKEN_SECONDS = 0.02, 0.01
"""The server is taken to be quick, as a closed loop then costs the most."""
_FILE_INPUT, _FILE_OUTPUT = 2000, 300
"""The tokens that are assumed where a file gives the lengths."""
_ROW_BYTES = 10
"""The least that a row of a trace takes."""

_MOST_WORKERS = 32
"""These fill a master's core, and use up the ports toward one server."""
_MEMORY = 350e6
"""For a process with its streams, and with a tokenizer that it could not share."""
_LEAST_IN_FLIGHT = 250
"""Workers get equal shares of `load.max_in_flight`. Chance would fill a small one while others have room."""
_MASTER_FROM = 4
"""With fewer cores than this the master has little to do, and shares them with the workers."""


class Choice(NamedTuple):
    workers: int
    """0 for a single process, which is master and worker in one."""
    note: str


class _Cost(NamedTuple):
    """Of one request, in seconds."""

    cpu: float
    reply: float
    pause: float
    turns: float


def _cost(config: Config, scenario: Scenario) -> _Cost:
    target, images, pause = config.target_of(scenario), scenario.images, scenario.think_time or 0
    output = average(scenario.output_tokens or _FILE_OUTPUT) if target.description.takes == "prompt" else 0
    turns, texts = average(scenario.turns or 1), average(scenario.batch or 1)
    prompt = _FILE_INPUT if scenario.file or config.workload.trace else average(scenario.input_tokens or 0)
    prompt = turns * prompt + (scenario.system_tokens or 0)
    cpu = _REQUEST + texts * (_TEXT_IN_BATCH + prompt * _INPUT_TOKEN)
    if target.streams:
        cpu += _OUTPUT_TOKEN * output
    if images:
        cpu += _PIXEL * average(images.count) * average(images.width) * average(images.height)
    if scenario.audio:
        cpu += _AUDIO_SECOND * scenario.audio.seconds
    if (address := target_address(target)).tls or address.grpc:
        cpu *= _TLS_OR_GRPC
    pause = (pause.min + pause.max) / 2 if isinstance(pause, Pause) else pause
    return _Cost(cpu, _REPLY_SECONDS + output * _TOKEN_SECONDS, pause, turns)


def _needed_by(config: Config, mix: Sequence[Scenario], users: float, rate: float, rows: float) -> float:
    """For the larger of a closed and an open loop, as stages may have both."""
    costs, weights = [_cost(config, each) for each in mix], [each.weight for each in mix]
    cpu, reply, pause, turns = (fmean(column, weights) for column in zip(*costs, strict=True))
    requests, busy = min(config.load.requests or math.inf, rows), cpu / COMFORTABLE_CPU
    closed_loop = min(users, requests) * min(busy / (reply + pause), 1)
    open_loop = min(rate * turns * busy, min(config.load.max_in_flight, requests) * busy / reply)
    return max(closed_loop, open_loop)


def processes_needed(config: Config, searching: bool) -> float:
    """At the highest load that the run may reach. A trace is not read for this: its rows may come at once."""
    users, rate, rows = config.load.peak_users, config.load.peak_rate, math.inf
    if config.plays_trace:
        with suppress(OSError):
            rate, rows = math.inf, Path(config.workload.trace or "").stat().st_size / _ROW_BYTES
    if searching and (search := config.search):
        users, rate = (int(search.max), 0) if search.over == "users" else (0, search.max)
    scenarios = resolve_scenarios(config)
    loads = [([each], each.users or 0, each.rate or 0, math.inf) for each in scenarios if each.is_tenant]
    if mix := [each for each in scenarios if not each.is_tenant]:
        loads.append((mix, users, rate, rows))
    return sum(_needed_by(config, *load) for load in loads)


def choose(config: Config, needed: float, machine: Machine, local_server: bool) -> Choice:
    """`needed` is infinite where a form or a shape sets the load."""
    for_server = math.ceil(machine.cores / 4) if local_server and machine.cores > 1 else 0
    free = machine.cores - for_server
    cores = f"as this machine has {plural(machine.cores, 'usable core')}"
    cores += f", with {for_server} left for the server" if for_server else ""
    limits: dict[str, float] = {
        "enough for this load": needed,
        cores: free - 1 if free >= _MASTER_FROM else free,
        f"as {machine.memory / 1e9:.1f} GB of memory are free": machine.memory // _MEMORY - 1,
        "the most that are started unasked": _MOST_WORKERS,
    }
    if math.isinf(needed) or config.load.has_open_loop or any(each.rate for each in config.workload.tenants):
        limits["as load.max_in_flight is low"] = config.load.max_in_flight // _LEAST_IN_FLIGHT
    counts = {why: max(math.ceil(min(limit, _MOST_WORKERS + 1)), 1) for why, limit in limits.items()}
    why, count = min(counts.items(), key=lambda each: each[1])
    return Choice(count if count > 1 else 0, f"Sending from {plural(count, 'process')}, {why}.")
