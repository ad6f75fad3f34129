"""Text Generation Inference, by its native routes."""

import re
from typing import Any

import msgspec

from llm_users.clients import failures
from llm_users.clients.api import (
    DECODE_ERRORS,
    Progress,
    ServerInfo,
    Transport,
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
from llm_users.clients.route import Address
from llm_users.clients.shortcut import one_token
from llm_users.config import Target
from llm_users.config.secrets import is_hub_url
from llm_users.request import Request

_OUR_SUFFIX = re.compile(r"/(v1|generate|generate_stream)$")
_NO_SUCH_ROUTE = ("http_404", "http_405")


def base_address(target: Target) -> Address:
    address = target_address(target)
    return address._replace(path=_OUR_SUFFIX.sub("", address.path))


def check(target: Target, progress: Progress) -> ServerInfo:
    address = base_address(target)
    survey = Survey(target, address, progress)
    info = survey.json(f"{address.path}/info", essential=True)
    survey.page(f"{address.path}/health", essential=True)
    served = info.get("model_id") if isinstance(info.get("model_id"), str) else None
    hosted = address.path.partition("/models/")[2] or None
    server = ServerInfo(
        model=target.model or served or hosted,
        tokenizer_hint=served if served and not served.startswith("/") else hosted,
        max_input_tokens=positive(info.get("max_input_tokens") or info.get("max_input_length")),
        max_total_tokens=positive(info.get("max_total_tokens")),
        metrics_url=survey.metrics_url(f"{address.path}/metrics"),
    )
    if not served:
        server.notes.append(f"{address.url} has no /info, so its limits are not known.")
    elif target.model not in (None, served) and not served.startswith("/"):
        server.warnings.append(
            f"The server runs {served}, not {target.model}. TGI answers with the model that it has."
        )
    if target.ignore_eos:
        server.warnings.append("TGI cannot force a length, so target.ignore_eos has no effect.")
    return server


def transport(target: Target, server: ServerInfo) -> Transport:
    if target.client == "stock":
        from llm_users.clients.tgi_stock import stock_transport

        return stock_transport(target, base_address(target))
    return _Routes(target, server)


def request_body(target: Target, server: ServerInfo, request: Request) -> dict[str, Any]:
    ours = {
        "max_new_tokens": request.max_tokens,
        "details": True,
        "return_full_text": False,
        "adapter_id": None if request.model == server.model else request.model,
    }
    return {"inputs": prompt_text(request), "parameters": overlay(ours, target.params, request.params)}


class _Routes:
    """Uses /generate_stream or /generate, or else the URL itself, which is all that some hosts pass on."""

    def __init__(self, target: Target, server: ServerInfo) -> None:
        self._target, self._server = target, server
        self._address = address = base_address(target)
        self._root = is_hub_url(address.origin) or bool(re.search("/models/|/invocations$", address.path))
        self._settled = self._root or target_address(target).path.endswith(("/generate", "/generate_stream"))
        self._pool = http_pool(target, address, self._call)
        self._trying_root: set[Reply] = set()
        self.keep_spare, self.close = self._pool.keep_spare, self._pool.close

    def run(self, request: Request, reply: Reply) -> None:
        settled = self._settled
        self._pool.run(request, reply)
        if settled:
            return
        refusal = reply.failure
        if refusal is None or refusal.name not in _NO_SUCH_ROUTE:
            self._settled |= reply.received > 0
            return
        reply.again()
        self._trying_root.add(reply)
        try:
            self._pool.run(request, reply)
        finally:
            self._trying_root.remove(reply)
        if reply.failure is not None and reply.failure.name in _NO_SUCH_ROUTE:
            reply.failure, self._settled = refusal, True
        elif reply.received:
            self._root = self._settled = True

    def _call(self, request: Request, reply: Reply) -> Call:
        body, path = request_body(self._target, self._server, request), self._address.path
        if self._root or reply in self._trying_root:
            body["stream"] = self._target.stream
        else:
            path += "/generate_stream" if self._target.stream else "/generate"
        echo = body["inputs"] if body["parameters"].get("return_full_text") else ""
        return Call(path, encode_json(body), Parser(reply, echo), request.model, shortcut=SHORTCUT)


class _Token(msgspec.Struct, gc=False):
    text: str
    special: bool | None = False


class _Details(msgspec.Struct, gc=False):
    finish_reason: str | None = None
    generated_tokens: int | None = None
    input_length: int | None = None


class _Message(msgspec.Struct, gc=False):
    token: _Token | None = None
    generated_text: str | None = None
    details: _Details | None = None
    error: Any = None
    error_type: Any = None


_decode = msgspec.json.Decoder(_Message).decode
_Document: Any = _Message | list[_Message]
_decode_document = msgspec.json.Decoder(_Document).decode


def _plain_text(event: bytes) -> str | None:
    message = _decode(event)
    token = message.token
    if token is None or message.error or message.generated_text is not None or message.details is not None:
        return None
    return "" if token.special else token.text


SHORTCUT = one_token(_plain_text)


class Parser:
    __slots__ = ("_echo", "_reply")

    def __init__(self, reply: Reply, echo: str = "") -> None:
        self._reply, self._echo = reply, echo
        reply.token_per_event = True

    def event(self, data: bytes) -> None:
        try:
            message = _decode(data)
        except DECODE_ERRORS:
            if data.strip() == b"[DONE]":
                self.end()
            if not data.strip():
                return
            message = decode_leniently(data, _Message)
        if message.error:
            raise reported(message.error, message.error_type)
        token = message.token
        if token is not None:
            self._reply.token("" if token.special else token.text)
        if message.generated_text is not None or message.details is not None:
            self._finish(message)
        elif token is None:
            raise unexpected(data)

    def end(self) -> None:
        if events := len(self._reply.times):
            raise Failure(failures.STREAM_CUT, f"The stream ended after {events} tokens, without its last")
        raise Failure(failures.EMPTY_REPLY, "The stream was empty: it ended before any token")

    def document(self, body: bytes, headers: Headers) -> None:
        try:
            found = _decode_document(body)
        except DECODE_ERRORS:
            found = decode_leniently(body, _Document)
        message = found[0] if isinstance(found, list) and found else found
        if isinstance(message, _Message) and message.error:
            raise reported(message.error, message.error_type)
        if not isinstance(message, _Message) or message.generated_text is None:
            raise unexpected(body)
        self._reply.input_tokens = _number(headers, b"x-prompt-tokens")
        self._reply.output_tokens = _number(headers, b"x-generated-tokens")
        self._finish(message)

    def _finish(self, message: _Message) -> None:
        reply = self._reply
        if message.generated_text is not None:
            reply.text = message.generated_text.removeprefix(self._echo)
        if details := message.details:
            reply.finish_reason = details.finish_reason
            reply.output_tokens = details.generated_tokens or reply.output_tokens
            reply.input_tokens = details.input_length or reply.input_tokens
        reply.end_whole()


def _number(headers: Headers, name: bytes) -> int | None:
    value = headers.get(name, b"")
    return int(value) if value.isdigit() and len(value) < 10 else None
