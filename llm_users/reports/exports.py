"""Markdown and CSV. Text from servers and users stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from llm_users.metrics.compare import Result
from llm_users.metrics.histogram import Json
from llm_users.reports import comparisons, facts, headline, tables
from llm_users.reports.table import Table
from llm_users.text.safe import one_line

_LONGEST = 2000
_STATS = ("count", "mean", "min", "p50", "p90", "p95", "p99", "max")
_LATER_COLUMNS = (
    "hung",
    "items_per_s",
    "audio_s_per_s",
    "first_answer_ms",
    "reasoning_tokens",
    "user_tokens_per_s",
)
"""These come after the columns that the CSV has always had, so that those keep their places."""
# Also what GitHub and GitLab turn into links, mentions, emoji and mathematics.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#!$@]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=//|\w+:)|(?<=www)\.")


def _escaped(text: str) -> str:
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return _MARKUP.sub(lambda match: entities.get(match[0], f"\\{match[0]}"), one_line(text, _LONGEST))


def _markdown_table(table: Table) -> str:
    header = [_escaped(f"{column.title} {column.unit}") for column in table.columns]
    rule = [":--" if column.kind != "number" else "--:" for column in table.columns]
    rows = [[_escaped(cell.text) for cell in row] for row in table.rows]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    title = f"**{_escaped(table.title)}**" if table.title else ""
    return "\n\n".join(filter(None, (title, lines, _escaped(table.note))))


def _list(named: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- **{_escaped(name)}:** {_escaped(text)}" for name, text in named)


def _markdown(verdict: str, findings: str, warnings: list[str], about: str, found: Iterable[Table]) -> str:
    blocks = [
        f"**{_escaped(verdict)}**",
        findings,
        *(f"> **Warning:** {_escaped(warning)}" for warning in warnings),
        about,
        *(_markdown_table(table.narrow()) for table in found),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def summary_markdown(summary: Json, search: Json | None = None) -> str:
    return _markdown(
        (search or summary)["verdict"],
        "\n\n".join(f"**{_escaped(kind)}:** {_escaped(text)}" for kind, text in headline.findings(summary)),
        headline.warnings(summary, search),
        _list({"Run": facts.heading(summary), **facts.facts(summary, search)}.items()),
        tables.in_brief(summary, search),
    )


def comparison_markdown(comparison: Json) -> str:
    about = _list((side.title(), ", ".join(comparison[side])) for side in ("base", "new"))
    table = comparisons.changes(comparison).with_remarks()
    return _markdown(comparison["verdict"], "", comparison["warnings"], about, [table])


def setups_markdown(sides: Json, results: Sequence[Sequence[Result]]) -> str:
    found = [comparisons.best_loads(sides), comparisons.all_loads(sides)]
    return _markdown(
        sides["verdict"], "", sides["warnings"], _list(facts.about_setups(sides, results)), found
    )


def _csv_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    line = one_line(text, _LONGEST)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def _csv(rows: Sequence[Json]) -> str:
    text = io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    # Quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside a name.
    writer = csv.DictWriter(text, columns, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {key: _csv_text(cell) if isinstance(cell, str) else cell for key, cell in row.items()}
        )
    return text.getvalue()


def _statistics(metrics: Json, names: Sequence[str] = _STATS) -> Json:
    return {
        f"{metric}_{name}": (stats or {}).get(name) for metric, stats in metrics.items() for name in names
    }


def _group_row(group: Json) -> Json:
    row = {
        **group["requests"],
        "error_rate": group["error_rate"],
        **group["throughput"],
        **{key: group["slo"][key] for key in ("attainment", "goodput_per_s")},
        **_statistics(group["metrics"]),
    }
    return dict(sorted(row.items(), key=lambda item: item[0].startswith(_LATER_COLUMNS))) | {
        **{key: group["slo"][key] for key in ("unjudged", "met")},
        **{key: group["tokens"][key] for key in ("cached_share", "ideal_cached_share")},
        "canary_share": (group["canary"] or {}).get("share"),
    }


def _flow_row(flow: Json) -> Json:
    keys = ("sent", "ok", "failed", "cut_off", "hung", "error_rate", "flows_per_s")
    judged = {key: flow["slo"][key] for key in ("attainment", "met")}
    return {key: flow[key] for key in keys} | judged | _statistics(flow["metrics"])


def summary_csv(summary: Json) -> str:
    """A row for the run and for each of its groups and flows. What was not measured is blank."""
    groups = [
        ("run", summary["load"], summary),
        *(("stage", stage["load"], stage) for stage in summary["stages"]),
        *(("scenario", name, scenario) for name, scenario in summary["scenarios"].items()),
        *(("turn", str(turn["turn"]), turn) for turn in summary["turns"]),
        *(("url", url, group) for url, group in summary["urls"].items() if len(summary["urls"]) > 1),
    ]
    rows = [{"group": kind, "name": name, **_group_row(group)} for kind, name, group in groups]
    return _csv(
        rows + [{"group": "flow", "name": name, **_flow_row(f)} for name, f in summary["flows"].items()]
    )


def setups_csv(sides: Json) -> str:
    """A row for each load of each set-up."""
    rows = [
        {
            "label": setup["name"],
            "repeats": setup["repeats"],
            **{key: value for key, value in point.items() if key not in ("metrics", "cost")},
            "best": index == setup["best"],
            **{
                f"cost_{key}": (point["cost"] or {}).get(key)
                for key in ("per_hour", "per_million_output_tokens", "per_million_tokens")
            },
            **_statistics(point["metrics"], ("p50", "p90", "p95", "p99")),
        }
        for setup in sides["setups"]
        for index, point in enumerate(setup["points"])
    ]
    return _csv(rows)
