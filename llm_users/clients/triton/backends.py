"""What each backend is sent for a Request, whichever way it travels."""

import json
from typing import Any, NamedTuple

from llm_users.clients import failures
from llm_users.clients.api import overlay, prompt_text
from llm_users.clients.failures import Failure
from llm_users.clients.reply import Reply
from llm_users.clients.triton.answers import NemoAnswer, TextAnswer
from llm_users.clients.triton.model import Model, Tensor
from llm_users.config import Target
from llm_users.request import Request

_EXTRAS = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
_TRTLLM_MAX_TOKENS = 256
"""TensorRT-LLM has no default of its own."""
_TRTLLM_SPELLINGS = {
    "stream": "streaming",
    "exclude_input_in_output": "sampling_param_exclude_input_from_output",
    "seed": "random_seed",
    "random_seed": "seed",
    "min_tokens": "min_length",
    "min_length": "min_tokens",
}


class Inference(NamedTuple):
    model: str
    inputs: list[Tensor]
    answer: NemoAnswer | TextAnswer
    decoupled: bool = False


def inference(target: Target, model: Model, request: Request, reply: Reply) -> Inference:
    """Raises Failure for params that the model cannot take."""
    name, prompt = request.model or model.name, prompt_text(request)
    params = target.params | request.params
    if target.api == "triton-hf":
        fields = overlay({"prompts": prompt, "max_length": request.max_tokens}, params)
        if request.probe:
            fields["max_length"] = 1
        return Inference(name, model.tensors(fields), NemoAnswer(reply, prompt, fields.get("max_length")))
    fields = (_vllm if target.api == "triton-vllm" else _trtllm)(target, model, request, params)
    fields = overlay({"text_input": prompt}, fields)
    excluded = fields.get(trtllm_name(model, "exclude_input_in_output")) is True
    answer = TextAnswer(reply, prompt, excluded, target.stream, model.accumulates)
    return Inference(name, model.tensors(fields), answer, model.decoupled)


def serves(api: str, model: Model) -> bool:
    """Whether the model's inputs are those of this API."""
    if api == "triton-hf":
        return "prompts" in model.inputs
    mark = "sampling_parameters" if api == "triton-vllm" else trtllm_name(model, "max_tokens")
    return "text_input" in model.inputs and mark in model.inputs


def can_ignore_eos(api: str, model: Model) -> bool:
    return api == "triton-vllm" or (api == "triton-trtllm" and bool(_full_length(model, 1)))


def trtllm_name(model: Model, name: str) -> str:
    """What this model calls an input. The names differ between TensorRT-LLM's releases and models."""
    spellings = (f"sampling_param_{name}", name, _TRTLLM_SPELLINGS.get(name, name))
    return next((spelling for spelling in spellings if spelling in model.inputs), name)


def _switches(target: Target, model: Model) -> dict[str, Any]:
    wanted = {"stream": target.stream, "exclude_input_in_output": True} | dict.fromkeys(_EXTRAS, True)
    named = {trtllm_name(model, name): value for name, value in wanted.items()}
    return {name: value for name, value in named.items() if name in model.inputs}


def _vllm(target: Target, model: Model, request: Request, params: dict[str, Any]) -> dict[str, Any]:
    """A param that is one of the model's inputs goes as that; the others are vLLM's sampling fields."""
    given = params.pop("sampling_parameters", None) or {}
    try:
        given = dict(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, TypeError):
        raise Failure(failures.INVALID_REQUEST, "sampling_parameters must map names to values") from None
    inputs = {name: params.pop(name) for name in list(params) if name in model.inputs or name in _EXTRAS}
    ours = {"max_tokens": request.max_tokens, "ignore_eos": target.ignore_eos or None}
    sampling = overlay(ours, given, params, {"max_tokens": 1} if request.probe else {})
    return _switches(target, model) | {"sampling_parameters": json.dumps(sampling)} | inputs


def _trtllm(target: Target, model: Model, request: Request, params: dict[str, Any]) -> dict[str, Any]:
    limit = 1 if request.probe else params.get("max_tokens") or request.max_tokens or _TRTLLM_MAX_TOKENS
    fields = {trtllm_name(model, name): value for name, value in (params | {"max_tokens": limit}).items()}
    return _switches(target, model) | (_full_length(model, limit) if target.ignore_eos else {}) | fields


def _full_length(model: Model, limit: int) -> dict[str, Any]:
    for name, value in (("ignore_eos", True), ("min_tokens", limit)):
        if (spelling := trtllm_name(model, name)) in model.inputs:
            return {spelling: value}
    return {}
