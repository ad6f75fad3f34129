"""Which checks a group, a run, a stage and a search's step must pass."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_users.metrics.checks import Check, Kind, Outcome
from llm_users.metrics.judge import kept, offered, served, slo
from llm_users.metrics.judge.evidence import RUN, SloEvidence, Subject, WindowEvidence
from llm_users.metrics.judge.tester import judge_tester
from llm_users.metrics.summary import Generator, Percentile, Stage, Summary


class Judged(NamedTuple):
    """The checks of the SLO's terms, and its percentiles as summary.json lists them."""

    checks: list[Check]
    percentiles: list[Percentile]


def _judge_parts(parts: Sequence[SloEvidence]) -> Judged:
    judged = Judged([], [])
    for part in parts:
        judged.checks.extend((*served.error_rate(part), *slo.attainment(part)))
        for evidence in part.percentiles:
            check, listed = slo.percentile(part, evidence)
            judged.checks.append(check)
            judged.percentiles.append(listed)
    return judged


def judge_group(subject: Subject, parts: Sequence[SloEvidence]) -> Judged:
    """A scenario, a turn, a URL, or the flows of one name."""
    checks, percentiles = _judge_parts(parts)
    return Judged([*checks, slo.anything_judged(subject, any(part.judged for part in parts))], percentiles)


def judge_window(window: WindowEvidence) -> tuple[Judged, Generator]:
    """The SLO's terms for the run or a stage, and whether the tester's lateness may have decided them."""
    own = [served.silence(window), *served.stuck_users(window), *slo.flows_timed(window)]
    of_requests, percentiles = _judge_parts(window.parts)
    of_flows = [check for flow in window.flows for check in flow.checks if check.kind is not Kind.JUDGED]
    any_judged = bool(window.flows) or any(part.judged for part in window.parts)
    checks = [*own, *of_requests, *of_flows, slo.anything_judged(window.subject, any_judged)]

    generator = judge_tester(window.tester)
    if generator.touched or not generator.trusted:
        # How late a flow was is not known, so only its failures are sure to be the server's.
        sure = [*own, *(check for check in of_flows if check.kind is Kind.ERROR_RATE)]
        met_on_time = {
            case: Outcome([*sure, *_judge_parts(parts).checks]).passed
            for case, parts in window.parts_on_time.items()
        }
        bounded = window.slo.bound("flow_ms") is not None or any(
            part.slo.limits or part.slo.percentiles for part in window.parts
        )
        met, flows_met = Outcome(checks).passed, Outcome(of_flows).passed
        generator = offered.weigh_lateness(generator, met, met_on_time, bounded, flows_met)
    return Judged(checks, percentiles), generator


def judge_run(summary: Summary, terms: Sequence[Check]) -> list[Check]:
    """All the checks of a run, given those of its SLO's terms. They decide its exit status."""
    generator, waived = summary.generator, summary.allow_untrusted
    return [
        kept.records(summary, waived),
        *offered.load(RUN, generator, not generator.verdict_holds, waived),
        served.successes(RUN, summary),
        *terms,
        served.other_failures(summary.other_failures),
    ]


def judge_stage(stage: Stage, terms: Sequence[Check]) -> list[Check]:
    """A stage must also keep its load up. The tester's lateness counts only where it may explain a miss."""
    subject, generator = Subject("stage", stage.load), stage.generator
    explains_a_miss = bool(generator.met_on_time and Outcome(terms).slo_misses)
    return [
        *offered.load(subject, generator, explains_a_miss),
        served.successes(subject, stage),
        *terms,
        *served.queue(subject, stage),
    ]


def judge_step(stage: Stage, allow_untrusted: bool, most_served: float | None) -> list[Check]:
    """A search's step, with the most telling checks first. For `most_served`, see `queue_of_step`."""
    subject, generator = Subject("stage", stage.load), stage.generator
    replaced = (Kind.LOAD, Kind.LATENESS, Kind.SUCCESSES, Kind.QUEUE, Kind.JUDGED)
    # Lateness that grows looks like a growing queue too, and the SLO's bounds say nothing of that.
    doubtful = bool(stage.rate and stage.queue and stage.queue.growing and stage.outcome.slo_met)
    checks = [
        *offered.load(subject, generator, doubtful or not generator.verdict_holds, allow_untrusted),
        *(check for check in stage.checks if check.kind not in replaced),
    ]
    if stage.rate and stage.queue:
        checks.append(served.queue_of_step(subject, stage.rate, stage.queue, most_served))
    no_success = "no request was completed; lengthen search.step_duration or load.drain"
    checks.append(served.successes(subject, stage, no_success))
    if stage.rate:
        checks.append(served.unfinished(subject, stage))
    return checks + [check for check in stage.checks if check.kind is Kind.JUDGED]


def loads_of(summary: Summary) -> list[tuple[Stage | Summary, Outcome]]:
    """Each load that a run held, and whether the server can keep it up: its stages, or else itself."""
    stages = [stage for stage in summary.stages if stage.requests.sent or stage.requests.dropped]
    if not stages:
        return [(summary, Outcome([*summary.checks, *served.queue(RUN, summary)]))]
    records = kept.records(summary)
    return [(stage, Outcome([records, *stage.checks])) for stage in stages]
