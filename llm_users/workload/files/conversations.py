"""A prompt of the user's own, and how one is made from chat messages or a recorded dialogue."""

import re
from typing import Any, NamedTuple

from llm_users.workload.files.reader import BadRecord, Unusable, shown, to_fields

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "claude", "model", "bot", "ai"), "assistant"
    ),
    "system": "system",
}
_HALF_PAIR = re.compile("[\ud800-\udfff]")


class OwnPrompt(NamedTuple):
    turns: list[str]
    """The user's turns, each a request. With `messages`, only the last."""
    system: str | None
    messages: list[dict[str, Any]] | None
    """A fixed history that is sent as one request. It holds its own system message."""
    output_tokens: list[int | None]
    """For each turn, the length that the file asks for."""
    replies: list[str | None]
    """For each turn, the recorded answer."""

    def with_system(self, text: str) -> "OwnPrompt":
        if self.messages is None:
            return self._replace(system=text)
        if self.messages[0]["role"] == "system":
            return self
        return self._replace(messages=[{"role": "system", "content": text}, *self.messages])


def as_text(content: Any, name: str) -> str:
    """Text, or OpenAI's list of text parts."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise Unusable("with an image, or another part that is not text")
        content = "\n".join(part["text"] for part in content)
    if content is None:
        return ""
    if not isinstance(content, str):
        raise BadRecord(f"{name} is {shown(content)}; write it as one string")
    if not content.isascii() and _HALF_PAIR.search(content):
        raise Unusable("with half of a surrogate pair, which cannot be sent")
    return content


def _speech(turn: Any) -> tuple[str, str]:
    if isinstance(turn, str):
        return "user", as_text(turn, "a turn")
    fields = to_fields(turn) if isinstance(turn, dict) else {}
    speaker = fields.get("role", fields.get("from"))
    if not isinstance(speaker, str):
        raise BadRecord(f"a turn is {shown(turn)}; give each `role` and `content`, or `from` and `value`")
    speaker = speaker.strip().lower()
    content = fields.get("content", fields.get("value", fields.get("text")))
    return _ROLES.get(speaker, speaker), as_text(content, "a turn's text")


def from_messages(written: Any) -> OwnPrompt:
    if not isinstance(written, list):
        raise BadRecord(f"messages is {shown(written)}; write a list of objects with `role` and `content`")
    messages = []
    for message in written:
        role, content = _speech(message)
        tools = ("name", "tool_calls", "tool_call_id") if isinstance(message, dict) else ()
        messages.append({"role": role, "content": content} | {k: message[k] for k in tools if message.get(k)})
    reply = None
    while messages and messages[-1]["role"] == "assistant":
        reply = messages.pop()["content"] or None
    asked = [message["content"] for message in messages if message["role"] == "user"]
    if not any(text.strip() for text in asked):
        raise Unusable("with no user turn")
    return OwnPrompt(asked[-1:], None, messages, [None], [reply])


def from_dialogue(dialogue: list[Any]) -> tuple[OwnPrompt, bool]:
    """The user's turns with their recorded answers, and whether the model had spoken before them."""
    turns: list[str] = []
    replies: list[str | None] = []
    system, opened_by_model = None, False
    for turn in dialogue:
        role, text = _speech(turn)
        if not text.strip():
            continue
        if role == "system":
            system = system or text
        elif role == "user" and turns and replies[-1] is None and not isinstance(turn, str):
            turns[-1] += f"\n\n{text}"
        elif role == "user":
            turns.append(text)
            replies.append(None)
        elif role != "assistant":
            raise Unusable("with a speaker who is neither the user nor the model")
        elif turns:
            replies[-1] = f"{replies[-1]}\n\n{text}" if replies[-1] else text
        else:
            opened_by_model = True
    if not turns:
        raise Unusable("with no user turn")
    return OwnPrompt(turns, system, None, [None] * len(turns), replies), opened_by_model
