"""Triton's HTTP API: /infer for NeMo's model, and /generate_stream or /generate for the others."""

from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from llm_users.clients import failures
from llm_users.clients.apis.triton.answers import (
    NemoAnswer,
    TextAnswer,
    array,
    model_failure,
    names_unknown_model,
)
from llm_users.clients.apis.triton.backends import Plan
from llm_users.clients.failures import Failure, error_words, unexpected
from llm_users.clients.inspection import Page, ask_once, get
from llm_users.clients.json_codec import decode_object, decoder, encode_json
from llm_users.clients.net.address import Address
from llm_users.clients.net.http import http_pool
from llm_users.clients.reply import Reply, Transport
from llm_users.clients.wire.fast_path import FastPath
from llm_users.clients.wire.http1 import Headers, HttpCall, Parser, http_failure
from llm_users.config import Target
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import WireObject

T = TypeVar("T")

_LARGE_OUTPUTS = ("output_logits", "output_scores")
_FAST_PATH = FastPath(["text_output"], ["finish_reason", "num_input_tokens", "num_output_tokens", "error"])


class HttpEndpoint:
    """Triton's HTTP routes. `is_ready`, `config` and `index` raise Failure."""

    def __init__(self, target: Target, address: Address) -> None:
        self._target, self.address = target, address

    def transport(self, plan: Plan) -> Transport:
        def call(request: Request, reply: Reply) -> HttpCall:
            model, inputs, answer, _, path = plan(request, reply)
            body: WireObject
            parser: Parser
            if isinstance(answer, NemoAnswer):
                body = {"inputs": [tensor._asdict() for tensor in inputs]}
                if any(tensor.name in _LARGE_OUTPUTS and any(tensor.data) for tensor in inputs):
                    body["parameters"] = {"binary_data_output": True}
                route, parser = "infer", _Infer(answer)
            else:
                body = {name: data[0] if len(data) == 1 else data for name, _, _, data in inputs}
                route, parser = "generate_stream" if reply.streamed else "generate", Generate(answer)
            path = path or f"{self.address.path}{_model_path(model)}/{route}"
            refused = partial(_refused, self.address.origin + path, model)
            return HttpCall(path, encode_json(body), parser, on_status=refused, fast_path=_FAST_PATH)

        return http_pool(self._target, self.address, call)

    def is_ready(self, model: str | None) -> bool:
        """Whether the model is ready, or with None the server."""
        try:
            self._get("/v2/health/ready" if model is None else f"{_model_path(model)}/ready")
        except Failure as failure:
            if failure.name != "http_400":
                raise
            return False
        return True

    def config(self, model: str) -> Any:
        return decode_object(self._get(f"{_model_path(model)}/config"))

    def index(self) -> Any:
        """The models of the repository, each with its name and state."""
        page = Page()
        call = HttpCall(f"{self.address.path}/v2/repository/index", b"{}", page)
        ask_once(self._target, http_pool(self._target, self.address, lambda *_: call))
        return decoder(list[Any])(page.body)

    def _get(self, path: str) -> bytes:
        status, body = get(self._target, self.address._replace(path=self.address.path + path))
        if status != 200:
            raise Failure(f"http_{status}", error_words(body) or f"Status {status} with no reason given")
        return body


def _model_path(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def _refused(url: str, model: str, status: int, body: bytes) -> None:
    if status < 400:
        body = b"Redirects are not followed: put the server's own address in target.url"
    failure = http_failure(status, body, url, model if status != 400 else None)
    if status == 400 and names_unknown_model(failure):
        raise Failure(failures.UNKNOWN_MODEL, failure.message)
    raise failure


class _OutputParameters(msgspec.Struct):
    binary_data_size: int | None = None


class _Output(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] = []
    parameters: _OutputParameters | None = None


class _Inferred(msgspec.Struct):
    outputs: list[_Output] = []
    error: Any = None


class _Generated(msgspec.Struct, gc=False):
    text_output: str | list[str] | None = None
    finish_reason: str | list[str] | None = None
    num_input_tokens: int | None = None
    num_output_tokens: int | list[int] | None = None
    model_name: str | None = None
    error: Any = None


_decode_inferred, _decode_generated = decoder(_Inferred), decoder(_Generated)


class _Infer(Page):
    def __init__(self, answer: NemoAnswer) -> None:
        self._answer = answer

    def document(self, body: bytes, headers: Headers) -> None:
        stated = headers.get(b"inference-header-content-length", b"").strip()
        at = int(stated) if stated.isdigit() and len(stated) < 12 else len(body)
        inferred = _decode_inferred(body[:at])
        if inferred.error:
            raise model_failure(inferred.error)
        outputs = {}
        for output in inferred.outputs:
            size = output.parameters.binary_data_size if output.parameters else None
            content = output.data if size is None else memoryview(body)[at : at + size]
            outputs[output.name] = array(output.datatype, output.shape, content)
            at += size or 0
        self._answer.take(outputs)


class Generate:
    def __init__(self, answer: TextAnswer) -> None:
        self._answer, self.end = answer, answer.end

    def event(self, data: bytes, name: bytes) -> bool:
        if data.strip() in (b"", b"[DONE]"):
            return False
        message = _decode_generated(data)
        if message.error:
            raise model_failure(message.error)
        text, finish, count = message.text_output, message.finish_reason, message.num_output_tokens
        if text is None and finish is None and message.model_name is None:
            raise unexpected(data)
        plain = self._answer.take(_first(text) or "", _first(finish), message.num_input_tokens, _first(count))
        return plain and isinstance(text, str)

    def document(self, body: bytes, headers: Headers) -> None:
        self._answer.reply.streamed = False
        self.event(body, b"")
        self._answer.end()


def _first(output: list[T] | T | None) -> T | None:
    """A tensor of one element comes as a scalar. With several beams, the first counts."""
    return next(iter(output), None) if isinstance(output, list) else output
