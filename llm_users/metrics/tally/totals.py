"""What is summed over requests.

Each type holds arrays with a value for each record, or their sums. To be added up they are packed into one
table, and only this module knows the order of its columns.
"""

from itertools import islice
from typing import Any, Generic, TypeVar, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from llm_users.datatypes.figures import REQUEST_BOUNDS
from llm_users.datatypes.record import CountedBy
from llm_users.metrics.stats.arrays import Floats
from llm_users.metrics.summary import Counts

T = TypeVar("T")
Column = NDArray[Any]

COUNTED_BY: tuple[str, ...] = get_args(CountedBy)


class Work(Struct, Generic[T]):
    """What is done inside a stretch of time, whenever its request was sent."""

    input_tokens: T
    output_tokens: T
    done: T
    done_well: T
    items: T
    audio_s: T


class Fates(Struct, Generic[T]):
    """The totals that are also kept for each slice of time."""

    warmup: T
    ok: T
    failed: T
    cut_off: T
    dropped: T
    superseded: T
    tester_errors: T
    touched: T
    judged: T
    good: T


class Totals(Fates[T], Generic[T], kw_only=True):
    timed_out: T
    abandoned: T
    abandoned_waiting: T
    retried: T
    buffered: T
    held_for_ack: T
    no_text: T
    refusals: T
    """Those that held text."""
    giving: T
    cut_off_within: T
    """They count among `good` and `judged` here, and apart from those in a summary."""
    calls: T
    broken_calls: T
    cut_calls: T
    with_broken_call: T
    canaries: T
    canaries_back: T
    good_at_least: T
    """Good if the tester's lateness is taken off its figures as far as it can be."""
    good_at_most: T
    unproven: T
    unjudged: T
    probes: T
    long_probes: T
    shortened: T
    """Ordinary requests that got a probe's single token."""
    with_limit: T
    tokens_asked: T
    tokens_answered: T
    prompts_cut: T
    cut_tokens_sent: T
    cut_tokens_read: T
    cacheable: T
    cached: T
    cache_reports: T
    ideal: T
    ideal_base: T
    """The input tokens of the requests whose ideal share is known."""
    with_items: T
    with_audio: T
    late_sends: T
    late_reads: T
    late_gaps: T
    idle_ms: T
    brief_idle_ms: T
    """In waits too short to count in `idle_ms`."""
    open_ms: T
    work: Work[T]
    misses: dict[str, T]
    unmeasured: dict[str, T]
    counted_by: dict[str, T]


WORK_WIDTH, FATES_WIDTH = len(Work.__struct_fields__), len(Fates.__struct_fields__)
_SINGLE = Totals.__struct_fields__[: Totals.__struct_fields__.index("work")]
WIDTH = WORK_WIDTH + len(_SINGLE) + 2 * len(REQUEST_BOUNDS) + len(COUNTED_BY)
FATES = slice(WORK_WIDTH, WORK_WIDTH + FATES_WIDTH)
"""The columns that make up a `Fates`."""
MEASURED_ONLY = slice(WORK_WIDTH + 1, None)
"""The columns to which a warm-up request adds nothing: all but the work and `warmup`."""


def pack(totals: Totals[Column]) -> Floats:
    """A row for each record."""
    by_name = (*totals.misses.values(), *totals.unmeasured.values(), *totals.counted_by.values())
    return np.array([*astuple(totals.work), *astuple(totals)[: len(_SINGLE)], *by_name], np.float64).T


def unpack(sums: Floats) -> Totals[float]:
    values = iter(sums.tolist())
    return Totals(
        work=Work(*islice(values, WORK_WIDTH)),
        **dict(zip(_SINGLE, values, strict=False)),
        misses=dict(zip(REQUEST_BOUNDS, values, strict=False)),
        unmeasured=dict(zip(REQUEST_BOUNDS, values, strict=False)),
        counted_by=dict(zip(COUNTED_BY, values, strict=True)),
    )


def counts_of(fates: Fates[float], hung: int = 0) -> Counts:
    ok, failed, cut_off = int(fates.ok), int(fates.failed), int(fates.cut_off)
    warmup, dropped, superseded = int(fates.warmup), int(fates.dropped), int(fates.superseded)
    return Counts(ok + failed + cut_off, ok, failed, cut_off, warmup, dropped, hung, superseded)


def failures_of(fates: Fates[float], hung: int = 0) -> tuple[float, float]:
    """The server's failures, and the requests of which the error rate is a share."""
    failed = fates.failed - fates.superseded - fates.tester_errors + fates.dropped + hung
    return failed, failed + fates.ok
