"""The settings of the next run, as the start form shows and edits them.

Whoever can reach the web port can post the form. So it only chooses among the configs that were found at
start-up and those of stored runs, and sets no key that is not one of its fields. `guard` has the rest.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_users.config import Config, Target, load_config
from llm_users.config.target import AUTO
from llm_users.datatypes.api import api_names
from llm_users.datatypes.untyped import UserData
from llm_users.errors import InputError
from llm_users.plugin.settings import Settings, UserClass
from llm_users.plugin.ui import fields, guard, load_choice
from llm_users.plugin.ui.fields import BOUND_FIELDS, FIELDS
from llm_users.reports.folder.files import CONFIG, SEARCH
from llm_users.reports.folder.stored import Store

NAMES = ("llm_config", "llm_load", *FIELDS)
STORED = "the run "
"""As `llm_config`, this is followed by the name of a stored run."""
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
    file: str | None = None

    @property
    def restart(self) -> str:
        """The command that serves this form again, with its host named by the operator."""
        hosts = fields.split_hosts(self.values["host"]) if self.values["host"] else []
        named = ["--set", f"target.url=[{', '.join(hosts)}]"] if hosts[1:] else ["--url", *hosts]
        return _command(self.file, *(named if hosts else ()))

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
        # What only counts further problems has no key. Those are found when the form is read again.
        for problem in [each for each in error.problems if each.key] or error.problems:
            name, text = fields.in_form_words(problem, self.offered, self.restart)
            self.errors[name] = f"{self.errors.get(name, '')} {text}".strip()


def _command(file: str | None, *flags: str) -> str:
    return shlex.join(["llm-users", "run", *([file] if file else []), "--web", *flags])


class Form:
    def __init__(self, given: Settings) -> None:
        self.given = given
        """The settings of the command line."""
        self._files = {Path(given.file).name if given.file else _NO_FILE: given.file}
        for path in sorted(Path("configs").glob("*.y*ml")):
            if not (given.file and path.resolve() == Path(given.file).resolve()):
                self._files[path.as_posix()] = str(path)
        self.store = Store.of_output(given.out)
        self.typed: dict[str, str] = {}
        """What was chosen or typed for the next run, in any tab. Other fields show the config's value."""
        self.revision = 0
        """Counts the changes of `typed`, by which a tab knows that it is behind."""

    def keep(self, typed: dict[str, str]) -> None:
        self.revision += typed != self.typed
        self.typed = typed

    def _configs_on_offer(self, classes: Sequence[UserClass]) -> Iterator[Config]:
        for file in self._files.values():
            with suppress(InputError):
                yield replace(self.given, file=file).as_written(classes, _NO_URL)

    def _open(self, choice: str, classes: Sequence[UserClass]) -> tuple[Settings, Config]:
        """The settings that a choice of config stands for, and the config as it is written."""
        if choice in self._files:
            settings = replace(self.given, file=self._files[choice])
            return settings, settings.as_written(classes, _NO_URL)
        if not choice.startswith(STORED):
            raise InputError(f"That config is not on offer. Choose one of: {', '.join(self._files)}.")
        folder = self.store.folder(choice.removeprefix(STORED))
        file, offered = str(folder / CONFIG), list(self._configs_on_offer(classes))
        if not (folder / CONFIG).is_file():
            raise InputError(f"That run has no {CONFIG}. Restore it, or choose another config.")
        # It is to run as it did, so none of the command line's values is laid over it.
        settings = replace(self.given, file=file, overrides={}, users=None, spawn_rate=None, run_time=None)
        settings = replace(settings, search=(folder / SEARCH).is_file())
        # Checked before its files are looked for, and again with those that were found.
        guard.check_stored(load_config(file, any_api=True), offered, _command(file))
        guard.check_stored(config := settings.as_written(classes, _NO_URL), offered, _command(file))
        return settings, config

    def fill(self, typed: Mapping[str, str], classes: Sequence[UserClass], shape: Any = None) -> FilledForm:
        """The config is read each time, so one that was corrected needs no restart."""
        file = typed.get("llm_config") or next(iter(self._files))
        try:
            (settings, config), errors = self._open(file, classes), {}
        except InputError as error:
            settings, errors = replace(self.given, file=None), {"llm_config": str(error)}
            config = Settings().as_written(classes, _NO_URL)

        defaults = fields.shown(config)
        defaults |= load_choice.shown(config, settings, defaults) | {"llm_config": file}
        defaults["host"] = defaults["host"].replace(_NO_URL, "")
        choices = {
            "llm_config": {name: name for name in (*self._files, file)},
            "llm_over": {"rate": "requests/s", "users": "users"},
            "llm_api": {api: api for each in classes for api in each._apis or (AUTO, *api_names())},
            "llm_load": load_choice.choices(config, shape),
        }
        values = {**defaults, **typed, "llm_config": file}
        if values["llm_load"] not in choices["llm_load"]:  # It was chosen for another config.
            values["llm_load"] = "shape" if shape else defaults["llm_load"]
        if values["llm_api"] not in choices["llm_api"]:
            errors["llm_api"] = f"API must be one of {', '.join(choices['llm_api'])}."
            values["llm_api"] = defaults["llm_api"]
        filled = FilledForm(defaults, values, choices, errors=errors, file=settings.file)
        try:
            _offer(filled, config, classes, shape)
            if "llm_config" not in errors:
                _read(filled, settings, config, classes)
        except InputError as error:
            filled.refuse(error)
        return filled


def _read(filled: FilledForm, settings: Settings, written: Config, classes: Sequence[UserClass]) -> None:
    values, offered = filled.values, filled.offered
    for name in ("user_count", "llm_rate", *(["run_time"] if load_choice.is_sweep(values) else [])):
        if offered.get(name) == "":
            filled.errors[name] = f"{FIELDS[name].label} is needed."
    if not values["host"]:
        filled.errors["host"] = "Host is empty, so no server is named. Write it like http://localhost:8080."
    spawn_rate, by_field = None, {}
    for name in FIELDS:
        try:
            if name == "spawn_rate" and name in offered and values["llm_load"] != "shape":
                spawn_rate = load_choice.positive(values[name], "load.ramp")
            by_field[name] = _overrides(name, filled, written)
        except InputError as error:
            filled.refuse(error)
    base = load_choice.applied(settings, values, offered, spawn_rate)
    while True:  # One error can hide another, so the fields that are wrong are left out and it is read again.
        before = dict(filled.errors)
        settings = base.overridden({"target.url": written.target.urls} if "host" in before else {})
        for name, overrides in by_field.items():
            settings = settings if name in before else settings.overridden(overrides)
        try:
            configs = list(settings.configs(classes, shaped=values["llm_load"] == "shape").values())
            break
        except InputError as error:
            filled.refuse(error)
            filled.errors |= before
        if not (filled.errors.keys() - before.keys()) & by_field.keys():
            return
    if filled.new_host and "host" not in filled.errors:
        for config in configs:
            guard.check_typed_host(config, written)
    if not filled.errors:
        filled.notes["plan"] = load_choice.plan(configs[0], values["llm_load"])
        filled.settings, filled.config = settings, configs[0]


def _offer(filled: FilledForm, config: Config, classes: Sequence[UserClass], shape: Any) -> None:
    """A field is offered only where the run will use it."""
    values, offered = filled.values, filled.offered
    own_requests = all(each._has_tasks() or each.workload is not None for each in classes)
    of_load = load_choice.offered(values, shape)
    elsewhere = defaultdict(list)
    for name, each in FIELDS.items():
        if each.key.startswith(("load.", "search.")) and name not in of_load:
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
    others = [f"{name} at {', '.join(each.urls)} ({each.api})" for name, each in config.targets.items()]
    filled.notes["targets"] = f"The config also sends to {'; '.join(others)}." if others else ""


def _overrides(name: str, filled: FilledForm, written: Config) -> UserData:
    """What a field sets if it is offered, or else its removal if the chosen API cannot use it."""
    values = filled.values
    not_keys = load_choice.COMMON if values["llm_load"] == "shape" else ("spawn_rate",)
    if name not in filled.offered or name in not_keys:
        return {} if fields.api_can_use(name, written, values["llm_api"]) else fields.overrides(name, "")
    if name == "host" and not filled.new_host:
        return {}  # Each User class keeps its own, and a secret in the URL stays whole.
    overrides = fields.overrides(name, values[name])
    if name == "llm_model" and written.tokenizer is None and _is_path(values[name]):
        by_operator = values[name] == written.target.model and not values["llm_config"].startswith(STORED)
        return overrides if by_operator else overrides | {"tokenizer": "words"}  # It must not name a file.
    return overrides


def _key_source(target: Target) -> str:
    if target.api_key_env:
        return f"From ${target.api_key_env}"
    return "As the config says" if guard.secrets_of(target) else "None is sent"


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(name)  # noqa: PTH110 (this one never raises)
