"""Checks a Request that a user's code has made, so that a wrong value fails in that task alone."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from llm_users.datatypes.request import Request

_MOST_TOKENS = 10**9
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def checked(request: Request) -> Request:
    """NumPy's numbers and strings become Python's. Raises TypeError or ValueError for what cannot."""
    abandon_after = request.abandon_after
    if abandon_after is not None and not 0 < (abandon_after := float(abandon_after)) < math.inf:
        raise ValueError(f"abandon_after must be a number of seconds above 0, not {abandon_after}")
    return replace(
        request,
        prompt=_plain(request.prompt, str, "prompt"),
        max_tokens=_count(request.max_tokens, "max_tokens"),
        messages=_items(request.messages, dict, "messages"),
        scenario=plain_name(request.scenario),
        model=None if request.model is None else _plain(request.model, str, "model"),
        params=_json(request.params or {}, "params"),
        input_tokens=_count(request.input_tokens, "input_tokens"),
        turn=_count(request.turn, "turn") or 1,
        abandon_after=abandon_after,
        probe=bool(request.probe),
        tools=_items(_json(request.tools, "tools"), dict, "tools"),
        headers=request.headers and _headers(request.headers),
        texts=_items(request.texts, str, "texts"),
        conversation=None
        if request.conversation is None
        else _header_value(request.conversation, "conversation"),
        id=None if request.id is None else _header_value(request.id, "id"),
        target=None if request.target is None else str(request.target),
    )


def plain_name(name: object) -> str:
    return str(name).encode(errors="backslashreplace").decode()


def _plain(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name}: expected a {kind.__name__}, not {value!r:.80}")
    return value if type(value) is kind else kind(value)


def _items(values: Any, kind: type, name: str) -> Any:
    if isinstance(values, str | Mapping):
        raise TypeError(f"{name}: expected a list, not {values!r:.80}")
    return None if values is None else [_plain(value, kind, name) for value in values]


def _count(value: Any, name: str) -> int | None:
    with suppress(TypeError, ValueError, OverflowError):
        if value is None or (value == int(value) and 0 <= value <= _MOST_TOKENS):
            return None if value is None else int(value)
    raise ValueError(f"{name} must be a whole number from 0 to {_MOST_TOKENS:,}, not {value!r:.80}")


def _json(value: Any, name: str) -> Any:
    def convert(other: Any) -> Any:
        if not hasattr(other, "tolist"):
            raise TypeError(f"{name}: {other!r:.80} cannot be sent as JSON")
        return other.tolist()

    return value and msgspec.to_builtins(value, enc_hook=convert)


def _headers(headers: Any) -> dict[str, str]:
    found = {str(name): value for name, value in dict(headers).items()}
    if wrong := [name for name in found if not _HEADER_NAME.fullmatch(name)]:
        raise ValueError(f"headers: {wrong[0]!r:.80} is not the name of a header")
    return {name: _header_value(value, f"the header {name}") for name, value in found.items()}


def _header_value(value: object, what: str) -> str:
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    if not (text.isascii() and text.replace("\t", " ").isprintable()):
        raise ValueError(f"{what} must be one line of ASCII")
    return text
