"""Several set-ups side by side: a curve for each, the frontier over all, and which wins where."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from llm_users.datatypes.figures import LATENCIES, REQUEST_BOUNDS, label_of, names_of
from llm_users.metrics.answers.cost import cost_of
from llm_users.metrics.answers.differences import Result, caveats, differing_settings, differing_work
from llm_users.metrics.answers.sweep import Served, bend_of, best_of
from llm_users.metrics.judge.conditions import loads_of
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.summary import Cost, Metrics, Stage, Stats, Throughput, Window
from llm_users.text.wording import number, percent

TOKENS_PER_S = "output_tokens_per_s"
_SAME = 1.02
"""On the frontier, a point that is worse by less than this is not worse."""
_TIE = 1.05
"""A lead smaller than this is within what one run differs from the next."""


class Point(Struct, kw_only=True):
    """One load of a set-up. Its figures are the means over the repeats."""

    load: str
    users: int | None
    rate: float | None
    throughput: Throughput
    user_tokens_per_s: float | None
    metrics: Metrics
    error_rate: float | None
    attainment: float | None
    met: bool | None
    trusted: bool
    frontier: bool = False
    cost: Cost | None
    left_out_s: float

    @property
    def size(self) -> float:
        return float(self.users or self.rate or 0)


class Setup(Struct):
    name: str
    repeats: int
    cost_per_hour: float | None
    has_slo: bool
    points: list[Point]
    best: int | None
    bend: int | None

    @property
    def best_point(self) -> Point | None:
        return None if self.best is None else self.points[self.best]


class SideBySide(Struct):
    verdict: str
    warnings: list[str]
    speed: str
    """The rate by which the set-ups are ranked."""
    paced: bool
    """Whether all have a TPOT, and so a speed for each user."""
    setups: list[Setup]

    @property
    def points(self) -> list[Point]:
        return [point for setup in self.setups for point in setup.points]


class _Held(NamedTuple):
    """One load that one run held."""

    load: str
    users: int | None
    rate: float | None
    to: float | None
    left_out_s: float
    figures: Window
    met: bool | None
    trusted: bool


class _Place(NamedTuple):
    """How quick a point is for one user, and for all together."""

    pace: float
    speed: float


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return tidy(fmean(known)) if known else None


def _loads_held(result: Result) -> Iterator[_Held]:
    plan = result.config.load if result.config else None
    for window, outcome in loads_of(result.summary):
        trusted = window.generator.trusted and not outcome.tester_faults
        if isinstance(window, Stage):
            left_out = window.settling.seconds if window.settling else 0
            yield _Held(
                window.load, window.users, window.rate, window.to, left_out, window, outcome.result, trusted
            )
        else:
            rate = plan.rate if plan else None
            users = plan.users if plan and not rate else None
            yield _Held(window.load, users, rate, None, 0, window, outcome.result, trusted)


def _mean_stats(found: Sequence[Stats]) -> Stats | None:
    if not found:
        return None
    means = {
        key: tidy(fmean(each.of(key) for each in found)) for key in Stats.__struct_fields__ if key != "count"
    }
    return Stats(count=sum(each.count for each in found), **means)


def _point(repeats: list[_Held], per_hour: float | None) -> Point:
    windows, results = [each.figures for each in repeats], [each.met for each in repeats]
    throughput = Throughput(
        **{name: _mean(w.throughput.of(name) for w in windows) for name in names_of("rate")}
    )
    metrics = {
        name: _mean_stats([stats for window in windows if (stats := window.metrics.get(name))])
        for name in LATENCIES
        if name in REQUEST_BOUNDS
    }
    return Point(
        load=repeats[0].load,
        users=repeats[0].users,
        rate=repeats[0].rate,
        throughput=throughput,
        user_tokens_per_s=ratio(1000, tpot.p50) if (tpot := metrics["tpot_ms"]) else None,
        metrics=metrics,
        error_rate=_mean(window.error_rate for window in windows),
        attainment=_mean(window.slo.attainment for window in windows),
        met=False if False in results else None if None in results else True,
        trusted=all(each.trusted for each in repeats),
        cost=cost_of(per_hour, throughput),
        left_out_s=tidy(fmean(each.left_out_s for each in repeats)),
    )


def _best(points: list[Point], speed: str) -> int | None:
    """The highest of the loads that passed and served about the most. Users and rates rise separately."""
    good = []
    for _, kind in groupby(range(len(points)), lambda index: points[index].users is None):
        indexes = list(kind)
        if (at := best_of([points[index].met for index in indexes])) is not None:
            good.append(indexes[at])
    speeds = {index: points[index].throughput.of(speed) or 0 for index in good}
    return max((index for index in good if speeds[index] * _TIE >= max(speeds.values())), default=None)


def _setup(name: str, results: Sequence[Result], speed: str) -> Setup:
    by_load = defaultdict[tuple[bool, float, float, str], list[_Held]](list)
    for held in (held for result in results for held in _loads_held(result)):
        size = held.users or held.rate or 0
        by_load[held.users is None, size, held.to or 0, "" if size else held.load].append(held)
    per_hour = _mean(cost.per_hour for result in results if (cost := result.summary.cost))
    points = [_point(by_load[key], per_hour) for key in sorted(by_load)]
    return Setup(
        name=name,
        repeats=len(results),
        cost_per_hour=per_hour,
        has_slo=all(result.summary.has_slo for result in results),
        points=points,
        best=_best(points, speed),
        bend=bend_of([Served(point.size, point.throughput.of(speed) or 0, 0) for point in points]),
    )


def _curve(setup: Setup, speed: str, paced: bool) -> Iterator[tuple[_Place, Point]]:
    """Leaves out points with failures, which look fast. Without TPOT, a short e2e stands for the pace."""
    for point in setup.points:
        e2e, rate = point.metrics["e2e_ms"], point.throughput.of(speed)
        pace = point.user_tokens_per_s if paced else ratio(1000, e2e.p50) if e2e else None
        if pace and rate and (point.met or (point.error_rate or 0) <= 0.01):
            yield _Place(pace, rate), point


def _mark_frontier(setups: list[Setup], speed: str, paced: bool) -> None:
    """The points that no other beats on both counts. A higher load that only adds a queue is left out."""
    placed = []
    for setup in setups:
        lower: list[_Place] = []
        for at, point in _curve(setup, speed, paced):
            if not any(each.pace * _TIE >= at.pace and each.speed * _TIE >= at.speed for each in lower):
                placed.append((at, point))
            lower.append(at)
    for at, point in placed:
        point.frontier = not any(_beats(other, at) for other, _ in placed)


def _beats(one: _Place, other: _Place) -> bool:
    """Clearly better on one count, and no worse on the other."""
    ratios = one.pace / other.pace, one.speed / other.speed
    return min(ratios) * _SAME >= 1 and max(ratios) > _SAME


def _range(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys((number(low), number(high))))


def _winner(setups: list[Setup], speed: str) -> str:
    within = "within the SLO" if all(setup.has_slo for setup in setups) else "without failures"
    ranked = sorted(
        (
            (best.throughput.of(speed) or 0, setup.name, best.load)
            for setup in setups
            if (best := setup.best_point)
        ),
        key=lambda each: -each[0],
    )
    if not ranked:
        return f"No set-up has a load {within}."
    (most, first, load), unit = ranked[0], label_of(speed)
    if len(ranked) == 1:
        only = "Only " if len(setups) > 1 else ""
        return f"{only}{first} has a load {within}: {number(most)} {unit} at {load}."
    less, second, _ = ranked[1]
    if most < less * _TIE:
        return f"{first} and {second} serve about the same {within}: {_range(less, most)} {unit}."
    lead = f", {percent(round(most / less - 1, 2))} more than {second}" if less else ""
    return f"{first} serves the most {within}: {number(most)} {unit} at {load}{lead}."


def _cheapest(setups: list[Setup], speed: str) -> Iterator[str]:
    by_output = speed == TOKENS_PER_S
    priced = sorted(
        (price, setup.name)
        for setup in setups
        if (best := setup.best_point) and (cost := best.cost)
        if (price := cost.per_million_output_tokens if by_output else cost.per_million_tokens) is not None
    )
    if len(priced) > 1:
        (least, name), (more, other) = priced[:2]
        what = f"a million {'output ' if by_output else ''}tokens"
        if more < least * _TIE:
            yield f"{name} and {other} cost about the same, {_range(least, more)} for {what}."
        else:
            yield f"{name} is the cheapest, at {number(least)} for {what} against {number(more)} for {other}."


def _most_at(pace: float, curve: list[_Place]) -> float:
    """The throughput of a curve while each user gets at least that pace."""
    paces, speeds = np.log(sorted(curve)).T
    between = math.exp(np.interp(math.log(pace), paces, speeds, left=-np.inf, right=-np.inf))
    return max([between, *(at.speed for at in curve if at.pace >= pace)])


def _where(setups: list[Setup], speed: str, paced: bool) -> Iterator[str]:
    """Who has the most throughput, from the slowest pace for each user that was seen to the fastest."""
    curves = {s.name: curve for s in setups if (curve := [at for at, _ in _curve(s, speed, paced)])}
    leads = []
    for pace in sorted({at.pace for curve in curves.values() for at in curve}) if len(curves) > 1 else ():
        # A set-up that is only a little slower for each user does not lose by that.
        most, name = max((_most_at(pace, curve), name) for name, curve in curves.items())
        if all(
            most > _TIE * _most_at(pace / _TIE, curve) for other, curve in curves.items() if other != name
        ):
            leads.append((name, pace))

    def words(pace: float) -> str:
        return (
            f"{number(pace)} tokens/s for each user" if paced else f"a median e2e of {number(1000 / pace)} ms"
        )

    stretches = [(name, [pace for _, pace in paces]) for name, paces in groupby(leads, lambda each: each[0])]
    if len(stretches) == 1:
        name, paces = stretches[0]
        span = f"between {words(paces[0])} and {words(paces[-1])}" if paces[1:] else f"at {words(paces[0])}"
        yield f"{name} is ahead {span}, and nowhere behind."
    elif stretches:
        (first, paces), *later = stretches
        rest = "".join(f", and {name} from {words(paces[0])}" for name, paces in later)
        yield f"{first} is ahead up to {words(paces[-1])}{rest}."


def _warnings(named: list[tuple[str, Sequence[Result]]], setups: list[Setup]) -> Iterator[str]:
    results = [result for _, each in named for result in each]
    if keys := differing_settings(results, with_load=False):
        yield f"The workloads differ in {', '.join(keys)}, so a lead may not be the set-up's."
    yield from differing_work(named)
    slos = [result.config.slo for result in results if result.config]
    if any(slo != slos[0] for slo in slos):
        yield "The SLOs differ, and each set-up is judged by its own."
    for setup in setups:
        if (points := setup.points)[1:] and setup.best == len(points) - 1 and setup.bend is None:
            yield f"{setup.name} passed at its highest load, {points[-1].load}, so it may serve more."
        if undecided := [point.load for point in points if point.met is None]:
            yield (
                f"{setup.name} is undecided at {', '.join(undecided)}, with too few samples or a late "
                "tester. That is no pass."
            )
    for name, repeats in named:
        for result in repeats:
            yield from caveats(result if repeats[1:] else result._replace(name=name))


def side_by_side(setups: Sequence[Sequence[Result]], names: Sequence[str] | None = None) -> SideBySide:
    """Each set-up is one run or its repeats. It is called by its label, or else by its entry in `names`."""
    fallbacks = names or [results[0].name for results in setups]
    labels = [results[0].summary.label or name for results, name in zip(setups, fallbacks, strict=True)]
    unique = [
        f"{label} ({name})" if labels.count(label) > 1 else label
        for label, name in zip(labels, fallbacks, strict=True)
    ]
    named = list(zip(unique, setups, strict=True))
    summaries = [result.summary for results in setups for result in results]
    speed = (
        TOKENS_PER_S if any(each.throughput.output_tokens_per_s for each in summaries) else "requests_per_s"
    )
    paced = all(each.metrics["tpot_ms"] for each in summaries if each.requests.ok)
    found = [_setup(name, results, speed) for name, results in named]
    _mark_frontier(found, speed, paced)
    verdict = " ".join([_winner(found, speed), *_cheapest(found, speed), *_where(found, speed, paced)])
    if any(each.requests.ok and each.throughput.of(speed) is None for each in summaries):
        verdict = "No set-up is named the best, as only some of them have output tokens to count."
    return SideBySide(verdict, list(_warnings(named, found)), speed, paced, found)
