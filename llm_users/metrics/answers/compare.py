"""Did it get slower, beyond noise?

The intervals are widened for the number of figures looked at (Bonferroni), so that the chance of any false
alarm stays within the confidence level.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from llm_users.datatypes.figures import FIGURES, label_of, names_of
from llm_users.errors import InputError
from llm_users.metrics.answers import changes
from llm_users.metrics.answers.changes import (
    BETTER,
    CUT_OFF_RATE,
    ERROR_RATE,
    SAME,
    UNDECIDED,
    WORSE,
    Change,
    Compared,
    Sides,
    value_of,
)
from llm_users.metrics.answers.differences import (
    LENGTHS_DIFFER,
    WORK,
    Result,
    caveats,
    differing_settings,
    newly_missed,
    same_work,
)
from llm_users.metrics.checks import Kind, Outcome, State
from llm_users.metrics.judge.evidence import RUN
from llm_users.metrics.judge.offered import why_untrusted
from llm_users.metrics.stats.arrays import tidy
from llm_users.metrics.stats.significance import CONFIDENCE
from llm_users.metrics.summary import FORMAT, UNCORRECTED, Group, OnTime, Stage, Summary, Window
from llm_users.text.wording import first_few, percent, sentence

TOLERANCE = 0.05
_TIMES = sorted(
    (FIGURES[name] for name in names_of("latency", "flow")),
    key=lambda figure: (
        "p50" not in figure.compared,
        list(FIGURES).index(figure.stands_in_for or figure.name),
    ),
)
_SPEEDS = ("output_tokens_per_s", "requests_per_s")
_SHARES = names_of("share")
_COMPARED = (*(f"{figure.name}.{each}" for figure in _TIMES for each in figure.compared), *_SPEEDS, *_SHARES)
_MEDIAN_WEIGHT = 4
"""Medians are the best evidence, so they get more of the allowed chance of a false alarm."""
_MOST_NAMED = 4


class Comparison(Struct):
    """What `compare --json` writes."""

    format: int
    result: str
    verdict: str
    trusted: bool
    verdict_holds: bool
    tolerance: float
    confidence: float
    strict: bool
    exit_status: int
    warnings: list[str]
    uncorrected: dict[str, list[str]]
    base: list[str]
    new: list[str]
    figures: list[Change]


class _Pairing(NamedTuple):
    """The runs as a whole, or one stage or one scenario of each."""

    stage: str | None
    base: Sequence[Group]
    new: Sequence[Group]
    seconds: float
    """The length of the shortest."""
    scenario: str | None = None


def _names(groups: Sequence[Compared]) -> list[str]:
    """The figures that either side has, without those that would say the same twice."""
    there = {name for group in groups for name, stats in group.metrics.items() if stats}
    there |= {ERROR_RATE, *(name for name in _SHARES for group in groups if value_of(group, name))}
    there -= {figure.name for figure in _TIMES if figure.stands_in_for in there}
    answers = [(value_of(g, "first_answer_ms.mean"), value_of(g, "ttft_ms.mean")) for g in groups]
    if all(answer in (ttft, None) for answer, ttft in answers):  # There was no reasoning.
        there.discard("first_answer_ms")
    if isinstance(groups[0], Window):
        generates = any(value_of(group, "output_tokens_per_s") is not None for group in groups)
        there.add("output_tokens_per_s" if generates else "requests_per_s")
    return [name for name in _COMPARED if name.partition(".")[0] in there]


def _figure(name: str, stage: str | None, part: str | None, sides: Sides, tolerance: float) -> Change:
    def centre(groups: Sequence[Compared]) -> float | None:
        values = [value for group in groups if (value := value_of(group, name)) is not None]
        if values and all(values) and name not in _SHARES:
            return tidy(math.exp(fmean(map(math.log, values))))
        return tidy(fmean(values)) if values else None

    (figure, _, statistic), (base, new) = name.partition("."), sides
    return Change(
        name=name,
        label=label_of(name) + (f" ({part})" if part else ""),
        unit=FIGURES[figure].unit,
        stage=stage,
        base=centre(base),
        new=centre(new),
        tolerance=tolerance,
        relative=name not in _SHARES,
        higher_is_better=name in _SPEEDS,
        required=statistic == "p50",
    )


def _pairings(base: Sequence[Result], new: Sequence[Result]) -> list[_Pairing]:
    """Runs with the same stages are compared stage by stage, as pooled figures mostly reflect the loads."""
    plans = {tuple((s.users, s.rate, s.to) for s in result.summary.stages) for result in (*base, *new)}
    loads = [stage.load for stage in base[0].summary.stages] if len(plans) == 1 else []
    pairings, seconds = [], min(result.summary.duration_s for result in (*base, *new))
    for index, load in enumerate(loads if len(loads) > 1 else ()):
        name = load if loads.count(load) == 1 else f"{load} (stage {index})"
        before, after = ([result.summary.stages[index] for result in side] for side in (base, new))
        pairing = _Pairing(name, before, after, min(stage.duration_s for stage in (*before, *after)))
        if any(stage.requests.sent for stage in (*pairing.base, *pairing.new)):
            pairings.append(pairing)
    pairings = pairings or [
        _Pairing(None, [each.summary for each in base], [each.summary for each in new], seconds)
    ]
    everywhere = set.intersection(*(set(result.summary.scenarios) for result in (*base, *new)))
    for name in base[0].summary.scenarios if len(everywhere) > 1 else ():
        if name in everywhere:
            groups = [[result.summary.scenarios[name] for result in side] for side in (base, new)]
            pairings.append(_Pairing(None, groups[0], groups[1], seconds, name))
    return pairings


def _on_time(window: Group, case: OnTime) -> Group:
    """The figures as they would have been with the tester on time. Intervals keep their relative size."""
    if not isinstance(window, Window) or not (on_time := (window.generator.on_time or {}).get(case)):
        return window
    moved = replace(window, metrics=window.metrics | on_time.metrics, tails=window.tails | on_time.tails)
    moved.intervals = dict(window.intervals)
    for name, interval in window.intervals.items():
        if "." in name:
            scale = (value_of(moved, name) or 0) / (value_of(window, name) or 1)
            moved.intervals[name] = replace(interval, stderr=interval.stderr * scale)
    return moved


def is_worse(
    name: str, base: Sequence[Stage | Summary], new: Sequence[Stage | Summary], confidence: float
) -> bool:
    """Whether one figure is worse beyond noise and the tolerance, with and without the tester's lateness."""
    seconds = min(window.duration_s for window in (*base, *new))
    for case in (None, *get_args(OnTime)):
        sides = [[_on_time(window, case) if case else window for window in side] for side in (base, new)]
        figure = _figure(name, None, None, sides, TOLERANCE)
        if figure.relative:
            changes.judge_ratio(figure, sides, confidence, seconds)
        else:
            changes.judge_errors(figure, sides, confidence)
        if figure.verdict != WORSE:
            return False
    return True


def _judged(pairings: Sequence[_Pairing], tolerances: Mapping[str, float]) -> list[Change]:
    """The figures that have a tolerance."""
    work = []
    for stage, base, new, seconds, scenario in pairings:
        pairs: dict[str | None, Sides] = {scenario: (base, new)}
        flows = [[each.flows for each in side if isinstance(each, Window)] for side in (base, new)]
        for flow in next(iter(flows[0]), ()):
            if all(flow in each for side in flows for each in side):
                pairs[flow] = [[each[flow] for each in side] for side in flows]
        for part, sides in pairs.items():
            for name in _names([each for side in sides for each in side]):
                if name in tolerances:
                    figure = _figure(name, stage, part, sides, tolerances[name])
                    work.append((replace(figure, scenario=scenario), sides, seconds))
    weights = [_MEDIAN_WEIGHT if figure.required and not figure.scenario else 1 for figure, *_ in work]
    looks = sum(
        weight
        for weight, (figure, sides, _) in zip(weights, work, strict=True)
        if figure.name == ERROR_RATE or (figure.relative and changes.estimate_of(figure.name, sides))
    )
    for weight, (figure, sides, seconds) in zip(weights, work, strict=True):
        confidence = 1 - (1 - CONFIDENCE) * weight / looks
        if figure.relative:
            changes.judge_ratio(figure, sides, confidence, seconds)
        elif figure.name == ERROR_RATE:
            changes.judge_errors(figure, sides, confidence)
        elif figure.name == CUT_OFF_RATE:
            changes.judge_cut_offs(figure, sides)
        else:
            changes.judge_silence(figure)
        if figure.scenario:  # A rare scenario can show a regression, but need not rule one out.
            figure.required = False
    figures = [figure for figure, *_ in work]
    if not any(figure.required for figure in figures):  # Neither side has a success to compare.
        figures[0].required = True
    return figures


def _result(figures: list[Change]) -> str:
    verdicts = {each.verdict for each in figures if each.required or each.verdict != UNDECIDED}
    return next(verdict for verdict in (WORSE, UNDECIDED, BETTER, SAME) if verdict in verdicts)


def _tolerances(default: float, given: Mapping[str, float]) -> dict[str, float]:
    """A figure's own tolerance wins over its metric's, and that over the default."""
    metrics = dict.fromkeys(name.partition(".")[0] for name in (*_COMPARED, *WORK))
    if unknown := [name for name in given if name not in _COMPARED and name not in metrics]:
        raise InputError(
            f"--tolerance names {unknown[0]!r}, which is not compared. Use one of {', '.join(metrics)}; "
            "a latency may have .p50, .p90 or .p99 after it (itl_ms only .p99)."
        )
    of_work = {name: given.get(name, LENGTHS_DIFFER) for name in WORK}
    return of_work | {name: given.get(name, given.get(name.partition(".")[0], default)) for name in _COMPARED}


def _listed(figures: Sequence[Change], *, amounts: bool = True) -> str:
    def described(figure: Change) -> str:
        text = figure.label + (f" at {figure.stage}" if figure.stage else "")
        if amounts and figure.relative:
            text += f" {figure.change:+.1%}"
        elif amounts:
            text += f" {percent(figure.base)} to {percent(figure.new)}"
        return text + (f" ({figure.note})" if figure.note else "")

    ranked = sorted(
        figures, key=lambda f: (f.relative, not (f.scenario and f.name.endswith(".p50")), not f.required)
    )
    return first_few([described(figure) for figure in ranked], _MOST_NAMED)


def _conclusion(result: str, figures: list[Change], tolerance: float) -> str:
    own = any(figure.tolerance != tolerance for figure in figures)
    limit = "the tolerances" if own else f"the tolerance of {percent(tolerance)}"
    if result in (WORSE, BETTER):
        return f"it got {result}: {_listed([figure for figure in figures if figure.verdict == result])}"
    if result == UNDECIDED:
        return f"there is too little data to rule out a regression beyond {limit}"
    unknown = sum(figure.verdict == UNDECIDED for figure in figures)
    though = f", though {unknown} of the {len(figures)} figures had too little data" if unknown else ""
    return f"no regression beyond {limit} was found{though}"


def _warnings(
    base: Sequence[Result], new: Sequence[Result], figures: list[Change], unsaid: list[str]
) -> Iterator[str]:
    results = [*base, *new]
    if keys := differing_settings(results, with_load=True):
        yield f"The workloads differ in {', '.join(keys)}, so a change may not be the server's."
    yield from map(sentence, unsaid)
    for result in results:
        yield from caveats(result)
    if _result(figures) == UNDECIDED:
        undecided = [figure for figure in figures if figure.verdict == UNDECIDED and figure.required]
        yield f"Too little data for {_listed(undecided, amounts=False)}. Run for longer, or give repeats."


def _excuse_lateness(figures: list[Change], on_time: list[list[Change]]) -> None:
    """A few late requests leave a run trusted, but can make its tail. That is not the server's."""
    for figure, *others in zip(figures, *on_time, strict=True):
        if figure.verdict == WORSE and any(other.verdict != WORSE for other in others):
            figure.verdict, figure.note = UNDECIDED, "this may be the tester's lateness"


def compare(
    base: Sequence[Result],
    new: Sequence[Result],
    *,
    tolerance: float = TOLERANCE,
    tolerances: Mapping[str, float] | None = None,
    strict: bool = False,
    allow_untrusted: bool = False,
) -> Comparison:
    limits, pairings, results = _tolerances(tolerance, tolerances or {}), _pairings(base, new), [*base, *new]
    older = {each.name: each.summary.uncorrected for each in results if each.summary.uncorrected}
    if any(UNCORRECTED[0] in each for each in older.values()):  # They have no time of the first answer.
        limits = {
            name: limit for name, limit in limits.items() if name.partition(".")[0] != "first_answer_ms"
        }
    figures = _judged(pairings, limits)
    was_late = any(
        isinstance(group, Window) and group.generator.on_time
        for each in pairings
        for group in (*each.base, *each.new)
    )
    on_time = [
        _judged(
            [
                each._replace(
                    base=[_on_time(g, case) for g in each.base], new=[_on_time(g, case) for g in each.new]
                )
                for each in pairings
            ],
            limits,
        )
        for case in (get_args(OnTime) if was_late else ())
    ]
    doubted = [(each.name, each.summary.generator) for each in results if not each.summary.generator.trusted]
    for figure in (figure for each in on_time for figure in each if figure.scenario and figure.relative):
        # A scenario's figures are not known without the lateness, so only a trusted median is sure.
        if doubted or not figure.name.endswith(".p50"):
            figure.verdict = UNDECIDED
    if not doubted:
        _excuse_lateness(figures, on_time)
    result = _result(figures)
    figures = [each for each in figures if not each.scenario or each.verdict in (WORSE, BETTER)]
    passes = {result, *map(_result, on_time)} <= {SAME, BETTER}
    same = passes or all(_result(each) == result for each in on_time)
    holds = bool(doubted) and same and all(generator.delivered for _, generator in doubted)

    conclusion = _conclusion(result, figures, tolerance)
    work, missed = same_work(base, new, limits), newly_missed(base, new)
    newly, unsaid = f"the new run failed a check that the base passed: {missed and missed.reason}", []
    if result != WORSE and missed:
        result, conclusion = WORSE, newly
    elif missed:
        unsaid.append(newly)
    if result == WORSE and work.reason:
        unsaid.append(work.reason)
    elif work.reason:
        result, conclusion = UNDECIDED, f"a regression cannot be ruled out, as {work.reason}"
    undecided, reason = result == UNDECIDED, None if result in (SAME, BETTER) else conclusion
    checks = [RUN.check(Kind.REGRESSION, reason, undecided=undecided, waived=undecided and not strict)]
    if work.state is State.FAILED:
        checks.append(work)
    if doubted and not holds:
        name, generator = min(doubted, key=lambda each: bool(each[1].delivered))
        reason = f"{name} is not to be trusted: {why_untrusted(generator)}"
        checks.append(RUN.check(Kind.LATENESS, reason, waived=allow_untrusted))
        conclusion += f", but {reason}"
    return Comparison(
        format=FORMAT,
        result=result,
        verdict=sentence(conclusion),
        trusted=not doubted,
        verdict_holds=holds,
        tolerance=tolerance,
        confidence=CONFIDENCE,
        strict=strict,
        exit_status=int(Outcome(checks).status),
        warnings=list(_warnings(base, new, figures, unsaid)),
        uncorrected=older,
        base=[each.name for each in base],
        new=[each.name for each in new],
        figures=figures,
    )
