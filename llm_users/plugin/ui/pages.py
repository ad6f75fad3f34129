"""The HTML of our page, and of our parts of Locust's."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemLoader

from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.summary import Summary
from llm_users.reports.html.pages import ASSETS, templates
from llm_users.reports.text import headline

_ASSETS = Path(__file__).with_name("assets")


@cache
def _templates() -> Environment:
    loader = ChoiceLoader([FileSystemLoader(_ASSETS), FileSystemLoader(ASSETS)])
    return templates().overlay(loader=loader, cache_size=50)


def compile_all() -> None:
    """Compiling a template takes many milliseconds, which must not fall inside a run."""
    for name in ("outcome.html", "results.html"):
        _templates().get_template(name)
    templates().get_template("report.html")


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def outcome(summary: Summary, search: SearchResult | None) -> str:
    return render(
        "outcome.html",
        verdict=(search or summary).verdict,
        badge=headline.badge(summary, search),
        misses=headline.misses(summary, search),
        findings=headline.notes(summary, search),
        warnings=headline.warnings(summary, search),
    )


def warnings(texts: list[str]) -> str:
    return render("outcome.html", verdict=None, misses=[], findings=[], warnings=list(dict.fromkeys(texts)))
