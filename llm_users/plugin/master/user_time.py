"""Adds up the time that users were planned for, and that they were missing or turned away by the server."""

import math

from llm_users.datatypes.run_info import UserTime
from llm_users.plugin.master.run import Run
from llm_users.plugin.master.spawner import Spawner


class UserClock:
    def __init__(self, run: Run, spawner: Spawner) -> None:
        self._run, self._spawner = run, spawner
        self._last_tick = 0.0
        self._stopped_earlier: list[float] = []
        """In earlier stages. Workers forget those users once Locust has replaced them."""

    def tick(self) -> None:
        """Call several times a second. The users' present state is taken to have held since the last call."""
        run, now = self._run, self._run.now()
        phase, since, self._last_tick = run.schedule.phase_at(now), self._last_tick, now
        has_users = phase and (phase.closed_loop or any(each.users for each in run.config.workload.tenants))
        if not phase or not has_users or now <= run.schedule.measured_from:
            return
        seconds, times = now - max(since, phase.start, run.schedule.measured_from), run.info.user_time
        if not times or times[-1].stage != phase.stage:
            times.append(UserTime(stage=phase.stage))
            self._stopped_earlier = run.info.users_stopped
        time, users = times[-1], [worker.report.users for worker in run.workers.working]
        since_then = max(self._stopped_earlier, default=0)
        stopped = sorted(at for each in users for at in each.stopped if at > since_then)
        run.info.users_stopped = self._stopped_earlier + stopped
        missing, time.reached = 0.0, None
        if self._spawner.ramping:
            planned, running = self._spawner.progress(now - run.schedule.start)
            started = running + sum(len(each.stopped) for each in users)
            missing, time.reached = max(planned - started, 0), min(math.ceil(planned), started)
        time.seconds += seconds
        active = sum(each.active * phase.closed_loop + each.of_tenants for each in users)
        time.planned_s += seconds * (missing + active)
        time.unstarted_s += seconds * missing
        unjudged = run.info.unjudged_spans(run.config.slo.recovery)
        is_recovering = phase.judge and any(begin <= now - run.info.start < end for begin, end in unjudged)
        for each in () if is_recovering else users:
            for failure, count in each.held.items():
                time.held_s[failure] = time.held_s.get(failure, 0) + seconds * count
