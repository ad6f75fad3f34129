"""Did it get slower, beyond noise?

The intervals are widened for the number of figures looked at (Bonferroni), so that the chance of any false
alarm stays within the confidence level.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from llm_users.errors import Exit, InputError
from llm_users.metrics import changes
from llm_users.metrics.changes import (
    BETTER,
    CUT_OFF_RATE,
    ERROR_RATE,
    SAME,
    SILENT_SHARE,
    UNDECIDED,
    WORSE,
    Sides,
    value_of,
)
from llm_users.metrics.differences import (
    Result,
    caveats,
    differing_settings,
    differing_work,
    lighter_work,
    uncorrected,
)
from llm_users.metrics.histogram import Json, tidy
from llm_users.metrics.significance import CONFIDENCE
from llm_users.metrics.tally import FORMAT
from llm_users.metrics.verdict import why_untrusted
from llm_users.text.wording import LABELS, percent, sentence

__all__ = ["BETTER", "SAME", "UNDECIDED", "WORSE", "Result", "compare"]

_LATENCIES = ("ttft_ms", "first_answer_ms", "tpot_ms", "ms_per_output_token", "e2e_ms", "flow_ms")
_SPEEDS = {"output_tokens_per_s": "tokens/s", "requests_per_s": "requests/s"}
_SHARES = (ERROR_RATE, CUT_OFF_RATE, SILENT_SHARE)
_FIGURES = (
    *(f"{metric}.{stat}" for metric in _LATENCIES for stat in ("p50", "p90", "p99")),
    *("itl_ms.p99", *_SPEEDS, *_SHARES),
)
_MEDIAN_WEIGHT = 4
"""Medians are the best evidence, so they get more of the allowed chance of a false alarm."""
_MOST_NAMED = 4


def _names(groups: Sequence[Json]) -> list[str]:
    """The figures that either side has, without those that would say the same twice."""
    there = {name for group in groups for name, stats in group["metrics"].items() if stats}
    there |= {ERROR_RATE, *(name for name in _SHARES for group in groups if value_of(group, name))}
    if "tpot_ms" in there:
        there.discard("ms_per_output_token")
    answers = [(value_of(g, "first_answer_ms.mean"), value_of(g, "ttft_ms.mean")) for g in groups]
    if all(answer in (ttft, None) for answer, ttft in answers):  # There was no reasoning.
        there.discard("first_answer_ms")
    if "throughput" in groups[0]:
        generates = any(value_of(group, "output_tokens_per_s") is not None for group in groups)
        there.add("output_tokens_per_s" if generates else "requests_per_s")
    return [name for name in _FIGURES if name.partition(".")[0] in there]


def _figure(name: str, stage: str | None, flow: str | None, sides: Sides, tolerance: float) -> Json:
    def centre(groups: Sequence[Json]) -> float | None:
        values = [value for group in groups if (value := value_of(group, name)) is not None]
        if values and all(values) and name not in _SHARES:
            return tidy(math.exp(fmean(map(math.log, values))))
        return tidy(fmean(values)) if values else None

    metric, _, stat = name.partition(".")
    return {
        "name": name,
        "label": f"{LABELS[metric]} {stat}".strip() + (f" ({flow})" if flow else ""),
        "unit": "ms" if stat else _SPEEDS.get(name, "share"),
        "stage": stage,
        "base": centre(sides[0]),
        "new": centre(sides[1]),
        **dict.fromkeys(("change", "low", "high", "note")),
        "tolerance": tolerance,
        "relative": name not in _SHARES,
        "higher_is_better": name in _SPEEDS,
        "required": stat == "p50",
        "verdict": UNDECIDED,
    }


def _pairings(base: Sequence[Result], new: Sequence[Result]) -> list[tuple[str | None, Sides]]:
    """Runs with the same stages are compared stage by stage: over a whole sweep, the load is the noise."""
    plans = {
        tuple((s["users"], s["rate"], s["to"]) for s in result.summary["stages"]) for result in (*base, *new)
    }
    loads = [stage["load"] for stage in base[0].summary["stages"]] if len(plans) == 1 else []
    pairings: list[tuple[str | None, Sides]] = []
    for index, load in enumerate(loads if len(loads) > 1 else ()):
        sides = [[result.summary["stages"][index] for result in results] for results in (base, new)]
        if any(stage["requests"]["sent"] for stages in sides for stage in stages):
            pairings.append((load if loads.count(load) == 1 else f"{load} (stage {index})", sides))
    return pairings or [(None, [[result.summary for result in results] for results in (base, new)])]


def _on_time(group: Json, case: str) -> Json:
    """The group as it would have been with the tester on time. Its intervals keep their relative size."""
    if not (on_time := (group["generator"].get("on_time") or {}).get(case)):
        return group
    moved = group | {key: group[key] | on_time[key] for key in ("metrics", "tails")}
    scales = {
        name: (value_of(moved, name) or 0) / (value_of(group, name) or 1)
        for name in group["intervals"]
        if "." in name
    }
    found = {
        name: each | {"stderr": each["stderr"] * scales.get(name, 1)}
        for name, each in group["intervals"].items()
    }
    return moved | {"intervals": found}


def _judged(
    pairings: list[tuple[str | None, Sides]], tolerances: Mapping[str, float], old: bool
) -> list[Json]:
    work = []
    for stage, sides in pairings:
        groups = [*sides[0], *sides[1]]
        flows = [
            name for name in groups[0].get("flows", ()) if all(name in g.get("flows", ()) for g in groups)
        ]
        of_flows = [(flow, [[group["flows"][flow] for group in side] for side in sides]) for flow in flows]
        for flow, pair in ((None, sides), *of_flows):
            names = [n for n in _names([*pair[0], *pair[1]]) if not (old and n.startswith("first_answer_ms"))]
            work += [(_figure(name, stage, flow, pair, tolerances[name]), pair) for name in names]
    weights = [_MEDIAN_WEIGHT if figure["required"] else 1 for figure, _ in work]
    looks = sum(
        weight
        for weight, (figure, sides) in zip(weights, work, strict=True)
        if figure["name"] == ERROR_RATE or (figure["relative"] and changes.estimate_of(figure["name"], sides))
    )
    for weight, (figure, sides) in zip(weights, work, strict=True):
        confidence = 1 - (1 - CONFIDENCE) * weight / looks
        if figure["relative"]:
            changes.judge_ratio(figure, sides, confidence)
        elif figure["name"] == ERROR_RATE:
            changes.judge_errors(figure, sides, confidence)
        elif figure["name"] == CUT_OFF_RATE:
            changes.judge_cut_offs(figure, sides)
        else:
            changes.judge_silence(figure)
    figures = [figure for figure, _ in work]
    if not any(figure["required"] for figure in figures):  # Neither side has a success to compare.
        figures[0]["required"] = True
    return figures


def _result(figures: list[Json]) -> str:
    verdicts = {each["verdict"] for each in figures if each["required"] or each["verdict"] != UNDECIDED}
    return next(verdict for verdict in (WORSE, UNDECIDED, BETTER, SAME) if verdict in verdicts)


def _tolerances(default: float, given: Mapping[str, float]) -> dict[str, float]:
    """A figure's own tolerance wins over its metric's, and that over the default."""
    metrics = dict.fromkeys(name.partition(".")[0] for name in _FIGURES)
    if unknown := [name for name in given if name not in _FIGURES and name not in metrics]:
        raise InputError(
            f"--tolerance names {unknown[0]!r}, which is not compared. Use one of {', '.join(metrics)}; "
            "a latency may have .p50, .p90 or .p99 after it (itl_ms only .p99)."
        )
    return {name: given.get(name, given.get(name.partition(".")[0], default)) for name in _FIGURES}


def _listed(figures: Sequence[Json], *, amounts: bool = True) -> str:
    def described(figure: Json) -> str:
        text = figure["label"] + (f" at {figure['stage']}" if figure["stage"] else "")
        if amounts and figure["relative"]:
            text += f" {figure['change']:+.1%}"
        elif amounts:
            text += f" {percent(figure['base'])} to {percent(figure['new'])}"
        return str(text + (f" ({figure['note']})" if figure["note"] else ""))

    ranked = sorted(figures, key=lambda figure: (figure["relative"], not figure["required"]))
    more = f" and {len(ranked) - _MOST_NAMED} more" if len(ranked) > _MOST_NAMED else ""
    return ", ".join(map(described, ranked[:_MOST_NAMED])) + more


def _finding(result: str, figures: list[Json], tolerance: float) -> str:
    own = any(figure["tolerance"] != tolerance for figure in figures)
    limit = "the tolerances" if own else f"the tolerance of {percent(tolerance)}"
    if result in (WORSE, BETTER):
        return f"it got {result}: {_listed([figure for figure in figures if figure['verdict'] == result])}"
    if result == UNDECIDED:
        return f"there is too little data to rule out a regression beyond {limit}"
    unknown = sum(figure["verdict"] == UNDECIDED for figure in figures)
    though = f", though {unknown} of the {len(figures)} figures had too little data" if unknown else ""
    return f"no regression beyond {limit} was found{though}"


def _warnings(base: Sequence[Result], new: Sequence[Result], figures: list[Json]) -> Iterator[str]:
    results = [*base, *new]
    if keys := differing_settings(results, with_load=True):
        yield f"The workloads differ in {', '.join(keys)}, so a change may not be the server's."
    elif len(loads := list(dict.fromkeys(result.summary["load"] for result in results))) > 1:
        yield f"The workloads differ in their load ({'; '.join(loads)}), so a change may not be the server's."
    yield from differing_work([("the base", base), ("the new", new)])
    for result in results:
        yield from caveats(result)
    if _result(figures) == UNDECIDED:
        undecided = [figure for figure in figures if figure["verdict"] == UNDECIDED and figure["required"]]
        yield f"Too little data for {_listed(undecided, amounts=False)}. Run for longer, or give repeats."


def _excuse_lateness(figures: list[Json], on_time: list[list[Json]]) -> None:
    """A few late requests leave a run trusted, but can make its tail. That is not the server's."""
    for figure, *others in zip(figures, *on_time, strict=True):
        if figure["verdict"] == WORSE and any(other["verdict"] != WORSE for other in others):
            figure |= {"verdict": UNDECIDED, "note": "this may be the tester's lateness"}


def compare(
    base: Sequence[Result],
    new: Sequence[Result],
    *,
    tolerance: float = 0.05,
    tolerances: Mapping[str, float] | None = None,
    strict: bool = False,
    allow_untrusted: bool = False,
) -> Json:
    limits, pairings, results = _tolerances(tolerance, tolerances or {}), _pairings(base, new), [*base, *new]
    older = {each.name: words for each in results if (words := uncorrected(each.summary))}
    figures = _judged(pairings, limits, bool(older))
    generators = [group["generator"] for _, sides in pairings for side in sides for group in side]
    on_time = [
        _judged(
            [(stage, [[_on_time(g, case) for g in side] for side in sides]) for stage, sides in pairings],
            limits,
            bool(older),
        )
        for case in (("least", "most") if any(each.get("on_time") for each in generators) else ())
    ]
    doubted = [
        (each.name, each.summary["generator"]) for each in results if not each.summary["generator"]["trusted"]
    ]
    if not doubted:
        _excuse_lateness(figures, on_time)
    result = _result(figures)
    passes = {result, *map(_result, on_time)} <= {SAME, BETTER}
    same = passes or all(_result(each) == result for each in on_time)
    holds = bool(doubted) and same and all(generator.get("delivered") for _, generator in doubted)

    finding = _finding(result, figures, tolerance)
    status = Exit.FELL_SHORT if result == WORSE or (result == UNDECIDED and strict) else Exit.OK
    if result != WORSE and (lighter := lighter_work(base, new)):
        result, status = UNDECIDED, Exit.FELL_SHORT if strict else Exit.OK
        finding = f"a regression cannot be ruled out, as the new run did much less work: {lighter}"
    if doubted and not holds:
        name, generator = min(doubted, key=lambda each: bool(each[1].get("delivered")))
        why = why_untrusted(generator) if "delivered" in generator else "the tester could not keep up"
        finding += f", but {name} is not to be trusted: {why}"
        status = status if allow_untrusted else Exit.UNTRUSTED
    return {
        "format": FORMAT,
        "result": result,
        "verdict": sentence(finding),
        "trusted": not doubted,
        "verdict_holds": holds,
        "tolerance": tolerance,
        "confidence": CONFIDENCE,
        "strict": strict,
        "exit_status": int(status),
        "warnings": list(_warnings(base, new, figures)),
        "uncorrected": older,
        "base": [each.name for each in base],
        "new": [each.name for each in new],
        "figures": figures,
    }
