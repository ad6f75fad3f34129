"""The page of a trend: for each label, its figures over time."""

from collections.abc import Sequence

from llm_users.metrics.answers.changes import ERROR_RATE
from llm_users.metrics.answers.trend import Line, Trend
from llm_users.reports.html.chart import COLOURS, Bound, Chart, Dot, Series, in_order
from llm_users.reports.html.pages import templates
from llm_users.reports.text import trend as words
from llm_users.text.wording import moment

_MINUTE, _DAY = slice(5, 16), slice(5, 10)
"""Parts of a `moment`."""


def _chart(trend: Trend, lines: list[Line], times: list[str]) -> Chart:
    scale = 100 if lines[0].name == ERROR_RATE else 1
    series, dots = [], []
    for number, line in enumerate(lines, 1):
        colour = COLOURS[line.work % len(COLOURS)]
        values = {each.run: each.value * scale for each in line.points}
        name = f"work {line.work + 1}: " * (len(trend.works) > 1) + trend.loads[line.work]
        series.append(
            Series(name, colour, [values.get(at) for at in range(len(times))], "curve", list(values))
        )
        for run, value, ends in line.points:
            interval = (ends[0] * scale, ends[1] * scale) if ends else None
            dots.append(Dot(run, value * scale, number, "", colour, False, interval))
    unit = "%" if scale > 1 else "" if lines[0].unit in lines[0].label else lines[0].unit
    drawn = in_order(lines[0].label, unit, times, series, "runs in their order, UTC")
    drawn.points = dots
    drawn.bounds = [
        Bound("x", shift.run - 0.5, words.change_of(line, shift), "bad" if shift.worse else "good")
        for line in lines
        for shift in line.shifts
    ]
    return drawn


def _charts(trend: Trend) -> list[Chart]:
    times = [moment(run.summary.start) for run in trend.runs]
    part = _DAY if len({time[:10] for time in times}) == len(times) else _MINUTE
    return [_chart(trend, lines, [time[part] for time in times]) for lines in words.by_figure(trend)]


def render(trends: Sequence[Trend], warnings: list[str]) -> str:
    page = templates().get_template("trend.html")
    return page.render(trends=trends, warnings=warnings, words=words, charts=_charts, moment=moment)
