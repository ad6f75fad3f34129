"""How far the repeats of one test lie apart."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from llm_users.errors import Exit
from llm_users.metrics.changes import ERROR_RATE, value_of
from llm_users.metrics.histogram import Json, ratio, tidy
from llm_users.text.wording import LABELS

_UNITS = {
    **{f"{metric}.{stat}": "ms" for metric in ("ttft_ms", "tpot_ms", "e2e_ms") for stat in ("p50", "p99")},
    "output_tokens_per_s": "tokens/s",
    "items_per_s": "items/s",
    "requests_per_s": "requests/s",
    ERROR_RATE: "share",
}


def spread(summaries: Sequence[Json]) -> list[Json]:
    """A row for each figure that any repeat has. `cv` is the standard deviation over the mean."""
    rows = []
    for name, unit in _UNITS.items():
        values = [value_of(summary, name) for summary in summaries]
        if known := [value for value in values if value is not None]:
            metric, _, stat = name.partition(".")
            rows.append(
                {
                    "name": name,
                    "label": f"{LABELS[metric]} {stat}".strip(),
                    "unit": unit,
                    "values": values,
                    "mean": tidy(fmean(known)),
                    "min": min(known),
                    "max": max(known),
                    "cv": ratio(stdev(known), fmean(known)) if len(known) > 1 else None,
                }
            )
    return rows


def worst_status(statuses: Iterable[int]) -> Exit:
    """Repeats pass only if each does. An interrupt wins over bad input, that over distrust, and so on."""
    order = (Exit.OK, Exit.FELL_SHORT, Exit.UNTRUSTED, Exit.BAD_INPUT, Exit.SIGINT, Exit.SIGTERM)
    return max(map(Exit, statuses), key=order.index, default=Exit.OK)
