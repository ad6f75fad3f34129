"""Which request counts for which figure. That is decided here, once, for a batch of records at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from llm_users.datatypes.figures import FIGURES, LATENCIES, REQUEST_BOUNDS, names_of
from llm_users.datatypes.record import TOUCHED_MS, Record
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.stats.arrays import Floats, Ints, Mask
from llm_users.metrics.stats.histogram import Samples
from llm_users.metrics.summary import OnTime
from llm_users.metrics.tally.bounds import ROW, Lateness, Slos, lateness_of
from llm_users.metrics.tally.columns import Columns
from llm_users.metrics.tally.totals import COUNTED_BY, MEASURED_ONLY, Column, Totals, Work, pack

METRICS = (*LATENCIES, *names_of("amount", "tester"))
ON_TIME: dict[OnTime, dict[str, str]] = {
    "least": {name: f"{name}.least" for name in REQUEST_BOUNDS if FIGURES[name].column},
    "most": {"tpot_ms": "tpot_ms.most"},
}
"""The series of the least and the most that a figure may have been, had the tester never been late."""
SERIES = (*METRICS, "ttft_est_ms", *ON_TIME["least"].values(), *ON_TIME["most"].values())
_COLUMNS = [name for name in METRICS if FIGURES[name].column]
_OF_SUCCESSES = np.array([name not in names_of("tester", "estimate") for name in SERIES])
_ITL = SERIES.index("itl_ms")
_COUNTED_BY: dict[str | None, int] = {name: index for index, name in enumerate(COUNTED_BY)}

_CUT_SHARE, _CUT_TOKENS = 0.75, 64
"""A server's count this far below ours is more than two tokenizers differ by."""


class Batch(Columns):
    def __init__(
        self, records: Sequence[Record], run: RunInfo, slos: Slos, probing: bool, pause: Callable[[], object]
    ) -> None:
        super().__init__(records, run.start, pause)
        pause()
        # NeMo gives a whole batch the length of its first request, so probes and others swap lengths.
        self._long_probe = self.ok & self.probe & (self.output > 1)
        self._shortened = self.ok & ~self.probe & probing & (self.output <= 1) & (self.requested > 1)
        self.ordinary: Mask = ~self.probe & ~self._shortened
        self.timed: Mask = self.ok & self.ordinary
        """The requests whose latencies count."""
        self._has_tokens = self.timed | (self.cut_off & self.ordinary & (self.output > 0))
        self.tokens_in: Floats = np.fmax(self.input, 0) * self._has_tokens
        self.tokens_out: Floats = np.fmax(self.output, 0) * self._has_tokens

        lateness = lateness_of(self)
        self.slo = self.numbered("scenario", lambda name: slos.index.get(name, 0))
        self.bounds = bounds = slos.apply(self, self.slo, lateness)
        self._misses = bounds.misses & self.ordinary & (self.ok | self.cut_off)
        self.missed: Mask = self._misses.any(axis=0)
        self._good = self.timed & ~self.missed & ~bounds.unproven & ~bounds.exempt
        pause()

        end = math.inf if run.measured_to is None else run.measured_to - run.start
        work = self.work_between(run.measured_from - run.start, end)
        work.output_tokens = self.column("measured_tokens") * self._has_tokens
        self.live_totals = pack(self._totals(work))
        """A row of totals for each record, as if none were warm-up."""
        self.totals = self.live_totals.copy()
        self.totals[self.warmup, MEASURED_ONLY] = 0
        pause()
        self._set_samples(self._series(lateness))

    def work_between(self, begin: float, end: float) -> Work[Column]:
        """A prompt that gets a reply counts when the first of that reply arrives."""
        shares = self.shares_between(begin, end)
        inside = np.minimum(self.end, end) - np.maximum(self.start, begin)
        spread = np.clip(inside / np.maximum(self.end - self.start, 1e-9), 0, 1)
        done = np.where(self.streamed | (self.end == self.start), shares, spread) * self.ok
        read = np.where(self.items >= 0, done, (self.first >= begin) & (self.first < end))
        return Work(
            input_tokens=self.tokens_in * read,
            output_tokens=self.tokens_out * shares,
            done=done,
            done_well=done * self._good,
            items=done * np.fmax(self.items, 0),
            audio_s=done * np.fmax(self.audio_s, 0),
        )

    def _totals(self, work: Work[Column]) -> Totals[Column]:
        bounds, timed, tokens = self.bounds, self.timed, self.tokens_in
        unmeasured = bounds.unmeasured & timed
        # A late read can merge a reply's events, so that it is we who left it without a TPOT.
        provable = timed & ~bounds.exempt & (~bounds.unproven | self.touched)
        asked = timed & (self.requested > 0) & (self.output >= 0)
        generates = timed & np.isnan(self.items)
        cut = timed & (self.input < np.minimum(_CUT_SHARE * self.prompt, self.prompt - _CUT_TOKENS))
        counted_by = self.numbered("counted_by", lambda name: _COUNTED_BY.get(name, -1))
        canary, idle = self.column("canary"), self.column("idle_ms")
        return Totals(
            warmup=self.warmup & self.sent,
            ok=self.ok,
            failed=self.failed,
            cut_off=self.cut_off,
            dropped=self.dropped,
            tester_errors=self.tester_error,
            touched=self.touched & self.sent,
            judged=self._good | self.missed | (self.failure & self.ordinary & ~self.tester_error),
            good=self._good,
            timed_out=self.timed_out,
            abandoned=self.abandoned,
            retried=self.flag("retried"),
            buffered=self.buffered & self.ok,
            held_for_ack=self.held_for_ack & self.ok,
            no_text=self.flag("no_text") & timed,
            canaries=canary >= 0,
            canaries_back=canary > 0,
            good_at_least=provable & ~bounds.misses_at_least,
            good_at_most=self._good & ~bounds.misses_at_most,
            unproven=bounds.unproven & timed & ~self.missed,
            unjudged=unmeasured.any(axis=0) & ~self.missed,
            probes=self.probe & self.sent,
            long_probes=self._long_probe,
            shortened=self._shortened,
            tokens_asked=np.where(asked, self.requested, 0),
            tokens_answered=self.tokens_out * asked,
            prompts_cut=cut,
            cut_tokens_sent=np.where(cut, self.prompt, 0),
            cut_tokens_read=tokens * cut,
            # Some servers leave the cached count out when it is 0.
            cacheable=tokens * generates,
            cached=np.minimum(np.fmax(self.cached, 0), tokens) * generates,
            cache_reports=generates & (self.cached >= 0),
            ideal=np.minimum(np.fmax(self.ideal, 0), tokens) * timed,
            ideal_base=tokens * (timed & (self.ideal >= 0)),
            with_items=self.items >= 0,
            with_audio=self.audio_s >= 0,
            late_sends=(self.lag > TOUCHED_MS) & self.sent,
            late_reads=np.maximum(self.late_first, self.late_last) > TOUCHED_MS,
            late_gaps=np.bincount(self.gap_owners[~self.own_gaps], minlength=len(timed)) * timed,
            idled=idle > TOUCHED_MS,
            idle_ms=idle * (idle > TOUCHED_MS),
            open_ms=np.fmax(self.e2e, 0),
            work=work,
            misses=dict(zip(ROW, self._misses, strict=True)),
            unmeasured=dict(zip(ROW, unmeasured, strict=True)),
            counted_by={name: timed & (counted_by == index) for index, name in enumerate(COUNTED_BY)},
        )

    def _series(self, lateness: Lateness) -> Floats:
        """A row for each of SERIES, with NaN where a record has no value. That of ITL is empty."""
        values = {name: self.column(name) for name in _COLUMNS}
        values["itl_ms"] = np.full(len(self.records), np.nan)
        values["ms_per_output_token"] = self.e2e / np.where(self.output > 0, self.output, np.nan)
        values["user_tokens_per_s"] = 1000 / np.where(self.tpot > 0, self.tpot, np.nan)
        values["ttft_est_ms"] = np.where(self.ok & self.probe & ~self._long_probe, self.e2e, np.nan)
        shifts: dict[OnTime, Floats] = {"least": -lateness.added, "most": lateness.taken}
        for case, series in ON_TIME.items():
            values |= {
                own: np.maximum(values[name] + shifts[case][ROW[name]], 0) for name, own in series.items()
            }
        table = np.array([values[name] for name in SERIES])
        if not self.timed.all():
            table[_OF_SUCCESSES[:, None] & ~self.timed] = np.nan
            table[:, self.dropped] = np.nan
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
