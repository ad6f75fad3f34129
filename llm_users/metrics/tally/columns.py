"""Records as numpy columns, and when the tokens of each arrived. The tally and the findings share it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from llm_users.datatypes.record import TESTER_ERRORS, TICKS_PER_MS, TOUCHED_MS, Record, unpack_ticks
from llm_users.metrics.stats.arrays import Floats, Ints, Mask

SILENCE_MS = 2000
"""A shorter time without a token is never held against a server, unless an SLO says so."""
TIMES_USUAL = 10
"""A wait this many times the usual one is no longer ordinary slowness."""
_BRIEF_PAUSE_MS = 500
_TOKENS_IN_AUDIO_SECOND = 25
_STATUSES = ("ok", "failed", "cut_off", "dropped")


def _unpack_all(packed: Sequence[bytes]) -> tuple[NDArray[np.integer], Ints]:
    """The gaps of all records in a row, in ticks, and how many each has."""
    gaps, counts = unpack_ticks(b"".join(packed)), np.fromiter(map(len, packed), np.intp, len(packed)) // 2
    if counts.sum() != len(gaps):  # A long gap takes more than one word.
        for index, each in enumerate(packed):
            if b"\xff\xff" in each:
                counts[index] = len(unpack_ticks(each))
    return gaps, counts


def _by_field(records: Sequence[Record]) -> dict[str, list[Any]]:
    """`zip` would keep a tuple and an iterator for each record, and so keep the garbage collector busy."""
    names, values = Record.__struct_fields__, list[Any]()
    for record in records:
        values += astuple(record)
    return {name: values[index :: len(names)] for index, name in enumerate(names)}


class Columns:
    """Each array has one entry for each record, with NaN for None.

    Durations are in milliseconds. Points in time (`start`, `first`, `last`, `end` and `gap_ends`) are in
    seconds since the load began, which was at the Unix time `began`.
    """

    def __init__(
        self, records: Sequence[Record], began: float, pause: Callable[[], object] = lambda: None
    ) -> None:
        self.records = records
        self._fields = _by_field(records)
        self._columns: dict[str, Floats] = {}
        column = self.column
        self.ttft, self.tpot, self.e2e = column("ttft_ms"), column("tpot_ms"), column("e2e_ms")
        self.input, self.output = column("input_tokens"), column("output_tokens")
        self.prompt, self.requested = column("prompt_tokens"), column("requested_tokens")
        self.cached, self.ideal = column("cached_tokens"), column("ideal_cached_tokens")
        self.prefix_age_s = column("prefix_age_s")
        self.items, self.audio_s = column("items"), column("audio_s")
        self.lag, self.late = column("send_lag_ms"), column("late_ms")
        self.late_first, self.late_last = column("late_first_ms"), column("late_last_ms")
        self.warmup, self.probe = self.flag("warmup"), self.flag("probe")
        self.held_for_ack = self.flag("held_for_ack")
        longest_delay = np.maximum.reduce([self.lag, self.late, self.late_first, self.late_last])
        self.touched: Mask = self.flag("touched") | (longest_delay > TOUCHED_MS)
        pause()

        status = np.frombuffer(bytes(map(_STATUSES.index, self._fields["status"])), np.uint8)
        self.ok, self.failed, self.cut_off, self.dropped = status == np.arange(len(_STATUSES))[:, None]
        self.measured: Mask = ~self.warmup
        self.sent: Mask = ~self.dropped
        self.failure: Mask = self.failed | self.dropped
        self.superseded, self.retry_wait = self.flag("superseded"), column("retry_wait_ms")
        self.tester_error: Mask = self.failed & self._has_error(tuple(TESTER_ERRORS))
        self.abandoned: Mask = self.cut_off & self._has_error(("abandoned",))
        self.timed_out: Mask = self.failed & self._has_error(("timeout", "stalled"))
        self.unfinished: Mask = self.cut_off | self.timed_out
        self.answered: Mask = self.ok | (self.failed & ~self.timed_out & ~self.tester_error)
        """It was the server that ended the request, and not the tester."""

        self.streamed: Mask = self.ttft >= 0
        self.start: Floats = column("start") - began
        self.due: Floats = self.start + self.retry_wait / 1000
        """When this attempt was to be sent. `start` is the first attempt's."""
        self.end: Floats = self.start + np.fmax(self.e2e, self.retry_wait) / 1000
        self.first: Floats = np.where(self.streamed, self.start + self.ttft / 1000, self.end)

        ticks, self.gap_counts = _unpack_all(self._fields["gaps"])
        self.gaps: Floats = ticks.astype(np.float64) / TICKS_PER_MS
        self.first_gaps: Ints = np.cumsum(self.gap_counts) - self.gap_counts
        """The index in `gaps` at which each record's begin."""
        passed = np.zeros(len(ticks) + 1, np.int64)  # Whole numbers add up several times as fast.
        np.cumsum(ticks, dtype=np.int64, out=passed[1:])
        self._passed = passed / (1000 * TICKS_PER_MS)
        self._offsets = self.first - self._passed[self.first_gaps]
        self.last: Floats = self.first + (
            self._passed[self.first_gaps + self.gap_counts] - self._passed[self.first_gaps]
        )

    def values(self, field: str) -> Sequence[Any]:
        return self._fields[field]

    def column(self, field: str) -> Floats:
        """Most fields hold one value throughout, which is far quicker to see than to convert."""
        if field not in self._columns:
            values = self._fields[field]
            self._columns[field] = column = np.empty(len(values))
            column[:] = (
                values[0] if values[0] is values[-1] and values.count(values[0]) == len(values) else values
            )
        return self._columns[field]

    def flag(self, field: str) -> Mask:
        return self.column(field) > 0

    def numbered(self, field: str, number: Callable[[Any], int]) -> Ints:
        """`number` of each record's value. It is called once for each value that differs, in their order."""
        values = self._fields[field]
        if values.count(values[0]) == len(values):
            return np.full(len(values), number(values[0]), np.intp)
        numbers = {value: number(value) for value in dict.fromkeys(values)}
        return np.fromiter(map(numbers.__getitem__, values), np.intp, len(values))

    def _has_error(self, names: tuple[str, ...]) -> Mask:
        if self.ok.all():
            return np.zeros(len(self.records), bool)
        return np.array([error in names for error in self._fields["error"]])

    @cached_property
    def read_late(self) -> Mask:
        """While the tester does not read, TCP holds the rest of a stream back and then sends it in bursts."""
        late: Mask = np.maximum(self.late_first, self.late_last) > TOUCHED_MS
        late |= np.fromiter(map(bool, self._fields["late_gaps"]), bool, len(late))
        return late

    @cached_property
    def buffered(self) -> Mask:
        """It came in bursts, and the tester is not the cause."""
        flagged = self.flag("buffered")
        return flagged & ~self.read_late if flagged.any() else flagged

    @cached_property
    def gap_owners(self) -> Ints:
        """For each of `gaps`, the index of its record."""
        return np.repeat(np.arange(len(self.records)), self.gap_counts)

    @cached_property
    def gap_ends(self) -> Floats:
        return self._passed[1:] + np.repeat(self._offsets, self.gap_counts)

    @cached_property
    def silent(self) -> Floats:
        """How long the server had sent nothing when the request ended."""
        recorded = self.column("silent_ms")
        heard = np.where(self.streamed, self.last, self.due + self.lag / 1000)
        return np.where(recorded >= 0, recorded, np.fmax(self.end - heard, 0) * 1000)

    @cached_property
    def waited(self) -> Floats:
        """Like `e2e`, which a request lacks if it was cut off while it waited for a connection."""
        waited: Floats = np.fmax(self.e2e, np.fmax(self.column("silent_ms"), 0) + self.retry_wait)
        return waited

    @cached_property
    def textless(self) -> Floats:
        """Like `silent`, but events without text do not end it, nor does text far beyond the limit."""
        events = self.gap_counts + 1
        beyond = np.where(events > 2 * self.requested + 8, 1 - self.requested / events, 0)
        last = self.last - beyond * (self.last - self.first)
        since_text = np.where(
            self.streamed, (self.end - last) * 1000, self.waited - self.retry_wait - self.lag
        )
        textless: Floats = np.fmax(since_text, self.silent)
        return textless

    @cached_property
    def giving(self) -> Mask:
        """It was cut off while its text came at its own pace. For longer pauses, see `hung.classify`."""
        giving: Mask = self.cut_off & self.streamed
        if giving.any():
            gap = 1000 * (self.last - self.first) / np.maximum(self.gap_counts, 1)
            giving &= self.textless < np.clip(TIMES_USUAL * gap, _BRIEF_PAUSE_MS, SILENCE_MS)
        return giving

    @cached_property
    def sizes(self) -> Floats:
        """Two columns: the input tokens that were not cached, and the output tokens that came or may come."""
        read = np.fmax(self.input - np.fmax(self.cached, 0), self.audio_s * _TOKENS_IN_AUDIO_SECOND)
        sizes: Floats = np.fmax(np.column_stack((read, np.where(self.ok, self.output, self.requested))), 1)
        return sizes

    @cached_property
    def own_gaps(self) -> Mask:
        """Which of `gaps` are the server's own, and not explained by a pause of the tester."""
        own, marks = np.ones(len(self.gaps), bool), self._fields["late_gaps"]
        if any(marks):
            places = np.fromiter(chain.from_iterable(marks), np.intp)
            owners = np.repeat(np.arange(len(marks)), list(map(len, marks)))
            own[(self.first_gaps[owners] + places)[(places >= 0) & (places < self.gap_counts[owners])]] = (
                False
            )
        return own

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
            inside = (self.gap_ends >= begin) & (self.gap_ends < end)
            shares = (shares + np.bincount(self.gap_owners, inside, len(shares))) / (self.gap_counts + 1)
        return shares
