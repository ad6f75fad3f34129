"""OpenAI's Responses, with vLLM's events. Nothing is stored between requests."""

import re
from itertools import count
from time import time
from typing import Any, Literal

import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator import media
from llm_users.simulator.apis.chat import ChatInference, Function, Section, Turn
from llm_users.simulator.apis.json_api import Positive
from llm_users.simulator.net.channel import Refusal
from llm_users.simulator.net.http import named_event

_EVENT_END = re.compile(rb"\}\n\n")
_EVENT_NAMES = {"reasoning": "reasoning_text", "answer": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "answer": "msg", "call": "fc"}


class _Audio(msgspec.Struct):
    data: str


class _Part(msgspec.Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "input_image", "input_audio"]
    text: str = ""
    image_url: str = ""
    input_audio: _Audio | None = None

    def read(self) -> str | media.Attachment:
        if self.input_audio:
            return media.audio(media.decode(self.input_audio.data))
        return media.image(self.image_url) if self.type == "input_image" else self.text


class _Item(msgspec.Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: str | list[_Part] | None = None
    arguments: str = ""
    output: str | list[_Part] = ""

    def turn(self) -> Turn:
        said = self.content or self.arguments or self.output
        role = "tool" if self.type == "function_call_output" else self.role
        return Turn(role, [said] if isinstance(said, str) else [part.read() for part in said])


class _Body(msgspec.Struct):
    input: str | list[_Item]
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    previous_response_id: None = None
    stream: bool | None = None
    tools: list[Function] | None = None
    tool_choice: str | Function | None = None


class Responses(ChatInference):
    api = "openai-responses"

    def read(self) -> None:
        body = self.parse(_Body, "input", "instructions")
        self.streams = bool(body.stream)
        self.choose(body.model)
        if not body.input:
            raise Refusal(400, "`input` is empty.")
        items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        turns = [Turn("system", [body.instructions])] if body.instructions else []
        self.accept(
            turns + [item.turn() for item in items if item.type != "reasoning"],
            body.tools or [],
            body.tool_choice if isinstance(body.tool_choice, str) else "auto",
            body.tool_choice.name if isinstance(body.tool_choice, Function) else None,
        )
        self.plan_reply(body.max_output_tokens, None, reasons=True)
        self._created = int(time())
        self._sequence = count()

    def begin(self) -> None:
        if self.streams:
            response = self._response("in_progress")
            events = [
                named_event(f"response.{name}", response=response) for name in ("created", "in_progress")
            ]
            self.channel.start(first=self._numbered(b"".join(events)))

    def opening(self, section: Section) -> bytes:
        item = self._item(section, None)
        events = named_event("response.output_item.added", output_index=section.place, item=item)
        if section.kind == "answer":
            events += self._event("content_part.added", section, part=_part(section, ""))
        return events

    def delta(self, section: Section, text: str) -> bytes:
        return self._event(f"{_EVENT_NAMES[section.kind]}.delta", section, delta=text)

    def closing(self, section: Section) -> bytes:
        text = self.whole(section)
        field = "arguments" if section.kind == "call" else "text"
        events = self._event(f"{_EVENT_NAMES[section.kind]}.done", section, **{field: text})
        if section.kind == "answer":
            events += self._event("content_part.done", section, part=_part(section, text))
        item = self._item(section, text)
        return events + named_event("response.output_item.done", output_index=section.place, item=item)

    def token(self, index: int) -> None:
        self.channel.write(self._numbered(self.events(index)))

    def finish(self) -> None:
        status = "incomplete" if self.finish_reason == "length" else "completed"
        response = self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(section, self.whole(section)) for section in self.sections],
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.length,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.input_tokens + self.length,
            },
        }
        if self.streams:
            end = named_event(f"response.{status}", response=response)
            self.channel.end(self._numbered(self.events(self.length - 1) + end))
        else:
            self.channel.respond_json(response)

    def fail(self, status: int, message: str) -> None:
        if self.channel.streaming:
            response = self._response("failed") | {"error": {"code": "server_error", "message": message}}
            self.channel.end(self._numbered(named_event("response.failed", response=response)))
        else:
            super().fail(status, message)

    def _numbered(self, events: bytes) -> bytes:
        return _EVENT_END.sub(lambda _: b',"sequence_number":%d}\n\n' % next(self._sequence), events)

    def _event(self, name: str, section: Section, **fields: Any) -> bytes:
        if section.kind != "call":
            fields["content_index"] = 0
        return named_event(
            f"response.{name}", item_id=self._id(section), output_index=section.place, **fields
        )

    def _id(self, section: Section) -> str:
        return f"{_ID_PREFIXES[section.kind]}_{self.number}"

    def _item(self, section: Section, text: str | None) -> WireObject:
        """With no text, the item as it is announced."""
        item = {"id": self._id(section), "status": "in_progress" if text is None else "completed"}
        if self.tool and section.kind == "call":
            call = {"call_id": self.call_id, "name": self.tool.name, "arguments": text or ""}
            return {"type": "function_call", **item, **call}
        content = [] if text is None else [_part(section, text)]
        if section.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _response(self, status: str) -> WireObject:
        return {
            "id": f"resp_{self.number}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "max_output_tokens": self.requested_tokens,
            "output": [],
            "usage": None,
        }


def _part(section: Section, text: str) -> WireObject:
    part = {"type": _EVENT_NAMES[section.kind], "text": text}
    return {**part, "annotations": []} if section.kind == "answer" else part
