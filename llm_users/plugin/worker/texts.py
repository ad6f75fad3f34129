"""A line of texts.jsonl, for `save_text`."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from llm_users.datatypes.messages import Media
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request

_DATA_URL = re.compile(r"(data:[\w/+.-]{1,100};base64,)[\w+/=-]+")
_ENCODED_UNDER = ("input_audio", "source")
"""The parts whose `data` is a sound or an image."""
_LEFT_OUT = "(left out)"


def text_line(request: Request, record: Record, scrub: Callable[[str], str]) -> bytes:
    """Without secrets and media. Headers and params are left out too, as a task may put its own key there."""

    def clean(value: Any, under: str = "") -> Any:
        if isinstance(value, Media):
            return {"kind": value.kind, "mime": value.mime}
        if isinstance(value, dict):
            value = value | {"data": _LEFT_OUT} if under in _ENCODED_UNDER and "data" in value else value
            return {clean(str(key)): clean(each, key) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [clean(each) for each in value]
        if value is None or type(value) in (bool, int, float):
            return value
        return scrub(_DATA_URL.sub(rf"\1{_LEFT_OUT}", str(value))).encode(errors="replace").decode()

    sent = {
        "prompt": request.prompt,
        "messages": request.messages,
        "texts": request.texts,
        "tools": request.tools,
    }
    others = {"reasoning": record.reasoning, "tool_calls": record.tool_calls}
    reply = {"text": record.text} | {key: value for key, value in others.items() if value}
    sent = {key: value for key, value in sent.items() if value}
    return msgspec.json.encode({"id": record.id, "request": clean(sent), "reply": clean(reply)})
