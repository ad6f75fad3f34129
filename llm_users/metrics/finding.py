"""The findings in summary.json: each has its `kind`, its `text`, and the figures that the text gives."""

from typing import ClassVar, Literal

import msgspec


class _Finding(msgspec.Struct, tag_field="kind"):
    heading: ClassVar[str]
    text: str


class Prefill(_Finding, tag="prefill"):
    heading = "Prefill"
    wait_ms: float
    prefill_ms: float
    prefill_ms_per_1000_tokens: float | None


class Waiting(Prefill, tag="waiting"):
    heading = "Waiting"
    from_open_requests: int
    slots: int | None


class Pauses(_Finding, tag="pauses"):
    heading = "Pauses"
    pauses: int
    pause_ms: float
    worst_ms: float
    lost_share: float
    prefill_share: float
    cause: Literal["prefill"] | None


class CacheMisses(_Finding, tag="cache_misses"):
    heading = "Cache"
    missed_share: float
    ttft_cost_ms: float | None


class SlowReplica(_Finding, tag="slow_replica"):
    heading = "Replica"
    url: str | None
    figure: str
    ratio: float


class SilentServer(_Finding, tag="silence"):
    heading = "Silence"
    silent_s: float
    longest_s: float


class HeldBack(_Finding, tag="held_back"):
    heading = "Held back"
    held_share: float
    delay_ms: float | None


class Outside(_Finding, tag="outside"):
    heading = "Outside"
    outside_ms: float
    server_ttft_ms: float


class Preemption(_Finding, tag="preemption"):
    heading = "Preemption"
    preemptions: int
    per_request: float


class OtherTraffic(_Finding, tag="other_traffic"):
    heading = "Other traffic"
    request_share: float | None
    token_share: float | None


class WorkAfterHangup(_Finding, tag="work_after_hangup"):
    heading = "Hang-ups"
    token_share: float
    hangups: int


class RetryStorm(_Finding, tag="retry_storm"):
    heading = "Retries"
    lasted_s: float
    added_share: float


_FromRecords = Prefill | Waiting | Pauses | CacheMisses | SlowReplica | SilentServer | HeldBack | RetryStorm
Finding = _FromRecords | Outside | Preemption | OtherTraffic | WorkAfterHangup
