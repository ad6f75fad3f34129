"""Starting a worker's timed jobs when they are due, however many are still open."""

import heapq
import logging
import random
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING

import gevent
from gevent.event import Event
from gevent.pool import Group
from locust.exception import RescheduleTask, RescheduleTaskImmediately, StopTest, StopUser

from llm_users.plugin.station import Station
from llm_users.workload import Job

if TYPE_CHECKING:
    from llm_users.plugin.users import LLMUser

logger = logging.getLogger(__name__)

_AHEAD = 0.25
"""Seconds before its time at which a job is started, so that a long prompt is written by then."""
_SLICE = 20
_LEAST_SPARE = 4


class OpenLoop:
    """There are no users in an open loop, so one instance of each class serves all of its arrivals."""

    def __init__(self, station: Station, classes: Sequence[type["LLMUser"]], started: Event) -> None:
        self._station, self._classes, self._started = station, classes, started
        self._jobs: list[tuple[float, int, Job]] = []
        self._added = Event()
        self._stopping = False
        self._users: list[LLMUser] = []
        self.arrivals = Group()
        self._runner = gevent.spawn(self._run)

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        assert job.at is not None
        heapq.heappush(self._jobs, (job.at, job.index, job))
        self._added.set()

    def keep_spare(self) -> None:
        """Open connections ahead for the jobs in hand, so that none of them waits for one."""
        count = len(self._jobs) // 2 + _LEAST_SPARE if self._jobs else 0
        for line in self._station.lines.values():
            line.client.keep_spare(count)

    def wind_down(self, deadline: Callable[[], float]) -> None:
        """Start the jobs that are overdue, as after a pause, and give up those due after the end."""
        station = self._station
        while (
            self._jobs
            and station.phase_at(station.timetable.start + self._jobs[0][0])
            and monotonic() < deadline()
        ):
            gevent.sleep(0.01)
        station.refund(sum(len(job.turns) for _, _, job in self._jobs))
        self._jobs.clear()
        self.keep_spare()

    def close(self) -> None:
        self._runner.kill()
        self.arrivals.kill(block=False)
        for user in self._users:
            self._guarded(user, user.on_stop)

    def _run(self) -> None:
        self._started.wait()  # Locust clears its stats as the test starts.
        station = self._station
        if station.load.has_open_loop:
            self._users = [each(station.environment) for each in self._classes]
        for user in self._users:
            self._guarded(user, user.client._open_loop_start)
        station.mark_started()
        weights = [user.weight or 1 for user in self._users]
        while True:
            self._added.clear()
            for _ in range(_SLICE):
                due = station.timetable.start + self._jobs[0][0] if self._jobs else None
                if due is None or due - _AHEAD > station.now():
                    self._added.wait(None if due is None else due - _AHEAD - station.now())
                    break
                user = random.choices(self._users, weights)[0]
                self.arrivals.spawn(self._guarded, user, user._arrive, heapq.heappop(self._jobs)[2], due)
            else:
                gevent.sleep(1e-4)

    def _guarded(self, user: "LLMUser", work: Callable[..., None], *args: object) -> None:
        """Treat an exception as Locust treats one in a task."""
        try:
            work(*args)
        except (StopUser, RescheduleTask, RescheduleTaskImmediately):
            pass
        except StopTest as reason:
            if not self._stopping:
                self._stopping = True
                logger.error("%s", reason)
                runner, options = user.environment.runner, user.environment.parsed_options
                assert runner and options
                gevent.spawn(runner.quit if options.headless else runner.stop)
        except Exception as error:
            logger.exception("%s", error)
            user.environment.events.user_error.fire(
                user_instance=user, exception=error, tb=error.__traceback__
            )
