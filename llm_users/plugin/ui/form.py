"""The settings of the next run, as the start form shows and edits them.

Whoever can reach the web port can post the form. So it only chooses among the configs that were found at
start-up, sets no key that is not one of its fields, and never takes a credential to another host.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from llm_users.config import Config, Target
from llm_users.config.secrets import credentials
from llm_users.config.target import AUTO
from llm_users.datatypes.api import api_names
from llm_users.errors import InputError
from llm_users.plugin.settings import Settings, UserClass
from llm_users.plugin.ui import fields, load_choice
from llm_users.plugin.ui.fields import BOUND_FIELDS, FIELDS

NAMES = ("llm_config", "llm_load", *FIELDS)
_NO_FILE = "(none)"
_NO_URL = "http://unnamed.invalid"


@dataclass
class FilledForm:
    """The form with one config in it, and what was typed over that."""

    defaults: dict[str, str]
    """What the config gives each field."""
    values: dict[str, str]
    choices: dict[str, dict[str, str]]
    """For the fields that are chosen from a list: each value's label."""
    offered: dict[str, str] = field(default_factory=dict)
    """The fields that the run will use, with their values."""
    notes: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """By field. An error that concerns no field is under ""."""
    settings: Settings | None = None
    config: Config | None = None
    """`settings` and `config` are None if there are errors."""

    @property
    def new_host(self) -> bool:
        return self.values["host"] not in ("", self.defaults["host"])

    def without_llm_users(self) -> "FilledForm":
        """Locust's own fields alone, for a class picker that leaves our users out."""
        return FilledForm(
            self.defaults,
            self.values | {"llm_load": "users"},
            {"llm_load": {"users": "Users"}},
            offered={name: self.values[name] for name in ("host", *load_choice.COMMON)},
            notes={"plan": "No LLM user is picked, so Locust runs the test by itself."},
        )

    def refuse(self, error: InputError) -> None:
        for problem in error.problems:
            name, text = fields.in_form_words(problem, self.offered)
            self.errors[name] = f"{self.errors.get(name, '')} {text}".strip()


class Form:
    def __init__(self, given: Settings) -> None:
        self.given = given
        """The settings of the command line."""
        self._files = {Path(given.file).name if given.file else _NO_FILE: given.file}
        for path in sorted(Path("configs").glob("*.y*ml")):
            if not (given.file and path.resolve() == Path(given.file).resolve()):
                self._files[path.as_posix()] = str(path)
        self.typed: dict[str, str] = {}
        """What was chosen or typed for the next run. Every other field shows the config's value."""

    def fill(self, typed: Mapping[str, str], classes: Sequence[UserClass], shape: Any = None) -> FilledForm:
        """The config is read each time, so one that was corrected needs no restart."""
        file = typed.get("llm_config") or next(iter(self._files))
        settings = replace(self.given, file=self._files.get(file))
        try:
            if file not in self._files:
                raise InputError(f"That config is not on offer. Choose one of: {', '.join(self._files)}.")
            config, errors = settings.as_written(classes, _NO_URL), {}
        except InputError as error:
            config, errors = Settings().as_written(classes, _NO_URL), {"llm_config": str(error)}

        defaults = fields.shown(config)
        defaults |= load_choice.shown(config, self.given, defaults) | {"llm_config": file}
        defaults["host"] = defaults["host"].replace(_NO_URL, "")
        choices = {
            "llm_config": {name: name for name in self._files},
            "llm_api": {api: api for each in classes for api in each._apis or (AUTO, *api_names())},
            "llm_load": load_choice.choices(config, shape),
        }
        values = {**defaults, **typed, "llm_config": file}
        if values["llm_load"] not in choices["llm_load"]:  # It was chosen for another config.
            values["llm_load"] = "shape" if shape else defaults["llm_load"]
        if values["llm_api"] not in choices["llm_api"]:
            errors["llm_api"] = f"API must be one of {', '.join(choices['llm_api'])}."
            values["llm_api"] = defaults["llm_api"]
        filled = FilledForm(defaults, values, choices, errors=errors)
        try:
            _offer(filled, config, classes, shape)
            if not errors:
                _read(filled, settings, config, classes)
        except InputError as error:
            filled.refuse(error)
        return filled


def _read(filled: FilledForm, settings: Settings, written: Config, classes: Sequence[UserClass]) -> None:
    values, offered = filled.values, filled.offered
    for name in ("user_count", "llm_rate", *(["run_time"] if load_choice.is_sweep(values) else [])):
        if offered.get(name) == "":
            filled.errors[name] = f"{FIELDS[name].label} is needed."
    settings = load_choice.applied(settings, values, offered).overridden(_overrides(filled, written))
    configs = list(settings.configs(classes, shaped=values["llm_load"] == "shape").values())
    for config in configs if filled.new_host else ():
        for replica in config.target.replicas:
            _guard_credentials(written.target, replica)
    if not filled.errors:
        filled.notes["plan"] = load_choice.plan(configs[0], values["llm_load"])
    if not values["host"]:
        filled.errors["host"] = "Host is empty, so no server is named. Write it like http://localhost:8080."
    if not filled.errors:
        filled.settings, filled.config = settings, configs[0]


def _offer(filled: FilledForm, config: Config, classes: Sequence[UserClass], shape: Any) -> None:
    """A field is offered only where the run will use it."""
    values, offered = filled.values, filled.offered
    own_requests = all(each._has_tasks() or each.workload is not None for each in classes)
    of_load = load_choice.offered(values, shape)
    elsewhere = defaultdict(list)
    for name, each in FIELDS.items():
        if each.key.startswith("load.") and name not in of_load:
            continue
        if own_requests and each.key.startswith("workload."):
            filled.notes["workload"] = "The locustfile makes the requests."
        elif fields.api_can_use(name, config, values["llm_api"]):
            if part := fields.set_elsewhere(name, config):
                elsewhere[part].append(each.label.lower())
            else:
                offered[name] = values[name]
    needs = {
        "llm_image_width": offered.get("llm_images"),
        "llm_image_height": offered.get("llm_images"),
        "llm_speed": config.workload.trace,
        "llm_flow": config.slo.bound("flow_ms") or any(each._has_tasks() for each in classes),
        "llm_attainment": any(map(offered.get, BOUND_FIELDS.values()))
        or any(s.slo for s in config.workload.scenarios),
    }
    filled.offered = {name: text for name, text in offered.items() if needs.get(name, True)}
    notes = [f"From the config's {part}: {', '.join(labels)}." for part, labels in elsewhere.items()]
    filled.notes.setdefault("workload", " ".join(notes))
    filled.notes["run_time"] = "Of each stage" if load_choice.is_sweep(values) else ""
    filled.notes["llm_key"] = _key_source(config.target)


def _overrides(filled: FilledForm, written: Config) -> dict[str, Any]:
    """Every field that is offered, and the removal of what the chosen API cannot use."""
    values = filled.values
    overrides: dict[str, Any] = {}
    not_keys = load_choice.COMMON if values["llm_load"] == "shape" else ("spawn_rate",)
    for name in FIELDS:
        if name in filled.offered and name not in not_keys:
            overrides |= fields.overrides(name, values[name])
        elif not fields.api_can_use(name, written, values["llm_api"]):
            overrides |= fields.overrides(name, "")
    if not values["host"]:
        overrides["target.url"] = written.target.urls  # Only so that the other fields can be checked.
    elif not filled.new_host:
        del overrides["target.url"]  # Each User class keeps its own, and a secret in the URL stays whole.
    model = overrides.get("target.model")
    if model and model != written.target.model and written.tokenizer is None and _is_path(model):
        overrides["tokenizer"] = "words"  # The model's name must not lead us to read a file.
    return overrides


def _key_source(target: Target) -> str:
    if target.api_key_env:
        return f"From ${target.api_key_env}"
    return "As the config says" if _has_credentials(target) else "None is sent"


def _has_credentials(target: Target) -> bool:
    """Whether the target sends a secret. One written in the config has become a ${NAME} by now."""
    variables = "${" in str([target.url, target.headers, target.params, target._scenario_params])
    if variables or target.api_key_env or target.cert_file:
        return True
    return "Authorization" in credentials(target).headers  # The hub's token, for the hub's own hosts.


def _guard_credentials(written: Target, asked: Target) -> None:
    known, new = [urlsplit(url) for url in written.urls], urlsplit(asked.url)
    if "${" in asked.url and (new.netloc, new.query) not in [(url.netloc, url.query) for url in known]:
        raise InputError(
            "target.url cannot name a variable or hold a secret here.",
            "Put that URL in the config.",
            key="target.url",
        )
    if (new.scheme, new.netloc) in [(url.scheme, url.netloc) for url in known]:
        return
    if _has_credentials(asked):
        raise InputError(
            "target.url would be sent a key, and this page cannot send one anywhere new.",
            "Name the host in the config, or with -H.",
            key="target.url",
        )


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(name)  # noqa: PTH110 (this one never raises)
