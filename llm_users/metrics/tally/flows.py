"""The figures of flows, by name."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from llm_users.config import SLO
from llm_users.datatypes.record import Flow
from llm_users.metrics.judge.conditions import judge_group
from llm_users.metrics.judge.evidence import PercentileEvidence, SloEvidence, Subject
from llm_users.metrics.stats.arrays import ratio
from llm_users.metrics.stats.histogram import Histograms, samples_of
from llm_users.metrics.stats.tails import tail_of
from llm_users.metrics.summary import FlowGroup
from llm_users.metrics.tally.details import Names, commonest
from llm_users.metrics.tally.evidence import ranking_of
from llm_users.metrics.tally.group_figures import slo_figures
from llm_users.metrics.tally.hung import SILENCE_MS, TIMES_P99
from llm_users.metrics.tally.intervals import latency_intervals
from llm_users.metrics.tally.timeline import Series

_FIGURE = "flow_ms"


class _Counts:
    def __init__(self) -> None:
        self.times = Histograms([_FIGURE])
        self.good = self.abandoned = 0
        self.errors = Counter[str]()
        self.cut_off: list[float] = []
        """How long each had lasted when it was cut off."""


class Flows:
    """Each name is judged apart, so that a common flow cannot hide a rare one."""

    def __init__(self, slo: SLO) -> None:
        self._slo = slo
        self._limits = {name: limit for name, limit in slo.limits.items() if name == _FIGURE}
        self._limit = self._limits.get(_FIGURE, np.inf)
        self._percentiles = [bound for bound in slo.percentiles if bound.figure == _FIGURE]
        self._names, self._error_names = Names(), Names()
        self._counts: dict[int | None, dict[str, _Counts]] = defaultdict(lambda: defaultdict(_Counts))
        """By stage, with None for the whole run, and then by name."""
        self._over_time = defaultdict[str, Series](Series)

    def add(self, flows: Sequence[Flow], began: float) -> None:
        sorted_out = defaultdict[tuple[int | None, str], list[Flow]](list)
        for flow in flows:
            for stage in () if flow.warmup else {None, flow.stage}:
                sorted_out[stage, self._names.kept(flow.name)].append(flow)
        for (stage, name), mine in sorted_out.items():
            counts = self._counts[stage][name]
            ended = [(flow.start - began, flow.flow_ms) for flow in mine if flow.status == "ok"]
            starts, times = np.array(ended, np.float64).reshape(-1, 2).T
            if stage is None:
                self._over_time[name].add(starts, times)
            counts.times.add(samples_of(times))
            counts.good += int((times <= self._limit).sum())
            cut_off = [flow for flow in mine if flow.status == "cut_off"]
            counts.cut_off += [flow.flow_ms for flow in cut_off if flow.error != "abandoned"]
            counts.abandoned += sum(flow.error == "abandoned" for flow in cut_off)
            counts.errors.update(
                self._error_names.kept(f.error or f.status) for f in mine if f.status == "failed"
            )

    def figures(self, stage: int | None, begin: float, end: float, interrupted: bool) -> dict[str, FlowGroup]:
        found = self._counts.get(stage, {})
        return {name: self._figures(name, found[name], begin, end, interrupted) for name in sorted(found)}

    def _evidence(self, name: str, counts: _Counts, interrupted: bool) -> SloEvidence:
        stats, cut_off = counts.times.stats(_FIGURE), np.array(counts.cut_off)
        ok, failed = stats.count if stats else 0, counts.errors.total()
        hung = cut_off >= (max(SILENCE_MS, TIMES_P99 * stats.p99) if stats and not interrupted else np.inf)

        def slower_than(limit: float) -> int:
            return int((hung | (cut_off > limit)).sum())

        return SloEvidence(
            subject=Subject("flow", name),
            slo=self._slo,
            ok=ok,
            failed=failed,
            hung=int(hung.sum()),
            unfinished=len(cut_off) + counts.abandoned,
            limits=self._limits,
            judged=ok + failed + slower_than(self._limit),
            good=counts.good,
            percentiles=[
                PercentileEvidence(bound, ranking_of(counts.times, _FIGURE, bound, slower_than(bound.limit)))
                for bound in self._percentiles
            ],
        )

    def _figures(self, name: str, counts: _Counts, begin: float, end: float, interrupted: bool) -> FlowGroup:
        seen, stats, series = (
            self._evidence(name, counts, interrupted),
            counts.times.stats(_FIGURE),
            self._over_time[name],
        )
        judged, rows = judge_group(seen.subject, [seen]), series.slices.between(begin, end)
        found = latency_intervals(stats, *series.counts.of(0, rows), series.sums[rows]) if stats else {}
        return FlowGroup(
            sent=seen.ok + seen.failed + len(counts.cut_off),
            ok=seen.ok,
            failed=seen.failed,
            cut_off=len(counts.cut_off),
            hung=seen.hung,
            error_rate=ratio(seen.failures, seen.ok + seen.failures),
            flows_per_s=ratio(seen.ok, end - begin),
            metrics={_FIGURE: stats},
            intervals={f"{_FIGURE}.{key}": entry for key, entry in found.items()},
            tails={_FIGURE: tail_of(counts.times, _FIGURE)},
            errors=commonest(counts.errors),
            slo=slo_figures(judged, self._slo, self._limits, ratio(seen.good, seen.judged)),
            checks=judged.checks,
        )
