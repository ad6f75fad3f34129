"""The tiles and tables of the HTML pages, as plain text for the templates to lay out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llm_users.metrics.wording import LABELS, load_of, number, percent, plural
from llm_users.reports import tables

Group = dict[str, Any]
"""The figures of a run, a stage, a scenario or a turn, as in summary.json."""

COMPARISON_TONES = {"worse": "bad", "better": "good", "same": "", "too little data": "warn"}

_STATISTICS = ("mean", "min", "p50", "p90", "p95", "p99", "max")
_ROWS = (
    *("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "ms_per_output_token", "ttft_est_ms", "tpot_est_ms"),
    *("input_tokens", "output_tokens", "cached_tokens"),
)


class Tile(NamedTuple):
    label: str
    value: str
    unit: str = ""
    detail: str = ""
    tone: str = ""


class Interval(NamedTuple):
    """A change and its interval, from -1 to 1 across the picture; `band` is the tolerance."""

    value: float
    low: float
    high: float
    band: float


class Cell(NamedTuple):
    text: str
    small: str = ""
    style: str = ""
    interval: Interval | None = None


class Table(NamedTuple):
    head: list[Cell]
    rows: list[list[Cell]]


def _interval(group: Group, key: str, show: Callable[[float], str] = number) -> str:
    interval = (group.get("intervals") or {}).get(key)
    return f"{show(interval['low'])} to {show(interval['high'])}" if interval else ""


def _latencies(members: Sequence[Group]) -> tuple[str, ...]:
    """A server that does not stream has no TTFT or TPOT, and gets the nearest thing instead."""
    if any(group["metrics"].get("ttft_ms") for group in members):
        return "ttft_ms", "tpot_ms", "e2e_ms"
    return "e2e_ms", "ms_per_output_token"


def _failure_tone(group: Group) -> str:
    if not group["error_rate"]:
        return ""
    return "bad" if group["error_rate"] > group["slo"]["max_error_rate"] else "warn"


def attainment_tile(attainment: float | None, required: float, detail: str = "") -> Tile:
    tone = "" if attainment is None else "good" if attainment >= required else "bad"
    return Tile("Within the SLO", percent(attainment), "", f"needs {percent(required)}{detail}", tone)


def _capacity_tile(search: dict[str, Any]) -> Tile:
    capacity = search["capacity"]
    over, value, high = capacity["over"], capacity["value"], capacity["high"]
    if value is None:
        return Tile("Capacity", "-", "", "no load passed")
    amount, unit = load_of(over, value).split()
    detail = f"{load_of(over, high).split()[0]} did not pass" if search["limit"] == "server" else "or more"
    return Tile("Capacity", amount, unit, detail)


def headline_tiles(group: Group, search: dict[str, Any] | None = None) -> list[Tile]:
    tiles = [_capacity_tile(search)] if search else []
    for metric in _latencies([group])[:2]:
        if group["metrics"].get(metric):
            p50, p99 = (tables.statistic(group, metric, name) for name in ("p50", "p99"))
            tiles.append(Tile(f"{LABELS[metric]}, median", p50, "ms", f"p99 {p99} ms"))
    throughput, slo, requests = group["throughput"], group["slo"], group["requests"]
    detail = f"{number(throughput['requests_per_s'])} requests/s"
    tiles.append(Tile("Output", number(throughput["output_tokens_per_s"]), "tokens/s", detail))
    if slo["required_attainment"] is not None:
        tiles.append(attainment_tile(slo["attainment"], slo["required_attainment"]))
    due = plural(requests["sent"] + requests["dropped"], "request")
    detail = f"{requests['failed'] + requests['dropped']:,} of {due}"
    tiles.append(Tile("Failed", percent(group["error_rate"]), "", detail, _failure_tone(group)))
    if (cost := group.get("cost")) and cost["per_million_output_tokens"] is not None:
        price = number(cost["per_million_output_tokens"])
        tiles.append(Tile("Cost of a million", price, "", "output tokens"))
    return tiles


def figures(group: Group) -> list[Table]:
    """The headline tables: a row for each metric that was measured, then the rates."""
    bounds, streamed = group["slo"]["bounds"], group["metrics"].get("ttft_ms")
    rows = []
    for metric in _ROWS:
        if not (stats := group["metrics"].get(metric)) or (streamed and metric == "ms_per_output_token"):
            continue
        if metric == "cached_tokens" and not stats["max"]:
            continue
        row = [Cell(LABELS[metric] + ("" if metric.endswith("tokens") else " (ms)"))]
        row += [
            Cell(tables.statistic(group, metric, name), _interval(group, f"{metric}.{name}"))
            for name in _STATISTICS
        ]
        row.append(Cell(f"{stats['count']:,}"))
        if metric in bounds:
            row.append(Cell(number(bounds[metric]), f"{group['slo']['misses'][metric]:,} over"))
        elif bounds:
            row.append(Cell(""))
        rows.append(row)
    head = ["", *_STATISTICS, "samples", *(["SLO"] if bounds else [])]

    throughput, requests, slo = group["throughput"], group["requests"], group["slo"]
    totals = {name: Cell(f"{requests[name]:,}") for name in ("sent", "ok", "failed", "cut_off")}
    totals |= {name: Cell(f"{requests[name]:,}") for name in ("dropped", "warmup") if requests[name]}
    totals |= {
        name.replace("_per_s", "/s"): Cell(number(value), _interval(group, name))
        for name, value in throughput.items()
    }
    if slo["required_attainment"] is not None:
        totals["attainment"] = Cell(percent(slo["attainment"]), _interval(group, "attainment", percent))
        totals["goodput/s"] = Cell(number(slo["goodput_per_s"]))
    return [
        Table([Cell(text) for text in head], rows),
        Table([Cell(name.replace("_", " ")) for name in totals], [list(totals.values())]),
    ]


def passed(group: Group) -> bool | None:
    """Whether a search's step passed or any other group met its conditions."""
    result: bool | None = group.get("passed", group["slo"]["met"])
    return result


def _result(group: Group) -> Cell:
    if not group.get("generator", {}).get("trusted", True):
        return Cell("not trusted", "the tester was the limit", "warn prose")
    if passed(group) is None:
        return Cell("-", style="prose")
    growing = group.get("rate") and not group["to"] and group["queue"]["growing"]
    why = group.get("reason") or ("the queue kept growing" if growing else "")
    if passed(group):
        return Cell("met", why, "warn prose" if why else "good prose")
    return Cell("missed", why, "bad prose")


def groups(title: str, named: Sequence[tuple[str, Group]], lengths: Sequence[str] = ()) -> Table:
    """A row for each stage, scenario or turn, with the mean of each metric in `lengths`."""
    members = [group for _, group in named]
    shown = [(metric, name) for metric in _latencies(members) for name in ("p50", "p99")]
    means = [metric for metric in lengths if any(group["metrics"].get(metric) for group in members)]
    judged = any(group["slo"]["required_attainment"] is not None for group in members)
    head = [Cell(title), Cell("sent"), Cell("failed"), Cell("requests/s"), Cell("output", "tokens/s")]
    head += [Cell(LABELS[metric].split()[0], "tokens, mean") for metric in means]
    head += [Cell(LABELS[metric], f"{name}, ms") for metric, name in shown]
    head += [Cell("within", "the SLO"), Cell("result", style="prose")] if judged else []
    rows = []
    for label, group in named:
        row = [
            Cell(label),
            Cell(f"{group['requests']['sent']:,}"),
            Cell(percent(group["error_rate"]), style=_failure_tone(group)),
            Cell(number(group["throughput"]["requests_per_s"])),
            Cell(number(group["throughput"]["output_tokens_per_s"])),
            *(Cell(tables.statistic(group, metric, "mean")) for metric in means),
            *(Cell(tables.statistic(group, metric, name)) for metric, name in shown),
        ]
        rows.append([*row, Cell(percent(group["slo"]["attainment"])), _result(group)] if judged else row)
    return Table(head, rows)


def failures(errors: dict[str, Any], requests: dict[str, int]) -> Table:
    ended = max(requests["ok"] + requests["failed"] + requests["dropped"], 1)
    head = [Cell("Kind"), Cell("requests"), Cell("share"), Cell("example", style="prose")]
    rows = [
        [
            Cell(name),
            Cell(f"{error['count']:,}"),
            Cell(percent(error["count"] / ended)),
            Cell(error["example"] or "", style="prose"),
        ]
        for name, error in errors.items()
    ]
    return Table(head, rows)


def changes(comparison: dict[str, Any]) -> Table:
    """The console's table of a comparison, with a picture of each relative change on one scale."""
    tolerance, compared = comparison["tolerance"], comparison["figures"]
    drawn = [f for f in compared if f["relative"] and None not in (f["change"], f["low"], f["high"])]
    reach = max([3 * tolerance, 0.01, *(min(abs(f[end]), 1) for f in drawn for end in ("low", "high"))])
    plain, rows = tables.comparison(comparison), []
    for figure, (*texts, verdict) in zip(compared, plain.rows, strict=True):
        tone, picture = COMPARISON_TONES[verdict], None
        if figure in drawn:
            value, low, high = (max(-1, min(1, figure[key] / reach)) for key in ("change", "low", "high"))
            picture = Interval(value, low, high, tolerance / reach)
        rows.append([*map(Cell, texts), Cell("", style=tone, interval=picture), Cell(verdict, style=tone)])
    return Table([*map(Cell, plain.header[:-1]), Cell(""), Cell(plain.header[-1])], rows)
