"""What the live page shows: a bounded history of a run's readings, and its tiles and charts."""

from itertools import pairwise
from typing import NamedTuple

from llm_users.config import Config
from llm_users.datatypes.figures import LATENCIES, label_of
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.summary import Counts
from llm_users.metrics.tally.charts import CHARTED
from llm_users.reports.html import timelines
from llm_users.reports.html.chart import Chart, Series, Span, Terms, percents
from llm_users.reports.live import Reading, ServerLoad, has_output
from llm_users.reports.text.headline import Tile, attainment_tile
from llm_users.text.wording import capitalized, load_of_window, number, percent, plural

_BUSY = 0.9
"""The share of a core from which a process of the tester is shown as too busy."""
_POINTS = 360
_SHORTEST_AXIS = 30


class _Entry(NamedTuple):
    time: float
    reading: Reading
    failures: dict[str, float]
    """Running totals by kind, so that thinning the history loses no burst of failures."""


class History:
    """When the entries grow too many, every other one goes, and from then on half as many are kept."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self._stride = 1
        self._offered = 0

    @property
    def times(self) -> list[float]:
        return [entry.time for entry in self.entries]

    def add(self, elapsed: float, reading: Reading) -> None:
        elapsed, recent = round(elapsed, 3), reading.recent
        since, failures = (
            (self.entries[-1].time, dict(self.entries[-1].failures)) if self.entries else (0, {})
        )
        for kind, count in recent.errors.items():
            failures[kind] = failures.get(kind, 0) + count / max(recent.seconds, 1) * (elapsed - since)
        # The newest reading is always shown, but only one in every `stride` stays.
        if self._offered and (self._offered - 1) % self._stride:
            self.entries.pop()
        self._offered += 1
        self.entries.append(_Entry(elapsed, reading, failures))
        if len(self.entries) > _POINTS:
            self._stride *= 2
            del self.entries[1::2]

    def failure_rates(self) -> dict[str, list[float]]:
        steps = list(pairwise([(0.0, {}), *((entry.time, entry.failures) for entry in self.entries)]))
        return {
            kind: [
                (after.get(kind, 0) - before.get(kind, 0)) / max(end - begin, 0.001)
                for (begin, before), (end, after) in steps
            ]
            for kind in self.entries[-1].failures
        }


def _required(config: Config) -> float | None:
    slos = [config.slo, *(each.slo for each in config.workload.scenarios if each.slo)]
    return config.slo.attainment if any(slo.limits.keys() & set(LATENCIES) for slo in slos) else None


def charts(history: History, config: Config, info: RunInfo) -> list[Chart]:
    if not (times := history.times):
        return []
    spans = [Span(load_of_window(w), w.start - info.start, w.end and w.end - info.start) for w in info.stages]
    if info.measured_from > info.start:
        spans.append(Span("warm-up", 0, info.measured_from - info.start, shaded=True))
    axis = timelines.TimeAxis(times, max(times[-1], _SHORTEST_AXIS), spans)
    readings = [entry.reading for entry in history.entries]
    latencies = {
        name: {key: [stats.of(key) if stats else None for stats in found] for key in CHARTED}
        for name in LATENCIES
        if any(found := [each.recent.metrics[name] for each in readings])
    }
    side = "output" if has_output(config) else "input"
    server = {name: [getattr(each.server, name) for each in readings] for name in ServerLoad._fields}
    cpu = Series("busiest process", "grey", percents([each.cpu for each in readings]), "area")
    return [
        *timelines.latency_timelines(latencies, axis, Terms.of_config(config.slo)),
        *timelines.load_timelines(
            axis,
            side,
            tokens_per_s=[each.recent.throughput.of(f"{side}_tokens_per_s") for each in readings],
            in_flight=[each.in_flight for each in readings],
            attainment=[each.recent.attainment for each in readings],
            required=_required(config),
        ),
        *timelines.failure_timeline(history.failure_rates() or {"none": [0] * len(times)}, axis),
        *timelines.server_charts({"": server}, axis),
        *timelines.over_time("Tester CPU", "% of a core", axis, cpu, y_max=104),
    ]


def tiles(reading: Reading, config: Config, counts: Counts) -> list[Tile]:
    recent, generator, output = reading.recent, reading.generator, has_output(config)
    figures = ["e2e_ms", "ms_per_output_token"] if output else ["e2e_ms"]
    if config.target.streams or recent.metrics["ttft_ms"]:
        reasons = recent.metrics["first_answer_ms"] != recent.metrics["ttft_ms"]
        figures = ["ttft_ms", *["first_answer_ms"] * reasons, "tpot_ms"]
    shown = []
    for figure in figures:
        p50, p99 = (stats.p50, stats.p99) if (stats := recent.metrics[figure]) else (None, None)
        label = capitalized(label_of(figure)) if figure == "first_answer_ms" else label_of(figure)
        shown.append(Tile(f"{label}, median", number(p50), "ms", f"p99 {number(p99)} ms"))
    side, detail = "output" if output else "input", f"{number(recent.throughput.requests_per_s)} requests/s"
    shown.append(Tile(side.title(), number(recent.throughput.of(f"{side}_tokens_per_s")), "tokens/s", detail))
    if recent.cached_share:
        shown.append(Tile("Input cached", percent(recent.cached_share), "", "as the server says"))
    shown.append(Tile("In flight", f"{reading.in_flight:,}", "", f"{plural(counts.sent, 'request')} ended"))
    if (required := _required(config)) is not None:
        shown.append(attainment_tile(recent.attainment, required, (recent.attainment or 0) >= required))
    detail = f"{counts.failures:,} in the whole run"
    shown.append(Tile("Failed", percent(recent.error_rate), "", detail, "bad" if recent.error_rate else ""))
    state, tone = ("busy", "warn") if reading.cpu >= _BUSY else ("healthy", "good")
    if not generator.trusted:
        state, tone = "too slow", "bad"
    return [*shown, Tile("Tester", state, "", f"CPU {reading.cpu:.0%}, {generator.touched:,} late", tone)]
