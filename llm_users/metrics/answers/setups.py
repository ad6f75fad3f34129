"""Several set-ups side by side: a curve for each, the frontier over all, and the verdict in words."""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from llm_users.datatypes.figures import label_of
from llm_users.metrics.answers import ranking
from llm_users.metrics.answers.changes import ERROR_RATE, value_of
from llm_users.metrics.answers.cost import COST_UNIT
from llm_users.metrics.answers.differences import Result, caveats, differing_settings, differing_work
from llm_users.metrics.answers.loads import TOKENS_PER_S, Point, Setup, setup_of
from llm_users.metrics.answers.ranking import TIE, doubt
from llm_users.metrics.stats.arrays import ratio
from llm_users.metrics.summary import Summary
from llm_users.text.wording import host_of, moment, number, percent

_SAME = 1.02
"""On the frontier, a point that is worse by less than this is not worse."""


class SideBySide(Struct):
    verdict: str
    warnings: list[str]
    speed: str
    """The rate by which the set-ups are ranked."""
    paced: bool
    """Whether all have a TPOT, and so a speed for each user."""
    setups: list[Setup]
    leaders: list[int]
    """The index of the winner, or of all that cannot be told apart at the top."""

    @property
    def points(self) -> list[Point]:
        return [point for setup in self.setups for point in setup.points]


class _Place(NamedTuple):
    """How quick a point is for one user, and for all together."""

    pace: float
    speed: float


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
            if not any(each.pace * TIE >= at.pace and each.speed * TIE >= at.speed for each in lower):
                placed.append((at, point))
            lower.append(at)
    for at, point in placed:
        point.frontier = not any(_beats(other, at) for other, _ in placed)


def _beats(one: _Place, other: _Place) -> bool:
    """Clearly better on one count, and no worse on the other."""
    ratios = one.pace / other.pace, one.speed / other.speed
    return min(ratios) * _SAME >= 1 and max(ratios) > _SAME


def _range(*values: float) -> str:
    return " to ".join(dict.fromkeys((number(min(values)), number(max(values)))))


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _advantages(one: Point, other: Point, speed: str) -> list[str]:
    """What is better beyond noise at one load, each with its two values."""

    def text(point: Point, name: str) -> str:
        value = fmean(value_of(window, name) or 0 for window in point.windows)
        return percent(value) if name == ERROR_RATE else number(value) + " ms" * (name != speed)

    names = ranking.leads(one, other, speed)
    if names or ranking.leads(other, one, speed):
        tails = ranking.leads_in_tails(one, other)
        names += [tail for tail in tails if f"{tail.partition('.')[0]}.p50" not in names]
    found = [f"{label_of(name)} ({text(one, name)} against {text(other, name)})" for name in names]
    if ranking.has_more_hits(one, other):
        found.append(f"cache hits ({percent(one.cached_share)} against {percent(other.cached_share)})")
    return found


def _differences(one: Setup, other: Setup, speed: str) -> Iterator[str]:
    """At the best load of two set-ups, if that is the same; if neither has one, at their lowest."""
    ours = one.best_point or one.points[0]
    theirs = other.at(ours)
    if not theirs or (one.best_point and theirs is not other.best_point):
        return
    clauses = [
        f"{setup.name} is better in {_listed(found)}"
        for setup, a, b in ((one, ours, theirs), (other, theirs, ours))
        if a.held_in_full and b.held_in_full and (found := _advantages(a, b, speed))
    ]
    if clauses:
        yield f"At {ours.load}, {'; '.join(clauses)}."


def _tie(tied: list[Setup], differ: bool, speed: str, within: str) -> str:
    names, bests = _listed([each.name for each in tied]), [each.best_point for each in tied]
    speeds = [best.throughput.of(speed) or 0 for best in bests if best]
    served = f"{_range(*speeds)} {label_of(speed)}"
    if differ:
        return f"There is no winner among {names}, which serve {served} {within}."
    if len({best and best.load for best in bests}) > 1:
        loads = [f"{best.load if best else 'none'} for {s.name}" for s, best in zip(tied, bests, strict=True)]
        return f"{names} cannot be told apart by these runs, whose best loads are {_listed(loads)}."
    if max(speeds) > min(speeds) * TIE:
        return f"{names} cannot be told apart: the gap from {served} {within} may be chance."
    return f"{names} cannot be told apart: they serve about the same {within}, {served}."


def _winner(first: Setup, best: Point, runner_up: Setup | None, speed: str, within: str) -> str:
    most = best.throughput.of(speed) or 0
    served = f"{within}: {number(most)} {label_of(speed)} at {best.load}"
    if not runner_up or not (second := runner_up.best_point):
        return f"{'Only ' if runner_up else ''}{first.name} has a load {served}."
    searched = first.capacity and runner_up.capacity
    if not searched and runner_up.at(best) is second and speed not in ranking.leads(best, second, speed):
        return f"{first.name} is the fastest {served}, the same load as {runner_up.name}."
    if best.rate or (searched and first.bend is None) or not (less := second.throughput.of(speed)):
        return f"{first.name} serves the most {served}, against {second.load} for {runner_up.name}."
    lead = percent(round(most / less - 1, 2))
    return f"{first.name} serves the most {served}, {lead} more than {runner_up.name}."


def _ranked(setups: list[Setup], leaders: list[int], speed: str) -> Iterator[str]:
    within = "within the SLO" if all(setup.has_slo for setup in setups) else "without failures"
    first, *others = (setups[at] for at in dict.fromkeys([*leaders, *ranking.by_throughput(setups, speed)]))
    differences = list(_differences(first, others[0], speed)) if others else []
    if not (best := first.best_point):
        yield f"No set-up has a load {within}."
    elif leaders[1:]:
        yield _tie([setups[at] for at in sorted(leaders)], bool(differences), speed, within)
    else:
        yield _winner(first, best, next(iter(others), None), speed, within)
    yield from differences


def _cheapest(setups: list[Setup], speed: str) -> Iterator[str]:
    costs = {s.name: cost for s in setups if (cost := ranking.cost_at_best(s, speed)) is not None}
    what = f"a million {'output ' * (speed == TOKENS_PER_S)}tokens"
    names = [setups[index].name for index in ranking.cheapest(setups, speed)]
    if names[1:]:
        span = _range(*(costs[name] for name in names))
        yield f"The costs of {_listed(names)} cannot be told apart: {span} for {what}, {COST_UNIT}."
    elif names:
        least, other = costs.pop(names[0]), min(costs, key=costs.__getitem__)
        against = f"against {number(costs[other])} for {other}"
        yield f"{names[0]} is the cheapest, at {number(least)} for {what} {against}, {COST_UNIT}."


def _most_at(pace: float, curve: list[_Place]) -> float:
    """The throughput of a curve while each user gets at least that pace."""
    paces, speeds = np.log(sorted(curve)).T
    between = math.exp(np.interp(math.log(pace), paces, speeds, left=-np.inf, right=-np.inf))
    return max([between, *(at.speed for at in curve if at.pace >= pace)])


def _stretches(setups: list[Setup], speed: str, paced: bool) -> Iterator[tuple[str, float, float]]:
    """Who surely has the most throughput, and from which pace for each user to which. 0 is the slowest."""
    figure = "tpot_ms.p50" if paced else "e2e_ms.p50"
    curves, at_least, at_most, open_below = {}, {}, {}, {}
    for setup in setups:
        if placed := [(at, doubt(p, figure), doubt(p, speed)) for at, p in _curve(setup, speed, paced)]:
            name = setup.name
            curves[name] = [at for at, *_ in placed]
            at_least[name] = [_Place(at.pace / x, at.speed / y) for at, x, y in placed]
            at_most[name] = [_Place(at.pace * x * TIE, at.speed * y * TIE) for at, x, y in placed]
            # A search, or a run that was cut short, did not show what it serves at a slower pace.
            whole = setup.complete and not setup.capacity and all(p.held_in_full for p in setup.points)
            open_below[name] = 0 if whole else min(at_most[name]).pace

    def leader(pace: float) -> str:
        return max(curves, key=lambda name: _most_at(pace, curves[name]))

    def is_sure(name: str, pace: float) -> bool:
        """Its own curve at its worst must top every other at its best."""
        at, low = min(pair for pair in zip(curves[name], at_least[name], strict=True) if pair[0].pace >= pace)
        slower = min(pace * low.pace / at.pace, low.pace)
        most = _most_at(slower, at_least[name])
        return all(
            slower > open_below[other] and most > _most_at(slower, at_most[other])
            for other in curves
            if other != name
        )

    paces = sorted({at.pace for curve in curves.values() for at in curve}) if len(curves) > 1 else []
    # A lead reaches back to the pace before, if the curve that led there ends there.
    leads = [
        (name, before if not before or (leader(before * 1.0001) == name != leader(before)) else pace, pace)
        for before, pace in pairwise([0, *paces])
        if is_sure(name := leader(pace), pace)
    ]
    for name, its in groupby(leads, lambda each: each[0]):
        ends = [end for _, *both in its for end in both]
        yield name, ends[0], ends[-1]


def _where(setups: list[Setup], speed: str, paced: bool) -> Iterator[str]:
    def span(since: float, to: float) -> str:
        first, last = (number(pace if paced else ratio(1000, pace)) for pace in (since, to))
        if not since:
            return f"{'up' if paced else 'down'} to {last}"
        return f"at {last}" if first == last else f"from {first} to {last}"

    if stretches := [(name, span(since, to)) for name, since, to in _stretches(setups, speed, paced)]:
        (first, its), *later = stretches
        unit = "tokens/s for each user" if paced else "ms of median e2e"
        yield f"{_listed([f'{first} is ahead {its} {unit}', *map(' '.join, later)])}."


def _warnings(named: list[tuple[str, Sequence[Result]]], setups: list[Setup]) -> Iterator[str]:
    results = [result for _, each in named for result in each]
    if keys := differing_settings(results, with_load=False):
        yield f"The workloads differ in {', '.join(keys)}, so a lead may not be the set-up's."
    yield from differing_work(named)
    slos = [result.config.slo for result in results if result.config]
    if any(slo != slos[0] for slo in slos):
        yield "The SLOs differ, and each set-up is judged by its own."
    tried = {point.size for setup in setups for point in setup.points}
    for setup in setups:
        points = setup.points
        if setup.may_serve_more and len(tried) > 1 and points[-1].size:
            yield f"{setup.name} passed at its highest load, {points[-1].load}, so it may serve more."
        if not setup.capacity and (undecided := [point.load for point in points if point.met is None]):
            yield (
                f"{setup.name} is undecided at {', '.join(undecided)}, with too few samples or a late "
                "tester. That is no pass."
            )
    for name, repeats in named:
        for result in repeats:
            yield from caveats(result if repeats[1:] else result._replace(name=name))


def _what_differs(summaries: Sequence[Summary]) -> list[str]:
    """For each run, its model, host and load as far as they differ, and its time where those are alike."""
    facts = [
        (each.target.model or "no model", ", ".join(map(host_of, each.target.urls)), each.load_asked)
        for each in summaries
    ]
    telling = [at for at, column in enumerate(zip(*facts, strict=True)) if len(set(column)) > 1]
    return [
        " ".join([*(own[at] for at in telling), *[moment(each.start)] * (facts.count(own) > 1)])
        for own, each in zip(facts, summaries, strict=True)
    ]


def side_by_side(setups: Sequence[Sequence[Result]], names: Sequence[str] | None = None) -> SideBySide:
    """Each set-up is one run or its repeats. It is called by its label, or else by its entry in `names`.

    An absolute path is no name for a chart, so whatever tells the set-ups apart is used instead.
    """
    fallbacks = names or [results[0].name for results in setups]
    described = _what_differs([results[0].summary for results in setups])
    if any(map(os.path.isabs, fallbacks)) and len(set(described)) == len(setups) > 1:
        fallbacks = described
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
    found = [setup_of(name, results, speed) for name, results in named]
    _mark_frontier(found, speed, paced)
    leaders = ranking.leaders(found, speed)
    verdict = " ".join(
        [*_ranked(found, leaders, speed), *_cheapest(found, speed), *_where(found, speed, paced)]
    )
    if any(each.requests.ok and each.throughput.of(speed) is None for each in summaries):
        verdict = "No set-up is named the best, as only some of them have output tokens to count."
        leaders = [index for index, setup in enumerate(found) if setup.best is not None]
    return SideBySide(verdict, list(_warnings(named, found)), speed, paced, found, leaders)
