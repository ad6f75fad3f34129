"""Sends the requests of the scenarios that have a load of their own.

They are not Locust's users, so `-u`, a shape and a search leave them alone, and no locustfile's code runs.
"""

from collections.abc import Callable

from locust import User
from locust.env import Environment

from llm_users.plugin.worker.arrivals import Arrival
from llm_users.plugin.worker.job_queue import JobQueue
from llm_users.plugin.worker.pacer import Pacer
from llm_users.plugin.worker.run import WorkerRun

_STAGGER = 1.0
"""A tenant's users start evenly over this many seconds, and again in each step of a search."""


class TenantUser(User):
    abstract = True
    _runs_workload = True

    def __init__(self, environment: Environment, run: WorkerRun, closed_loop: bool) -> None:
        super().__init__(environment)
        self._pacer = Pacer(self, run, next(iter(run.endpoints.values())), closed_loop, is_tenant=True)
        self._guarded, self.leaving = run.arrivals.guarded, False

    def _arrive(self, arrival: Arrival) -> None:
        self._pacer.play_arrival(arrival)

    def use(self, queue: JobQueue, stagger: float) -> None:
        """Send until the run ends. A listener that stops or reschedules a user only ends the conversation."""
        while not (self.leaving or self._pacer.sender.closed):
            self._guarded(self, self._next_conversation, queue, stagger)

    def _next_conversation(self, queue: JobQueue, stagger: float) -> None:
        self._pacer.begin_after(stagger)
        self._pacer.play_next(queue)


class TenantUsers:
    """This worker's share of the users of each tenant."""

    def __init__(self, environment: Environment, run: WorkerRun, spawn: Callable[..., None]) -> None:
        self._environment, self._run, self._spawn = environment, run, spawn
        self._users: dict[str, list[TenantUser]] = {name: [] for name in run.tenant_queues}

    def hold(self, places: dict[str, list[float]]) -> None:
        run = self._run
        for name, wanted in places.items():
            users = self._users[name]
            while len(users) > len(wanted):
                users.pop().leaving = True
            for place in wanted[len(users) :]:
                users.append(user := TenantUser(self._environment, run, closed_loop=True))
                self._spawn(user.use, run.tenant_queues[name], place * _STAGGER)
        run.tenant_users = {name: len(users) for name, users in self._users.items()}
