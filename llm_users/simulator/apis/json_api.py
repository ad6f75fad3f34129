"""What the routes of an OpenAI-compatible server share. Errors and model names follow vLLM."""

import itertools
from typing import Annotated, TypeVar

import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator.inference import MODEL_FAILED, Inference
from llm_users.simulator.net.channel import Refusal
from llm_users.simulator.net.http import HttpExchange, event, json_object
from llm_users.simulator.options import Options

DONE = b"data: [DONE]\n\n"
Positive = Annotated[int, msgspec.Meta(ge=1)]

_Body = TypeVar("_Body")
_ERROR_TYPES = {404: "NotFoundError", 429: "RateLimitError", 500: "InternalServerError"}
_numbers = itertools.count(1)


def convert(fields: WireObject, shape: type[_Body]) -> _Body:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise Refusal(400, str(error)) from None


class JsonInference(Inference):
    channel: HttpExchange

    def __init__(self, channel: HttpExchange, options: Options) -> None:
        super().__init__(channel, options)
        self.number = next(_numbers)

    def parse(self, shape: type[_Body], *prompt_keys: str) -> _Body:
        """Read the body. The log's `params` leave out `prompt_keys`, the first of which is its `messages`."""
        self.params = json_object(self.channel.body)
        body = convert(self.params, shape)
        self.messages = self.params.get(prompt_keys[0])
        for key in prompt_keys:
            self.params.pop(key, None)
        return body

    def choose(self, model: str | None) -> None:
        self.model = model or self.model
        if self.options.models and self.model not in self.options.models:
            raise Refusal(404, f"The model `{self.model}` does not exist.")

    def begin(self) -> None:
        if self.streams:
            self.channel.start()

    def keep_alive(self) -> None:
        if self.channel.streaming:
            self.channel.write(b":\n\n")

    def fail(self, status: int, message: str) -> None:
        status = 500 if status == MODEL_FAILED else status
        kind = _ERROR_TYPES.get(status, "BadRequestError")
        error = {"error": {"message": message, "type": kind, "param": None, "code": status}}
        if self.channel.streaming:
            self.channel.end(event(error) + DONE)
        else:
            self.channel.respond_json(error, status)


def model_list(options: Options) -> WireObject:
    facts = {
        "object": "model",
        "created": 0,
        "owned_by": "simulator",
        "max_model_len": options.max_total_tokens,
    }
    return {"object": "list", "data": [{"id": name, **facts} for name in options.models or [options.model]]}
