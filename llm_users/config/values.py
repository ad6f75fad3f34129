"""The kinds of value that a config holds, and the base of its sections.

A message raised here never repeats a value, which might be a secret in the wrong place.
"""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from llm_users.datatypes.untyped import UserData
from llm_users.limits import CONFIG_DEPTH

Key = tuple[str | int, ...]

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?(ms|sec|s|min|m|h|d) ?", re.ASCII)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST = 2**63 - 1  # What msgpack can carry to a worker.
_YEAR = 365 * 86400


class Section(BaseModel):
    """A mapping in the config."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)


class Problem(ValueError):
    """A refusal that points at `key`, below the section or value that raises it.

    `fix` becomes the InputError's. `blames` is its key, where another key is the one to look at.
    """

    def __init__(self, message: str, *key: str | int, fix: tuple[str, ...] = (), blames: str = "") -> None:
        super().__init__(message)
        self.key: Key = key
        self.fix, self.blames = fix, blames


class Conflict(Problem):
    """Two keys that exclude each other."""

    def __init__(self, other: str, *key: str | int, blames: str = "") -> None:
        super().__init__(f"cannot go with {other}", *key, blames=blames)


class Bare(str):
    """An unquoted YAML scalar such as `1e3`, `010` or `1.10`: a number or a name, as its key decides."""

    __slots__ = ()


def to_number(value: Any) -> int | float:
    if isinstance(value, str) and len(value) < 100 and _NUMBER.fullmatch(text := value.strip()):
        value = int(text) if text.lstrip("+-").replace("_", "").isdigit() else float(text)
    if isinstance(value, str) and re.fullmatch(r"[\d.]+(,\d+)+", value):
        raise Problem("must be a number without a comma; write 1000 or 0.5, or a list as [1, 4, 16]")
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Problem("must be a number")
    if not abs(value) <= _LARGEST:
        raise Problem("must be a finite number, below 2^63")
    return value


def to_whole(value: Any) -> int:
    number = to_number(value)
    if number != int(number):
        raise Problem("must be a whole number")
    return int(number)


def _to_seconds(value: Any) -> float:
    if not isinstance(value, str) or _NUMBER.fullmatch(value.strip()):
        return to_number(value)
    text = value.strip().lower()
    if re.fullmatch(r"\d+(:\d+)+", text):
        raise Problem("could be minutes and seconds, or hours and minutes; write it as 1m30s or 1h30m")
    if not text or len(text) > 100 or _AMOUNT.sub("", text):
        raise Problem("must be seconds, or a time such as 500ms, 90s, 5m or 1h30m")
    return round(math.fsum(float(amount) * _UNITS[unit] for amount, unit in _AMOUNT.findall(text)), 9)


def _to_milliseconds(value: Any) -> float:
    if isinstance(value, str) and _AMOUNT.match(value.strip().lower()):
        return round(_to_seconds(value) * 1000, 6)
    return to_number(value)


def _to_share(value: Any) -> float:
    percent = isinstance(value, str) and value.endswith("%")
    share = round(to_number(value[:-1]) / 100, 12) if percent else to_number(value)
    if not 0 <= share <= 1:
        raise Problem("must be a share from 0 to 1, such as 0.99 (or 99%)")
    return share


def as_switch(value: Any) -> bool | None:
    """None if the value is no word for true or false."""
    return _SWITCHES.get(str(value).lower()) if isinstance(value, bool | str) else None


def to_switch(value: Any) -> bool:
    if (switch := as_switch(value)) is None:
        raise Problem("must be true or false")
    return switch


def to_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise Problem("must be text; put it in quotes if it begins with { or [")
    if re.search("[\0\ud800-\udfff]", text := str(value)):
        raise Problem("holds a NUL or half of a surrogate pair; remove it")
    return text


def to_name(value: Any) -> str:
    name = to_text(value).strip()
    if not name:
        raise Problem("is empty; give a value or remove the key")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise Problem("holds a line break or a control character; write a Windows path in 'single quotes'")
    return name


def _to_json(value: Any, *key: str | int) -> Any:
    if len(key) > CONFIG_DEPTH:
        raise Problem(f"is nested more than {CONFIG_DEPTH} deep; flatten it")
    if isinstance(value, dict):
        return {to_text(name): _to_json(item, *key, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item, *key, index) for index, item in enumerate(value)]
    if value is None or isinstance(value, bool):
        return value
    try:
        return _to_json_scalar(value)
    except Problem as problem:
        raise Problem(str(problem), *key) from None


def _to_json_scalar(value: Any) -> Any:
    if isinstance(value, Bare):
        if value.lower() in ("true", "false"):
            return to_switch(value)
        if _NUMBER.fullmatch(value):
            number = to_number(value)
            # A server that wants an integer refuses 1000.0, which is what 1e3 would become.
            return int(number) if "." not in value and number == int(number) else number
    return to_number(value) if isinstance(value, int | float) else to_text(value)


def to_word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _written_as(kind: str, unit: str, **bounds: float) -> WithJsonSchema:
    """Tell editors of a number that may also be written as text, with a unit."""
    pattern = rf"^([0-9.]+ ?({unit}) ?)+$"
    return WithJsonSchema({"type": ["number", "string"], "x-kind": kind, "pattern": pattern, **bounds})


_TIME = "|".join(_UNITS)

WORD = BeforeValidator(to_word)
"""For a Literal: any letter case, and `_` for `-`."""

Whole = Annotated[int, BeforeValidator(to_whole)]
Count = Annotated[int, Field(ge=1), BeforeValidator(to_whole)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(to_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(to_number)]
Share = Annotated[float, BeforeValidator(_to_share), _written_as("share", "%", minimum=0, maximum=1)]
Seconds = Annotated[
    float, Field(ge=0, le=_YEAR), BeforeValidator(_to_seconds), _written_as("time", _TIME, minimum=0)
]
Period = Annotated[
    float, Field(gt=0, le=_YEAR), BeforeValidator(_to_seconds), _written_as("time", _TIME, exclusiveMinimum=0)
]
Milliseconds = Annotated[
    float,
    Field(gt=0),
    BeforeValidator(_to_milliseconds),
    _written_as("milliseconds", _TIME, exclusiveMinimum=0),
]
Switch = Annotated[bool, BeforeValidator(to_switch)]
Text = Annotated[str, BeforeValidator(to_text)]
Name = Annotated[str, BeforeValidator(to_name)]
Params = Annotated[UserData, BeforeValidator(_to_json)]
