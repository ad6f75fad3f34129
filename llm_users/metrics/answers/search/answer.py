"""What a search's steps come to: the capacity, what limits it, and the plan."""

from collections import Counter
from collections.abc import Iterator, Sequence

from llm_users.config import Config
from llm_users.metrics.answers.search.evidence import BEND, NO_ROOM, TESTER, Condition, Evidence, condition_of
from llm_users.metrics.answers.search.plan import plan_for
from llm_users.metrics.answers.search.planner import Planner
from llm_users.metrics.answers.search.result import (
    Capacity,
    Limit,
    LimitedBy,
    SearchResult,
    Step,
    capacity_check,
)
from llm_users.metrics.answers.search.verdict import verdict
from llm_users.metrics.checks import Check, Kind, Outcome, reasons_of
from llm_users.metrics.judge.tester import lateness_at
from llm_users.metrics.judge.verdict import gave_up
from llm_users.metrics.summary import FORMAT
from llm_users.text.wording import loads_of_tenants, number, plural, sentence

_TAIL = 0.03
"""Left off each end of the interval. It is under 5%, since no server follows the fitted curves exactly."""
_FEW_REQUESTS, _WIDE = 100, 1.6
_STEPS_SHOWN, _NEAR = 3, 1.3
"""The findings are of so many steps that missed, up to this factor above the lowest."""


def went_down(steps: Sequence[Step]) -> str | None:
    """Said of a server that served nothing in the last two steps, though it had passed such a load before."""
    good = [step for step in steps if not step.missed]
    if not good or any(step.requests.ok or not step.requests.failures for step in steps[-2:]):
        return None
    best, first = max(good, key=lambda step: step.value), steps[steps.index(good[-1]) + 1]
    if steps[-1].value > best.value:
        return None
    return f"the server stopped serving at {first.load}, after {best.load} had no miss, and did not come back"


def capacity_of(steps: Sequence[Step], best: Step | None, evidence: Evidence, planner: Planner) -> Capacity:
    value = (best.users_held or best.value) if best else None
    low = max((step.value for step in steps if step.passed), default=None)
    high = min((step.value for step in steps if step.missed and step.value > (low or 0)), default=None)
    if not (value or evidence.thresholds):
        return Capacity(planner.over, value, low, high)
    least, most = (planner.rounded(min(evidence.quantile(q), planner.highest)) for q in (_TAIL, 1 - _TAIL))
    least, most = (0 if end <= NO_ROOM else end for end in (least, most))
    if planner.over == "users" and evidence.limiting == BEND and value == planner.lowest:
        least = 1  # Throughput is as flat there as it would be anywhere past the bend.
    return Capacity(planner.over, value, low, high, (min(least, value or least), max(most, value or most)))


def _limit(best: Step | None, evidence: Evidence, planner: Planner) -> Limit:
    if best and best.value >= planner.highest:
        return "max"
    if evidence.limiting == TESTER:
        return "tester"
    if not best:
        return "min"
    return "bend" if evidence.limiting == BEND and not evidence.bounded else "server"


def _misses(steps: Sequence[Step], best: Step | None, condition: Condition | None) -> list[Step]:
    """The steps that show the limit, in rising load: those that missed the condition, or else anything."""
    missed = sorted(
        (s for s in steps if s.missed and s.value >= (best.value if best else 0)), key=lambda s: s.value
    )
    if not best and steps and (steps[-1].purpose == "hold" or not missed):
        return [steps[-1]]
    return [
        step
        for step in missed
        if any(not check.needed and condition_of(check) == condition for check in step.outcome.unmet)
        or (condition == TESTER and step.outcome.untrusted)
    ] or missed


def _limited_by(condition: Condition, misses: Sequence[Step], last: Step) -> LimitedBy:
    near = [step for step in misses if step.value <= _NEAR * misses[0].value and not step.outcome.untrusted]
    limited_by = LimitedBy(*condition, [step.index for step in near[:_STEPS_SHOWN] or [last]])
    if condition.kind is Kind.ATTAINMENT:
        counts = sum((Counter(step.slo.misses) for step in misses), Counter[str]())
        limited_by.figure = max(counts, key=counts.__getitem__, default=None)
    return limited_by


def _remarks(
    config: Config, steps: Sequence[Step], best: Step | None, evidence: Evidence
) -> Iterator[str | None]:
    if not best:
        yield went_down(steps)
        if config.workload.tenants:
            yield f"the tenants alone may be too much: {loads_of_tenants(config.workload.tenants)}"
        return
    yield gave_up(best)
    if tenants := config.workload.tenants:
        each = ", which the plan takes each replica to carry" * bool(config.search and config.search.peak)
        yield f"that is beside {loads_of_tenants(tenants)}{each}"
    if evidence.requests_each > 1:
        rate = (best.main_load or best).throughput.requests_per_s
        yield (
            "these rates, and search.peak, count conversations or flows as they begin; "
            f"the load that was held came to {number(rate)} requests/s"
        )
    if (limiting := evidence.limiting) and limiting.kind is Kind.ERROR_RATE and not config.slo.max_error_rate:
        yield "no request may fail; to allow for some, set slo.max_error_rate"


def _doubts(steps: Sequence[Step], best: Step, capacity: Capacity) -> Iterator[str]:
    low, high = capacity.interval or (0, 0)
    few = best.requests.sent < _FEW_REQUESTS
    # Users come whole, so an interval that starts at one, or spans only two, is as narrow as it gets.
    wide = high > _WIDE * low and (capacity.over == "rate" or 1 < low < high - 1)
    if few or wide:
        why = (
            f"it was held for only {plural(best.requests.sent, 'request')}" if few else "its interval is wide"
        )
        yield f"The capacity is rough, as {why}. A longer search.step_duration makes it surer."
    if failing := [
        step for step in steps if step.value <= best.value and step.outcome.missed(Kind.ERROR_RATE)
    ]:
        yield f"Within the capacity too, a step failed: at {failing[0].load}, {failing[0].reason}."


def result_of(
    config: Config,
    steps: list[Step],
    evidence: Evidence,
    planner: Planner,
    *,
    finished: bool,
    outside: Sequence[Check],
    allow_untrusted: bool,
) -> SearchResult:
    """`outside` are the checks that belong to no step."""
    assert config.search
    best, limiting = steps[-1] if finished and planner.confirmed else None, evidence.limiting
    limit = _limit(best, evidence, planner) if finished else "unfinished"
    capacity, misses = capacity_of(steps, best, evidence, planner), _misses(steps, best, limiting)
    if finished and not best:
        capacity.interval = None
    checks, value, peak = [capacity_check(limit), *outside], capacity.value, config.search.peak
    late = lateness_at([*filter(None, [best]), *misses[:1]])
    result = SearchResult(
        format=FORMAT,
        verdict="",
        exit_status=int(Outcome(checks).status),
        checks=checks,
        capacity=capacity,
        limit=limit,
        limited_by=_limited_by(limiting, misses, steps[-1])
        if limiting and finished and limit != "max"
        else None,
        plan=plan_for(peak, value, config.cost_per_hour) if peak and value else None,
        allow_untrusted=allow_untrusted,
        best=len(steps) - 1 if best else None,
        throughput=best.throughput if best else None,
        cost=best.cost if best else None,
        warnings=[*filter(None, [late]), *(_doubts(steps, best, capacity) if best else ())],
        steps=steps,
    )
    remarks = [*reasons_of(outside), *filter(None, _remarks(config, steps, best, evidence))]
    said = verdict(result, next(iter(misses), None), evidence.bounded)
    result.verdict = " ".join([said, *map(sentence, remarks)])
    return result
