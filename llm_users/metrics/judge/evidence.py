"""What the tally hands to the judge: counts and measurements, with no decision in them."""

from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from llm_users.config import SLO
from llm_users.config.slo import PercentileBound
from llm_users.datatypes.run_info import WorkerInfo
from llm_users.metrics.checks import Check, Kind, Scope, State
from llm_users.metrics.summary import FlowGroup, Metrics, OnTime, Silence, Stats


class Subject(NamedTuple):
    """What a check is about."""

    scope: Scope
    name: str | None = None

    def check(
        self,
        kind: Kind,
        reason: str | None,
        *,
        undecided: bool = False,
        figure: str | None = None,
        value: float | None = None,
        limit: float | None = None,
        count: int | None = None,
        needed: int | None = None,
        waived: bool = False,
    ) -> Check:
        """A check that passed if there is no reason why it did not, and otherwise failed or is undecided."""
        state = State.PASSED if reason is None else State.UNDECIDED if undecided else State.FAILED
        waived = waived and reason is not None
        return Check(kind, self.scope, state, self.name, figure, value, limit, count, needed, waived, reason)


RUN = Subject("run")


class Ranking(Struct):
    """Where a percentile fell, among `count` samples of which `over` lay beyond its bound."""

    value: float
    """Infinite where it fell among those that never ended."""
    count: int
    over: int


class PercentileEvidence(NamedTuple):
    bound: PercentileBound
    seen: Ranking
    at_worst: Ranking | None = None
    """With the requests whose figure could not be measured as the slowest, if there are any."""


class SloEvidence(Struct, kw_only=True):
    """The requests, or the flows of one name, that one SLO applies to."""

    subject: Subject
    slo: SLO
    scenario: str | UnsetType | None = UNSET
    """For requests, the scenario whose own SLO this is."""
    ok: int
    failed: int
    """By the server's fault."""
    dropped: int = 0
    hung: int
    unfinished: int
    limits: dict[str, float]
    """The SLO's bounds for each request or flow."""
    judged: int
    good: int
    unproven: int = 0
    """Those that succeeded, but whose bounded figure could not be measured."""
    misses: dict[str, int] = {}
    unmeasured: dict[str, int] = {}
    why_no_gaps: str = ""
    """A clause that says why TPOT or ITL could not be measured."""
    percentiles: list[PercentileEvidence]

    @property
    def failures(self) -> int:
        return self.failed + self.dropped + self.hung

    @property
    def noun(self) -> str:
        if self.subject.scope == "flow":
            return f"{self.subject.name} flows"
        return f"{self.scenario} requests" if self.scenario else "requests"


class TesterEvidence(Struct, kw_only=True):
    """How late the tester was, in a stretch of `seconds`."""

    workers: list[WorkerInfo]
    seconds: float
    stalled_s: float
    """The longest that one process could not send, in all."""
    sent: int
    errors: int
    touched: int
    late_sends: int
    late_reads: int
    late_gaps: int
    """The gaps between tokens that a pause of the tester explains. `gaps` counts the others."""
    gaps: int
    idled: int
    """How often a user waited for the tester between two requests."""
    idle_ms: float
    open_ms: float
    send_lag: Stats | None
    seen: Metrics
    on_time: dict[OnTime, Metrics]


class WindowEvidence(Struct, kw_only=True):
    """Of the run or a stage."""

    subject: Subject
    slo: SLO
    parts: list[SloEvidence]
    parts_on_time: dict[OnTime, list[SloEvidence]]
    flows: list[FlowGroup]
    silence: Silence
    hung_warmups: int
    stalled_streams: int
    tester: TesterEvidence
