"""Charts with a point for each load: of a sweep or a search, and of several set-ups."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from llm_users.metrics.histogram import Json
from llm_users.reports.comparisons import point_result
from llm_users.reports.groups import rate_name, result_of, short_load, shown_latencies
from llm_users.reports.html_charts import (
    COLOURS,
    TITLES,
    Chart,
    attainment_bound,
    bound,
    chart,
    series,
    slo_bounds,
    x_axis,
)
from llm_users.text.wording import LABELS

_HERO_HEIGHT = 380
_WIDE_RANGE = 20

Axis = Callable[[Json], float | None]


class _Curve(NamedTuple):
    """The line follows the order of `loads`, and so bends back where more load gave less."""

    label: str
    colour: str
    loads: Sequence[Json]
    y: Axis
    style: str = "curve"
    mark: Callable[[Json], Json] | None = None


def _chart(title: str, unit: str, x: Axis, curves: Sequence[_Curve], **more: Any) -> list[Chart]:
    """One chart, or none where there is nothing to draw."""
    dots = sorted(
        (across, number, order, up)
        for number, curve in enumerate(curves)
        for order, load in enumerate(curve.loads)
        if (across := x(load)) is not None and (up := curve.y(load)) is not None
    )
    if not dots:
        return []
    lines, points = [], []
    for number, curve in enumerate(curves):
        own = sorted((order, at) for at, (_, owner, order, _) in enumerate(dots) if owner == number)
        values = [up if owner == number else None for _, owner, _, up in dots]
        lines.append(series(curve.label, curve.colour, values, curve.style) | {"path": [at for _, at in own]})
        if curve.mark:
            points += [
                {"x": dots[at][0], "y": dots[at][3], "series": number + 1, **curve.mark(curve.loads[order])}
                for order, at in own
            ]
    heights = [dot[3] for dot in dots]
    if unit == "ms" and 0 < _WIDE_RANGE * min(heights) < max(heights):
        unit, more["y_log"] = "ms, log scale", True
    more.setdefault("x_range", [0, dots[-1][0] * 1.08 or 1])
    return [chart(title, unit, [dot[0] for dot in dots], lines, points=points, **{"x_kind": "linear"} | more)]


def _load(point: Json) -> float | None:
    load: float | None = point["rate"] if point["users"] is None else point["users"]
    return load


def _load_axis(points: Sequence[Json]) -> Json | None:
    """None where users and rates are mixed, or a load is a ramp or a trace."""
    loads = [load for point in points if (load := _load(point)) is not None and not point.get("to")]
    kinds = {"requests/s" if point["users"] is None else "users" for point in points}
    if len(loads) < len(points) or len(kinds) != 1:
        return None
    return x_axis(min(loads), max(loads), f"load in {kinds.pop()}", 7)


def _stat(metric: str, stat: str) -> Axis:
    return lambda point: (point["metrics"].get(metric) or {}).get(stat)


def _tail(slo: Json, metric: str) -> str:
    """The percentile that the SLO bounds, directly or by its attainment."""
    named = [
        each["percent"] for each in slo["percentiles"] if each["metric"] == metric and not each["scenario"]
    ]
    wanted = max(named, default=100 * (slo["required_attainment"] or 0.99))
    return f"p{min((50, 90, 95, 99), key=lambda percentile: abs(percentile - wanted))}"


def _stage_mark(stage: Json) -> Json:
    tone = result_of(stage).tone
    return {"label": short_load(stage["load"]), "colour": tone or "soft", "ring": tone == "bad"}


def sweep(steps: Sequence[Json], summary: Json) -> list[Chart]:
    """What each load gave, and at what latency. The first two lead the report."""
    if len({step["load"] for step in steps}) < 2:
        return []
    steps, slo = sorted(steps, key=lambda step: (step["users"] is None, _load(step) or 0)), summary["slo"]
    key = "output_tokens_per_s" if summary["throughput"]["output_tokens_per_s"] else "requests_per_s"

    def speed(step: Json) -> float | None:
        rate: float | None = step["throughput"][key]
        return rate

    def attainment(step: Json) -> float | None:
        return None if (share := step["slo"]["attainment"]) is None else round(share * 100, 2)

    charts = []
    if by_load := _load_axis(steps):
        bend = (summary["sweep"] or {}).get("bend")
        marks = [bound("x", _load(s) or 0, "the bend", "soft") for s in steps if s["index"] == bend]
        line = _Curve(rate_name(key), "blue", steps, speed, mark=_stage_mark)
        charts += _chart("Throughput against load", rate_name(key), _load, [line], bounds=marks, **by_load)
    missed = {name for step in steps for name, count in step["slo"]["misses"].items() if count}
    missed |= {each["metric"] for step in steps for each in step["slo"]["percentiles"] if not each["met"]}
    for metric in sorted(shown_latencies(summary["metrics"]), key=lambda name: name not in missed):
        if (bounds := slo_bounds("y", slo, metric)) or metric != "itl_ms":
            tail = _tail(slo, metric)
            lines = [_Curve("p50", "blue", steps, _stat(metric, "p50"))] * (tail != "p50")
            lines.append(_Curve(tail, "violet", steps, _stat(metric, tail), mark=_stage_mark))
            charts += _chart(TITLES[metric], "ms", speed, lines, bounds=bounds, x_label=rate_name(key))
    if by_load and (required := slo["required_attainment"]) is not None:
        line = _Curve("attainment", "blue", steps, attainment, mark=_stage_mark)
        more = {"bounds": attainment_bound(required), "y_max": 115, **by_load}
        charts += _chart("Within the SLO", "%", _load, [line], **more)
    return charts


def _setup_curves(sides: Json, y: Axis, named: bool) -> list[_Curve]:
    def curve(setup: Json, colour: str) -> _Curve:
        def mark(point: Json) -> Json:
            label = short_load(point["load"]) if named else ""
            return {"label": label, "colour": colour, "ring": point_result(point).tone != "good"}

        return _Curve(setup["name"], colour, setup["points"], y, mark=mark)

    return [curve(setup, colour) for setup, colour in zip(sides["setups"], cycle(COLOURS))]


def _points(sides: Json) -> list[Json]:
    return [point for setup in sides["setups"] for point in setup["points"]]


def frontier(sides: Json) -> list[Chart]:
    """All that the server gives against what each user gets; without TPOT, against the latency."""
    speed, pace = sides["speed"], sides["pace"]

    def y(point: Json) -> float | None:
        rate: float | None = point[speed["name"]]
        return rate

    x: Axis = (lambda point: point[pace["name"]]) if pace["name"] else _stat("e2e_ms", "p50")
    label = pace["label"] if pace["name"] else "median e2e, ms"
    best = sorted((point for point in _points(sides) if point["frontier"]), key=lambda point: x(point) or 0)
    curves = [*[_Curve("the frontier", "grey", best, y, "band")] * bool(best), *_setup_curves(sides, y, True)]
    title = "Throughput against " + ("the speed for each user" if pace["name"] else "latency")
    across = [value for point in _points(sides) if (value := x(point)) is not None] or [0]
    frame = x_axis(min(across), max(across), label, _WIDE_RANGE)
    return _chart(title, speed["label"], x, curves, **frame, height=_HERO_HEIGHT, names_right=True)


def latency_by_load(sides: Json, slo: Json | None) -> list[Chart]:
    """`slo` is drawn where the set-ups share it. Loads of different kinds are set out by their throughput."""
    points, speed = _points(sides), sides["speed"]
    by_load = _load_axis(points)
    x: Axis = _load if by_load else lambda point: point[speed["name"]]
    frame = by_load or {"x_label": speed["label"]}
    charts = []
    for metric in ("ttft_ms", "tpot_ms", "e2e_ms"):
        stat, bounds = (_tail(slo, metric), slo_bounds("y", slo, metric)) if slo else ("p99", [])
        curves = _setup_curves(sides, _stat(metric, stat), False)
        bounds = sorted(bounds, key=lambda each: stat in each["label"])[-1:]  # That of this percentile.
        charts += _chart(f"{LABELS[metric]} {stat}", "ms", x, curves, bounds=bounds, **frame)
    return charts
