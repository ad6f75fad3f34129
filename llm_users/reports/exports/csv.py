"""CSV. What was not measured is blank, and text from servers and users stays text."""

import csv
import io
from collections.abc import Sequence

from msgspec.structs import asdict

from llm_users.metrics.answers.loads import Point, Setup
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.stats.quantiles import PERCENTILES
from llm_users.metrics.summary import Cost, FlowGroup, Group, Metrics, ServerView, Stats, Summary
from llm_users.text.safe import one_line

_LONGEST = 2000

_Row = dict[str, str | float | None]


def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    line = one_line(text, _LONGEST)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def _csv(rows: Sequence[_Row]) -> str:
    text = io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    # Quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside a name.
    writer = csv.DictWriter(text, columns, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in rows:
        writer.writerow({key: _as_text(cell) if isinstance(cell, str) else cell for key, cell in row.items()})
    return text.getvalue()


def _statistics(metrics: Metrics, names: Sequence[str] = Stats.__struct_fields__) -> _Row:
    return {
        f"{figure}_{name}": stats.of(name) if stats else None
        for figure, stats in metrics.items()
        for name in names
    }


def _group_row(group: Group) -> _Row:
    return {
        **{name: count for name, count in asdict(group.requests).items() if name != "superseded"},
        "error_rate": group.error_rate,
        **group.throughput.rates(),
        "attainment": group.slo.attainment,
        "goodput_per_s": group.slo.goodput_per_s,
        **_statistics(group.metrics),
        "unjudged": group.slo.unjudged,
        "met": group.slo.met,
        "cached_share": group.tokens.cached_share,
        "ideal_cached_share": group.tokens.ideal_cached_share,
        "canary_share": group.canary.share if group.canary else None,
        "superseded": group.requests.superseded,
    }


def _server_row(view: ServerView) -> _Row:
    """Only what the server said, so that a run without its metrics has no such columns."""
    return {f"server_{name}": value for name, value in asdict(view).items() if value is not None}


def _flow_row(flow: FlowGroup) -> _Row:
    return {
        "sent": flow.sent,
        "ok": flow.ok,
        "failed": flow.failed,
        "cut_off": flow.cut_off,
        "hung": flow.hung,
        "error_rate": flow.error_rate,
        "flows_per_s": flow.flows_per_s,
        "attainment": flow.slo.attainment,
        "met": flow.slo.met,
        **_statistics(flow.metrics),
    }


def summary_csv(summary: Summary) -> str:
    """A row for the run and for each of its groups and flows."""
    rows = [
        ("run", summary.load, _group_row(summary) | _server_row(summary.server)),
        *(("stage", stage.load, _group_row(stage) | _server_row(stage.server)) for stage in summary.stages),
        *(("scenario", name, _group_row(scenario)) for name, scenario in summary.scenarios.items()),
        *(
            ("scenario in stage", f"{name}, {stage.index + 1}: {stage.load}", _group_row(scenario))
            for stage in summary.stages
            for name, scenario in stage.scenarios.items()
        ),
        *(("turn", str(turn.turn), _group_row(turn)) for turn in summary.turns),
        *(("url", url, _group_row(group)) for url, group in summary.urls.items() if len(summary.urls) > 1),
        *(("flow", name, _flow_row(flow)) for name, flow in summary.flows.items()),
    ]
    return _csv([{"group": kind, "name": name, **row} for kind, name, row in rows])


def _point_row(setup: Setup, point: Point) -> _Row:
    rates, best = point.throughput, point is setup.best_point
    capacity = setup.capacity._asdict() if setup.capacity and best else {}
    cost = asdict(point.cost) if point.cost else dict.fromkeys(Cost.__struct_fields__)
    return {
        "load": point.load,
        "users": point.users,
        "rate": point.rate,
        "output_tokens_per_s": rates.output_tokens_per_s,
        "input_tokens_per_s": rates.input_tokens_per_s,
        "requests_per_s": rates.requests_per_s,
        **({"items_per_s": rates.items_per_s} if rates.items_per_s else {}),
        "user_tokens_per_s": point.user_tokens_per_s,
        "error_rate": point.error_rate,
        "attainment": point.attainment,
        "met": point.met,
        "trusted": point.trusted,
        "frontier": point.frontier,
        "left_out_s": point.left_out_s,
        "best": best,
        **{f"cost_{key}": value for key, value in cost.items()},
        **_statistics(point.metrics, list(PERCENTILES)),
        **{name.replace(".", "_", 1): value for name, value in point.bounded.items()},
        "cached_share": point.cached_share,
        **{f"capacity_{end}": value for end, value in capacity.items()},
    }


def setups_csv(sides: SideBySide) -> str:
    """A row for each load of each set-up."""
    return _csv(
        [
            {
                "label": setup.name,
                "repeats": setup.repeats,
                **_point_row(setup, point),
                "leader": index in sides.leaders,
            }
            for index, setup in enumerate(sides.setups)
            for point in setup.points
        ]
    )
