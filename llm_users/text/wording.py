"""How numbers and loads are written, the same in every report."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Protocol


class HasLoad(Protocol):
    users: int | None
    rate: float | None
    to: float | None


class Tenant(Protocol):
    name: str
    users: int | None
    rate: float | None


def number(value: float | None) -> str:
    """At least three significant digits, and no decimals on a whole number."""
    if value is None:
        return "-"
    size = abs(value)
    if size >= 99.95 or value == int(value):
        return f"{value:,.0f}"
    if size >= 0.001:
        return f"{value:#.3g}"
    return f"{value:.6f}"


def percent(share: float | None) -> str:
    """Never rounded to 0% or 100%, which would hide the one request that failed."""
    if share is None:
        return "-"
    for decimals in range(1, 8):
        text = f"{share * 100:.{decimals}f}"
        if share in (0, 1) or float(text) not in (0, 100):
            break
    return text.removesuffix(".0") + "%"


def plural(count: float, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,.0f} {noun}{ending}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = ((minutes // 60, "h"), (minutes % 60, "min"), (rest, "s"))
    return " ".join(f"{count:,} {unit}" for count, unit in parts if count)


def moment(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def host_of(url: str) -> str:
    """With its port and path, and without its scheme, user or query."""
    return url.partition("?")[0].split("://")[-1].rpartition("@")[2]


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the later letters as they are."""
    return text[:1].upper() + text[1:]


def sentence(clause: str) -> str:
    return f"{capitalized(clause)}."


def first_few(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def load_of(over: str, value: float) -> str:
    return plural(value, "user") if over == "users" else f"{value:,.5g} requests/s"


def load_of_window(window: HasLoad) -> str:
    over, value = ("users", window.users) if window.users is not None else ("rate", window.rate)
    if value is None:
        return "a trace"
    return load_of(over, value) if window.to is None else f"{value:,.5g} to {load_of(over, window.to)}"


def loads_of_tenants(tenants: Sequence[Tenant]) -> str:
    """Such as `batch at 5 requests/s`."""
    loads = [
        f"{each.name} at {load_of('users' if each.users else 'rate', each.users or each.rate or 0)}"
        for each in tenants
    ]
    return first_few(loads, 3)
