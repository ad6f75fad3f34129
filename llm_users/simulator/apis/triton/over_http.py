"""Triton over HTTP: `infer` with JSON or binary tensors, `generate`, and `generate_stream`."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator.apis.triton import models, tensors
from llm_users.simulator.apis.triton.backends import TritonInference
from llm_users.simulator.apis.triton.tensors import Tensor
from llm_users.simulator.inference import MODEL_FAILED
from llm_users.simulator.net.channel import Refusal
from llm_users.simulator.net.http import HttpExchange, event, json_object
from llm_users.simulator.options import Options

EVENTS = b"content-type: text/event-stream; charset=utf-8\r\n"
HEADER_LENGTH = b"inference-header-content-length"

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(\w+))?")


class ModelPath(NamedTuple):
    name: str
    version: str
    action: str


def model_path(path: str) -> ModelPath | None:
    match = _MODEL_PATH.fullmatch(path)
    return ModelPath(*map(unquote, match.groups(""))) if match else None


class _Output(msgspec.Struct):
    name: str
    parameters: WireObject = {}


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] = []
    parameters: dict[str, int] = {}


class _Body(msgspec.Struct):
    inputs: list[_Input]
    id: str = ""
    outputs: list[_Output] = []
    parameters: WireObject = {}


class _OverHttp(TritonInference):
    channel: HttpExchange

    def __init__(self, channel: HttpExchange, options: Options, path: ModelPath) -> None:
        super().__init__(channel, options)
        self._path = path

    def encode(self, outputs: list[Tensor]) -> bytes:
        return event(self._flat(outputs))

    def send(self, response: bytes) -> None:
        # Triton holds the headers back until the first response.
        if self.channel.streaming:
            self.channel.write(response)
        else:
            self.channel.start(EVENTS, response)

    def send_error(self, status: int, message: str) -> None:
        if self.channel.streaming:
            self.channel.end(event({"error": message}))
        elif status == MODEL_FAILED and self._path.action == "generate_stream":
            self.channel.respond(400, event({"error": message}), EVENTS)
        else:
            self.channel.respond_json({"error": message}, 400 if status == MODEL_FAILED else status)

    def _flat(self, outputs: list[Tensor]) -> WireObject:
        values = {
            tensor.name: tensor.values[0] if len(tensor.values) == 1 else tensor.values for tensor in outputs
        }
        return {"model_name": self.model, "model_version": "1", **dict(sorted(values.items()))}


class Infer(_OverHttp):
    def read(self) -> None:
        self.choose(self._path.name, self._path.version)
        if self.spec.decoupled:
            raise Refusal(501, "HTTP end point doesn't support models with decoupled transaction policy")
        raw = self.channel.body
        try:
            offset = int(self.channel.headers.get(HEADER_LENGTH, len(raw)))
            self._body = body = msgspec.convert(json_object(raw[:offset]), _Body)
        except (ValueError, msgspec.ValidationError) as error:
            raise Refusal(400, f"failed to parse the request: {error}") from None
        inputs = []
        for item in body.inputs:
            if size := item.parameters.get("binary_data_size"):
                inputs.append(
                    tensors.unpack(item.name, item.datatype, item.shape, raw[offset : offset + size])
                )
                offset += size
            else:
                values = [value for row in item.data for value in (row if isinstance(row, list) else [row])]
                inputs.append(Tensor(item.name, item.datatype, item.shape, values))
        if offset != len(raw):
            raise Refusal(400, f"the inputs take {offset} bytes, but the request has {len(raw)}")
        self.accept(inputs, body.parameters, [output.name for output in body.outputs])

    def send_last(self, outputs: list[Tensor]) -> None:
        body = self._body
        by_default = body.parameters.get("binary_data_output", False)
        binary = {output.name: output.parameters.get("binary_data", by_default) for output in body.outputs}
        entries, blobs = [], []
        for tensor in outputs:
            entry: WireObject = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            if binary.get(tensor.name, by_default):
                blobs.append(tensor.pack())
                entry["parameters"] = {"binary_data_size": len(blobs[-1])}
            else:
                entry["data"] = tensor.values
            entries.append(entry)
        reply = ({"id": body.id} if body.id else {}) | self._flat([]) | {"outputs": entries}
        if not blobs:
            self.channel.respond_json(reply)
            return
        head = msgspec.json.encode(reply)
        headers = b"content-type: application/octet-stream\r\n%b: %d\r\n" % (HEADER_LENGTH, len(head))
        self.channel.respond(200, head + b"".join(blobs), headers)


class Generate(_OverHttp):
    def read(self) -> None:
        self.choose(self._path.name, self._path.version)
        fields = json_object(self.channel.body)
        nested = fields.pop("parameters", {})
        if not isinstance(nested, dict):
            raise Refusal(400, "Expected JSON object for keyword: 'parameters'")
        inputs, parameters = [], {}
        for name, value in (fields | nested).items():
            if datatype := self.spec.datatype(name):
                values = value if isinstance(value, list) else [value]
                inputs.append(Tensor(name, datatype, self.spec.shape(len(values)), values))
            elif isinstance(value, str | int | float):
                parameters[name] = value
            else:
                raise Refusal(
                    400, f"parameter '{name}' has invalid type. It should be a number, bool or string."
                )
        self.accept(inputs, parameters, [])
        if self.streams and self._path.action == "generate":
            if self.length > 1:
                raise Refusal(
                    200, "generate expects model to produce exactly 1 response, use generate stream"
                )
            self.streams = False

    def send_last(self, outputs: list[Tensor]) -> None:
        if self._path.action == "generate":
            self.channel.respond_json(self._flat(outputs))
        else:
            self.channel.end(self.encode(outputs), EVENTS)


ACTIONS: dict[str, type[Infer | Generate]] = {
    "infer": Infer,
    "generate": Generate,
    "generate_stream": Generate,
}


def describe(exchange: HttpExchange, path: ModelPath, options: Options) -> None:
    """A model's metadata, config or readiness."""
    try:
        model = models.find(path.name, path.version, options.echo)
    except Refusal as refusal:
        raise Refusal(400 if path.action == "ready" else refusal.status, refusal.message) from None
    if path.action == "ready":
        exchange.respond(200, headers=b"")
    else:
        exchange.respond_json(model.config() if path.action == "config" else model.metadata())
