"""Secrets, read from this process's environment. No dump of a Config holds one."""

import base64
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from llm_users.config.http_values import VARIABLE, has_authorization
from llm_users.config.literals import STAND_IN, map_texts
from llm_users.config.scrub import Scrubber
from llm_users.config.secret_names import is_secret_name
from llm_users.config.target import Target
from llm_users.config.workload import Scenario
from llm_users.datatypes.untyped import UserData
from llm_users.errors import InputError

HUB_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_API_TOKEN", "HUGGINGFACE_API_KEY")
SAVED_LOGIN = "the hub's saved login"

_HUB_DOMAINS = ("huggingface.co", "hf.co", "endpoints.huggingface.cloud")


@dataclass(frozen=True)
class ApiKey:
    value: str = field(repr=False)
    source: str
    """One of HUB_VARIABLES, or SAVED_LOGIN."""
    warnings: list[str]


@dataclass(frozen=True)
class Credentials:
    """What a target sends, with each ${NAME} filled in."""

    headers: dict[str, str] = field(repr=False)
    """`target.headers`, and Authorization where there is a key or a password."""
    query: str = field(repr=False)
    params: UserData = field(repr=False)
    scrub: Callable[[str], str] = field(repr=False)
    """Hides the secrets in a text, such as a server's error that repeats the key."""
    notes: list[str]
    warnings: list[str]


def hub_token() -> ApiKey | None:
    """The Hugging Face token, under whichever name it was set, unless it is not to be used unasked."""
    from huggingface_hub import constants

    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else _choose_token(_hub_tokens(saved_login=True))


def is_hub_url(url: str) -> bool:
    """Whether `url` is on one of Hugging Face's own hosts, over https."""
    parts = urlsplit(url)
    host = f".{parts.hostname or ''}".rstrip(".")
    return parts.scheme == "https" and host.endswith(tuple(f".{domain}" for domain in _HUB_DOMAINS))


class _Filler:
    """Fills in variables, and keeps their values for the scrubber."""

    def __init__(self, target: Target) -> None:
        self._literals = target._literals
        self.found = list(self._literals.values())
        self.warnings: list[str] = []

    def text(self, text: str, key: str, escape: bool = False) -> str:
        def value(match: re.Match[str]) -> str:
            if match[1] in self._literals:
                return self._literals[match[1]]
            self.found.append(_variable(match[1], key))
            return quote(self.found[-1], safe="") if escape else self.found[-1]

        return VARIABLE.sub(value, text)

    def params(self, value: Any, key: str) -> Any:
        return map_texts(value, lambda text, names: self._param(text, ".".join(names)), key)

    def _param(self, value: str, key: str) -> str:
        # A stop sequence or a template may hold ${...} as plain text.
        unset = set(VARIABLE.findall(value)) - {*os.environ, *self._literals}
        if unset and not (is_secret_name(key.rpartition(".")[2]) or STAND_IN in value):
            self.warnings.append(f"{key} holds a ${{NAME}} that is not set, so it is sent as it is written.")
            return value
        return self.text(value, key)


def filled_params(target: Target, params: UserData) -> UserData:
    """The params of a scenario that is sent to `target`, with each ${NAME} filled in."""
    filled: UserData = _Filler(target).params(params, "params")
    return filled


def as_scenario(target: Target, scenario: Scenario) -> Target:
    """The target with a scenario's own headers and key in place of its own."""
    replaced = {name.lower() for name in scenario.headers}
    replaced |= {"authorization", "x-api-key"} if scenario.api_key_env else set()
    kept = {name: value for name, value in target.headers.items() if name.lower() not in replaced}
    key = scenario.api_key_env or target.api_key_env
    return target.model_copy(update={"headers": kept | scenario.headers, "api_key_env": key})


def filled_url(target: Target, url: str) -> str:
    """A metrics page's URL, with each ${NAME} in its query filled in."""
    return _Filler(target).text(url, "target.metrics_url", escape=True)


def credentials(target: Target) -> Credentials:
    fill, url = _Filler(target), urlsplit(target.url)
    headers = {name: fill.text(value, f"target.headers.{name}") for name, value in target.headers.items()}
    query = fill.text(url.query, "target.url", escape=True)
    params = fill.params(target.params, "target.params")
    fill.params(list(target._scenario_params), "params")
    for name, text in target._scenario_secrets:
        fill.text(text, name)
    fill.text(target.metrics_url or "", "target.metrics_url")
    fill.text(" ".join(target.gpu_metrics_urls), "target.gpu_metrics_url")
    notes: list[str] = []
    if url.username is not None:
        pair = fill.text(unquote(f"{url.username}:{url.password or ''}"), "target.url")
        fill.found.append(base64.b64encode(pair.encode()).decode())
        headers["Authorization"] = f"Basic {fill.found[-1]}"
    elif not has_authorization(headers) and (key := _api_key(target)):
        fill.found.append(_sendable(key.value, key.source))
        headers["Authorization"] = f"Bearer {key.value}"
        notes.append(f"The key for the server comes from {key.source}.")
        fill.warnings += key.warnings
    return Credentials(headers, query, params, Scrubber(fill.found), notes, fill.warnings)


def _api_key(target: Target) -> ApiKey | None:
    name, hub_host = target.api_key_env, is_hub_url(target.url) and target.verify_tls
    if name is None:
        return hub_token() if hub_host else None
    if name not in HUB_VARIABLES:
        return ApiKey(_variable(name, "target.api_key_env"), name, [])
    # Naming one spelling of the hub token allows the others; the saved login stays with the hub.
    tokens = _hub_tokens(saved_login=hub_host)
    named = {name: tokens[name]} if name in tokens else {}
    return _choose_token(named | tokens) or ApiKey(_variable(name, "target.api_key_env"), name, [])


def _hub_tokens(saved_login: bool) -> dict[str, str]:
    tokens = {name: value for name in HUB_VARIABLES if (value := os.environ.get(name, "").strip())}
    if tokens or not saved_login:
        return tokens
    from huggingface_hub import get_token

    return {SAVED_LOGIN: token} if (token := get_token()) else {}


def _choose_token(tokens: dict[str, str]) -> ApiKey | None:
    if not tokens:
        return None
    source, value = next(iter(tokens.items()))
    others = " and ".join(other for other in tokens if tokens[other] != value)
    warning = f"The Hugging Face token in {source} differs from that in {others}; {source} is used."
    return ApiKey(value, source, [warning] if others else [])


def _variable(name: str, key: str) -> str:
    if value := os.environ.get(name, "").strip():
        return _sendable(value, name)
    # What is not spelt like a variable may be the key itself, in the wrong place.
    shown = name if name in os.environ or re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else "NAME"
    raise InputError(
        f"{key} names an environment variable that is {'empty' if name in os.environ else 'not set'}.",
        f"Run `export {shown}=...` first, on every worker too.",
        key=key,
    )


def _sendable(value: str, source: str) -> str:
    if re.search(r"[^\x20-\x7e]", value):
        raise InputError(
            f"The secret in {source} holds a line break or a character that is not ASCII. "
            "Set it again, to the secret alone."
        )
    return value
