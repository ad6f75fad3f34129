"""What a report opens with: the outcome, the findings, the warnings and the tiles."""

from typing import NamedTuple

from llm_users.errors import Exit
from llm_users.metrics import exit_status
from llm_users.metrics.compare import UNDECIDED
from llm_users.metrics.histogram import Json
from llm_users.metrics.search import search_status
from llm_users.metrics.verdict import distrusted
from llm_users.reports.groups import (
    failure_tone,
    has_any_slo,
    lead_of,
    main_latencies,
    rate_name,
    short_load,
    statistic,
    steps_of,
)
from llm_users.text.safe import one_line
from llm_users.text.wording import LABELS, number, percent, plural

_MOST_FLOW_TILES = 2
_FINDINGS = {"cache_misses": "Cache", "slow_replica": "Replica", "held_back": "Held back"}


class Outcome(NamedTuple):
    word: str
    tone: str


class Tile(NamedTuple):
    label: str
    value: str
    unit: str = ""
    detail: str = ""
    tone: str = ""


def _of_status(status: int) -> Outcome:
    known: dict[int, Outcome] = {Exit.OK: Outcome("OK", "good"), Exit.UNTRUSTED: Outcome("UNTRUSTED", "warn")}
    return known.get(status, Outcome("FAILED", "bad"))


def outcome(summary: Json, search: Json | None = None) -> Outcome:
    """The exit status in a word. It is green only for a whole run whose verdict can be trusted."""
    word, tone = _of_status(search_status(search) if search else exit_status(summary))
    sound = bool(search) or not distrusted(summary)
    if summary["status"] != "complete" and sound:
        return Outcome(summary["status"].upper(), "bad" if tone == "bad" and not search else "warn")
    return Outcome(
        word, tone if sound and (search or {}).get("limit") not in ("tester", "unfinished") else "warn"
    )


def verdict_tone(summary: Json, search: Json | None = None) -> str:
    return outcome(summary, search).tone


def comparison_outcome(comparison: Json) -> Outcome:
    word, tone = _of_status(comparison["exit_status"])
    if comparison["result"] == UNDECIDED and comparison["exit_status"] == Exit.OK:
        return Outcome("UNDECIDED", "warn")
    return Outcome(word, tone if comparison["trusted"] else "warn")


def setups_tone(sides: Json) -> str:
    """Which set-up wins is no pass or fail, so it has a colour only where it is in doubt."""
    return "" if all(point["trusted"] for setup in sides["setups"] for point in setup["points"]) else "warn"


def warnings(summary: Json, search: Json | None) -> list[str]:
    """The tester's own come first, unless the summary has them too."""
    first = search["warnings"] if search else [summary["generator"]["message"]]
    unsaid = [text for text in first if text and not any(text in other for other in summary["warnings"])]
    return [*unsaid, *summary["warnings"]]


def findings(summary: Json) -> list[tuple[str, str]]:
    """Each with a word for its kind."""
    return [
        (_FINDINGS.get(found["kind"], found["kind"].capitalize()), found["text"])
        for found in summary.get("findings", ())
    ]


def attainment_tile(attainment: float | None, required: float, detail: str = "") -> Tile:
    tone = "" if attainment is None else "good" if attainment >= required else "bad"
    return Tile("Within the SLO", percent(attainment), "", f"needs {percent(required)}{detail}", tone)


def _load_tiles(summary: Json, search: Json | None) -> list[Tile]:
    """What a search or a sweep found."""

    def tile(label: str, best: str | None, missed: str | None) -> Tile:
        amount, _, unit = (best or "-").partition(" ")
        detail = f"{short_load(missed)} missed" if missed else "or more"
        return Tile(label, amount, unit, detail if best else "no load passed")

    if search:
        steps = steps_of(summary, search)
        best = next((step["load"] for step in reversed(steps) if step["passed"]), None)
        missed = next((step["load"] for step in steps if not step["passed"]), None)
        return [tile("Capacity", best, missed if search["limit"] == "server" else None)]
    if not summary["sweep"]:
        return []
    best, missed, bend = (
        None if (index := summary["sweep"][key]) is None else summary["stages"][index]["load"]
        for key in ("best", "missed", "bend")
    )
    if has_any_slo(summary) or (missed and not bend):
        return [tile("Best load", best, missed)]
    return [tile("The bend", bend, None)._replace(detail="more load adds little")] if bend else []


def _rate_tile(throughput: Json) -> Tile:
    rates = {"audio_s_per_s": "Audio", "output_tokens_per_s": "Output", "items_per_s": "Throughput"}
    requests = number(throughput["requests_per_s"])
    for key, label in rates.items():
        if throughput.get(key):
            return Tile(label, number(throughput[key]), rate_name(key).split()[-1], f"{requests} requests/s")
    return Tile("Throughput", requests, "requests/s")


def _flow_tile(name: str, flow: Json) -> Tile:
    p50, p99 = (statistic(flow, "flow_ms", stat) for stat in ("p50", "p99"))
    detail = f"{percent(flow['error_rate'])} failed" if flow["error_rate"] else f"p99 {p99} ms"
    return Tile(
        f"{one_line(name, 20)}, median", p50, "ms", detail, "bad" if flow["slo"]["met"] is False else ""
    )


def tiles(summary: Json, search: Json | None) -> list[Tile]:
    return _load_tiles(summary, search) + _group_tiles(lead_of(summary, search).group)


def _group_tiles(group: Json) -> list[Tile]:
    slo, requests = group["slo"], group["requests"]
    tiles = [_flow_tile(name, flow) for name, flow in list(group["flows"].items())[:_MOST_FLOW_TILES]]
    first, second, *rest = main_latencies([group])
    for metric in (first, *(name for name in rest if name == "first_answer_ms"), second):
        if group["metrics"].get(metric):
            p50, p99 = (statistic(group, metric, name) for name in ("p50", "p99"))
            label = "Answer" if metric == "first_answer_ms" else LABELS[metric]
            tiles.append(Tile(f"{label}, median", p50, "ms", f"p99 {p99} ms"))
    tiles.append(_rate_tile(group["throughput"]))
    if group["throughput"].get("items_per_s") and not group["throughput"]["output_tokens_per_s"]:
        tiles.append(Tile("Input", number(group["throughput"]["input_tokens_per_s"]), "tokens/s"))
    cached, ideal = group["tokens"]["cached_share"], group["tokens"]["ideal_cached_share"]
    if ideal and cached is not None:
        tiles.append(Tile("Input cached", percent(cached), "", f"ideal {percent(ideal)}"))
    if slo["required_attainment"] is not None:
        detail = f"; {slo['unjudged']:,} unjudged" if slo["unjudged"] else ""
        tiles.append(attainment_tile(slo["attainment"], slo["required_attainment"], detail))
    lost = requests["failed"] + requests["dropped"] + requests["hung"]
    detail = f"{lost:,} of {plural(requests['sent'] + requests['dropped'], 'request')}"
    label = "Failed or hung" if requests["hung"] else "Failed"
    tiles.append(Tile(label, percent(group["error_rate"]), "", detail, failure_tone(group)))
    cost = group["cost"] or {}
    for key, what in (("per_million_output_tokens", "output tokens"), ("per_million_tokens", "tokens")):
        if cost.get(key) is not None:
            return [*tiles, Tile("Cost of 1M", number(cost[key]), "", what)]
    return tiles
