"""A chart as the data that assets/charts.js draws."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from llm_users.config import SLO
from llm_users.config.slo import PercentileBound
from llm_users.datatypes.figures import FIGURES
from llm_users.metrics.findings.picture import StreamPicture
from llm_users.metrics.summary import Slo
from llm_users.text.wording import capitalized, number, percent

Values = Sequence[float | None]
XKind = Literal["linear", "log", "time"]

COLOURS = ("blue", "amber", "teal", "violet", "pink", "olive", "brown", "grey")


class Series(Struct, omit_defaults=True):
    label: str
    colour: str
    values: Values
    style: Literal["line", "area", "bars", "dots", "marked", "curve", "band"]
    path: list[int] | None = None
    """The indexes of its values in the order in which the line joins them, if that is not from the left."""


class Span(Struct, omit_defaults=True):
    """A labelled stretch of the x axis."""

    label: str
    start: float
    end: float | None
    shaded: bool = False
    outage: bool = False


class Bound(Struct):
    """A line across the chart."""

    axis: Literal["x", "y"]
    value: float
    label: str
    colour: str = "bad"


class Mark(NamedTuple):
    label: str
    colour: str
    ring: bool


class Dot(Struct, omit_defaults=True):
    x: float
    y: float
    series: int
    label: str
    colour: str
    ring: bool
    interval: tuple[float, float] | None = None


class XAxis(NamedTuple):
    kind: XKind
    range: Sequence[float] | None
    label: str | None = None


class Chart(Struct, omit_defaults=True):
    title: str
    unit: str
    x: Sequence[float]
    series: list[Series]
    spans: Sequence[Span]
    bounds: Sequence[Bound]
    points: Sequence[Dot]
    x_kind: XKind
    x_range: Sequence[float]
    x_label: str | None = None
    y_max: float | None = None
    y_log: bool = False
    height: int | None = None
    names_right: bool = False
    streams: list[StreamPicture] | None = None
    idle: Sequence[int] = ()
    """The indexes of `x` at which nothing was sent. A line goes on across these, and breaks at other gaps."""
    x_names: Sequence[str] = ()
    """Where `x` only counts from 0, what each place is called."""


def chart(
    title: str,
    unit: str,
    x: Sequence[float],
    lines: list[Series],
    axis: XAxis,
    *,
    bounds: Sequence[Bound] = (),
    y_max: float | None = None,
) -> Chart:
    """An axis without a range runs from 0 to a little past the last value."""
    x_range = axis.range or [0, x[-1] * 1.08 or 1]
    return Chart(title, unit, x, lines, [], bounds, [], axis.kind, x_range, axis.label, y_max)


def in_order(title: str, unit: str, names: Sequence[str], lines: list[Series], label: str) -> Chart:
    """A chart with an evenly spaced place for each of `names`."""
    drawn = chart(
        title, unit, list(range(len(names))), lines, XAxis("linear", [-0.5, len(names) - 0.5], label)
    )
    drawn.x_names = names
    return drawn


def title_of(figure: str) -> str:
    return FIGURES[figure].title or capitalized(FIGURES[figure].label)


def percents(shares: Values) -> Values:
    return [None if share is None else round(share * 10_000) / 100 for share in shares]


def x_axis(least: float, most: float, label: str, spread: float) -> XAxis:
    """A log scale where the largest value is over `spread` times the smallest."""
    if least > 0 and most > spread * least:
        return XAxis("log", [least / 1.15, most * 1.15], f"{label}, log scale")
    margin = max((most - least) * 0.06, most * 0.05) if most > least else most or 1
    return XAxis("linear", [max(least - margin, 0), most + margin], label)


def attainment_bound(required: float) -> list[Bound]:
    return [Bound("y", required * 100, f"needs {percent(required)}")]


class Terms(NamedTuple):
    """The run's own SLO, as far as charts show it."""

    limits: Mapping[str, float]
    percentiles: Sequence[PercentileBound]
    required_attainment: float | None = None

    @classmethod
    def of_summary(cls, slo: Slo) -> Self:
        own = [PercentileBound(p.metric, p.percent, p.bound) for p in slo.percentiles if not p.scenario]
        return cls(slo.bounds, own, slo.required_attainment)

    @classmethod
    def of_config(cls, slo: SLO) -> Self:
        return cls(slo.limits, slo.percentiles)

    def lines(self, axis: Literal["x", "y"], figure: str) -> dict[str, Bound]:
        """The bounds on a figure, by their percentile. That for each request comes first, under ""."""
        limits = {"": self.limits[figure]} if figure in self.limits else {}
        limits |= {f"p{each.percent:g}": each.limit for each in self.percentiles if each.figure == figure}
        return {
            key: Bound(axis, limit, f"{f'SLO {key}'.strip()} {number(limit)} ms")
            for key, limit in limits.items()
        }

    def bounds(self, axis: Literal["x", "y"], figure: str) -> list[Bound]:
        return list(self.lines(axis, figure).values())
