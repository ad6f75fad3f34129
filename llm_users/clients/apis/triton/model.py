"""A model's config, and the input tensors that it calls for."""

import difflib
import struct
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_users.clients import failures
from llm_users.clients.failures import Failure
from llm_users.datatypes.untyped import WireObject

NUMBERS = {
    "BOOL": "?", "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "UINT8": "B", "UINT16": "H",
    "UINT32": "I", "UINT64": "Q", "FP16": "e", "FP32": "f", "FP64": "d",
}  # fmt: skip
"""Triton's types other than BYTES, as `struct` and numpy spell them."""

_SPELLINGS = {
    "stream": "streaming",
    "exclude_input_in_output": "sampling_param_exclude_input_from_output",
    "seed": "random_seed",
    "random_seed": "seed",
    "min_tokens": "min_length",
    "min_length": "min_tokens",
}
_BY_VALUE = {bool: "BOOL", int: "INT32", float: "FP32"}


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any]

    def raw(self) -> bytes:
        if self.datatype != "BYTES":
            return struct.pack(f"<{len(self.data)}{NUMBERS[self.datatype]}", *self.data)
        encoded = (value.encode(errors="replace") for value in self.data)
        return b"".join(len(value).to_bytes(4, "little") + value for value in encoded)

    def as_array(self) -> NDArray[Any]:
        values = [each.encode(errors="replace") if isinstance(each, str) else each for each in self.data]
        return np.array(values, NUMBERS.get(self.datatype, "O")).reshape(self.shape)


class Input(msgspec.Struct):
    name: str
    data_type: str = "TYPE_STRING"
    dims: tuple[int, ...] = (1,)
    optional: bool = False


class Policy(msgspec.Struct):
    decoupled: bool = False


class Parameter(msgspec.Struct):
    string_value: str = ""


class ModelConfig(msgspec.Struct):
    """The part of Triton's own that matters here."""

    input: list[Input] = []
    max_batch_size: int = 0
    model_transaction_policy: Policy = msgspec.field(default_factory=Policy)
    parameters: dict[str, Parameter] = {}


class Model:
    def __init__(self, name: str, config: ModelConfig, assumed: bool = False) -> None:
        self.name, self.assumed = name, assumed
        self.inputs = {entry.name: entry for entry in config.input}  # NeMo lists max_length twice.
        self.batched = config.max_batch_size > 0
        self.decoupled = config.model_transaction_policy.decoupled
        flag = config.parameters.get("accumulate_tokens", Parameter()).string_value.lower()
        self.accumulates = flag in ("true", "yes", "1", "t") or "sampling_param_max_tokens" in self.inputs
        """Each response holds all the text so far, as with TensorRT-LLM's llmapi model, or BLS if told to."""

    def spelling(self, name: str) -> str:
        """What this model calls an input. The names differ between TensorRT-LLM's releases and models."""
        spellings = (f"sampling_param_{name}", name, _SPELLINGS.get(name, name))
        return next((spelling for spelling in spellings if spelling in self.inputs), name)

    def tensor(self, name: str, value: Any) -> Tensor:
        """`value`, which may be a list, with the type and shape of the input. Raises Failure."""
        shape, values = [], [value]
        while values and all(isinstance(row, list | tuple) and len(row) == len(values[0]) for row in values):
            shape.append(len(values[0]))
            values = [each for row in values for each in row]
        entry = self.inputs.get(name)
        if entry is None and not self.assumed:
            near = difflib.get_close_matches(name, self.inputs, 1)
            advice = f"Did you mean {near[0]}?" if near else f"It has: {', '.join(self.inputs)}"
            raise _invalid(f"The model {self.name} has no input called {name}. {advice}")
        entry = entry or Input(name, _BY_VALUE.get(type(next(iter(values), "")), "STRING"))
        datatype = entry.data_type.removeprefix("TYPE_").replace("STRING", "BYTES")
        rank = len(entry.dims) + self.batched
        tensor = Tensor(name, datatype, [1] * (rank - len(shape)) + shape, values)
        if len(shape) > rank or not _fits(tensor):
            raise _invalid(f"The input {name} of the model {self.name} is {datatype}: not {value!r:.60}")
        return tensor

    def tensors(self, fields: WireObject) -> list[Tensor]:
        return [self.tensor(name, value) for name, value in fields.items()]


def _fits(tensor: Tensor) -> bool:
    if tensor.datatype == "BYTES":
        return all(isinstance(value, str) for value in tensor.data)
    try:
        tensor.raw()
    except (KeyError, struct.error, OverflowError):
        return False
    return all(isinstance(value, bool) == (tensor.datatype == "BOOL") for value in tensor.data)


def _invalid(words: str) -> Failure:
    return Failure(failures.INVALID_REQUEST, words)
