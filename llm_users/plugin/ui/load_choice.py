"""The form's one choice of load: users, a rate, the config's own stages or trace, a search, or a shape."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from llm_users.config import Config, Stage
from llm_users.config.load import DEFAULT_DURATION
from llm_users.errors import InputError
from llm_users.plugin.settings import Settings
from llm_users.plugin.ui.fields import FIELDS, split_sweep, to_text
from llm_users.text.wording import duration, load_of, loads_of_tenants, plural

COMMON = ("user_count", "spawn_rate", "run_time")
"""Locust's own fields, which a shape may read."""
_STEPS_NAMED = 8
_FIELDS = {
    "users": ("user_count", "spawn_rate", "run_time", "llm_warmup", "llm_requests"),
    "rate": ("llm_rate", "run_time", "llm_warmup", "llm_requests"),
    "stages": ("llm_warmup", "llm_requests"),
    "trace": ("run_time", "llm_warmup", "llm_requests"),
    "tenants": ("run_time", "llm_warmup", "llm_requests"),
    "search": ("llm_over", "llm_peak", "llm_highest", "llm_step", "llm_warmup"),
    "shape": ("llm_warmup",),
}
_UNUSED = {
    "users": ("arrivals", "burstiness", "max_in_flight"),
    "rate": ("ramp",),
    "trace": ("arrivals", "burstiness"),
}
"""Keys of `load` that the config may hold for another choice."""


def choices(config: Config, shape: Any) -> dict[str, str]:
    """The kinds of load that this config offers, each with its label."""
    if shape:
        return {"shape": f"The shape {type(shape).__name__}"}
    found = {"users": "Users", "rate": "Rate", "search": "Find the capacity"}
    if config.load.stages and not config.load.sweep:
        found["stages"] = "The config's stages"
    if config.workload.trace:
        found["trace"] = "The trace's times"
    if config.has_only_tenants:
        found["tenants"] = "The scenarios' own loads"
    return found


def shown(config: Config, given: Settings, texts: Mapping[str, str]) -> dict[str, str]:
    """The choice and its fields, as the config and Locust's -u, -r and -t have them."""
    load = config.load
    if given.search:
        choice = "search"
    elif load.stages and not load.sweep:
        choice = "stages"
    elif texts["llm_rate"]:
        choice = "rate"
    elif texts["user_count"] or given.users:
        choice = "users"
    elif config.has_only_tenants:
        choice = "tenants"
    else:
        choice = "trace" if config.plays_trace else "search" if config.search else "users"
    users = given.users or load.users or 1
    limited = load.requests or config.plays_trace
    return {
        "llm_load": choice,
        "llm_over": texts["llm_over"] or "rate",
        "user_count": texts["user_count"] if load.sweep and texts["user_count"] else str(users),
        "spawn_rate": f"{given.spawn_rate or users / (load.ramp or 1):.9g}",
        "run_time": to_text(given.run_time, "s")
        or texts["run_time"]
        or ("" if limited else to_text(DEFAULT_DURATION, "s")),
    }


def is_sweep(values: Mapping[str, str]) -> bool:
    steps = {"users": values["user_count"], "rate": values["llm_rate"]}.get(values["llm_load"], "")
    return len(split_sweep(steps)) > 1


def offered(values: Mapping[str, str], shape: Any) -> list[str]:
    if shape and shape.use_common_options:
        return [*COMMON, *_FIELDS["shape"]]
    unused = ("spawn_rate", "llm_requests") if is_sweep(values) else ()
    return [name for name in _FIELDS[values["llm_load"]] if name not in unused]


def applied(
    settings: Settings, values: Mapping[str, str], used: Collection[str], spawn_rate: float | None
) -> Settings:
    """Takes out of the config what belongs to another choice. `used` names the fields that are offered."""
    choice = values["llm_load"]
    if choice == "shape":
        return settings
    unused = ["users", "rate", *(["stages"] if choice != "stages" else [])]
    unused += _UNUSED.get(values["llm_over"] if choice == "search" else choice, ())
    unused += ["requests"] if is_sweep(values) else []
    return replace(
        settings.overridden({f"load.{key}": None for key in unused}),
        users=None,
        spawn_rate=spawn_rate,
        run_time=settings.run_time if choice == "stages" else None,
        endless="run_time" in used and not values["run_time"],
        search=choice == "search",
    )


def positive(text: str, key: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-9 < number < 1e9:
        raise InputError(f"{key} must be a number above 0", key=key)
    return number


def read_load(name: str, text: str) -> float:
    """A field of the form that changes a run's load. Users may go down to 0."""
    if name != "user_count":
        return positive(text, FIELDS[name].key)
    if not (text.isdecimal() and len(text) < 10):
        raise InputError("load.users must be a whole number", key="load.users")
    return int(text)


def plan(config: Config, choice: str) -> str:
    """What a start would send, in a sentence."""
    load, search = config.load, config.search
    if choice == "shape":
        what = "The locustfile's shape sets the load and its length"
    elif search and choice == "search":
        what = f"Searches for the {'most users' if search.over == 'users' else 'highest rate'} that holds"
        bounded = any(
            slo.limits or slo.percentiles
            for slo in (config.slo, *(s.slo for s in config.sent_scenarios if s.slo))
        )
        what += " within the SLO" if bounded else " before throughput bends, as the SLO has no bound"
        what += f", and plans for a peak of {load_of(search.over, search.peak)}" if search.peak else ""
    elif load.stages:
        steps = [_stage(stage) for stage in load.stages[:_STEPS_NAMED]]
        more = " …" * (len(load.stages) > _STEPS_NAMED)
        total = duration(sum(stage.duration for stage in load.stages))
        what = f"{plural(len(load.stages), 'stage')} in {total}: {' → '.join(steps)}{more}"
        what += f", or until {plural(load.requests, 'request')}" if load.requests else ""
    else:
        what = load_of("rate", load.rate) if load.rate else "The trace, at its recorded times,"
        if config.has_only_tenants:
            what = loads_of_tenants(config.workload.tenants)
        elif load.users:
            what = load_of("users", load.users) + f", started over {duration(load.ramp)}," * (load.ramp > 1)
        ends = [duration(load.duration)] if load.duration else []
        ends += [plural(load.requests, "request")] if load.requests else []
        until = "to its end" if config.plays_trace else "until Stop"
        what += f" for {' or '.join(ends)}" if ends else f" {until}"
    if config.workload.tenants and not config.has_only_tenants:
        what += f", beside {loads_of_tenants(config.workload.tenants)}"
    return what + (f", after a warm-up of {duration(load.warmup)}." if load.warmup else ".")


def _stage(stage: Stage) -> str:
    over, first = ("rate", stage.rate or 0) if stage.users is None else ("users", stage.users)
    return load_of(over, first) if stage.to is None else f"{first:g} to {load_of(over, stage.to)}"
