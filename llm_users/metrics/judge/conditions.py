"""Which checks a group, a run, a stage and a search's step must pass."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from llm_users.metrics.checks import Check, Kind, Outcome, State
from llm_users.metrics.judge import kept, offered, served, slo
from llm_users.metrics.judge.evidence import RUN, SloEvidence, Subject, WindowEvidence
from llm_users.metrics.judge.tester import judge_tester
from llm_users.metrics.summary import Generator, OnTime, Percentile, Stage, Summary

_SIGNIFICANCE = 0.01
"""The chance that any of a run's stages, or any of its scenarios, fails it by bad luck alone."""
_FEWEST_UNFINISHED = 3
"""In one stage, fewer requests than this that got nowhere may be the last few before its end."""


class Judged(NamedTuple):
    """The checks of the SLO's terms, and its percentiles as summary.json lists them."""

    checks: list[Check]
    percentiles: list[Percentile]


def _judge_parts(parts: Sequence[SloEvidence]) -> Judged:
    judged = Judged([], [])
    for part in parts:
        fewest = served.FEWEST_ALIKE if part.subject.scope == "scenario" else 1
        judged.checks.extend(
            (*served.content(part, fewest), *served.tool_calls(part), *served.error_rate(part))
        )
        judged.checks.extend((*slo.finished(part), *slo.attainment(part)))
        for evidence in part.percentiles:
            check, listed = slo.percentile(part, evidence)
            judged.checks.append(check)
            judged.percentiles.append(listed)
    return judged


def _anything_judged(parts: Sequence[SloEvidence]) -> bool:
    return any(part.judged or (part.giving and not part.limits) for part in parts)


def judge_group(subject: Subject, parts: Sequence[SloEvidence]) -> Judged:
    """A scenario, a turn, a URL, or the flows of one name."""
    checks, percentiles = _judge_parts(parts)
    return Judged([*checks, slo.anything_judged(subject, _anything_judged(parts))], percentiles)


def _proved(checks: Iterable[Check], among: int, fewest: int = _FEWEST_UNFINISHED) -> Iterator[Check]:
    """The misses of one of several stages or scenarios that are not chance, or too few samples."""
    for check in checks:
        failed = check.state is State.FAILED and (check.chance or 0) < _SIGNIFICANCE / among
        if failed or (check.kind is Kind.FINISHED and (check.count or 0) >= fewest):
            yield check


def _of_requests(window: WindowEvidence, case: OnTime | None) -> Judged:
    parts, scenarios = window.parts[case], window.scenarios[case]
    # A tenant with the run's SLO is held to it as any such scenario is.
    strict = [part for part in parts if part.has_own_slo or not part.scenario]
    judged, scenarios = _judge_parts(strict), [*scenarios, *(part for part in parts if part not in strict)]
    fewest = 1 if window.subject == RUN else _FEWEST_UNFINISHED
    judged.checks.extend(_proved(_judge_parts(scenarios).checks, len(scenarios), fewest))
    return judged


def judge_window(window: WindowEvidence) -> tuple[Judged, Generator]:
    """The SLO's terms for the run or a stage, and whether the tester's lateness may have decided them."""
    subject, parts = window.subject, window.parts[None]
    own = [
        *served.leaks(subject, window.leaks),
        *served.prompts(window),
        *offered.held_off(subject, window.tester.load),
        served.silence(window),
        *map(slo.drawn, window.undrawn),
        *slo.main_load(window),
        *slo.flows_timed(window),
    ]
    of_requests, percentiles = _of_requests(window, None)
    of_flows = [check for flow in window.flows for check in flow.checks if check.kind is not Kind.JUDGED]
    any_judged = bool(window.flows) or _anything_judged(parts)
    checks = [*own, *of_requests, *of_flows, slo.anything_judged(subject, any_judged)]

    generator = judge_tester(window.tester)
    if generator.touched or not generator.trusted:
        # How late a flow was is not known, so only its failures are sure to be the server's.
        sure = [*own, *(check for check in of_flows if check.kind is Kind.ERROR_RATE)]
        met_on_time = {
            case: Outcome(
                [*sure, *_of_requests(window, case if case in window.parts else None).checks]
            ).passed
            for case in get_args(OnTime)
        }
        bounded = window.slo.bound("flow_ms") is not None or any(
            part.slo.limits or part.slo.percentiles for part in parts
        )
        met, flows_met = Outcome(checks).passed, Outcome(of_flows).passed
        generator = offered.weigh_lateness(generator, met, met_on_time, bounded, flows_met)
    return Judged(checks, percentiles), generator


def judge_run(summary: Summary, terms: Sequence[Check], giving: int = 0) -> list[Check]:
    """The checks of a run as a whole, given those of its SLO's terms."""
    generator, waived = summary.generator, summary.allow_untrusted
    return [
        kept.records(summary, waived),
        *offered.load(RUN, generator, not generator.verdict_holds, waived),
        served.successes(RUN, summary, giving),
        *terms,
        served.other_failures(summary.other_failures),
    ]


def missed_in_stages(summary: Summary, is_sweep: bool) -> Iterator[Check]:
    """A good stage cannot hide a bad one. Each load of a sweep is a test of its own, so any miss counts."""
    stages = [stage for stage in summary.stages if stage.duration_s]
    for stage in stages if len(stages) > 1 else ():
        outcome = stage.outcome
        if not stage.judge:  # A spike that the tester did not deliver proves no recovery.
            outcome = Outcome(offered.load(Subject("stage", stage.load), stage.generator, False))
        if is_sweep and outcome.result is False and (stage.requests.sent or stage.requests.dropped):
            missed = [check for check in outcome.unmet if not check.needed]
        else:
            # Its failures are in its error rate, and a queue that grows for a while misses no bound.
            telling = (check for check in outcome.unmet if check.kind not in (Kind.SUCCESSES, Kind.QUEUE))
            missed = list(_proved(telling, len(stages)))
            if not is_sweep and all(check.kind is Kind.LATENESS for check in missed):
                missed = []  # The miss that lateness may explain does not count in any case.
        for check in missed:
            waived = summary.allow_untrusted and check in outcome.tester_faults
            yield replace(check, stage=stage.index, waived=waived)


def judge_stage(stage: Stage, terms: Sequence[Check], giving: int = 0) -> list[Check]:
    """A stage must also keep its load up. The tester's lateness counts only where it may explain a miss."""
    subject, generator = Subject("stage", stage.load), stage.generator
    explains_a_miss = bool(
        generator.met_on_time and Outcome(terms).slo_misses and not generator.verdict_holds
    )
    return [
        *offered.load(subject, generator, explains_a_miss),
        served.successes(subject, stage, giving),
        *terms,
        *served.queue(subject, stage),
    ]


def judge_step(stage: Stage, allow_untrusted: bool) -> list[Check]:
    """A search's step, with the most telling checks first."""
    subject, generator = Subject("stage", stage.load), stage.generator
    replaced = (Kind.LOAD, Kind.LATENESS, Kind.SUCCESSES, Kind.QUEUE, Kind.JUDGED, Kind.DRAWN)
    # Lateness that grows looks like a growing queue too, and the SLO's bounds say nothing of that.
    doubtful = bool(stage.rate and stage.queue and stage.queue.growing and stage.outcome.slo_met)
    checks = [
        *offered.load(subject, generator, doubtful or not generator.verdict_holds, allow_untrusted),
        *(check for check in stage.checks if check.kind not in replaced),
    ]
    checks += served.queue(subject, stage)
    no_success = "no request was completed; lengthen load.drain"
    # Replies that the drain had to end say nothing of a capacity, but those that users abandon do.
    giving = 0 if stage.outcome.missed(Kind.SUCCESSES) else stage.abandoned
    checks.append(served.successes(subject, stage, giving, no_success))
    if stage.rate:
        checks.append(served.unfinished(subject, stage))
    return checks + [check for check in stage.checks if check.kind is Kind.JUDGED]


def loads_of(summary: Summary) -> list[tuple[Stage | Summary, Outcome]]:
    """Each load that a run held, and whether the server can keep it up: its stages, or else itself.

    A run with a spike is one test.
    """
    stages = [stage for stage in summary.stages if stage.requests.sent or stage.requests.dropped]
    if not (stages and all(stage.judge for stage in stages)):
        return [(summary, Outcome([*summary.checks, *served.queue(RUN, summary)]))]
    records = kept.records(summary)
    return [(stage, Outcome([records, *stage.checks])) for stage in stages]
