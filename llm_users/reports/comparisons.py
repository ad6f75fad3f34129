"""The tables that hold several runs: a comparison, repeats, and set-ups side by side."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

from llm_users.metrics.histogram import Json
from llm_users.metrics.repeats import spread
from llm_users.reports.groups import result_cell, short_load, statistic
from llm_users.reports.table import NOTHING, Cell, Column, Interval, Table, make_table
from llm_users.text.wording import LABELS, number, percent, plural

_TONES = {"worse": "bad", "better": "good", "same": "", "too little data": "warn"}


def figure_name(figure: Json) -> str:
    name: str = figure["label"] + (", ms" if figure["unit"] == "ms" else "")
    return f"{short_load(figure['stage'])}: {name}" if figure.get("stage") else name


def amount(figure: Json, key: str) -> str:
    return (percent if figure["unit"] == "share" else number)(figure[key])


def change(figure: Json, key: str = "change") -> str:
    if figure[key] is None:
        return NOTHING
    return f"{figure[key] * 100:+,.1f}" + ("%" if figure["relative"] else " pt" if key == "change" else "")


def change_interval(figure: Json) -> str:
    return NOTHING if figure["low"] is None else f"{change(figure, 'low')} to {change(figure, 'high')}"


def changes(comparison: Json) -> Table:
    """Each relative change also gets a picture, on one scale."""
    figures = comparison["figures"]
    drawn = [f for f in figures if f["relative"] and None not in (f["change"], f["low"], f["high"])]
    ends = [min(abs(f[end]), 1) for f in drawn for end in ("low", "high")]
    reach = max([3 * comparison["tolerance"], 0.01, *ends, *(f["tolerance"] for f in drawn)])

    def tone(figure: Json) -> str:
        return _TONES[figure["verdict"]]

    def picture(figure: Json) -> Cell | str:
        if figure not in drawn:
            return ""
        places = (max(-1, min(1, figure[key] / reach)) for key in ("change", "low", "high", "tolerance"))
        return Cell("", "", tone(figure), Interval(*places))

    columns = [
        Column("", "", figure_name, "words"),
        *(Column(key, "", partial(amount, key=key)) for key in ("base", "new")),
        Column("change", "", change),
        Column("interval", "", change_interval),
        Column("", "", picture, page_only=True),
        Column("verdict", "", lambda f: Cell(f["verdict"], f["note"] or "", tone(f)), "result"),
    ]
    note = f"The intervals hold all together with {percent(comparison['confidence'])} confidence."
    own = {f["label"]: f["tolerance"] for f in figures if f["tolerance"] != comparison["tolerance"]}
    note += f" The tolerance is {percent(comparison['tolerance'])}"
    note += "".join(f"; for {label}, {percent(share)}" for label, share in own.items()) + "."
    return make_table("Changes from base to new", columns, figures, note)


def repeats(summaries: Sequence[Json]) -> Table:
    columns = [
        Column("", "", figure_name, "words"),
        *(Column(key, "", partial(amount, key=key)) for key in ("mean", "min", "max")),
        Column("spread", "", lambda figure: percent(figure["cv"])),
    ]
    note = "The spread is the standard deviation over the mean."
    return make_table(f"Between {plural(len(summaries), 'repeat')}", columns, spread(summaries), note)


def point_result(point: Json) -> Cell:
    return result_cell(point["met"], point["trusted"])


def _point_columns(sides: Json, points: Sequence[Json], best: bool) -> list[Column]:
    def rate(axis: Json) -> Column:
        title, _, unit = axis["label"].partition(" ")
        return Column(title, unit, lambda point: number(point.get(axis["name"])))

    def cost(point: Json) -> str:
        prices = point["cost"] or {}
        return number(prices.get("per_million_output_tokens") or prices.get("per_million_tokens"))

    streamed = any(point["metrics"].get("ttft_ms") for point in points)
    first, second = ("ttft_ms", "tpot_ms") if streamed else ("e2e_ms", None)
    shown = [(first, "p50", True), (first, "p99", False), *[(second, "p99", not best)] * streamed]
    tokens = "output tokens" if sides["speed"]["name"] == "output_tokens_per_s" else "tokens"
    return [
        Column("set-up", "", itemgetter("name"), "words"),
        Column("best load" if best else "load", "", lambda point: short_load(point["load"])),
        *(rate(sides[axis]) for axis in ("speed", "pace") if sides[axis]["name"]),
        *(
            Column(
                LABELS[metric], f"{stat}, ms", partial(statistic, metric=metric, stat=stat), page_only=wide
            )
            for metric, stat, wide in shown
            if metric
        ),
        Column("cost of 1M", tokens, cost, page_only=not best),
    ]


def best_loads(sides: Json) -> Table:
    nothing: Json = {"load": "none", "metrics": {}, "cost": None}
    points = [
        setup | (nothing if setup["best"] is None else setup["points"][setup["best"]])
        for setup in sides["setups"]
    ]
    columns = _point_columns(sides, points, best=True)
    columns.insert(
        -1, Column("price", "an hour", lambda point: number(point["cost_per_hour"]), page_only=True)
    )
    bounded = any(setup["has_slo"] for setup in sides["setups"])
    title = "The best load of each within its SLO" if bounded else "The best load of each"
    return make_table(title, columns, points)


def all_loads(sides: Json) -> Table:
    points = [point | {"name": setup["name"]} for setup in sides["setups"] for point in setup["points"]]
    columns = [
        *_point_columns(sides, points, best=False),
        Column("failed", "", lambda point: percent(point["error_rate"]), page_only=True),
        Column("frontier", "", lambda point: "yes" if point["frontier"] else ""),
        Column("result", "", point_result, "result"),
    ]
    note = "On the frontier, no other point is better in both rates."
    if left_out := sum(point["left_out_s"] or 0 for point in points):
        note += f" To let the loads settle, {number(left_out)} s at their starts were left out."
    return make_table("Every load", columns, points, note)
