"""Charts of the requests as a set: distributions, latency against length, the cache, and a pause."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from llm_users.datatypes.figures import label_of
from llm_users.metrics.findings.picture import PausePicture
from llm_users.metrics.stats.quantiles import PERCENTILES
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally.cache import CacheBin
from llm_users.metrics.tally.charts import Distribution, Scatter
from llm_users.reports.html.chart import (
    COLOURS,
    Bound,
    Chart,
    Series,
    Span,
    Terms,
    XAxis,
    chart,
    percents,
    title_of,
    x_axis,
)
from llm_users.reports.text.groups import shown_latencies
from llm_users.reports.text.percentiles import bounded
from llm_users.text.wording import number

_FASTEST = 0.001
_STREAM_HEIGHT = 9


def distributions(histograms: Mapping[str, Distribution], summary: Summary) -> list[Chart]:
    charts, terms = [], Terms.of_summary(summary.slo)
    measured = {name: stats for name, stats in summary.metrics.items() if stats}
    for figure in shown_latencies(measured):
        edges, counts = histograms[figure].edges, histograms[figure].counts
        stats, total = measured[figure], sum(counts)
        # A few gaps of nearly 0 ms would squeeze all the rest into a corner of a log scale.
        first = next(at for at, reached in enumerate(accumulate(counts)) if reached > total * _FASTEST)
        edges, counts = edges[first:], counts[first:]
        bars = Series("share", "blue", [*percents([count / total for count in counts]), 0], "bars")
        slo = [each for each in terms.bounds("x", figure) if each.value <= 1.5 * edges[-1]]
        tail = next((name for name in bounded([summary], figure) if name in PERCENTILES), "p99")
        marks = [Bound("x", stats.of(key), f"{key} {number(stats.of(key))}", "soft") for key in ("p50", tail)]
        axis = x_axis(edges[0], max([edges[-1], *(each.value for each in slo)]), "ms", 4)
        unit = "% of gaps" if figure == "itl_ms" else "% of requests"
        charts.append(chart(title_of(figure), unit, edges, [bars], axis, bounds=slo + marks))
    return charts


def scatters(sample: Scatter, summary: Summary) -> list[Chart]:
    """A dot for each request of the sample, and a colour for each scenario."""
    first = "ttft_ms" if any(value is not None for value in sample.figures["ttft_ms"]) else "e2e_ms"
    charts, terms = [], Terms.of_summary(summary.slo)
    for figure, length, words in ((first, "input_tokens", "prompt"), ("e2e_ms", "output_tokens", "reply")):
        rows = zip(sample.figures[length], sample.figures[figure], sample.scenarios, strict=True)
        dots = sorted((x, y, name) for x, y, name in rows if x is not None and y is not None)
        across, names = [x for x, _, _ in dots], sorted({name for _, _, name in dots})
        if len(set(across)) < 2:
            continue
        if len(names) == 1 or len(names) > len(COLOURS):
            lines = [Series("a request", "blue", [y for _, y, _ in dots], "dots")]
        else:
            lines = [
                Series(name, colour, [y if owner == name else None for _, y, owner in dots], "dots")
                for name, colour in zip(names, COLOURS, strict=False)
            ]
        axis, title = (
            x_axis(across[0], across[-1], f"{words} tokens", 30),
            f"{label_of(figure)} against {words} length",
        )
        charts.append(chart(title, "ms", across, lines, axis, bounds=terms.bounds("y", figure)))
    return charts


def cache(bins: Sequence[CacheBin]) -> list[Chart]:
    """Hits and TTFT against the time since the prefix was last used. Each bin stands at its middle."""
    if not bins:
        return []
    x = [(each.from_s + (each.to_s or 2 * each.from_s)) / 2 for each in bins]
    axis, charts = x_axis(x[0], x[-1], "seconds since the prefix was last used", 4), []
    if any(each.hit_share is not None for each in bins):
        hits = [Series("hit", "teal", percents([each.hit_share for each in bins]), "marked")]
        charts.append(chart("Cache hits", "% of what could be cached", x, hits, axis, y_max=104))
    if any(each.ttft_ms for each in bins):
        waits = [
            Series(key, colour, [each.ttft_ms.of(key) if each.ttft_ms else None for each in bins], "marked")
            for key, colour in (("p50", "blue"), ("p90", "amber"))
        ]
        charts.append(chart("TTFT by the age of the prefix", "ms", x, waits, axis))
    return charts


def pause(picture: PausePicture | None) -> list[Chart]:
    """The streams around the worst pause. The series are only its legend."""
    if not picture:
        return []
    legend, edges = (
        {"a token": "blue", "waiting for the first token": "grey"},
        [picture.from_ms, picture.to_ms],
    )
    if picture.cause_tokens is not None:
        legend[f"a prefill of {number(picture.cause_tokens)} tokens"] = "amber"
    drawn = chart(
        "A row for each stream",
        f"{number(picture.at_s)} s into the run",
        edges,
        [Series(label, colour, [None, None], "line") for label, colour in legend.items()],
        XAxis("linear", edges, "ms from the start of the pause"),
    )
    drawn.spans = [Span(f"{number(picture.pause_ms)} ms", 0, picture.pause_ms, shaded=True)]
    drawn.streams, drawn.height = picture.streams, 70 + _STREAM_HEIGHT * max(len(picture.streams), 8)
    return [drawn]
