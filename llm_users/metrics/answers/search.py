"""The highest load that meets the SLO. This chooses the steps, and the plugin runs them."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from llm_users.config import Config
from llm_users.datatypes.run_info import RunInfo
from llm_users.errors import InputError
from llm_users.metrics.checks import Check, Kind, Outcome, reasons_of
from llm_users.metrics.judge import kept, served
from llm_users.metrics.judge.conditions import judge_step
from llm_users.metrics.judge.evidence import RUN, Subject
from llm_users.metrics.judge.verdict import gave_up, why_not
from llm_users.metrics.summary import FORMAT, Cost, Stage, Throughput
from llm_users.text.wording import plural, sentence

Limit = Literal["server", "bend", "max", "min", "tester", "unfinished"]

_PRECISION = 1.05
_RUNAWAY = 1.25
"""A rate this many times what the server completes ends its step early."""
_FEW_REQUESTS = 100
_LONGEST_STEP = 3600


class Step(Stage, omit_defaults=True):
    """A stage's figures, with the checks that a search asks of it. `passed` and `reason` restate those."""

    value: int | float
    passed: bool
    ended_early: bool
    reason: str | None


class Capacity(Struct):
    over: Literal["rate", "users"]
    value: int | float | None
    low: int | float | None
    high: int | float | None
    interval: tuple[float, float] | None = None
    """Where the true capacity lies, with 90% confidence."""


class SearchResult(Struct):
    """search.json."""

    format: int
    verdict: str
    exit_status: int
    checks: list[Check]
    """They decide `exit_status`. Each step has checks of its own."""
    capacity: Capacity
    limit: Limit
    allow_untrusted: bool
    best: int | None
    throughput: Throughput | None
    cost: Cost | None
    warnings: list[str]
    steps: list[Step]


def capacity_check(limit: Limit) -> Check:
    """Whether the search found a capacity of the server's."""
    if limit == "tester":
        return RUN.check(Kind.LATENESS, "the limit was the tester")
    found = limit in ("server", "max")
    return RUN.check(
        Kind.CAPACITY, None if found else "no capacity was found", undecided=limit == "unfinished"
    )


def _running_away(stage: Stage) -> bool:
    """Measured by the requests that really came, as a few random arrivals may be far from the rate."""
    queue = stage.queue
    if not (stage.rate and queue and queue.growing):
        return False
    return min(stage.rate, queue.arrived_per_s or 0) > _RUNAWAY * (queue.served_per_s or 0)


class Search:
    """Doubles the load from `min` until a step fails, then bisects between the last pass and that."""

    def __init__(self, config: Config, allow_untrusted: bool = False) -> None:
        if config.search is None:
            raise InputError(
                "The config has no `search` section. Add one, such as "
                "`search: {over: rate, min: 1, max: 100, step_duration: 30}`."
            )
        plan = config.search
        self._plan = plan.model_copy(update={"min": plan.min or 1.0, "step_duration": plan.step_duration or 30})
        self._slos = [config.slo, *(s.slo for s in config.workload.scenarios if s.slo is not None)]
        self._steps: list[Step] = []
        self._early_reason: str | None = None
        self._undrawn: list[Check] = []
        """A low step may well lack a rare scenario, but the best one must not."""
        self._repeated: set[float] = set()
        self._allow_untrusted = allow_untrusted
        self._progress = (-1, 0.0)
        """The samples that undecided percentiles have in the running step, and when they last grew."""

    def _bracket(self) -> tuple[Step | None, Step | None]:
        """The highest step that passed and the lowest that did not."""
        passed = [step for step in self._steps if step.passed]
        failed = [step for step in self._steps if not step.passed]
        return passed[-1] if passed else None, failed[-1] if failed else None

    def next_load(self) -> float | None:
        """The users or the rate to try next; None when the search is over."""
        plan, (passed, failed) = self._plan, self._bracket()
        users = plan.over == "users"
        if passed is None:
            return None if failed else int(plan.min) if users else plan.min
        low = passed.value
        if failed is None:
            top = int(plan.max) if users else plan.max
            return min(low * 2, top) if low < top else None
        high = failed.value
        if users:
            return int(low + high) // 2 if high - low > 1 else None
        return float(f"{math.sqrt(low * high):.4g}") if high > low * _PRECISION else None

    def _judge(self, stage: Stage) -> Outcome:
        full = [
            step.queue.served_per_s or 0
            for step in self._steps
            if step.queue and step.queue.growing and not (step.passed or step.outcome.untrusted)
        ]
        return Outcome(judge_step(stage, self._allow_untrusted, max(full, default=None)))

    def hopeless(self, stage: Stage) -> bool:
        """Whether the running step is already sure to fail, so that it can be ended now."""
        if self._early_reason is None and self._cannot_recover(stage):
            self._early_reason = why_not(self._judge(stage))
        return self._early_reason is not None

    def _cannot_recover(self, stage: Stage) -> bool:
        """It has twice the misses that a whole step affords by the most lenient SLO, or a runaway queue."""
        slo, requests, done = stage.slo, stage.requests, stage.duration_s / self._plan.step_duration
        if not 0 < done < 1:
            return False
        expected = (
            stage.rate * self._plan.step_duration
            if stage.rate
            else (requests.sent + (stage.users or 0)) / done
        )
        failed = requests.failed + requests.dropped - stage.generator.tester_errors
        misses_and_afforded = [
            (failed, expected * max(each.max_error_rate for each in self._slos)),
            (slo.judged - slo.good - failed, expected * max(1 - each.attainment for each in self._slos)),
            *(
                (each.over, max(expected, each.needed) * (1 - each.percent / 100))
                for each in slo.percentiles
                if each.metric != "itl_ms"
            ),
        ]
        if stage.outcome.slo_misses and any(
            misses > 2 * afforded + 2 for misses, afforded in misses_and_afforded
        ):
            return True
        e2e = stage.metrics["e2e_ms"]
        return bool(done > 1 / 3 and e2e and stage.duration_s > 5 * e2e.min / 1000 and _running_away(stage))

    def needs_more(self, stage: Stage) -> bool:
        """Whether a step whose time is up should go on, because a percentile cannot be decided yet."""
        outcome, seconds = stage.outcome, stage.duration_s
        nothing_yet = not stage.requests.sent and any(slo.percentiles for slo in self._slos)
        if not (outcome.needs_samples or nothing_yet) or seconds >= _LONGEST_STEP or _running_away(stage):
            return False
        samples = sum(check.count or 0 for check in outcome.unmet if check.needed)
        if samples != self._progress[0]:
            self._progress = samples, seconds
        # A server that has stopped answering, or a figure that no reply has, must not hold the search.
        slowest = e2e.max / 1000 if (e2e := stage.metrics["e2e_ms"]) else 0
        count, since = self._progress
        between = since / count if count else 1 / (stage.rate or math.inf)
        return seconds - since < max(self._plan.step_duration, 2 * slowest, 10 * between)

    def observe(self, stage: Stage) -> str:
        """Take the figures of the step that `next_load` asked for, once it has drained. Says how it went."""
        value, early_reason, self._early_reason = self.next_load(), self._early_reason, None
        assert value is not None
        self._progress, outcome = (-1, 0.0), self._judge(stage)
        only_for_lateness = outcome.slo_misses and stage.generator.met_on_time
        if (outcome.untrusted or only_for_lateness) and value not in self._repeated:
            self._repeated.add(value)  # One pause of the machine should not end the search.
            return "the tester was late, so this step is run again"
        if early_reason and outcome.passed:
            outcome = Outcome(
                [*outcome.checks, Subject("stage", stage.load).check(Kind.ENDED_EARLY, early_reason)]
            )
        step = Step(
            **asdict(stage),
            value=value,
            passed=outcome.passed,
            ended_early=bool(early_reason),
            reason=why_not(outcome),
        )
        step.checks = list(outcome.checks)
        self._steps.append(step)
        if step.passed:
            self._undrawn = [check for check in stage.checks if check.kind is Kind.DRAWN]
        return step.reason or "passed"

    def _limit(self) -> Limit:
        passed, failed = self._bracket()
        if self.next_load() is not None:
            return "unfinished"
        if failed is None:
            return "max"
        if failed.outcome.untrusted:
            return "tester"
        return "server" if passed else "min"

    def result(self, run: RunInfo | None = None) -> SearchResult:
        """`run`, once it has ended, tells what went wrong outside the steps."""
        outside = (
            [served.other_failures(run.other_failures), kept.workers(run, self._allow_untrusted)]
            if run
            else []
        )
        limit, (passed, failed) = self._limit(), self._bracket()
        outside += self._undrawn
        checks = [capacity_check(limit), *outside]
        remarks = [*reasons_of(outside), *filter(None, [gave_up(passed) if passed else None])]
        low, high = (step.value if step else None for step in (passed, failed))
        return SearchResult(
            format=FORMAT,
            verdict=" ".join([self._verdict(), *map(sentence, remarks)]),
            exit_status=int(Outcome(checks).status),
            checks=checks,
            capacity=Capacity(
                self._plan.over, value=(passed.users_held if passed else None) or low, low=low, high=high
            ),
            limit=limit,
            allow_untrusted=self._allow_untrusted,
            best=self._steps.index(passed) if passed else None,
            throughput=passed.throughput if passed else None,
            cost=passed.cost if passed else None,
            warnings=self._warnings(),
            steps=self._steps,
        )

    def _verdict(self) -> str:
        limit, (passed, failed) = self._limit(), self._bracket()
        low, high = (step.load if step else "" for step in (passed, failed))
        reason = failed.reason if failed else ""
        met = f"the SLO is met at {low}" if passed else "no load was shown to meet the SLO"
        if failed and failed.outcome.needs_samples and limit in ("min", "server"):
            return sentence(f"{met}; at {high}, {reason}")
        if limit == "min":
            return f"Even search.min, {high}, does not meet the SLO: {reason}."
        if limit == "tester":
            return f"The limit was the tester, not the server: {met}, and at {high} {reason}."
        if limit == "max":
            return f"The SLO is still met at search.max, {low}; raise it to find the limit."
        if limit == "unfinished":
            known = [*([f"met at {low}"] if passed else []), *([f"missed at {high}"] if failed else [])]
            return "The search did not finish" + (f": the SLO is {' and '.join(known)}." if known else ".")
        return f"The highest load that meets the SLO is {low}; at {high}, {reason}."

    def _warnings(self) -> list[str]:
        passed, failed = self._bracket()
        found = [
            f"At {step.load}: {step.generator.message}"
            for step in (passed, failed)
            if step and step.generator.message
        ]
        if passed and (count := passed.slo.judged + passed.slo.cut_off_within) < _FEW_REQUESTS:
            found.append(
                f"The best step had only {plural(count, 'request')}, so the capacity is rough. "
                "Lengthen search.step_duration."
            )
        return found
