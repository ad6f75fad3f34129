"""Messages, as every part of the package holds them: in OpenAI's chat form, with media by reference.

A message's `content` is text or a list of parts. A part is `{type: text, text}`, `{type: media, media}`, or
one of OpenAI's own from the user's code. An assistant's message may have `tool_calls`, each of which is
answered by a message with the role `tool`. Each API turns these into what it sends.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from llm_users.datatypes.untyped import WireObject

Message = WireObject
MediaKind = Literal["image", "audio"]

_check_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Media(msgspec.Struct, frozen=True, gc=False):
    """An image or a sound. A history that repeats it holds the same object, not a copy."""

    kind: MediaKind
    mime: str
    base64: bytes
    seconds: float | None = None


def message(role: str, content: str | list[Any]) -> Message:
    return {"role": role, "content": content}


def text_of(said: Message) -> str:
    """The text of a message's content, without its media and tool calls."""
    content = said.get("content")
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return "" if content is None else str(content)


def all_text(said: Message) -> str:
    """A message's text with its reasoning and its tool calls, which a server counts too."""
    calls = [call.get("function") or {} for call in said.get("tool_calls") or ()]
    texts = [
        said.get("reasoning_content"),
        text_of(said),
        *(call.get(key) for call in calls for key in ("name", "arguments")),
    ]
    return "\n".join(str(text) for text in texts if text)


def is_json_object(text: str) -> bool:
    try:
        _check_object(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False
    return True


def arguments_of(call: WireObject) -> str:
    """A tool call's arguments as a JSON object. Servers refuse a history with others, such as cut ones."""
    arguments = call.get("function", {}).get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return text if is_json_object(text) else json.dumps({"arguments": text}, ensure_ascii=False)


def media_kind(part: Any) -> str | None:
    """What a part of a message's content is, if it is not text: "image", "audio" or the like."""
    if not isinstance(part, dict) or "text" in part:
        return None
    kind = str(part["media"].kind if part.get("type") == "media" else part.get("type"))
    return next((known for known in ("image", "audio", "video") if known in kind), None)


def media_parts(messages: Iterable[Message]) -> Iterator[WireObject]:
    for said in messages:
        if isinstance(content := said.get("content"), list):
            yield from filter(media_kind, content)
