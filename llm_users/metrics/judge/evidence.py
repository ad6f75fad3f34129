"""What the tally hands to the judge: counts and measurements, with no decision in them."""

from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from llm_users.config import SLO
from llm_users.config.slo import PercentileBound
from llm_users.datatypes.run_info import WorkerInfo
from llm_users.metrics.checks import Check, Kind, Scope, State
from llm_users.metrics.stats.arrays import tidy
from llm_users.metrics.stats.significance import binomial_tail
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
        misses: tuple[int, int, float] | None = None,
    ) -> Check:
        """A check that passed if there is no reason why it did not, and otherwise failed or is undecided.

        `misses` are the requests that missed, those that they are among, and the share that may miss.
        """
        state = State.PASSED if reason is None else State.UNDECIDED if undecided else State.FAILED
        waived = waived and reason is not None
        chance = tidy(binomial_tail(*misses)) if misses and state is State.FAILED else None
        check = Check(
            kind, self.scope, state, self.name, figure, value, limit, count, needed, waived, reason, chance
        )
        if misses:
            check.missed, check.allowed = misses[0], tidy(misses[2])
        return check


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


class Replies(NamedTuple):
    """What the successes held."""

    without_text: int = 0
    prompts_low: int = 0
    """Counted far too low, which a cache might explain."""
    refusals: int = 0
    calls: int = 0
    """Tool calls, without those that the limit on tokens cut."""
    broken_calls: int = 0
    with_broken_call: int = 0


class SloEvidence(Struct, kw_only=True):
    """The requests, or the flows of one name, that one SLO applies to."""

    subject: Subject
    slo: SLO
    scenario: str | UnsetType | None = UNSET
    """For requests, the scenario that is judged apart."""
    has_own_slo: bool = False
    """False also for a tenant that has the run's."""
    ok: int
    failed: int
    """By the server's fault."""
    dropped: int = 0
    hung: int
    unfinished: int
    giving: int
    """The unfinished ones that were still giving text."""
    replies: Replies = Replies()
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
        return f"{self.subject.name} requests" if self.subject.scope == "scenario" else "requests"


class LoadEvidence(Struct, kw_only=True):
    """What was lost of the planned load. Each amount is in seconds of the whole load."""

    seconds: float
    waiting_s: float
    """Users stood waiting for the tester."""
    late_s: float
    """Requests left well after they were due."""
    stalled_s: float
    """Processes were frozen or cut off. The first two may show the same loss."""
    longest_stalled_s: float
    held_s: dict[str, float]
    """The server held the load off, by the cause."""

    @property
    def tester_s(self) -> float:
        return max(self.waiting_s + self.late_s, self.stalled_s)

    @property
    def server_s(self) -> float:
        return sum(self.held_s.values())


class TesterEvidence(Struct, kw_only=True):
    """How late the tester was."""

    workers: list[WorkerInfo]
    load: LoadEvidence
    sent: int
    errors: int
    touched: int
    late_sends: int
    late_reads: int
    late_gaps: int
    """The gaps between tokens that a pause of the tester explains. `gaps` counts the others."""
    gaps: int
    send_lag: Stats | None
    seen: Metrics
    on_time: dict[OnTime, Metrics]


class WindowEvidence(Struct, kw_only=True):
    """Of the run or a stage."""

    subject: Subject
    slo: SLO
    parts: dict[OnTime | None, list[SloEvidence]]
    """As they were measured, under None, and if the tester was late, as they would have been without that."""
    scenarios: dict[OnTime | None, list[SloEvidence]]
    """Those that share an SLO with other requests, each by itself."""
    undrawn: list[str]
    """The scenarios that have an SLO of their own, and no request."""
    main_load_sent: bool
    """False if there is one, and all requests were those of tenants."""
    new_prompts_cut: bool
    """Somewhere in the run, the server's count was far too low for a prompt that it had never seen."""
    leaks: int
    flows: list[FlowGroup]
    silence: Silence
    tester: TesterEvidence
