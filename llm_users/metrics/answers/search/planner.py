"""Which load a search tries next, and for how long. It climbs, narrows the answer down, and holds it."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from llm_users.config import Config
from llm_users.datatypes.record import Record
from llm_users.metrics.answers.search.evidence import RISK, Evidence
from llm_users.metrics.answers.search.result import Purpose

LONGEST_STEP = 3600
_NARROWING = (1, 1, 1, 1, 2, 2, 3, 3, 4, 4)
"""The lengths of the steps that narrow the answer down, as multiples of `search.step_duration`."""
_AIMS = (0.5, 0.8)
"""The quantiles of the capacity that they try in turn. Loads above it show how steeply the misses rise."""
_HOLD, _MOST_HOLDS = 4, 6
_SHORTEST_CLIMB, _SHORTEST_STEP, _SHORTEST_HOLD = 5, 10, 60
"""Seconds, where `search.step_duration` is left out."""
_LONGEST_WAIT, _LONGEST_WAIT_UNBOUNDED = 480, 30
"""For the requests that a step should have. With no bound, there are no rare misses to wait for."""
_FEWEST_ARRIVALS = 4
_LOWEST = 1 / 16
"""Without `search.min`, the lowest rate is this share of the first, which keeps one request open."""
_PROBE_SECONDS, _LONGEST_PROBE = 10, 120


class Pace(NamedTuple):
    """The seconds that things take for a single user."""

    reply: float = 1
    cycle: float = 1
    """From one request to the next."""
    conversation: float = 1
    answered: bool = False
    """Whether any request succeeded. If none did, the times are only a guess."""


class Planned(NamedTuple):
    purpose: Purpose
    load: int | float
    seconds: float
    ramp: float
    drain: float
    may_go_on: bool
    """It is extended while a percentile, or a scenario with an SLO of its own, has too few samples."""


def pace_of(records: Sequence[Record], seconds: float, waiting: bool) -> Pace | None:
    """From what one user has got in `seconds`, if that is enough. `waiting`: it has a request open."""
    firsts = [record for record in records if record.turn == 1]
    # The calls of a flow are all first turns, and share a conversation.
    flows = {record.conversation: record.start for record in reversed(firsts)}
    starts = sorted(flows.values()) if len(flows) > 1 else [record.start for record in firsts]
    good = [record for record in records if record.status != "failed"]
    patience = _PROBE_SECONDS if len(starts) > 2 or not good else _LONGEST_PROBE
    if len(starts) <= 5 and (seconds < patience or (waiting and not records)):
        return None
    if not good:
        return Pace()
    # The first reply is often slow, as the server loads or compiles something.
    warm, starts = good[1:] or good, starts[1:]
    reply = max(fmean(record.e2e_ms or 0 for record in warm) / 1000, 0.001)
    cycle = max((warm[-1].start - warm[0].start) / max(len(warm) - 1, 1), reply)
    conversation = (starts[-1] - starts[0]) / (len(starts) - 1) if starts[1:] else seconds
    return Pace(reply, cycle, max(conversation, cycle), answered=True)


class Planner:
    def __init__(self, config: Config, pace: Pace, evidence: Evidence) -> None:
        assert config.search
        self._load, self._search, self._pace, self._evidence = config.load, config.search, pace, evidence
        self.over, self._users = self._search.over, self._search.over == "users"
        shares = [1 - slo.attainment for slo in evidence.slos if slo.limits]
        shares += [1 - bound.percent / 100 for slo in evidence.slos for bound in slo.percentiles]
        self._allowed = min([0.01, *filter(None, shares)])
        self.highest = self._search.max
        self.first = self._search.min or min(
            self.rounded(1 if self._users else 1 / pace.conversation), self.highest
        )
        self.lowest = self.first
        if pace.answered and not (self._search.min or self._users):
            self.lowest = self.rounded(self.first * _LOWEST)
        self._done: list[tuple[Planned, bool | None]] = []
        self._replies = {0.0: pace.reply}
        """The mean e2e at each load that was not missed."""

    def note(self, planned: Planned, passed: bool | None, reply: float | None) -> None:
        """`passed` is None for a step with too few samples to tell."""
        self._done.append((planned, passed))
        if passed is not False and reply:
            self._replies[planned.load] = reply

    def _loads(self, *purposes: Purpose) -> list[float]:
        return [planned.load for planned, _ in self._done if planned.purpose in purposes]

    def rounded(self, load: float) -> int | float:
        return int(load) if self._users else float(f"{load:.3g}")

    def within(self, load: float) -> int | float:
        """The ends of the range are tried just as they are written."""
        load = self.rounded(load) if self.lowest < load < self.highest else load
        load = min(max(load, self.lowest), self.highest)
        return int(load) if self._users else load

    def reply_at(self, load: float) -> float:
        return self._replies[max(each for each in self._replies if each <= load)]

    def filled(self, planned: Planned, seconds: float) -> float:
        """The share of a step in which the server was neither filling up, nor emptying at its end."""
        lost = planned.ramp / 2 + max(
            self.reply_at(planned.load), self._pace.conversation / 2 * (not self._users)
        )
        return max(1 - lost / max(seconds, 0.001), 0.5)

    def _plan(self, purpose: Purpose, load: float, count: int = 0) -> Planned:
        """A step lasts for several replies, so that the server fills up, and for enough requests to judge.

        `count` is of the narrowing steps before it.
        """
        load, pace, written = self.within(load), self._pace, self._search.step_duration
        reply = self.reply_at(load)
        cycle = pace.cycle + reply - pace.reply
        if self._users:
            # Users that pause between requests would be a burst if they all started sooner than that.
            ramp, per_s, settling = max(self._load.ramp, cycle - reply), load / cycle, 3 * cycle
        else:
            ramp, per_s, settling = 0, load * pace.conversation / pace.cycle, 5 * reply
        settling = max(settling, 1.5 * ramp, 1.5 * pace.conversation)
        longest = _LONGEST_WAIT if self._evidence.bounded else _LONGEST_WAIT_UNBOUNDED
        step = written or min(max(2 / self._allowed / per_s, _SHORTEST_STEP), longest)
        least = 0 if self._users else _FEWEST_ARRIVALS / load
        if purpose == "climb":
            seconds = max(written or _SHORTEST_CLIMB, settling, least)
        elif purpose == "narrow":
            seconds = max(step * _NARROWING[count], 2 * settling, least)
        else:
            seconds = max(_HOLD * max(step, settling, least), 0 if written else _SHORTEST_HOLD)
        seconds = float(f"{min(seconds, max(LONGEST_STEP, written or 0)):.2g}")
        slos = self._evidence.slos
        may_go_on = purpose == "hold" and (len(slos) > 1 or bool(slos[0].percentiles))
        return Planned(
            purpose, load, max(seconds, written or 0), ramp, max(self._load.drain, 3 * reply), may_go_on
        )

    def seconds_left(self, capacity: float) -> float:
        """A guess, for a search that has yet to narrow its answer down."""
        top = max([self.first / 2, *self._loads("climb")])
        doublings = math.ceil(math.log2(self.within(2 * capacity) / top))
        steps = [self._plan("climb", top * 2**times) for times in range(1, doublings + 1)]
        if self.lowest < self.highest:
            steps += [self._plan("narrow", capacity, count) for count in range(len(_NARROWING))]
        return sum(step.seconds for step in (*steps, self._plan("hold", capacity)))

    def _safe(self) -> float:
        hold = self._plan("hold", self._evidence.quantile(0.5))
        return self._evidence.safe_load(hold.load * hold.seconds)

    @property
    def confirmed(self) -> bool:
        """Whether the last step was a hold that passed, and all steps together still speak for its load."""
        planned, passed = self._done[-1]
        if planned.purpose != "hold" or not passed:
            return False
        no_lower = planned.load <= self.lowest or len(self._loads("hold")) >= _MOST_HOLDS
        if no_lower and self._evidence.chance_at(planned.load) > 0.5:
            return True
        return self._safe() >= planned.load * (1 if self._users else 0.98)

    def next(self) -> Planned | None:
        """None when the search is over."""
        evidence, tried = self._evidence, self._loads("climb", "narrow")
        if not tried:
            return self._plan("climb", self.first)
        if min(tried) <= self.lowest and evidence.quantile(1 - RISK) < self.lowest:
            return None
        if holds := self._loads("hold"):
            undecided = self._done[-1][1] is None
            if self.confirmed or undecided or len(holds) >= _MOST_HOLDS or holds[-1] <= self.lowest:
                return None
            return self._plan("hold", min(self._safe(), holds[-1] * 0.97 ** (2 ** (len(holds) - 1))))
        middle = evidence.quantile(0.5)
        if middle >= (higher := self.within(2 * max(tried))) > max(tried):
            return self._plan("climb", higher)
        if middle <= (lower := self.within(min(tried) / 2)) < min(tried):
            return self._plan("climb", lower)
        return self._narrow() or self._plan("hold", self._safe())

    def _narrow(self) -> Planned | None:
        """None once the answer is narrow enough. The more steps that has taken, the less one more can add."""
        evidence, count = self._evidence, len(self._loads("narrow"))
        low, high = (self.within(evidence.quantile(share)) for share in (RISK, 1 - RISK))
        spent = sum(_NARROWING[:count]) / sum(_NARROWING)
        if spent == 1 or math.log(high / low) <= max(0.25 * spent**2, evidence.precision):
            return None
        aim = min(evidence.quantile(_AIMS[count % len(_AIMS)]), self.highest)
        if self._users:
            aim = min(math.floor(aim), math.ceil(aim), key=lambda each: abs(evidence.chance_at(each) - 0.5))
        return self._plan("narrow", aim, count)
