"""A run's live figures in Prometheus's text format."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from llm_users.datatypes.run_info import Phase
from llm_users.metrics import Tally
from llm_users.reports.html_live import WINDOW, Reading

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_RECENT = f"over the last {WINDOW} s"
_LATENCIES = {
    "ttft_ms": ("ttft_seconds", "Time to the first token"),
    "first_answer_ms": ("first_answer_seconds", "Time to the first token after any reasoning"),
    "tpot_ms": ("tpot_seconds", "Time for each output token after the first"),
    "itl_ms": ("itl_seconds", "Gap between token events"),
    "e2e_ms": ("e2e_seconds", "Time to the end of the reply"),
    "ms_per_output_token": ("e2e_per_output_token_seconds", "Time of a whole reply over its tokens"),
}
_GAUGES = {
    "requests_per_s": ("requests_per_second", f"Successful requests a second, {_RECENT}."),
    "input_tokens_per_s": ("input_tokens_per_second", f"Input tokens a second, {_RECENT}."),
    "output_tokens_per_s": ("output_tokens_per_second", f"Output tokens a second, {_RECENT}."),
    "items_per_s": ("items_per_second", f"Texts embedded or documents ranked a second, {_RECENT}."),
    "audio_s_per_s": ("audio_seconds_per_second", f"Audio sent a second, {_RECENT}."),
    "cached_share": ("cached_input_ratio", f"Share of the input that the server had cached, {_RECENT}."),
    "error_rate": ("error_ratio", f"Share of requests that failed, {_RECENT}."),
    "attainment": ("slo_attainment_ratio", f"Share of requests within the SLO, {_RECENT}."),
    "in_flight": ("requests_in_flight", "Requests that are open now."),
    "silent_s": ("server_silent_seconds", "How long the server has sent nothing, with requests open."),
    "cpu": ("tester_cpu_ratio", "Share of a core that the tester's busiest process uses."),
}


def _family(
    name: str, about: str, values: float | Mapping[str, float] | None, label: str = ""
) -> Iterator[Metric]:
    """What cannot be measured is left out, so that a graph shows a gap and not a zero."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if isinstance(values, Mapping):
        family = kind(f"llm_users_{name}", about, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        yield family
    elif values is not None:
        yield kind(f"llm_users_{name}", about, values)


def _totals(tally: Tally) -> Iterator[Metric]:
    ended = {status: count for status, count in tally.counts.items() if status != "sent"}
    kinds = {kind: error["count"] for kind, error in tally.errors.items()}
    health, (tokens_in, tokens_out) = tally.generator(), tally.tokens
    yield from _family("run_info", "The run's label.", {tally.config.label or "": 1}, "label")
    yield from _family("input_tokens_total", "Input tokens in the measured time.", tokens_in)
    yield from _family("output_tokens_total", "Output tokens in the measured time.", tokens_out)
    yield from _family("requests_total", "Requests of this run, by fate.", ended, "status")
    yield from _family("failures_total", "Failed and dropped requests, by kind.", kinds, "kind")
    yield from _family("touched_total", "Requests that our lateness may have moved.", health["touched"])
    yield from _family("tester_trusted", "0 when the tester was the bottleneck.", health["trusted"])


def _recent(reading: Reading) -> Iterator[Metric]:
    for key, (name, about) in _GAUGES.items():
        yield from _family(name, about, reading.get(key))
    for key, (name, about) in _LATENCIES.items():
        if stats := reading.get(key):
            seconds = {rank: stats[f"p{rank}"] / 1000 for rank in ("50", "90", "95", "99")}
            yield from _family(name, f"{about}, {_RECENT}.", seconds, "percentile")


class _Families(list[Metric], Collector):
    def collect(self) -> list[Metric]:
        return self


def exposition(tally: Tally | None, reading: Reading | None, state: str, phase: Phase | None = None) -> bytes:
    """`tally` is None before the first run, and `reading` whenever no run is under way."""
    families = _Families(_family("running", "1 while a run is under way.", reading is not None))
    families += _family("state", "1 for the state that the tester is in.", {state: 1}, "state")
    if tally:
        families += _totals(tally)
    if reading:
        families += _recent(reading)
    if reading and phase and phase.stage is not None:
        families += _family("stage", "The stage or step under way, from 1.", phase.stage + 1)
    return generate_latest(families)
