"""Anthropic's Messages."""

from typing import Literal

import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator import media
from llm_users.simulator.apis.chat import ChatInference, Content, Function, Section, Turn, as_json
from llm_users.simulator.apis.json_api import Positive
from llm_users.simulator.inference import MODEL_FAILED
from llm_users.simulator.net.channel import Refusal
from llm_users.simulator.net.http import named_event

_REASONS = {
    "length": "max_tokens",
    "eos_token": "end_turn",
    "stop_sequence": "stop_sequence",
    "tool_call": "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERRORS = {
    400: (400, "invalid_request_error"),
    404: (404, "not_found_error"),
    429: (529, "overloaded_error"),
    MODEL_FAILED: (500, "api_error"),
}
_SIGNATURE = "simulated"


class _Source(msgspec.Struct):
    url: str = ""
    data: str = ""


class _Block(msgspec.Struct):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    source: _Source | None = None
    input: WireObject | None = None
    content: "str | list[_Block]" = ""


def _read(said: str | list[_Block]) -> Content:
    if isinstance(said, str):
        return [said]
    content: Content = []
    for block in said:
        if block.source:
            content.append(media.image(block.source.url or block.source.data))
        elif block.input is not None:
            content.append(as_json(block.input))
        else:
            content += _read(block.text or block.content)
    return content


class _Message(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: str | list[_Block]

    def turns(self) -> list[Turn]:
        if isinstance(self.content, str):
            return [Turn(self.role, [self.content])]
        return [Turn("tool" if b.type == "tool_result" else self.role, _read([b])) for b in self.content]


class _Tool(msgspec.Struct):
    name: str
    input_schema: WireObject
    description: str | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None


class _Body(msgspec.Struct):
    messages: list[_Message]
    max_tokens: Positive
    model: str | None = None
    system: str | list[_Block] = ""
    stop_sequences: list[str] = []
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)


class Messages(ChatInference):
    api = "anthropic-messages"

    def read(self) -> None:
        body = self.parse(_Body, "messages", "system")
        self.streams = body.stream
        self.choose(body.model)
        if not body.messages or not all(message.content for message in body.messages):
            raise Refusal(400, "messages: at least one is required, and each must have content")
        turns = [Turn("system", _read(body.system))] if body.system else []
        turns += [turn for message in body.messages for turn in message.turns()]
        tools = [Function(tool.name, tool.description, tool.input_schema) for tool in body.tools]
        self.accept(turns, tools, body.tool_choice.type, body.tool_choice.name)
        self.plan_reply(body.max_tokens, body.stop_sequences, reasons=True)
        self._stops = body.stop_sequences

    def opening(self, section: Section) -> bytes:
        start = b"" if section.place else named_event("message_start", message=self._message(0))
        block = self._block(section, "")
        return start + named_event("content_block_start", index=section.place, content_block=block)

    def delta(self, section: Section, text: str) -> bytes:
        kind, field = _DELTAS[section.kind]
        return named_event("content_block_delta", index=section.place, delta={"type": kind, field: text})

    def closing(self, section: Section) -> bytes:
        stop = named_event("content_block_stop", index=section.place)
        if section.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return named_event("content_block_delta", index=section.place, delta=signature) + stop

    def finish(self) -> None:
        answer = self.whole(self.sections[-1]) if self.finish_reason == "stop_sequence" else ""
        ending = {
            "stop_reason": _REASONS[self.finish_reason],
            "stop_sequence": next((stop for stop in self._stops if stop and stop in answer), None),
        }
        message = self._message(self.length)
        if self.streams:
            end = named_event("message_delta", delta=ending, usage=message["usage"])
            self.channel.end(self.events(self.length - 1) + end + named_event("message_stop"))
        else:
            content = [self._block(section, self.whole(section)) for section in self.sections]
            self.channel.respond_json(message | ending | {"content": content})

    def keep_alive(self) -> None:
        if self.streams:
            self.channel.write(named_event("ping"))

    def fail(self, status: int, message: str) -> None:
        status, kind = _ERRORS[status]
        error = {"type": kind, "message": message}
        if self.channel.streaming:
            self.channel.end(named_event("error", error=error))
        else:
            self.channel.respond_json({"type": "error", "error": error}, status)

    def _block(self, section: Section, text: str) -> WireObject:
        if self.tool and section.kind == "call":
            arguments = msgspec.Raw(text or "{}")
            return {"type": "tool_use", "id": self.call_id, "name": self.tool.name, "input": arguments}
        if section.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        return {"type": "text", "text": text}

    def _message(self, output_tokens: int) -> WireObject:
        usage: WireObject = {
            "input_tokens": self.input_tokens - self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": output_tokens,
        }
        if output_tokens and self.reasoning_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": self.reasoning_tokens}
        return {
            "id": f"msg_{self.number}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
