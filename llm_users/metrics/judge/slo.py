"""The fourth question: did every bound of the SLO hold? Requests and flows are judged alike."""

import math
from collections.abc import Iterator

from llm_users.config.slo import PercentileBound
from llm_users.datatypes.figures import FIGURES, label_of
from llm_users.metrics.checks import Check, Kind
from llm_users.metrics.judge.evidence import PercentileEvidence, Ranking, SloEvidence, Subject, WindowEvidence
from llm_users.metrics.stats.arrays import ratio
from llm_users.metrics.stats.quantiles import samples_needed
from llm_users.metrics.stats.significance import binomial_tail
from llm_users.metrics.summary import Percentile
from llm_users.text.wording import number, percent

_SIGNIFICANCE = 0.05


def anything_judged(subject: Subject, judged: bool) -> Check:
    reason = None if judged else "no request was measured that the SLO applies to"
    return subject.check(Kind.JUDGED, reason, undecided=True)


def finished(part: SloEvidence) -> Iterator[Check]:
    """With or without an SLO, requests that never got anywhere show nothing to be in order."""
    if part.unfinished and not (part.ok or part.failed or part.giving):
        reason = f"none of the {part.noun} finished or was still giving text ({part.unfinished:,} cut off)"
        yield part.subject.check(Kind.FINISHED, reason, undecided=True, count=part.unfinished)


def drawn(scenario: str) -> Check:
    reason = f"the scenario {scenario} has an SLO of its own, and no request"
    return Subject("scenario", scenario).check(Kind.DRAWN, reason, undecided=True, count=0, needed=1)


def main_load(window: WindowEvidence) -> Iterator[Check]:
    if not window.main_load_sent:
        reason = "only the tenants sent requests, and the main load none"
        yield window.subject.check(Kind.DRAWN, reason, undecided=True, count=0, needed=1)


def flows_timed(window: WindowEvidence) -> Iterator[Check]:
    if window.slo.bound("flow_ms") is not None and any(part.ok for part in window.parts[None]):
        reason = None if window.flows else "slo.flow_ms could not be judged, as no flow was timed"
        yield window.subject.check(Kind.FLOWS_TIMED, reason, undecided=True)


def attainment(part: SloEvidence) -> Iterator[Check]:
    """The share within the bounds for each request must suffice, even with the unproven ones as misses."""
    needed, count = part.slo.attainment, part.judged + part.unproven
    if not part.limits or not (count or part.unfinished):
        return
    reason, undecided = None, False
    if not count:
        reason = f"no {part.noun} ended in time to be judged"
    elif part.judged and part.good / part.judged < needed:
        reason = _too_few_good(part)
    elif part.good / count < needed:
        reason, undecided = _unmeasured(part, max(part.limits, key=part.unmeasured.__getitem__)), True
    share, misses = ratio(part.good, count), (part.judged - part.good, part.judged, 1 - needed)
    yield part.subject.check(
        Kind.ATTAINMENT, reason, undecided=undecided, value=share, limit=needed, count=count, misses=misses
    )


def _too_few_good(part: SloEvidence) -> str:
    share, needed = percent(part.good / part.judged), f"{percent(part.slo.attainment)} needed"
    worst = max(part.limits, key=lambda name: part.misses.get(name, 0))
    limit = f"{number(part.limits[worst])} ms"
    if part.subject.scope == "flow":
        return f"{share} of {part.noun} succeeded within {limit} ({needed})"
    cause = f"; {part.misses[worst]:,} had {label_of(worst)} over {limit}" if part.misses[worst] else ""
    return f"{share} of {part.noun} met the SLO ({needed}{cause})"


def _unmeasured(part: SloEvidence, figure: str) -> str:
    why = ", as no token was streamed"
    if FIGURES[figure].spans == "between":
        cut_off = 2 * (part.unfinished - part.giving) > part.unmeasured[figure]
        why = ", because they were cut off before their first token" if cut_off else part.why_no_gaps
    elif not FIGURES[figure].needs_stream:
        why = ""
    elif figure == "first_answer_ms" and not part.unmeasured["ttft_ms"]:
        why = ", because no answer was streamed after the reasoning"
    count = f"{part.unmeasured[figure]:,} of {part.ok + part.unfinished:,}"
    return f"{label_of(figure)} could not be measured for {count} {part.noun}{why}"


def _holds(bound: PercentileBound, ranking: Ranking) -> bool | None:
    """Too few samples can still prove a miss, but never a pass."""
    share = bound.percent / 100
    if ranking.count >= samples_needed(share):
        return ranking.value <= bound.limit
    return False if binomial_tail(ranking.over, ranking.count, 1 - share) < _SIGNIFICANCE else None


def percentile(part: SloEvidence, evidence: PercentileEvidence) -> tuple[Check, Percentile]:
    """The check, and the same as summary.json lists it under `slo.percentiles`."""
    bound, seen, at_worst = evidence
    met, needed = _holds(bound, seen), samples_needed(bound.percent / 100)
    value = seen.value if seen.value < math.inf else None
    name = f"the p{bound.percent:g} {label_of(bound.figure)} of {part.noun}"
    reason, undecided = None, met is not False
    if met is False:
        found = "falls among those that never ended" if value is None else f"was {number(value)} ms"
        reason = f"{name} {found} ({number(bound.limit)} ms allowed)"
    elif at_worst and _holds(bound, at_worst) is False:
        met, reason = False, _unmeasured(part, bound.figure)
    elif met is None:
        reason = f"{name} is undecided, with {seen.count:,} of the {needed:,} samples that it needs"
    check = part.subject.check(
        Kind.PERCENTILE,
        reason,
        undecided=undecided,
        figure=f"{bound.figure}.p{bound.percent:g}",
        value=value,
        limit=bound.limit,
        count=seen.count,
        needed=needed if met is None else None,
        misses=(seen.over, seen.count, 1 - bound.percent / 100),
    )
    return check, Percentile(*bound, value, seen.count, seen.over, needed, met, part.scenario)
