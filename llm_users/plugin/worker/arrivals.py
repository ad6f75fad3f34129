"""The open loop: starts a worker's timed jobs when they are due, however many are still open."""

import heapq
import logging
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gevent
import numpy as np
from gevent.event import Event
from locust.env import Environment
from locust.exception import RescheduleTask, RescheduleTaskImmediately, StopTest, StopUser

from llm_users.clients.net.poller import poller
from llm_users.plugin.system import yield_to_loop
from llm_users.plugin.worker.sender import Sender
from llm_users.workload import Job

logger = logging.getLogger(__name__)

AHEAD = 0.25
"""Seconds before its time at which a job is started, so that a long prompt is written by then."""
_BATCH = 0.05
"""Jobs due within this many seconds more are started in the same turn, which saves waking up for each."""
_AT_A_TIME = 50
_CONNECT_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class Arrival:
    job: Job
    due: float
    claimed: bool = False
    """Whether a request has been assigned this arrival's due time."""
    late_by: float = math.inf
    """How late a flow began after `due`; infinite outside a flow.

    A flow may do other work before its first request, which is then counted as only this late.
    """


class Arrivals:
    """There are no users in an open loop, so one instance of each LLMUser class serves all its arrivals."""

    def __init__(self, environment: Environment, sender: Sender) -> None:
        self._environment, self._sender = environment, sender
        self._heap: list[tuple[float, int, Arrival]] = []
        self.received = 0
        self._added = Event()
        self._stopping = False
        self._users: list[Any] = []
        self.pending: set[Arrival] = set()
        """The arrivals whose first request has not been sent yet."""
        self.running: set[Arrival] = set()
        """Those of the main load that have not ended."""
        self.greenlets: set[Any] = set()

    @property
    def arrived(self) -> int:
        return self.received - len(self.pending)

    @property
    def on_schedule(self) -> bool:
        """Whether any pending arrival is due before the end of the load."""
        return any(self._sender.schedule.phase_at(arrival.due) for arrival in self.pending)

    def largest_burst(self) -> int:
        """The most arrivals that are due within the time that it may take to open a connection."""
        dues = np.sort([arrival.due for arrival in self.pending])
        return int(
            (dues.searchsorted(dues + _CONNECT_SECONDS, "right") - np.arange(len(dues))).max(initial=0)
        )

    def add(self, job: Job) -> None:
        assert job.at is not None
        arrival = Arrival(job, self._sender.schedule.start + job.at)
        self.received += 1
        self.pending.add(arrival)
        if not job.of_tenant:
            self.running.add(arrival)
        heapq.heappush(self._heap, (arrival.due, self.received, arrival))
        if self._heap[0][2] is arrival:
            self._added.set()

    def give_up(self) -> None:
        for known in (self.pending, self.running):
            known.difference_update(arrival for _, _, arrival in self._heap)
        self._heap.clear()

    def set_up(self, classes: Sequence[Any]) -> None:
        self._users = [each(self._environment) for each in classes]
        for user in self._users:
            self.guarded(user, user._set_up_for_arrivals)

    def serve(self, tenant: Any) -> None:
        """Start each arrival shortly before it is due, until killed. `tenant` serves those of tenants."""
        heap, users, weights = self._heap, self._users, [user.weight or 1 for user in self._users]
        while True:
            horizon = self._sender.now() + AHEAD
            for _ in range(_AT_A_TIME):
                if not heap or heap[0][0] > horizon + _BATCH:
                    self._added.clear()
                    self._added.wait(max(heap[0][0] - horizon, 0) if heap else None)
                    break
                if (arrival := heapq.heappop(heap)[2]).job.of_tenant:
                    user = tenant
                else:
                    user = users[0] if len(users) == 1 else random.choices(users, weights)[0]
                # A user's own code gets a new greenlet, so that its greenlet-locals start empty.
                start = self._sender.greenlets.start if user._runs_workload else gevent.spawn
                self.greenlets.add(start(self._serve_one, user, arrival))
            else:
                yield_to_loop()

    def close(self) -> None:
        gevent.killall(list(self.greenlets), block=False)
        for user in self._users:
            self.guarded(user, user.on_stop)

    def _serve_one(self, user: Any, arrival: Arrival) -> None:
        try:
            poller().catch_up()
            self.guarded(user, user._arrive, arrival)
        finally:
            self.pending.discard(arrival)
            self.running.discard(arrival)
            self.greenlets.discard(gevent.getcurrent())

    def guarded(self, user: Any, work: Callable[..., None], *args: object) -> None:
        """Treat an exception as Locust treats one in a task."""
        environment = self._environment
        try:
            work(*args)
        except (StopUser, RescheduleTask, RescheduleTaskImmediately):
            pass
        except StopTest as reason:
            if not self._stopping:
                self._stopping = True
                logger.error("%s", reason)
                assert environment.runner and environment.parsed_options
                runner = environment.runner
                gevent.spawn(runner.quit if environment.parsed_options.headless else runner.stop)
        except Exception as error:
            environment.events.user_error.fire(user_instance=user, exception=error, tb=error.__traceback__)
            logging.getLogger("locust.user.task").exception("%s", error)
