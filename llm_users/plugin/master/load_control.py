"""Takes a run through its load: the config's, a user's own shape, or the steps of a search."""

import logging
import math
from collections.abc import Callable
from typing import Any

import gevent
from locust.env import Environment

from llm_users.config import Stage
from llm_users.datatypes.run_info import Phase
from llm_users.errors import InputError
from llm_users.metrics.answers.search import Search
from llm_users.metrics.answers.search.planner import Pace, Planned, pace_of
from llm_users.plugin import locust_compat
from llm_users.plugin.llm_user import is_llm_user
from llm_users.plugin.master.lifecycle import Ending, State
from llm_users.plugin.master.run import Run
from llm_users.plugin.master.spawner import Ramp, Spawner
from llm_users.plugin.master.user_time import UserClock

logger = logging.getLogger(__name__)

_POLL = 0.1
_LOOKS = 30
_LEAD = 0.3
"""Seconds between scheduling an open loop and its start, to deal the first jobs and open connections."""
_ONE_USER = Stage(users=1, duration=3600)


class LoadController:
    def __init__(self, environment: Environment, run: Run, spawner: Spawner, search: Search | None) -> None:
        self._environment, self._run, self._spawner, self.search = environment, run, spawner, search
        self._load, self._life, self._schedule = run.config.load, run.life, run.schedule
        self._shape = environment.shape_class
        self._ours = [each.__name__ for each in environment.user_classes if is_llm_user(each)]
        self._first = _ONE_USER if search else next(iter(self._load.stages), self._load)
        self._pacing_since = 0.0 if search else None
        """A search begins with a warm-up of one user, whose replies tell it where to start."""
        self._users: float | None = math.nan
        """The number that the schedule last asked for: None in an open loop, NaN in a ramp or a shape."""
        self._has_tenants = bool(run.config.workload.tenants)
        self._workers: set[str] = set()
        self._warned_of_mix = False
        self._last_step_check = 0.0
        self._user_clock = UserClock(run, spawner)

    def spawn_first_users(self, shape_tick: Ramp | None) -> None:
        """Start users before the schedule exists, so that `test_start`'s listeners use no measured time."""
        first = self._first
        if shape_tick:
            self._spawner.go([shape_tick])
        else:
            ramps = isinstance(first, Stage) and first.to is not None and not self._load.warmup
            self._set_users(first.users, 0 if ramps else self._load.ramp)

    def build_schedule(self) -> None:
        is_timed = self._first.users is None or self._has_tenants
        self._schedule.start = round(self._run.now() + _LEAD * is_timed, 6)
        self._plan_from(self._schedule.start)
        self._workers = {worker.id for worker in self._run.workers.working}
        if self._shape:
            self._shape.reset_time()

    def _plan_from(self, start: float) -> None:
        schedule = self._schedule
        if self.search:
            schedule.measured_from = start + _ONE_USER.duration
            schedule.add_warm_up(_ONE_USER, start, schedule.measured_from)
            self._pacing_since, self._run.first_records = start, []
        else:
            schedule.add_load(self._load, start)

    def play(self) -> None:
        """Return when the run has an ending."""
        if self.search:
            self._search(self.search)
        else:
            self._follow()
        self._life.end(Ending.SEARCH if self.search else Ending.TIME)

    def end_load(self) -> None:
        schedule, now = self._schedule, self._run.now()
        if schedule.server_loading:
            schedule.measured_from = now
            if not self._life.interrupted:
                self._life.fail(self._never_ready())
        if self._life.ending and self._pacing_since is not None:
            schedule.measured_from = now
        all_ended = self._life.ending is Ending.REQUESTS or (
            self._life.ending is Ending.WORKLOAD and not self._has_tenants
        )
        if all_ended and now < schedule.end:
            schedule.measured_to = None  # The last reply ends the measured time.
        elif not self.search:
            schedule.measured_to = min(max(now, schedule.measured_from), schedule.end)
        schedule.end_at(now)
        self._run.publish()

    def change_users(self, users: int, rate: float) -> None:
        """Called for the web UI's Edit, and for Locust's keys at the terminal."""
        if self._load.stages or self.search or self._load.users is None:
            raise InputError("users cannot be changed in a run with a rate, stages or a trace.")
        if self._life.ending or not self._schedule.phase_at(self._run.now()):
            raise InputError("the run is ending, so its users cannot be changed.")
        self._run.warn(
            f"The users were changed from {self._spawner.users} to {users} after "
            f"{self._run.now() - self._schedule.start:.0f} s, so the figures mix both."
        )
        self._run.info.load_changed = True
        self._spawner.go([Ramp(users, rate, self._environment.user_classes)], self._set_spacing)

    def _follow(self, give_up: Callable[[], bool] = lambda: False) -> None:
        """Keep the users as the schedule says, until it ends or the run has an ending."""
        schedule, current = self._schedule, None
        while (now := self._run.now()) < schedule.end:
            self._observe()
            if self._life.ending or give_up():
                return
            phase = schedule.phase_at(now)
            if phase and phase is not current and not self._shape:
                self._apply(current := phase)
            warming_up = max(now, schedule.start) < schedule.measured_from
            if schedule.server_loading:
                self._life.enter(State.WAITING_FOR_SERVER, self._run.first_replies.message)
            elif self._pacing_since is not None:
                self._life.enter(State.WARMING_UP, "timing the first replies")
            else:
                self._life.enter(State.WARMING_UP if warming_up else State.RUNNING)
            gevent.sleep(min(phase.until - now, _POLL) if phase else _POLL)

    def _apply(self, phase: Phase) -> None:
        if phase.to is not None and phase.users is not None:
            classes = self._environment.user_classes
            rate = abs(phase.to - phase.users) / (phase.until - phase.start)
            self._users = math.nan
            ramps = [Ramp(phase.users, None, classes), Ramp(round(phase.to), rate or None, classes)]
            self._spawner.go(ramps, self._set_spacing)
        elif phase.users != self._users:
            step = self.search and self._pacing_since is None and self.search.planned
            self._set_users(phase.users, step.ramp if step else self._load.ramp)

    def _observe(self) -> None:
        run, workers = self._run, self._run.workers
        run.look_for_workers()
        working = {worker.id for worker in workers.working}
        if working and working != self._workers:
            self._workers = working
            self._spawner.again()
            run.publish()
        run.users = None if self._users is None else self._spawner.users
        self._user_clock.tick()
        self._wait_out_503s()
        left = workers.budget.left if workers.budget else None
        out_of_work = self._users_are_done() or run.dealer.done
        in_flight = 0 if out_of_work and self._has_tenants else run.in_flight  # Tenants never run out.
        self._life.observe(len(working), in_flight + run.first_replies.undecided, left, out_of_work)

    def _wait_out_503s(self) -> None:
        """While a server that is loading answers 503, the run stays in a warm-up. Then it starts afresh."""
        run, schedule, replies, first = self._run, self._schedule, self._run.first_replies, self._first
        replies.decide(run.now(), run.workers.oldest_open)
        if replies.loading != schedule.server_loading:
            schedule.server_loading, start = replies.loading, run.next_change
            schedule.restart_at(start)
            if replies.loading:
                logger.info("The server answers 503 (%s). Waiting for it.", replies.message)
                schedule.measured_from = start + run.config.target.ready_timeout
                users, rate = 1 if first.users == 0 else first.users, 1 if first.rate == 0 else first.rate
                schedule.phases.append(Phase(start=start, end=schedule.measured_from, users=users, rate=rate))
            else:
                waited = start - schedule.start
                run.warn(f"The server answered 503 at first, so the first {waited:.0f} s count as warm-up.")
                self._plan_from(start)
            run.publish()
        run.store_batches()

    def _never_ready(self) -> InputError:
        seconds, said = self._run.now() - self._schedule.start, self._run.first_replies.message
        return InputError(
            f"the server was not ready after {seconds:.0f} s: it answered every request with 503 ({said}). "
            "Look at the server's log, or raise target.ready_timeout."
        )

    def _users_are_done(self) -> bool:
        """Whether every LLM user has run out of workload, has stopped, or has tasks that always raise."""
        reports = [worker.report for worker in self._run.workers.working]
        if self._spawner.ramping or not reports:
            return False
        planned = self.search or self._load.stages or self._shape
        expected = len(reports) * len(self._ours) if self._users is None else self._count_ours(not planned)
        if planned or sum(report.users.done for report in reports) < max(expected, 1):
            return False
        if any(report.users.active for report in reports):
            return False
        if error := next((report.users.error for report in reports if report.users.error), None):
            if self._load.requests:
                self._life.fail(
                    InputError(
                        f"load.requests cannot be reached, as the tasks only raise {error}.",
                        key="load.requests",
                    )
                )
            return False
        others_go_on = len(self._ours) < len(self._environment.user_classes) and not self._load.requests
        return not (others_go_on and any(report.users.stopped for report in reports))

    def _count_ours(self, needed: bool) -> int:
        """How many of the spawned users are LLM users. With `needed`, having none fails the run."""
        assert self._environment.runner
        spawned, asked = locust_compat.spawned(self._environment.runner), self._spawner.users
        ours = sum(spawned.get(name, 0) for name in self._ours)
        if asked and not ours and needed and len(self._ours) < len(self._environment.user_classes):
            names = " or ".join(self._ours)
            self._life.fail(
                InputError(
                    f"no user is of the class {names}. Raise load.users (-u), or its weight.",
                    key="load.users",
                )
            )
        elif 0 < ours < sum(spawned.values()) and not self._warned_of_mix:
            self._warned_of_mix = True
            self._run.warn(
                f"Of the {asked} users asked for, {ours} send LLM requests; the classes' "
                "`weight` and `fixed_count` decide. Figures by users name the whole number."
            )
        return ours

    def _set_users(self, users: int | None, seconds: float) -> None:
        """An open loop has no users of ours, and one of each other class, or its `fixed_count`."""
        self._users, classes = users, self._environment.user_classes
        if users is None:
            classes = [each for each in classes if not is_llm_user(each)]
            users, seconds = sum(each.fixed_count or 1 for each in classes), 0
        elif self._pacing_since is not None:
            classes, seconds = [each for each in classes if is_llm_user(each)], 0
        added = users - self._spawner.users
        rate = added / seconds if added > 0 and seconds else None
        self._spawner.go([Ramp(users, rate, classes or None)], self._set_spacing)

    def _set_spacing(self, ramp: Ramp) -> None:
        self._schedule.spacing = 1 / ramp.rate if ramp.rate else 0.0
        if self._run.running:
            self._run.publish()

    def _search(self, search: Search) -> None:
        run = self._run
        while True:
            self._follow(lambda: self._step_is_over(search))
            if self._life.ending or self._schedule.server_loading:
                return
            pace, cut_off = self._pace(), 0
            self.end_load()
            run.drain(search.planned.drain if search.planned else None)
            self._observe()
            if self._life.ending:
                return
            if self._pacing_since is not None:
                logger.info("%s", search.begin(pace or Pace()))
            else:
                stage = run.tally.stage(len(run.info.stages) - 1)
                logger.info(
                    "%s: %s.", stage.load, search.observe(stage, run.tally.scenario_checks(stage.index))
                )
                cut_off = stage.requests.cut_off
            self._set_users(None, 0)
            self._wait_for_empty_queue(cut_off)
            if self._life.ending or not search.planned:
                return
            self._add_step(search.planned)

    def _pace(self) -> Pace | None:
        run, since = self._run, self._pacing_since
        return None if since is None else pace_of(run.first_records, run.now() - since, run.in_flight > 0)

    def _add_step(self, planned: Planned) -> None:
        schedule, config = self._schedule, self._run.config
        assert config.search
        load: dict[str, Any] = {config.search.over: planned.load}
        step, start = Stage(duration=planned.seconds, **load), round(self._run.now() + _LEAD, 6)
        if self._pacing_since is not None:
            schedule.add_warm_up(step, start, start + self._load.warmup)
            self._pacing_since, start = None, start + self._load.warmup
            schedule.measured_from = start
        schedule.add_stages([step], start)
        if planned.may_go_on:
            schedule.phases[-1].end = None
        self._run.publish()

    def _step_is_over(self, search: Search) -> bool:
        """Checked at most once a second, and when its time is up."""
        run, step, now = self._run, self._schedule.phases[-1], self._run.now()
        if step.stage is None or not search.planned:
            return not self._schedule.server_loading and self._pace() is not None
        seconds, last = search.planned.seconds, max(self._last_step_check, step.start)
        if not (now - last >= max(seconds / _LOOKS, 1) or last < step.start + seconds <= now):
            return False
        self._last_step_check = now
        return search.is_over(run.tally.stage(step.stage))

    def _wait_for_empty_queue(self, cut_off: int) -> None:
        """A server may keep working on cancelled requests. Wait up to `load.drain` for its queue to empty."""
        run, samples, began = self._run, self._run.server_samples, self._run.now()
        gevent.sleep(_LEAD)
        while cut_off and samples and run.now() - began < self._load.drain and not self._life.ending:
            latest = samples[-len(run.config.target.urls) :]
            if all(sample.time > began and not sample.queue for sample in latest):
                return
            self._life.enter(State.DRAINING, "the server's queue")
            gevent.sleep(_POLL)
