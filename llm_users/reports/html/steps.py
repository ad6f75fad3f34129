"""A search's steps in the order in which they ran, for the live page."""

from llm_users.metrics.answers.search import Search
from llm_users.metrics.answers.search.result import Step
from llm_users.metrics.answers.search.verdict import range_of
from llm_users.reports.html.chart import Chart, Dot, Series, in_order
from llm_users.reports.text.groups import result_of
from llm_users.reports.text.table import Column, Table, make_table
from llm_users.text.wording import duration, plural

_PURPOSES = {"climb": "climb", "narrow": "narrow down", "hold": "confirm", None: ""}


def progress(search: Search) -> str:
    """What is known so far, in a sentence."""
    if search.ranges:
        known = range_of(search.ranges[max(search.ranges)])
        return f"After {plural(len(search.steps), 'step')}, the capacity is {known}."
    return search.forecast or "One user times the first replies, which tell where to start."


def closing_in(search: Search, over: str) -> list[Chart]:
    """Each step's load, between the ends of the capacity's interval after that step."""
    if not (steps := search.steps):
        return []
    ranges = [known.interval if (known := search.ranges.get(step.index)) else None for step in steps]
    lines = [
        Series("load tried", "grey", [step.value for step in steps], "line"),
        Series("capacity, at most", "violet", [each and each[1] for each in ranges], "line"),
        Series("capacity, at least", "blue", [each and each[0] for each in ranges], "line"),
    ]
    unit = "users" if over == "users" else "requests/s"
    drawn = in_order("Closing in", unit, [str(step.index + 1) for step in steps], lines, "step")
    tones = [result_of(step).tone or "soft" for step in steps]
    drawn.points = [
        Dot(at, step.value, 1, f"{step.value:,.5g}", tone, ring=tone == "bad")
        for at, (step, tone) in enumerate(zip(steps, tones, strict=True))
    ]
    return [drawn]


def table(search: Search) -> Table:
    def known(step: Step) -> str:
        return range_of(search.ranges[step.index]) if step.index in search.ranges else ""

    columns: list[Column[Step]] = [
        Column("step", "", lambda step: f"{step.index + 1}: {step.load}", "words"),
        Column("to", "", lambda step: _PURPOSES[step.purpose], "words"),
        Column("lasted", "", lambda step: duration(step.duration_s)),
        Column("the capacity so far", "", known, "words"),
        Column("result", "", result_of, "result"),
    ]
    return make_table("Steps of the search", columns, search.steps)
