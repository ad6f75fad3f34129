"""Triton's gRPC API: ModelStreamInfer for a decoupled model, and ModelInfer for the others."""

from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError

from llm_users.clients import failures
from llm_users.clients.apis.triton.answers import NemoAnswer, TextAnswer, array, model_failure, strings
from llm_users.clients.apis.triton.backends import Plan
from llm_users.clients.apis.triton.protos import protos
from llm_users.clients.failures import Failure
from llm_users.clients.inspection import ask_once
from llm_users.clients.net.address import Address
from llm_users.clients.net.grpc import grpc_pool
from llm_users.clients.reply import Reply, Transport
from llm_users.clients.wire.grpc import Call, Templates
from llm_users.config import Target
from llm_users.datatypes.request import Request
from llm_users.limits import EVENT_BYTES, REPLY_BYTES

_SERVICE = "/inference.GRPCInferenceService/"


class GrpcEndpoint:
    """Like HttpEndpoint, and it answers in the same shapes."""

    def __init__(self, target: Target, address: Address) -> None:
        self._target, self.address = target, address

    def transport(self, plan: Plan) -> Transport:
        def prepare(request: Request, reply: Reply) -> tuple[str, list[Any], "Responses"]:
            model, inputs, answer, decoupled, _ = plan(request, reply)
            return model, inputs, Responses(answer, decoupled)

        if self._target.client == "stock":
            from llm_users.clients.vendor.triton import TritonClients

            return TritonClients(self._target, self.address, prepare, model_failure)
        templates: Templates = {}

        def call(request: Request, reply: Reply) -> Call:
            model, inputs, responses = prepare(request, reply)
            message = protos.ModelInferRequest(model_name=model)
            for tensor in inputs:
                message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
                message.raw_input_contents.append(tensor.raw())
            if responses.decoupled:
                # Else a backend that ends with no data leaves us guessing whether more will come.
                message.parameters["triton_enable_empty_final_response"].bool_param = True
            method = "ModelStreamInfer" if responses.decoupled else "ModelInfer"
            limit = EVENT_BYTES if reply.streamed else REPLY_BYTES
            return Call(_SERVICE + method, message.SerializeToString(), responses, limit, templates)

        return grpc_pool(self._target, self.address, call)

    def is_ready(self, model: str | None) -> bool:
        response = self._ask("ServerReady") if model is None else self._ask("ModelReady", name=model)
        return bool(response.get("ready"))

    def config(self, model: str) -> Any:
        return self._ask("ModelConfig", name=model).get("config", {})

    def index(self) -> Any:
        return self._ask("RepositoryIndex").get("models", [])

    def _ask(self, method: str, **fields: Any) -> Any:
        parser, question = _Unary(), getattr(protos, f"{method}Request")(**fields)
        call = Call(_SERVICE + method, question.SerializeToString(), parser)
        ask_once(self._target, grpc_pool(self._target, self.address, lambda *_: call))
        response = _decode(getattr(protos, f"{method}Response"), parser.data or b"")
        return MessageToDict(response, preserving_proto_field_name=True)


def _decode(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeError):
        raise Failure(failures.BAD_REPLY, f"Not a message that Triton sends: {data[:60]!r}") from None


class _Unary:
    data: bytes | None = None

    def message(self, data: bytes) -> None:
        self.data = data

    def end(self) -> None:
        if self.data is None:
            raise Failure(failures.EMPTY_REPLY, "The call ended with status OK and no reply")


class Responses:
    """Reads the responses to one inference into its answer."""

    def __init__(self, answer: NemoAnswer | TextAnswer, decoupled: bool) -> None:
        self._answer, self.decoupled = answer, decoupled
        self._response: Any = None

    def message(self, data: bytes) -> bytes | None:
        if not self.decoupled:
            return self.take(_decode(protos.ModelInferResponse, data))
        wrapped = _decode(protos.ModelStreamInferResponse, data)
        if wrapped.error_message:
            raise model_failure(wrapped.error_message)
        return self.take(wrapped.infer_response)

    def take(self, response: Any) -> bytes | None:
        """Gives the text of a plain token."""
        answer = self._answer
        if not (self.decoupled and isinstance(answer, TextAnswer)):
            self._response = response  # It counts only if the status that follows is OK.
            return None
        plain = _read_text(answer, response)
        final = response.parameters.get("triton_final_response")
        if final is not None and final.bool_param:
            answer.end()
        return plain

    def end(self) -> None:
        answer, response = self._answer, self._response
        if isinstance(answer, TextAnswer):
            if response is not None:
                _read_text(answer, response)
            answer.end()
        elif response is None:
            raise Failure(failures.EMPTY_REPLY, "The call ended with status OK and no reply")
        else:
            contents = response.raw_output_contents or map(_values, response.outputs)
            pairs = zip(response.outputs, contents, strict=False)
            answer.take({each.name: array(each.datatype, list(each.shape), data) for each, data in pairs})


def _read_text(answer: TextAnswer, response: Any) -> bytes | None:
    """Gives the text of a plain token. With several beams, the first counts."""
    text, finish, inputs, outputs = "", None, None, None
    contents = response.raw_output_contents or map(_first_as_raw, response.outputs)
    for tensor, raw in zip(response.outputs, contents, strict=False):
        name = tensor.name
        if not raw:
            continue
        if name == "text_output":
            text = strings(raw)[0]
        elif name == "finish_reason":
            finish = strings(raw)[0]
        elif name == "num_output_tokens":
            outputs = int.from_bytes(raw[:4], "little")
        elif name == "num_input_tokens":
            inputs = int.from_bytes(raw[:4], "little")
    return text.encode() if answer.take(text, finish, inputs, outputs) else None


def _values(tensor: Any) -> list[Any]:
    """Triton sends raw bytes, but the protocol allows typed values, and other servers send those."""
    values = [value for _, field in tensor.contents.ListFields() for value in field]
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]


def _first_as_raw(tensor: Any) -> bytes:
    for value in _values(tensor):
        if isinstance(value, str):
            return len(value.encode()).to_bytes(4, "little") + value.encode()
        if isinstance(value, int) and value >= 0:
            return value.to_bytes(8, "little")
    return b""
