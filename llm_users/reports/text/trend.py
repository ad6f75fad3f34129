"""A trend in words: its verdict, its warnings and its table of runs."""

from llm_users.metrics.answers.changes import ERROR_RATE
from llm_users.metrics.answers.shifts import FEWEST_RUNS
from llm_users.metrics.answers.trend import Line, Shift, Trend
from llm_users.reports.text import headline
from llm_users.reports.text.headline import Badge
from llm_users.reports.text.table import Cell, Column, Table, make_table
from llm_users.text.wording import first_few, host_of, moment, number, percent, plural

_MOST_NAMED = 4


def _amount(line: Line, value: float) -> str:
    return percent(value) if line.name == ERROR_RATE else number(value)


def change_of(line: Line, shift: Shift) -> str:
    return (
        f"to {percent(shift.after)}" if line.name == ERROR_RATE else f"{shift.after / shift.before - 1:+.0%}"
    )


def _shifts(trend: Trend) -> list[tuple[Line, Shift]]:
    """The latest first."""
    return sorted(
        ((line, each) for line in trend.lines for each in line.shifts), key=lambda pair: -pair[1].run
    )


def verdict(trend: Trend) -> tuple[Badge, str]:
    """It is green only if the newest run was tested, as a broken server may be why it could not be."""
    badge, text = _of_tested_runs(trend)
    newest = len(trend.runs) - 1
    if badge.tone == "good" and not any(newest in work and len(work) >= FEWEST_RUNS for work in trend.works):
        why = trend.left_out.get(newest, "too few others did the same work")
        return Badge("UNDECIDED", "warn"), f"The newest run could not be compared, as {why}. {text}"
    return badge, text


def _of_tested_runs(trend: Trend) -> tuple[Badge, str]:
    if not (found := _shifts(trend)):
        if tested := sum(len(work) for work in trend.works if len(work) >= FEWEST_RUNS):
            return Badge("STEADY", "good"), f"No figure changed beyond noise in {plural(tested, 'run')}."
        needs = (
            f"A change can be told from noise only among {FEWEST_RUNS} or more whole runs of the same work."
        )
        return Badge("UNDECIDED", "warn"), needs
    latest = [(line, shift) for line, shift in found if shift.run == found[0][1].run]
    run, worse = trend.runs[latest[0][1].run], any(shift.worse for _, shift in latest)
    what = first_few([f"{line.label} {change_of(line, shift)}" for line, shift in latest], _MOST_NAMED)
    earlier = len({shift.run for _, shift in found}) - 1
    text = f"It last changed with the run of {moment(run.summary.start)}: {what}."
    text += f" Figures also changed at {plural(earlier, 'earlier run')}." if earlier else ""
    return Badge("WORSE", "bad") if worse else Badge("BETTER", "good"), text


def warnings(trend: Trend) -> list[str]:
    found = []
    if len(trend.works) > 1:
        found.append(
            f"The runs did {len(trend.works)} kinds of work: their loads, requests or replies differ. "
            "Each run is compared only with those of its own kind."
        )
    if names := [trend.runs[index].name for index in trend.left_out]:
        found.append(f"These runs cannot be compared, and are left out: {first_few(names, _MOST_NAMED)}.")
    return found


def changes(trend: Trend) -> Table:
    columns: list[Column[tuple[Line, Shift]]] = [
        Column("figure", "", lambda pair: Cell(pair[0].label, pair[0].unit), "words"),
        Column("from the run", "", lambda pair: trend.runs[pair[1].run].name, "words"),
        Column("before", "mean", lambda pair: _amount(pair[0], pair[1].before)),
        Column("after", "mean", lambda pair: _amount(pair[0], pair[1].after)),
        Column(
            "change",
            "",
            lambda pair: Cell(change_of(*pair), tone="bad" if pair[1].worse else "good"),
            "result",
        ),
    ]
    return make_table("Changes beyond noise", columns, _shifts(trend))


def runs(trend: Trend) -> Table:
    kinds = {index: work + 1 for work, indexes in enumerate(trend.works) for index in indexes}

    def figure(lines: list[Line]) -> Column[int]:
        values = {point.run: _amount(line, point.value) for line in lines for point in line.points}
        unit = "" if lines[0].unit in lines[0].label else lines[0].unit
        return Column(lines[0].label, unit, lambda index: values.get(index, "-"))

    def server(index: int) -> Cell:
        target, version = trend.runs[index].summary.target, trend.runs[index].summary.server.version
        return Cell(target.model or target.api, " ".join(filter(None, (host_of(target.url), version))))

    def result(index: int) -> Cell:
        word, tone = headline.badge(trend.runs[index].summary, trend.runs[index].search)
        return Cell(word, f"left out, as {trend.left_out[index]}" if index in trend.left_out else "", tone)

    columns: list[Column[int]] = [
        Column(
            "run", "", lambda at: Cell(trend.runs[at].name, moment(trend.runs[at].summary.start)), "words"
        ),
        Column("server", "", server, "words"),
        Column("work", "", lambda at: str(kinds.get(at, "")) if len(trend.works) > 1 else ""),
        *map(figure, by_figure(trend)),
        Column("result", "", result, "result"),
    ]
    return make_table("The runs", columns, reversed(range(len(trend.runs))))


def by_figure(trend: Trend) -> list[list[Line]]:
    """For each figure, its line for each kind of work."""
    keys = dict.fromkeys((line.name, line.unit) for line in trend.lines)
    return [[line for line in trend.lines if (line.name, line.unit) == key] for key in keys]
