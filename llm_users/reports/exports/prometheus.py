"""A run's live figures in Prometheus's text format."""

from collections.abc import Iterator, Mapping

from msgspec.structs import asdict
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from llm_users.datatypes.figures import FIGURES
from llm_users.datatypes.run_info import Phase
from llm_users.metrics.stats.quantiles import PERCENTILES
from llm_users.metrics.tally import Tally
from llm_users.reports.live import WINDOW, Reading

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_RECENT = f"over the last {WINDOW} s"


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
    counts = asdict(tally.counts)
    ended = {
        status: count for status, count in counts.items() if status not in ("sent", "hung", "superseded")
    }
    kinds = {kind: error.count for kind, error in tally.errors.items()}
    health, work = tally.generator(), tally.work
    yield from _family("run_info", "The run's label.", {tally.config.label or "": 1}, "label")
    yield from _family("input_tokens_total", "Input tokens in the measured time.", work.input_tokens)
    yield from _family("output_tokens_total", "Output tokens in the measured time.", work.output_tokens)
    yield from _family("requests_total", "Requests of this run, by fate.", ended, "status")
    yield from _family("retries_total", "Failed attempts that were tried again.", counts["superseded"])
    yield from _family("failures_total", "Failed and dropped requests, by kind.", kinds, "kind")
    yield from _family("touched_total", "Requests that our lateness may have moved.", health.touched)
    yield from _family("tester_trusted", "0 when the tester was the bottleneck.", health.trusted)


def _recent(reading: Reading) -> Iterator[Metric]:
    recent, rates = reading.recent, reading.recent.throughput
    for name, about, value in (
        ("requests_per_second", "Successful requests a second", rates.requests_per_s),
        ("input_tokens_per_second", "Input tokens a second", rates.input_tokens_per_s),
        ("output_tokens_per_second", "Output tokens a second", rates.output_tokens_per_s),
        ("items_per_second", "Texts embedded or documents ranked a second", rates.items_per_s),
        ("audio_seconds_per_second", "Audio sent a second", rates.audio_s_per_s),
        ("cached_input_ratio", "Share of the input that the server had cached", recent.cached_share),
        ("error_ratio", "Share of requests that failed", recent.error_rate),
        ("slo_attainment_ratio", "Share of requests within the SLO", recent.attainment),
    ):
        yield from _family(name, f"{about}, {_RECENT}.", value)
    for name, about, value in (
        ("requests_in_flight", "Requests that are open now.", reading.in_flight),
        (
            "server_silent_seconds",
            "How long the server has sent nothing, with requests open.",
            reading.silent_s,
        ),
        ("tester_cpu_ratio", "Share of a core that the tester's busiest process uses.", reading.cpu),
    ):
        yield from _family(name, about, value)
    for key, stats in recent.metrics.items():
        if stats:
            figure = FIGURES[key]
            name = figure.prometheus_name or f"{key.removesuffix('_ms')}_seconds"
            seconds = {each.removeprefix("p"): stats.of(each) / 1000 for each in PERCENTILES}
            yield from _family(name, f"{figure.about or figure.label}, {_RECENT}.", seconds, "percentile")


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
