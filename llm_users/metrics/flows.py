"""The figures of flows, by name, and whether they met `slo.flow_ms`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from llm_users.config import SLO
from llm_users.datatypes.record import Flow
from llm_users.metrics.details import Names, commonest
from llm_users.metrics.histogram import Histograms, Json, ratio, samples_of
from llm_users.metrics.hung import SILENCE_MS, TIMES_P99
from llm_users.metrics.intervals import latency_intervals
from llm_users.metrics.slo import judge_percentile, outcome, percentile_shortfall
from llm_users.metrics.tails import tail_of
from llm_users.metrics.timeline import Series
from llm_users.text.wording import number, percent

_METRIC = "flow_ms"


class _Counts:
    def __init__(self) -> None:
        self.times = Histograms([_METRIC])
        self.good = 0
        self.errors = Counter[str]()
        self.cut_off: list[float] = []
        """How long each had lasted when it was cut off."""


class Flows:
    """Each name is judged apart, so that a common flow cannot hide a rare one."""

    def __init__(self, slo: SLO) -> None:
        self._slo = slo
        self._limit = slo.limits.get(_METRIC)
        self._percentiles = [bound for bound in slo.percentiles if bound[0] == _METRIC]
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
            counts.good += len(times) if self._limit is None else int((times <= self._limit).sum())
            counts.cut_off += [f.flow_ms for f in mine if f.status == "cut_off" and f.error != "abandoned"]
            counts.errors.update(
                self._error_names.kept(f.error or f.status) for f in mine if f.status == "failed"
            )

    def figures(self, stage: int | None, begin: float, end: float, interrupted: bool) -> Json:
        found = self._counts.get(stage, {})
        return {name: self._figures(name, found[name], begin, end, interrupted) for name in sorted(found)}

    def _figures(self, name: str, counts: _Counts, begin: float, end: float, interrupted: bool) -> Json:
        stats, cut_off = counts.times.stats(_METRIC), np.array(counts.cut_off)
        ok, failed = stats["count"] if stats else 0, counts.errors.total()
        hung = cut_off >= (max(SILENCE_MS, TIMES_P99 * stats["p99"]) if stats and not interrupted else np.inf)
        judged = ok + failed + int((hung | (cut_off > (self._limit or np.inf))).sum())
        percentiles = [
            judge_percentile(counts.times, _METRIC, bound, int((hung | (cut_off > bound[2])).sum()))
            for bound in self._percentiles
        ]
        series = self._over_time[name]
        rows = series.slices.between(begin, end)
        found = latency_intervals(stats, *series.counts.of(0, rows), series.sums[rows]) if stats else {}
        figures: Json = {
            "sent": ok + failed + len(cut_off),
            "ok": ok,
            "failed": failed,
            "cut_off": len(cut_off),
            "hung": int(hung.sum()),
            "error_rate": ratio(failed + hung.sum(), ok + failed + hung.sum()),
            "flows_per_s": ratio(ok, end - begin),
            "metrics": {_METRIC: stats},
            "intervals": {f"{_METRIC}.{key}": entry for key, entry in found.items()},
            "tails": {_METRIC: tail_of(counts.times, _METRIC)},
            "errors": commonest(counts.errors),
            "slo": {
                "attainment": ratio(counts.good, judged),
                "bounds": {} if self._limit is None else {_METRIC: self._limit},
                "percentiles": percentiles,
                "required_attainment": None if self._limit is None else self._slo.attainment,
            },
        }
        figures["slo"] |= outcome(list(self._shortfalls(f"{name} flows", figures)), judged > 0)
        return figures

    def failed_too_often(self, figures: Json) -> bool:
        return bool((figures["error_rate"] or 0) > self._slo.max_error_rate)

    def _shortfalls(self, whose: str, figures: Json) -> Iterator[str]:
        slo, attainment = self._slo, figures["slo"]["attainment"]
        if self.failed_too_often(figures):
            how = " or ".join(word for word in ("failed", "hung") if figures[word])
            yield f"{percent(figures['error_rate'])} of {whose} {how} ({percent(slo.max_error_rate)} allowed)"
        if self._limit is not None and attainment is None:
            yield f"no {whose} ended in time to be judged"
        elif self._limit is not None and attainment < slo.attainment:
            yield (
                f"{percent(attainment)} of {whose} succeeded within {number(self._limit)} ms "
                f"({percent(slo.attainment)} needed)"
            )
        yield from filter(None, (percentile_shortfall(each, whose) for each in figures["slo"]["percentiles"]))
