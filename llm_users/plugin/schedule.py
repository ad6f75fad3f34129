"""Which load applies when. The master builds the schedule, and each worker follows it on its own. No I/O."""

import math
from collections.abc import Sequence

import msgspec

from llm_users.config import Load, Stage
from llm_users.datatypes.run_info import Phase


class Schedule(msgspec.Struct, tag=True, kw_only=True):
    """Times are Unix seconds on the master's clock. Outside the phases nothing is sent."""

    start: float = math.inf
    measured_from: float = math.inf
    measured_to: float | None = None
    phases: list[Phase] = []
    workers: int = 1
    server_loading: bool = False
    """The server has given nothing but 503, and the warm-up lasts until that changes."""
    spacing: float = 0.0
    """Seconds between the first requests of users that start, over all workers."""

    @property
    def end(self) -> float:
        return self.phases[-1].until if self.phases else self.start

    def phase_at(self, time: float) -> Phase | None:
        for phase in self.phases:
            if phase.start <= time < phase.until:
                return phase
        return None

    def stagger(self, place: int) -> float:
        """How long a worker holds back its first user, as Locust starts a second's users on all at once."""
        at_once = max(int(round(1 / self.spacing, 6)), 1)
        return place % at_once * self.spacing

    def next_start(self, time: float) -> float | None:
        return next((phase.start for phase in self.phases if phase.start > time), None)

    def add_load(self, load: Load, start: float) -> None:
        """Warm-up comes on top of the duration or the stages, at the load with which they begin."""
        self.measured_from = start + load.warmup
        if load.stages:
            self.add_warm_up(load.stages[0], start, self.measured_from)
            self.add_stages(load.stages, self.measured_from)
        else:
            end = None if load.duration is None else self.measured_from + load.duration
            self.phases.append(Phase(start=start, end=end, users=load.users, rate=load.rate))
        self.measured_to = self.phases[-1].end

    def add_warm_up(self, like: Load | Stage, start: float, end: float) -> None:
        if end > start:
            self.phases.append(Phase(start=start, end=end, users=like.users, rate=like.rate))

    def add_stages(self, stages: Sequence[Stage], start: float) -> None:
        for index, each in enumerate(stages, sum(phase.stage is not None for phase in self.phases)):
            end = start + each.duration
            phase = Phase(start=start, end=end, users=each.users, rate=each.rate, to=each.to)
            phase.stage, phase.judge = index, each.judge
            self.phases.append(phase)
            start = end

    def restart_at(self, time: float) -> None:
        """Everything before `time` becomes warm-up, and what was planned after it is dropped."""
        self.end_at(time)
        for phase in self.phases:
            phase.stage = None
        self.measured_to = None

    def change_rate(self, rate: float, time: float) -> None:
        """Use `rate` from `time` on, which must be before the end of the last phase."""
        last = self.phases[-1]
        if time > last.start:
            self.phases.append(Phase(start=time, end=last.end, rate=rate))
            last.end = time
        else:
            last.rate = rate

    def end_at(self, time: float) -> None:
        """A ramp that is cut short keeps its slope."""
        self.phases = [phase for phase in self.phases if phase.start < time]
        for phase in self.phases:
            if phase.until > time:
                if phase.to is not None:
                    first = phase.users if phase.users is not None else phase.rate or 0
                    phase.to = first + (phase.to - first) * (time - phase.start) / (phase.until - phase.start)
                phase.end = time
