"""What tables and charts both ask of a summary and its groups: which figures apply, and which load leads."""

from collections.abc import Container, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from llm_users.metrics.histogram import Json
from llm_users.metrics.sweep import overloaded, passed
from llm_users.reports.table import NOTHING, Cell
from llm_users.text.wording import LABELS, number

LATENCIES = ("ttft_ms", "first_answer_ms", "tpot_ms", "itl_ms", "e2e_ms", "ms_per_output_token")


class Lead(NamedTuple):
    """The figures that a report leads with, and in words what they are of, where that is not plain."""

    group: Json
    scope: str = ""


def steps_of(summary: Json, search: Json | None) -> list[Json]:
    """The stages; of a search, those that were steps, in rising load and with the search's judgement."""
    stages: list[Json] = summary["stages"]
    if not search:
        return stages
    steps = sorted((step for step in search["steps"] if step["index"] < len(stages)), key=itemgetter("value"))
    return [stages[step["index"]] | {key: step[key] for key in ("passed", "reason")} for step in steps]


def lead_of(summary: Json, search: Json | None) -> Lead:
    """A sweep or a search is read at one load: the best that met the SLO, or without an SLO the bend."""
    stages, sweep, index = summary["stages"], summary["sweep"], None
    if search:
        index = search["steps"][search["best"] or 0]["index"] if search["steps"] else None
    elif sweep:
        order = ("best", "missed") if has_any_slo(summary) else ("bend", "best", "missed")
        index = next((sweep[key] for key in order if sweep[key] is not None), None)
    if index is not None and index < len(stages):
        return Lead(stages[index], f"at {stages[index]['load']}")
    # Figures pooled over several loads vary by design, so an interval around them would mean nothing.
    return Lead(summary | {"intervals": {}}, "of all stages together") if len(stages) > 1 else Lead(summary)


def shown_latencies(figures: Mapping[str, Any], bounded: Container[str] = ()) -> list[str]:
    """The first answer matters only after reasoning, and e2e per token only where nothing is streamed."""
    hidden = ["ms_per_output_token"] if figures.get("ttft_ms") else []
    if figures.get("first_answer_ms") == figures.get("ttft_ms") and "first_answer_ms" not in bounded:
        hidden.append("first_answer_ms")
    return [name for name in LATENCIES if figures.get(name) and name not in hidden]


def main_latencies(groups: Sequence[Json]) -> list[str]:
    """Those that a table of groups has room for, the most telling first."""
    shown = {name for group in groups for name in shown_latencies(group["metrics"])}
    if "ttft_ms" not in shown:
        return ["e2e_ms", "ms_per_output_token"]
    return ["ttft_ms", "tpot_ms", *shown & {"first_answer_ms"}, "e2e_ms"]


def statistic(group: Json, metric: str, stat: str) -> str:
    stats = group["metrics"].get(metric)
    mark = "*" if stat in group.get("few_samples", {}).get(metric, ()) else ""
    if not stats:
        return NOTHING
    whole_ms = metric.endswith("_ms") and stats[stat] in range(1, 100)  # 5.00 among other times, not 5.
    return (f"{stats[stat]:#.3g}" if whole_ms else number(stats[stat])) + mark


def short_load(load: str) -> str:
    return load.replace(" requests/s", "/s")


def rate_name(key: str) -> str:
    return key.removesuffix("_per_s").replace("audio_s", "audio seconds").replace("_", " ") + "/s"


def bound_name(bound: Json) -> str:
    whose = f" of {bound['scenario']}" if bound.get("scenario") else ""
    return f"{LABELS[bound['metric']]} p{bound['percent']:g}{whose}"


def has_slo(group: Json) -> bool:
    return bool(group["slo"]["bounds"] or group["slo"]["percentiles"])


def has_any_slo(summary: Json) -> bool:
    return any(map(has_slo, (summary, *summary["scenarios"].values(), *summary["flows"].values())))


def failure_tone(group: Json) -> str:
    if not group["error_rate"]:
        return ""
    return "bad" if group["error_rate"] > group["slo"]["max_error_rate"] else "warn"


def result_cell(met: bool | None, trusted: bool = True, why: str = "") -> Cell:
    """`met` is None where it cannot be told."""
    if met:
        return Cell("met", "" if trusted else "the tester was late", "good")
    if met is None and not trusted:
        return Cell("untrusted", "the tester was the limit", "warn")
    return Cell("undecided", why, "warn") if met is None else Cell("missed", why, "bad")


def result_of(group: Json) -> Cell:
    """Whether a stage or a search's step passed, or any other group met its conditions, and why not."""
    slo, why = group["slo"], group.get("reason") or "; ".join(group["slo"]["reasons"])
    if slo["met"] is None and not why:
        return Cell(NOTHING)
    if "generator" not in group:
        return result_cell(None if slo["undecided"] else slo["met"], why=why)
    met = passed(group)
    if "passed" in group and (group["passed"] or met is not None):  # A search has further conditions.
        met = group["passed"]
    why = why or ("the queue kept growing" if overloaded(group, group["queue"]) else "")
    return result_cell(met, group["generator"]["trusted"], why)
