"""Triton's gRPC service. Importing this brings in protobuf, so the server waits for a first call."""

from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator.apis.triton import models, tensors
from llm_users.simulator.apis.triton.backends import TritonInference
from llm_users.simulator.apis.triton.tensors import Tensor
from llm_users.simulator.engine import Engine
from llm_users.simulator.net.channel import Refusal
from llm_users.simulator.net.http2 import GrpcRequest, Status
from llm_users.simulator.options import Options

SERVICE = "/inference.GRPCInferenceService/"

_STATUSES = {
    400: Status.INVALID_ARGUMENT,
    404: Status.NOT_FOUND,
    501: Status.UNIMPLEMENTED,
    503: Status.UNAVAILABLE,
}


def _parse(method: str, body: bytes) -> Any:
    try:
        return getattr(service_pb2, f"{method}Request").FromString(body)
    except DecodeError:
        raise Refusal(400, f"failed to parse the message as {method}Request") from None


def _values(message: Any) -> list[Any]:
    """What the one field that is set holds, in a parameter or a tensor's typed contents."""
    return [value for _, value in message.ListFields()]


class GrpcInfer(TritonInference):
    """`ModelInfer`, and each request of a `ModelStreamInfer`."""

    channel: GrpcRequest

    def __init__(self, channel: GrpcRequest, options: Options, in_stream: bool) -> None:
        super().__init__(channel, options)
        self._in_stream = in_stream
        self._id = ""

    def read(self) -> None:
        asked = _parse("ModelInfer", self.channel.body)
        self._id = asked.id
        self.choose(asked.model_name, asked.model_version)
        if self.spec.decoupled and not self._in_stream:
            raise Refusal(501, "ModelInfer RPC doesn't support models with decoupled transaction policy")
        raws = asked.raw_input_contents
        if raws and len(raws) != len(asked.inputs):
            raise Refusal(400, f"expected {len(asked.inputs)} raw input contents, got {len(raws)}")
        inputs = []
        for number, item in enumerate(asked.inputs):
            if raws:
                inputs.append(tensors.unpack(item.name, item.datatype, list(item.shape), raws[number]))
            else:
                values = [
                    value.decode(errors="replace") if isinstance(value, bytes) else value
                    for field in _values(item.contents)
                    for value in field
                ]
                inputs.append(Tensor(item.name, item.datatype, list(item.shape), values))
        parameters = {name: value for name, item in asked.parameters.items() for value in _values(item)}
        self._empty_final = parameters.pop("triton_enable_empty_final_response", False)
        self.accept(inputs, parameters, [output.name for output in asked.outputs])

    def encode(self, outputs: list[Tensor], final: bool = False) -> bytes:
        wrapper = service_pb2.ModelStreamInferResponse()
        response = wrapper.infer_response
        response.model_name, response.model_version, response.id = self.model, "1", self._id
        for tensor in outputs:
            response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            response.raw_output_contents.append(tensor.pack())
        if self._in_stream:
            response.parameters["triton_final_response"].bool_param = final
        encoded: bytes = (wrapper if self._in_stream else response).SerializeToString()
        return encoded

    def send(self, response: bytes) -> None:
        self.channel.call.send(response)

    def send_last(self, outputs: list[Tensor]) -> None:
        # A BLS model ends with a response of its own, which Triton passes on only if asked to.
        ends_apart = self.model == "tensorrt_llm_bls"
        self.send(self.encode(outputs, final=not ends_apart))
        if ends_apart and self._empty_final:
            self.send(self.encode([], final=True))
        self.channel.answered()

    def send_error(self, status: int, message: str) -> None:
        as_status = status != 404 and self.channel.call.headers.get(b"triton_grpc_error") == b"true"
        if as_status or not self._in_stream:
            self.channel.end_call(_STATUSES.get(status, Status.INTERNAL), message)
            return
        wrapper = service_pb2.ModelStreamInferResponse(error_message=message)
        wrapper.infer_response.id = self._id
        if status not in _STATUSES:
            wrapper.infer_response.parameters["triton_final_response"].bool_param = True
        self.send(wrapper.SerializeToString())
        self.channel.answered()


def handle(engine: Engine, message: GrpcRequest) -> None:
    method = message.call.path.removeprefix(SERVICE)
    if method in ("ModelInfer", "ModelStreamInfer"):
        engine.submit(GrpcInfer(message, engine.options, in_stream=method == "ModelStreamInfer"))
    elif engine.starting:
        message.reject(503)
    else:
        try:
            facts = _describe(method, message.body, engine.options.echo)
        except Refusal as refusal:
            message.end_call(_STATUSES[refusal.status], refusal.message)
        else:
            message.call.send(
                ParseDict(facts, getattr(service_pb2, f"{method}Response")()).SerializeToString()
            )
            message.answered()


def _describe(method: str, body: bytes, old: bool) -> WireObject:
    match method:
        case "ServerLive":
            return {"live": True}
        case "ServerReady":
            return {"ready": True}
        case "ServerMetadata":
            return models.SERVER
        case "RepositoryIndex":
            return {"models": models.index(old)}
        case "ModelReady":
            asked = _parse(method, body)
            return {"ready": asked.name in models.models(old) and asked.version in ("", "1")}
        case "ModelMetadata" | "ModelConfig":
            asked = _parse(method, body)
            model = models.find(asked.name, asked.version, old)
            return {"config": model.config()} if method == "ModelConfig" else model.metadata()
    raise Refusal(501, f"The simulator has no method {method}")
