"""The models on the simulated Triton: what they take and give, and how Triton describes them."""

from dataclasses import dataclass, field, replace
from functools import cache

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator.apis.triton.tensors import Tensor
from llm_users.simulator.net.channel import Refusal

SERVER = {
    "name": "triton",
    "version": "2.51.0",
    "extensions": ["model_repository", "model_configuration", "binary_tensor_data", "parameters"],
}


@dataclass(frozen=True)
class ModelSpec:
    name: str
    api: str
    backend: str
    max_batch_size: int
    decoupled: bool
    required: dict[str, str]
    optional: dict[str, str]
    outputs: dict[str, str]
    parameters: dict[str, str] = field(default_factory=dict)

    def datatype(self, name: str) -> str | None:
        return self.required.get(name) or self.optional.get(name)

    def shape(self, count: int) -> list[int]:
        """The shape of one request's `count` values."""
        return [1, count] if self.max_batch_size else [count]

    def check(self, tensors: list[Tensor]) -> None:
        """Refuse what Triton itself would, before the model sees it."""
        for tensor in tensors:
            name, shape = tensor.name, tensor.shape
            if (datatype := self.datatype(name)) is None:
                raise Refusal(400, f"unexpected inference input '{name}' for model '{self.name}'")
            if tensor.datatype != datatype:
                raise Refusal(
                    400,
                    f"inference input '{name}' data-type is '{tensor.datatype}', "
                    f"but model '{self.name}' expects '{datatype}'",
                )
            expected = self._full_shape(name)
            if len(shape) != len(expected) or expected[-1] not in (-1, shape[-1]):
                raise Refusal(
                    400,
                    f"unexpected shape for input '{name}' for model '{self.name}'. "
                    f"Expected {expected}, got {shape}",
                )
            if self.max_batch_size and shape[0] != tensors[0].shape[0]:
                raise Refusal(400, f"input '{name}' batch size does not match other inputs for '{self.name}'")
            if self.max_batch_size and shape[0] > self.max_batch_size:
                raise Refusal(
                    400, f"inference request batch-size must be <= {self.max_batch_size} for '{self.name}'"
                )
            tensor.check()
        if missing := sorted(self.required.keys() - {tensor.name for tensor in tensors}):
            raise Refusal(400, f"missing required input(s) {missing} for model '{self.name}'")

    def config(self) -> WireObject:
        def entry(name: str, datatype: str) -> WireObject:
            spelling = "STRING" if datatype == "BYTES" else datatype
            return {"name": name, "data_type": f"TYPE_{spelling}", "dims": self._dims(name)}

        return {
            "name": self.name,
            "platform": "ensemble" if not self.backend else "",
            "backend": self.backend,
            "max_batch_size": self.max_batch_size,
            "input": [entry(*item) | {"optional": item[0] in self.optional} for item in self._inputs()],
            "output": [entry(*item) for item in self.outputs.items()],
            "model_transaction_policy": {"decoupled": self.decoupled},
            "parameters": {key: {"string_value": value} for key, value in self.parameters.items()},
        } | ({} if self.decoupled else {"dynamic_batching": {"max_queue_delay_microseconds": 0}})

    def metadata(self) -> WireObject:
        def entry(name: str, datatype: str) -> WireObject:
            return {"name": name, "datatype": datatype, "shape": self._full_shape(name)}

        return {
            "name": self.name,
            "versions": ["1"],
            "platform": self.backend or "ensemble",
            "inputs": [entry(*item) for item in self._inputs()],
            "outputs": [entry(*item) for item in self.outputs.items()],
        }

    def _inputs(self) -> list[tuple[str, str]]:
        # NeMo declares max_length twice, which has tripped clients up.
        again = [("max_length", "INT64")] if "max_length" in self.optional else []
        return [*self.required.items(), *self.optional.items(), *again]

    def _dims(self, name: str) -> list[int]:
        return [-1] if not self.decoupled or name in self.outputs or name.endswith("_words") else [1]

    def _full_shape(self, name: str) -> list[int]:
        return [-1, *self._dims(name)] if self.max_batch_size else self._dims(name)


def _typed(**names_by_type: str) -> dict[str, str]:
    return {name: datatype for datatype, names in names_by_type.items() for name in names.split()}


@cache
def models(old: bool) -> dict[str, ModelSpec]:
    """By name. Old TensorRT-LLM releases have no input that turns the echo off."""
    hf = ModelSpec(
        "hf",
        "triton-hf",
        "python",
        max_batch_size=8,
        decoupled=False,
        required=_typed(BYTES="prompts"),
        optional=_typed(
            INT64="max_length max_batch_size top_k random_seed",
            FP32="top_p temperature",
            BOOL="output_logits output_scores",
        ),
        outputs=_typed(BYTES="sentences", FP32="logits scores"),
    )
    vllm = ModelSpec(
        "vllm",
        "triton-vllm",
        "vllm",
        max_batch_size=0,
        decoupled=True,
        required=_typed(BYTES="text_input"),
        optional=_typed(
            BYTES="sampling_parameters",
            BOOL="stream exclude_input_in_output return_finish_reason "
            "return_num_input_tokens return_num_output_tokens",
        ),
        outputs=_typed(BYTES="text_output finish_reason", UINT32="num_input_tokens num_output_tokens"),
    )
    ensemble = ModelSpec(
        "ensemble",
        "triton-trtllm",
        "",
        max_batch_size=8,
        decoupled=True,
        required=_typed(BYTES="text_input", INT32="max_tokens"),
        optional=_typed(
            BOOL="stream" if old else "stream exclude_input_in_output",
            FP32="temperature top_p repetition_penalty presence_penalty frequency_penalty",
            INT32=f"top_k end_id pad_id beam_width {'min_length' if old else 'min_tokens'}",
            UINT64="random_seed" if old else "seed",
            BYTES="stop_words bad_words",
        ),
        outputs=_typed(BYTES="text_output"),
    )
    bls = replace(
        ensemble, name="tensorrt_llm_bls", backend="python", parameters={"accumulate_tokens": "true"}
    )
    return {model.name: model for model in (hf, vllm, ensemble, bls)}


def find(name: str, version: str, old: bool) -> ModelSpec:
    if name not in models(old):
        raise Refusal(404, f"Request for unknown model: '{name}' is not found")
    if version not in ("", "1"):
        raise Refusal(404, f"Request for unknown model: '{name}' version {version} is not found")
    return models(old)[name]


def index(old: bool) -> list[dict[str, str]]:
    return [{"name": name, "version": "1", "state": "READY"} for name in models(old)]
