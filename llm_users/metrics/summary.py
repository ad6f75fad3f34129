"""The types of summary.json. docs/results.md describes its keys. What was not measured is None."""

from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from llm_users.metrics.checks import Check, Outcome
from llm_users.metrics.finding import Finding

FORMAT = 1
DEFINITIONS = 3
"""The edition of the figures' definitions that this version measures by."""
UNCORRECTED = (
    "TPOT of replies with silent, bundled or hidden tokens, or several choices",
    "ITL across pauses of the tester",
    "which requests were retried",
)
"""What the records of definitions 1 do not allow to be worked out again."""

OnTime = Literal["least", "most"]
"""The two ends of what would have been measured, had the tester never been late."""


class Stats(Struct):
    count: int
    mean: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    def of(self, statistic: str) -> float:
        value: float = getattr(self, statistic)
        return value


Metrics = dict[str, Stats | None]
"""By the name of a figure."""
Tails = dict[str, list[float]]


class Interval(Struct):
    low: float
    high: float
    stderr: float
    blocks: int


class Counts(Struct, omit_defaults=True):
    """Each attempt counts, so that `sent` is what the server read."""

    sent: int
    ok: int
    failed: int
    cut_off: int
    warmup: int
    dropped: int
    hung: int
    superseded: int = 0
    """Those of `failed` that were tried again."""

    @property
    def begun(self) -> int:
        """The requests that were sent, each once however many attempts it took."""
        return self.sent - self.superseded

    @property
    def failures(self) -> int:
        return self.failed - self.superseded + self.dropped + self.hung


class Throughput(Struct, omit_defaults=True):
    requests_per_s: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None
    items_per_s: float | None = None
    audio_s_per_s: float | None = None

    def of(self, rate: str) -> float | None:
        value: float | None = getattr(self, rate)
        return value

    def rates(self) -> dict[str, float | None]:
        """Those that apply to the API, by name."""
        rates: dict[str, float | None] = msgspec.to_builtins(self)
        return rates


class Cost(Struct):
    per_hour: float
    per_million_output_tokens: float | None
    per_million_tokens: float | None


class CacheShares(Struct, kw_only=True):
    cached_share: float | None
    ideal_cached_share: float | None


class Tokens(CacheShares):
    tokenizer: str | None
    counted_by: dict[str, int]
    cached_from: Literal["usage", "metrics"] | None


class Canaries(Struct):
    sent: int
    returned: int
    share: float | None


class Percentile(Struct):
    """A bound on a percentile, and how it came out."""

    metric: str
    percent: float
    bound: float
    value: float | None
    """None where the percentile falls among requests that never ended."""
    count: int
    over: int
    needed: int
    met: bool | None
    scenario: str | UnsetType | None = UNSET
    """The scenario whose own SLO has this bound. A flow's has no such key."""


class Slo(Struct):
    """`met`, `undecided` and `reasons` restate the checks, for programs that read summary.json."""

    met: bool | None
    undecided: bool
    reasons: list[str]
    attainment: float | None
    bounds: dict[str, float]
    percentiles: list[Percentile]
    required_attainment: float | None

    @property
    def bounded(self) -> bool:
        return bool(self.bounds or self.percentiles)


class RequestSlo(Slo):
    goodput_per_s: float | None
    max_error_rate: float
    judged: int
    good: int
    cut_off_within: int
    """Cut off after every bounded figure had been measured within its bound. `attainment` includes them."""
    unjudged: int
    misses: dict[str, int]


class FlowGroup(Struct):
    """The flows of one name."""

    sent: int
    ok: int
    failed: int
    cut_off: int
    hung: int
    error_rate: float | None
    flows_per_s: float | None
    metrics: Metrics
    intervals: dict[str, Interval]
    tails: Tails
    errors: dict[str, int]
    slo: Slo
    checks: list[Check]

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.checks)

    @property
    def requests(self) -> Counts:
        """Its counts, in the form that a group of requests has them."""
        return Counts(self.sent, self.ok, self.failed, self.cut_off, warmup=0, dropped=0, hung=self.hung)


class Group(Struct, kw_only=True):
    """The figures that every set of requests has: the run, a stage, a scenario, a turn or a URL."""

    requests: Counts
    error_rate: float | None
    metrics: Metrics
    few_samples: dict[str, list[str]]
    throughput: Throughput
    tokens: CacheShares
    canary: Canaries | None
    slo: RequestSlo
    checks: list[Check]
    intervals: dict[str, Interval] = {}
    """By a figure's name, or that and a statistic, such as `ttft_ms.p50`. A turn or a URL has none."""
    tails: Tails = {}

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.checks)


class Turn(Group):
    turn: int


class Silence(Struct):
    total_s: float
    longest_s: float
    longest_at_s: float | None
    share: float | None


class Queue(Struct):
    growing: bool | None
    growth: float | None
    """The seconds that latency gains each second."""
    arrived_per_s: float | None
    served_per_s: float | None


class OnTimeFigures(Struct):
    metrics: Metrics
    tails: Tails


class Generator(Struct, kw_only=True):
    """How well the tester kept up."""

    trusted: bool
    delivered: bool | None
    """Whether the tester did its part in applying the load. None where a stored summary does not say."""
    applied_share: float | None = None
    """The share of the planned load that was applied, whoever is to blame for the rest."""
    verdict_holds: bool = False
    """It is not trusted, but the SLO's verdict is the same without its lateness."""
    message: str | None
    late: list[Literal["sends", "reads"]]
    cause: Literal["process", "machine", "paused"] | None
    touched: int
    touched_share: float | None
    late_gaps: int
    idle_share: float | None
    stalled_s: float
    tester_errors: int
    send_lag_p99_ms: float | None
    send_lag_max_ms: float | None
    cpu_mean: float | None
    cpu_max: float | None
    cpu_wait: float | None
    processes: int
    processes_needed: int | None
    met_on_time: bool | None = None
    """Whether the SLO may have been met without its lateness. None where it was never late."""
    on_time: dict[OnTime, OnTimeFigures] | None = None


class Worker(Struct):
    cpu_mean: float
    cpu_max: float
    cpu_wait: float
    stalled_s: float
    reader: str | None
    lost: bool
    missing: int


class RunGenerator(Generator, kw_only=True):
    clock: Literal["kernel", "process"]
    reader: str | None
    workers: dict[str, Worker]


class ServerView(Struct, kw_only=True):
    """By the servers' own counters, over all replicas, and by their GPUs'. None where they do not say."""

    requests: int | None = None
    """Those that ended, whoever sent them."""
    ttft_ms: float | None = None
    queue_ms: float | None = None
    prefill_ms: float | None = None
    """These three are means."""
    output_tokens: int | None = None
    preemptions: int | None = None
    draft_acceptance: float | None = None
    tokens_per_step: float | None = None
    gpus: int | None = None
    output_tokens_per_s_per_gpu: float | None = None
    joules_per_output_token: float | None = None
    watts: float | None = None
    """Of all GPUs together."""
    no_energy_reason: str | None = None
    """Why `watts` is None, where there was a page to read it from."""
    version: str | None = None
    kv_cache_tokens: int | None = None


class Window(Group, kw_only=True):
    """A group that is a stretch of time: the run, or a stage."""

    abandoned: int
    abandoned_waiting: int = 0
    """Those that had got no token by then."""
    cost: Cost | None
    silence: Silence
    flows: dict[str, FlowGroup]
    generator: Generator
    queue: Queue | None
    users_held: int | None = None
    """Where that was fewer than were asked for."""
    server: ServerView = msgspec.field(default_factory=ServerView)

    @property
    def unfinished(self) -> int:
        """The requests that were cut off, and not on purpose."""
        return self.requests.cut_off - self.abandoned


class Settling(Struct):
    """What a sweep left out at the start of a stage."""

    seconds: float
    requests: int
    settled: bool


class _StageHead(Window):
    """These fields are written first, as those of `_SummaryHead` are."""

    index: int
    load: str
    users_stopped: int
    users: int | None
    rate: float | None
    to: float | None
    start_s: float
    duration_s: float
    settling: Settling | None


class Stage(_StageHead, kw_only=True):
    judge: bool = True
    recovery_s: float | None = None
    """Of an unjudged stage that a judged one follows: how long an outage outlasted it. None if for good."""
    scenarios: dict[str, Group] = {}
    main_load: Group | None = None
    """The requests that are not a tenant's, where there are tenants. It includes the time to settle."""


class Outage(Struct, omit_defaults=True):
    """A stretch in which most of the requests that started failed or missed a bound."""

    from_s: float
    to_s: float
    ongoing: bool = False
    """It lasted to the end of the load."""


class Attempts(Struct):
    """For each request."""

    mean: float
    max: int


class Sweep(Struct):
    """Indexes of stages."""

    best: int | None
    missed: int | None
    bend: int | None


class TargetFacts(Struct):
    api: str
    url: str
    urls: list[str]
    model: str | None
    streams: bool
    has_output: bool


class ErrorMessage(Struct):
    message: str
    count: int


class ErrorGroup(Struct):
    """The failures of one name."""

    count: int
    example: str | None
    messages: list[ErrorMessage]


class ToolCalls(Struct):
    count: int
    broken: int


class Probes(Struct):
    sent: int
    too_long: int
    shortened: int


class Missing(Struct):
    workers: list[str]
    requests: int


class SlowRequest(Struct):
    """Each field is the `Record`'s of that name."""

    id: str | None
    server_id: str | None
    conversation: str | None
    url: str | None
    scenario: str
    stage: int | None
    turn: int
    status: str
    error: str | None
    elapsed: float
    ttft_ms: float | None
    e2e_ms: float
    input_tokens: int | None
    output_tokens: int | None


class _SummaryHead(Window):
    """msgspec writes these fields first, as they are not keyword-only, so the file opens with the verdict."""

    format: int
    definitions: int
    uncorrected: list[str]
    version: str
    label: str | None
    status: Literal["complete", "interrupted", "incomplete", "running"]
    verdict: str
    allow_untrusted: bool
    target: TargetFacts
    load: str
    """The load that was held."""
    load_asked: str
    users_stopped: int
    start: float
    warmup_s: float
    duration_s: float


class Summary(_SummaryHead, kw_only=True):
    tokens: Tokens
    generator: RunGenerator
    errors: dict[str, ErrorGroup]
    other_failures: dict[str, int]
    finish_reasons: dict[str, int]
    models: dict[str, int]
    tool_calls: ToolCalls
    retried: int
    probes: Probes | None
    seed: int | None
    salt: int | None
    missing: Missing
    warnings: list[str]
    slowest: list[SlowRequest]
    sweep: Sweep | None
    stages: list[Stage]
    scenarios: dict[str, Group]
    turns: list[Turn]
    urls: dict[str, Group]
    hollow_replies: int | None = None
    """The successes that held no text, or were refusals. None where a stored summary does not say."""
    attempts: Attempts | None = None
    outages: list[Outage] = []
    load_changed: bool = False
    refusal: str | None = None
    """How the server refused the first requests, where that ended the run."""
    findings: list[Finding] = []

    @property
    def has_slo(self) -> bool:
        """Whether the run, a scenario or a flow has a bound on latency."""
        slos = [self.slo, *(each.slo for each in self.scenarios.values())]
        return any(slo.bounded for slo in (*slos, *(flow.slo for flow in self.flows.values())))

    @property
    def passed_in_full(self) -> bool:
        """Whether it passed, and was not interrupted."""
        return self.outcome.passed and self.status == "complete"
