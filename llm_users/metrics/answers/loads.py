"""A set-up: the loads that its runs held, each with its mean figures, and which of them is the best."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from llm_users.datatypes.figures import LATENCIES, REQUEST_BOUNDS, names_of
from llm_users.metrics.answers.cost import cost_of
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.sweep import Served, bend_of, best_of, served_by
from llm_users.metrics.checks import Check, Outcome
from llm_users.metrics.judge.conditions import loads_of
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.summary import Cost, Metrics, Stage, Stats, Summary, Throughput

TOKENS_PER_S = "output_tokens_per_s"
_BISECTION_ERROR = 1.1
"""An older search has no interval. It trusted single steps, so its bracket is widened by this."""


class Point(Struct, kw_only=True):
    """One load of a set-up. Its figures are the means over the repeats."""

    load: str
    users: int | None
    rate: float | None
    throughput: Throughput
    user_tokens_per_s: float | None
    metrics: Metrics
    bounded: dict[str, float | None]
    """The percentiles that its SLO bounds, as they were judged, by names such as `ttft_ms.p95`."""
    cached_share: float | None
    error_rate: float | None
    attainment: float | None
    met: bool | None
    unmet: list[Check]
    trusted: bool
    frontier: bool = False
    cost: Cost | None
    left_out_s: float
    windows: list[Stage | Summary]
    """The figures of each repeat."""

    @property
    def size(self) -> float:
        return float(self.users or self.rate or 0)

    @property
    def held_in_full(self) -> bool:
        return all(each.generator.delivered is not False and not each.users_held for each in self.windows)


class Bracket(NamedTuple):
    """Where a search's true capacity lies. `high` is None where the server was not the limit."""

    low: float
    high: float | None


class Setup(Struct):
    name: str
    repeats: int
    cost_per_hour: float | None
    has_slo: bool
    points: list[Point]
    best: int | None
    bend: int | None
    capacity: Bracket | None
    """Of a search that found one."""
    complete: bool

    @property
    def best_point(self) -> Point | None:
        return None if self.best is None else self.points[self.best]

    @property
    def may_serve_more(self) -> bool:
        """Whether its highest load was its best, with no sign of a limit."""
        return self.best == len(self.points) - 1 and self.bend is None

    def at(self, load: Point) -> Point | None:
        """Its own point at the load of another set-up's."""
        return next((point for point in self.points if _key(point) == _key(load)), None)


class _Held(NamedTuple):
    """One load that one run held."""

    users: int | None
    rate: float | None
    figures: Stage | Summary
    outcome: Outcome
    is_capacity: bool = False


def _key(load: Point | _Held) -> tuple[bool, float, float, str]:
    """The same for equal loads. It sorts users before rates, and each in rising order."""
    window = load.windows[0] if isinstance(load, Point) else load.figures
    size, to = load.users or load.rate or 0, window.to if isinstance(window, Stage) else None
    return load.users is None, size, to or 0, "" if size else window.load


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return tidy(fmean(known)) if known else None


def _steps_held(search: SearchResult, stages: Sequence[Stage]) -> Iterable[_Held]:
    """Each load counts by its last try, but the capacity by the step that the search chose."""
    found = {}
    for at, step in sorted(enumerate(search.steps), key=lambda each: each[0] == search.best):
        figures = stages[step.index] if step.index < len(stages) else step  # A stage has intervals too.
        found[step.value] = _Held(step.users, step.rate, figures, step.outcome, at == search.best)
    return found.values()


def _loads_held(result: Result) -> Iterator[_Held]:
    if result.search and result.search.steps:
        yield from _steps_held(result.search, result.summary.stages)
        return
    plan = result.config.load if result.config else None
    rate = plan.rate if plan else None
    for window, outcome in loads_of(result.summary):
        if isinstance(window, Stage):
            yield _Held(window.users, window.rate, window, outcome)
        else:
            yield _Held(plan.users if plan and not rate else None, rate, window, outcome)


def _mean_stats(found: Sequence[Stats]) -> Stats | None:
    if not found:
        return None
    means = {
        key: tidy(fmean(each.of(key) for each in found)) for key in Stats.__struct_fields__ if key != "count"
    }
    return Stats(count=sum(each.count for each in found), **means)


def _point(repeats: list[_Held], per_hour: float | None) -> Point:
    windows, results = [each.figures for each in repeats], [each.outcome.result for each in repeats]
    throughput = Throughput(
        **{name: _mean(w.throughput.of(name) for w in windows) for name in names_of("rate")}
    )
    metrics = {
        name: _mean_stats([stats for window in windows if (stats := window.metrics.get(name))])
        for name in LATENCIES
        if name in REQUEST_BOUNDS
    }
    bounded = defaultdict[str, list[float | None]](list)
    for bound in (bound for window in windows for bound in window.slo.percentiles if not bound.scenario):
        bounded[f"{bound.metric}.p{bound.percent:g}"].append(bound.value)
    return Point(
        load=windows[0].load,
        users=repeats[0].users,
        rate=repeats[0].rate,
        throughput=throughput,
        user_tokens_per_s=ratio(1000, tpot.p50) if (tpot := metrics["tpot_ms"]) else None,
        metrics=metrics,
        bounded={name: None if None in values else _mean(values) for name, values in bounded.items()},
        cached_share=_mean(window.tokens.cached_share for window in windows),
        error_rate=_mean(window.error_rate for window in windows),
        attainment=_mean(window.slo.attainment for window in windows),
        met=False if False in results else None if None in results else True,
        unmet=[check for each in repeats if each.outcome.result is False for check in each.outcome.unmet],
        trusted=all(each.figures.generator.trusted and not each.outcome.tester_faults for each in repeats),
        cost=cost_of(per_hour, throughput),
        left_out_s=_mean(w.settling.seconds for w in windows if isinstance(w, Stage) and w.settling) or 0,
        windows=windows,
    )


def _served(point: Point) -> Served:
    """The mean over the repeats. A ramp, a trace or a whole run has no load here, and so is no bend."""
    found = [served_by(w) for w in point.windows if isinstance(w, Stage) and w.to is None and point.size]
    load, throughput, error = map(fmean, zip(*found or [Served(0, 0, 0)], strict=True))
    return Served(load, throughput, error / math.sqrt(len(point.windows)))


def _best_and_bend(points: list[Point], has_slo: bool, speed: str) -> tuple[int | None, int | None]:
    """Users and rates rise separately. Where both were tried, the kind that served more is taken."""
    found: list[tuple[float, int | None, int | None]] = []
    for _, indexes in groupby(range(len(points)), lambda index: points[index].users is None):
        first, *rest = indexes
        kind = points[first : first + 1 + len(rest)]
        bend = bend_of([_served(point) for point in kind])
        best = best_of([point.met for point in kind], None if has_slo else bend)
        served = -1 if best is None else kind[best].throughput.of(speed) or 0
        found.append((served, None if best is None else first + best, None if bend is None else first + bend))
    return max(found, key=lambda each: each[0])[1:]


def _bracket(searches: Sequence[SearchResult]) -> Bracket:
    """It covers those of all the repeats."""
    ends = [
        each.interval or ((each.value or 0) / _BISECTION_ERROR, (each.high or math.inf) * _BISECTION_ERROR)
        for each in (search.capacity for search in searches)
    ]
    high = max(high for _, high in ends)
    limited = math.isfinite(high) and all(search.limit in ("server", "bend") for search in searches)
    return Bracket(min(low for low, _ in ends), high if limited else None)


def setup_of(name: str, results: Sequence[Result], speed: str) -> Setup:
    """`results` are one run or its repeats. Of repeated searches, the lowest capacity counts."""
    loads = sorted((held for result in results for held in _loads_held(result)), key=_key)
    by_load = [list(repeats) for _, repeats in groupby(loads, _key)]
    per_hour = _mean(cost.per_hour for result in results if (cost := result.summary.cost))
    points = [_point(repeats, per_hour) for repeats in by_load]
    has_slo, capacity = all(result.summary.has_slo for result in results), None
    if searches := [result.search for result in results if result.search]:
        chosen = [index for index, repeats in enumerate(by_load) for held in repeats if held.is_capacity]
        best = chosen[0] if len(chosen) == len(searches) else None
        bend = best if all(search.limit == "bend" for search in searches) else None
        capacity = None if best is None else _bracket(searches)
    else:
        best, bend = _best_and_bend(points, has_slo, speed)
    complete = all(result.summary.status == "complete" for result in results)
    return Setup(name, len(results), per_hour, has_slo, points, best, bend, capacity, complete)
