"""How far the repeats of one test lie apart."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from llm_users.datatypes.figures import FIGURES, MAIN, label_of
from llm_users.errors import Exit
from llm_users.metrics.answers.changes import ERROR_RATE, value_of
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.summary import Summary

_SHOWN = (
    *(f"{figure}.{statistic}" for figure in MAIN for statistic in ("p50", "p99")),
    *("output_tokens_per_s", "items_per_s", "requests_per_s", ERROR_RATE),
)


class Spread(NamedTuple):
    name: str
    label: str
    unit: str
    mean: float
    min: float
    max: float
    cv: float | None
    """The standard deviation over the mean."""


def spread(summaries: Sequence[Summary]) -> list[Spread]:
    """For each figure that any repeat has."""
    rows = []
    for name in _SHOWN:
        if known := [value for summary in summaries if (value := value_of(summary, name)) is not None]:
            cv = ratio(stdev(known), fmean(known)) if len(known) > 1 else None
            unit = FIGURES[name.partition(".")[0]].unit
            rows.append(Spread(name, label_of(name), unit, tidy(fmean(known)), min(known), max(known), cv))
    return rows


def worst_status(statuses: Iterable[int]) -> Exit:
    """Repeats pass only if each does. An interrupt wins over bad input, that over distrust, and so on."""
    order = (Exit.OK, Exit.FELL_SHORT, Exit.UNTRUSTED, Exit.BAD_INPUT, Exit.SIGINT, Exit.SIGTERM)
    return max(map(Exit, statuses), key=order.index, default=Exit.OK)
