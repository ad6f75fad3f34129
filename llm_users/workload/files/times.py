"""A trace's times, as whole microseconds. Only the differences between them have a meaning."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Any

from dateutil.parser import parse

from llm_users.workload.files.data_file import Ambiguous, BadRecord, shown
from llm_users.workload.files.numbers import Numbers

MICROSECONDS = 1_000_000
UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}

_UNIX_SECONDS = (9e8, 4.2e9)  # The years 1998 to 2103.
_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
_LIKE_A_DATE = re.compile(r"\d[:/]\d|\d[-.]\w+[-.]\d{2}(?!\d\b)|[A-Z]{3}.*\d{4}|^\d{8}[T _-]?\d{6}(?!\d)")
_UNCLEAR_DAY = re.compile(r"(?<![\d:./-])(\d\d?)([-./]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
_ORDERS = {".": ("dmy",), "/": ("dmy", "mdy"), "-": ("dmy", "mdy", "ymd")}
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
        self._first_days: dict[str, date] = {}
        """The first date, under each order of year, month and day that has fitted every date."""
        self.note: str | None = None

    def read(self, value: Any) -> int:
        if self._are_dates is not False and value not in (None, ""):
            text = unicodedata.normalize("NFKC", str(value)[:100]).strip().upper()
            self._are_dates = self._are_dates or bool(_LIKE_A_DATE.search(text))
            if self._are_dates:
                return self._date_and_time(text, f"{self._name} is {shown(value)}")
        number = self._numbers.number(value, self._name)
        if self._scale is None:
            self._scale = self._choose_scale(number)
        if number % 1 and self._scale == UNITS["ms"] and self._usual_unit == "ms" and number < 1e4:
            self.note = (
                f"{self._name} has fractions, and was read as milliseconds, as Mooncake writes it; "
                "if it holds seconds, name it timestamp_s"
            )
        return round(number * self._scale)

    def unix(self, value: Any) -> int:
        """Counted from 1970, so that the times of several files can be compared. No zone means UTC."""
        time = self.read(value)
        if not self._are_dates:
            if abs(time) > _UNIX_SECONDS[1] * MICROSECONDS:
                raise BadRecord(f"{self._name} is {shown(value)}, which is no Unix time; {_ISO_FIX}")
            return time
        first_day, *others = set(self._first_days.values())
        if others:
            raise Ambiguous(f"{self._name} is {shown(value)}, whose day could be its month; {_ISO_FIX}")
        return time + (first_day - date(1970, 1, 1)) // timedelta(microseconds=1)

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

    def _date_and_time(self, text: str, found: str) -> int:
        if not re.search(r"\d:\d\d:\d|\d{6}$|\d{6}\D", text):
            if ":" not in text:
                raise BadRecord(f"{found}, which has no time of day; {_ISO_FIX}")
            self.note = f"{self._name} has no seconds, so each minute's requests leave at once; {_ISO_FIX}"
        unclear = _UNCLEAR_DAY.search(text)
        moment = _parse(text.replace(unclear[0], "2000-01-01") if unclear else text)
        days = {} if moment is None else _readings(unclear, moment)
        fitting = {order: day for order, day in (self._first_days or days).items() if order in days}
        if moment is None or not fitting:
            raise BadRecord(f"{found}, which is not a date and time like the rest; {_ISO_FIX}")
        self._first_days = fitting
        since_first, *others = {days[order] - day for order, day in fitting.items()}
        if others:
            raise Ambiguous(f"{found}, whose day could be its month; {_ISO_FIX}")
        # A zone whose offset is unknown does no harm, as long as every row is in it.
        zone = re.sub(r"^UTC.*", "UTC", moment.tzname() or "none")
        self._zone = self._zone or zone
        if zone != self._zone:
            fix = "give every time an offset such as +01:00, or none"
            raise BadRecord(f"{found}, whose time zone differs from the first row's; {fix}")
        time_of_day = moment.replace(2000, 1, 1, tzinfo=moment.tzinfo or UTC) - _EPOCH
        return int((since_first + time_of_day) // timedelta(microseconds=1))


def _parse(text: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text)  # Fifty times as fast.
    with suppress(ValueError, OverflowError):
        # dateutil reads GMT+1 as POSIX does, which is an hour behind.
        moment = parse(re.sub(r"(GMT|UTC) ?(?=[-+])|_", " ", text), default=datetime.min, tzinfos=_zone)
        return moment if moment.year > 1 else None
    return None


def _zone(name: str | None, offset: int | None) -> timezone | None:
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    return timezone(timedelta(0), name) if name else None


def _readings(unclear: re.Match[str] | None, moment: datetime) -> dict[str, date]:
    """The date under each order of year, month and day in which it is one."""
    if unclear is None:
        return dict.fromkeys(_ORDERS["-"], moment.date())
    readings = {}
    for order in _ORDERS[unclear[2]]:
        parts = dict(zip(order, map(int, unclear.group(1, 3, 4)), strict=True))
        with suppress(ValueError):
            readings[order] = date(parts["y"] + 2000 * (parts["y"] < 100), parts["m"], parts["d"])
    return readings
