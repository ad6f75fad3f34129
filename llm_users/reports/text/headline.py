"""What a report opens with: the badge, the findings, the warnings and the tiles."""

from typing import NamedTuple

from llm_users.datatypes.figures import FIGURES, label_of
from llm_users.errors import Exit
from llm_users.metrics.answers.changes import UNDECIDED
from llm_users.metrics.answers.compare import Comparison
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.checks import Kind
from llm_users.metrics.judge.verdict import limit_of, other_misses
from llm_users.metrics.summary import FlowGroup, Summary, Throughput, Window
from llm_users.reports.text.groups import (
    failure_tone,
    lead_of,
    main_latencies,
    requests_missed,
    short_load,
    statistic_cell,
    statistic_text,
    steps_of,
)
from llm_users.text.safe import one_line
from llm_users.text.wording import number, percent, plural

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
    return [] if search else other_misses(summary)


def warnings(summary: Summary, search: SearchResult | None) -> list[str]:
    """A search's own come first. So does the tester's message where it is the verdict, and so no warning."""
    if search:
        return [*search.warnings, *summary.warnings]
    message = summary.generator.message
    return [message, *summary.warnings] if message and summary.outcome.untrusted else summary.warnings


def findings(summary: Summary) -> list[tuple[str, str]]:
    """Each with a word for its kind."""
    return [(finding.heading, finding.text) for finding in summary.findings]


def attainment_tile(attainment: float | None, required: float, met: bool, detail: str = "") -> Tile:
    tone = "" if attainment is None else "good" if met else "bad"
    return Tile("Within the SLO", percent(attainment), "", f"needs {percent(required)}{detail}", tone)


def _load_tiles(summary: Summary, search: SearchResult | None) -> list[Tile]:
    """What a search or a sweep found."""

    def tile(label: str, best: str | None, missed: str | None) -> Tile:
        amount, _, unit = (best or "-").partition(" ")
        detail = f"{short_load(missed)} missed" if missed else "or more"
        none = "no stage passed by itself" if summary.outcome.passed and not search else "no load passed"
        return Tile(label, amount, unit, detail if best else none)

    if search:
        steps = steps_of(summary, search)
        best = next((step.load for step in reversed(steps) if step.outcome.passed), None)
        missed = next((step.load for step in steps if not step.outcome.passed), None)
        return [tile("Capacity", best, missed if search.limit == "server" else None)]
    if not (sweep := summary.sweep):
        return []
    best, missed, bend = (
        None if at is None else summary.stages[at].load for at in (sweep.best, sweep.missed, sweep.bend)
    )
    if summary.has_slo or (missed and not bend):
        return [tile("Best load", best, missed)]
    return [tile("The bend", bend, None)._replace(detail="more load adds little")] if bend else []


def _rate_tile(throughput: Throughput) -> Tile:
    rates = {"audio_s_per_s": "Audio", "output_tokens_per_s": "Output", "items_per_s": "Throughput"}
    requests = number(throughput.requests_per_s)
    for name, label in rates.items():
        if rate := throughput.of(name):
            return Tile(label, number(rate), FIGURES[name].unit, f"{requests} requests/s")
    return Tile("Throughput", requests, "requests/s")


def _flow_tile(name: str, flow: FlowGroup) -> Tile:
    p50, p99 = (statistic_text(flow.metrics["flow_ms"], "flow_ms", each) for each in ("p50", "p99"))
    detail = f"{percent(flow.error_rate)} failed" if flow.error_rate else f"p99 {p99} ms"
    return Tile(f"{one_line(name, 20)}, median", p50, "ms", detail, "bad" if flow.outcome.slo_misses else "")


def tiles(summary: Summary, search: SearchResult | None) -> list[Tile]:
    return _load_tiles(summary, search) + _group_tiles(lead_of(summary, search).group)


def _group_tiles(group: Window) -> list[Tile]:
    slo, requests, throughput = group.slo, group.requests, group.throughput
    tiles = [_flow_tile(name, flow) for name, flow in list(group.flows.items())[:_MOST_FLOW_TILES]]
    first, second, *rest = main_latencies([group])
    for figure in (first, *(name for name in rest if name == "first_answer_ms"), second):
        if group.metrics.get(figure):
            p50, p99 = (statistic_cell(group, figure, each).text for each in ("p50", "p99"))
            label = "Answer" if figure == "first_answer_ms" else label_of(figure)
            tiles.append(Tile(f"{label}, median", p50, "ms", f"p99 {p99} ms"))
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
    detail = f"{requests.failures:,} of {plural(requests.sent + requests.dropped, 'request')}"
    label = "Failed or hung" if requests.hung else "Failed"
    tiles.append(Tile(label, percent(group.error_rate), "", detail, failure_tone(group)))
    if group.cost and group.cost.per_million_output_tokens is not None:
        tiles.append(Tile("Cost of 1M", number(group.cost.per_million_output_tokens), "", "output tokens"))
    elif group.cost and group.cost.per_million_tokens is not None:
        tiles.append(Tile("Cost of 1M", number(group.cost.per_million_tokens), "", "tokens"))
    return tiles
