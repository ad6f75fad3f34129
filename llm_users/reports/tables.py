"""The tables of one run. A group is the figures of the run, or of a stage, scenario, replica or turn."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

from llm_users.metrics.histogram import Json
from llm_users.metrics.sweep import overloaded
from llm_users.reports.groups import (
    Lead,
    bound_name,
    failure_tone,
    has_slo,
    lead_of,
    main_latencies,
    rate_name,
    result_cell,
    result_of,
    short_load,
    shown_latencies,
    statistic,
    steps_of,
)
from llm_users.reports.table import NOTHING, Cell, Column, Table, make_table
from llm_users.text.wording import LABELS, number, percent, plural

FEW_SAMPLES = "* too few samples for this percentile"

_STATISTICS = ("mean", "min", "p50", "p90", "p95", "p99", "max")
_OTHER_METRICS = (
    *("ttft_est_ms", "tpot_est_ms", "user_tokens_per_s"),
    *("input_tokens", "output_tokens", "reasoning_tokens", "cached_tokens"),
)
_MOST_ROWS = 12
"""Of the failures or the turns, outside a page."""


def _interval(group: Json, key: str, show: Callable[[float], str] = number) -> str:
    interval = group["intervals"].get(key)
    return f"{show(interval['low'])} to {show(interval['high'])}" if interval else ""


def latencies(lead: Lead) -> Table:
    """A row for each metric that was measured."""
    group = lead.group
    metrics, slo = group["metrics"], group["slo"]

    def figure(stat: str, metric: str) -> Cell:
        return Cell(statistic(group, metric, stat), _interval(group, f"{metric}.{stat}"))

    def bound(metric: str) -> Cell | str:
        limit = slo["bounds"].get(metric)
        return "" if limit is None else Cell(number(limit), f"{slo['misses'][metric]:,} over")

    columns = [
        Column("", "", lambda name: LABELS[name] + (", ms" if "ms" in name.split("_") else ""), "words"),
        *(Column(stat, "", partial(figure, stat), page_only=stat == "min") for stat in _STATISTICS),
        Column("samples", "", lambda name: f"{metrics[name]['count']:,}", page_only=True),
        Column("SLO", "", bound, page_only=True),
    ]
    others = [name for name in _OTHER_METRICS if metrics.get(name) and metrics[name]["max"]]
    note = f"Of successful requests only; {percent(group['error_rate'])} failed."
    if metrics["ms_per_output_token"] and not metrics["ttft_ms"]:
        note += " Not streamed, so no TTFT, TPOT or ITL."
    title = f"Figures {lead.scope}" if lead.scope else ""
    return make_table(title, columns, [*shown_latencies(metrics, slo["bounds"]), *others], note)


def totals(group: Json) -> Table:
    requests, slo = group["requests"], group["slo"]
    rare = [name for name in ("hung", "dropped", "warmup") if requests[name]]
    counts = {name: requests[name] for name in ("sent", "ok", "failed", "cut_off", *rare)}
    cells = {name.replace("_", " "): Cell(f"{count:,}") for name, count in counts.items()}
    for name, value in group["throughput"].items():
        cells[rate_name(name)] = Cell(number(value), _interval(group, name))
    if slo["required_attainment"] is not None:
        cells["attainment"] = Cell(percent(slo["attainment"]), _interval(group, "attainment", percent))
        cells["goodput/s"] = Cell(number(slo["goodput_per_s"]))
    if slo["unjudged"]:
        cells["unjudged"] = Cell(f"{slo['unjudged']:,}")
    return make_table("", [Column(name, "", itemgetter(name)) for name in cells], [cells])


def percentile_result(bound: Json) -> Cell:
    why = f"needs {plural(bound['needed'], 'sample')}" if bound["met"] is None else ""
    return result_cell(bound["met"], why=why)


def percentile_bounds(lead: Lead) -> Table:
    flows = lead.group["flows"].items()
    bounds = lead.group["slo"]["percentiles"] + [
        bound | {"scenario": name} for name, flow in flows for bound in flow["slo"]["percentiles"]
    ]
    columns = [
        Column("percentile", "", bound_name, "words"),
        Column("bound", "ms", lambda bound: number(bound["bound"])),
        Column("measured", "ms", lambda bound: number(bound["value"])),
        Column("samples", "", lambda bound: f"{bound['count']:,}"),
        Column("result", "", percentile_result, "result"),
    ]
    return make_table(f"Percentile bounds {lead.scope}".strip(), columns, bounds)


def _failed(group: Json) -> Cell:
    hung = group["requests"]["hung"]
    return Cell(percent(group["error_rate"]), f"{hung:,} hung" if hung else "", failure_tone(group))


def _cached(key: str, group: Json) -> str:
    return percent(group["tokens"][key])


def _breakdown(title: str, kind: str, groups: Sequence[Json], note: str = "") -> Table:
    """A row for each group, which has a `name`."""

    def rate(key: str, page_only: bool) -> Column:
        *words, unit = rate_name(key).split()
        header = (" ".join(words), unit) if words else (unit, "")
        return Column(*header, lambda group: number(group["throughput"].get(key)), page_only=page_only)

    def figure(metric: str, stat: str, unit: str, page_only: bool) -> Column:
        cell = partial(statistic, metric=metric, stat=stat)
        return Column(LABELS[metric].removesuffix(" tokens"), unit, cell, page_only=page_only)

    writes = any(group["throughput"]["output_tokens_per_s"] for group in groups)
    reads = any(group["metrics"]["e2e_ms"] and not group["metrics"]["output_tokens"] for group in groups)
    columns = [
        Column(kind, "", itemgetter("name"), "words"),
        Column("sent", "", lambda group: f"{group['requests']['sent']:,}"),
        Column("failed", "", _failed),
    ]
    if kind != "turn":
        columns += [rate("requests_per_s", writes), *[rate("output_tokens_per_s", False)] * writes]
        columns += [rate(key, writes) for key in ("items_per_s", "audio_s_per_s")]
    if kind in ("scenario", "turn"):
        columns.append(figure("input_tokens", "mean", "tokens", kind != "turn"))
    if kind != "load" and any(
        g["tokens"]["cached_share"] or g["tokens"]["ideal_cached_share"] for g in groups
    ):
        columns.append(Column("cached", "", partial(_cached, "cached_share"), page_only=kind != "turn"))
        columns.append(Column("ideal", "", partial(_cached, "ideal_cached_share"), page_only=kind != "turn"))
    first, *rest = main_latencies(groups)
    columns += [figure(first, stat, f"{stat}, ms", False) for stat in ("p50", "p99")]
    for metric in rest:
        room = metric == rest[0] or (reads and metric == "e2e_ms")
        columns += [figure(metric, stat, f"{stat}, ms", not room or stat == "p99") for stat in ("p50", "p99")]
    if kind == "load":
        columns.append(Column("canaries", "back", lambda g: percent((g["canary"] or {}).get("share"))))
    if any(group["slo"]["required_attainment"] is not None for group in groups):
        columns.append(Column("within", "SLO", lambda group: percent(group["slo"]["attainment"])))
    if kind in ("load", "scenario") and any(has_slo(g) or result_of(g).tone != "good" for g in groups):
        columns.append(Column("result", "", result_of, "result"))
    return make_table(title, columns, groups, note)


def stages(summary: Json, search: Json | None) -> Table:
    steps: list[Json] = [step | {"name": short_load(step["load"])} for step in steps_of(summary, search)]
    notes = []
    if growing := [s["name"] for s in steps if overloaded(s, s["queue"])]:
        notes.append(f"The queue kept growing at {', '.join(growing)}.")
    settling = [step["settling"] for step in steps if step["settling"]]
    if seconds := sum(each["seconds"] for each in settling):
        left_out = plural(sum(each["requests"] for each in settling), "request")
        notes.append(
            f"To let the stages settle, {number(seconds)} s and {left_out} at their starts were left out."
        )
    title = "Steps of the search" if search else "Stages"
    return _breakdown(title, "load", steps if search or len(steps) > 1 else [], " ".join(notes))


def breakdowns(summary: Json) -> list[Table]:
    pooled = ", all loads together" if len(summary["stages"]) > 1 else ""
    kinds = [
        ("Scenarios", "scenario", summary["scenarios"]),
        ("Servers", "URL", summary["urls"]),
        ("Turns of the conversations", "turn", {str(turn["turn"]): turn for turn in summary["turns"]}),
    ]
    found = [
        _breakdown(title + pooled, kind, [group | {"name": name} for name, group in named.items()])
        for title, kind, named in kinds
        if len(named) > 1
    ]
    return [_flows("Flows" + pooled, summary["flows"]), *found]


def _flows(title: str, flows: Json) -> Table:
    def took(stat: str, name: str) -> str:
        return statistic(flows[name], "flow_ms", stat)

    columns = [
        Column("flow", "", str, "words"),
        Column("begun", "", lambda name: f"{flows[name]['sent']:,}"),
        Column("failed", "", lambda name: percent(flows[name]["error_rate"])),
        Column("flows/s", "", lambda name: number(flows[name]["flows_per_s"])),
        *(Column(stat, "ms", partial(took, stat)) for stat in ("p50", "p90", "p99", "max")),
    ]
    if any(flow["slo"]["bounds"] for flow in flows.values()):
        columns.append(Column("within", "SLO", lambda name: percent(flows[name]["slo"]["attainment"])))
    if any(map(has_slo, flows.values())):
        columns.append(Column("result", "", lambda name: result_of(flows[name]), "result"))
    return make_table(title, columns, flows)


def failures(errors: Json, requests: Json, flows: Json | None = None) -> Table:
    """A row for each of the commonest messages of each kind, and for each cause of a failed flow."""
    ended = max(requests["ok"] + requests["failed"] + requests["dropped"] + requests.get("hung", 0), 1)
    rows = []
    for name, error in errors.items():
        rows += [(name, each["count"], each["message"]) for each in error["messages"]]
        if rest := error["count"] - sum(each["count"] for each in error["messages"]):
            rows.append((name, rest, "(other messages)" if error["messages"] else ""))
    if hung := requests.get("hung"):
        rows.append(("hung", hung, "Still open at the end, after a long silence"))
    shared = [(*row, row[1] / ended) for row in rows]
    for name, flow in (flows or {}).items():
        shared += [
            (f"flow {name}", count, cause, count / flow["sent"]) for cause, count in flow["errors"].items()
        ]
    columns = [
        Column("failure", "", itemgetter(0), "words"),
        Column("count", "", lambda row: f"{row[1]:,}"),
        Column("share", "", lambda row: percent(row[3]), page_only=True),
        Column("message", "", itemgetter(2), "words"),
    ]
    return make_table("Failures", columns, shared)


def slowest(summary: Json) -> Table:
    def identity(request: Json) -> Cell:
        more = [("server's id", request["server_id"]), ("conversation", request["conversation"])]
        small = "; ".join(f"{name} {value}" for name, value in more if value and value != request["id"])
        return Cell(request["id"] or NOTHING, small)

    def where(request: Json) -> str:
        parts = [request["scenario"] if len(summary["scenarios"]) > 1 else None]
        parts.append(f"turn {request['turn']}" if summary["turns"] else None)
        parts.append(request["url"] if len(summary["urls"]) > 1 else None)
        return ", ".join(filter(None, parts))

    def fate(request: Json) -> Cell | str:
        return (
            NOTHING if request["status"] == "ok" else Cell(request["error"] or request["status"], tone="bad")
        )

    def amount(key: str, request: Json) -> str:
        return number(request[key])

    amounts = {"elapsed": ("start", "s"), "ttft_ms": ("TTFT", "ms"), "e2e_ms": ("e2e", "ms")}
    amounts |= {"input_tokens": ("input", "tokens"), "output_tokens": ("output", "tokens")}
    columns = [
        Column("id", "", identity, "words"),
        Column("of", "", where, "words"),
        *(Column(*header, partial(amount, key)) for key, header in amounts.items()),
        Column("ended as", "", fate, "result"),
    ]
    return make_table("The slowest requests", columns, summary["slowest"])


def in_brief(summary: Json, search: Json | None) -> list[Table]:
    """The tables of the console and of Markdown."""
    lead, errors = (
        lead_of(summary, search),
        failures(summary["errors"], summary["requests"], summary["flows"]),
    )
    details = [] if search else [latencies(lead), percentile_bounds(lead), *breakdowns(summary)]
    found = [table.narrow() for table in (stages(summary, search), *details, errors) if table.rows]
    for at, table in enumerate(found):
        if table.columns[0].title in ("failure", "turn") and (more := len(table.rows) - _MOST_ROWS) > 0:
            found[at] = table._replace(
                rows=table.rows[:_MOST_ROWS], note=f"And {more:,} more, in report.html."
            )
    for at, table in enumerate(found):
        numbers = [index for index, column in enumerate(table.columns) if column.kind == "number"]
        if any(row[index].text.endswith("*") for row in table.rows for index in numbers):
            found[at] = table._replace(note=f"{table.note}\n{FEW_SAMPLES}".strip())
            break
    return found
