"""Numbers as spreadsheets write them. The other rows tell whether `1,234` is 1.234 or 1234."""

import math
import re
import unicodedata
from typing import Any

from llm_users.limits import PROMPT_TOKENS
from llm_users.workload.files.data_file import Ambiguous, BadRecord, shown

_SPACES = " '\u2019"


def _spelling(decimal: str, groups: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{2,3}})*[{groups}]\d{{3}}"
    return re.compile(rf"([-+]?(?:{whole})?)(?:[{decimal}](\d*))?([eE][-+]?\d+)?", re.ASCII)


class Numbers:
    """Keeps the decimal marks that fit every number seen so far."""

    def __init__(self, dots_may_group: bool) -> None:
        self._spellings = [
            _spelling(".", f",{_SPACES}"),
            _spelling(",", f".{_SPACES}" if dots_may_group else _SPACES),
        ]

    def number(self, value: Any, name: str, whole: bool = False) -> float:
        if isinstance(value, str):
            text = unicodedata.normalize("NFKC", value).strip().lstrip("'")
            if len(text) < 20 and text.isascii() and text.isdigit():
                return int(text)
            readings = self._readings(text, whole)
            if len(readings) > 1:
                either = " or ".join(f"{reading:.12g}" for reading in sorted(readings))
                raise Ambiguous(
                    f"{name} is {shown(value)}, which could be {either}; "
                    "save the numbers without thousands separators"
                )
            if readings:
                return readings.pop()
        elif type(value) in (int, float) and abs(value) < 1e30 and not (whole and value % 1):
            return value  # type: ignore[no-any-return]
        if value is None or not str(value).strip():
            raise BadRecord(f"{name} is missing; fill it in or remove the record")
        kind = "a whole number" if whole else "a number"
        raise BadRecord(f"{name} is {shown(value)}; write {kind}, spelt as in the other records")

    def tokens(self, value: Any, name: str) -> int:
        tokens = int(self.number(value, name, whole=True))
        if not 0 <= tokens <= PROMPT_TOKENS:
            raise BadRecord(f"{name} is {shown(value)}; write a number of tokens from 1 to {PROMPT_TOKENS:,}")
        return tokens

    def _readings(self, text: str, whole: bool) -> set[float]:
        fitting = {}
        for spelling in self._spellings:
            if len(text) < 60 and (match := spelling.fullmatch(text)) and re.match(r"[-+.,]*\d", text):
                digits = re.sub(r"[^-\d]", "", match[1])
                number = float(f"{digits}.{match[2] or 0}{match[3] or ''}")
                if math.isfinite(number) and abs(number) < 1e30 and not (whole and number % 1):
                    fitting[spelling] = number
        self._spellings = list(fitting) or self._spellings
        return set(fitting.values())
