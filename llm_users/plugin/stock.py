"""A worker's jobs that wait for a user."""

from collections import deque
from collections.abc import Callable

from gevent.event import AsyncResult

from llm_users.workload import Job


class Stock:
    """`ask` has the worker report soon, from which the master sees that jobs are needed."""

    def __init__(self, ask: Callable[[], None]) -> None:
        self._ask = ask
        self._jobs: deque[Job] = deque()
        self._waiting: deque[AsyncResult] = deque()
        self._low = 0
        self.received = 0

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, job: Job) -> None:
        self.received += 1
        self._offer(job)
        self._low = len(self._jobs) // 2

    def take(self) -> Job | None:
        """The next job, once there is one; None if `release` comes first."""
        if len(self._jobs) <= self._low:
            self._low = 0
            self._ask()
        if self._jobs:
            return self._jobs.popleft()
        promise = AsyncResult()
        self._waiting.append(promise)
        try:
            job: Job | None = promise.get()
        except BaseException:  # The user was stopped.
            if not promise.ready():
                self._waiting.remove(promise)
            elif promise.value:
                self._offer(promise.value)
            raise
        return job

    def clear(self) -> int:
        """Give up the jobs, and say how many requests they held."""
        requests = sum(len(job.turns) for job in self._jobs)
        self._jobs.clear()
        return requests

    def release(self) -> None:
        while self._waiting:
            self._waiting.popleft().set(None)

    def _offer(self, job: Job) -> None:
        if self._waiting:
            self._waiting.popleft().set(job)
        else:
            self._jobs.append(job)
