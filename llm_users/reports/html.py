"""report.html and the comparison page: one file each, with the styles and scripts inside."""

from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_users import __version__
from llm_users.metrics.wording import number, percent, plural
from llm_users.reports import html_charts, html_tables, tables
from llm_users.text import printable

if TYPE_CHECKING:
    from jinja2 import Environment

ASSETS = Path(__file__).with_name("assets")
_PROMPTS = ("input_tokens", "cached_tokens")


@cache
def templates() -> "Environment":
    """Everything that a template prints is escaped, so text from a server or a user stays text."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined
    from markupsafe import Markup

    environment = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(
        asset=cache(lambda name: Markup((ASSETS / name).read_text(encoding="utf-8"))), version=__version__
    )
    environment.filters.update(number=number, percent=percent, plural=plural)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def verdict_tone(summary: dict[str, Any], search: dict[str, Any] | None = None) -> str:
    """Green only for a whole, trusted run that met its conditions."""
    if search:
        return {"server": "good", "max": "good", "min": "bad"}.get(search["limit"], "warn")
    if not summary["generator"]["trusted"]:
        return "warn"
    if summary["slo"]["met"] is False or not summary["requests"]["ok"]:
        return "bad"
    return "good" if summary["status"] == "complete" else "warn"


def _best_step(summary: dict[str, Any], search: dict[str, Any] | None) -> dict[str, Any] | None:
    """A search's steps over capacity are meant to fail, so its headline is the step that it settled on."""
    if not search or search["best"] is None:
        return None
    step: dict[str, Any] = search["steps"][search["best"]]
    # Only the summary's copy of a step has intervals.
    return next((stage for stage in summary["stages"] if stage["index"] == step["index"]), step)


def render(
    summary: dict[str, Any],
    charts: dict[str, Any],
    config_yaml: str,
    server: list[dict[str, Any]],
    search: dict[str, Any] | None = None,
) -> str:
    """The report of a run, or of a search. Its size does not grow with the number of requests."""
    stages = search["steps"] if search else summary["stages"]
    best = _best_step(summary, search)
    # Figures pooled over several loads vary by design, so an interval around them would mean nothing.
    headline = best or (summary | {"intervals": {}} if len(stages) > 1 else summary)
    scenarios = summary["scenarios"]
    timeline = charts["timeline"]
    axis = html_charts.run_axis(timeline, stages)
    page = templates().get_template("report.html")
    return page.render(
        summary=summary,
        search=search,
        best=best,
        began=datetime.fromtimestamp(summary["start"], UTC).strftime("%Y-%m-%d %H:%M UTC"),
        verdict=(search or summary)["verdict"],
        tone=verdict_tone(summary, search),
        warnings=tables.warnings(summary, search),
        tiles=html_tables.headline_tiles(headline, search),
        headline=headline,
        figures=html_tables.figures(headline),
        stages=html_tables.groups("Load", [(stage["load"], stage) for stage in stages]),
        scenarios=html_tables.groups(
            "Scenario", list(scenarios.items()) if len(scenarios) > 1 else [], _PROMPTS
        ),
        turns=html_tables.groups("Turn", [(str(turn["turn"]), turn) for turn in summary["turns"]], _PROMPTS),
        timelines=html_charts.run_timelines(timeline, axis, summary["slo"]),
        server=html_charts.server_timelines(server, timeline["start"], axis),
        distributions=html_charts.distributions(charts["distributions"], summary),
        scatters=html_charts.scatters(charts["scatter"], summary["slo"]),
        curves=html_charts.curves(stages, summary["slo"]),
        failures=html_tables.failures(summary["errors"], summary["requests"]),
        facts=tables.facts(summary, search),
        config_yaml=config_yaml,
    )


def render_comparison(comparison: dict[str, Any]) -> str:
    """The page of `llm-users compare`."""
    page = templates().get_template("comparison.html")
    return page.render(
        comparison=comparison,
        tone=html_tables.COMPARISON_TONES[comparison["result"]] or "good",
        changes=html_tables.changes(comparison),
    )
