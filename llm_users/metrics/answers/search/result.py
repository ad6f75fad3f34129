"""The types of search.json. docs/results.md describes its keys."""

from typing import Literal

from msgspec import Struct

from llm_users.metrics.answers.search.plan import Plan
from llm_users.metrics.checks import Check, Kind
from llm_users.metrics.judge.evidence import RUN
from llm_users.metrics.summary import Cost, Stage, Throughput

Limit = Literal["server", "bend", "max", "min", "tester", "unfinished"]
Purpose = Literal["climb", "narrow", "hold"]


class Step(Stage, omit_defaults=True):
    """A stage's figures, with the checks that a search asks of it. `passed` and `reason` restate those."""

    value: int | float
    passed: bool
    ended_early: bool
    reason: str | None
    purpose: Purpose | None = None

    @property
    def missed(self) -> bool:
        """A step that only has too few samples neither passed nor missed."""
        return any(not check.needed for check in self.outcome.unmet)


class Capacity(Struct):
    over: Literal["rate", "users"]
    value: int | float | None
    """The load that was held, and passed."""
    low: int | float | None
    high: int | float | None
    """The highest load at which a step passed, and the lowest above that at which one missed."""
    interval: tuple[int | float, int | float] | None = None
    """Where the true capacity lies, with 90% confidence."""


class LimitedBy(Struct):
    """The condition that more load would miss first."""

    kind: Kind
    figure: str | None
    name: str | None
    stages: list[int]
    """The steps that show it, by their `index`. The summary's findings are of these."""
    finding: str | None = None
    """The kind of the first of those findings."""


class SearchResult(Struct):
    format: int
    verdict: str
    exit_status: int
    checks: list[Check]
    """They decide `exit_status`. Each step has checks of its own."""
    capacity: Capacity
    limit: Limit
    limited_by: LimitedBy | None
    plan: Plan | None
    allow_untrusted: bool
    best: int | None
    throughput: Throughput | None
    cost: Cost | None
    warnings: list[str]
    steps: list[Step]


def capacity_check(limit: Limit) -> Check:
    """Whether the search found a capacity of the server's."""
    if limit == "tester":
        return RUN.check(Kind.LATENESS, "the limit was the tester")
    found = limit in ("server", "bend", "max")
    return RUN.check(
        Kind.CAPACITY, None if found else "no capacity was found", undecided=limit == "unfinished"
    )
