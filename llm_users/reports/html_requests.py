"""Charts of the requests as a set: distributions, latency against length, the cache, and a pause."""

from itertools import accumulate
from typing import Any

from llm_users.metrics.histogram import Json
from llm_users.reports.groups import shown_latencies
from llm_users.reports.html_charts import (
    COLOURS,
    TITLES,
    Chart,
    bound,
    chart,
    percents,
    series,
    slo_bounds,
    span,
    x_axis,
)
from llm_users.text.wording import LABELS, number

_FASTEST = 0.001
_STREAM_HEIGHT = 9


def distributions(histograms: Json, summary: Json) -> list[Chart]:
    charts = []
    for metric in shown_latencies(histograms):
        edges, counts = histograms[metric]["edges"], histograms[metric]["counts"]
        stats, total = summary["metrics"][metric], sum(counts)
        # A few gaps of nearly 0 ms would squeeze all the rest into a corner of a log scale.
        first = next(at for at, reached in enumerate(accumulate(counts)) if reached > total * _FASTEST)
        edges, counts = edges[first:], counts[first:]
        bars = series("share", "blue", [*percents([count / total for count in counts]), 0], "bars")
        slo = [each for each in slo_bounds("x", summary["slo"], metric) if each["value"] <= 1.5 * edges[-1]]
        marks = [bound("x", stats[name], f"{name} {number(stats[name])}", "soft") for name in ("p50", "p99")]
        frame = x_axis(edges[0], max([edges[-1], *(each["value"] for each in slo)]), "ms", 4)
        unit = "% of gaps" if metric == "itl_ms" else "% of requests"
        charts.append(chart(TITLES[metric], unit, edges, [bars], bounds=slo + marks, **frame))
    return charts


def scatters(sample: dict[str, list[Any]], slo: Json) -> list[Chart]:
    """A dot for each request of the sample, and a colour for each scenario."""
    first = "ttft_ms" if any(value is not None for value in sample["ttft_ms"]) else "e2e_ms"
    charts = []
    for metric, length, words in ((first, "input_tokens", "prompt"), ("e2e_ms", "output_tokens", "reply")):
        rows = zip(sample[length], sample[metric], sample["scenario"], strict=True)
        dots = sorted(row for row in rows if None not in row)
        if not dots or dots[0][0] == dots[-1][0]:
            continue
        names = sorted({name for _, _, name in dots})
        if len(names) == 1 or len(names) > len(COLOURS):
            lines = [series("a request", "blue", [y for _, y, _ in dots], "dots")]
        else:
            lines = [
                series(name, colour, [y if owner == name else None for _, y, owner in dots], "dots")
                for name, colour in zip(names, COLOURS, strict=False)
            ]
        x = [dot[0] for dot in dots]
        frame = x_axis(x[0], x[-1], f"{words} tokens", 30)
        title = f"{LABELS[metric]} against {words} length"
        charts.append(chart(title, "ms", x, lines, bounds=slo_bounds("y", slo, metric), **frame))
    return charts


def cache(bins: list[Json] | None) -> list[Chart]:
    """Hits and TTFT against the time since the prefix was last used. Each bin stands at its middle."""
    if not bins:
        return []
    x = [(each["from_s"] + (each["to_s"] or 2 * each["from_s"])) / 2 for each in bins]
    frame = x_axis(x[0], x[-1], "seconds since the prefix was last used", 4)
    hits = [series("hit", "teal", percents([each["hit_share"] for each in bins]), "marked")]
    waits = [
        series(stat, colour, [(each["ttft_ms"] or {}).get(stat) for each in bins], "marked")
        for stat, colour in (("p50", "blue"), ("p90", "amber"))
    ]
    charts = [
        chart("Cache hits", "% of what could be cached", x, hits, y_max=104, **frame),
        chart("TTFT by the age of the prefix", "ms", x, waits, **frame),
    ]
    return [each for each in charts if any(value is not None for value in each["series"][0]["values"])]


def pause(picture: Json | None) -> list[Chart]:
    """The streams around the worst pause. The series are only its legend."""
    if not picture:
        return []
    streams, edges = picture["streams"], [picture["from_ms"], picture["to_ms"]]
    legend = {"a token": "blue", "waiting for the first token": "grey"}
    if causes := [stream["input_tokens"] for stream in streams if stream["cause"]]:
        legend[f"a prefill of {number(max(tokens or 0 for tokens in causes))} tokens"] = "amber"
    return [
        chart(
            "A row for each stream",
            f"{number(picture['at_s'])} s into the run",
            edges,
            [series(label, colour, [None, None]) for label, colour in legend.items()],
            spans=[span(f"{number(picture['pause_ms'])} ms", 0, picture["pause_ms"], shaded=True)],
            streams=[{key: stream[key] for key in ("cause", "wait_ms", "tokens_ms")} for stream in streams],
            height=70 + _STREAM_HEIGHT * max(len(streams), 8),
            x_kind="linear",
            x_range=edges,
            x_label="ms from the start of the pause",
        )
    ]
