"""The tables of one run. A group is the figures of the run, or of a stage, scenario, replica or turn."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from llm_users.datatypes.figures import FIGURES, REQUEST_BOUNDS, label_of, names_of
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.judge.served import overloaded
from llm_users.metrics.stats.arrays import ratio
from llm_users.metrics.summary import (
    Counts,
    ErrorGroup,
    FlowGroup,
    Group,
    Percentile,
    SlowRequest,
    Summary,
    Window,
)
from llm_users.reports.text.groups import (
    Lead,
    bound_name,
    failure_tone,
    lead_of,
    main_latencies,
    result_cell,
    result_of,
    short_load,
    shown_latencies,
    statistic_cell,
    statistic_text,
    steps_of,
)
from llm_users.reports.text.percentiles import bounded, percentile_cell
from llm_users.reports.text.server_view import server_tables
from llm_users.reports.text.table import NOTHING, Cell, Column, ColumnKind, Table, make_table
from llm_users.text.wording import number, percent, plural

T = TypeVar("T")

FEW_SAMPLES = "* too few samples for this percentile"

_STATISTICS = ("mean", "min", "p50", "p90", "p95", "p99", "max")
_MOST_ROWS, _WORST_FEW = 12, 5
"""Only a page shows a longer table whole. Elsewhere it is cut to this, or to its worst few rows."""


def _ranked(
    title: str, columns: Sequence[Column[T]], items: Sequence[T], badness: Callable[[T], tuple[float, ...]]
) -> Table:
    """A short table keeps its order, and a long one has the worst first."""
    if len(items) <= _MOST_ROWS:
        return make_table(title, columns, items)
    table = make_table(f"{title}, the worst first", columns, sorted(items, key=badness, reverse=True))
    return table._replace(may_be_long=True, worst_first=True)


def _share_of_bound(bound: Percentile) -> float:
    return bound.value / bound.bound if bound.value is not None else math.inf if bound.count else 0


def _badness(group: Group | FlowGroup) -> tuple[float, ...]:
    """Too few samples say nothing against a group, so that alone does not put it first."""
    latencies = (group.metrics.get(name) for name in ("ttft_ms", "e2e_ms", "flow_ms"))
    return (
        group.outcome.result is False,
        group.error_rate or 0,
        0 if group.slo.attainment is None else 1 - group.slo.attainment,
        max(map(_share_of_bound, group.slo.percentiles), default=0),
        next((stats.p50 for stats in latencies if stats), 0),
    )


def _interval(group: Window, key: str, show: Callable[[float], str] = number) -> str:
    interval = group.intervals.get(key)
    return f"{show(interval.low)} to {show(interval.high)}" if interval else ""


def latencies(lead: Lead) -> Table:
    """A row for each figure that was measured."""
    group, slo = lead.group, lead.group.slo
    measured = {name: stats for name, stats in group.metrics.items() if stats}

    def value(statistic: str, name: str) -> Cell:
        return statistic_cell(group, name, statistic)._replace(small=_interval(group, f"{name}.{statistic}"))

    def bound(name: str) -> Cell | str:
        limit = slo.bounds.get(name)
        return "" if limit is None else Cell(number(limit), f"{slo.misses[name]:,} over")

    columns: list[Column[str]] = [
        Column("", "", lambda name: label_of(name) + (", ms" if FIGURES[name].unit == "ms" else ""), "words"),
        *(Column(each, "", partial(value, each), page_only=each == "min") for each in _STATISTICS),
        Column("samples", "", lambda name: f"{measured[name].count:,}", page_only=True),
        Column("SLO", "", bound, page_only=True),
    ]
    others = [name for name in names_of("estimate", "amount") if name in measured and measured[name].max]
    note = f"Of successful requests only; {percent(group.error_rate)} failed."
    if "ms_per_output_token" in measured and "ttft_ms" not in measured:
        note += " Not streamed, so no TTFT, TPOT or ITL."
    title = f"Figures {lead.scope}" if lead.scope else ""
    return make_table(title, columns, [*shown_latencies(measured, slo.bounds), *others], note)


def totals(group: Window) -> Table:
    requests, slo = group.requests, group.slo
    counts = {
        "sent": requests.sent,
        "ok": requests.ok,
        "failed": requests.failed,
        "cut off": requests.cut_off,
    }
    rare = {"hung": requests.hung, "dropped": requests.dropped, "warmup": requests.warmup}
    rare["retried"] = requests.superseded
    cells = {name: Cell(f"{count:,}") for name, count in (counts | rare).items() if count or name in counts}
    for name, value in group.throughput.rates().items():
        cells[label_of(name)] = Cell(number(value), _interval(group, name))
    if slo.required_attainment is not None:
        cells["attainment"] = Cell(percent(slo.attainment), _interval(group, "attainment", percent))
        cells["goodput/s"] = Cell(number(slo.goodput_per_s))
    if slo.unjudged:
        cells["unjudged"] = Cell(f"{slo.unjudged:,}")
    return make_table("", [Column(name, "", itemgetter(name)) for name in cells], [cells])


def percentile_result(bound: Percentile) -> Cell:
    return result_cell(bound.met, why=f"needs {plural(bound.needed, 'sample')}" if bound.met is None else "")


def percentile_bounds(lead: Lead) -> Table:
    of_flows = [
        replace(bound, scenario=name)
        for name, flow in lead.group.flows.items()
        for bound in flow.slo.percentiles
    ]
    columns: list[Column[Percentile]] = [
        Column("percentile", "", bound_name, "words"),
        Column("bound", "ms", lambda bound: number(bound.bound)),
        Column("measured", "ms", lambda bound: number(bound.value)),
        Column("samples", "", lambda bound: f"{bound.count:,}"),
        Column("result", "", percentile_result, "result"),
    ]
    title, bounds = f"Percentile bounds {lead.scope}".strip(), lead.group.slo.percentiles + of_flows
    return _ranked(title, columns, bounds, lambda bound: (bound.met is False, _share_of_bound(bound)))


class _Named(NamedTuple):
    name: str
    group: Group


def _failed(group: Group) -> Cell:
    hung = group.requests.hung
    return Cell(percent(group.error_rate), f"{hung:,} hung" if hung else "", failure_tone(group))


def _attempts(group: Group) -> str:
    return number(ratio(group.requests.sent, group.requests.begun))


def _breakdown(title: str, kind: str, rows: Sequence[_Named], note: str = "") -> Table:
    """`kind` says what the groups are, and heads the column of their names."""
    groups = [row.group for row in rows]
    columns: list[Column[_Named]] = [Column(kind, "", lambda row: row.name, "words")]

    def add(
        title: str,
        unit: str,
        cell: Callable[[Group], Cell | str],
        page_only: bool = False,
        of: ColumnKind = "number",
    ) -> None:
        columns.append(Column(title, unit, lambda row: cell(row.group), of, page_only))

    def add_rate(name: str, page_only: bool) -> None:
        words, _, unit = label_of(name).rpartition(" ")
        add(words or unit, unit if words else "", lambda group: number(group.throughput.of(name)), page_only)

    def add_figure(name: str, statistic: str, unit: str, page_only: bool) -> None:
        cell = statistic_cell if statistic == "mean" else percentile_cell
        add(
            label_of(name).removesuffix(" tokens"),
            unit,
            lambda group: cell(group, name, statistic),
            page_only,
        )

    generates = any(group.throughput.output_tokens_per_s for group in groups)
    has_no_output = any(group.metrics["e2e_ms"] and not group.metrics["output_tokens"] for group in groups)
    add("sent", "", lambda group: f"{group.requests.sent:,}")
    if any(group.requests.superseded for group in groups):
        add("attempts", "each", _attempts, page_only=kind != "load")
    add("failed", "", _failed)
    if kind != "turn":
        add_rate("requests_per_s", generates)
        if generates:
            add_rate("output_tokens_per_s", False)
        add_rate("items_per_s", generates)
        add_rate("audio_s_per_s", generates)
    if kind in ("scenario", "turn"):
        add_figure("input_tokens", "mean", "tokens", kind != "turn")
    if kind != "load" and any(g.tokens.cached_share or g.tokens.ideal_cached_share for g in groups):
        add("cached", "", lambda group: percent(group.tokens.cached_share), kind != "turn")
        add("ideal", "", lambda group: percent(group.tokens.ideal_cached_share), kind != "turn")
    judged = {bound.metric for group in groups for bound in group.slo.percentiles}
    for place, name in enumerate(
        dict.fromkeys([*main_latencies(groups), *filter(judged.__contains__, REQUEST_BOUNDS)])
    ):
        tails = bounded(groups, name)
        has_room = place < 2 or (has_no_output and name == "e2e_ms") or (name in judged and not tails)
        add_figure(name, "p50", "p50, ms", not has_room)
        for each in _rising(tails or ["p99"]):
            add_figure(name, each, f"{each}, ms", each != tails[0] if tails else place > 0)
    if kind == "load":
        add("canaries", "back", lambda group: percent(group.canary.share if group.canary else None))
    if any(group.slo.required_attainment is not None for group in groups):
        add("within", "SLO", lambda group: percent(group.slo.attainment))
    if kind in ("load", "scenario") and any(g.slo.bounded or not g.outcome.passed for g in groups):
        add("result", "", result_of, of="result")
    if kind in ("load", "turn"):
        return make_table(title, columns, rows, note)._replace(may_be_long=kind == "turn")
    return _ranked(title, columns, rows, lambda row: _badness(row.group))


def _rising(percentiles: Iterable[str]) -> list[str]:
    return sorted(percentiles, key=lambda name: float(name[1:]))


def stages(summary: Summary, search: SearchResult | None) -> Table:
    steps, notes = steps_of(summary, search), []
    if growing := dict.fromkeys(short_load(step.load) for step in steps if overloaded(step)):
        notes.append(f"The queue kept growing at {', '.join(growing)}.")
    settling = [step.settling for step in steps if step.settling]
    if seconds := sum(each.seconds for each in settling):
        left_out = plural(sum(each.requests for each in settling), "request")
        notes.append(
            f"To let the stages settle, {number(seconds)} s and {left_out} at their starts were left out."
        )
    held = {step.index for step in search.steps if step.purpose == "hold"} if search else set()
    rows = [
        _Named(short_load(step.load) + ", held" * (step.index in held), step)
        for step in steps
        if search or len(steps) > 1
    ]
    return _breakdown("Steps of the search" if search else "Stages", "load", rows, " ".join(notes))


def breakdowns(summary: Summary) -> list[Table]:
    pooled = ", all loads together" if len(summary.stages) > 1 else ""
    kinds: list[tuple[str, str, Mapping[str, Group]]] = [
        ("Scenarios", "scenario", summary.scenarios),
        ("Servers", "URL", summary.urls),
        ("Turns of the conversations", "turn", {str(turn.turn): turn for turn in summary.turns}),
    ]
    found = [
        _breakdown(title + pooled, kind, [_Named(*each) for each in named.items()])
        for title, kind, named in kinds
        if len(named) > 1
    ]
    return [_flows("Flows" + pooled, summary.flows), *found, _scenarios_by_stage(summary)]


def _scenarios_by_stage(summary: Summary) -> Table:
    rows = [
        _Named(f"{name}, {stage.index + 1}: {short_load(stage.load)}", stage.scenarios[name])
        for name in (summary.scenarios if len(summary.stages) > 1 else ())
        for stage in summary.stages
        if name in stage.scenarios
    ]
    table = _breakdown("Scenarios in each stage", "scenario", rows)
    return table._replace(may_be_long=True)


def _flows(title: str, flows: Mapping[str, FlowGroup]) -> Table:
    def took(percentile: str, name: str) -> Cell:
        return percentile_cell(flows[name], "flow_ms", percentile)

    shown = _rising(["p50", *(bounded(list(flows.values()), "flow_ms") or ("p90", "p99"))])
    columns: list[Column[str]] = [
        Column("flow", "", str, "words"),
        Column("begun", "", lambda name: f"{flows[name].sent:,}"),
        Column("failed", "", lambda name: percent(flows[name].error_rate)),
        Column("flows/s", "", lambda name: number(flows[name].flows_per_s)),
        *(Column(each, "ms", partial(took, each)) for each in shown),
        Column("max", "ms", lambda name: statistic_text(flows[name].metrics["flow_ms"], "flow_ms", "max")),
    ]
    if any(flow.slo.bounds for flow in flows.values()):
        columns.append(Column("within", "SLO", lambda name: percent(flows[name].slo.attainment)))
    if any(flow.slo.bounded for flow in flows.values()):
        columns.append(Column("result", "", lambda name: result_of(flows[name]), "result"))
    return _ranked(title, columns, list(flows), lambda name: _badness(flows[name]))


class _Failure(NamedTuple):
    name: str
    message: str
    times: int
    among: int


def failures(errors: Mapping[str, ErrorGroup], requests: Counts, flows: Mapping[str, FlowGroup]) -> Table:
    """A row for each of the commonest messages of each kind, and for each cause of a failed flow."""
    ended, rows = max(requests.ok + requests.failures + requests.superseded, 1), []
    for name, error in errors.items():
        rows += [_Failure(name, each.message, each.count, ended) for each in error.messages]
        if rest := error.count - sum(each.count for each in error.messages):
            rows.append(_Failure(name, "(other messages)" if error.messages else "", rest, ended))
    if requests.hung:
        rows.append(_Failure("hung", "Still open at the end, after a long silence", requests.hung, ended))
    for name, flow in flows.items():
        rows += [_Failure(f"flow {name}", cause, count, flow.sent) for cause, count in flow.errors.items()]
    columns: list[Column[_Failure]] = [
        Column("failure", "", lambda row: row.name, "words"),
        Column("count", "", lambda row: f"{row.times:,}"),
        Column("share", "", lambda row: percent(row.times / row.among), page_only=True),
        Column("message", "", lambda row: row.message, "words"),
    ]
    return make_table("Failures", columns, rows)._replace(may_be_long=True)


def slowest(summary: Summary) -> Table:
    def identity(request: SlowRequest) -> Cell:
        more = [("server's id", request.server_id), ("conversation", request.conversation)]
        small = "; ".join(f"{name} {value}" for name, value in more if value and value != request.id)
        return Cell(request.id or NOTHING, small)

    def where(request: SlowRequest) -> str:
        parts = [request.scenario if len(summary.scenarios) > 1 else None]
        parts.append(f"turn {request.turn}" if summary.turns else None)
        parts.append(request.url if len(summary.urls) > 1 else None)
        return ", ".join(filter(None, parts))

    def fate(request: SlowRequest) -> Cell | str:
        return NOTHING if request.status == "ok" else Cell(request.error or request.status, tone="bad")

    columns: list[Column[SlowRequest]] = [
        Column("id", "", identity, "words"),
        Column("of", "", where, "words"),
        Column("start", "s", lambda request: number(request.elapsed)),
        Column("TTFT", "ms", lambda request: number(request.ttft_ms)),
        Column("e2e", "ms", lambda request: number(request.e2e_ms)),
        Column("input", "tokens", lambda request: number(request.input_tokens)),
        Column("output", "tokens", lambda request: number(request.output_tokens)),
        Column("ended as", "", fate, "result"),
    ]
    return make_table("The slowest requests", columns, summary.slowest)


def _cut(table: Table) -> Table:
    if not table.may_be_long or len(table.rows) <= _MOST_ROWS:
        return table
    kept = _WORST_FEW if table.worst_first else _MOST_ROWS
    rest = table.rows[kept:]
    results = Counter(row[-1].text for row in rest if table.columns[-1].kind == "result" and row[-1].tone)
    counts = f" ({', '.join(f'{count:,} {word}' for word, count in results.items())})" if results else ""
    return table._replace(rows=table.rows[:kept], note=f"And {len(rest):,} more{counts}, in report.html.")


def in_brief(summary: Summary, search: SearchResult | None) -> list[Table]:
    """The tables of the console and of Markdown."""
    lead, errors = lead_of(summary, search), failures(summary.errors, summary.requests, summary.flows)
    details = [] if search else [latencies(lead), percentile_bounds(lead), *breakdowns(summary)]
    details += server_tables(summary, search)
    found = [_cut(table.narrow()) for table in (stages(summary, search), *details, errors) if table.rows]
    for at, table in enumerate(found):
        if any(cell.few_samples for row in table.rows for cell in row):
            found[at] = table._replace(note=f"{table.note}\n{FEW_SAMPLES}".strip())
            break
    return found
