"""A list of records as columns. Which request counts for which figure is decided here, once."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import get_args

import numpy as np

from llm_users.metrics.histogram import Floats, Ints, Mask, Samples
from llm_users.metrics.slo import BOUNDS, Objectives
from llm_users.record import TESTER_ERRORS, TOUCHED_MS, CountedBy, Record, unpack_gaps
from llm_users.run_info import RunInfo

LATENCIES = ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "ms_per_output_token")
METRICS = (*LATENCIES, "input_tokens", "output_tokens", "cached_tokens", "connect_ms", "send_lag_ms")
ON_TIME = (
    ("ttft_ms", "ttft_least"),
    ("e2e_ms", "e2e_least"),
    ("tpot_ms", "tpot_least"),
    ("tpot_ms", "tpot_most"),
)
"""A metric, and the series of what it might have been had the tester never been late."""
SERIES = (*METRICS, "ttft_est_ms", *(series for _, series in ON_TIME))

STATUSES = ("ok", "failed", "cut_off", "dropped")
COUNTED_BY: tuple[str, ...] = get_args(CountedBy)
TOTALS = (
    *("input_tokens", "output_tokens", "warmup"),
    *STATUSES,
    *("tester_errors", "abandoned", "retried", "touched", "buffered", "judged", "good"),
    *("probes", "too_long", "shortened", "asked", "answered", "cacheable", "cached"),
    *("idled", "idle_ms", "open_ms"),
    *BOUNDS,
    *COUNTED_BY,
)
"""What is summed over requests. A bound's name counts its misses."""
_WARMUP_TOTALS = 3

_NUMBERS = attrgetter(
    *("start", "ttft_ms", "tpot_ms", "e2e_ms", "connect_ms", "send_lag_ms", "late_ms", "measured_tokens"),
    *("input_tokens", "output_tokens", "requested_tokens", "cached_tokens", "idle_ms"),
)
_FLAGS = attrgetter("warmup", "touched", "buffered", "retried", "probe")


class Batch:
    """Each array has one entry a record, with NaN for None. Times are seconds since the load began."""

    def __init__(
        self, records: Sequence[Record], run: RunInfo, objectives: Objectives, probing: bool
    ) -> None:
        self.records = records
        numbers = np.array([_NUMBERS(record) for record in records], np.float64).T
        start, self.ttft, self.tpot, self.e2e, connect, lag, late, measured_tokens = numbers[:8]
        self.input, self.output, requested, cached, idle = numbers[8:]
        warmup, touched, buffered, retried, probe = np.array([_FLAGS(r) for r in records], bool).T
        status = np.array([record.status for record in records])
        ok, failed, cut_off, dropped = (status == name for name in STATUSES)
        ours = failed & np.array([record.error in TESTER_ERRORS for record in records])

        self.start: Floats = start - run.start
        self.end: Floats = self.start + np.fmax(self.e2e, 0) / 1000
        self.first: Floats = np.where(np.isnan(self.ttft), self.end, self.start + self.ttft / 1000)
        self.measured: Mask = ~warmup
        self.sent: Mask = ~dropped
        self.failure: Mask = failed | dropped

        # NeMo gives a whole batch the length of its first request, so probes and others swap lengths.
        too_long = ok & probe & (self.output > 1)
        shortened = ok & ~probe & probing & (self.output <= 1) & (requested > 1)
        ordinary = ~probe & ~shortened
        self.timed: Mask = ok & ordinary
        yields = self.timed | (cut_off & ordinary & (self.output > 0))
        self.tokens_in: Floats = np.where(yields, np.fmax(self.input, 0), 0)
        self.tokens_out: Floats = np.where(yields, np.fmax(self.output, 0), 0)

        self.objective = objectives.of(records)
        misses = objectives.misses(self.objective, ok, self.ttft, self.tpot, self.e2e, requested)
        misses &= ordinary & (ok | cut_off)
        missed = misses.any(axis=0)
        asked = self.timed & (requested > 0) & (self.output >= 0)
        cacheable = self.timed & (cached >= 0) & (self.input > 0)
        counted_by = np.array([record.counted_by or "" for record in records])
        prefilled = self.first >= run.measured_from - run.start
        if run.measured_to is not None:
            prefilled &= self.first <= run.measured_to - run.start
        totals = {
            "input_tokens": self.tokens_in * prefilled,
            "output_tokens": measured_tokens * yields,
            "warmup": warmup & self.sent,
            **dict(zip(STATUSES, (ok, failed, cut_off, dropped), strict=True)),
            "tester_errors": ours,
            "abandoned": cut_off & np.array([record.error == "abandoned" for record in records]),
            "retried": retried,
            "touched": touched & self.sent,
            "buffered": buffered & ok,
            "judged": self.timed | missed | (self.failure & ordinary & ~ours),
            "good": self.timed & ~missed,
            "probes": probe & self.sent,
            "too_long": too_long,
            "shortened": shortened,
            "asked": np.where(asked, requested, 0),
            "answered": np.where(asked, self.output, 0),
            "cacheable": np.where(cacheable, self.input, 0),
            "cached": np.where(cacheable, cached, 0),
            "idled": idle > TOUCHED_MS,
            "idle_ms": np.where(idle > TOUCHED_MS, idle, 0),
            "open_ms": np.fmax(self.e2e, 0),
            **dict(zip(BOUNDS, misses, strict=True)),
            **{name: self.timed & (counted_by == name) for name in COUNTED_BY},
        }
        self.live_totals: Floats = np.array([totals[name] for name in TOTALS], np.float64).T
        """A row of TOTALS for each record, as if none were warm-up."""
        self.totals = self.live_totals.copy()
        self.totals[warmup, _WARMUP_TOTALS:] = 0

        late = late * touched
        late_a_token = late / np.fmax(self.output - 1, 1)
        of_successes = {
            "ttft_ms": self.ttft,
            "tpot_ms": self.tpot,
            "e2e_ms": self.e2e,
            "ms_per_output_token": self.e2e / np.where(self.output > 0, self.output, np.nan),
            "input_tokens": self.input,
            "output_tokens": self.output,
            "cached_tokens": cached,
            "ttft_least": self.ttft - late,
            "e2e_least": self.e2e - late,
            "tpot_least": self.tpot - late_a_token,
            "tpot_most": self.tpot + late_a_token,
        }
        table = np.full((len(SERIES), len(records)), np.nan)
        table[[SERIES.index(name) for name in of_successes]] = list(of_successes.values())
        table[:, ~self.timed] = np.nan
        table[SERIES.index("connect_ms")] = connect
        table[SERIES.index("send_lag_ms"), self.sent] = lag[self.sent]
        table[SERIES.index("ttft_est_ms")] = np.where(ok & probe & ~too_long, self.e2e, np.nan)

        packed = [record.gaps if keep else b"" for record, keep in zip(records, yields.tolist(), strict=True)]
        self._gaps = unpack_gaps(b"".join(packed))
        self._gap_counts = np.array([len(gaps) // 2 for gaps in packed], np.intp)
        if self._gap_counts.sum() != len(self._gaps):  # A long gap takes more than one word.
            self._gap_counts = np.array([len(unpack_gaps(gaps)) for gaps in packed], np.intp)
        self.owners, self.samples = self._flatten(table)

    def _flatten(self, table: Floats) -> tuple[Ints, Samples]:
        """Every value and every gap in one run, each with the index of its record."""
        series, owners = np.nonzero(np.isfinite(table))
        gaps = self._gaps[np.repeat(self.timed, self._gap_counts)]
        values = np.concatenate((table[series, owners], gaps))
        series = np.concatenate((series, np.full(len(gaps), SERIES.index("itl_ms"))))
        gap_owners = np.repeat(np.arange(len(self.records)), self._gap_counts * self.timed)
        return np.concatenate((owners, gap_owners)), Samples(series, values)

    def samples_of(self, which: Mask) -> Samples:
        return self.samples if which.all() else self.samples.take(np.flatnonzero(which[self.owners]))

    @cached_property
    def arrivals(self) -> tuple[Floats, Floats]:
        """When output tokens came, and how many: `Record.tokens_between` for the whole batch."""
        counts = self._gap_counts
        passed = np.concatenate(([0.0], np.cumsum(self._gaps))) / 1000
        later = passed[1:] + np.repeat(self.first - passed[np.cumsum(counts) - counts], counts)
        each = self.tokens_out / (counts + 1)
        return np.concatenate((self.first, later)), np.concatenate((each, np.repeat(each, counts)))

    def tokens_between(self, begin: float, end: float) -> tuple[float, float]:
        """Input and output tokens. A prompt counts when the first of its reply arrives."""
        if begin <= self.start.min() and self.end.max() < end:
            return self.tokens_in.sum(), self.tokens_out.sum()
        times, tokens = self.arrivals
        inside = (times >= begin) & (times < end)
        return self.tokens_in[inside[: len(self.records)]].sum(), tokens[inside].sum()
