"""Sets the number of Locust's users, without ever blocking the caller."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import gevent
from locust import User
from locust.runners import Runner

from llm_users.plugin import locust_compat


class Ramp(NamedTuple):
    users: int
    rate: float | None
    """Users a second; None for all at once."""
    classes: list[type[User]] | None


class Spawner:
    """Calls Locust's original `runner.start`, so it must be created before that is wrapped."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._start = runner, runner.start
        self._greenlet: Any = None
        self._last: Ramp | None = None
        self._began, self._users_before = 0.0, 0

    @property
    def users(self) -> int:
        return self._last.users if self._last else 0

    @property
    def ramping(self) -> bool:
        return bool(self._greenlet)

    def progress(self, most_seconds: float) -> tuple[float, int]:
        """The users that the ramp should have started by now, and those that are running.

        It is taken to have lasted no more than `most_seconds`, as the first one begins before the load does.
        """
        seconds, rate = min(monotonic() - self._began, most_seconds), self._last and self._last.rate
        planned = min(self._users_before + rate * seconds, self.users) if rate else self.users
        return planned, self._runner.user_count

    def go(self, ramps: Sequence[Ramp], before: Callable[[Ramp], None] = lambda _: None) -> None:
        """Make each ramp in turn, in place of any that is under way."""
        if self._greenlet:
            self._greenlet.kill(block=False)
        self._greenlet = gevent.spawn(self._make, ramps, before)
        self._greenlet.link_exception(locust_compat.report_like_locust(self._runner.environment))

    def again(self) -> None:
        """Share the users out anew, as the workers have changed. A ramp that is under way does so itself."""
        if self._last and not self.ramping:
            self.go([self._last._replace(rate=None)])

    def halt(self) -> None:
        if self._greenlet and self._greenlet is not gevent.getcurrent():
            self._greenlet.kill()
        self._greenlet = self._last = None

    def _make(self, ramps: Sequence[Ramp], before: Callable[[Ramp], None]) -> None:
        for ramp in ramps:
            before(ramp)
            rate = ramp.rate or max(ramp.users, self.users, 1)
            self._last, self._began, self._users_before = ramp, monotonic(), self._runner.user_count
            self._start(ramp.users, rate, user_classes=ramp.classes)
            locust_compat.wait_for_spawning(self._runner)
