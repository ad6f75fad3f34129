"""Several set-ups side by side: a curve for each, the frontier over all, and which wins where."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean

import numpy as np

from llm_users.metrics.differences import Result, caveats, differing_settings, differing_work
from llm_users.metrics.figures import cost_figures
from llm_users.metrics.histogram import PERCENTILES, Json, ratio, tidy
from llm_users.metrics.sweep import below_first_miss, bend_of, passed, size_of
from llm_users.text.wording import LABELS, number, percent, sentence

_LATENCIES = ("ttft_ms", "first_answer_ms", "tpot_ms", "itl_ms", "e2e_ms")
_RATES = ("output_tokens_per_s", "input_tokens_per_s", "requests_per_s", "items_per_s")
_PACE = "user_tokens_per_s"
_HAIR = 1.02
_TIE = 1.05
"""A lead smaller than this is within what one run differs from the next."""


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return tidy(fmean(known)) if known else None


def _groups(result: Result) -> Iterator[Json]:
    """Each load that a run held: its stages, or else the run itself."""
    summary, load = result.summary, result.config.load if result.config else None
    stages = [
        stage for stage in summary["stages"] if stage["requests"]["sent"] or stage["requests"]["dropped"]
    ]
    for stage in stages:
        # A stage knows nothing of records that were lost.
        yield stage | {"generator": summary["generator"]} if summary["status"] == "incomplete" else stage
    if not stages:
        rate = load.rate if load else None
        yield summary | {"users": load.users if load and not rate else None, "rate": rate, "to": None}


def _point(groups: list[Json], per_hour: float | None) -> Json:
    def stats(name: str) -> Json | None:
        found = [group["metrics"][name] for group in groups if group["metrics"].get(name)]
        return {key: _mean([each[key] for each in found]) for key in PERCENTILES} if found else None

    throughput = {name: _mean([group["throughput"].get(name) for group in groups]) for name in _RATES}
    throughput = {name: value for name, value in throughput.items() if value or name != "items_per_s"}
    outcomes = [passed(group) for group in groups]
    metrics = {name: stats(name) for name in _LATENCIES}
    return {
        **{key: groups[0][key] for key in ("load", "users", "rate")},
        **throughput,
        _PACE: ratio(1000, metrics["tpot_ms"]["p50"]) if metrics["tpot_ms"] else None,
        "metrics": metrics,
        "error_rate": _mean([group["error_rate"] for group in groups]),
        "attainment": _mean([group["slo"]["attainment"] for group in groups]),
        "met": False if False in outcomes else None if None in outcomes else True,
        "trusted": all(group["generator"]["trusted"] for group in groups),
        "frontier": False,
        "cost": cost_figures(per_hour, throughput),
        "left_out_s": _mean([(group.get("settling") or {}).get("seconds", 0) for group in groups]),
    }


def _has_slo(summary: Json) -> bool:
    groups = (summary, *summary["scenarios"].values(), *summary.get("flows", {}).values())
    return any(group["slo"]["bounds"] or group["slo"].get("percentiles") for group in groups)


def _best(points: list[Json], speed: str) -> int | None:
    """The highest of the loads that passed and served about the most. Users and rates rise separately."""
    good = []
    for _, kind in groupby(range(len(points)), lambda index: points[index]["users"] is None):
        indexes = list(kind)
        good += [indexes[at] for at in below_first_miss([points[index]["met"] for index in indexes])]
    speeds = {index: points[index][speed] or 0 for index in good}
    return max((index for index in good if speeds[index] * _TIE >= max(speeds.values())), default=None)


def _setup(name: str, results: Sequence[Result], speed: str) -> Json:
    by_load = defaultdict[tuple[bool, float, float | None, str], list[Json]](list)
    for group in (group for result in results for group in _groups(result)):
        size = size_of(group)
        by_load[group["users"] is None, size, group["to"] or 0, "" if size else group["load"]].append(group)
    per_hour = _mean([(result.summary["cost"] or {}).get("per_hour") for result in results])
    points = [_point(by_load[key], per_hour) for key in sorted(by_load)]
    best = _best(points, speed)
    cost = None if best is None else points[best]["cost"]
    return {
        "name": name,
        "folders": [result.name for result in results],
        "repeats": len(results),
        "cost_per_hour": per_hour,
        "has_slo": all(_has_slo(result.summary) for result in results),
        "points": points,
        "best": best,
        "bend": bend_of([size_of(point) for point in points], [point[speed] or 0 for point in points]),
        "cost": cost and cost["per_million_output_tokens" if speed == _RATES[0] else "per_million_tokens"],
    }


def _place(point: Json, speed: str, paced: bool) -> tuple[float, float] | None:
    """How quick it is for one user, and for all. Where there is no TPOT, a short e2e stands for the first."""
    e2e = point["metrics"]["e2e_ms"]
    pace = point[_PACE] if paced else ratio(1000, e2e["p50"]) if e2e else None
    return (pace, point[speed]) if pace and point[speed] else None


def _mark_frontier(setups: list[Json], speed: str, paced: bool) -> None:
    """The points that no other beats on both counts.

    A server that fails requests is quick for no merit, and a load that only adds a queue is no new point.
    """
    placed = []
    for setup in setups:
        lower: list[tuple[float, float]] = []
        for point in filter(_sound, setup["points"]):
            if at := _place(point, speed, paced):
                if not any(pace * _TIE >= at[0] and most * _TIE >= at[1] for pace, most in lower):
                    placed.append((at, point))
                lower.append(at)
    for at, point in placed:
        point["frontier"] = not any(_beats(other, at) for other, _ in placed)


def _beats(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """Clearly better on one count, and at most a hair worse on the other."""
    ratios = one[0] / other[0], one[1] / other[1]
    return min(ratios) * _HAIR >= 1 and max(ratios) > _HAIR


def _sound(point: Json) -> bool:
    return bool(point["met"] or (point["error_rate"] or 0) <= 0.01)


def _range(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys((number(low), number(high))))


def _winner(setups: list[Json], speed: str) -> str:
    within = "within the SLO" if all(setup["has_slo"] for setup in setups) else "without failures"
    ranked = sorted(
        ((setup["points"][setup["best"]], setup) for setup in setups if setup["best"] is not None),
        key=lambda each: -(each[0][speed] or 0),
    )
    if not ranked:
        return f"no set-up has a load {within}"
    (point, first), most = ranked[0], ranked[0][0][speed] or 0
    amount = f"{number(most)} {LABELS[speed]}"
    if len(ranked) == 1:
        only = "only " if len(setups) > 1 else ""
        return f"{only}{first['name']} has a load {within}: {amount} at {point['load']}"
    other, second = ranked[1]
    if most < (other[speed] or 0) * _TIE:
        both = f"{first['name']} and {second['name']}"
        return f"{both} serve about the same {within}: {_range(other[speed], most)} {LABELS[speed]}"
    lead = (
        f", {percent(round(most / other[speed] - 1, 2))} more than {second['name']}" if other[speed] else ""
    )
    return f"{first['name']} serves the most {within}: {amount} at {point['load']}{lead}"


def _cheapest(setups: list[Json], speed: str) -> Iterator[str]:
    priced = sorted((setup["cost"], setup["name"]) for setup in setups if setup["cost"] is not None)
    if len(priced) > 1:
        (least, name), (more, other) = priced[:2]
        what = f"a million {'output ' if speed == _RATES[0] else ''}tokens"
        if more < least * _TIE:
            yield f"{name} and {other} cost about the same, {_range(least, more)} for {what}"
        else:
            yield f"{name} is the cheapest, at {number(least)} for {what} against {number(more)} for {other}"


def _most_at(pace: float, curve: list[tuple[float, float]]) -> float:
    """The throughput of a curve while each user gets at least that pace."""
    paces, speeds = np.log(sorted(curve)).T
    between = math.exp(np.interp(math.log(pace), paces, speeds, left=-np.inf, right=-np.inf))
    return max([between, *(speed for own, speed in curve if own >= pace)])


def _where(setups: list[Json], speed: str, paced: bool) -> Iterator[str]:
    """Who has the most throughput, from the slowest pace for each user that was seen to the fastest."""
    curves = {
        s["name"]: [at for p in s["points"] if _sound(p) and (at := _place(p, speed, paced))] for s in setups
    }
    curves = {name: curve for name, curve in curves.items() if curve}
    leads = []
    for pace in sorted({pace for curve in curves.values() for pace, _ in curve}) if len(curves) > 1 else ():
        # A set-up that is only a little slower for each user does not lose by that.
        ranked = sorted((_most_at(pace, curve), name) for name, curve in curves.items())
        most, name = ranked[-1]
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
        yield f"{name} is ahead {span}, and nowhere behind"
    elif stretches:
        (first, paces), *later = stretches
        rest = "".join(f", and {name} from {words(paces[0])}" for name, paces in later)
        yield f"{first} is ahead up to {words(paces[-1])}{rest}"


def _warnings(named: list[tuple[str, Sequence[Result]]], setups: list[Json]) -> Iterator[str]:
    results = [result for _, each in named for result in each]
    if keys := differing_settings(results, with_load=False):
        yield f"The workloads differ in {', '.join(keys)}, so a lead may not be the set-up's."
    yield from differing_work(named)
    slos = [result.config.slo for result in results if result.config]
    if any(slo != slos[0] for slo in slos):
        yield "The SLOs differ, and each set-up is judged by its own."
    for setup in setups:
        if (points := setup["points"])[1:] and setup["best"] == len(points) - 1 and setup["bend"] is None:
            yield f"{setup['name']} passed at its highest load, {points[-1]['load']}, so it may serve more."
        if open_ := [point["load"] for point in points if point["met"] is None]:
            yield (
                f"{setup['name']} is undecided at {', '.join(open_)}, with too few samples or a late tester. "
                "That is no pass."
            )
    for name, repeats in named:
        for result in repeats:
            yield from caveats(result if repeats[1:] else result._replace(name=name))


def side_by_side(setups: Sequence[Sequence[Result]], names: Sequence[str] | None = None) -> Json:
    """Each set-up is one run or its repeats. It is called by its label, or else by its entry in `names`."""
    fallbacks = names or [results[0].name for results in setups]
    labels = [
        results[0].summary.get("label") or name for results, name in zip(setups, fallbacks, strict=True)
    ]
    unique = [
        f"{label} ({name})" if labels.count(label) > 1 else label
        for label, name in zip(labels, fallbacks, strict=True)
    ]
    named = list(zip(unique, setups, strict=True))
    summaries = [result.summary for results in setups for result in results]
    speed = _RATES[0] if any(each["throughput"][_RATES[0]] for each in summaries) else "requests_per_s"
    paced = all(each["metrics"]["tpot_ms"] for each in summaries if each["requests"]["ok"])
    found = [_setup(name, results, speed) for name, results in named]
    _mark_frontier(found, speed, paced)
    # A name keeps its own case at the start of a sentence.
    clauses = [_winner(found, speed), *_cheapest(found, speed), *_where(found, speed, paced)]
    if any(each["requests"]["ok"] and each["throughput"][speed] is None for each in summaries):
        clauses = ["no set-up is named the best, as only some of them have output tokens to count"]
    return {
        "verdict": " ".join(
            f"{each}." if each.startswith(tuple(unique)) else sentence(each) for each in clauses
        ),
        "warnings": list(_warnings(named, found)),
        "speed": {"name": speed, "label": LABELS[speed]},
        "pace": {"name": _PACE if paced else None, "label": LABELS[_PACE]},
        "setups": found,
    }
