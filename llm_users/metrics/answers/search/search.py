"""Judges a search's steps as they run, and gives its result."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from llm_users.config import Config
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.answers.search.evidence import BEND, TESTER, Condition, Evidence, condition_of
from llm_users.metrics.answers.search.plan import plan_for
from llm_users.metrics.answers.search.planner import LONGEST_STEP, Pace, Planned, Planner
from llm_users.metrics.answers.search.result import (
    Capacity,
    Limit,
    LimitedBy,
    SearchResult,
    Step,
    capacity_check,
)
from llm_users.metrics.answers.search.verdict import range_of, verdict
from llm_users.metrics.checks import Check, Kind, Outcome, reasons_of
from llm_users.metrics.judge import kept, served
from llm_users.metrics.judge.conditions import judge_step
from llm_users.metrics.judge.evidence import Subject
from llm_users.metrics.judge.tester import lateness_at
from llm_users.metrics.judge.verdict import gave_up, why_not
from llm_users.metrics.summary import FORMAT, Stage
from llm_users.text.wording import duration, number, plural, sentence

_RUNAWAY = 1.25
"""A rate this many times what the server completes ends its step early."""
_TAIL = 0.03
"""Left off each end of the interval. It is under 5%, since no server follows the fitted curves exactly."""
_GUESSED_REQUESTS = 16
"""How many a server is taken to serve at once, until the search has met its limit."""
_FEW_REQUESTS, _WIDE = 100, 1.6
_STEPS_SHOWN, _NEAR = 3, 1.3
"""The findings are of so many steps that missed, up to this factor above the lowest."""


def _running_away(stage: Stage) -> bool:
    return bool(
        stage.rate and stage.queue and stage.queue.growing and (stage.queue.growth or 0) > _RUNAWAY - 1
    )


def _roughly(seconds: float) -> str:
    unit = 600 if seconds > 3600 else 60 if seconds > 120 else 10
    return duration(math.ceil(seconds / unit) * unit)


def _only_lacks_samples(outcome: Outcome) -> bool:
    return bool(outcome.unmet) and all(check.needed for check in outcome.unmet)


def _why_again(planned: Planned, stage: Stage, outcome: Outcome) -> str | None:
    """One pause of the machine, or one spell of failures in a short step, should not decide anything."""
    if outcome.untrusted or (outcome.slo_misses and stage.generator.met_on_time):
        return "the tester was late"
    if not (stage.requests.sent or stage.requests.dropped):
        return "no request was sent"
    failures = outcome.missed(Kind.ERROR_RATE)
    return failures.reason if failures and planned.purpose == "climb" else None


def _went_down(steps: Sequence[Step]) -> str | None:
    """Said of a server that served nothing in the last two steps, though it had passed such a load before."""
    passed = [step for step in steps if step.passed or _only_lacks_samples(step.outcome)]
    if not passed or any(step.requests.ok or not step.requests.failures for step in steps[-2:]):
        return None
    best, first = max(passed, key=lambda step: step.value), steps[steps.index(passed[-1]) + 1]
    if steps[-1].value > best.value:
        return None
    return f"the server stopped serving at {first.load}, after {best.load} had no miss, and did not come back"


class Search:
    """Give `begin` the pace of the first replies. Then run `planned` until `is_over`, and `observe` it."""

    def __init__(self, config: Config, allow_untrusted: bool = False) -> None:
        assert config.search
        self._config, self._over, self._peak = config, config.search.over, config.search.peak
        self._allow_untrusted = allow_untrusted
        self._evidence = Evidence(config)
        self._planner = Planner(config, Pace(), self._evidence)
        self.planned: Planned | None = self._planner.next()
        """None when the search is over."""
        self._steps: list[Step] = []
        self._early_reason: str | None = None
        self._undrawn: list[Check] = []
        """A short step may well lack a rare scenario, but the hold must not."""
        self._repeated: set[tuple[str, float]] = set()
        self._progress = (-1, 0.0)
        """The samples that undecided percentiles have in the running step, and when they last grew."""

    def begin(self, pace: Pace) -> str:
        """Says how long the search will take."""
        self._planner = planner = Planner(self._config, pace, self._evidence)
        self.planned = planner.next()
        if not pace.answered:
            return "None of the first requests succeeded."
        at_once = _GUESSED_REQUESTS if self._over == "users" else _GUESSED_REQUESTS / pace.conversation
        return (
            f"A reply takes {number(pace.reply)} s on the idle server. "
            f"The search will take about {_roughly(planner.seconds_left(at_once))}, "
            "or longer if the server takes only a few requests at a time."
        )

    def _judge(self, stage: Stage) -> Outcome:
        return Outcome(judge_step(stage, self._allow_untrusted))

    def is_over(self, stage: Stage) -> bool:
        """Whether the running step can end: its time is up, or it is already sure to fail."""
        assert self.planned
        if stage.duration_s >= self.planned.seconds:
            return not (self.planned.may_go_on and self._needs_more(stage, self.planned.seconds))
        if self._early_reason is None and self._cannot_recover(stage, self.planned):
            self._early_reason = why_not(self._judge(stage))
        return self._early_reason is not None

    def _cannot_recover(self, stage: Stage, planned: Planned) -> bool:
        """It has several times the misses that the whole step affords, or a runaway queue."""
        if not (done := stage.duration_s / planned.seconds):
            return False
        # A step that narrows the answer down is there to count misses, so it goes on for longer.
        times = 5 if planned.purpose == "narrow" else 2
        requests = (stage.rate or 0) * planned.seconds + (stage.users or 0) / done
        for check in stage.outcome.slo_misses:
            among = max(requests, (check.count or 0) / done, check.needed or 0)
            if check.allowed is not None and (check.missed or 0) > times * check.allowed * among + 2:
                return True
        has_filled = done > 1 / 3 and stage.duration_s > 5 * self._planner.reply_at(planned.load)
        return has_filled and _running_away(stage)

    def _needs_more(self, stage: Stage, planned_seconds: float) -> bool:
        """Whether a hold whose time is up should go on, because a percentile cannot be decided yet."""
        outcome, seconds = stage.outcome, stage.duration_s
        if not outcome.needs_samples or seconds >= LONGEST_STEP or _running_away(stage):
            return False
        samples = sum(check.count or 0 for check in outcome.unmet if check.needed)
        if samples != self._progress[0]:
            self._progress = samples, seconds
        # A server that has stopped answering, or a figure that no reply has, must not hold the search.
        return seconds < 4 * max(self._progress[1], planned_seconds)

    def observe(self, stage: Stage, scenarios: Sequence[Check] = ()) -> str:
        """Take the figures of the planned step once it has drained, and say how it went.

        `scenarios` are the checks of each scenario that shares the run's SLO.
        """
        planned, early_reason, self._early_reason = self.planned, self._early_reason, None
        assert planned
        self._progress, outcome = (-1, 0.0), self._judge(stage)
        again = None if planned[:2] in self._repeated else _why_again(planned, stage, outcome)
        if not again:
            filled = self._planner.filled(planned, stage.duration_s)
            self._evidence.add(planned.load, stage, outcome.checks, scenarios, filled, planned.ramp)
        if early_reason and outcome.passed:
            ended_early = Subject("stage", stage.load).check(Kind.ENDED_EARLY, early_reason)
            outcome = Outcome([*outcome.checks, ended_early])
        step = Step(
            **asdict(stage),
            value=planned.load,
            passed=outcome.passed,
            ended_early=bool(early_reason),
            reason=why_not(outcome),
            purpose=planned.purpose,
        )
        step.checks = list(outcome.checks)
        if again:
            self._repeated.add(planned[:2])
            self._steps += [step] * bool(outcome.missed(Kind.ERROR_RATE))  # Failures are never hidden.
            return f"{again}, so this step is run again"
        self._steps.append(step)
        self._undrawn = [check for check in stage.checks if check.kind is Kind.DRAWN]
        undecided, e2e = _only_lacks_samples(outcome), stage.metrics["e2e_ms"]
        self._planner.note(planned, None if undecided else step.passed, e2e.mean / 1000 if e2e else None)
        self.planned = None if _went_down(self._steps) else self._planner.next()
        return (
            "too few requests to judge by itself" if undecided else step.reason or "passed"
        ) + self._outlook()

    def _outlook(self) -> str:
        if not (self.planned and self._evidence.thresholds):
            return ""
        if self.planned.purpose == "hold":
            return (
                f". Now holding {self.planned.load:,.5g} for {duration(self.planned.seconds)}, to confirm it"
            )
        if self.planned.purpose == "narrow" and all(step.purpose == "climb" for step in self._steps):
            left = _roughly(self._planner.seconds_left(self._evidence.quantile(0.7)))
            return f". Narrowing the answer down and holding it takes up to about {left}"
        return f". So far, {range_of(self._capacity(None))}"

    def _capacity(self, best: Step | None) -> Capacity:
        value = (best.users_held or best.value) if best else None
        low = max((step.value for step in self._steps if step.passed), default=None)
        missed = [
            step.value for step in self._steps if not (step.passed or _only_lacks_samples(step.outcome))
        ]
        high = min((load for load in missed if load > (low or 0)), default=None)
        capacity = Capacity(self._over, value, low, high)
        if value or (self.planned and self._evidence.thresholds):
            ends = [self._evidence.quantile(share) for share in (_TAIL, 1 - _TAIL)]
            least, most = (self._planner.rounded(min(end, self._planner.highest)) for end in ends)
            if self._over == "users" and self._evidence.limiting == BEND and value == self._planner.lowest:
                least = 1  # Throughput is as flat there as it would be anywhere past the bend.
            capacity.interval = min(least, value or least), max(most, value or most)
        return capacity

    def _limit(self, best: Step | None) -> Limit:
        limiting = self._evidence.limiting
        if self.planned:
            return "unfinished"
        if best and best.value >= self._planner.highest:
            return "max"
        if limiting == TESTER:
            return "tester"
        if not best:
            return "min"
        return "bend" if limiting == BEND and not self._evidence.bounded else "server"

    def _misses(self, condition: Condition | None, above: float) -> list[Step]:
        """The steps from `above` on that missed it, or else that missed anything, in rising load."""
        missed = sorted((s for s in self._steps if not s.passed and s.value >= above), key=lambda s: s.value)
        return [
            step
            for step in missed
            if any(not check.needed and condition_of(check) == condition for check in step.outcome.unmet)
            or (condition == TESTER and step.outcome.untrusted)
        ] or [step for step in missed if not _only_lacks_samples(step.outcome)]

    def _limited_by(self, condition: Condition, misses: Sequence[Step]) -> LimitedBy:
        near = [
            step for step in misses if step.value <= _NEAR * misses[0].value and not step.outcome.untrusted
        ][:_STEPS_SHOWN]
        limited_by = LimitedBy(*condition, [step.index for step in near or self._steps[-1:]])
        if condition.kind is Kind.ATTAINMENT:
            counts = {
                name: sum(s.slo.misses.get(name, 0) for s in misses) for s in misses for name in s.slo.misses
            }
            limited_by.figure = max(filter(counts.get, counts), key=counts.__getitem__, default=None)
        return limited_by

    def result(self, run: RunInfo | None = None) -> SearchResult:
        """`run`, once it has ended, tells what went wrong outside the steps."""
        best = self._steps[-1] if not self.planned and self._planner.confirmed else None
        limit, capacity, limiting = self._limit(best), self._capacity(best), self._evidence.limiting
        outside = self._undrawn if best else []
        if run:
            outside += [served.other_failures(run.other_failures), kept.workers(run, self._allow_untrusted)]
        checks = [capacity_check(limit), *outside]
        misses = self._misses(limiting, best.value if best else 0)
        if not best and (not misses or self._steps[-1].purpose == "hold"):
            misses = self._steps[-1:]
        has_limit = limiting and limit not in ("max", "unfinished")
        value, peak = capacity.value, self._peak
        result = SearchResult(
            format=FORMAT,
            verdict="",
            exit_status=int(Outcome(checks).status),
            checks=checks,
            capacity=capacity,
            limit=limit,
            limited_by=self._limited_by(limiting, misses) if limiting and has_limit else None,
            plan=plan_for(peak, value, self._config.cost_per_hour) if peak and value else None,
            allow_untrusted=self._allow_untrusted,
            best=len(self._steps) - 1 if best else None,
            throughput=best.throughput if best else None,
            cost=best.cost if best else None,
            warnings=list(self._warnings(capacity, best, misses[:1])),
            steps=self._steps,
        )
        remarks = [*reasons_of(outside), *filter(None, self._remarks(best, limiting))]
        said = verdict(result, next(iter(misses), None), self._evidence.bounded)
        result.verdict = " ".join([said, *map(sentence, remarks)])
        return result

    def _remarks(self, best: Step | None, limiting: Condition | None) -> Iterator[str | None]:
        if not best:
            yield _went_down(self._steps)
            return
        yield gave_up(best)
        if self._evidence.requests_each > 1:
            rate = number(best.throughput.requests_per_s)
            yield (
                "these rates, and search.peak, count conversations or flows as they begin; "
                f"the load that was held came to {rate} requests/s"
            )
        if limiting and limiting.kind is Kind.ERROR_RATE and not self._config.slo.max_error_rate:
            yield "no request may fail; to allow for some, set slo.max_error_rate"

    def _warnings(self, capacity: Capacity, best: Step | None, misses: Sequence[Step]) -> Iterator[str]:
        if late := lateness_at([*filter(None, [best]), *misses]):
            yield late
        if not (best and capacity.interval):
            return
        low, high = capacity.interval
        few = best.requests.sent < _FEW_REQUESTS
        if few or (high > _WIDE * low > _WIDE * (self._over == "users") and high - low > 1):
            why = (
                f"it was held for only {plural(best.requests.sent, 'request')}"
                if few
                else "its interval is wide"
            )
            yield f"The capacity is rough, as {why}. A longer search.step_duration makes it surer."
        failing = [s for s in self._steps if s.value <= best.value and s.outcome.missed(Kind.ERROR_RATE)]
        if failing:
            yield f"Within the capacity too, a step failed: at {failing[0].load}, {failing[0].reason}."
