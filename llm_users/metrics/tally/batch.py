"""Which request counts for which figure. That is decided here, once, for a batch of records at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from llm_users.datatypes.figures import FIGURES, LATENCIES, REQUEST_BOUNDS, names_of
from llm_users.datatypes.record import CUT_SHARE, CUT_TOKENS, TOUCHED_MS, WHOLLY_CACHED, Record
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.stats.arrays import Floats, Ints, Mask
from llm_users.metrics.stats.histogram import Samples
from llm_users.metrics.summary import OnTime
from llm_users.metrics.tally.bounds import ROW, Lateness, Slos, lateness_of
from llm_users.metrics.tally.columns import Columns
from llm_users.metrics.tally.service import ServiceTimes
from llm_users.metrics.tally.totals import COUNTED_BY, MEASURED_ONLY, Column, Totals, Work, pack

METRICS = (*LATENCIES, *names_of("amount", "tester"))
ON_TIME: dict[OnTime, dict[str, str]] = {
    "least": {name: f"{name}.least" for name in REQUEST_BOUNDS if FIGURES[name].column},
    "most": {"tpot_ms": "tpot_ms.most"},
}
"""The series of the least and the most that a figure may have been, had the tester never been late."""
_OF_EACH = (*METRICS, "ttft_est_ms", *ON_TIME["least"].values(), *ON_TIME["most"].values())
UNFINISHED = {name: (f"{name}.measured", f"{name}.reached") for name in REQUEST_BOUNDS}
"""The series of unfinished requests: what was measured in them, and what the rest is known to exceed."""
SERIES = (*_OF_EACH, *(name for pair in UNFINISHED.values() for name in pair))
_COLUMNS = [name for name in METRICS if FIGURES[name].column]
_OF_SUCCESSES = np.array([name not in names_of("tester", "estimate") for name in _OF_EACH])
_NEW_SHARE = 0.1
_ITL = SERIES.index("itl_ms")
_COUNTED_BY: dict[str | None, int] = {name: index for index, name in enumerate(COUNTED_BY)}


class Batch(Columns):
    def __init__(
        self,
        records: Sequence[Record],
        run: RunInfo,
        slos: Slos,
        probing: bool,
        scenario_number: Callable[[str], int],
        service_times: ServiceTimes,
        pause: Callable[[], object],
    ) -> None:
        super().__init__(records, run.start, pause)
        self.scenario = self.numbered("scenario", scenario_number)
        self._service_s = service_times.of(self, self.scenario)
        pause()
        # NeMo gives a whole batch the length of its first request, so probes and others swap lengths.
        self._long_probe = self.ok & self.probe & (self.output > 1)
        self._shortened = self.ok & ~self.probe & probing & (self.output <= 1) & (self.requested > 1)
        self.ordinary: Mask = ~self.probe & ~self._shortened & ~self.superseded
        self.timed: Mask = self.ok & self.ordinary
        """The requests whose latencies count."""
        self._has_tokens = self.timed | (self.cut_off & self.ordinary & (self.output > 0))
        self.tokens_in: Floats = np.fmax(self.input, 0) * self._has_tokens
        self.tokens_out: Floats = np.fmax(self.output, 0) * self._has_tokens

        lateness = lateness_of(self)
        self.slo = self.numbered("scenario", lambda name: slos.index.get(name, 0))
        self.tenant = self.numbered("scenario", lambda name: slos.tenants.get(name, 0))
        """0 for the main load."""
        self.bounds = bounds = slos.apply(self, self.slo, lateness)
        self.part: Ints = np.where(self._excused(run, slos), ~self.slo, self.slo)
        """The index of its SLO. For a request that is not judged, its complement, which is below 0."""
        self._misses = bounds.misses & self.ordinary & (self.ok | self.unfinished)
        self.missed: Mask = self._misses.any(axis=0)
        # Earlier definitions left these out of the attainment, and a stored figure stays as it was.
        self._within = self.timed | (bounds.shown_within & self.ordinary & (run.definitions >= 3))
        self._good = self._within & ~self.missed & ~bounds.unproven & ~bounds.exempt
        self.judgeable: Mask = self.ordinary & ~self.missed & ~bounds.unproven
        """If it turns out to have hung, it is one more request that was judged."""
        pause()

        end = math.inf if run.measured_to is None else run.measured_to - run.start
        work = self.work_between(run.measured_from - run.start, end)
        arrived = self.column("measured_tokens") * self._has_tokens
        work.output_tokens = np.where(self.streamed, arrived, work.output_tokens)
        self.live_totals = pack(self._totals(work))
        """A row of totals for each record, as if none were warm-up."""
        self.totals = self.live_totals.copy()
        self.totals[self.warmup, MEASURED_ONLY] = 0
        pause()
        self._set_samples(self._series(lateness))

    def _excused(self, run: RunInfo, slos: Slos) -> Mask:
        """It started in an unjudged stage or in the time to recover from one, or such a stage spoiled it."""
        excused, stage = np.zeros(len(self.records), bool), self.column("stage")
        recovery = slos.slos[0].recovery
        for index, phase in enumerate(run.stages):
            if not phase.judge:
                recovered = phase.until + recovery - run.start if recovery else -math.inf
                excused |= (stage == index) | ((stage > index) & (self.start < recovered))
                began = phase.start - run.start
                was_late = 1000 * (np.minimum(self.first, began) - self.start) > slos.first_limits(self.slo)
                spoiled = self.failed | (self.ok & self.bounds.over_a_limit)
                excused |= (stage < index) & (self.end > began) & spoiled & ~was_late
        return excused

    def for_outages(self) -> tuple[Mask, Mask]:
        """The requests that were measured and came to an end or past a bound, and those that missed."""
        missed = (self.failure & ~self.tester_error) | (self.bounds.too_slow & (self.ok | self.cut_off))
        return (missed | self.ok | self.giving) & self.ordinary & self.measured, missed

    def new_prompts_cut(self) -> int:
        """The prompts that repeat no earlier one, and were counted too low: no cache explains that.

        Of two alike that are open at once, the wrong one may be taken for the first. So each repeat that
        was counted in full makes up for one, and the sum over a run is what counts.
        """
        known = self.ok & np.isnan(self.cached) & (self.ideal >= 0)
        new, low = self.ideal < _NEW_SHARE * self.input, self.input < self.prompt / 2 - CUT_TOKENS
        whole = self.input >= CUT_SHARE * self.prompt
        return int((known & new & low & (self.input > WHOLLY_CACHED)).sum() - (known & ~new & whole).sum())

    def work_between(self, begin: float, end: float) -> Work[Column]:
        """A streamed reply's prompt counts at its first token. Other work is spread over its service time."""
        spread = self._service_s > 0
        inside = np.minimum(self.end, end) - np.maximum(self.end - self._service_s, begin)
        share_of_service = np.clip(inside / np.maximum(self._service_s, 1e-9), 0, 1)
        shares = np.where(spread, share_of_service, self.shares_between(begin, end))
        done, read = shares * self.ok, np.where(spread, shares, (self.first >= begin) & (self.first < end))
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
        judged_by_figures = timed | (self.cut_off & self.ordinary)
        unmeasured = bounds.unmeasured & judged_by_figures
        # A late read can merge a reply's events, so that it is we who left it without a TPOT.
        provable = self._within & ~bounds.exempt & (~bounds.unproven | self.touched)
        asked = timed & (self.requested > 0) & (self.output >= 0)
        generates = timed & np.isnan(self.items)
        cut = timed & (self.input < np.minimum(CUT_SHARE * self.prompt, self.prompt - CUT_TOKENS))
        counted_by = self.numbered("counted_by", lambda name: _COUNTED_BY.get(name, -1))
        canary, idle = self.column("canary"), self.column("idle_ms")
        return Totals(
            warmup=self.warmup & self.sent,
            ok=self.ok,
            failed=self.failed,
            cut_off=self.cut_off,
            dropped=self.dropped,
            superseded=self.superseded,
            tester_errors=self.tester_error,
            touched=self.touched & self.sent,
            judged=self._good | self.missed | (self.failure & self.ordinary & ~self.tester_error),
            good=self._good,
            timed_out=self.timed_out & ~self.superseded,
            abandoned=self.abandoned,
            abandoned_waiting=self.abandoned & ~self.streamed,
            retried=self.flag("retried"),
            buffered=self.buffered & self.ok,
            held_for_ack=self.held_for_ack & self.ok,
            no_text=self.flag("no_text") & timed,
            refusals=(self.numbered("doubts", lambda doubts: "refused" in doubts) > 0)
            & timed
            & ~self.flag("no_text"),
            giving=self.giving,
            cut_off_within=self._good & self.cut_off,
            calls=self.column("calls") * timed,
            broken_calls=self.column("broken_calls") * timed,
            cut_calls=self.column("cut_calls") * timed,
            with_broken_call=self.flag("broken_calls") & timed,
            canaries=canary >= 0,
            canaries_back=canary > 0,
            good_at_least=provable & ~bounds.misses_at_least,
            good_at_most=self._good & ~bounds.misses_at_most,
            unproven=bounds.unproven & judged_by_figures & ~self.missed,
            unjudged=unmeasured.any(axis=0) & ~self.missed,
            probes=self.probe & self.sent,
            long_probes=self._long_probe,
            shortened=self._shortened,
            with_limit=asked,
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
            idle_ms=idle * (idle > TOUCHED_MS),
            brief_idle_ms=idle * (idle <= TOUCHED_MS),
            open_ms=np.fmax(self.e2e, 0) * ~self.superseded,
            work=work,
            misses=dict(zip(ROW, self._misses, strict=True)),
            unmeasured=dict(zip(ROW, unmeasured, strict=True)),
            counted_by={name: timed & (counted_by == index) for index, name in enumerate(COUNTED_BY)},
        )

    def _series(self, lateness: Lateness) -> Floats:
        """A row for each of the first SERIES, with NaN where a record has no value. That of ITL is empty."""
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
        table = np.array([values[name] for name in _OF_EACH])
        if not self.timed.all():
            table[_OF_SUCCESSES[:, None] & ~self.timed] = np.nan
            table[:, self.dropped] = np.nan
        return table

    def _set_samples(self, table: Floats) -> None:
        """Every gap and every value in one array, each with the index of its record. Latencies come first."""
        known, kept = np.isfinite(table), self.own_gaps_of(self.timed)
        (series, owners), gaps, gap_owners = np.nonzero(known), self.gaps[kept], self.gap_owners[kept]
        parts: list[tuple[Any, Any, Any]] = [
            (gap_owners, np.full(len(gaps), _ITL), gaps),
            (owners, series, table[known]),
        ]
        if self.unfinished.any():
            parts += self._unfinished_samples()
        self.owners, numbers, values = map(np.concatenate, zip(*parts, strict=True))
        self.samples = Samples(numbers, values)
        self.latencies = slice(len(gaps) + np.count_nonzero(known[: len(LATENCIES)]))
        self.latency_sums: Floats = np.where(known, table, 0)[: len(LATENCIES)].T
        """For each record, the sum of its samples of each of LATENCIES."""
        self.latency_sums[:, _ITL] = np.bincount(gap_owners, gaps, len(self.records))

    def _unfinished_samples(self) -> Iterator[tuple[Ints, Ints, Floats]]:
        """The records, the series and the values. Of ITL, all but the last silence is measured."""
        which = self.unfinished & self.ordinary
        for name, (measured, reached) in UNFINISHED.items():
            values, exact = self.bounds.reached[ROW[name]], self.bounds.exact[ROW[name]]
            if name == "itl_ms":
                kept = self.own_gaps_of(which)
                yield (
                    self.gap_owners[kept],
                    np.full(len(self.gaps[kept]), SERIES.index(measured)),
                    self.gaps[kept],
                )
                values, exact = np.where(self.streamed, self.silent, np.nan), np.zeros_like(exact)
            owners = np.flatnonzero(which & (values >= 0))
            yield (
                owners,
                np.where(exact[owners], SERIES.index(measured), SERIES.index(reached)),
                values[owners],
            )

    def samples_of(self, which: Mask) -> Samples:
        return self.samples if which.all() else self.samples.take(np.flatnonzero(which[self.owners]))
