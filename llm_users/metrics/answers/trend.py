"""The main figures of one label's runs over time, and where they changed beyond noise."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from llm_users.datatypes.figures import FIGURES, MAIN, label_of
from llm_users.metrics.answers.changes import ERROR_RATE, value_of
from llm_users.metrics.answers.compare import TOLERANCE
from llm_users.metrics.answers.differences import (
    LENGTHS_DIFFER,
    WORK,
    Result,
    differing_settings,
    differing_work,
    same_work,
)
from llm_users.metrics.answers.shifts import Differ, capacity_differs, figure_differs, shifts
from llm_users.metrics.checks import State
from llm_users.metrics.stats.significance import CONFIDENCE
from llm_users.metrics.summary import Stage, Summary

CAPACITY = "capacity"
_LATENCIES = [f"{figure}.{statistic}" for statistic in ("p50", "p99") for figure in MAIN]
_SPEEDS = ("output_tokens_per_s", "requests_per_s")


class Point(NamedTuple):
    run: int
    """An index of `Trend.runs`."""
    value: float
    interval: tuple[float, float] | None


class Shift(NamedTuple):
    run: int
    """The first run after it."""
    before: float
    after: float
    worse: bool


class Line(NamedTuple):
    """One figure, over the runs that did one kind of work."""

    name: str
    label: str
    unit: str
    work: int
    points: list[Point]
    shifts: list[Shift]


class Trend(NamedTuple):
    label: str
    runs: list[Result]
    """The oldest first."""
    works: list[list[int]]
    """The runs that can be compared with each other, for each kind of work."""
    loads: list[str]
    """For each kind of work, the load that its figures are of."""
    left_out: dict[int, str]
    """Why a run is in none of `works`."""
    lines: list[Line]


def _why_left_out(run: Result) -> str | None:
    if run.summary.status != "complete":
        return f"it is {run.summary.status}"
    if run.summary.load_changed:
        return "its load was changed while it ran"
    if run.search:
        found = run.search.limit in ("server", "bend", "max") and run.search.capacity.value
        return None if found else "it found no capacity of the server's"
    return "it is not to be trusted" if run.summary.outcome.tester_faults else None


def _did_same_work(one: Result, other: Result) -> bool:
    if one.summary.uncorrected != other.summary.uncorrected or bool(one.search) != bool(other.search):
        return False
    servers = {(each.summary.target.model, *each.summary.target.urls) for each in (one, other)}
    if len(servers) > 1 and not one.summary.label:  # Only a label says that two servers are the same service.
        return False
    if differing_settings([one, other], with_load=not one.search):
        return False
    if one.search and other.search:  # Their steps differ, and the capacity depends on the SLO.
        terms = [
            (each.config and each.config.slo, each.search and each.search.capacity.over)
            for each in (one, other)
        ]
        return terms[0] == terms[1] and not any(differing_work([("", [one]), ("", [other])]))
    return same_work([one], [other], dict.fromkeys(WORK, LENGTHS_DIFFER)).state is not State.FAILED


def _windows(summaries: Sequence[Summary]) -> Sequence[Stage | Summary]:
    """Sweeps are read at the first one's best load, as their pooled figures mostly reflect the loads."""
    sweep = summaries[0].sweep
    return [each.stages[sweep.best or 0] for each in summaries] if sweep else summaries


def _names(windows: Sequence[Stage | Summary]) -> list[str]:
    latencies, speeds = (
        [name for name in names if any(value_of(each, name) for each in windows)]
        for names in (_LATENCIES, _SPEEDS)
    )
    return [*latencies, *speeds[:1], ERROR_RATE]


def _shifts_of(
    name: str, points: list[Point], differ: Differ, level: float, known: Collection[int] = ()
) -> list[Shift]:
    """`known` are the runs at which steadier figures shifted. They place a shift next to one more exactly."""
    values = [point.value for point in points]
    cuts = shifts(values if name == ERROR_RATE else [math.log(value) for value in values], differ, level)
    firsts = [points[cut].run for cut in cuts]
    for at, cut in enumerate(cuts):
        near = [run for run in known if points[cut - 1].run <= run <= firsts[at] + 1 and run not in firsts]
        if near and firsts[at] not in known:
            firsts[at] = min(near)
    means = [fmean(values[start:end]) for start, end in pairwise([0, *cuts, len(values)])] if cuts else []
    return [
        Shift(first, before, after, (after < before) == (name in (CAPACITY, *_SPEEDS)))
        for first, (before, after) in zip(firsts, pairwise(means), strict=True)
        if abs(after - before) > TOLERANCE * min(before, after)
    ]


def _lines(runs: Sequence[Result], indexes: list[int], work: int, level: float) -> tuple[str, list[Line]]:
    """The load and the figures of one kind of work."""
    if capacities := [search.capacity for index in indexes if (search := runs[index].search)]:
        points = [
            Point(at, each.value or 0, each.interval) for at, each in zip(indexes, capacities, strict=True)
        ]
        ranges = [each.interval or (each.value or 0, each.high or math.inf) for each in capacities]
        unit = "users" if capacities[0].over == "users" else "requests/s"
        found = _shifts_of(CAPACITY, points, capacity_differs(ranges), level)
        return "a search", [Line(CAPACITY, CAPACITY, unit, work, points, found)]
    windows, lines = _windows([runs[index].summary for index in indexes]), list[Line]()
    for name in (names := _names(windows)):
        points, own = [], []
        for index, window in zip(indexes, windows, strict=True):
            value, interval = value_of(window, name), window.intervals.get(name)
            if value or (value == 0 and name == ERROR_RATE):
                points.append(Point(index, value, (interval.low, interval.high) if interval else None))
                own.append(window)
        # A run with too few samples for an interval is drawn, but cannot be tested.
        tested = [at for at, point in enumerate(points) if point.interval or name == ERROR_RATE]
        differ = figure_differs(name, [own[at] for at in tested])
        known = {shift.run for line in lines for shift in line.shifts}
        found = _shifts_of(name, [points[at] for at in tested], differ, level / len(names), known)
        lines.append(Line(name, label_of(name), FIGURES[name.partition(".")[0]].unit, work, points, found))
    return windows[0].load, lines


def trend_of(results: Sequence[Result]) -> Trend:
    runs = sorted(results, key=lambda run: run.summary.start)
    left_out = {index: why for index, run in enumerate(runs) if (why := _why_left_out(run))}
    works: list[list[int]] = []
    for index, run in enumerate(runs):
        if index not in left_out:
            if not (same := next((each for each in works if _did_same_work(runs[each[0]], run)), [])):
                works.append(same)
            same.append(index)
    found = [
        _lines(runs, indexes, work, (1 - CONFIDENCE) * len(indexes) / len(runs))
        for work, indexes in enumerate(works)
    ]
    loads, lines = [load for load, _ in found], [line for _, own in found for line in own if line.points]
    return Trend(runs[0].summary.label or "", runs, works, loads, left_out, lines)


def trends_of(results: Sequence[Result]) -> list[Trend]:
    """One for each label, and one for the runs that have none."""
    labels = dict.fromkeys(sorted(run.summary.label or "" for run in results))
    return [trend_of([run for run in results if (run.summary.label or "") == label]) for label in labels]
