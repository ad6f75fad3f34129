"""A check is one condition for a pass, and how it came out. An Outcome is what a list of checks comes to."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Literal

import msgspec

from llm_users.errors import Exit

Scope = Literal["run", "stage", "scenario", "turn", "url", "flow"]


class State(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    """There is too little evidence to tell, which is no pass."""


class Kind(StrEnum):
    """The worst come first."""

    # Were the results kept, and did the tester offer the load?
    STORED = "stored"
    RECORDS = "records"
    LOAD = "load"
    LATENESS = "lateness"
    # Was it served as asked?
    LEAKS = "leaks"
    SUCCESSES = "successes"
    CONTENT = "content"
    PROMPTS = "prompts"
    TOOL_CALLS = "tool_calls"
    ERROR_RATE = "error_rate"
    HELD_OFF = "held_off"
    SILENCE = "silence"
    OTHER_FAILURES = "other_failures"
    # Was it within the SLO?
    RECOVERY = "recovery"
    FINISHED = "finished"
    ATTAINMENT = "attainment"
    PERCENTILE = "percentile"
    QUEUE = "queue"
    UNFINISHED = "unfinished"
    DRAWN = "drawn"
    FLOWS_TIMED = "flows_timed"
    JUDGED = "judged"
    SLO = "slo"
    """All of the SLO's terms in one, where results were stored without today's checks."""
    # Of a search, and of a comparison.
    ENDED_EARLY = "ended_early"
    CAPACITY = "capacity"
    REGRESSION = "regression"
    SAME_WORK = "same_work"


_OF_THE_TESTER = {Kind.STORED, Kind.RECORDS, Kind.LOAD, Kind.LATENESS}
"""When one of these fails, the figures say nothing sure about the server."""
_OF_THE_SLO = {
    *(Kind.LEAKS, Kind.CONTENT, Kind.PROMPTS, Kind.TOOL_CALLS, Kind.ERROR_RATE, Kind.HELD_OFF, Kind.SILENCE),
    *(Kind.FINISHED, Kind.ATTAINMENT, Kind.PERCENTILE, Kind.DRAWN, Kind.FLOWS_TIMED, Kind.SLO),
    Kind.RECOVERY,
}
"""These make up `slo.met` and `slo.reasons`."""


class Check(msgspec.Struct, omit_defaults=True):
    kind: Kind
    scope: Scope
    state: State
    name: str | None = None
    """Of the stage, scenario, turn, URL or flow."""
    figure: str | None = None
    """Such as `ttft_ms`, or `ttft_ms.p95`."""
    value: float | None = None
    limit: float | None = None
    count: int | None = None
    """The requests, flows or samples that it rests on."""
    needed: int | None = None
    """Set where it is undecided only because `count` is below this."""
    waived: bool = False
    """It did not pass, and the user asked that it not count, as with --allow-untrusted."""
    reason: str | None = None
    """Why it did not pass, as a clause for people to read. No code reads it."""
    chance: float | None = None
    """For a miss that is counted in requests, how likely so many are if the true share is just allowed."""
    stage: int | None = None
    """Among a run's checks, the index of the stage that this one is taken from."""
    missed: int | None = None
    allowed: float | None = None
    """Where misses are counted: how many of `count` missed, and the share that may."""

    @property
    def passed(self) -> bool:
        return self.state is State.PASSED


def reasons_of(checks: Iterable[Check]) -> list[str]:
    return list(dict.fromkeys(check.reason for check in checks if check.reason))


class Outcome:
    """Whatever needs to know whether a run, a stage, a step or a group passed asks this."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self.checks = checks
        self.unmet = [check for check in checks if not (check.passed or check.waived)]
        self.slo_misses = [check for check in self.unmet if check.kind in _OF_THE_SLO]
        self.tester_faults = [check for check in checks if check.kind in _OF_THE_TESTER and not check.passed]
        """Those that are waived too."""

    @property
    def passed(self) -> bool:
        return not self.unmet

    @property
    def worst_first(self) -> list[Check]:
        kinds = list(Kind)
        return sorted(self.unmet, key=lambda check: (check.state is State.UNDECIDED, kinds.index(check.kind)))

    @property
    def untrusted(self) -> bool:
        return any(not check.waived for check in self.tester_faults)

    @property
    def status(self) -> Exit:
        return Exit.UNTRUSTED if self.untrusted else Exit.OK if self.passed else Exit.FELL_SHORT

    @property
    def needs_samples(self) -> bool:
        """Whether only more samples stand between this and meeting the SLO."""
        return bool(self.slo_misses) and all(check.needed for check in self.slo_misses)

    @property
    def slo_met(self) -> bool | None:
        """None where nothing was measured that the SLO applies to."""
        if self.slo_misses:
            return False
        return None if self.missed(Kind.JUDGED) else True

    @property
    def result(self) -> bool | None:
        """True for a pass, False for a miss that is surely the server's, and None for any other miss."""
        if self.passed:
            return True
        return None if self.tester_faults or self.needs_samples else False

    def missed(self, kind: Kind, scope: Scope | None = None) -> Check | None:
        return next(
            (check for check in self.unmet if check.kind is kind and scope in (None, check.scope)), None
        )
