"""What the model does with a conversation, the same for chat completions, Responses and Messages."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator import words
from llm_users.simulator.apis.json_api import JsonInference
from llm_users.simulator.cache import Blocks
from llm_users.simulator.media import Attachment
from llm_users.simulator.net.channel import Refusal

# Left to itself, the model answers once it has this many tool results since the user last spoke.
TOOL_ROUNDS = 3

Content = list[str | Attachment]


class Turn(NamedTuple):
    role: str  # "tool" for a tool's result
    content: Content


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: WireObject | None = None


class Section(NamedTuple):
    """A reply is reasoning, if any, and then an answer or a tool call. The tokens are `first` to `end`."""

    kind: Literal["reasoning", "answer", "call"]
    place: int
    first: int
    end: int


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def text_of(turns: Sequence[Turn]) -> str:
    return "\n".join(piece for turn in turns for piece in turn.content if isinstance(piece, str))


def _pick_tool(
    turns: Sequence[Turn], tools: Sequence[Function], choice: str, named: str | None
) -> Function | None:
    if named is not None:
        if tool := next((tool for tool in tools if tool.name == named), None):
            return tool
        raise Refusal(400, f"The tool `{named}` of `tool_choice` is not among `tools`.")
    results = 0
    for turn in turns:
        results = 0 if turn.role == "user" else results + (turn.role == "tool")
    if not tools or choice == "none" or (choice == "auto" and results >= TOOL_ROUNDS):
        return None
    return tools[results % len(tools)]


class ChatInference(JsonInference):
    tool: Function | None = None
    sections: list[Section]
    _template: Callable[[int], bytes]

    @abstractmethod
    def delta(self, section: Section, text: str) -> bytes:
        """The event of one token."""

    @abstractmethod
    def opening(self, section: Section) -> bytes:
        """The events before a section's first token."""

    @abstractmethod
    def closing(self, section: Section) -> bytes:
        """The events after its last."""

    def accept(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Function] = (),
        choice: str = "auto",
        named: str | None = None,
    ) -> None:
        """Take in the prompt. `choice` and `named` are the request's `tool_choice`."""
        self.prompt = text_of(turns)
        pieces: Content = [
            f"{tool.name} {tool.description or ''} {as_json(tool.parameters or {})}" for tool in tools
        ]
        pieces += [piece for turn in turns for piece in turn.content]
        tokens: list[str] = []
        for piece in pieces:
            tokens += piece.split()
        self.attachments = sum(isinstance(piece, Attachment) for piece in pieces)
        self.input_tokens = len(tokens)
        self.blocks = Blocks(self.model, tokens)
        self.tool = _pick_tool(turns, tools, choice, named)
        self.call_id = f"call_{self.number}"

    def plan_reply(self, requested: int | None, stops: str | list[str] | None, reasons: bool) -> None:
        reasoning = self.options.reasoning_tokens if reasons else 0
        self.plan(requested, None if self.tool else stops, reasoning)
        self.check_context(400)
        self.reasoning_tokens = reasoning = min(reasoning, self.length)
        self.sections = [Section("reasoning", 0, 0, reasoning)] if reasoning else []
        if self.length > reasoning:
            kind: Literal["answer", "call"] = "call" if self.tool else "answer"
            self.sections.append(Section(kind, len(self.sections), reasoning, self.length))
            if self.tool:
                self.finish_reason = "tool_call"
        self._section = self.sections[0]

    def can_show_code(self) -> bool:
        return self.length > self.reasoning_tokens

    def history_tokens(self) -> list[str]:
        return self.whole(self.sections[-1]).split()

    def whole(self, section: Section) -> str:
        """A section's text. The end-of-sequence token is counted, and has none."""
        count = section.end - section.first
        if section.kind == "reasoning":
            return words.text(count)
        if section.kind == "answer":
            return self.text(count - (self.finish_reason == "eos_token"))
        return f'{self._arguments_start()}{self.text(count).lstrip()}"}}'

    def piece(self, section: Section, index: int) -> str:
        """One token of `whole`."""
        at, last = index - section.first, index == section.end - 1
        if section.kind == "reasoning":
            return words.word(at)
        if section.kind == "answer":
            return "" if last and self.finish_reason == "eos_token" else self.word(at)
        text = self.word(at) if at else self._arguments_start() + self.word(0).lstrip()
        return text + '"}' if last else text

    def token(self, index: int) -> None:
        self.channel.write(self.events(index))

    def events(self, index: int) -> bytes:
        """A token's event, with those that open or close its section."""
        section = self._section
        if section.first < index < section.end - 1:
            return self._template(index - section.first)
        self._section = section = self.sections[index >= self.sections[0].end]
        text = self.piece(section, index)
        events = self.delta(section, text) if text else b""
        if index == section.first:
            self._template = words.template(self.delta(section, words.PLACEHOLDER))
            events = self.opening(section) + events
        return events + self.closing(section) if index == section.end - 1 else events

    def _arguments_start(self) -> str:
        """A call has one argument, a string, named after the tool's first parameter."""
        properties = (self.tool.parameters or {}).get("properties") if self.tool else None
        name = next(iter(properties)) if properties and isinstance(properties, dict) else "input"
        return f'{{{as_json(name)}:"'
