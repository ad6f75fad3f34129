"""What tables and charts both ask of a summary and its groups: which figures apply, and which load leads."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from llm_users.datatypes.figures import LATENCIES, MAIN, label_of
from llm_users.metrics.answers.search import SearchResult, Step
from llm_users.metrics.answers.sweep import best_stage
from llm_users.metrics.checks import Kind, reasons_of
from llm_users.metrics.summary import FlowGroup, Group, Percentile, Stage, Stats, Summary, Window
from llm_users.reports.text.table import NOTHING, Cell
from llm_users.text.wording import number

T = TypeVar("T")


class Lead(NamedTuple):
    """The figures that a report leads with, and in words what they are of, where that is not plain."""

    group: Window
    scope: str = ""


def steps_of(summary: Summary, search: SearchResult | None) -> Sequence[Stage]:
    """The stages; of a search, those that were steps, in rising load and with the search's checks."""
    if not search:
        return summary.stages
    return [
        replace(step, **asdict(summary.stages[step.index]) | {"checks": step.checks})
        for step in sorted(search.steps, key=lambda step: step.value)
        if step.index < len(summary.stages)
    ]


def lead_of(summary: Summary, search: SearchResult | None) -> Lead:
    """A sweep or a search is read at one load: the best that met the SLO, or without an SLO the bend."""
    stages, sweep, index = summary.stages, summary.sweep, None
    if search:
        # With no answer, it is the highest load that passed, or else the lowest that was tried.
        step = max(search.steps, key=lambda s: s.value if s.passed else -s.value, default=None)
        step = step if search.best is None else search.steps[search.best]
        index = step.index if step else None
    elif sweep:
        choices = (best_stage(summary), sweep.missed)
        index = next((choice for choice in choices if choice is not None), None)
    if index is not None and index < len(stages):
        return Lead(stages[index], f"at {stages[index].load}")
    # Figures pooled over several loads vary by design, so an interval around them would mean nothing.
    return (
        Lead(replace(summary, intervals={}), "of all stages together") if len(stages) > 1 else Lead(summary)
    )


def shown_latencies(figures: Mapping[str, T], bounded: Container[str] = ()) -> list[str]:
    """The first answer matters only after reasoning, and e2e per token only where nothing is streamed."""
    hidden = ["ms_per_output_token"] if figures.get("ttft_ms") else []
    if figures.get("first_answer_ms") == figures.get("ttft_ms") and "first_answer_ms" not in bounded:
        hidden.append("first_answer_ms")
    return [name for name in LATENCIES if figures.get(name) and name not in hidden]


def main_latencies(groups: Sequence[Group]) -> list[str]:
    """Those that a table of groups has room for, the most telling first."""
    shown = {name for group in groups for name in shown_latencies(group.metrics)}
    if "ttft_ms" not in shown:
        return ["e2e_ms", "ms_per_output_token"]
    *streamed, whole = MAIN
    return [*streamed, *shown & {"first_answer_ms"}, whole]


def statistic_text(stats: Stats | None, figure: str, statistic: str) -> str:
    if not stats:
        return NOTHING
    value = stats.of(statistic)
    whole_ms = figure.endswith("_ms") and value in range(1, 100)  # 5.00 among other times, not 5.
    return f"{value:#.3g}" if whole_ms else number(value)


def statistic_cell(group: Group, figure: str, statistic: str) -> Cell:
    few = statistic in group.few_samples.get(figure, ())
    return Cell(statistic_text(group.metrics.get(figure), figure, statistic) + "*" * few, few_samples=few)


def short_load(load: str) -> str:
    return load.replace(" requests/s", "/s")


def bound_name(bound: Percentile) -> str:
    whose = f" of {bound.scenario}" if bound.scenario else ""
    return f"{label_of(bound.metric)} p{bound.percent:g}{whose}"


def requests_missed(group: Group, kind: Kind) -> bool:
    """Whether a check of this kind was missed by the group's requests, rather than by its flows."""
    return any(check.kind is kind and check.scope != "flow" for check in group.outcome.unmet)


def failure_tone(group: Group) -> str:
    return "bad" if requests_missed(group, Kind.ERROR_RATE) else "warn" if group.error_rate else ""


def result_cell(met: bool | None, trusted: bool = True, why: str = "") -> Cell:
    """`met` is None where it cannot be told."""
    if met:
        return Cell("met", "" if trusted else "the tester was late", "good")
    if met is None and not trusted:
        return Cell("untrusted", "the tester was the limit", "warn")
    return Cell("undecided", why, "warn") if met is None else Cell("missed", why, "bad")


def result_of(group: Group | FlowGroup) -> Cell:
    """Whether a stage, a search's step, a scenario or a flow passed its checks, and why not."""
    if not group.checks:
        return Cell("not judged")
    outcome = group.outcome
    why = group.reason if isinstance(group, Step) else "; ".join(reasons_of(outcome.slo_misses))
    if outcome.slo_met is None and not why:
        return Cell(NOTHING)
    if not why and (queue := outcome.missed(Kind.QUEUE)):
        why = queue.reason
    trusted = not isinstance(group, Window) or (group.generator.trusted and not outcome.tester_faults)
    return result_cell(outcome.result, trusted, why or "")
