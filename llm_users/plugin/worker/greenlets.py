"""A pool of reusable greenlets. Starting and ending one costs as much as parsing a short reply."""

from collections.abc import Callable
from typing import Any, TypeVar

import gevent
from gevent.hub import Waiter

T = TypeVar("T")


class Greenlets:
    def __init__(self) -> None:
        self._idle: dict[Any, Waiter] = {}
        self._closed = False

    def start(self, work: Callable[..., object], *args: object) -> Any:
        """Like `gevent.spawn`, but the greenlet that it gives may go on to other work."""
        if not self._idle:
            return gevent.spawn(self._serve, [work, args])
        greenlet, waiter = self._idle.popitem()
        greenlet.parent.loop.run_callback(waiter.switch, [work, args])
        return greenlet

    def call(self, work: Callable[..., T], *args: object) -> T:
        """Wait for the result of work that must not raise. It goes on if the caller is killed."""
        waiter = Waiter()
        self.start(_tell, waiter, work, args)
        result: T = waiter.get()
        return result

    def close(self) -> None:
        self._closed = True
        gevent.killall(list(self._idle), block=False)
        self._idle.clear()

    def _serve(self, task: list[Any]) -> None:
        current, waiter = gevent.getcurrent(), Waiter()
        while True:
            task[0](*task[1])
            task.clear()  # An idle greenlet holds on to no request.
            if self._closed:
                return
            self._idle[current] = waiter
            try:
                task = waiter.get()
            finally:
                waiter.clear()
                self._idle.pop(current, None)


def call_in_new_greenlet(work: Callable[..., T], *args: object) -> T:
    """Like `Greenlets.call`, but the new greenlet knows which one spawned it, as flows need."""
    result: T = gevent.spawn(work, *args).get()
    return result


def _tell(waiter: Waiter, work: Callable[..., object], args: tuple[object, ...]) -> None:
    result = None
    try:
        result = work(*args)
    finally:
        waiter.hub.loop.run_callback(waiter.switch, result)
