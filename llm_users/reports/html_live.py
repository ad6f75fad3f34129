"""What the live page shows: a bounded history of a run's recent figures, and its tiles and charts."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import takewhile
from statistics import fmean
from typing import Any

from llm_users.config import Config
from llm_users.datatypes.run_info import RunInfo
from llm_users.reports import html_charts
from llm_users.reports.headline import Tile, attainment_tile
from llm_users.reports.html_charts import LATENCIES, PERCENTILES, SERVER_FIGURES, Chart, series, span
from llm_users.text.wording import LABELS, load_of_window, number, percent, plural

WINDOW = 10
"""The seconds that each live figure looks back over."""
BUSY = 0.9
"""The share of a core from which a process of the tester is shown as too busy."""

_FIGURES = ("output_tokens_per_s", "input_tokens_per_s", "attainment", "in_flight", "cpu", *SERVER_FIGURES)
_STALE_SAMPLE = 5.0
_POINTS = 360
_SHORTEST_AXIS = 30

Reading = dict[str, Any]
"""`Tally.recent`, with `in_flight`, `cpu` and the server's figures."""


class TokenRate:
    """Tokens a second over the window, from a running total, so that a long reply counts as it arrives."""

    def __init__(self) -> None:
        self._totals = deque([(0.0, 0.0)])

    def add(self, elapsed: float, total: float) -> float | None:
        if elapsed <= 0:
            return None
        self._totals.append((elapsed, total))
        while self._totals[1][0] <= elapsed - WINDOW:
            self._totals.popleft()
        since, before = self._totals[0]
        return (total - before) / (elapsed - since)


class History:
    """Readings as columns. When they grow too many, every other one goes and the pace halves."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.columns: dict[tuple[str, ...], list[Any]] = {}
        self._failures: dict[str, float] = defaultdict(float)
        self._stride = 1
        self._offered = 0

    def add(self, elapsed: float, reading: Reading) -> None:
        row: dict[tuple[str, ...], Any] = {(name,): reading[name] for name in _FIGURES}
        elapsed = round(elapsed, 3)
        passed = elapsed - (self.times[-1] if self.times else 0)
        for kind, count in reading["errors"].items():
            self._failures[kind] += count / max(reading["seconds"], 1) * passed
        row |= {("failures", kind): total for kind, total in self._failures.items()}
        row |= {(m, name): reading[m][name] for m in LATENCIES if reading[m] for name in PERCENTILES}
        # The newest reading is always on show, but only every `stride`th one stays.
        if self._offered and (self._offered - 1) % self._stride:
            for column in (self.times, *self.columns.values()):
                column.pop()
        self._offered += 1
        for key in row.keys() - self.columns.keys():
            self.columns[key] = [None] * len(self.times)
        self.times.append(elapsed)
        for key, column in self.columns.items():
            column.append(row.get(key))
        if len(self.times) > _POINTS:
            self._stride *= 2
            for column in (self.times, *self.columns.values()):
                del column[1::2]

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = defaultdict(dict)
        for (name, *part), column in self.columns.items():
            figures[name] = figures[name] | {part[0]: column} if part else column
        return figures

    def per_second(self, totals: list[float | None]) -> list[float]:
        """Rates from running totals, so that thinning the history loses no burst of failures."""
        counts, times = [0, *(total or 0 for total in totals)], [0.0, *self.times]
        return [(counts[i + 1] - counts[i]) / max(times[i + 1] - times[i], 0.001) for i in range(len(totals))]


def server_figures(samples: Sequence[Mapping[str, Any]], now: float) -> dict[str, float | None]:
    """From each replica's latest sample: queues and batches are added up, and cache use is averaged."""
    fresh = takewhile(lambda sample: now - sample["time"] < _STALE_SAMPLE, reversed(samples))
    latest = {sample.get("url"): sample for sample in reversed(list(fresh))}.values()
    known = {name: [each[name] for each in latest if each.get(name) is not None] for name in SERVER_FIGURES}
    return {
        name: (fmean if name == "cache" else sum)(found) if found else None for name, found in known.items()
    }


def _required(config: Config) -> float | None:
    slos = [config.slo, *(each.slo for each in config.workload.scenarios if each.slo)]
    return config.slo.attainment if any(slo.limits.keys() & set(LATENCIES) for slo in slos) else None


def has_output(config: Config) -> bool:
    targets = [config.target_of(each) for each in config.workload.scenarios] or [config.target]
    return any(target.description.has_output for target in targets)


def charts(history: History, config: Config, info: RunInfo) -> list[Chart]:
    if not history.times:
        return []
    spans = [span(load_of_window(w), w.start - info.start, w.end and w.end - info.start) for w in info.stages]
    if info.measured_from > info.start:
        spans.append(span("warm-up", 0, info.measured_from - info.start, shaded=True))
    axis = html_charts.TimeAxis(history.times, max(history.times[-1], _SHORTEST_AXIS), spans)
    figures = history.figures()
    failures = {kind: history.per_second(totals) for kind, totals in figures["failures"].items()}
    cpu = series("busiest process", "grey", html_charts.percents(figures["cpu"]), "area")
    percentiles = [
        dict(zip(("metric", "percent", "bound"), each, strict=True)) for each in config.slo.percentiles
    ]
    return [
        *html_charts.latency_timelines(figures, axis, config.slo.limits, percentiles),
        *html_charts.load_timelines(
            figures, axis, _required(config), "output" if has_output(config) else "input"
        ),
        *html_charts.failure_timeline(failures or {"none": [0] * len(history.times)}, axis),
        *html_charts.server_view(figures, axis),
        *html_charts.over_time("Tester CPU", "% of a core", axis, cpu, y_max=104),
    ]


def tiles(
    reading: Reading, config: Config, counts: Mapping[str, int], health: Mapping[str, Any]
) -> list[Tile]:
    output = has_output(config)
    metrics = ["e2e_ms", "ms_per_output_token"] if output else ["e2e_ms"]
    if config.target.streams or reading["ttft_ms"]:
        reasons = reading["first_answer_ms"] != reading["ttft_ms"]
        metrics = ["ttft_ms", *["first_answer_ms"] * reasons, "tpot_ms"]
    shown = []
    for metric in metrics:
        stats, label = reading[metric] or {}, LABELS[metric].replace("first", "First")
        shown.append(
            Tile(f"{label}, median", number(stats.get("p50")), "ms", f"p99 {number(stats.get('p99'))} ms")
        )
    side, detail = "output" if output else "input", f"{number(reading['requests_per_s'])} requests/s"
    shown.append(Tile(side.title(), number(reading[f"{side}_tokens_per_s"]), "tokens/s", detail))
    if reading["cached_share"]:
        shown.append(Tile("Input cached", percent(reading["cached_share"]), "", "as the server says"))
    shown.append(
        Tile("In flight", f"{reading['in_flight']:,}", "", f"{plural(counts['sent'], 'request')} ended")
    )
    if (required := _required(config)) is not None:
        shown.append(attainment_tile(reading["attainment"], required))
    detail = f"{counts['failed'] + counts['dropped']:,} in the whole run"
    shown.append(
        Tile("Failed", percent(reading["error_rate"]), "", detail, "bad" if reading["error_rate"] else "")
    )
    state, tone = ("busy", "warn") if reading["cpu"] >= BUSY else ("healthy", "good")
    if not health["trusted"]:
        state, tone = "too slow", "bad"
    detail = f"CPU {reading['cpu']:.0%}, {health['touched']:,} late"
    return [*shown, Tile("Tester", state, "", detail, tone)]
