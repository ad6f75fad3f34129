"""A worker's jobs that wait for a user."""

import math
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent
from gevent.event import AsyncResult

from llm_users.plugin.messages import Jobs
from llm_users.workload import Job


class JobQueue:
    """`report_soon` triggers an early report, from which the master sees that more jobs are needed."""

    def __init__(self, report_soon: Callable[[], None]) -> None:
        self._report_soon = report_soon
        self.jobs: deque[Job] = deque()
        self._received = self._low = 0
        self._empty_since = math.inf
        self.takers: set[Any] = set()
        """The greenlets of the users that take jobs."""
        self.waiting: deque[AsyncResult] = deque()

    @property
    def taken(self) -> int:
        return self._received - len(self.jobs)

    @property
    def starved_for(self) -> float:
        """Seconds for which users have waited, and no job has come."""
        return monotonic() - self._empty_since if self.waiting else 0.0

    def progress(self) -> Jobs:
        return Jobs(self.taken, len(self.takers), len(self.waiting))

    def add(self, job: Job) -> None:
        self._received += 1
        self._offer(job)
        self._low, self._empty_since = len(self.jobs) // 2, monotonic()

    def take(self) -> Job | None:
        """The next job, once there is one; None if `close` comes first."""
        if (taker := gevent.getcurrent()) not in self.takers:
            self.takers.add(taker)
            taker.rawlink(self.takers.discard)
        if len(self.jobs) <= self._low:
            self._low = 0
            self._report_soon()
        if self.jobs:
            return self.jobs.popleft()
        if not self.waiting:
            self._empty_since = monotonic()
        self.waiting.append(promise := AsyncResult())
        try:
            job: Job | None = promise.get()
        except BaseException:  # The user was stopped.
            if not promise.ready():
                self.waiting.remove(promise)
            elif promise.value:
                self._offer(promise.value)
            raise
        return job

    def clear(self) -> None:
        self.jobs.clear()

    def close(self) -> None:
        while self.waiting:
            self.waiting.popleft().set(None)

    def _offer(self, job: Job) -> None:
        if self.waiting:
            self.waiting.popleft().set(job)
        else:
            self.jobs.append(job)
