"""Charts as plain data that assets/charts.js draws, and the timelines among them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from llm_users.metrics.findings.finding import quantile
from llm_users.metrics.histogram import Json
from llm_users.reports.groups import LATENCIES as LATENCIES
from llm_users.reports.groups import shown_latencies
from llm_users.text.wording import number, percent

Chart = dict[str, Any]
Values = Sequence[float | None]

PERCENTILES = {"p50": "blue", "p90": "teal", "p99": "amber"}
COLOURS = ("blue", "amber", "teal", "violet", "pink", "olive", "brown", "grey")
TITLES = {
    "ttft_ms": "Time to first token (TTFT)",
    "first_answer_ms": "Time to the answer, after reasoning",
    "tpot_ms": "Time per output token (TPOT)",
    "itl_ms": "Gap between token events (ITL)",
    "e2e_ms": "End to end",
    "ms_per_output_token": "End to end over output tokens",
}
_SERVER_CHARTS = {
    "queue": ("Server queue", "requests", "waiting", "amber"),
    "batch": ("Server batch", "requests", "running", "violet"),
    "cache": ("Server KV cache", "%", "in use", "teal"),
}
SERVER_FIGURES = tuple(_SERVER_CHARTS)
_FAILURE_COLOURS = ("bad", "amber", "violet", "pink", "teal", "brown", "olive")
_MOST_FAILURE_KINDS = 6
_SERVER_POINTS = 500


class TimeAxis(NamedTuple):
    """What all timelines of a page share. Times are seconds since the load began."""

    x: Sequence[float]
    end: float
    spans: list[Json]


def series(label: str, colour: str, values: Values, style: str = "line") -> Json:
    return {"label": label, "colour": colour, "values": values, "style": style}


def span(label: str, start: float, end: float | None, shaded: bool = False) -> Json:
    return {"label": label, "start": start, "end": end, "shaded": shaded}


def bound(axis: str, value: float, label: str, colour: str = "bad") -> Json:
    return {"axis": axis, "value": value, "label": label, "colour": colour}


def chart(title: str, unit: str, x: Sequence[float], lines: list[Json], **more: Any) -> Chart:
    return {
        "title": title,
        "unit": unit,
        "x": x,
        "series": lines,
        "spans": [],
        "bounds": [],
        "points": [],
    } | more


def percents(shares: Values) -> Values:
    return [None if share is None else round(share * 10_000) / 100 for share in shares]


def slo_bounds(axis: str, slo: Json, metric: str) -> list[Json]:
    """The run's own bounds on a metric: the one for each request, and those on percentiles."""
    limits = {"SLO": slo["bounds"][metric]} if metric in slo["bounds"] else {}
    for each in slo["percentiles"]:
        if each["metric"] == metric and not each.get("scenario"):
            limits[f"SLO p{each['percent']:g}"] = each["bound"]
    return [bound(axis, limit, f"{name} {number(limit)} ms") for name, limit in limits.items()]


def attainment_bound(required: float) -> list[Json]:
    return [bound("y", required * 100, f"needs {percent(required)}")]


def x_axis(least: float, most: float, label: str, spread: float) -> Json:
    """A log scale where the largest value is over `spread` times the smallest."""
    if least > 0 and most > spread * least:
        return {"x_kind": "log", "x_range": [least / 1.15, most * 1.15], "x_label": f"{label}, log scale"}
    margin = max((most - least) * 0.06, most * 0.05) if most > least else most or 1
    return {"x_kind": "linear", "x_range": [max(least - margin, 0), most + margin], "x_label": label}


def over_time(title: str, unit: str, axis: TimeAxis, *lines: Json, **more: Any) -> list[Chart]:
    """One timeline, or none where there is nothing to draw."""
    drawn = [line for line in lines if any(value is not None for value in line["values"])]
    frame = {"x_kind": "time", "x_range": [0, axis.end], "spans": axis.spans}
    return [chart(title, unit, axis.x, drawn, **frame, **more)] if drawn else []


def latency_timelines(
    figures: Mapping[str, Any], axis: TimeAxis, bounds: Mapping[str, float], percentiles: Iterable[Json] = ()
) -> list[Chart]:
    charts, slo = [], {"bounds": bounds, "percentiles": list(percentiles)}
    for metric in shown_latencies(figures, bounds):
        lines = (series(name, colour, figures[metric][name]) for name, colour in PERCENTILES.items())
        charts += over_time(TITLES[metric], "ms", axis, *lines, bounds=slo_bounds("y", slo, metric))
    return charts


def load_timelines(
    figures: Mapping[str, Values], axis: TimeAxis, required: float | None, side: str = "output"
) -> list[Chart]:
    """`side` is `input` for an API that has no output."""
    tokens = series(side, "blue", figures[f"{side}_tokens_per_s"], "area")
    charts = over_time(f"{side.title()} throughput", "tokens/s", axis, tokens)
    charts += over_time(
        "Requests in flight", "", axis, series("in flight", "violet", figures["in_flight"], "area")
    )
    if required is not None:
        line = series("attainment", "good", percents(figures["attainment"]), "area")
        charts += over_time("Within the SLO", "%", axis, line, y_max=104, bounds=attainment_bound(required))
    return charts


def failure_timeline(rates: Mapping[str, Sequence[float]], axis: TimeAxis) -> list[Chart]:
    """The commonest kinds each get a line, in a colour that follows from the name unless it is taken."""
    ranked = sorted(rates, key=lambda kind: -sum(rates[kind]))
    rest = ranked[_MOST_FAILURE_KINDS - 1 :] if len(ranked) > _MOST_FAILURE_KINDS else []
    lines: list[Json] = []
    for kind, values in rates.items():
        if kind not in rest:
            first = zlib.crc32(kind.encode(errors="replace")) % len(_FAILURE_COLOURS)
            taken = [line["colour"] for line in lines]
            colour = next(each for each in (_FAILURE_COLOURS * 2)[first:] if each not in taken)
            lines.append(series(kind, colour, values, "area"))
    if rest:
        others = [sum(column) for column in zip(*(rates[kind] for kind in rest), strict=True)]
        lines.append(series("others", "grey", others, "area"))
    return over_time("Failures by kind", "requests/s", axis, *lines)


def server_view(figures: Mapping[str, Values], axis: TimeAxis) -> list[Chart]:
    return _server_charts({"": figures}, axis)


def _server_charts(servers: Mapping[str, Mapping[str, Values]], axis: TimeAxis) -> list[Chart]:
    charts = []
    for name, (title, unit, label, colour) in _SERVER_CHARTS.items():
        columns = {url: percents(each[name]) if unit == "%" else each[name] for url, each in servers.items()}
        if len(columns) == 1:
            lines = [series(label, colour, values, "area") for values in columns.values()]
        else:
            lines = [
                series(url, tone, values) for (url, values), tone in zip(columns.items(), cycle(COLOURS))
            ]
        charts += over_time(title, unit, axis, *lines, y_max=104 if unit == "%" else None)
    return charts


def run_axis(timeline: Json, stages: Sequence[Json]) -> TimeAxis:
    step, starts = timeline["step_s"], timeline["t"]
    end = starts[-1] + step if starts else 1
    spans = []
    for stage in stages:
        begin, settling = stage["start_s"], (stage["settling"] or {}).get("seconds", 0)
        spans.append(span(stage["load"], begin - settling, begin + (stage["duration_s"] or 0)))
        spans += [span("", begin - settling, begin, shaded=True)] if settling else []
    if timeline["measured_from_s"] > 0:
        spans.append(span("warm-up", 0, timeline["measured_from_s"], shaded=True))
    if starts and timeline["measured_to_s"] <= starts[-1]:
        spans.append(span("drain", timeline["measured_to_s"], end, shaded=True))
    return TimeAxis([round(start + step / 2, 3) for start in starts], end, spans)


def run_timelines(timeline: Json, axis: TimeAxis, summary: Json) -> list[Chart]:
    step, slo = timeline["step_s"], summary["slo"]
    rates = {
        name: [round(count / step, 3) for count in counts] for name, counts in timeline["errors"].items()
    }
    # Warm-up requests are only counted, so how many of them succeeded is not known.
    outcomes = zip(timeline["t"], timeline["completed_per_s"], strict=True)
    completed = [rate if start >= timeline["measured_from_s"] else None for start, rate in outcomes]
    lines = series("sent", "grey", timeline["sent_per_s"]), series("completed", "teal", completed)
    side = "input" if summary["requests"]["ok"] and not any(timeline["output_tokens_per_s"]) else "output"
    return [
        *latency_timelines(timeline, axis, slo["bounds"], slo["percentiles"]),
        *load_timelines(timeline, axis, slo["required_attainment"], side),
        *over_time("Request rate", "requests/s", axis, *lines),
        *failure_timeline(rates, axis),
    ]


def server_timelines(samples: Sequence[Json], start: float, axis: TimeAxis) -> list[Chart]:
    """Each server's samples on the run's own axis: averaged if many, with holes where scrapes failed."""
    servers = defaultdict[str, list[Json]](list)
    for sample in sorted(samples, key=lambda sample: sample["time"]):
        if 0 <= sample["time"] - start <= axis.end:
            servers[sample.get("url") or ""].append(sample)
    if not servers:
        return []
    times = np.array([sample["time"] - start for sample in max(servers.values(), key=len)])
    step = max(quantile(np.diff(times)) if len(times) > 1 else 1, axis.end / _SERVER_POINTS)
    x = np.arange(times[0] % step, axis.end, step)

    def means(own: list[Json], name: str) -> Values:
        known = np.array([(s["time"] - start, s[name]) for s in own if s.get(name) is not None]).reshape(
            -1, 2
        )
        # The windows overlap a little, so that a scrape that came late leaves no hole.
        firsts, lasts = (np.searchsorted(known[:, 0], x + reach * step) for reach in (-0.75, 0.75))
        windows = zip(firsts, lasts, strict=True)
        return [round(float(known[a:b, 1].mean()), 4) if b > a else None for a, b in windows]

    figures = {
        url: {name: means(own, name) for name in SERVER_FIGURES} for url, own in sorted(servers.items())
    }
    return _server_charts(figures, axis._replace(x=x.round(3).tolist()))
