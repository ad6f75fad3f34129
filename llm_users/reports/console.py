"""What the terminal shows. Text from servers and users is never read as markup or as a control code."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import rich.table
from rich.console import Console, JustifyMethod
from rich.text import Text

from llm_users.metrics.answers.compare import Comparison
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.answers.trend import Trend
from llm_users.metrics.answers.tune.contest import Contest
from llm_users.metrics.answers.tune.result import TuneResult
from llm_users.metrics.summary import Summary
from llm_users.reports.folder.files import BYPASS, REPORT
from llm_users.reports.text import comparisons, facts, headline, tables, trend, tune
from llm_users.reports.text.headline import Badge
from llm_users.reports.text.table import Table
from llm_users.text.safe import one_line, printable
from llm_users.text.wording import plural

_WIDEST, _NARROWEST_WORDS = 100, 6
_STYLES = {"": "", "good": "green", "bad": "red", "warn": "yellow"}


class _Terminal:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._console.width = min(self._console.width, _WIDEST)

    def _safe(self, text: str) -> str:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)

    def line(self, text: str = "", style: str = "", label: str = "", label_style: str = "bold") -> None:
        """A terminal wraps the text beside its label. In a pipe it stays one line, for grep."""
        head, body = Text(label, label_style), Text(self._safe(" ".join(text.split())), style)
        if label and self._console.is_terminal:
            grid = rich.table.Table.grid()
            grid.add_column(no_wrap=True)
            grid.add_column(overflow="fold")
            grid.add_row(head, body)
            self._console.print(grid)
        else:
            self._console.print(Text.assemble(head, body), soft_wrap=not self._console.is_terminal)

    def table(self, table: Table) -> None:
        table = table.narrow()
        shown = rich.table.Table(box=None, pad_edge=False, header_style="bold")
        needed = -2
        for at, column in enumerate(table.columns):
            title = f"{column.title}\n{column.unit.removesuffix(', ms')}".strip()
            widest = max(map(len, [*title.splitlines(), "", *(row[at].text for row in table.rows)]))
            needed += 2 + (min(widest, _NARROWEST_WORDS) if column.kind == "words" else widest)
            justify: JustifyMethod = "right" if column.kind == "number" else "left"
            shown.add_column(title, justify=justify, overflow="fold", no_wrap=column.kind != "words")
        for row in table.rows:
            shown.add_row(*(Text(self._safe(one_line(cell.text)), _STYLES[cell.tone]) for cell in row))
        self.line()
        if table.title:
            self.line(table.title, "dim")
        # Long lines are better than figures that are cut to fit.
        width, self._console.width = self._console.width, max(self._console.width, needed)
        self._console.print(shown)
        self._console.width = width
        for note in table.note.splitlines():
            self.line(note, "dim")

    def conclude(self, badge: Badge, verdict: str, warnings: list[str], misses: Sequence[str] = ()) -> None:
        """These come after the tables, as the end is what stays in view."""
        self.line()
        self.line(verdict, "bold", badge.word and f"{badge.word}: ", f"bold {_STYLES[badge.tone]}")
        for miss in misses:
            self.line(miss, label="  also: ", label_style="bold red")
        for warning in warnings:
            self.line(warning, label="warning: ", label_style="bold yellow")

    def bypass(self, folder: Path) -> None:
        if (folder / BYPASS).is_file():
            wanted = str(folder).rpartition("-")[0]
            self.line(f"{wanted} was in use and is unchanged. These results are in {folder}.", "bold yellow")

    def path(self, label: str, path: Path | str) -> None:
        """On one line, so that it can be copied."""
        self._console.print(self._safe(f"{label}: {path}"), soft_wrap=True)


def print_summary(summary: Summary, path: str | Path | None, search: SearchResult | None = None) -> None:
    page = _Terminal()
    page.line()
    page.line(facts.heading(summary), "bold")
    for table in tables.in_brief(summary, search):
        page.table(table)
    page.line()
    for name, text in facts.facts(summary, search).items():
        page.line(text, label=f"{name:<12}")
    badge = headline.badge(summary, search)
    page.conclude(
        badge,
        (search or summary).verdict,
        headline.warnings(summary, search),
        headline.misses(summary, search),
    )
    for kind, text in headline.notes(summary, search):
        page.line(text, label=f"  {kind}: ")
    if path is not None:
        report = Path(path) / REPORT
        page.path(*(("Report", report) if report.is_file() else ("Results", Path(path))))
        page.bypass(Path(path))


def print_comparison(comparison: Comparison) -> None:
    page = _Terminal()
    for side, folders in (("base", comparison.base), ("new", comparison.new)):
        page.line(", ".join(folders), label=f"{side:<6}")
    page.table(comparisons.changes(comparison).with_remarks())
    page.conclude(headline.comparison_badge(comparison), comparison.verdict, comparison.warnings)


def print_spread(summaries: Sequence[Summary], passes: Sequence[bool], folder: Path | None = None) -> None:
    """How much the repeats of one test differ. One that left no summary is only among `passes`."""
    page = _Terminal()
    if len(summaries) > 1 and (table := comparisons.repeats(summaries)).rows:
        page.table(table)
    page.line()
    page.line(f"{sum(passes)} of {len(passes)} repeats passed.", "bold")
    if folder:
        page.bypass(folder)


def print_setups(sides: SideBySide, report: str | None) -> None:
    page = _Terminal()
    page.table(comparisons.all_loads(sides))
    page.table(comparisons.best_loads(sides))
    page.conclude(Badge("", headline.setups_tone(sides)), sides.verdict, sides.warnings)
    if report:
        page.path("Report", Path(report))


def print_trends(trends: Sequence[Trend], report: str | None) -> None:
    page = _Terminal()
    for each in trends:
        page.line()
        page.line(f"{each.label or 'Without a label'}: {plural(len(each.runs), 'run')}", "bold")
        if (changes := trend.changes(each)).rows:
            page.table(changes)
        page.conclude(*trend.verdict(each), trend.warnings(each))
    if report:
        page.path("Report", Path(report))


def print_tune(result: TuneResult, contests: Sequence[Contest], report: Path) -> None:
    page = _Terminal()
    for contest in contests:
        page.table(tune.cells(contest))
    badge = Badge("OK", "good") if result.best else Badge("FAILED", "bad")
    page.conclude(badge, result.verdict, result.warnings)
    for leader in (contest.best[0] for contest in contests if contest.best and contest.best[0].command):
        page.path(leader.name, shlex.join(leader.command))
    page.path("Report", report)


def print_warnings(warnings: list[str]) -> None:
    """For when standard output holds an export."""
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
