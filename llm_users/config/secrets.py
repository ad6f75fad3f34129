"""Secrets, read from this process's environment. They are never part of a Config."""

import base64
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from llm_users.config.target import VARIABLE, Target
from llm_users.errors import InputError

HUB_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_API_TOKEN", "HUGGINGFACE_API_KEY")
SAVED_LOGIN = "the hub's saved login"

_HUB_DOMAINS = ("huggingface.co", "hf.co", "endpoints.huggingface.cloud")
_HIDDEN = "***"


@dataclass(frozen=True)
class HubToken:
    value: str = field(repr=False)
    source: str
    """One of HUB_VARIABLES, or SAVED_LOGIN."""
    warnings: list[str]


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(repr=False)
    """`target.headers` with each ${NAME} filled in, and Authorization where there is a key or a password."""
    secrets: tuple[str, ...] = field(repr=False)
    notes: list[str]
    warnings: list[str]
    query: str = field(default="", repr=False)
    """The query of `target.url`, with each ${NAME} filled in."""

    def scrub(self, text: str) -> str:
        """Hide the secrets in `text`, such as a server's error that repeats the key."""
        for secret in self.secrets:
            # A placeholder key such as `x` must not be blanked out of every word that holds it.
            whole = re.escape(secret) if len(secret) >= 6 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(whole, _HIDDEN, text)
        return text


def hub_token() -> HubToken | None:
    """The Hugging Face token, under whichever name it was set."""
    return _choose_token(_hub_tokens())


def is_hub_url(url: str) -> bool:
    """Whether `url` is on one of Hugging Face's own hosts, over https."""
    parts = urlsplit(url)
    host = f".{parts.hostname or ''}".rstrip(".")
    return parts.scheme == "https" and host.endswith(tuple(f".{domain}" for domain in _HUB_DOMAINS))


def credentials(target: Target) -> Credentials:
    found: list[str] = []

    def fill(text: str, key: str, escape: bool = False) -> str:
        def value(match: re.Match[str]) -> str:
            found.append(_variable(match[1], key))
            return quote(found[-1], safe="") if escape else found[-1]

        return VARIABLE.sub(value, text)

    url = urlsplit(target.url)
    headers = {name: fill(value, f"target.headers.{name}") for name, value in target.headers.items()}
    query = fill(url.query, "target.url", escape=True)
    notes: list[str] = []
    warnings: list[str] = []
    if url.username is not None:
        pair = fill(unquote(f"{url.username}:{url.password or ''}"), "target.url")
        found.append(base64.b64encode(pair.encode()).decode())
        headers["Authorization"] = f"Basic {found[-1]}"
    elif "authorization" not in map(str.lower, headers) and (key := _api_key(target)):
        found.append(_sendable(key.value, key.source))
        headers["Authorization"] = f"Bearer {key.value}"
        notes.append(f"The key for the server comes from {key.source}.")
        warnings += key.warnings
    return Credentials(headers, _spellings(found), notes, warnings, query)


def _api_key(target: Target) -> HubToken | None:
    name, hub_host = target.api_key_env, is_hub_url(target.url) and target.verify_tls
    if name is None:
        return hub_token() if hub_host else None
    if name not in HUB_VARIABLES:
        return HubToken(_variable(name, "target.api_key_env"), name, [])
    # Naming one spelling of the hub token allows the others; the saved login stays with the hub.
    tokens = {source: value for source, value in _hub_tokens().items() if hub_host or source != SAVED_LOGIN}
    named = {name: tokens[name]} if name in tokens else {}
    return _choose_token(named | tokens) or HubToken(_variable(name, "target.api_key_env"), name, [])


def _hub_tokens() -> dict[str, str]:
    tokens = {name: os.environ.get(name, "").strip() for name in HUB_VARIABLES}
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    try:
        login = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
        tokens[SAVED_LOGIN] = login.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError, RuntimeError):
        pass  # Nobody has logged in.
    return {source: value for source, value in tokens.items() if value}


def _choose_token(tokens: dict[str, str]) -> HubToken | None:
    if not tokens:
        return None
    source, value = next(iter(tokens.items()))
    others = " and ".join(other for other in tokens if tokens[other] != value)
    warning = f"The Hugging Face token in {source} differs from that in {others}; {source} is used."
    return HubToken(value, source, [warning] if others else [])


def _variable(name: str, key: str) -> str:
    if value := os.environ.get(name, "").strip():
        return _sendable(value, name)
    # What is not spelt like a variable may be the key itself, in the wrong place.
    shown = name if name in os.environ or re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else "NAME"
    raise InputError(
        f"{key} names an environment variable that is {'empty' if name in os.environ else 'not set'}. "
        f"Run `export {shown}=...` first, on every worker too."
    )


def _sendable(value: str, source: str) -> str:
    if re.search(r"[^\x20-\x7e]", value):
        raise InputError(
            f"The secret in {source} holds a line break or a character that is not ASCII. "
            "Set it again, to the secret alone."
        )
    return value


def _spellings(secrets: list[str]) -> tuple[str, ...]:
    """Each secret as a server might repeat it. The longest come first, as one may hold another."""
    forms = set()
    for secret in secrets:
        for part in (secret, re.sub(r"(?i)^(bearer|basic|token) +", "", secret)):
            escaped = json.dumps(part)[1:-1]
            forms |= {part, quote(part, safe=""), escaped, escaped.replace("/", r"\/")}
    return tuple(sorted(forms, key=lambda form: (-len(form), form)))
