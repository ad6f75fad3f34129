"""A trace's times, as whole microseconds on a scale of which only the differences matter."""

import re
import unicodedata
from datetime import date
from typing import Any

from llm_users.workload.files.numbers import Numbers
from llm_users.workload.files.reader import Ambiguous, BadRecord, shown

MICROSECONDS = 1_000_000
UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}

_UNIX_SECONDS = (9e8, 4.2e9)  # The years 1998 to 2103.
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_CLOCK = re.compile(
    r"(?<!\d)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?(?!\d)"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*(?P<zone>z\b|utc|gmt|[a-z]{1,3}t\b)?"
    r"\s*(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?",
    re.ASCII,
)
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)[t _-]?(\d\d)(\d\d)(\d\d)(?=[.,z+-]|$)")
_ISO_FIX = "write times as 2024-01-31 18:15:46.68"


class Times:
    """Reads one column. The first time decides between dates and numbers, and the unit of the numbers."""

    def __init__(self, name: str, unit: str | None, usual_unit: str | None, numbers: Numbers) -> None:
        """`unit` is stated by the column's name; `usual_unit` is that of the format."""
        self._name = name
        self._scale = UNITS[unit] if unit else None
        self._usual_unit = None if unit else usual_unit
        self._numbers = numbers
        self._are_dates: bool | None = None
        self._zone: str | None = None
        self._first_days: dict[str, int] = {}
        """The first date, under each order of year, month and day that has fitted every date."""
        self._days: dict[str, int] = {}
        self.note: str | None = None

    def read(self, value: Any) -> int:
        if self._are_dates is None and value not in (None, ""):
            text = str(value).strip().lower()
            self._are_dates = bool(
                re.search(r"\d[:/]\d|\d[-.]\w+[-.]\d{2}(?!\d\b)|[a-z]{3}.*\d{4}", text)
                or _COMPACT.match(text)
            )
        if self._are_dates and value not in (None, ""):
            return self._date_and_time(str(value))
        number = self._numbers.number(value, self._name)
        if self._scale is None:
            self._scale = self._choose_scale(number)
        if number % 1 and self._scale == UNITS["ms"] and self._usual_unit == "ms" and number < 1e4:
            self.note = (
                f"{self._name} has fractions, and was read as milliseconds, as Mooncake writes it; "
                "if it holds seconds, name it timestamp_s"
            )
        return round(number * self._scale)

    def _choose_scale(self, first: float) -> float:
        for scale in UNITS.values():
            if _UNIX_SECONDS[0] < first * scale / MICROSECONDS < _UNIX_SECONDS[1]:
                return scale
        if self._usual_unit is None:
            raise Ambiguous(
                f"{self._name} is {first:.12g}, which could be seconds, milliseconds or days; "
                f"name the column timestamp_s or timestamp_ms, or {_ISO_FIX}"
            )
        return UNITS[self._usual_unit]

    def _date_and_time(self, written: str) -> int:
        text = _COMPACT.sub(
            r"\1-\2-\3 \4:\5:\6", unicodedata.normalize("NFKC", written[:100]).strip().lower()
        )
        clock = _CLOCK.search(text)
        if clock is None:
            raise BadRecord(f"{self._name} is {shown(written)}, which has no time of day; {_ISO_FIX}")
        hour, minute = int(clock["hour"]), int(clock["minute"])
        second = float((clock["second"] or "0").replace(",", "."))
        day = f"{text[: clock.start()]} {text[clock.end() :]}"
        if hour > (12 if clock["half"] else 23) or minute > 59 or second >= 61:
            raise self._not_a_date(written)
        if day not in self._days:
            self._days = {day: self._days_from_first(day, written)}
        if clock["half"]:
            hour = hour % 12 + 12 * (clock["half"] == "p")
        if clock["second"] is None:
            self.note = f"{self._name} has no seconds, so each minute's requests leave at once; {_ISO_FIX}"
        minutes = (self._days[day] * 24 + hour) * 60 + minute - self._zone_minutes(clock, written)
        return minutes * 60 * MICROSECONDS + round(second * MICROSECONDS)

    def _not_a_date(self, written: str) -> BadRecord:
        return BadRecord(
            f"{self._name} is {shown(written)}, which is not a date and time like the rest; {_ISO_FIX}"
        )

    def _zone_minutes(self, clock: re.Match[str], written: str) -> int:
        """A zone whose offset is unknown does no harm, as long as every row is in it."""
        zone = "utc" if clock["sign"] or clock["zone"] in ("z", "gmt") else clock["zone"] or ""
        if self._zone is None:
            self._zone = zone
        if zone != self._zone:
            raise BadRecord(
                f"{self._name} is {shown(written)}, whose time zone differs from the first row's; "
                "give every time an offset such as +01:00, or none"
            )
        minutes = int(clock["hours"] or 0) * 60 + int(clock["minutes"] or 0)
        return -minutes if clock["sign"] == "-" else minutes

    def _days_from_first(self, day: str, written: str) -> int:
        readings = _read_day(day)
        first_days = self._first_days or readings
        fitting = {order: first for order, first in first_days.items() if order in readings}
        if not fitting:
            raise self._not_a_date(written)
        self._first_days = fitting
        days = {readings[order] - first for order, first in fitting.items()}
        if len(days) > 1:
            raise Ambiguous(f"{self._name} is {shown(written)}, whose day could be its month; {_ISO_FIX}")
        return days.pop()


def _read_day(text: str) -> dict[str, int]:
    """The day's number, under each order of year, month and day in which `text` is a date."""
    digits = re.findall(r"[0-9]+", text)
    words = re.findall(r"[a-z]{3,}", text)
    named = [number for number, month in enumerate(_MONTHS, 1) if any(map(month.startswith, words))]
    readings = {}
    for order in ("dmy", "mdy", "ymd"):
        if len(named) == 1 and len(digits) == 2:
            year, day = digits if len(digits[0]) == 4 else digits[::-1]
            parts = {"y": year, "m": str(named[0]), "d": day}
        elif len(digits) == 3 and len(digits[0]) == 4:
            parts = dict(zip("ymd", digits, strict=True))
        elif len(digits) == 3 and order in _orders(text, digits):
            parts = dict(zip(order, digits, strict=True))
        else:
            continue
        try:
            year_number = int(parts["y"]) + (2000 if len(parts["y"]) <= 2 else 0)
            readings[order] = date(year_number, int(parts["m"]), int(parts["d"])).toordinal()
        except (ValueError, OverflowError):
            continue
    return readings


def _orders(text: str, digits: list[str]) -> tuple[str, ...]:
    if re.search(r"\d\. ?\d", text):
        return ("dmy",)  # Nobody who writes dots puts the month first.
    return ("dmy", "mdy", "ymd") if "-" in text and len(digits[2]) <= 2 else ("dmy", "mdy")
