"""A summary as rows of text, for the console and Markdown alike. No cell is escaped here."""

from collections.abc import Iterable
from typing import NamedTuple

from llm_users.metrics.histogram import Json
from llm_users.metrics.wording import LABELS, number, percent, plural

_STATS = ("mean", "p50", "p90", "p95", "p99", "max")
_MOST_ERRORS = 8
FEW_SAMPLES = "* too few samples for this percentile"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    prose: tuple[int, ...] = (0,)
    """The columns that hold words; the others hold numbers."""
    note: str = ""


def heading(summary: Json) -> str:
    target = summary["target"]
    served = f"{target['model']} on " if target["model"] else ""
    return (
        f"{served}{target['api']} at {target['url']}: {summary['load']} for {number(summary['duration_s'])} s"
    )


def statistic(group: Json, metric: str, stat: str) -> str:
    stats = group["metrics"].get(metric)
    mark = "*" if stat in group["few_samples"].get(metric, ()) else ""
    return number(stats[stat]) + mark if stats else "-"


def latencies(summary: Json) -> Table:
    metrics = summary["metrics"]
    streamed = metrics["ttft_ms"] is not None
    names = ["ttft_ms", "tpot_ms", "itl_ms", "e2e_ms"] if streamed else ["e2e_ms", "ms_per_output_token"]
    names += [name for name in ("ttft_est_ms", "tpot_est_ms") if name in metrics]
    rows = [
        [
            LABELS[name] + (", ms" if "ms" in name.split("_") else ""),
            *(statistic(summary, name, s) for s in _STATS),
        ]
        for name in (*names, "input_tokens", "output_tokens")
    ]
    notes = [f"Of successful requests only; {percent(summary['error_rate'])} failed."]
    if not streamed:
        notes.append("Not streamed, so no TTFT, TPOT or ITL.")
    return Table(["", *_STATS], rows if summary["requests"]["ok"] else [], note=" ".join(notes))


def _breakdown(title: str, groups: Iterable[tuple[str, Json]], summary: Json) -> Table:
    streamed = summary["metrics"]["ttft_ms"] is not None
    first, second = ("ttft_ms", "tpot_ms") if streamed else ("e2e_ms", "ms_per_output_token")
    columns = ((first, "p50"), (first, "p99"), (second, "p50"))
    bounded = any(group["slo"]["bounds"] for group in (summary, *summary["scenarios"].values()))
    header = [
        title,
        "sent",
        "failed",
        *(f"{LABELS[name]}\n{stat}" for name, stat in columns),
        "output\ntokens/s",
    ]
    rows = [
        [
            name,
            number(group["requests"]["sent"]),
            percent(group["error_rate"]),
            *(statistic(group, *column) for column in columns),
            number(group["throughput"]["output_tokens_per_s"]),
            *([percent(group["slo"]["attainment"])] if bounded else []),
        ]
        for name, group in groups
    ]
    return Table(header + ["in\nSLO"] * bounded, rows)


def _stage_name(stage: Json) -> str:
    return str(stage["load"]).replace(" requests/s", "/s")


def breakdowns(summary: Json) -> list[Table]:
    kinds = {
        "stage": [(_stage_name(stage), stage) for stage in summary["stages"]],
        "scenario": list(summary["scenarios"].items()),
        "turn": [(str(turn["turn"]), turn) for turn in summary["turns"]],
    }
    tables = [_breakdown(title, groups, summary) for title, groups in kinds.items() if len(groups) > 1]
    if growing := [
        _stage_name(s) for s in summary["stages"] if s["rate"] and s["queue"]["growing"] and not s["to"]
    ]:
        tables[:1] = [t._replace(note=f"The queue kept growing at {', '.join(growing)}.") for t in tables[:1]]
    return tables


def steps(search: Json, summary: Json) -> Table:
    ordered = sorted(search["steps"], key=lambda step: step["value"])
    table = _breakdown("step", [(_stage_name(step), step) for step in ordered], summary)
    for row, step in zip(table.rows, ordered, strict=True):
        growing = (step["reason"] or "").startswith("the queue")
        fault = "tester" if not step["generator"]["trusted"] else "queue" if growing else "fail"
        row.append("pass" if step["passed"] else fault)
    return table._replace(header=[*table.header, ""], prose=(0, len(table.header)))


def errors(summary: Json) -> Table:
    kinds = list(summary["errors"].items())
    rows = [[name, number(kind["count"]), kind["example"] or ""] for name, kind in kinds[:_MOST_ERRORS]]
    more = len(kinds) - len(rows)
    note = f"And {plural(more, 'more kind')}, in summary.json." if more else ""
    return Table(["failure", "count", "example"], rows, (0, 2), note)


def _requests(summary: Json) -> str:
    counts = summary["requests"]
    line = "{sent:,} sent = {ok:,} ok + {failed:,} failed + {cut_off:,} cut off".format(**counts)
    others = {
        "abandoned on purpose": summary["abandoned"],
        "dropped": counts["dropped"],
        "in warm-up": counts["warmup"],
        "sent again on a new connection": summary["retried"],
        "were probes": summary["probes"] and summary["probes"]["sent"],
    }
    return "; ".join([line, *(f"{count:,} {what}" for what, count in others.items() if count)])


def _throughput(figures: Json, *, requests: bool = True) -> str:
    keys = ["output_tokens", "input_tokens", *["requests"] * requests]
    return ", ".join(f"{number(figures[f'{key}_per_s'])} {key.replace('_', ' ')}/s" for key in keys)


def _cost(cost: Json | None) -> str:
    if not cost or cost["per_million_output_tokens"] is None:
        return ""
    output, both = number(cost["per_million_output_tokens"]), number(cost["per_million_tokens"])
    return f"{output} a million output tokens; {both} a million, input included"


def _bounds(slo: Json) -> str:
    return ", ".join(f"{LABELS[name]} {number(bound)} ms" for name, bound in slo["bounds"].items())


def _slo(slo: Json) -> str:
    if not slo["bounds"] or slo["attainment"] is None:
        return ""
    return (
        f"{percent(slo['attainment'])} within {_bounds(slo)} ({percent(slo['required_attainment'])} needed); "
        f"goodput {number(slo['goodput_per_s'])}/s"
    )


def _tokens(tokens: Json) -> str:
    ways = {
        "server": "by the server",
        "tokenizer": f"by our tokenizer ({tokens['tokenizer']})"
        if tokens["tokenizer"]
        else "by our tokenizer",
        "estimate": "as words, an estimate",
        "events": "as stream events, an estimate",
    }
    counts = tokens["counted_by"]
    how = [ways[way] + (f" for {count:,}" if len(counts) > 1 else "") for way, count in counts.items()]
    cached = (
        "" if tokens["cached_share"] is None else f"; {percent(tokens['cached_share'])} of input was cached"
    )
    return f"counted {', '.join(how)}{cached}" if how else ""


def _tester(generator: Json) -> str:
    parts = ["trusted" if generator["trusted"] else "NOT trusted", plural(generator["processes"], "process")]
    if generator["cpu_max"] is not None:
        parts.append(f"peak CPU {generator['cpu_max']:.0%}")
    if generator["send_lag_p99_ms"] is not None:
        parts.append(f"p99 send lag {generator['send_lag_p99_ms']:.1f} ms")
    if generator["clock"] != "kernel":
        parts.append("no kernel timestamps")
    return ", ".join(parts)


def facts(summary: Json, search: Json | None) -> dict[str, str]:
    """For a search, throughput and cost are those of the best step."""
    found = {"Requests": _requests(summary)}
    if search is None:
        found["Throughput"] = _throughput(summary["throughput"]) if summary["requests"]["ok"] else ""
        found |= {"SLO": _slo(summary["slo"]), "Cost": _cost(summary["cost"])}
    else:
        found["At capacity"] = (
            _throughput(search["throughput"], requests=False) if search["throughput"] else ""
        )
        found |= {"SLO": _bounds(summary["slo"]), "Cost": _cost(search["cost"])}
    found["Tokens"] = _tokens(summary["tokens"])
    found["Tester"] = _tester(summary["generator"]) if search is None else ""
    return {name: text for name, text in found.items() if text}


def tables(summary: Json, search: Json | None) -> list[Table]:
    found = [steps(search, summary)] if search else [latencies(summary), *breakdowns(summary)]
    found = [table for table in (*found, errors(summary)) if table.rows]
    marked = [
        index
        for index, table in enumerate(found)
        if any(
            cell.endswith("*") for row in table.rows for at, cell in enumerate(row) if at not in table.prose
        )
    ]
    for index in marked[:1]:
        found[index] = found[index]._replace(note=f"{found[index].note}\n{FEW_SAMPLES}".strip())
    return found


def warnings(summary: Json, search: Json | None) -> list[str]:
    if search:
        return [*search["warnings"], *summary["warnings"]]
    message = summary["generator"]["message"]
    return [*([message] if message else []), *summary["warnings"]]


def comparison(result: Json) -> Table:
    def change(figure: Json, key: str) -> str:
        return "-" if figure[key] is None else f"{figure[key] * 100:+.1f}{'%' if figure['relative'] else ''}"

    rows = []
    for figure in result["figures"]:
        show = number if figure["relative"] else percent
        name = figure["label"] + (", ms" if figure["unit"] == "ms" else "")
        unit = "" if figure["relative"] or figure["change"] is None else " pt"
        rows.append(
            [
                f"{_stage_name({'load': figure['stage']})}: {name}" if figure["stage"] else name,
                show(figure["base"]),
                show(figure["new"]),
                change(figure, "change") + unit,
                "-" if figure["low"] is None else f"{change(figure, 'low')} to {change(figure, 'high')}",
                figure["verdict"],
            ]
        )
    note = f"The intervals hold all together with {percent(result['confidence'])} confidence."
    return Table(["", "base", "new", "change", "interval", "verdict"], rows, (0, 5), note)
