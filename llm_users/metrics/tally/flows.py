"""The figures of flows, by name."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from llm_users.config import SLO
from llm_users.datatypes.record import Flow
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.judge.conditions import judge_group
from llm_users.metrics.judge.evidence import PercentileEvidence, SloEvidence, Subject
from llm_users.metrics.stats.arrays import Floats, Mask, ratio
from llm_users.metrics.stats.histogram import Histograms, samples_of
from llm_users.metrics.stats.tails import tail_of
from llm_users.metrics.summary import FlowGroup
from llm_users.metrics.tally.columns import SILENCE_MS, TIMES_USUAL
from llm_users.metrics.tally.details import Names, commonest
from llm_users.metrics.tally.evidence import ranking_of
from llm_users.metrics.tally.group_figures import slo_figures
from llm_users.metrics.tally.intervals import latency_intervals
from llm_users.metrics.tally.timeline import Series

_FIGURE = "flow_ms"


class _Counts:
    def __init__(self) -> None:
        self.times = Histograms([_FIGURE])
        self.good = 0
        self.errors = Counter[str]()
        self.cut_off: list[tuple[float, float]] = []
        """How long each had lasted when it was cut off, and how long it had made no progress."""


class Flows:
    """Each name is judged apart, so that a common flow cannot hide a rare one."""

    def __init__(self, slo: SLO) -> None:
        self._slo = slo
        self._limits = {name: limit for name, limit in slo.limits.items() if name == _FIGURE}
        self._limit = self._limits.get(_FIGURE, np.inf)
        self._percentiles = [bound for bound in slo.percentiles if bound.figure == _FIGURE]
        self._too_slow = min([self._limit, *(each.too_slow for each in self._percentiles)])
        self._names, self._error_names = Names(), Names()
        self._counts: dict[int | None, dict[str, _Counts]] = defaultdict(lambda: defaultdict(_Counts))
        """By stage, with None for the whole run, and then by name."""
        self._over_time = defaultdict[str, Series](Series)

    def add(self, flows: Sequence[Flow], run: RunInfo) -> None:
        """A flow that is not judged counts only in the figures of an unjudged stage."""
        sorted_out = defaultdict[tuple[int | None, str], list[Flow]](list)
        began, unjudged = run.start, run.unjudged_spans(self._slo.recovery)
        for flow in (each for each in flows if not each.warmup):
            stages = {None, flow.stage}
            # One that has met its bound, or has passed it by the time of a spike, is not spoiled by that.
            start = flow.start - began
            spoiled_until = start + min(flow.flow_ms, self._too_slow) / 1000 * self._missed(flow)
            if flow.stage is not None and any(
                low <= spoiled_until and start < high for low, high in unjudged
            ):
                stages = set() if run.stages[flow.stage].judge else {flow.stage}
            for stage in stages:
                sorted_out[stage, self._names.kept(flow.name)].append(flow)
        for (stage, name), mine in sorted_out.items():
            counts = self._counts[stage][name]
            ended = [(flow.start - began, flow.flow_ms) for flow in mine if flow.status == "ok"]
            starts, times = np.array(ended, np.float64).reshape(-1, 2).T
            if stage is None:
                self._over_time[name].add(starts, times)
            counts.times.add(samples_of(times))
            counts.good += int((times <= self._limit).sum())
            counts.cut_off += [
                (flow.flow_ms, flow.flow_ms if flow.silent_ms is None else flow.silent_ms)
                for flow in mine
                if flow.status == "cut_off"
            ]
            counts.errors.update(
                self._error_names.kept(f.error or f.status) for f in mine if f.status == "failed"
            )

    def for_outages(self, flows: Sequence[Flow], began: float) -> tuple[Floats, Mask]:
        """The starts of those that came to an end or past a bound, and which of them missed."""
        known = [each for each in flows if not each.warmup and (each.status == "ok" or self._missed(each))]
        return np.array([flow.start - began for flow in known]), np.array([*map(self._missed, known)], bool)

    def _missed(self, flow: Flow) -> bool:
        return flow.status == "failed" or flow.flow_ms > self._too_slow

    def figures(self, stage: int | None, begin: float, end: float, excused_ms: float) -> dict[str, FlowGroup]:
        """A flow has not hung unless it made no progress for longer than `excused_ms`."""
        found = self._counts.get(stage, {})
        return {name: self._figures(name, found[name], begin, end, excused_ms) for name in sorted(found)}

    def _evidence(self, name: str, counts: _Counts, excused_ms: float) -> SloEvidence:
        stats, (lasted, silent) = counts.times.stats(_FIGURE), np.array(counts.cut_off).reshape(-1, 2).T
        ok, failed = stats.count if stats else 0, counts.errors.total()
        hung = silent >= (max(SILENCE_MS, excused_ms, TIMES_USUAL * stats.p99) if stats else np.inf)

        return SloEvidence(
            subject=Subject("flow", name),
            slo=self._slo,
            ok=ok,
            failed=failed,
            hung=int(hung.sum()),
            unfinished=len(lasted),
            giving=int((silent < np.minimum(lasted, SILENCE_MS)).sum()),
            limits=self._limits,
            judged=ok + failed + int((hung | (lasted > self._limit)).sum()),
            good=counts.good,
            percentiles=[
                PercentileEvidence(
                    bound, ranking_of(counts.times, _FIGURE, bound, int((lasted > bound.limit).sum()))
                )
                for bound in self._percentiles
            ],
        )

    def _figures(self, name: str, counts: _Counts, begin: float, end: float, excused_ms: float) -> FlowGroup:
        seen, metrics = self._evidence(name, counts, excused_ms), {_FIGURE: counts.times.stats(_FIGURE)}
        judged = judge_group(seen.subject, [seen])
        return FlowGroup(
            sent=seen.ok + seen.failed + len(counts.cut_off),
            ok=seen.ok,
            failed=seen.failed,
            cut_off=len(counts.cut_off),
            hung=seen.hung,
            error_rate=ratio(seen.failures, seen.ok + seen.failures),
            flows_per_s=ratio(seen.ok, end - begin),
            metrics=metrics,
            intervals=latency_intervals(metrics, [_FIGURE], self._over_time[name], begin, end),
            tails={_FIGURE: tail_of(counts.times, _FIGURE)},
            errors=commonest(counts.errors),
            slo=slo_figures(judged, self._slo, self._limits, ratio(seen.good, seen.judged)),
            checks=judged.checks,
        )
