"""What a report opens with: the badge, the findings, the warnings and the tiles."""

from typing import NamedTuple

from llm_users.datatypes.figures import FIGURES, label_of
from llm_users.errors import Exit
from llm_users.metrics.answers.changes import UNDECIDED
from llm_users.metrics.answers.compare import Comparison
from llm_users.metrics.answers.cost import COST_UNIT
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.answers.sweep import rising
from llm_users.metrics.checks import Kind
from llm_users.metrics.judge.served import overloaded
from llm_users.metrics.judge.verdict import limit_of, other_misses
from llm_users.metrics.summary import FlowGroup, Group, Summary, Throughput, Window
from llm_users.metrics.tally.warnings import about_lateness
from llm_users.reports.text.groups import (
    failure_tone,
    lead_of,
    main_latencies,
    requests_missed,
    short_load,
    statistic_cell,
    statistic_text,
)
from llm_users.reports.text.percentiles import tail
from llm_users.reports.text.plan import plan_lines
from llm_users.text.safe import one_line
from llm_users.text.wording import load_of, number, percent, plural

_MOST_FLOW_TILES = 2


class Badge(NamedTuple):
    word: str
    tone: str


class Tile(NamedTuple):
    label: str
    value: str
    unit: str = ""
    detail: str = ""
    tone: str = ""


def _of_status(status: int) -> Badge:
    known: dict[int, Badge] = {Exit.OK: Badge("OK", "good"), Exit.UNTRUSTED: Badge("UNTRUSTED", "warn")}
    return known.get(status, Badge("FAILED", "bad"))


def badge(summary: Summary, search: SearchResult | None = None) -> Badge:
    """The exit status in a word. It is green only for a whole run whose verdict can be trusted."""
    word, tone = _of_status(search.exit_status if search else summary.outcome.status)
    if summary.refusal:
        return Badge("REFUSED", "bad")
    if not search and summary.outcome.tester_faults:
        return Badge(word, "warn")
    if summary.status != "complete":
        return Badge(summary.status.upper(), "bad" if tone == "bad" and not search else "warn")
    if not search and summary.sweep and summary.sweep.best is not None and limit_of(summary):
        return Badge("LIMIT", "")  # A sweep is run to find it.
    return Badge(word, "warn" if search and search.limit in ("tester", "unfinished") else tone)


def comparison_badge(comparison: Comparison) -> Badge:
    word, tone = _of_status(comparison.exit_status)
    if comparison.result == UNDECIDED and comparison.exit_status == Exit.OK:
        return Badge("UNDECIDED", "warn")
    return Badge(word, tone if comparison.trusted else "warn")


def setups_tone(sides: SideBySide) -> str:
    """Which set-up wins is no pass or fail, so it has a colour only where it is in doubt."""
    return "" if all(point.trusted for point in sides.points) else "warn"


def misses(summary: Summary, search: SearchResult | None) -> list[str]:
    """The failed checks that the verdict does not give. A search's steps are meant to miss."""
    return [] if search or summary.refusal else other_misses(summary)


def warnings(summary: Summary, search: SearchResult | None) -> list[str]:
    """The tester's message comes first where it is the verdict, and so no warning."""
    if search:
        # It tells of lateness itself, in the steps that decided it.
        of_all_steps = set(about_lateness(summary))
        return [*search.warnings, *(each for each in summary.warnings if each not in of_all_steps)]
    message = summary.generator.message
    return [message, *summary.warnings] if message and summary.outcome.untrusted else summary.warnings


def notes(summary: Summary, search: SearchResult | None = None) -> list[tuple[str, str]]:
    """What follows the verdict, each with a heading: a search's plan, and the findings."""
    plan = plan_lines(summary, search) if search else []
    return [*plan, *((finding.heading, finding.text) for finding in summary.findings)]


def attainment_tile(attainment: float | None, required: float, met: bool, detail: str = "") -> Tile:
    tone = "" if attainment is None else "good" if met else "bad"
    return Tile("Within the SLO", percent(attainment), "", f"needs {percent(required)}{detail}", tone)


def _load_tile(label: str, load: str | None, detail: str) -> Tile:
    amount, _, unit = (load or "-").partition(" ")
    return Tile(label, amount, unit, detail)


def _search_tiles(search: SearchResult) -> list[Tile]:
    capacity, plan = search.capacity, search.plan
    if search.best is None:
        return [_load_tile("Capacity", None, "no load was confirmed")]
    if search.limit in ("max", "tester"):
        detail = "or more"
    elif capacity.interval and search.limit in ("server", "bend"):
        detail = "true: " + " to ".join(dict.fromkeys(f"{end:,.5g}" for end in capacity.interval))
    else:
        detail = f"{capacity.high:,.5g} missed" if capacity.high else ""
    label = "The bend" if search.limit == "bend" else "Capacity"
    found = [_load_tile(label, search.steps[search.best].load, detail)]
    if plan:
        found.append(
            Tile("Replicas", f"{plan.replicas:,}", "", f"for {short_load(load_of(capacity.over, plan.peak))}")
        )
    return found


def _sweep_tiles(summary: Summary) -> list[Tile]:
    if not (sweep := summary.sweep):
        return []
    best, missed, bend = (
        None if at is None else summary.stages[at] for at in (sweep.best, sweep.missed, sweep.bend)
    )
    if summary.has_slo or (missed and not bend):
        detail = f"{short_load(missed.load)} missed" if missed else "or more"
        none = "no stage passed by itself" if summary.outcome.passed else "no load passed"
        return [_load_tile("Best load", best.load if best else None, detail if best else none)]
    if not bend:
        return []
    # It lies on one side of that stage: below it if the server could not keep that load up.
    loads = [short_load(stage.load) for stage in rising(summary.stages)]
    at = loads.index(short_load(bend.load)) - overloaded(bend)
    return [
        _load_tile(
            "The bend", bend.load, f"between {loads[at]} and {loads[at + 1]}" if at >= 0 else "or less"
        )
    ]


def _rate_tile(throughput: Throughput) -> Tile:
    rates = {"audio_s_per_s": "Audio", "output_tokens_per_s": "Output", "items_per_s": "Throughput"}
    requests = number(throughput.requests_per_s)
    for name, label in rates.items():
        if rate := throughput.of(name):
            return Tile(label, number(rate), FIGURES[name].unit, f"{requests} requests/s")
    return Tile("Throughput", requests, "requests/s")


def _tail(group: Group | FlowGroup, figure: str) -> str:
    name, cell = tail(group, figure)
    return f"{name} {cell.text}" + " ms" * cell.text[0].isdigit()


def _flow_tile(name: str, flow: FlowGroup) -> Tile:
    p50 = statistic_text(flow.metrics["flow_ms"], "flow_ms", "p50")
    detail = f"{percent(flow.error_rate)} failed" if flow.error_rate else _tail(flow, "flow_ms")
    return Tile(f"{one_line(name, 20)}, median", p50, "ms", detail, "bad" if flow.outcome.slo_misses else "")


def tiles(summary: Summary, search: SearchResult | None) -> list[Tile]:
    return (_search_tiles(search) if search else _sweep_tiles(summary)) + _group_tiles(
        lead_of(summary, search).group
    )


def _group_tiles(group: Window) -> list[Tile]:
    slo, requests, throughput = group.slo, group.requests, group.throughput
    tiles = [_flow_tile(name, flow) for name, flow in list(group.flows.items())[:_MOST_FLOW_TILES]]
    first, second, *rest = main_latencies([group])
    for figure in (first, *(name for name in rest if name == "first_answer_ms"), second):
        if group.metrics.get(figure):
            p50 = statistic_cell(group, figure, "p50").text
            label = "Answer" if figure == "first_answer_ms" else label_of(figure)
            tiles.append(Tile(f"{label}, median", p50, "ms", _tail(group, figure)))
    tiles.append(_rate_tile(throughput))
    if throughput.items_per_s and not throughput.output_tokens_per_s:
        tiles.append(Tile("Input", number(throughput.input_tokens_per_s), "tokens/s"))
    cached, ideal = group.tokens.cached_share, group.tokens.ideal_cached_share
    if ideal and cached is not None:
        tiles.append(Tile("Input cached", percent(cached), "", f"ideal {percent(ideal)}"))
    if slo.required_attainment is not None:
        detail, met = (
            f"; {slo.unjudged:,} unjudged" if slo.unjudged else "",
            not requests_missed(group, Kind.ATTAINMENT),
        )
        tiles.append(attainment_tile(slo.attainment, slo.required_attainment, met, detail))
    detail = f"{requests.failures:,} of {plural(requests.begun + requests.dropped, 'request')}"
    label = "Failed or hung" if requests.hung else "Failed"
    tiles.append(Tile(label, percent(group.error_rate), "", detail, failure_tone(group)))
    if group.cost and group.cost.per_million_output_tokens is not None:
        tiles.append(
            Tile(
                "Cost of 1M", number(group.cost.per_million_output_tokens), "", f"output tokens, {COST_UNIT}"
            )
        )
    elif group.cost and group.cost.per_million_tokens is not None:
        tiles.append(Tile("Cost of 1M", number(group.cost.per_million_tokens), "", f"tokens, {COST_UNIT}"))
    return tiles
