"""The HTML of our page, and of our parts of Locust's."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemLoader

from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.summary import Summary
from llm_users.plugin.system import yield_to_loop
from llm_users.plugin.ui.fields import note_in_form_words
from llm_users.reports.html.pages import ASSETS, templates
from llm_users.reports.text import headline

_ASSETS = Path(__file__).with_name("assets")
_PIECES_A_SLICE = 500


@cache
def _templates() -> Environment:
    loader = ChoiceLoader([FileSystemLoader(_ASSETS), FileSystemLoader(ASSETS)])
    environment = templates().overlay(loader=loader, cache_size=50)
    environment.filters["form_words"] = note_in_form_words
    return environment


def compile_all() -> None:
    """Compiling a template takes many milliseconds, which must not fall inside a run."""
    for name in ("outcome.html", "results.html", "runs.html"):
        _templates().get_template(name)
    templates().get_template("report.html")


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def render_in_slices(template: str, **values: Any) -> str:
    """For a long page, which must not keep a run's tokens waiting."""
    stream, slices = _templates().get_template(template).stream(values), []
    stream.enable_buffering(_PIECES_A_SLICE)
    for text in stream:
        slices.append(text)
        yield_to_loop()
    return "".join(slices)


def outcome(summary: Summary, search: SearchResult | None) -> str:
    return render(
        "outcome.html",
        verdict=(search or summary).verdict,
        badge=headline.badge(summary, search),
        misses=headline.misses(summary, search),
        findings=headline.notes(summary, search),
        warnings=headline.warnings(summary, search),
    )


def so_far(notes: list[tuple[str, str]], warnings: list[str]) -> str:
    return render(
        "outcome.html", verdict=None, misses=[], findings=notes, warnings=list(dict.fromkeys(warnings))
    )
