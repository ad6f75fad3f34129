"""Which request counts for which figure. That is decided here, once, for a batch of records at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from llm_users.datatypes.record import TOUCHED_MS, CountedBy, Record
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.columns import STATUSES, Columns
from llm_users.metrics.histogram import Floats, Ints, Mask, Samples
from llm_users.metrics.objectives import BOUNDS, Objectives

LATENCIES = ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "ms_per_output_token", "first_answer_ms")
_LENGTHS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
METRICS = (*LATENCIES, "user_tokens_per_s", *_LENGTHS, "connect_ms", "send_lag_ms")
ON_TIME = {
    "least": {name: f"{name}.least" for name in ("ttft_ms", "tpot_ms", "e2e_ms", "first_answer_ms")},
    "most": {"tpot_ms": "tpot_ms.most"},
}
"""The series of the least and the most that a metric may have been, had the tester never been late."""
SERIES = (*METRICS, "ttft_est_ms", *ON_TIME["least"].values(), *ON_TIME["most"].values())
_ITL = SERIES.index("itl_ms")

COUNTED_BY: tuple[str, ...] = get_args(CountedBy)
_COUNTED_BY: dict[str | None, int] = {name: index for index, name in enumerate(COUNTED_BY)}
WORK = ("input_tokens", "output_tokens", "done", "done_well", "items", "audio_s")
"""What is done inside a stretch of time, whenever its request was sent."""
_WARMUP_COUNTS = (*WORK, "warmup")
TOTALS = (
    *_WARMUP_COUNTS,
    *STATUSES,
    *("hung", "timed_out", "tester_errors", "abandoned", "retried", "buffered", "held"),
    *("canaries", "canaries_back", "no_text"),
    *("judged", "good", "good_at_least", "good_at_most", "unproven", "unjudged"),
    *("probes", "too_long", "shortened", "asked", "answered", "prompts_cut", "prompts_sent", "prompts_read"),
    *("cacheable", "cached", "cache_reports", "ideal_base", "ideal", "with_items", "with_audio_s"),
    *("touched", "late_sends", "late_reads", "late_gaps", "idled", "idle_ms", "open_ms"),
    *BOUNDS,
    *(f"{name}.unmeasured" for name in BOUNDS),
    *COUNTED_BY,
)
"""What is summed over requests. A bound's name counts its misses. `hung` is only known at the end."""

Totals = Mapping[str, float]

_CUT_SHARE, _CUT_TOKENS = 0.75, 64
"""A server's count this far below ours is more than two tokenizers differ by."""


def named(row: Floats) -> Totals:
    return dict(zip(TOTALS, row.tolist(), strict=True))


def failures(totals: Totals) -> tuple[float, float]:
    """The server's failures, and the requests of which the error rate is a share."""
    failed = totals["failed"] - totals["tester_errors"] + totals["dropped"] + totals["hung"]
    return failed, failed + totals["ok"]


class Batch(Columns):
    def __init__(
        self,
        records: Sequence[Record],
        run: RunInfo,
        objectives: Objectives,
        probing: bool,
        pause: Callable[[], object],
    ) -> None:
        super().__init__(records, run.start, pause)
        pause()
        # NeMo gives a whole batch the length of its first request, so probes and others swap lengths.
        self._too_long = self.ok & self.probe & (self.output > 1)
        self._shortened = self.ok & ~self.probe & probing & (self.output <= 1) & (self.requested > 1)
        self.ordinary: Mask = ~self.probe & ~self._shortened
        self.timed: Mask = self.ok & self.ordinary
        self._yields = self.timed | (self.cut_off & self.ordinary & (self.output > 0))
        self.tokens_in: Floats = np.fmax(self.input, 0) * self._yields
        self.tokens_out: Floats = np.fmax(self.output, 0) * self._yields

        least, most = self._lateness()
        self.objective = self.numbered("scenario", lambda name: objectives.index.get(name, 0))
        self.standing = objectives.standing(self, self.objective, least, most)
        misses = self.standing.misses & self.ordinary & (self.ok | self.cut_off)
        self.missed: Mask = misses.any(axis=0)
        self._good = self.timed & ~self.missed & ~self.standing.unproven & ~self.standing.exempt
        pause()

        end = math.inf if run.measured_to is None else run.measured_to - run.start
        work = self.work_between(run.measured_from - run.start, end)
        work[WORK.index("output_tokens")] = self.measured_tokens * self._yields
        totals = {
            **dict(zip(WORK, work, strict=True)),
            **dict(zip(BOUNDS, misses, strict=True)),
            **self._outcomes(),
            **self._token_counts(),
            **self._delays(),
        }
        self.live_totals: Floats = np.array([totals[name] for name in TOTALS], np.float64).T
        """A row of TOTALS for each record, as if none were warm-up."""
        self.totals = self.live_totals.copy()
        self.totals[self.warmup, len(_WARMUP_COUNTS) :] = 0
        pause()
        self._set_samples(self._values(least, most))

    def _lateness(self) -> tuple[Floats, Floats]:
        """For each of BOUNDS, the most that our lateness may have added to it, and taken from it."""
        # TPOT's span may hold fewer tokens than the reply, as with hidden reasoning.
        spanned = (self.e2e - self.ttft) / np.where(self.tpot > 0, self.tpot, np.nan)
        steps = np.fmax(np.fmin(self.output - 1, spanned), 1)
        first, last, none = self.lag + self.late_first, self.lag + self.late_last, np.zeros(len(steps))
        added = np.array([first, self.late_last / steps, last, first, none])
        taken = np.array([none, self.late_first / steps, none, none, none])
        return added * self.touched, taken * self.touched

    def work_between(self, begin: float, end: float) -> Floats:
        """A row for each of WORK. A prompt that gets a reply counts when the first of that arrives."""
        shares = self.shares_between(begin, end)
        inside = np.minimum(self.end, end) - np.maximum(self.start, begin)
        spread = np.clip(inside / np.maximum(self.end - self.start, 1e-9), 0, 1)
        done = np.where(self.streamed | (self.end == self.start), shares, spread) * self.ok
        read = np.where(self.items >= 0, done, (self.first >= begin) & (self.first < end))
        tokens = self.tokens_in * read, self.tokens_out * shares
        return np.array([*tokens, done, done * self._good, *(done * np.fmax([self.items, self.audio], 0))])

    def _outcomes(self) -> dict[str, NDArray[Any]]:
        standing, timed = self.standing, self.timed
        unmeasured = standing.unmeasured & timed
        unproven = standing.unproven & timed & ~self.missed
        # A late read can merge a reply's events, so that it is we who left it without a TPOT.
        provable = timed & ~standing.exempt & (~standing.unproven | self.touched)
        return {
            **dict(zip(STATUSES, (self.ok, self.failed, self.cut_off, self.dropped), strict=True)),
            **{f"{name}.unmeasured": row for name, row in zip(BOUNDS, unmeasured, strict=True)},
            "warmup": self.warmup & self.sent,
            "hung": np.zeros(len(timed)),
            "timed_out": self.timed_out,
            "tester_errors": self.ours,
            "abandoned": self.abandoned,
            "retried": self.retried,
            "buffered": self.buffered & self.ok,
            "held": self.held & self.ok,
            "no_text": self.no_text & timed,
            "canaries": self.canary >= 0,
            "canaries_back": self.canary > 0,
            "judged": self._good | self.missed | (self.failure & self.ordinary & ~self.ours),
            "good": self._good,
            "good_at_least": provable & ~standing.misses_at_least,
            "good_at_most": self._good & ~standing.misses_at_most,
            "unproven": unproven,
            "unjudged": unmeasured.any(axis=0) & ~self.missed,
            "probes": self.probe & self.sent,
            "too_long": self._too_long,
            "shortened": self._shortened,
            "with_items": self.items >= 0,
            "with_audio_s": self.audio >= 0,
        }

    def _token_counts(self) -> dict[str, NDArray[Any]]:
        timed, tokens = self.timed, self.tokens_in
        asked = timed & (self.requested > 0) & (self.output >= 0)
        generates = timed & np.isnan(self.items)
        cut = timed & (self.input < np.minimum(_CUT_SHARE * self.prompt, self.prompt - _CUT_TOKENS))
        counted_by = self.numbered("counted_by", lambda name: _COUNTED_BY.get(name, -1))
        return {
            "asked": np.where(asked, self.requested, 0),
            "answered": self.tokens_out * asked,
            "prompts_cut": cut,
            "prompts_sent": np.where(cut, self.prompt, 0),
            "prompts_read": tokens * cut,
            # Some servers leave the cached count out when it is 0.
            "cacheable": tokens * generates,
            "cached": np.minimum(np.fmax(self.cached, 0), tokens) * generates,
            "cache_reports": generates & (self.cached >= 0),
            "ideal_base": tokens * (timed & (self.ideal >= 0)),
            "ideal": np.minimum(np.fmax(self.ideal, 0), tokens) * timed,
            **{name: timed & (counted_by == index) for index, name in enumerate(COUNTED_BY)},
        }

    def _delays(self) -> dict[str, NDArray[Any]]:
        idled = self.idle > TOUCHED_MS
        return {
            "touched": self.touched & self.sent,
            "late_sends": (self.lag > TOUCHED_MS) & self.sent,
            "late_reads": np.maximum(self.late_first, self.late_last) > TOUCHED_MS,
            "late_gaps": np.bincount(self.gap_owners[~self.own_gaps], minlength=len(idled)) * self.timed,
            "idled": idled,
            "idle_ms": self.idle * idled,
            "open_ms": np.fmax(self.e2e, 0),
        }

    def _values(self, least: Floats, most: Floats) -> Floats:
        """A row for each of SERIES. That of ITL is empty."""
        measured = {
            "ttft_ms": self.ttft,
            "tpot_ms": self.tpot,
            "e2e_ms": self.e2e,
            "first_answer_ms": self.answer,
        }
        of_successes = {
            **measured,
            "ms_per_output_token": self.e2e / np.where(self.output > 0, self.output, np.nan),
            "user_tokens_per_s": 1000 / np.where(self.tpot > 0, self.tpot, np.nan),
            **dict(zip(_LENGTHS, (self.input, self.output, self.cached, self.reasoning), strict=True)),
            **{
                series: np.maximum(measured[name] + shifts[BOUNDS.index(name)], 0)
                for case, shifts in (("least", -least), ("most", most))
                for name, series in ON_TIME[case].items()
            },
        }
        table = np.full((len(SERIES), len(self.records)), np.nan)
        table[[SERIES.index(name) for name in of_successes]] = list(of_successes.values())
        table[:, ~self.timed] = np.nan
        table[SERIES.index("connect_ms")] = self.connect
        table[SERIES.index("send_lag_ms"), self.sent] = self.lag[self.sent]
        table[SERIES.index("ttft_est_ms")] = np.where(
            self.ok & self.probe & ~self._too_long, self.e2e, np.nan
        )
        return table

    def _set_samples(self, table: Floats) -> None:
        """Every gap and every value in one array, each with the index of its record. Latencies come first."""
        known, kept = np.isfinite(table), self.own_gaps_of(self.timed)
        (series, owners), gaps, gap_owners = np.nonzero(known), self.gaps[kept], self.gap_owners[kept]
        self.owners: Ints = np.concatenate((gap_owners, owners))
        self.samples = Samples(
            np.concatenate((np.full(len(gaps), _ITL), series)), np.concatenate((gaps, table[known]))
        )
        self.latencies = slice(len(gaps) + np.count_nonzero(known[: len(LATENCIES)]))
        self.latency_sums: Floats = np.where(known, table, 0)[: len(LATENCIES)].T
        """For each record, the sum of its samples of each of LATENCIES."""
        self.latency_sums[:, _ITL] = np.bincount(gap_owners, gaps, len(self.records))

    def samples_of(self, which: Mask) -> Samples:
        return self.samples if which.all() else self.samples.take(np.flatnonzero(which[self.owners]))
