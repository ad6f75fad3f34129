"""Setting the number of Locust's users, without ever blocking the caller."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gevent
from locust import User
from locust.runners import Runner, locust_exception_handler


class Ramp(NamedTuple):
    users: int
    rate: float | None = None
    """Users a second; None for all at once."""


class Spawner:
    """Holds Locust's own `runner.start`, which blocks on a master and not in a single process."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._start = runner, runner.start
        self._greenlet: Any = None
        self._last: tuple[Ramp, list[type[User]] | None] | None = None

    @property
    def users(self) -> int:
        return self._last[0].users if self._last else 0

    @property
    def ramping(self) -> bool:
        return bool(self._greenlet)

    def go(
        self,
        ramps: Sequence[Ramp],
        classes: list[type[User]] | None,
        before: Callable[[Ramp], None] = lambda _: None,
    ) -> None:
        """Make each ramp in turn, in place of any that is under way."""
        previous = self._greenlet
        if previous:
            previous.kill(block=False)
        self._greenlet = gevent.spawn(self._make, ramps, classes, before)
        self._greenlet.link_exception(locust_exception_handler(self._runner.environment))

    def again(self) -> None:
        """Share the users out anew, as the workers have changed. A ramp that is under way does so itself."""
        if self._last and not self.ramping:
            self.go([Ramp(self.users)], self._last[1])

    def halt(self) -> None:
        if self._greenlet:
            self._greenlet.kill()
        self._greenlet = self._last = None

    def _make(
        self, ramps: Sequence[Ramp], classes: list[type[User]] | None, before: Callable[[Ramp], None]
    ) -> None:
        for ramp in ramps:
            before(ramp)
            rate = ramp.rate or max(ramp.users, self.users, 1)
            self._last = ramp, classes
            self._start(ramp.users, rate, user_classes=classes)
            if self._runner.spawning_greenlet is not None:
                self._runner.spawning_greenlet.join()
