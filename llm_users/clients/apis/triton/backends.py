"""What each backend is sent for a Request, whichever way it travels."""

import json
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from llm_users.clients import failures
from llm_users.clients.api import Destination, ServerInfo
from llm_users.clients.apis.triton.answers import NemoAnswer, TextAnswer
from llm_users.clients.apis.triton.model import Input, Model, ModelConfig, Policy, Tensor
from llm_users.clients.failures import Failure
from llm_users.clients.json_codec import overlay
from llm_users.clients.reply import Reply
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError

_EXTRAS = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
_TRTLLM_MAX_TOKENS = 256
"""TensorRT-LLM has no default of its own."""


class Inference(NamedTuple):
    model: str
    inputs: list[Tensor]
    answer: NemoAnswer | TextAnswer
    decoupled: bool = False
    path: str = ""
    """An HTTP route in place of Triton's own."""


Plan = Callable[[Request, Reply], Inference]


class Backend(NamedTuple):
    api: str
    key_inputs: tuple[str, ...]
    """The inputs that identify a model of this backend."""
    usual: ModelConfig
    """The inputs that all its releases have. Assumed where the server does not show a model's config."""
    fields: Callable[[Model, Destination, Request], WireObject]

    def serves(self, model: Model) -> bool:
        return all(model.spelling(name) in model.inputs for name in self.key_inputs)

    def model(self, name: str, config: ModelConfig | None) -> Model:
        return Model(name, config or self.usual, assumed=config is None)

    def model_of(self, server: ServerInfo, name: str | None = None) -> Model:
        if (name := server.model or name) is None:
            raise InputError("Triton needs the model's name. Set target.model.", key="target.model")
        return self.model(name, msgspec.convert(server.details.get("config"), ModelConfig | None))


def inference(backend: Backend, model: Model, to: Destination, request: Request, reply: Reply) -> Inference:
    """Raises Failure for params that the model cannot take."""
    prompt = request.as_text()
    fields = overlay({backend.key_inputs[0]: prompt}, backend.fields(model, to, request))
    reply.streamed = backend is not NEMO and to.target.stream
    answer: NemoAnswer | TextAnswer
    if backend is NEMO:
        answer = NemoAnswer(reply, prompt, fields.get("max_length"))
    else:
        excluded = fields.get(model.spelling("exclude_input_in_output")) is True
        answer = TextAnswer(reply, prompt, excluded, model.accumulates)
    decoupled, path = model.decoupled and backend is not NEMO, to.path if to.target.path else ""
    return Inference(request.model or model.name, model.tensors(fields), answer, decoupled, path)


def full_length(model: Model, limit: int) -> WireObject:
    """The input that makes a TensorRT-LLM model write to its limit, if it has one."""
    for name, value in (("ignore_eos", True), ("min_tokens", limit)):
        if model.spelling(name) in model.inputs:
            return {model.spelling(name): value}
    return {}


def _switches(model: Model, streams: bool) -> WireObject:
    wanted = {"stream": streams, "exclude_input_in_output": True} | dict.fromkeys(_EXTRAS, True)
    named = {model.spelling(name): value for name, value in wanted.items()}
    return {name: value for name, value in named.items() if name in model.inputs}


def _nemo(model: Model, to: Destination, request: Request) -> WireObject:
    fields = {"max_length": request.max_tokens} | to.params_of(request)
    return fields | {"max_length": 1} if request.probe else fields


def _vllm(model: Model, to: Destination, request: Request) -> WireObject:
    """A param that is one of the model's inputs goes as that; the others are vLLM's sampling fields."""
    params = dict(to.params_of(request))
    given = params.pop("sampling_parameters", None) or {}
    try:
        given = dict(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, TypeError):
        raise Failure(failures.INVALID_REQUEST, "sampling_parameters must map names to values") from None
    inputs = {name: params.pop(name) for name in list(params) if name in model.inputs or name in _EXTRAS}
    ours = {"max_tokens": request.max_tokens, "ignore_eos": to.target.ignore_eos or None}
    sampling = overlay(ours, given, params, {"max_tokens": 1} if request.probe else {})
    return _switches(model, to.target.stream) | {"sampling_parameters": json.dumps(sampling)} | inputs


def _trtllm(model: Model, to: Destination, request: Request) -> WireObject:
    params = to.params_of(request)
    limit = 1 if request.probe else params.get("max_tokens") or request.max_tokens or _TRTLLM_MAX_TOKENS
    fields = {model.spelling(name): value for name, value in (params | {"max_tokens": limit}).items()}
    forced = full_length(model, limit) if to.target.ignore_eos else {}
    return _switches(model, to.target.stream) | forced | fields


def _usual(*, batched: bool, decoupled: bool, **names_by_type: str) -> ModelConfig:
    typed = ((name, kind) for kind, names in names_by_type.items() for name in names.split())
    return ModelConfig([Input(name, kind, optional=True) for name, kind in typed], batched, Policy(decoupled))


NEMO = Backend(
    "triton-hf",
    ("prompts",),
    _usual(
        batched=True,
        decoupled=False,
        STRING="prompts",
        INT64="max_length top_k random_seed",
        FP32="temperature top_p",
        BOOL="output_logits output_scores",
    ),
    _nemo,
)
VLLM = Backend(
    "triton-vllm",
    ("text_input", "sampling_parameters"),
    _usual(
        batched=False,
        decoupled=True,
        STRING="text_input sampling_parameters",
        BOOL="stream exclude_input_in_output",
    ),
    _vllm,
)
TRTLLM = Backend(
    "triton-trtllm",
    ("text_input", "max_tokens"),
    _usual(
        batched=True,
        decoupled=True,
        STRING="text_input stop_words bad_words",
        INT32="max_tokens top_k end_id pad_id beam_width",
        FP32="temperature top_p repetition_penalty presence_penalty frequency_penalty",
        BOOL="stream",
    ),
    _trtllm,
)
