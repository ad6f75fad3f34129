"""A timer that is on time. The event loop's own round up to a millisecond."""

import io
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent
from gevent.monkey import get_original

from llm_users.clients.wire.extension import EXTENSION

_READ = 1
_ROUNDING = 0.0006
_block = get_original("time", "sleep")


class LoopTimer:
    """Aims early, and blocks for the remainder."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback, self._loop = callback, gevent.get_hub().loop
        self._timer: Any = None

    def set(self, when: float, exact: bool) -> None:
        """Call back at that time on the monotonic clock, in place of any set before."""
        self.stop()
        wait = max(when - monotonic() - (_ROUNDING if exact else 0), 0)
        self._timer = self._loop.timer(wait, ref=False, priority=self._loop.MAXPRI)
        self._timer.start(self._ring, when if exact else 0.0, update=True)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.close()
            self._timer = None

    def _ring(self, when: float) -> None:
        if (wait := when - monotonic()) > 0:
            _block(wait)
        self._callback()


class KernelTimer:
    """A timerfd, which takes one wake-up and never blocks. The callback must `set` or `stop` it."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._file = io.FileIO(EXTENSION.open_timer())
        self._descriptor, self._callback, loop = self._file.fileno(), callback, gevent.get_hub().loop
        self._watcher = loop.io(self._descriptor, _READ, ref=False, priority=loop.MAXPRI)

    def set(self, when: float, exact: bool) -> None:
        nanos = int((when - monotonic()) * 1e9)
        EXTENSION.set_timer(self._descriptor, nanos if nanos > 0 else 1)
        if not self._watcher.active:
            self._watcher.start(self._callback)

    def stop(self) -> None:
        self._watcher.stop()


Timer = KernelTimer if EXTENSION else LoopTimer
