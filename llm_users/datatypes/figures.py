"""The table of figures. The config, the tally, `compare`, the reports, Prometheus and the form all read it.

To add a figure, give `Record` a field, set it where it is measured, and add a row here with the field's name.
"""

from typing import Literal

import msgspec

Kind = Literal["latency", "flow", "estimate", "amount", "tester", "rate", "share"]


class Figure(msgspec.Struct, frozen=True):
    name: str
    """Its key in summary.json, the CSV and `slo`."""
    label: str
    unit: str = "ms"
    kind: Kind = "latency"
    """A latency, an amount and a tester's figure have a value for each request, and a flow's time one for
    each flow. An estimate comes from probes. A rate or a share is one number for a set of requests."""
    column: bool = True
    """Whether `Record` has a field of this name. The tally works out the others."""
    bounded: bool = False
    """Whether an SLO can bound it."""
    spans: Literal["to_first", "between", "to_end"] | None = None
    """The part of a request that it times: from the start to a first token, between tokens, or to the end.

    This decides which replies have it, and which of the tester's delays can move it.
    """
    main: bool = False
    """One of the three that are shown where there is no room for all."""
    compared: tuple[str, ...] = ("p50", "p90", "p99")
    """The statistics of a latency or a flow's time that `compare` looks at."""
    stands_in_for: str | None = None
    """The figure that it replaces where that cannot be measured."""
    about: str = ""
    """Its definition in a few words, for the config's reference and Prometheus."""
    title: str = ""
    """Of its charts, where that is not the label."""
    form_label: str = ""
    """In the web UI's form, where that is not the label."""
    form_hint: str = ""
    prometheus_name: str = ""
    """Where that is not its name with `_seconds` for `_ms`."""

    @property
    def needs_stream(self) -> bool:
        return self.spans in ("to_first", "between")


_TABLE = (
    Figure(
        "ttft_ms",
        "TTFT",
        bounded=True,
        spans="to_first",
        main=True,
        about="The time to the first token",
        title="Time to first token (TTFT)",
        form_hint="800, or {p95: 800, p99: 2000}",
    ),
    Figure(
        "first_answer_ms",
        "first answer",
        bounded=True,
        spans="to_first",
        about="The time to the end of any reasoning",
        title="Time to the answer, after reasoning",
        form_hint="After reasoning",
    ),
    Figure(
        "tpot_ms",
        "TPOT",
        bounded=True,
        spans="between",
        main=True,
        about="The mean time for each later token",
        title="Time per output token (TPOT)",
    ),
    Figure(
        "itl_ms",
        "ITL",
        column=False,
        bounded=True,
        spans="between",
        compared=("p99",),
        about="A gap between tokens",
        title="Gap between token events (ITL)",
    ),
    Figure(
        "e2e_ms",
        "e2e",
        bounded=True,
        spans="to_end",
        main=True,
        about="The time to the end of the reply",
        title="End to end",
        form_label="End to end",
    ),
    Figure(
        "ms_per_output_token",
        "e2e per token",
        column=False,
        stands_in_for="tpot_ms",
        about="The time of a whole reply over its tokens",
        title="End to end over output tokens",
        prometheus_name="e2e_per_output_token_seconds",
    ),
    Figure(
        "flow_ms",
        "flow time",
        kind="flow",
        column=False,
        bounded=True,
        about="The time of a whole flow",
        form_label="Flow",
        form_hint="A whole flow of the locustfile",
    ),
    Figure("ttft_est_ms", "TTFT (estimate)", kind="estimate", column=False),
    Figure("tpot_est_ms", "TPOT (estimate)", kind="estimate", column=False),
    Figure("user_tokens_per_s", "tokens/s for each user", "tokens/s", "amount", column=False),
    Figure("input_tokens", "input tokens", "tokens", "amount"),
    Figure("output_tokens", "output tokens", "tokens", "amount"),
    Figure("reasoning_tokens", "reasoning tokens", "tokens", "amount"),
    Figure("cached_tokens", "cached tokens", "tokens", "amount"),
    Figure("connect_ms", "connect", kind="tester"),
    Figure("send_lag_ms", "send lag", kind="tester"),
    Figure("output_tokens_per_s", "output tokens/s", "tokens/s", "rate", column=False),
    Figure("items_per_s", "items/s", "items/s", "rate", column=False),
    Figure("audio_s_per_s", "audio seconds/s", "seconds/s", "rate", column=False),
    Figure("input_tokens_per_s", "input tokens/s", "tokens/s", "rate", column=False),
    Figure("requests_per_s", "requests/s", "requests/s", "rate", column=False),
    Figure("error_rate", "error rate", "share", "share", column=False),
    Figure("cut_off_rate", "cut off", "share", "share", column=False),
    Figure("silent_share", "time silent", "share", "share", column=False),
)

FIGURES = {figure.name: figure for figure in _TABLE}
"""By name, in the order in which reports show them."""


def names_of(*kinds: Kind) -> tuple[str, ...]:
    return tuple(figure.name for figure in _TABLE if figure.kind in kinds)


LATENCIES = names_of("latency")
MAIN = tuple(figure.name for figure in _TABLE if figure.main)
BOUNDED = (*MAIN, *(figure.name for figure in _TABLE if figure.bounded and not figure.main))
"""What an SLO can bound, in the order in which its terms are listed."""
REQUEST_BOUNDS = tuple(name for name in BOUNDED if name in LATENCIES)


def label_of(name: str) -> str:
    """For a figure, or for one of its statistics, such as `ttft_ms.p50`."""
    figure, _, statistic = name.partition(".")
    return f"{FIGURES[figure].label} {statistic}".strip()
