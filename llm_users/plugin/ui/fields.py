"""The fields of the start form: what each shows of a config, when it is offered, and how its text is read."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from llm_users.config import Config, parse_setting
from llm_users.config.usable import can_use, why_unmeasurable
from llm_users.datatypes.figures import BOUNDED, FIGURES
from llm_users.datatypes.untyped import UserData
from llm_users.errors import Fix, InputError, rename_keys
from llm_users.text.wording import capitalized


class Field(NamedTuple):
    name: str
    """As it is posted to /swarm."""
    label: str
    key: str
    """The config's key that it sets."""
    empty: str = "none"
    """What it means when it is left empty."""
    hint: str = ""
    unit: str = ""
    """Written after the config's number: `s`, or `%` for a share."""


_LENGTH = "A number, or {dist: normal, mean: 550, stddev: 150}"
_SWEEP = "Or a sweep: 1, 4, 16"
BOUND_FIELDS = {figure: f"llm_{figure.removesuffix('_ms')}" for figure in BOUNDED}
"""The name of the field for each figure that an SLO can bound."""


def _bound_field(name: str) -> Field:
    figure = FIGURES[name]
    label = f"{figure.form_label or capitalized(figure.label)} ({figure.unit})"
    return Field(BOUND_FIELDS[name], label, f"slo.{name}", "no bound", figure.form_hint)


FIELDS = {
    field.name: field
    for field in (
        Field(
            "host", "Host", "target.url", "http://localhost:8080", "Or several replicas, with spaces between"
        ),
        Field("llm_api", "API", "target.api"),
        Field("llm_model", "Model", "target.model", "asked of the server"),
        Field("llm_label", "Label", "label", hint="Names the run in reports, such as h100-tp2"),
        Field("user_count", "Number of users", "load.users", "", _SWEEP),
        Field("spawn_rate", "Ramp up (users/s)", "load.ramp", ""),
        Field("llm_rate", "Requests/s", "load.rate", "", _SWEEP),
        Field("llm_over", "Measured in", "search.over"),
        Field("llm_peak", "Peak", "search.peak", hint="Gives the replicas for it"),
        Field("llm_highest", "Highest load", "search.max", "10000"),
        Field("llm_step", "Shortest step", "search.step_duration", "automatic", "Shorter is rougher", "s"),
        Field("run_time", "Run time", "load.duration", "no limit", "Such as 90s, 5m or 1h30m", "s"),
        Field("llm_warmup", "Warm-up", "load.warmup", hint="Not measured", unit="s"),
        Field("llm_requests", "Request limit", "load.requests", "no limit"),
        Field("llm_input_tokens", "Input tokens", "workload.input_tokens", "550", _LENGTH),
        Field("llm_output_tokens", "Output tokens", "workload.output_tokens", "150, or as recorded"),
        Field("llm_batch", "Batch", "workload.batch", "1", "Texts or documents in a request"),
        Field("llm_speed", "Speed of the trace", "workload.speed", "1", "2 plays it twice as fast"),
        Field("llm_system_tokens", "System tokens", "workload.system_tokens", hint="A shared system prompt"),
        Field("llm_turns", "Turns", "workload.turns", "1, or as recorded", "Requests in a conversation"),
        Field("llm_think_time", "Think time", "workload.think_time", hint="Between turns", unit="s"),
        Field("llm_images", "Images", "workload.images.count", hint="In each request"),
        Field("llm_image_width", "Image width", "workload.images.width", "512"),
        Field("llm_image_height", "Image height", "workload.images.height", "512"),
        Field("llm_audio", "Audio length", "workload.audio.seconds", unit="s"),
        *map(_bound_field, BOUNDED),
        Field("llm_attainment", "Attainment", "slo.attainment", "99%", "Share within the bounds", unit="%"),
        Field(
            "llm_max_error_rate", "Error rate", "slo.max_error_rate", "0%", "Share that may fail", unit="%"
        ),
        Field("llm_canary", "Canaries", "workload.checks.canary", hint="Share of prompts", unit="%"),
        Field("llm_cost", "Cost of an hour", "cost_per_hour", hint="Gives the cost of a million tokens"),
        Field("llm_save_text", "Save text", "save_text"),
    )
}
_VERBATIM = ("llm_api", "llm_model", "llm_label")
_WHOLE_SECTION = {"llm_images": "workload.images", "llm_audio": "workload.audio"}
"""Leaving one of these fields empty removes its whole section from the config."""
_FLAG_KEYS = {"--url": "target.url", "--api": "target.api"}
_FIXES: dict[str, str] = {
    Fix.CHECK_ROUTE: "Check target.api, target.url and target.model.",
    Fix.REMOVE_OR: "leave it empty, or",
    Fix.SET_TO_NULL: "",
}


def shown(config: Config) -> dict[str, str]:
    """Each field's text for a config."""
    data, texts = config.model_dump(mode="json"), {}
    for field in FIELDS.values():
        value: Any = data
        for part in field.key.split("."):
            value = (value or {}).get(part)
        texts[field.name] = to_text(value, field.unit)
    return texts | {"host": " ".join(config.target.urls)}


def to_text(value: Any, unit: str = "") -> str:
    if not value:
        return ""
    if isinstance(value, list):
        return ", ".join(map(to_text, value))
    if isinstance(value, dict):
        text = json.dumps({key: part for key, part in value.items() if part is not None})
        return re.sub(r'"|\.0(?=[,}\]])', "", text)
    if value is True:
        return "true"
    return value if isinstance(value, str) else f"{value * (100 if unit == '%' else 1):.12g}{unit}"


def overrides(name: str, text: str) -> UserData:
    """What a field's text sets in the config. Raises InputError."""
    field = FIELDS[name]
    if not text:
        return {_WHOLE_SECTION.get(name, field.key): None}
    if name in _VERBATIM:
        return {field.key: text}
    if name == "host":
        return {field.key: split_hosts(text)}
    if name in ("user_count", "llm_rate") and len(steps := split_sweep(text)) > 1:
        if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
            raise InputError(
                f"{field.key} is unclear.", "Leave the commas out, or put a space after each.", key=field.key
            )
        return {field.key: steps}
    braces = "{%s}" if re.match(r"[a-zA-Z][\w.]*: ", text) else "%s"
    value = parse_setting(f"{field.key}={braces % text}")[1]
    return {field.key: text if value is None else value}  # Only an empty field removes a key.


def split_hosts(text: str) -> list[str]:
    return re.split(r"[,;]?\s+|[,;](?=\w+://)", text)


def split_sweep(text: str) -> list[str]:
    return re.findall(r"[^\s,;\[\]]+", text)


def api_can_use(name: str, config: Config, api: str) -> bool:
    """Whether the field means anything once the config's own target speaks `api`."""
    section, _, rest = FIELDS[name].key.partition(".")
    own = config.target.model_copy(update={"api": api})
    targets = [config.targets[each.target] if each.target else own for each in config.sent_scenarios]
    if section == "slo":
        return any(why_unmeasurable(target, rest) is None for target in (own, *config.targets.values()))
    return section != "workload" or any(can_use(target, rest.partition(".")[0]) for target in targets)


def set_elsewhere(name: str, config: Config) -> str | None:
    """The part of the config that would win over the field."""
    section, _, rest = FIELDS[name].key.partition(".")
    key, workload = rest.partition(".")[0], config.workload
    scenarios = config.sent_scenarios
    if name == "llm_model":
        return "scenarios" if all(each.model or each.target for each in scenarios) else None
    if section != "workload":
        return None
    if any(
        getattr(each, key, None) is not None or (each.file and key == "input_tokens") for each in scenarios
    ):
        return "scenarios"
    if workload.trace and key in ("input_tokens", "output_tokens", "turns"):
        return "trace"
    if workload.file and key == "input_tokens":
        return "prompt file"
    return "system prompt" if workload.system is not None and key == "system_tokens" else None


def _label(key: str, offered: Collection[str]) -> str | None:
    if (field := _field_of(key, offered)) is None:
        return None
    below = key.removeprefix(field.key)
    return field.label.partition(" (")[0] + (f": {below[1:]}" if below.startswith(".") else "")


def note_in_form_words(text: str) -> str:
    """A verdict, a finding or a warning, with labels in place of keys. A key with no field is spelt out."""

    def name(key: str) -> str:
        key = _FLAG_KEYS.get(key, key)
        return _label(key, FIELDS) or f"“{key.partition('.')[2].replace('_', ' ')}” in the config"

    return re.sub(
        r"`([^`]+)`", lambda quoted: f"“{_label(quoted[1], FIELDS) or quoted[1]}”", rename_keys(text, name)
    )


def in_form_words(error: InputError, offered: Collection[str], restart: str = "") -> tuple[str, str]:
    """The field to show an error beside ("" for none), and its message with labels in place of keys.

    `restart` is the command that serves this page again, for the host in question.
    """

    def label(key: str) -> str:
        return _label(_FLAG_KEYS.get(key, key), offered) or _FLAG_KEYS.get(key, key)

    about_the_key = error.key.endswith(".api_key_env")
    again = "start again, with any other flags that you gave"
    key_flag = f"--set {error.key}=API_KEY"
    with_key = f"This page takes no key. Put it in the variable API_KEY, and {again}: {restart} {key_flag}"
    commands = {
        Fix.NAME_KEY: with_key,
        Fix.CHECK_KEY: with_key,
        Fix.NAME_HOST: f"To name it, {again}: {restart}",
    }
    # A command comes last and stays as it is, so that it can be copied.
    text = error.advice(_FIXES | dict.fromkeys(commands, ""))
    text = _sentence(f"{error.place} {text if about_the_key else rename_keys(text, label)}".strip())
    text = " ".join([text.replace("`", ""), *(words for fix, words in commands.items() if fix in error.fix)])
    if about_the_key:
        return "llm_key", text
    field = _field_of(error.key, offered)
    return field.name if field else "llm_config" if error.place else "", text


def _field_of(key: str, offered: Collection[str]) -> Field | None:
    """The field that sets `key`, or the value that `key` is a part of."""
    for field in (FIELDS[name] for name in offered):
        is_part = key.startswith((f"{field.key}.", f"{field.key}["))
        if is_part or key in (field.key, _WHOLE_SECTION.get(field.name)):
            return field
    return None


def _sentence(text: str) -> str:
    plain_word = re.match(r"[a-z]+ ", text)
    return (text[0].upper() + text[1:] if plain_word else text) + ("" if text.endswith((".", "?")) else ".")
