"""Adds up the time that users were planned for, and that they were missing or turned away by the server."""

import math

from llm_users.datatypes.run_info import Phase, UserTime
from llm_users.plugin.master.run import Run
from llm_users.plugin.master.spawner import Spawner
from llm_users.plugin.messages import Users


class UserClock:
    def __init__(self, run: Run, spawner: Spawner) -> None:
        self._run, self._spawner = run, spawner
        self._last_tick = 0.0
        self._times: dict[tuple[int | None, str | None], UserTime] = {}
        """By stage and tenant."""
        self._stopped_earlier: list[float] = []
        """In earlier stages. Workers forget those users once Locust has replaced them."""

    def tick(self) -> None:
        """Call several times a second. The users' present state is taken to have held since the last call."""
        run, now = self._run, self._run.now()
        phase, since, self._last_tick = run.schedule.phase_at(now), self._last_tick, now
        if not phase or now <= run.schedule.measured_from:
            return
        seconds = now - max(since, phase.start, run.schedule.measured_from)
        users = [worker.report.users for worker in run.workers.working]
        if phase.closed_loop:
            self._add_main_load(phase, users, seconds)
        for tenant in (each.name for each in run.config.workload.tenants if each.users):
            time = self._time_of(phase, tenant)
            time.seconds += seconds
            time.planned_s += seconds * sum(each.of_tenants.get(tenant, 0) for each in users)
        unjudged = run.info.unjudged_spans(run.config.slo.recovery)
        if phase.judge and any(begin <= now - run.info.start < end for begin, end in unjudged):
            return  # The server still has time to recover.
        for whose, failure, count in (held for each in users for held in each.held):
            if whose or phase.closed_loop:
                held_s = self._time_of(phase, whose).held_s
                held_s[failure] = held_s.get(failure, 0) + seconds * count

    def _time_of(self, phase: Phase, tenant: str | None) -> UserTime:
        if (key := (phase.stage, tenant)) not in self._times:
            self._times[key] = UserTime(stage=phase.stage, tenant=tenant)
            self._run.info.user_time.append(self._times[key])
        return self._times[key]

    def _add_main_load(self, phase: Phase, users: list[Users], seconds: float) -> None:
        run = self._run
        if (phase.stage, None) not in self._times:
            self._stopped_earlier = run.info.users_stopped
        time, since_then = self._time_of(phase, None), max(self._stopped_earlier, default=0)
        stopped = sorted(at for each in users for at in each.stopped if at > since_then)
        run.info.users_stopped = self._stopped_earlier + stopped
        missing, time.reached = 0.0, None
        if self._spawner.ramping:
            planned, running = self._spawner.progress(run.now() - run.schedule.start)
            started = running + sum(len(each.stopped) for each in users)
            missing, time.reached = max(planned - started, 0), min(math.ceil(planned), started)
        time.seconds += seconds
        time.planned_s += seconds * (missing + sum(each.active for each in users))
        time.unstarted_s += seconds * missing
