"""Synthetic records and runs, for tests that need figures but no server."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from llm_users.config import Config, load_config
from llm_users.datatypes.record import Flow, Record, pack_gaps
from llm_users.datatypes.run_info import Phase, RunInfo, UserTime, WorkerInfo
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally import Tally
from llm_users.reports import build
from llm_users.reports.folder.write import ResultsFolder

START = 1_700_000_000.0


def config_with(settings=None) -> Config:
    """`settings` has dotted keys, as --set does."""
    return load_config(None, {"target.url": "http://localhost:8080", **(settings or {})})


@cache
def _packed_gap(ms):
    return pack_gaps([0, ms / 1000])


def record(at=0.0, ttft_ms=100.0, tpot_ms=20.0, output_tokens=10, **fields) -> Record:
    """A success that starts `at` seconds into the run, with evenly spaced tokens; `fields` override."""
    values = {"status": "ok", "input_tokens": 50, "requested_tokens": output_tokens, "counted_by": "server"}
    if ttft_ms is None or not output_tokens or output_tokens < 2:
        tpot_ms = None
    if ttft_ms is not None:
        values["e2e_ms"] = round(ttft_ms + (tpot_ms * (output_tokens - 1) if tpot_ms else 0), 3)
    if tpot_ms:
        values["gaps"] = _packed_gap(round(tpot_ms, 2)) * (output_tokens - 1)
    values |= {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "output_tokens": output_tokens}
    values["measured_tokens"] = output_tokens or 0
    return Record(**{"start": round(START + at, 6), "elapsed": at, **values, **fields})


def failure(at=0.0, error="http_500", message="the server broke", **fields) -> Record:
    fields = {"status": "failed", "e2e_ms": 5.0, "counted_by": None, **fields}
    return record(at, None, None, None, error=error, message=message, **fields)


def cut_off(at, until, ttft_ms=None, output_tokens=None, **fields) -> Record:
    """Still open at `until` seconds, and silent since it was sent or since its tokens came."""
    fields = {"status": "cut_off", "error": "cut_off", "e2e_ms": round((until - at) * 1000, 3), **fields}
    return record(at, ttft_ms, 20.0, output_tokens, **fields)


def flow(at=0.0, flow_ms=500.0, name="rag", **fields) -> Flow:
    return Flow(
        **{"name": name, "status": "ok", "start": START + at, "elapsed": at, "flow_ms": flow_ms, **fields}
    )


def users(count, seconds=10.0, unstarted_s=0.0, reached=None, **held_s) -> UserTime:
    return UserTime(
        seconds=seconds, planned_s=count * seconds, unstarted_s=unstarted_s, reached=reached, held_s=held_s
    )


@dataclass
class Run:
    config: Config
    info: RunInfo
    records: list[Record]
    flows: Sequence[Flow] = ()

    def tally(self, **options) -> Tally:
        tally = Tally(self.config, self.info, **options)
        tally.add(self.records)
        tally.add_flows(self.flows)
        return tally

    def summary(self) -> Summary:
        return self.tally().summary()

    def write(self, path, *, search=None, finish=True) -> Path:
        """A results folder; without `finish`, as `kill -9` leaves it."""
        folder = ResultsFolder.create(path, self.config)
        folder.save_run(msgspec.structs.replace(self.info, status="incomplete"))
        folder.add(self.records)
        if self.flows:
            folder.add_flows(self.flows)
        if finish:
            build.finish(folder, self.tally(), search)
        return folder.path


def run_of(records, settings=None, *, duration=10.0, warmup=0.0, flows=(), **info) -> Run:
    """A complete run that holds just these records. A `duration` of None lasts until the last reply."""
    end = None if duration is None else START + warmup + duration
    info = {"status": "complete", "definitions": 3, "measured_to": end, **info}
    info = {"start": START, "measured_from": START + warmup, **info}
    return Run(config_with(settings), RunInfo(**info), list(records), flows)


def synthetic_run(
    settings=None,
    *,
    seed=0,
    rate=10.0,
    duration=60.0,
    rates=(),
    slowdown=1.0,
    failures=0.0,
    scenarios=("default",),
    turns=1,
    streams=True,
    drift=0.05,
    output_tokens=30,
) -> Run:
    """Poisson arrivals at a server whose speed wanders, so that requests close in time are alike.

    `drift` is the standard deviation of that wandering, which forgets itself in about 2 s. `rates` makes a
    sweep, with a stage of `duration` for each, and a server that slows with the load.
    """
    rng = np.random.default_rng(seed)
    records, windows, state, before = [], [], rng.normal(), 0.0
    end = START + duration * max(len(rates), 1)
    for stage, load in enumerate(rates or (rate,)):
        begin = stage * duration
        windows.append(Phase(start=START + begin, end=START + begin + duration, rate=load))
        for at in np.sort(rng.uniform(begin, begin + duration, rng.poisson(load * duration))).tolist():
            kept, before = math.exp((before - at) / 2), at
            state = kept * state + math.sqrt(1 - kept**2) * rng.normal()
            pace = slowdown * math.exp(drift * state) * (1 + (load / max(rates)) ** 3 if rates else 1)
            fields = {
                "stage": stage if rates else None,
                "scenario": scenarios[len(records) % len(scenarios)],
                "turn": 1 + len(records) // len(scenarios) % turns,
                "input_tokens": max(int(rng.normal(550, 150)), 1),
                "send_lag_ms": round(rng.exponential(0.1), 3),
            }
            if rng.random() < failures:
                records.append(failure(at, "http_429", "Model is overloaded", **fields))
                continue
            ttft = round((45 + fields["input_tokens"] / 10) * pace * rng.lognormal(0, 0.2), 3)
            made = record(at, ttft, round(20 * pace * rng.lognormal(0, 0.05), 3), output_tokens, **fields)
            if not streams:
                made = msgspec.structs.replace(made, ttft_ms=None, tpot_ms=None, gaps=b"")
            made.measured_tokens = made.tokens_between(START, end)
            records.append(made)
    load = {"load.stages": [{"rate": each, "duration": duration} for each in rates]}
    load = load if rates else {"load.rate": rate, "load.duration": duration}
    return run_of(
        records,
        {"target.model": "demo", "target.stream": streams, **load, **(settings or {})},
        duration=end - START,
        stages=windows if rates else [],
        salt=seed,
        workers={"local": WorkerInfo(cpu_mean=0.1, cpu_max=0.2)},
    )


def as_json(value):
    """As it is stored. It fails on NaN and on infinity, which JSON cannot hold."""
    return json.loads(json.dumps(msgspec.to_builtins(value), allow_nan=False))


def summarise(records, settings=None, **info) -> dict:
    """The summary.json of `run_of`, once the other figures are seen to be valid JSON too."""
    tally = run_of(records, settings, **info).tally()
    as_json([tally.charts(), tally.recent(10)])
    return as_json(tally.summary())


def exit_status(summary: dict):
    return msgspec.convert(summary, Summary).outcome.status


def warned(summary, words) -> bool:
    return any(words in warning for warning in summary["warnings"])


def sweep_run(settings=None, *, users=(1, 4, 16, 64), slots=16, tpot_ms=10.0, duration=10.0) -> Run:
    """A closed-loop sweep of a server that slows with its batch, and queues beyond `slots` requests."""
    records, phases = [], []
    for stage, count in enumerate(users):
        begin, tpot = stage * duration, tpot_ms * (1 + min(count, slots) / 32)
        phases.append(Phase(start=START + begin, end=START + begin + duration, users=count, stage=stage))
        e2e = (50 + 29 * tpot) * max(count / slots, 1)
        for at in np.arange(begin, begin + duration, e2e / 1000 / count).tolist():
            records.append(record(at, round(e2e - 29 * tpot, 3), tpot, 30, stage=stage))
            records[-1].measured_tokens = records[-1].tokens_between(START, START + duration * len(users))
    load = {"load": {"users": list(users), "duration": duration}}
    return run_of(records, load | (settings or {}), duration=duration * len(users), stages=phases)
