"""Turns one server's successive pages into samples."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from statistics import fmean

from llm_users.metrics.server.counters import went_back
from llm_users.metrics.server.names import COUNTERS, SERVERS, TRITON_SCHEDULER
from llm_users.metrics.server.page import Line, pattern_of, read_lines
from llm_users.metrics.server.samples import ServerSample

STARTED = "process_start_time_seconds"
_WANTED = pattern_of(
    {STARTED}
    | {
        prefix + name
        for prefix, names in (*SERVERS, TRITON_SCHEDULER)
        for name in re.findall(r"(?<![/\w])\w+", " ".join(names.values()))
    }
)
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")
"""The ranks of one scheduler share its requests, and each repeats its metrics."""
_KINDS = ("request_type", "kv_cache_block_type", "stage", "method", "le")
_COUNTED = ("_total", "_sum", "_count", "_bucket")
_AVERAGED = ("cache", "recent_tokens_per_step", "recent_acceptance")
_UNITS = {"_us": 1e-6, "_ms_sum": 1e-3}

_Series = Mapping[str, list[float]]


def series_of(lines: Iterable[Line]) -> _Series:
    """The values of each name and of each `name/label`, with none that repeats another."""
    found = defaultdict[str, dict[frozenset[tuple[str, str]], float]](dict)
    for name, labels, value in lines:
        values = {name: value} | {f"{name}/{labels[kind]}": value for kind in _KINDS if kind in labels}
        if name.endswith("_info"):
            values = {f"{name}/{key}": float(text) for key, text in labels.items() if text.isdecimal()}
        key = frozenset(label for label in labels.items() if label[0] not in _RANKS)
        for each, number in values.items():
            # SGLang gives a gauge's total with `priority=""`, beside its part for each priority.
            is_total = labels.get("priority") == "" and not name.endswith(_COUNTED)
            own = found[f"{each} total" if is_total else each]
            own[key] = max(number, own.get(key, number))
    series = {name: list(each.values()) for name, each in found.items()}
    return series | {name.removesuffix(" total"): each for name, each in series.items() if " total" in name}


def _translate(series: _Series, prefix: str, names: Mapping[str, str]) -> dict[str, float]:
    """What the page has of one server's names, under our names and in our units."""
    found = {}
    for ours, theirs in names.items():
        terms, _, factor = theirs.partition(" * ")
        values = [value for name in terms.split(" + ") for value in series.get(prefix + name, ())]
        if values and (not factor or prefix + factor in series):
            unit = next((unit for suffix, unit in _UNITS.items() if terms.endswith(suffix)), 1)
            total = fmean(values) if ours in _AVERAGED else sum(values)
            found[ours] = total * (max(series[prefix + factor]) if factor else unit)
    return found


def _model(line: Line) -> str:
    return (line[1].get("model") or line[1].get("model_name", "")).lower()


class MetricsParser:
    """`triton_schedules` is false for a Triton model that streams, where Triton says "idle" at any load.

    On a page that names one of `models`, the counters of other models are left out. Gauges are of them all.
    """

    def __init__(self, triton_schedules: bool, models: Collection[str] = ()) -> None:
        self._servers = [*SERVERS, TRITON_SCHEDULER] if triton_schedules else SERVERS
        self._models = {model.lower() for model in models}
        self._before: dict[str, float] = {}
        self._counters: dict[str, float] = {}
        self._started: list[float] | None = None
        self._resets = 0
        self._speculation = defaultdict[str, float](float)

    def read(self, body: bytes, time: float, url: str) -> ServerSample:
        lines = list(read_lines(body, _WANTED))
        series = ours = series_of(lines)
        if self._models & (named := set(map(_model, lines))) and named - self._models - {""}:
            ours = series_of(line for line in lines if _model(line) in {"", *self._models})
        page, _ = self._values(series)
        own, cached = self._values(ours)
        counters = {name: round(own[name], 6) for name in COUNTERS if name in own}
        before, self._before = self._before, page | {"output_tokens": own.get("output_tokens", 0)}
        started, self._started = self._started, series.get(STARTED)
        self._resets += went_back(self._counters, counters) or started not in (None, self._started)
        self._counters = counters
        queue, batch, cache = page.get("queue"), page.get("batch"), page.get("cache")
        if batch is None and queue is not None and "open" in page:
            batch = max(page["open"] - queue, 0)
        if cache is None and page.get("blocks") and "used_blocks" in page:
            cache = page["used_blocks"] / page["blocks"]
        sample = ServerSample(
            time=time,
            url=url,
            resets=self._resets,
            queue=queue,
            batch=_mean_batch(before, page) if batch is None else batch,
            cache=cache and round(cache, 4),
            cache_tokens=round(size) if 0 < (size := own.get("cache_tokens", 0)) < 2**53 else None,
            counters=self._count_speculation(before, own) | counters,
        )
        if cached:
            sample.cached_tokens, sample.prompt_tokens = cached
        return sample

    def _values(self, series: _Series) -> tuple[dict[str, float], tuple[float, float] | None]:
        """By our names; and the cached and the prompt tokens, which must be of the same row of the table."""
        values, cached = dict[str, float](), None
        for prefix, names in self._servers:
            row = _translate(series, prefix, names)
            values = row | values
            prompt = row.get("cache_queries", row.get("input_tokens"))
            if cached is None and prompt is not None and "cached_tokens" in row:
                cached = row["cached_tokens"], prompt
        return values, cached

    def _count_speculation(self, before: Mapping[str, float], page: Mapping[str, float]) -> dict[str, float]:
        """SGLang has only gauges of its latest steps. They are applied to the tokens since the last page."""
        tokens = page.get("output_tokens", 0) - before.get("output_tokens", math.inf)
        if tokens > 0 and (length := page.get("recent_tokens_per_step", 0)) >= 1:
            accepted, rate = tokens - tokens / length, page.get("recent_acceptance")
            self._speculation["drafts"] += tokens / length
            self._speculation["accepted_tokens"] += accepted
            if rate:
                self._speculation["draft_tokens"] += accepted / rate
        return {name: round(value, 6) for name, value in self._speculation.items()}


def _mean_batch(before: Mapping[str, float], page: Mapping[str, float]) -> float | None:
    """Plain Triton has no gauge: the batch is the inferences for each execution since the last page."""
    inferences, executions = (
        page.get(name, 0) - before.get(name, math.inf) for name in ("inferences", "executions")
    )
    return round(inferences / executions, 2) if executions > 0 and inferences >= 0 else None
