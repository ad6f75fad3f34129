"""Reads a script's POST to /swarm.

Unlike our form, a script does not say which kind of load it wants, and Locust makes it post a user count.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from llm_users.errors import InputError
from llm_users.plugin import locust_compat
from llm_users.plugin.ui.fields import FIELDS
from llm_users.plugin.ui.form import FilledForm
from llm_users.plugin.ui.load_choice import COMMON
from llm_users.text.wording import duration

_KEYS = {"trace": "workload.trace", "tenants": "workload.scenarios", "search": "search"}
"""The key that a config needs for a choice of load, where it is not in `load`."""


def read_post(
    posted: Mapping[str, str], fill: Callable[[Mapping[str, str]], FilledForm], shown: FilledForm
) -> FilledForm:
    """What is left out comes from the config. `shown` is the form as the page has it. Raises InputError."""
    typed = {name: text for name, text in posted.items() if text or name not in ("host", "llm_api")}
    if typed.get("run_time") == "0":
        typed["run_time"] = ""
    defaults = fill({"llm_config": typed.get("llm_config", "")}).defaults
    choice = typed.get("llm_load") or ("rate" if typed.get("llm_rate") else defaults["llm_load"])
    no_rate = choice == "rate" and typed.get("llm_rate") == ""
    no_search = choice == "search" and "llm_load" not in typed and typed.get("user_count", "1") != "1"
    if no_rate or no_search:
        choice = "users"
    filled = fill(typed | {"llm_load": choice})
    choice = filled.values["llm_load"]
    for name, text in typed.items() if filled.settings else ():
        # A script may post back the page's values, and must post some users and a spawn rate.
        idle = ("", defaults[name], shown.values[name], *(("0", "1") if name == "user_count" else ()))
        if name not in FIELDS or name in filled.offered or name == "spawn_rate" or text in idle:
            continue
        if (name, choice) == ("run_time", "stages"):
            _cut_short(filled, text)
        elif name not in COMMON:
            raise InputError(f"{name} was given, but this config and API have no use for it. Leave it out.")
        elif choice != "shape":
            key = _KEYS.get(choice, f"load.{choice}")
            raise InputError(
                f"{name} was given, but {key} sets the load. Leave it out, or post llm_load=users."
            )
    return filled


def _cut_short(filled: FilledForm, run_time: str) -> None:
    """Cut the config's stages off at `run_time`, as -t does."""
    assert filled.settings and filled.config
    whole = sum(stage.duration for stage in filled.config.load.stages)
    with suppress(ValueError):
        if (seconds := locust_compat.parse_run_time(run_time)) <= whole:
            filled.settings = replace(filled.settings, run_time=seconds)
            return
    raise InputError(f"run_time must be a time within load.stages, which last {duration(whole)}.")
