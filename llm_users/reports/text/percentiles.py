"""Which high percentile of a figure to show: the one that the SLO bounds, or else p99."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_users.metrics.stats.quantiles import PERCENTILES
from llm_users.metrics.summary import FlowGroup, Group
from llm_users.reports.text.groups import statistic_cell, statistic_text
from llm_users.reports.text.table import NOTHING, Cell
from llm_users.text.wording import number


class Tail(NamedTuple):
    name: str
    """Such as `p99.9`."""
    cell: Cell


def bounded(groups: Sequence[Group | FlowGroup], figure: str) -> list[str]:
    """The names of the figure's percentiles that have a bound: those missed first, then the highest."""
    bounds = [each for group in groups for each in group.slo.percentiles if each.metric == figure]
    bounds.sort(key=lambda each: (each.met is not False, -each.percent))
    return list(dict.fromkeys(f"p{each.percent:g}" for each in bounds if each.percent != 50))


def percentile_cell(group: Group | FlowGroup, figure: str, name: str) -> Cell:
    """The value that was judged, in which unfinished requests count, unless only some scenarios were."""
    stats = group.metrics.get(figure)
    judged = [each for each in group.slo.percentiles if (each.metric, f"p{each.percent:g}") == (figure, name)]
    bound = max(judged, key=lambda each: each.count, default=None)
    partly = bound and stats and bound.count < stats.count
    if name in PERCENTILES and (partly or not bound):
        if isinstance(group, Group):
            return statistic_cell(group, figure, name)
        return Cell(statistic_text(stats, figure, name))
    if not (bound and bound.count):
        return Cell(NOTHING)
    few = bound.count < bound.needed
    text = "unfinished" if bound.value is None else number(bound.value)
    return Cell(
        text + "*" * few, f"of {bound.scenario or 'some scenarios'}" if partly else "", few_samples=few
    )


def tail(group: Group | FlowGroup, figure: str) -> Tail:
    name = next(iter(bounded([group], figure)), "p99")
    return Tail(name, percentile_cell(group, figure, name))
