"""A list of records as numpy columns, and when the tokens of each arrived."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import astuple

from llm_users.datatypes.record import TESTER_ERRORS, TOUCHED_MS, Record, unpack_gaps
from llm_users.metrics.histogram import Floats, Ints, Mask

STATUSES = ("ok", "failed", "cut_off", "dropped")

_FIELDS = (
    *("start", "ttft_ms", "tpot_ms", "e2e_ms", "first_answer_ms", "connect_ms", "silent_ms"),
    *("send_lag_ms", "late_ms", "late_first_ms", "late_last_ms", "idle_ms"),
    *("input_tokens", "prompt_tokens", "cached_tokens", "ideal_cached_tokens", "prefix_age_s"),
    *("output_tokens", "requested_tokens", "reasoning_tokens", "measured_tokens"),
    *("items", "audio_s", "canary"),
    *("warmup", "touched", "buffered", "held_for_ack", "retried", "probe", "no_text"),
)


Fields = Mapping[str, tuple[Any, ...]]
"""For each field of Record, the values of several records."""


def fields_of(records: Sequence[Record]) -> Fields:
    return dict(zip(Record.__struct_fields__, zip(*map(astuple, records), strict=True), strict=True))


def table_of(fields: Fields, names: Sequence[str]) -> Floats:
    """A row for each name. Most hold one value throughout, which is far quicker to see than to convert."""
    table = np.empty((len(names), len(fields["start"])))
    for index, values in enumerate(map(fields.__getitem__, names)):
        table[index] = (
            values[0] if values[0] is values[-1] and values.count(values[0]) == len(values) else values
        )
    return table


def gaps_of(fields: Fields) -> tuple[Floats, Ints]:
    """All their gaps in a row, and how many each has."""
    packed = fields["gaps"]
    gaps, counts = unpack_gaps(b"".join(packed)), np.fromiter(map(len, packed), np.intp, len(packed)) // 2
    if counts.sum() != len(gaps):  # A long gap takes more than one word.
        for index, each in enumerate(packed):
            if b"\xff\xff" in each:
                counts[index] = len(unpack_gaps(each))
    return gaps, counts


def late_gaps_of(fields: Fields, counts: Ints) -> Mask:
    """Which of `gaps_of` a pause of ours explains."""
    late, marks = np.zeros(counts.sum(), bool), fields["late_gaps"]
    if any(marks):
        places = np.fromiter(chain.from_iterable(marks), np.intp)
        owners = np.repeat(np.arange(len(marks)), list(map(len, marks)))
        firsts = np.cumsum(counts) - counts
        late[(firsts[owners] + places)[(places >= 0) & (places < counts[owners])]] = True
    return late


class Columns:
    """Each array has one entry a record, with NaN for None.

    Durations are in milliseconds. `start`, `first`, `last` and `end` are seconds since the load began.
    """

    def __init__(self, records: Sequence[Record], began: float, pause: Callable[[], object]) -> None:
        self.records, self.fields = records, fields_of(records)
        table = table_of(self.fields, _FIELDS)
        pause()
        start, self.ttft, self.tpot, self.e2e, self.answer, self.connect, silent = table[:7]
        self.lag, late, late_first, late_last, self.idle = table[7:12]
        self.input, self.prompt, self.cached, self.ideal, self.prefix_age = table[12:17]
        self.output, self.requested, self.reasoning, self.measured_tokens = table[17:21]
        self.items, self.audio, self.canary = table[21:24]
        self.warmup, self.touched, self.buffered, self.held, self.retried, self.probe = table[24:30] > 0
        self.no_text: Mask = table[30] > 0

        status = np.frombuffer(bytes(map(STATUSES.index, self.fields["status"])), np.uint8)
        self.ok, self.failed, self.cut_off, self.dropped = status == np.arange(len(STATUSES))[:, None]
        self.measured: Mask = ~self.warmup
        self.sent: Mask = ~self.dropped
        self.failure: Mask = self.failed | self.dropped
        self.ours: Mask = self.failed & self._has_error(tuple(TESTER_ERRORS))
        self.abandoned: Mask = self.cut_off & self._has_error(("abandoned",))
        self.timed_out: Mask = self.failed & self._has_error(("timeout", "stalled"))
        self.answered: Mask = self.ok | (self.failed & ~self.timed_out & ~self.ours)
        """The server ended it, rather than we."""

        # Older records have only the largest of the three delays, which may have been at either end.
        unplaced = (late_first + late_last == 0) & (late > self.lag + 0.002)
        self.touched |= table[7:11].max(axis=0) > TOUCHED_MS
        self.late_first: Floats = np.where(unplaced, late, late_first)
        self.late_last: Floats = np.where(unplaced, late, late_last)

        self.gaps, counts = gaps_of(self.fields)
        self.gap_counts: Ints = counts
        self.gap_owners: Ints = np.repeat(np.arange(len(records)), counts)
        firsts = np.cumsum(counts) - counts

        self.streamed: Mask = self.ttft >= 0
        self.start: Floats = start - began
        self.end: Floats = self.start + np.fmax(self.e2e, 0) / 1000
        self.first: Floats = np.where(self.streamed, self.start + self.ttft / 1000, self.end)
        passed = np.concatenate(([0.0], np.cumsum(self.gaps))) / 1000
        offsets = self.first - passed[firsts]
        self.later: Floats = passed[1:] + np.repeat(offsets, counts)
        """When each gap ended."""
        self.last: Floats = offsets + passed[firsts + counts]
        heard = np.where(self.streamed, self.last, self.start + self.lag / 1000)
        self.silent: Floats = np.where(silent >= 0, silent, np.fmax(self.end - heard, 0) * 1000)
        """How long the server had sent nothing when the request ended."""

    def numbered(self, field: str, number: Callable[[Any], int]) -> Ints:
        """`number` of each record's value. It is called once for each that differs, in their order."""
        values = self.fields[field]
        if values.count(values[0]) == len(values):
            return np.full(len(values), number(values[0]), np.intp)
        numbers = {value: number(value) for value in dict.fromkeys(values)}
        return np.fromiter(map(numbers.__getitem__, values), np.intp, len(values))

    def _has_error(self, names: tuple[str, ...]) -> Mask:
        if self.ok.all():
            return np.zeros(len(self.records), bool)
        return np.array([error in names for error in self.fields["error"]])

    @cached_property
    def own_gaps(self) -> Mask:
        """Which of `gaps` are the server's own, and not explained by a pause of ours."""
        return ~late_gaps_of(self.fields, self.gap_counts)

    def own_gaps_of(self, which: Mask) -> Mask | slice:
        """Picks the server's own gaps of those records. Mostly that is all, which a slice does not copy."""
        if which.all() and self.own_gaps.all():
            return slice(None)
        own: Mask = np.repeat(which, self.gap_counts) & self.own_gaps
        return own

    def longest_gaps(self, which: Mask | slice) -> Floats:
        longest = np.full(len(self.records), -1.0)
        np.maximum.at(longest, self.gap_owners[which], self.gaps[which])
        return np.where(longest < 0, np.nan, longest)

    def shares_between(self, begin: float, end: float) -> Floats:
        """The share of each reply's events that arrived in that time. One not streamed arrives at its end."""
        shares = ((self.first >= begin) & (self.first < end)).astype(np.float64)
        if ((self.first < begin) & (self.last >= begin)).any() or (shares * (self.last >= end)).any():
            inside = (self.later >= begin) & (self.later < end)
            shares = (shares + np.bincount(self.gap_owners, inside, len(shares))) / (self.gap_counts + 1)
        return shares
