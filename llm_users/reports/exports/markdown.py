"""Markdown. Text from servers and users stays text."""

import re
from collections.abc import Iterable, Sequence

from llm_users.metrics.answers.compare import Comparison
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.summary import Summary
from llm_users.reports.text import comparisons, facts, headline, tables
from llm_users.reports.text.table import Table
from llm_users.text.safe import one_line

_LONGEST = 2000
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


def _markdown(verdict: str, notes: str, warnings: list[str], about: str, found: Iterable[Table]) -> str:
    blocks = [
        f"**{_escaped(verdict)}**",
        notes,
        *(f"> **Warning:** {_escaped(warning)}" for warning in warnings),
        about,
        *(_markdown_table(table.narrow()) for table in found),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def summary_markdown(summary: Summary, search: SearchResult | None = None) -> str:
    notes = [*(("Also", miss) for miss in headline.misses(summary, search)), *headline.notes(summary, search)]
    return _markdown(
        (search or summary).verdict,
        "\n\n".join(f"**{_escaped(kind)}:** {_escaped(text)}" for kind, text in notes),
        headline.warnings(summary, search),
        _list({"Run": facts.heading(summary), **facts.facts(summary, search)}.items()),
        tables.in_brief(summary, search),
    )


def comparison_markdown(comparison: Comparison) -> str:
    about = _list([("Base", ", ".join(comparison.base)), ("New", ", ".join(comparison.new))])
    table = comparisons.changes(comparison).with_remarks()
    return _markdown(comparison.verdict, "", comparison.warnings, about, [table])


def setups_markdown(sides: SideBySide, results: Sequence[Sequence[Result]]) -> str:
    found = [comparisons.best_loads(sides), comparisons.all_loads(sides)]
    return _markdown(sides.verdict, "", sides.warnings, _list(facts.about_setups(sides, results)), found)
