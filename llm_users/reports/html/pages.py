"""The pages: one file each, with the styles and scripts inside."""

import shlex
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from jinja2 import __version__ as JINJA
from jinja2.bccache import Bucket
from markupsafe import Markup

from llm_users import __version__
from llm_users.config import Config
from llm_users.datatypes.figures import LATENCIES
from llm_users.metrics.answers.compare import Comparison
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.findings.picture import PausePicture
from llm_users.metrics.server import ServerSample
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally.charts import ChartData
from llm_users.reports.folder import files
from llm_users.reports.folder.files import to_builtins
from llm_users.reports.html import curves, requests, timelines
from llm_users.reports.html.chart import Terms
from llm_users.reports.text import comparisons, facts, headline, tables
from llm_users.reports.text.groups import lead_of, steps_of
from llm_users.reports.text.server_view import server_tables
from llm_users.text.safe import printable
from llm_users.text.wording import number, percent, plural

ASSETS = Path(__file__).with_name("assets")


class _CompiledTemplates(FileSystemBytecodeCache):
    """Compiling takes 0.1 s, so Jinja keeps the result in its private temporary folder, where it can."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(Exception):  # A damaged file is compiled and written again.
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)


@cache
def templates() -> Environment:
    """Everything that a template prints is escaped, so text from a server or a user stays text."""
    environment = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    with suppress(OSError, RuntimeError):
        # Jinja notices a change to a template, but none to itself or to the settings above.
        edition = zlib.crc32(Path(__file__).read_bytes())
        environment.bytecode_cache = _CompiledTemplates(pattern=f"llm-users-{edition:x}-{JINJA}-%s")
    environment.globals.update(
        asset=cache(lambda name: Markup((ASSETS / name).read_text(encoding="utf-8"))), version=__version__
    )
    environment.filters.update(number=number, percent=percent, plural=plural)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": to_builtins}
    return environment


class Source(NamedTuple):
    """Where a run's results are, and what ran."""

    folder: Path
    config: Config
    command: Sequence[str] | None = None


def _repeat_command(source: Source | None, search: SearchResult | None) -> str:
    words = (source and source.command) or ["llm-users", "search" if search else "run", files.CONFIG]
    return shlex.join(
        str(source.folder / word) if source and word == files.CONFIG else word for word in words
    )


def render(
    summary: Summary,
    charts: ChartData,
    config_yaml: str,
    server: Sequence[ServerSample],
    search: SearchResult | None = None,
    source: Source | None = None,
    pause: PausePicture | None = None,
) -> str:
    """The report of a run, or of a search. Its size does not grow with the number of requests."""
    lead, steps, timeline = lead_of(summary, search), steps_of(summary, search), charts.timeline
    axis = timelines.run_axis(timeline, summary)
    page = templates().get_template("report.html")
    return page.render(
        summary=summary,
        search=search,
        lead=lead,
        server=facts.server(summary),
        began=datetime.fromtimestamp(summary.start, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        verdict=(search or summary).verdict,
        badge=headline.badge(summary, search),
        misses=headline.misses(summary, search),
        findings=headline.notes(summary, search),
        warnings=headline.warnings(summary, search),
        tiles=headline.tiles(summary, search),
        about=facts.about(summary, search, source.config if source else None),
        curves=curves.sweep(steps, summary, search),
        stages=tables.stages(summary, search),
        latencies=tables.latencies(lead),
        totals=tables.totals(lead.group),
        bounds=tables.percentile_bounds(lead),
        pause=requests.pause(pause),
        breakdowns=tables.breakdowns(summary),
        cache=requests.cache(charts.cache),
        timelines=timelines.run_timelines(timeline, axis, summary),
        server_tables=server_tables(summary, search),
        server_charts=timelines.server_timelines(server, timeline.start, axis),
        distributions=requests.distributions(charts.distributions, summary),
        scatters=requests.scatters(charts.scatter, summary),
        failures=tables.failures(summary.errors, summary.requests, summary.flows),
        slowest=tables.slowest(summary),
        facts=facts.facts(summary, search),
        folder=source and str(source.folder),
        files=[name for name in files.DATA if source and (source.folder / name).is_file()],
        command=_repeat_command(source, search),
        config_yaml=config_yaml,
    )


def render_comparison(comparison: Comparison, base: Sequence[Result], new: Sequence[Result]) -> str:
    page = templates().get_template("comparison.html")
    return page.render(
        comparison=comparison,
        badge=headline.comparison_badge(comparison),
        about=facts.about_sides([("Base", base), ("New", new)]),
        changes=comparisons.changes(comparison),
    )


def render_setups(sides: SideBySide, results: Sequence[Sequence[Result]]) -> str:
    """Several set-ups side by side. `results` has the runs of each."""
    terms = [Terms.of_summary(first.summary.slo) for first, *_ in results]
    shared = all(each.bounds("y", name) == terms[0].bounds("y", name) for each in terms for name in LATENCIES)
    page = templates().get_template("setups.html")
    return page.render(
        sides=sides,
        tone=headline.setups_tone(sides),
        frontier=curves.frontier(sides),
        latencies=curves.latency_by_load(sides, terms[0] if shared else Terms({}, [])),
        best=comparisons.best_loads(sides),
        about=facts.about_setups(sides, results),
        loads=comparisons.all_loads(sides),
    )
