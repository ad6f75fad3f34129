"""Takes secrets that are written in a config out of it, so that nothing stores or shows them.

Each becomes a ${NAME}, whose value only the target holds. A stored copy of the config then asks for the
variable.
"""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from llm_users.config.http_values import KEY_SHAPE, VARIABLE
from llm_users.config.secret_names import is_secret_name

STAND_IN = "LLM_USERS_"
"""How the name of a variable that stands for a secret begins."""


def map_texts(value: Any, change: Callable[[str, tuple[str, ...]], str], *key: str) -> Any:
    """A copy of JSON-like data in which `change`, given each text and the names above it, has replaced it."""
    if isinstance(value, dict):
        return {name: map_texts(item, change, *key, name) for name, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change, *key) for item in value]
    return change(value, key) if isinstance(value, str) else value


class Literals:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        """By the name of the variable that stands for each."""

    def hide(self, name: str, value: Any) -> Any:
        """`value` with a ${NAME} in place of each secret, however deep."""
        return map_texts(value, lambda text, key: self._hide_text(key[-1], text), name)

    def hide_query(self, url: str) -> str:
        def pair(match: re.Match[str]) -> str:
            return f"{match[1]}={self.hide(unquote(match[1]), match[2])}"

        address, mark, query = url.partition("?")
        return address + mark + re.sub(r"([^&=]+)=([^&]*)", pair, query)

    def _hide_text(self, name: str, value: str) -> str:
        if not value or VARIABLE.search(value) or not (is_secret_name(name) or KEY_SHAPE.search(value)):
            return value
        variable = STAND_IN + re.sub(r"[^A-Z0-9]+", "_", name.upper())[:40]
        while self.values.setdefault(variable, value) != value:
            variable += "_2"
        return f"${{{variable}}}"


def restore(value: Any, literals: dict[str, str]) -> Any:
    """Puts the secrets back, as they were written."""
    return map_texts(value, lambda text, _: VARIABLE.sub(lambda name: literals.get(name[1], name[0]), text))
