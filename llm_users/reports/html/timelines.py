"""Charts over time, for the report and the live page."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from llm_users.metrics.server import ServerSample
from llm_users.metrics.stats.quantiles import quantile
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally.charts import CHARTED, TimelineData
from llm_users.reports.html.chart import (
    COLOURS,
    Bound,
    Chart,
    Series,
    Span,
    Terms,
    Values,
    XAxis,
    attainment_bound,
    chart,
    percents,
    title_of,
)
from llm_users.reports.text.groups import shown_latencies

_PERCENTILE_COLOURS = dict(zip(CHARTED, ("blue", "teal", "amber"), strict=True))
_SERVER_CHARTS = {
    "queue": ("Server queue", "requests", "waiting", "amber"),
    "batch": ("Server batch", "requests", "running", "violet"),
    "cache": ("Server KV cache", "%", "in use", "teal"),
}
"""By the field of a server's sample."""
_FAILURE_COLOURS = ("bad", "amber", "violet", "pink", "teal", "brown", "olive")
_MOST_FAILURE_KINDS = 6
_SERVER_POINTS = 500


class TimeAxis(NamedTuple):
    """What all timelines of a page share. Times are seconds since the load began."""

    x: Sequence[float]
    end: float
    spans: list[Span]
    idle: Sequence[int] = ()
    """The indexes of `x` at which no request was sent."""


def over_time(
    title: str,
    unit: str,
    axis: TimeAxis,
    *lines: Series,
    bounds: Sequence[Bound] = (),
    y_max: float | None = None,
) -> list[Chart]:
    """One timeline, or none where there is nothing to draw."""
    drawn = [line for line in lines if any(value is not None for value in line.values)]
    timeline = chart(title, unit, axis.x, drawn, XAxis("time", [0, axis.end]), bounds=bounds, y_max=y_max)
    timeline.spans, timeline.idle = axis.spans, axis.idle
    return [timeline] if drawn else []


def latency_timelines(
    latencies: Mapping[str, Mapping[str, Values]], axis: TimeAxis, terms: Terms
) -> list[Chart]:
    charts = []
    for figure in shown_latencies(latencies, terms.limits):
        lines = (
            Series(key, colour, latencies[figure][key], "line") for key, colour in _PERCENTILE_COLOURS.items()
        )
        charts += over_time(title_of(figure), "ms", axis, *lines, bounds=terms.bounds("y", figure))
    return charts


def load_timelines(
    axis: TimeAxis,
    side: str,
    tokens_per_s: Values,
    in_flight: Values,
    attainment: Values,
    required: float | None,
) -> list[Chart]:
    """`side` is `output`, or `input` for an API that has no output."""
    charts = over_time(
        f"{side.title()} throughput", "tokens/s", axis, Series(side, "blue", tokens_per_s, "area")
    )
    charts += over_time("Requests in flight", "", axis, Series("in flight", "violet", in_flight, "area"))
    if required is not None:
        line = Series("attainment", "good", percents(attainment), "area")
        charts += over_time("Within the SLO", "%", axis, line, y_max=104, bounds=attainment_bound(required))
    return charts


def failure_timeline(rates: Mapping[str, Sequence[float]], axis: TimeAxis) -> list[Chart]:
    """The commonest kinds each get a line, in a colour that follows from the name unless it is taken."""
    ranked = sorted(rates, key=lambda kind: -sum(rates[kind]))
    rest = ranked[_MOST_FAILURE_KINDS - 1 :] if len(ranked) > _MOST_FAILURE_KINDS else []
    lines: list[Series] = []
    for kind, values in rates.items():
        if kind not in rest:
            first = zlib.crc32(kind.encode(errors="replace")) % len(_FAILURE_COLOURS)
            taken = [line.colour for line in lines]
            colour = next(each for each in (_FAILURE_COLOURS * 2)[first:] if each not in taken)
            lines.append(Series(kind, colour, values, "area"))
    if rest:
        others = [sum(column) for column in zip(*(rates[kind] for kind in rest), strict=True)]
        lines.append(Series("others", "grey", others, "area"))
    return over_time("Failures by kind", "requests/s", axis, *lines)


def server_charts(servers: Mapping[str, Mapping[str, Values]], axis: TimeAxis) -> list[Chart]:
    """`servers` has, by URL, the values of each field of the samples."""
    charts = []
    for name, (title, unit, label, colour) in _SERVER_CHARTS.items():
        columns = {url: percents(each[name]) if unit == "%" else each[name] for url, each in servers.items()}
        if len(columns) == 1:
            lines = [Series(label, colour, values, "area") for values in columns.values()]
        else:
            lines = [
                Series(url, tone, values, "line")
                for (url, values), tone in zip(columns.items(), cycle(COLOURS))
            ]
        charts += over_time(title, unit, axis, *lines, y_max=104 if unit == "%" else None)
    return charts


def run_axis(timeline: TimelineData, summary: Summary) -> TimeAxis:
    step, starts = timeline.step_s, timeline.times
    end = starts[-1] + step if starts else 1
    spans = []
    for stage in summary.stages:
        begin, settling = stage.start_s, stage.settling.seconds if stage.settling else 0
        spans.append(Span(stage.load, begin - settling, begin + stage.duration_s))
        spans += [Span("", begin - settling, begin, shaded=True)] if settling else []
    if timeline.measured_from_s > 0:
        spans.append(Span("warm-up", 0, timeline.measured_from_s, shaded=True))
    if starts and timeline.measured_to_s <= starts[-1]:
        spans.append(Span("drain", timeline.measured_to_s, end, shaded=True))
    spans += [Span("", outage.from_s, outage.to_s, outage=True) for outage in summary.outages]
    idle = [index for index, rate in enumerate(timeline.sent_per_s) if not rate]
    return TimeAxis([round(start + step / 2, 3) for start in starts], end, spans, idle)


def run_timelines(timeline: TimelineData, axis: TimeAxis, summary: Summary) -> list[Chart]:
    terms = Terms.of_summary(summary.slo)
    rates = {
        name: [round(count / timeline.step_s, 3) for count in counts]
        for name, counts in timeline.errors.items()
    }
    # Warm-up requests are only counted, so how many of them succeeded is not known.
    outcomes = zip(timeline.times, timeline.completed_per_s, strict=True)
    completed = [rate if start >= timeline.measured_from_s else None for start, rate in outcomes]
    lines = (
        Series("sent", "grey", timeline.sent_per_s, "line"),
        Series("completed", "teal", completed, "line"),
        *[Series("of those sent, retries", "amber", timeline.retries_per_s, "line")]
        * any(timeline.retries_per_s),
    )
    side, tokens = "output", timeline.output_tokens_per_s
    if summary.requests.ok and not any(tokens):
        side, tokens = "input", timeline.input_tokens_per_s
    return [
        *latency_timelines(timeline.latencies, axis, terms),
        *load_timelines(
            axis, side, tokens, timeline.in_flight, timeline.attainment, terms.required_attainment
        ),
        *over_time("Request rate", "requests/s", axis, *lines),
        *failure_timeline(rates, axis),
    ]


def server_timelines(samples: Sequence[ServerSample], start: float, axis: TimeAxis) -> list[Chart]:
    """Each server's samples on the run's own axis: averaged if many, with holes where scrapes failed."""
    servers = defaultdict[str, list[ServerSample]](list)
    for sample in sorted(samples, key=lambda sample: sample.time):
        if 0 <= sample.time - start <= axis.end:
            servers[sample.url or ""].append(sample)
    if not servers:
        return []
    times = np.array([sample.time - start for sample in max(servers.values(), key=len)])
    step = max(quantile(np.diff(times)) if len(times) > 1 else 1, axis.end / _SERVER_POINTS)
    x = np.arange(times[0] % step, axis.end, step)

    def means(own: list[ServerSample], name: str) -> Values:
        known = [(each.time - start, value) for each in own if (value := getattr(each, name)) is not None]
        when, values = np.array(known).reshape(-1, 2).T
        # The windows overlap a little, so that a scrape that came late leaves no hole.
        firsts, lasts = (np.searchsorted(when, x + reach * step) for reach in (-0.75, 0.75))
        return [
            round(float(values[a:b].mean()), 4) if b > a else None for a, b in zip(firsts, lasts, strict=True)
        ]

    figures = {
        url: {name: means(own, name) for name in _SERVER_CHARTS} for url, own in sorted(servers.items())
    }
    return server_charts(figures, axis._replace(x=x.round(3).tolist(), idle=()))
