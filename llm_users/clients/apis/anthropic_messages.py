"""Anthropic's Messages API."""

from typing import Any

import msgspec

from llm_users.clients.api import Destination, positive
from llm_users.clients.apis._openai import OpenAiLike
from llm_users.clients.json_codec import (
    Attachments,
    decoder,
    encode_json,
    error_or_unexpected,
    is_blank_or_done,
    overlay,
    stated_error,
)
from llm_users.clients.media_parts import image_url
from llm_users.clients.reply import Reply, ToolCall
from llm_users.clients.wire.fast_path import FastPath
from llm_users.clients.wire.http1 import Headers, HttpCall
from llm_users.config import Target
from llm_users.config.secrets import credentials
from llm_users.datatypes.messages import Message, arguments_of, text_of
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import WireObject

FAST_PATH = FastPath(text=("text", "thinking", "partial_json"), reads=("type", "index", "usage", "error"))
_MAX_TOKENS = 1024
"""For a request without a limit, as this API needs one."""
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


class Messages(OpenAiLike):
    name, route = "anthropic-messages", "/messages"
    chat = tools = True
    media = frozenset({"image"})

    def headers(self, target: Target) -> dict[str, str]:
        """The key goes in both headers, as Anthropic reads x-api-key and vLLM the bearer token."""
        given = {name.lower(): value for name, value in credentials(target).headers.items()}
        ours = {"anthropic-version": "2023-06-01"}
        if target.api_key_env:
            ours["x-api-key"] = given["authorization"].removeprefix("Bearer ")
        return {name: value for name, value in ours.items() if name not in given}

    def call(self, to: Destination, request: Request, reply: Reply) -> HttpCall:
        attachments = Attachments()
        system, turns = _turns(request.as_messages(), attachments)
        ours = {
            "model": request.model or to.model,
            "system": system or None,
            "messages": turns,
            "tools": list(map(_tool, request.tools or ())) or None,
            "max_tokens": request.max_tokens or _MAX_TOKENS,
            "stream": to.target.stream,
            "ignore_eos": to.target.ignore_eos or None,
        }
        body = overlay(ours, to.params_of(request))
        if "tool_choice" in body:
            body["tool_choice"] = _tool_choice(body["tool_choice"])
        reply.limit = positive(body.get("max_tokens")) or reply.limit
        encoded = attachments.encode(body)
        return HttpCall(to.path, encoded, Parser(reply), body.get("model"), to.headers, fast_path=FAST_PATH)


def _tool(tool: WireObject) -> WireObject:
    if not (function := tool.get("function")):
        return tool
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    return overlay(
        {"name": function.get("name"), "description": function.get("description"), "input_schema": schema}
    )


def _tool_choice(choice: Any) -> Any:
    """From chat's form, so that one workload suits both APIs."""
    if isinstance(choice, str):
        return {"type": _TOOL_CHOICES.get(choice, choice)}
    is_named = isinstance(choice, dict) and isinstance(choice.get("function"), dict)
    return {"type": "tool", "name": choice["function"].get("name")} if is_named else choice


def _turns(messages: list[Message], attachments: Attachments) -> tuple[str | list[Any], list[Message]]:
    """The system prompt, and the rest. The results of one turn's calls share a message of the user's."""
    system: list[Message] = []
    turns: list[Message] = []
    results: list[Any] | None = None
    for said in messages:
        role, content = said.get("role"), said.get("content") or ""
        if isinstance(content, list):
            content = [_block(part, attachments) for part in content]
        if role in ("system", "developer"):
            system.append(said)
        elif role == "tool":
            if results is None:
                turns.append({"role": "user", "content": (results := [])})
            results.append(
                {"type": "tool_result", "tool_use_id": said.get("tool_call_id"), "content": content}
            )
        else:
            if calls := said.get("tool_calls"):
                blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
                content = [*(blocks if text_of(said).strip() else ()), *map(_tool_use, calls)]
            turns.append({"role": role, "content": content})
            results = None
    if len(system) == 1:
        return system[0].get("content") or "", turns  # Its parts may have a `cache_control`.
    return "\n\n".join(map(text_of, system)), turns


def _tool_use(call: WireObject) -> WireObject:
    name, arguments = call.get("function", {}).get("name"), arguments_of(call).encode(errors="replace")
    return {"type": "tool_use", "id": call.get("id"), "name": name, "input": msgspec.Raw(arguments)}


def _block(part: Any, attachments: Attachments) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    data: msgspec.Raw | str
    if kind == "media":
        mime, data = part["media"].mime, attachments.base64(part["media"])
    elif kind != "image_url":
        return part
    elif (url := image_url(part)).startswith("data:"):
        mime, _, data = url.removeprefix("data:").partition(";base64,")
    else:
        return {"type": "image", "source": {"type": "url", "url": url}}
    return {"type": "image", "source": {"type": "base64", "media_type": mime, "data": data}}


class _Block(msgspec.Struct, gc=False):
    """A block of content, or a delta of any kind."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    thinking_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Message(msgspec.Struct, gc=False):
    id: str | None = None
    model: Any = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: _Block | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: _Usage | None = None


_decode, _decode_message = decoder(_Event), decoder(_Message)


class Parser:
    __slots__ = ("_calls", "_input", "_reply")

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._calls: dict[int | None, ToolCall] = {}
        self._input: dict[str, int] = {}
        """The counts that add up to the input, by their names in `_Usage`."""

    def event(self, data: bytes, name: bytes) -> bool:
        if is_blank_or_done(data):
            return False
        event, reply = _decode(data), self._reply
        what = event.type or name.decode(errors="replace")
        if what == "content_block_delta" and event.delta is not None:
            return self._delta(event.delta, event.index)
        if event.content_block is not None:
            self._block(event.content_block, event.index)
        elif isinstance(event.message, _Message):
            reply.server_id, reply.model = event.message.id, event.message.model
            self._count_input(event.message.usage)
        elif what == "message_delta":
            self._finish(event.delta.stop_reason if event.delta else None, event.usage)
        elif what == "message_stop":
            self.end()
        elif not what:
            raise error_or_unexpected(data)
        elif what != "content_block_stop" and (error := stated_error(data)):
            raise error
        return False

    def end(self) -> None:
        if not (self._reply.finishes or self._reply.is_full):
            raise self._reply.cut_short("with no stop_reason")
        self._reply.end_whole()

    def document(self, body: bytes, headers: Headers) -> None:
        message, reply = _decode_message(body), self._reply
        if message.content is None:
            raise error_or_unexpected(body)
        reply.streamed, reply.server_id, reply.model = False, message.id, message.model
        for index, block in enumerate(message.content):
            self._block(block, index)
        self._finish(message.stop_reason, message.usage)
        reply.end_whole()

    def _block(self, block: _Block, index: int | None) -> None:
        if block.type == "tool_use":
            call = self._calls[index] = ToolCall(block.id, block.name)
            self._reply.tool_call(call, encode_json(block.input).decode() if block.input else "")
        elif block.text or block.thinking:
            self._delta(block, index)

    def _delta(self, delta: _Block, index: int | None) -> bool:
        reply = self._reply
        if delta.text:
            reply.token(delta.text)
        elif delta.thinking:
            reply.add("reasoning", delta.thinking)
        elif delta.partial_json and index in self._calls:
            reply.tool_call(self._calls[index], delta.partial_json)
        else:
            if "" in (delta.text, delta.thinking):
                reply.silent()
            return False
        return True

    def _finish(self, reason: str | None, usage: _Usage | None) -> None:
        if usage is not None:
            self._count_input(usage)
            thinking = usage.output_tokens_details.thinking_tokens if usage.output_tokens_details else None
            self._reply.usage(output_tokens=usage.output_tokens, reasoning_tokens=thinking)
        if reason:
            self._reply.finish(reason)

    def _count_input(self, usage: _Usage | None) -> None:
        """`input_tokens` leaves out what was read from the cache or written to it. Later counts win."""
        if usage is None:
            return
        parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        stated = {part: count for part in parts if (count := getattr(usage, part)) is not None}
        if any(stated.values()):
            self._input |= stated
            cached = self._input.get("cache_read_input_tokens")
            self._reply.usage(input_tokens=sum(self._input.values()), cached_tokens=cached)
