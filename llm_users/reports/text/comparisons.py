"""The tables that hold several runs: a comparison, repeats, and set-ups side by side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llm_users.datatypes.figures import LATENCIES, label_of
from llm_users.metrics.answers.changes import BETTER, SAME, UNDECIDED, WORSE, Change
from llm_users.metrics.answers.compare import Comparison
from llm_users.metrics.answers.cost import COST_UNIT
from llm_users.metrics.answers.loads import TOKENS_PER_S, Point, Setup
from llm_users.metrics.answers.repeats import Spread, spread
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.stats.quantiles import PERCENTILES
from llm_users.metrics.summary import Summary
from llm_users.reports.text.groups import result_cell, short_load, statistic_text
from llm_users.reports.text.table import NOTHING, Cell, Column, ColumnKind, IntervalBar, Table, make_table
from llm_users.text.wording import number, percent, plural

_TONES = {WORSE: "bad", BETTER: "good", SAME: "", UNDECIDED: "warn"}


def figure_name(figure: Change | Spread) -> str:
    name = figure.label + (", ms" if figure.unit == "ms" else "")
    return f"{short_load(figure.stage)}: {name}" if isinstance(figure, Change) and figure.stage else name


def amount(figure: Change | Spread, value: float | None) -> str:
    return percent(value) if figure.unit == "share" else number(value)


def _signed(figure: Change, share: float | None, points: str = "") -> str:
    return NOTHING if share is None else f"{share * 100:+,.1f}{'%' if figure.relative else points}"


def change(figure: Change) -> str:
    return _signed(figure, figure.change, " pt")


def change_interval(figure: Change) -> str:
    return (
        NOTHING if figure.low is None else f"{_signed(figure, figure.low)} to {_signed(figure, figure.high)}"
    )


def verdict(figure: Change) -> str:
    """`same` only rules out a regression, so it is not called that where the figure may well be better."""
    gain = figure.high if figure.higher_is_better else figure.low and -figure.low
    may_be_better = figure.relative and (gain is None or gain > figure.tolerance)
    return "no worse" if figure.verdict == SAME and may_be_better else figure.verdict


def _bar_of(figure: Change) -> IntervalBar | None:
    if not figure.relative or figure.change is None or figure.low is None or figure.high is None:
        return None
    return IntervalBar(figure.change, figure.low, figure.high, figure.tolerance)


def changes(comparison: Comparison) -> Table:
    """Each relative change also gets a picture, on one scale."""
    figures = comparison.figures
    bars = list(filter(None, map(_bar_of, figures)))
    ends = [min(abs(end), 1) for bar in bars for end in (bar.low, bar.high)]
    reach = max([3 * comparison.tolerance, 0.01, *ends, *(bar.band for bar in bars)])

    def picture(figure: Change) -> Cell | str:
        if not (bar := _bar_of(figure)):
            return ""
        return Cell(
            "", "", _TONES[figure.verdict], IntervalBar(*(max(-1, min(1, each / reach)) for each in bar))
        )

    columns: list[Column[Change]] = [
        Column("", "", figure_name, "words"),
        Column("base", "", lambda figure: amount(figure, figure.base)),
        Column("new", "", lambda figure: amount(figure, figure.new)),
        Column("change", "", change),
        Column("interval", "", change_interval),
        Column("", "", picture, page_only=True),
        Column("verdict", "", lambda f: Cell(verdict(f), f.note or "", _TONES[f.verdict]), "result"),
    ]
    note = f"The intervals hold all together with {percent(comparison.confidence)} confidence."
    own = {f.label: f.tolerance for f in figures if f.tolerance != comparison.tolerance}
    note += f" The tolerance is {percent(comparison.tolerance)}"
    note += "".join(f"; for {label}, {percent(share)}" for label, share in own.items()) + "."
    note += " A scenario's own figures are listed where they changed."
    return make_table("Changes from base to new", columns, figures, note)


def repeats(summaries: Sequence[Summary]) -> Table:
    columns: list[Column[Spread]] = [
        Column("", "", figure_name, "words"),
        Column("mean", "", lambda figure: amount(figure, figure.mean)),
        Column("min", "", lambda figure: amount(figure, figure.min)),
        Column("max", "", lambda figure: amount(figure, figure.max)),
        Column("spread", "", lambda figure: percent(figure.cv)),
    ]
    note = "The spread is the standard deviation over the mean."
    return make_table(f"Between {plural(len(summaries), 'repeat')}", columns, spread(summaries), note)


class _Row(NamedTuple):
    setup: Setup
    point: Point | None


def _column(
    title: str,
    unit: str,
    cell: Callable[[Point], Cell | str],
    kind: ColumnKind = "number",
    page_only: bool = False,
) -> Column[_Row]:
    return Column(title, unit, lambda row: cell(row.point) if row.point else NOTHING, kind, page_only)


def _in_order(name: str) -> tuple[int, float]:
    figure, _, share = name.partition(".p")
    return LATENCIES.index(figure), float(share)


def _point_columns(sides: SideBySide, rows: Sequence[_Row], best: bool) -> list[Column[_Row]]:
    def rate(name: str, value: Callable[[Point], float | None], page_only: bool = False) -> Column[_Row]:
        title, _, unit = label_of(name).partition(" ")
        return _column(title, unit, lambda point: number(value(point)), page_only=page_only)

    def latency(name: str, page_only: bool) -> Column[_Row]:
        figure, _, statistic = name.partition(".")

        def cell(point: Point) -> str:
            if name in point.bounded or statistic not in PERCENTILES:
                return number(point.bounded.get(name))
            return statistic_text(point.metrics[figure], figure, statistic)

        return _column(label_of(figure), f"{statistic}, ms", cell, page_only=page_only)

    def interval(row: _Row) -> str:
        if not (ends := row.setup.capacity):
            return NOTHING
        return f"{number(ends.low)} {f'to {number(ends.high)}' if ends.high else 'or more'}"

    def cost(point: Point) -> str:
        return number(
            point.cost.per_million_output_tokens or point.cost.per_million_tokens if point.cost else None
        )

    streamed = any(row.point and row.point.metrics["ttft_ms"] for row in rows)
    first = "ttft_ms" if streamed else "e2e_ms"
    searched = any(setup.capacity for setup in sides.setups)
    cached = any(point.cached_share for point in sides.points)
    bounded = {name for point in sides.points for name in point.bounded}
    unbounded = {first, *["tpot_ms"] * streamed} - {name.partition(".")[0] for name in bounded}
    latencies = sorted({f"{first}.p50", *bounded, *(f"{figure}.p99" for figure in unbounded)}, key=_in_order)
    return [
        Column("set-up", "", lambda row: row.setup.name, "words"),
        Column(
            "best load" if best else "load",
            "",
            lambda row: short_load(row.point.load) if row.point else "none",
        ),
        *[Column("interval", "", interval)] * best,
        rate(sides.speed, lambda point: point.throughput.of(sides.speed)),
        *[rate("user_tokens_per_s", lambda point: point.user_tokens_per_s, best and searched)] * sides.paced,
        *(latency(name, not (name in bounded or name.startswith(first))) for name in latencies),
        *[_column("cache", "hits", lambda point: percent(point.cached_share))] * cached,
        *[Column[_Row]("price", "an hour", lambda row: number(row.setup.cost_per_hour), page_only=True)]
        * best,
        _column(
            "cost of 1M",
            "output tokens" if sides.speed == TOKENS_PER_S else "tokens",
            cost,
            page_only=not best,
        ),
    ]


def best_loads(sides: SideBySide) -> Table:
    rows = [_Row(setup, setup.best_point) for setup in sides.setups]
    bounded = any(setup.has_slo for setup in sides.setups)
    title = "The best load of each within its SLO" if bounded else "The best load of each"
    priced = any(setup.cost_per_hour is not None for setup in sides.setups)
    note = f"Prices and costs are {COST_UNIT}." * priced
    return make_table(title, _point_columns(sides, rows, best=True), rows, note)


def all_loads(sides: SideBySide) -> Table:
    rows = [_Row(setup, point) for setup in sides.setups for point in setup.points]
    columns = [
        *_point_columns(sides, rows, best=False),
        _column("failed", "", lambda point: percent(point.error_rate), page_only=True),
        _column("frontier", "", lambda point: "yes" if point.frontier else ""),
        _column("result", "", lambda point: result_cell(point.met, point.trusted), "result"),
    ]
    note = "On the frontier, no other point is better in both rates."
    if left_out := sum(point.left_out_s for point in sides.points):
        note += f" To let the loads settle, {number(left_out)} s at their starts were left out."
    return make_table("Every load", columns, rows, note)
