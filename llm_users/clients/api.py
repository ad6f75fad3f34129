"""What an API's file provides, the table of those files, and the helpers that they share."""

import json
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Protocol, TypeVar, cast

import msgspec

from llm_users.clients.failures import BAD_REPLY, Failure
from llm_users.clients.reply import Reply
from llm_users.config import Target
from llm_users.request import Request

T = TypeVar("T")
Progress = Callable[[str], None]

APIS = {
    "tgi": "llm_users.clients.tgi",
    "openai-chat": "llm_users.clients.openai",
    "openai-completions": "llm_users.clients.openai",
    "triton-hf": "llm_users.clients.triton",
    "triton-vllm": "llm_users.clients.triton",
    "triton-trtllm": "llm_users.clients.triton",
}


class ServerInfo(msgspec.Struct, kw_only=True):
    """What the checks before a run found out. It travels to workers, so it holds no secret."""

    model: str | None = None
    tokenizer_hint: str | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    metrics_url: str | None = None
    notes: list[str] = []
    warnings: list[str] = []
    details: dict[str, Any] = {}
    """Whatever else the API's own transport needs, such as Triton's model config."""


class Transport(Protocol):
    def run(self, request: Request, reply: Reply) -> None:
        """Send at `reply.due`, and block until `reply.done`. May raise Failure. However it ends,
        GreenletExit included, the server must see an open request cancelled."""

    def keep_spare(self, count: int) -> None: ...

    def close(self) -> None: ...


class Api(Protocol):
    """An API is a module with these two functions. Both may raise InputError."""

    def check(self, target: Target, progress: Progress) -> ServerInfo:
        """Look at the server without generating anything."""

    def transport(self, target: Target, server: ServerInfo) -> Transport:
        """Choose by `target.client` and the URL's scheme. Does no I/O."""


def load_api(name: str) -> Api:
    return cast(Api, import_module(APIS[name]))


def prompt_text(request: Request) -> str:
    """What a raw-prompt API is sent: the prompt, or else the text of the messages."""
    if request.prompt or not request.messages:
        return request.prompt
    return "\n\n".join(content_text(message.get("content")) for message in request.messages)


def content_text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return "" if content is None else str(content)


def overlay(fields: Mapping[str, Any], *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and None removes a field."""
    merged = dict(fields)
    for layer in layers:
        merged.update(layer)
    return {name: value for name, value in merged.items() if value is not None}


def encode_json(body: Any) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        return json.dumps(body).encode()  # Escapes the lone surrogate.


def decode_leniently(data: bytes, kind: type[T]) -> T:
    """For what msgspec refuses and servers do send: NaN, broken UTF-8, half a surrogate pair."""
    text = data.decode("utf-8-sig", errors="replace")
    try:
        return msgspec.convert(json.loads(text), kind, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise unexpected(data) from None


def unexpected(data: bytes) -> Failure:
    return Failure(BAD_REPLY, f"Not what this API sends: {data[:1000].decode(errors='replace')}")


DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
"""What a msgspec decoder raises. Answer them with `decode_leniently`."""
