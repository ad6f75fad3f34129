"""What the steps of a search have shown so far: for each condition, the load at which it stops being met."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from llm_users.config import Config
from llm_users.metrics.answers.search import curves
from llm_users.metrics.answers.search.curves import Misses, Threshold
from llm_users.metrics.answers.sweep import Served, bend_of, served_by
from llm_users.metrics.checks import Check, Kind, Outcome, State
from llm_users.metrics.stats.significance import binomial_tail
from llm_users.metrics.summary import Group, Stage

RISK = 0.1
"""The chance, at most, that the capacity is below the load which is given as the answer."""
_SIGNIFICANCE = 0.01
_MOST_SPARE = 0.12
NO_ROOM = 1e-6
"""The capacity where the tenants alone are too much, as loads lie on a log scale."""
_RARE = 0.001
"""Where no miss is allowed, the curve is fitted to this share. The hold must still have none."""


class Condition(NamedTuple):
    kind: Kind
    figure: str | None = None
    name: str | None = None
    """Of a scenario or a flow."""


BEND, TESTER = Condition(Kind.QUEUE), Condition(Kind.LATENESS)


def condition_of(check: Check) -> Condition:
    return Condition(check.kind, check.figure, None if check.scope == "stage" else check.name)


def _is_counted(check: Check) -> bool:
    """Whether it counts misses, and nothing but their number is in question."""
    in_doubt = check.state is State.UNDECIDED and not check.needed
    return check.allowed is not None and bool(check.count) and not in_doubt


def _open_ms(group: Group | None) -> float:
    return stats.mean * stats.count if group and (stats := group.metrics["e2e_ms"]) else 0


class _Tried(NamedTuple):
    load: float
    stage: Stage
    missed: list[Condition]
    """Only those whose misses are not counted, the most telling first."""
    filled: float
    ramp: float


class Evidence:
    def __init__(self, config: Config) -> None:
        assert config.search
        load, scenarios = config.load, config.workload.scenarios
        self._users, self._fewest = config.search.over == "users", config.search.min or 1
        self._burstiness = 0 if self._users or load.arrivals == "constant" else 1 / load.burstiness
        self._sharing = {each.name for each in scenarios if not each.slo or each.slo == config.slo}
        targets = {each.target for each in config.main_scenarios}
        self._in_queue = [each.name for each in scenarios if each.rate and each.target in targets]
        """The tenants that send to the main load's server, and not less when it is slow."""
        self.slos = [config.slo, *(each.slo for each in scenarios if each.slo)]
        self.bounded = any(slo.limits or slo.percentiles for slo in self.slos)
        self._tried: list[_Tried] = []
        self._counts = defaultdict[Condition, list[Misses]](list)
        self._allowed: dict[Condition, float] = {}
        self.thresholds: dict[Condition, Threshold] = {}
        """Only of the conditions that some request or step has missed."""

    def add(
        self,
        load: float,
        stage: Stage,
        checks: Sequence[Check],
        more: Sequence[Check],
        filled: float,
        ramp: float,
    ) -> None:
        """`checks` are the step's own, and `more` those of each scenario that shares the run's SLO."""
        outcome = Outcome(checks)
        missed = [condition_of(check) for check in outcome.unmet if not (_is_counted(check) or check.needed)]
        self._tried.append(_Tried(load, stage, [TESTER] if outcome.untrusted else missed, filled, ramp))
        counted = {condition_of(check): check for check in (*checks, *more) if _is_counted(check)}
        for condition, check in () if outcome.untrusted else counted.items():
            assert check.count
            # ITL is counted in gaps, and those of one request are far from independent.
            weight = min(10 * max(stage.requests.sent, 1) / check.count, 1)
            misses = Misses(load, (check.missed or 0) * weight, check.count * weight, filled)
            self._counts[condition].append(misses)
            self._allowed[condition] = check.allowed or _RARE
        self._fit()

    def _fit(self) -> None:
        self.thresholds = found = {
            condition: curves.of_bound(steps, self._allowed[condition], self._burstiness)
            for condition, steps in self._counts.items()
            if any(step.missed for step in steps) and self._stands_out(condition)
        }
        of_server = [each for each in self._tried if TESTER not in each.missed]
        for condition in dict.fromkeys(c for each in self._tried for c in each.missed if c != BEND):
            tried = self._tried if condition == TESTER else of_server
            passes = curves.of_passes(
                [(t.load, condition not in t.missed, t.stage.requests.sent) for t in tried]
            )
            found[condition] = min(passes, found.get(condition, passes), key=lambda each: each.quantile(RISK))
        if any(BEND in each.missed for each in of_server):
            found[BEND] = self._bend_of_rates(of_server)
        elif self._users and not self.bounded and (bend := self._bend_of_users(of_server)):
            found[BEND] = bend

    def _stands_out(self, condition: Condition) -> bool:
        """A scenario that shares the run's SLO counts by itself once it misses more often than the rest."""
        if condition.name not in self._sharing:
            return True
        (missed, among), (all_missed, of_all) = (
            (sum(step.missed for step in steps), sum(step.among for step in steps))
            for steps in (self._counts[condition], self._counts.get(condition._replace(name=None), ()))
        )
        chance = binomial_tail(round(missed), round(among), all_missed / max(of_all, 1))
        return chance < _SIGNIFICANCE / len(self._sharing)

    def _bend_of_users(self, tried: Sequence[_Tried]) -> Threshold | None:
        served = [
            found._replace(throughput=found.throughput / max(1 - each.ramp / 2 / each.stage.duration_s, 0.5))
            for each in tried
            if (found := served_by(each.stage)).throughput
        ]
        if bend_of(served) is None:
            return None
        bend = curves.bend_of_users(served)
        # Being past it is no miss, so it is the nearest user that counts, and never less than the fewest.
        return bend._replace(loads=np.maximum(bend.loads + 0.5, self._fewest))

    def _bend_of_rates(self, tried: Sequence[_Tried]) -> Threshold:
        """By the rate that really arrived, and by how fast latency rose, which shows what was left undone."""
        served, grew, beside = [], [], self._beside
        for load, stage, missed, filled, _ in tried:
            if (queue := stage.queue) and queue.growth is not None:
                arrived, behind = (
                    (queue.arrived_per_s or 0) / self.requests_each or load,
                    1 + max(queue.growth, 0),
                )
                # A server that is far behind, or still filling up, does not work at its steady speed.
                errors = 0.7 / math.sqrt(stage.requests.sent), 0.2 * math.log(behind), 0.3 * (1 - filled)
                served.append(Served(arrived + beside, (arrived + beside) / behind, math.hypot(*errors)))
                grew.append(BEND in missed)
        bend = curves.bend_of_rates(served, grew)
        return bend._replace(loads=np.maximum(bend.loads - beside, NO_ROOM))

    @property
    def _beside(self) -> float:
        """The rate of the main load that is as much work as the tenants that share its queue.

        A request's work is taken to be its time, in the steps in which the queue did not grow.
        """
        steps = [each for each in self._tried if BEND not in each.missed] or self._tried
        main = sum(_open_ms(each.stage.main_load) for each in steps)
        tenants = sum(_open_ms(each.stage.scenarios.get(name)) for each in steps for name in self._in_queue)
        if not (main and tenants):
            return 0
        return tenants / main * fmean([t.load for t in steps], [t.stage.duration_s for t in steps])

    @property
    def requests_each(self) -> float:
        """For each arrival at a rate, which may begin a conversation or a flow."""
        sent = sum((each.stage.main_load or each.stage).requests.begun for each in self._tried)
        arrivals = sum(each.load * each.stage.duration_s for each in self._tried)
        return (
            sent / arrivals
            if not self._users and sent > arrivals + 4 * math.sqrt(arrivals * (1 + self._burstiness))
            else 1
        )

    @property
    def limiting(self) -> Condition | None:
        return min(self.thresholds, key=lambda each: self.thresholds[each].quantile(0.5), default=None)

    @property
    def precision(self) -> float:
        """How narrow an answer is worth making. Only under a steady load is a bound a sharp limit."""
        return 0.15 if self._users and self.limiting == BEND else 0.08 if self._burstiness else 0.01

    def quantile(self, share: float) -> float:
        """Of the capacity, which is the lowest of the thresholds."""
        return min((each.quantile(share) for each in self.thresholds.values()), default=math.inf)

    def chance_at(self, load: float) -> float:
        """That the capacity is at least this."""
        return min((each.chance_at(load) for each in self.thresholds.values()), default=1)

    def safe_load(self, requests: float) -> float:
        """The highest load that very likely meets every condition, if so many requests are to confirm it."""
        loads = {condition: each.quantile(RISK) for condition, each in self.thresholds.items()}
        if self._users:
            if BEND in loads:
                loads[BEND] = self.thresholds[BEND].quantile(0.5)  # Nothing fails on either side of it.
            return min(loads.values(), default=math.inf)
        # A queue settles ever more slowly near its bend. N requests cannot vouch for the last 3 / √N.
        beside = self._beside
        requests *= 1 + beside / self.quantile(0.5)
        spare = min(3 * math.sqrt((self._burstiness + 0.1) / requests), _MOST_SPARE)
        if BEND in loads:
            bend = self.thresholds[BEND].quantile(0.5)
            loads[BEND] = min(loads[BEND], bend - spare * (bend + beside))
        safe = min(loads.values(), default=math.inf)
        if self.quantile(0.5) < max(each.load for each in self._tried):
            # A large batch takes minutes to fill, and until then the server takes more than it completes.
            completed = max(served_by(each.stage).throughput for each in self._tried) / self.requests_each
            safe = min(safe, completed - spare / 3 * (completed + beside))
        return safe
