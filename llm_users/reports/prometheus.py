"""A run's live figures in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping

from llm_users.metrics import Tally
from llm_users.reports.html_live import WINDOW, Reading

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_RECENT = f"over the last {WINDOW} s"
_LATENCIES = {
    "ttft_ms": ("ttft_seconds", "Time to the first token"),
    "tpot_ms": ("tpot_seconds", "Time for each output token after the first"),
    "itl_ms": ("itl_seconds", "Gap between token events"),
    "e2e_ms": ("e2e_seconds", "Time to the end of the reply"),
    "ms_per_output_token": ("e2e_per_output_token_seconds", "Time of a whole reply over its tokens"),
}
_GAUGES = {
    "requests_per_s": ("requests_per_second", f"Successful requests a second, {_RECENT}."),
    "input_tokens_per_s": ("input_tokens_per_second", f"Input tokens a second, {_RECENT}."),
    "output_tokens_per_s": ("output_tokens_per_second", f"Output tokens a second, {_RECENT}."),
    "error_rate": ("error_ratio", f"Share of requests that failed, {_RECENT}."),
    "attainment": ("slo_attainment_ratio", f"Share of requests within the SLO, {_RECENT}."),
    "in_flight": ("requests_in_flight", "Requests that are open now."),
    "cpu": ("tester_cpu_ratio", "Share of a core that the tester's busiest process uses."),
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def _family(name: str, about: str, samples: Iterable[tuple[str, float | None]]) -> Iterator[str]:
    """What cannot be measured is left out, so that a graph shows a gap and not a zero."""
    if known := [(labels, value) for labels, value in samples if value is not None]:
        yield f"# HELP llm_users_{name} {about}\n"
        yield f"# TYPE llm_users_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        for labels, value in known:
            yield f"llm_users_{name}{labels} {value:.15g}\n"


def _labelled(label: str, values: Mapping[str, float]) -> list[tuple[str, float]]:
    return [(f'{{{label}="{key.translate(_ESCAPES)}"}}', value) for key, value in values.items()]


def _totals(tally: Tally) -> Iterator[str]:
    ended = {status: count for status, count in tally.counts.items() if status != "sent"}
    kinds = {kind: error["count"] for kind, error in tally.errors.items()}
    health, (tokens_in, tokens_out) = tally.generator(), tally.tokens
    yield from _family("input_tokens_total", "Input tokens in the measured time.", [("", tokens_in)])
    yield from _family("output_tokens_total", "Output tokens in the measured time.", [("", tokens_out)])
    yield from _family("requests_total", "Requests of this run, by fate.", _labelled("status", ended))
    yield from _family("failures_total", "Failed and dropped requests, by kind.", _labelled("kind", kinds))
    yield from _family(
        "touched_total", "Requests that our lateness may have moved.", [("", health["touched"])]
    )
    yield from _family("tester_trusted", "0 when the tester was the bottleneck.", [("", health["trusted"])])


def _recent(reading: Reading) -> Iterator[str]:
    for key, (name, about) in _GAUGES.items():
        yield from _family(name, about, [("", reading[key])])
    for key, (name, about) in _LATENCIES.items():
        if stats := reading[key]:
            seconds = {rank: stats[f"p{rank}"] / 1000 for rank in ("50", "90", "95", "99")}
            yield from _family(name, f"{about}, {_RECENT}.", _labelled("percentile", seconds))


def exposition(tally: Tally | None, reading: Reading | None) -> str:
    """`tally` is None before the first run, and `reading` whenever no run is under way."""
    lines = [*_family("running", "1 while a run is under way.", [("", reading is not None)])]
    if tally:
        lines += _totals(tally)
    if reading:
        lines += _recent(reading)
    return "".join(lines)
