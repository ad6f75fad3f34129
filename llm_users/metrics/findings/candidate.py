"""A finding with its cost, and how its figures are written."""

from typing import NamedTuple

from llm_users.metrics.finding import Finding
from llm_users.text.wording import number


class Candidate(NamedTuple):
    finding: Finding
    lost_ms: float
    """What it costs the mean request, by which findings are ordered."""


def time(ms: float) -> str:
    if ms >= 1000:
        return f"{number(ms / 1000)} s"
    return f"{number(ms if ms >= 10 else round(ms, 1 if ms >= 1 else 0))} ms"


def share(part: float) -> str:
    return f"{part:.0%}" if part >= 0.01 or part == 0 else "under 1%"
