"""Exit statuses, and the error that stands for bad input."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum, StrEnum
from typing import Self

_CONFIG_KEY = re.compile(
    r"(?<![\w./-])(?:target|workload|load|slo|search(?!\.json))(?:\.\w+|\[\d+\])+"
    r"|^(?:label|cost_per_hour|save_text)\b|--url\b|--api\b"
)
"""A key of the config, or a flag that stands for one."""


class Exit(IntEnum):
    OK = 0
    FELL_SHORT = 1
    BAD_INPUT = 2
    UNTRUSTED = 3
    SIGINT = 130
    SIGTERM = 143


class Fix(StrEnum):
    """Advice for someone who edits a config. The form and `query` have no config, and give their own."""

    NAME_KEY = "Put the key in an environment variable, and name that in target.api_key_env."
    CHECK_KEY = "Check the key in target.api_key_env."
    NAME_HOST = "Name the host in the config, or with -H."
    CHECK_ROUTE = "Check target.url, api and model."
    TRUST_CA = "Name its CA in target.ca_file, or set target.verify_tls: false."
    REMOVE_OR = "remove it, or"
    SET_TO_NULL = "(--set KEY=null removes a key)"


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the fix.

    Commands print it with no traceback and end with status 2. One text may hold the whole message;
    the other arguments are for errors that the web form or a command shows in its own way.
    """

    def __init__(
        self, cause: str = "", *fix: str, key: str = "", place: str = "", in_setting: bool = False
    ) -> None:
        super().__init__(cause, *fix)
        self.cause, self.fix = cause, fix
        self.key = key
        """The config's key to look at, such as `target.url`. The form shows the error beside its field."""
        self.place = place
        """Where in the user's files the cause is, such as `test.yaml, line 3:`."""
        self.in_setting = in_setting
        """The value came from a flag or the form, and not from a file."""

    def __str__(self) -> str:
        return " ".join(filter(None, ("the setting" * self.in_setting, self.place, self.advice())))

    @property
    def problems(self) -> Sequence["InputError"]:
        """Each thing that is wrong. A config may have several."""
        return [self]

    def advice(self, own_fixes: Mapping[str, str] = {}) -> str:
        """The cause and the fix. `own_fixes` has the words to use in place of a `Fix`."""
        return " ".join(filter(None, (str(self.cause), *(own_fixes.get(part, part) for part in self.fix))))

    def reworded(self, change: Callable[[str], str]) -> Self:
        """A copy in which `change` was applied to the cause and the fix, as to take out secrets."""
        other = copy.copy(self)
        other.cause, other.fix = change(self.cause), tuple(map(change, self.fix))
        other.args = (other.cause, *other.fix)
        return other

    def about_target(self, name: str) -> Self:
        """A copy for a server under `targets`, of an error that was worded for `target`."""

        def moved(key: str) -> str:
            section, _, rest = key.partition(".")
            return f"targets.{name}.{rest}" if section == "target" else key

        other = self.reworded(lambda text: rename_keys(text, moved))
        other.key = moved(self.key)
        return other


class InputErrors(InputError):
    """Several at once, each on a line of its own."""

    def __init__(self, problems: Sequence[InputError]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self._problems = problems

    def __reduce__(self) -> tuple[type[Self], tuple[Sequence[InputError]]]:
        return type(self), (self._problems,)

    @property
    def problems(self) -> Sequence[InputError]:
        return self._problems


def rename_keys(text: str, name_of: Callable[[str], str]) -> str:
    """Call each config key in a message by the name that the reader knows: a field's label, or a flag."""
    return _CONFIG_KEY.sub(lambda key: name_of(key[0]), text)
