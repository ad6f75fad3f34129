"""Judges a search's steps as they run, and says how it is going."""

import math
from collections.abc import Sequence

from msgspec.structs import asdict

from llm_users.config import Config
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.answers.search.answer import capacity_of, result_of, went_down
from llm_users.metrics.answers.search.evidence import Evidence
from llm_users.metrics.answers.search.planner import LONGEST_STEP, Pace, Planned, Planner
from llm_users.metrics.answers.search.result import Capacity, SearchResult, Step
from llm_users.metrics.answers.search.verdict import range_of
from llm_users.metrics.checks import Check, Kind, Outcome
from llm_users.metrics.judge import kept, served
from llm_users.metrics.judge.conditions import judge_step
from llm_users.metrics.judge.evidence import Subject
from llm_users.metrics.judge.verdict import why_not
from llm_users.metrics.summary import Stage
from llm_users.text.wording import duration, number

_RUNAWAY = 1.25
"""A rate this many times what the server completes ends its step early."""
_GUESSED_REQUESTS = 16
"""How many a server is taken to serve at once, until the search has met its limit."""


def _running_away(stage: Stage) -> bool:
    return bool(
        stage.rate and stage.queue and stage.queue.growing and (stage.queue.growth or 0) > _RUNAWAY - 1
    )


def _roughly(seconds: float) -> str:
    unit = 600 if seconds > 3600 else 60 if seconds > 120 else 10
    return duration(math.ceil(seconds / unit) * unit)


def _why_again(planned: Planned, stage: Stage, outcome: Outcome) -> str | None:
    """One pause of the machine, or one spell of failures in a short step, should not decide anything."""
    if outcome.untrusted or (outcome.slo_misses and stage.generator.met_on_time):
        return "the tester was late"
    if not (stage.requests.sent or stage.requests.dropped):
        return "no request was sent"
    failures = outcome.missed(Kind.ERROR_RATE)
    return failures.reason if failures and planned.purpose == "climb" else None


class Search:
    """Give `begin` the pace of the first replies. Then run `planned` until `is_over`, and `observe` it."""

    def __init__(self, config: Config, allow_untrusted: bool = False) -> None:
        assert config.search
        self._config, self._over = config, config.search.over
        self._allow_untrusted = allow_untrusted
        self._evidence = Evidence(config)
        self._planner = Planner(config, Pace(), self._evidence)
        self.planned: Planned | None = self._planner.next()
        """None when the search is over."""
        self.steps: list[Step] = []
        self.ranges: dict[int, Capacity] = {}
        """By a step's index, the capacity as it was known after that step, from the first miss on."""
        self.forecast = ""
        """How long it will take, once it has begun."""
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
        where = "beside the tenants" if self._config.workload.tenants else "on the idle server"
        self.forecast = (
            f"A reply takes {number(pace.reply)} s {where}. "
            f"The search will take about {_roughly(planner.seconds_left(at_once))}, "
            "or longer if the server takes only a few requests at a time."
        )
        return self.forecast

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
            self.steps += [step] * bool(outcome.missed(Kind.ERROR_RATE))  # Failures are never hidden.
            return f"{again}, so this step is run again"
        self.steps.append(step)
        self._undrawn = [check for check in stage.checks if check.kind is Kind.DRAWN]
        undecided, e2e = not (step.passed or step.missed), stage.metrics["e2e_ms"]
        self._planner.note(planned, None if undecided else step.passed, e2e.mean / 1000 if e2e else None)
        self.planned = None if went_down(self.steps) else self._planner.next()
        if self._evidence.thresholds:
            self.ranges[step.index] = capacity_of(self.steps, None, self._evidence, self._planner)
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
        if self.planned.purpose == "narrow" and all(step.purpose == "climb" for step in self.steps):
            left = _roughly(self._planner.seconds_left(self._evidence.quantile(0.7)))
            return f". Narrowing the answer down and holding it takes up to about {left}"
        return f". So far, {range_of(self.ranges[self.steps[-1].index])}"

    def result(self, run: RunInfo | None = None) -> SearchResult:
        """`run`, once it has ended, tells what went wrong outside the steps."""
        finished, waived = self.planned is None, self._allow_untrusted
        outside = [*self._undrawn] if finished and self._planner.confirmed else []
        if run:
            outside += [served.other_failures(run.other_failures), kept.workers(run, waived)]
        state = self._config, self.steps, self._evidence, self._planner
        return result_of(*state, finished=finished, outside=outside, allow_untrusted=waived)
