"""OpenAI's chat and completions APIs, as vLLM, SGLang, llama.cpp, TGI and others speak them."""

import math
import re
from typing import Any, Literal

import msgspec

from llm_users.clients import failures
from llm_users.clients.api import (
    DECODE_ERRORS,
    Progress,
    ServerInfo,
    Transport,
    content_text,
    decode_leniently,
    encode_json,
    overlay,
    prompt_text,
    unexpected,
)
from llm_users.clients.checks import Survey, positive, target_address
from llm_users.clients.failures import Failure, reported
from llm_users.clients.http1 import Call, Headers, http_pool
from llm_users.clients.reply import Reply
from llm_users.clients.shortcut import one_token
from llm_users.config import Target
from llm_users.config.secrets import is_hub_url
from llm_users.request import Request

_ROUTE = re.compile(r"(/chat)?/completions$")
_VERSION = re.compile(r"/v\d+(alpha|beta)?\d*(/openai)?$")
_MODELS_NAMED = 5


def api_path(target: Target) -> str:
    """The path under which the API's routes lie, such as /team/a/v1."""
    path = target_address(target).path
    base, whole_route = _ROUTE.subn("", path)
    return base if whole_route or _VERSION.search(base) or "/deployments/" in base else f"{base}/v1"


def check(target: Target, progress: Progress) -> ServerInfo:
    address, base = target_address(target), api_path(target)
    root = _VERSION.sub("", base)
    survey = Survey(target, address, progress)
    listed = survey.json(f"{base}/models", essential=True).get("data")
    models = {
        entry["id"]: entry
        for entry in (listed if isinstance(listed, list) else ())
        if isinstance(entry, dict) and isinstance(entry.get("id"), str)
    }
    survey.page(f"{root}/health", waits=True)
    server = ServerInfo(model=target.model or next(iter(models), None))
    names = ", ".join(list(models)[:_MODELS_NAMED]) + (", …" if len(models) > _MODELS_NAMED else "")
    # Hugging Face's router takes a provider after a colon.
    entry = models.get(server.model) or models.get((server.model or "").rpartition(":")[0], {})
    if models and not entry:
        server.warnings.append(f"The server does not list the model {server.model}. It lists {names}.")
    elif len(models) > 1 and not target.model:
        server.warnings.append(f"The server lists {names}. The first is used: set target.model to choose.")

    origin = models.get(entry.get("parent"), entry) if isinstance(entry.get("parent"), str) else entry
    hint = origin.get("root") or origin.get("id")
    server.tokenizer_hint = hint if isinstance(hint, str) and re.fullmatch(r"[\w.-]+/[\w.-]+", hint) else None
    server.max_total_tokens = positive(origin.get("max_model_len"))
    is_tgi = server.max_total_tokens is None and _read_limits(survey, root, server)
    if target.ignore_eos and (is_tgi or address.host == "api.openai.com" or is_hub_url(address.origin)):
        verb = "cannot" if is_tgi else "may not be able to"
        server.warnings.append(f"This server {verb} force a length, whatever target.ignore_eos says.")
    server.metrics_url = survey.metrics_url(f"{root}/metrics")
    return server


def _read_limits(survey: Survey, root: str, server: ServerInfo) -> bool:
    """From llama.cpp's /props or TGI's /info. True if it is TGI."""
    settings = survey.json(f"{root}/props").get("default_generation_settings")
    if isinstance(settings, dict):
        server.max_total_tokens = positive(settings.get("n_ctx"))
        return False
    info = survey.json(f"{root}/info")
    server.max_input_tokens = positive(info.get("max_input_tokens") or info.get("max_input_length"))
    server.max_total_tokens = positive(info.get("max_total_tokens"))
    return "model_id" in info


def transport(target: Target, server: ServerInfo) -> Transport:
    path = api_path(target) + ("/chat/completions" if target.api == "openai-chat" else "/completions")

    def call(request: Request, reply: Reply) -> Call:
        body = request_body(target, server, request)
        echo = prompt_text(request) if body.get("echo") else ""
        parser = Parser(reply, echo, _token_limit(body))
        return Call(path, encode_json(body), parser, body.get("model"), shortcut=None if echo else SHORTCUT)

    return http_pool(target, target_address(target), call)


def request_body(target: Target, server: ServerInfo, request: Request) -> dict[str, Any]:
    params = {**target.params, **request.params}
    body: dict[str, Any] = {"model": request.model or target.model or server.model}
    limit = "max_tokens"
    if target.api == "openai-chat":
        body["messages"] = request.messages or [{"role": "user", "content": request.prompt}]
        # OpenAI's reasoning models refuse the old name, and TGI refuses both together.
        if params.get("max_completion_tokens") is not None or params.get(limit, 0) is None:
            limit = "max_completion_tokens"
    else:
        body["prompt"] = prompt_text(request)
    body[limit] = request.max_tokens
    body["stream"] = target.stream
    if params.get("stream", target.stream):
        body["stream_options"] = {"include_usage": True}
    if target.ignore_eos:
        body["ignore_eos"] = True
    return overlay(body, params)


def _token_limit(body: dict[str, Any]) -> float:
    """The most tokens that the reply may hold, over all its choices."""
    each = positive(body.get("max_completion_tokens") or body.get("max_tokens"))
    return each * (positive(body.get("n")) or 1) if each else math.inf


class _Delta(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: Any = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Breakdown(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Breakdown | None = None
    completion_tokens_details: _Breakdown | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _PlainDelta(_Delta, gc=False):
    content: str = ""
    reasoning: None = None
    reasoning_content: None = None


class _PlainChoice(_Choice, gc=False):
    delta: _PlainDelta | None = None
    finish_reason: Literal[""] | None = None


class _PlainChunk(msgspec.Struct, gc=False):
    """A chunk with anything but one piece of text fails to decode as this."""

    choices: tuple[_PlainChoice]
    usage: None = None
    error: None = None


_decode = msgspec.json.Decoder(_Chunk).decode
_decode_plain = msgspec.json.Decoder(_PlainChunk).decode


def _plain_text(event: bytes) -> str | None:
    (choice,) = _decode_plain(event).choices
    return (choice.text if choice.delta is None else choice.delta.content) or None


SHORTCUT = one_token(_plain_text)


class Parser:
    __slots__ = ("_echo", "_limit", "_reply")

    def __init__(self, reply: Reply, echo: str = "", limit: float = math.inf) -> None:
        self._reply, self._echo, self._limit = reply, echo, limit

    def event(self, data: bytes) -> None:
        try:
            chunk = _decode(data)
        except DECODE_ERRORS:
            if data.strip() == b"[DONE]":
                self._end_marker()
            if self._reply.done or not data.strip():
                return
            chunk = decode_leniently(data, _Chunk)
        if chunk.error or chunk.choices is None:
            _look_for_error(chunk, data)
        reply = self._reply
        for choice in chunk.choices or ():
            delta = choice.delta
            text = choice.text if delta is None else delta.content
            if text and (type(text) is not str or self._echo):
                text = self._plain(text)
            if text:
                reply.token(text)  # type: ignore[arg-type]
                if delta is not None and (delta.reasoning or delta.reasoning_content):
                    reply.thoughts.append(_aside(delta))
            elif delta is not None and (aside := _aside(delta)):
                reply.thought(aside)
            if choice.finish_reason:
                self._finished(choice.finish_reason)
        if chunk.usage is not None:
            self._count(chunk.usage)
            # The closing usage event proves the end, for servers that never give a reason.
            reply.whole |= not chunk.choices and bool(reply.times) and bool(chunk.usage.completion_tokens)

    def _end_marker(self) -> None:
        """[DONE] also follows errors that a server hides, so it is believed only after a full reply."""
        reply = self._reply
        if reply.times and max(len(reply.times), reply.output_tokens or 0) >= self._limit:
            reply.whole = True
        self.end("; [DONE] came, but servers send that after a failure too")

    def end(self, remark: str = "") -> None:
        reply = self._reply
        if reply.times and not reply.whole:
            words = f"The stream ended after {len(reply.times)} token events, with no finish_reason"
            raise Failure(failures.STREAM_CUT, words + remark)
        reply.end_whole()

    def document(self, body: bytes, headers: Headers) -> None:
        try:
            chunk = _decode(body)
        except DECODE_ERRORS:
            chunk = decode_leniently(body, _Chunk)
        _look_for_error(chunk, body)
        if chunk.choices is None:
            raise unexpected(body)
        reply = self._reply
        for choice in chunk.choices:
            message = choice.message or _Delta(choice.text)
            reply.pieces.append(self._plain(message.content or ""))
            if aside := _aside(message):
                reply.thoughts.append(aside)
            if choice.finish_reason:
                self._finished(choice.finish_reason)
        if chunk.usage is not None:
            self._count(chunk.usage)
        reply.end_whole()

    def _plain(self, content: str | list[Any]) -> str:
        """Content that is a list of parts, or that repeats the prompt, as generated text alone."""
        text = content_text(content)
        if self._echo.startswith(text):
            self._echo, text = self._echo[len(text) :], ""
        else:
            self._echo, text = "", text.removeprefix(self._echo)
        return text

    def _finished(self, reason: str) -> None:
        reply = self._reply
        reply.finish_reason = reason
        if reason in ("error", "abort"):
            raise Failure(failures.SERVER_ERROR, f"The server gave up, with finish_reason {reason}")
        reply.whole = bool(reply.times)

    def _count(self, usage: _Usage) -> None:
        reply = self._reply
        reply.input_tokens = usage.prompt_tokens or reply.input_tokens
        reply.output_tokens = usage.completion_tokens or reply.output_tokens
        if usage.prompt_tokens_details is not None:
            reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if usage.completion_tokens_details is not None:
            reply.hidden_tokens = usage.completion_tokens_details.reasoning_tokens or 0


def _look_for_error(chunk: _Chunk, data: bytes) -> None:
    if chunk.error:
        raise reported(chunk.error)
    if chunk.choices is None and chunk.usage is None:
        fields = decode_leniently(data, dict[str, Any])
        if "error" in (fields.get("object"), fields.get("type")) or "detail" in fields:
            raise reported(fields)


def _aside(delta: _Delta) -> str:
    """Output that is not the answer's text. vLLM sends reasoning under both of its names at once."""
    thought = delta.reasoning if isinstance(delta.reasoning, str) else None
    parts = [thought or delta.reasoning_content or "", delta.refusal or ""]
    for function in [delta.function_call, *(call.get("function") for call in delta.tool_calls or ())]:
        if isinstance(function, dict):
            parts += [str(function.get("name") or ""), str(function.get("arguments") or "")]
    return "".join(parts)
