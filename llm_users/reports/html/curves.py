"""Charts with a point for each load: of a sweep or a search, and of several set-ups."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Generic, NamedTuple, TypeVar

from llm_users.datatypes.figures import MAIN, label_of
from llm_users.metrics.answers.loads import Point, Setup
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.summary import Stage, Summary
from llm_users.reports.html.chart import (
    COLOURS,
    Bound,
    Chart,
    Dot,
    Mark,
    Series,
    Terms,
    XAxis,
    attainment_bound,
    chart,
    title_of,
    x_axis,
)
from llm_users.reports.text.groups import result_of, short_load, shown_latencies

_HERO_HEIGHT = 380
_WIDE_RANGE = 20

Load = TypeVar("Load", Stage, Point)


class _Curve(NamedTuple, Generic[Load]):
    """The line follows the order of `loads`, and so bends back where more load gave less."""

    label: str
    colour: str
    loads: Sequence[Load]
    y: Callable[[Load], float | None]
    mark: Callable[[Load], Mark] | None = None
    band: bool = False


class _Place(NamedTuple):
    x: float
    curve: int
    order: int
    y: float


def _chart(
    title: str,
    unit: str,
    x: Callable[[Load], float | None],
    curves: Sequence[_Curve[Load]],
    axis: XAxis,
    bounds: Sequence[Bound] = (),
    y_max: float | None = None,
) -> list[Chart]:
    """One chart, or none where there is nothing to draw."""
    places = sorted(
        _Place(across, number, order, up)
        for number, curve in enumerate(curves)
        for order, load in enumerate(curve.loads)
        if (across := x(load)) is not None and (up := curve.y(load)) is not None
    )
    if not places:
        return []
    lines, dots = [], []
    for number, curve in enumerate(curves):
        path = sorted(
            (at for at, place in enumerate(places) if place.curve == number), key=lambda at: places[at].order
        )
        values = [place.y if place.curve == number else None for place in places]
        lines.append(Series(curve.label, curve.colour, values, "band" if curve.band else "curve", path))
        if curve.mark:
            own = map(places.__getitem__, path)
            dots += [
                Dot(place.x, place.y, number + 1, *curve.mark(curve.loads[place.order])) for place in own
            ]
    drawn = chart(title, unit, [place.x for place in places], lines, axis, bounds=bounds, y_max=y_max)
    drawn.points, heights = dots, [place.y for place in places]
    if unit == "ms" and 0 < _WIDE_RANGE * min(heights) < max(heights):
        drawn.unit, drawn.y_log = "ms, log scale", True
    return [drawn]


def _size(load: Stage | Point) -> float | None:
    return load.rate if load.users is None else load.users


def _load_axis(loads: Sequence[Stage | Point]) -> XAxis | None:
    """None where users and rates are mixed, or a load is a ramp or a trace."""
    steady = [load for load in loads if not (isinstance(load, Stage) and load.to)]
    sizes = [size for load in steady if (size := _size(load)) is not None]
    kinds = {"requests/s" if load.users is None else "users" for load in loads}
    if len(sizes) < len(loads) or len(kinds) != 1:
        return None
    return x_axis(min(sizes), max(sizes), f"load in {kinds.pop()}", 7)


def _statistic(figure: str, statistic: str) -> Callable[[Stage | Point], float | None]:
    return lambda load: stats.of(statistic) if (stats := load.metrics.get(figure)) else None


def _rate(name: str) -> Callable[[Stage | Point], float | None]:
    return lambda load: load.throughput.of(name)


def _tail(terms: Terms, figure: str) -> str:
    """The percentile that the SLO bounds, directly or by its attainment."""
    named = [each.percent for each in terms.percentiles if each.figure == figure]
    wanted = max(named, default=100 * (terms.required_attainment or 0.99))
    return f"p{min((50, 90, 95, 99), key=lambda percentile: abs(percentile - wanted))}"


def _stage_mark(stage: Stage) -> Mark:
    tone = result_of(stage).tone
    return Mark(short_load(stage.load), tone or "soft", ring=tone == "bad")


def sweep(steps: Sequence[Stage], summary: Summary, search: SearchResult | None) -> list[Chart]:
    """What each load gave, and at what latency. The first two lead the report."""
    if len({step.load for step in steps}) < 2 or not all(step.judge for step in steps):
        return []
    steps, terms = (
        sorted(steps, key=lambda step: (step.users is None, _size(step) or 0)),
        Terms.of_summary(summary.slo),
    )
    rate = "output_tokens_per_s" if summary.throughput.output_tokens_per_s else "requests_per_s"
    speed, unit = _rate(rate), label_of(rate)

    def attainment(step: Stage) -> float | None:
        return None if (share := step.slo.attainment) is None else round(share * 100, 2)

    charts = []
    if by_load := _load_axis(steps):
        bend = summary.sweep.bend if summary.sweep else None
        marks = [Bound("x", _size(step) or 0, "the bend", "soft") for step in steps if step.index == bend]
        if search and search.capacity.value:
            marks = [
                Bound("x", search.capacity.value, "the bend" if search.limit == "bend" else "holds", "soft")
            ]
        charts += _chart(
            "Throughput against load",
            unit,
            _size,
            [_Curve(unit, "blue", steps, speed, _stage_mark)],
            by_load,
            marks,
        )
    # A search's loads lie so close together that their throughputs are in no order.
    x, axis = (_size, by_load) if search and by_load else (speed, XAxis("linear", None, unit))
    missed = {name for step in steps for name, count in step.slo.misses.items() if count}
    missed |= {each.metric for step in steps for each in step.slo.percentiles if not each.met}
    for figure in sorted(shown_latencies(summary.metrics), key=lambda name: name not in missed):
        if (bounds := terms.bounds("y", figure)) or figure != "itl_ms":
            tail = _tail(terms, figure)
            lines = [_Curve("p50", "blue", steps, _statistic(figure, "p50"))] * (tail != "p50")
            lines.append(_Curve(tail, "violet", steps, _statistic(figure, tail), _stage_mark))
            charts += _chart(title_of(figure), "ms", x, lines, axis, bounds)
    if by_load and (required := terms.required_attainment) is not None:
        line = _Curve("attainment", "blue", steps, attainment, _stage_mark)
        charts += _chart("Within the SLO", "%", _size, [line], by_load, attainment_bound(required), y_max=115)
    return charts


def _setup_curves(sides: SideBySide, y: Callable[[Point], float | None], named: bool) -> list[_Curve[Point]]:
    def curve(setup: Setup, colour: str) -> _Curve[Point]:
        def mark(point: Point) -> Mark:
            return Mark(short_load(point.load) if named else "", colour, ring=not point.met)

        return _Curve(setup.name, colour, setup.points, y, mark)

    return [curve(setup, colour) for setup, colour in zip(sides.setups, cycle(COLOURS))]


def frontier(sides: SideBySide) -> list[Chart]:
    """All that the server gives against what each user gets; without TPOT, against the latency."""

    def x(point: Point) -> float | None:
        return point.user_tokens_per_s if sides.paced else _statistic("e2e_ms", "p50")(point)

    y, label = _rate(sides.speed), label_of("user_tokens_per_s") if sides.paced else "median e2e, ms"
    best = sorted((point for point in sides.points if point.frontier), key=lambda point: x(point) or 0)
    curves = [
        *[_Curve("the frontier", "grey", best, y, band=True)] * bool(best),
        *_setup_curves(sides, y, True),
    ]
    title = "Throughput against " + ("the speed for each user" if sides.paced else "latency")
    across = [value for point in sides.points if (value := x(point)) is not None] or [0]
    charts = _chart(
        title, label_of(sides.speed), x, curves, x_axis(min(across), max(across), label, _WIDE_RANGE)
    )
    for drawn in charts:
        drawn.height, drawn.names_right = _HERO_HEIGHT, True
    return charts


def latency_by_load(sides: SideBySide, terms: Terms) -> list[Chart]:
    """Loads of different kinds are set out by their throughput."""
    by_load = _load_axis(sides.points)
    x, axis = (
        (_size, by_load) if by_load else (_rate(sides.speed), XAxis("linear", None, label_of(sides.speed)))
    )
    charts = []
    for figure in MAIN:
        statistic, lines = _tail(terms, figure), terms.lines("y", figure)
        bounds = [lines[statistic]] if statistic in lines else list(lines.values())[-1:]
        curves = _setup_curves(sides, _statistic(figure, statistic), False)
        charts += _chart(label_of(f"{figure}.{statistic}"), "ms", x, curves, axis, bounds)
    return charts
