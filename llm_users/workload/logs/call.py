"""One record of a model call, whichever program logged it."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.workload.files.data_file import Unusable
from llm_users.workload.files.numbers import Numbers
from llm_users.workload.files.times import Times
from llm_users.workload.files.trace_formats import stated_unit
from llm_users.workload.logs.fingerprint import Fingerprint

_GENERATING = ("chat", "completion", "responses", "anthropic_messages", "generate_content")
"""Parts of OpenTelemetry's operation names and of LiteLLM's call types."""
_ID_CHARACTERS = 300


class Call(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """Times are Unix microseconds. What was not logged is empty, or 0."""

    start: int
    end: int
    """Equal to `start` where the log has only one time."""
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None
    text: Fingerprint | None
    model: str
    tenant: str
    session: str
    trace: str
    layer: str
    """The kind of program that logged it. A layer logs a call once."""
    record_id: str
    """Tells it from the other records of its layer."""
    response_id: str
    other_ids: tuple[str, ...] = ()
    """Ids that another layer may have for the same call."""
    parent: str = ""
    """The `record_id` of its parent span."""
    cache_hit: bool = False
    """A gateway answered it from its own cache."""
    estimates: tuple[int, int] = (0, 0)
    """Of its lengths, from the text, where it has no usage."""
    file: int = 0

    @property
    def lengths(self) -> tuple[int, int]:
        return self.input_tokens, self.output_tokens


class Values:
    """Reads the numbers and times of one file, which keeps to one spelling of each."""

    def __init__(self, dots_may_group: bool) -> None:
        self._numbers = Numbers(dots_may_group)
        self._times: dict[str, Times] = {}

    def tokens(self, fields: WireObject, *names: str) -> int | None:
        """The first of these that has a value."""
        name = next((name for name in names if fields.get(name) not in (None, "")), None)
        return None if name is None else self._numbers.tokens(fields[name], name)

    def time(self, name: str, value: Any) -> int:
        if name not in self._times:
            unit = "ns" if name.lower().endswith("nano") else stated_unit(name)
            self._times[name] = Times(name, unit, None, self._numbers)
        return self._times[name].unix(value)


def text_in(fields: WireObject, *names: str) -> str:
    """The first of these that has a value, as an id or a name."""
    found = str(next(filter(None, map(fields.get, names)), ""))[:_ID_CHARACTERS]
    return found.encode(errors="replace").decode()


def decoded(value: Any) -> Any:
    """Tables and span attributes hold nested data as JSON text."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_object(value: Any) -> WireObject:
    return found if isinstance(found := decoded(value), dict) else {}


def check_call(kind: str, failed: bool) -> None:
    """Raises Unusable unless it generated text. `kind` is empty where the log does not say."""
    if kind and not any(part in kind.lower() for part in _GENERATING):
        raise Unusable("of other work than generating text, such as embeddings, tools and agents")
    if failed:
        raise Unusable("of failed calls")
