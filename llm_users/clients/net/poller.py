"""Decides when sockets are read and timed requests are sent, and notices when this process was paused."""

import heapq
import math
import os
import sys
from collections import deque
from collections.abc import Callable
from itertools import count
from time import monotonic, time
from typing import Any, Protocol

import gevent
from gevent.monkey import get_original

from llm_users.clients.net.clock import wall_offset
from llm_users.clients.net.reader import Found, PythonSocketReader, Selector
from llm_users.clients.net.timer import Timer

_READ = 1
_TICK = 0.003
_PAUSE = _TICK + 0.002
_BUSY_TICK = 0.002
_BUSY_STREAMS = 32
_BUSY_GAP = 0.01
_LEAST_FOR_OTHERS = 0.0015
"""The least time between two ticks, so that reading always leaves time for sending."""
_PARSE_EVERY = 0.025
_CLOCK_STEP = 0.00005


class Polled(Protocol):
    def read(self) -> None: ...
    def receive(self, found: Found) -> None: ...
    def parse_backlog(self) -> None: ...


class Poller:
    """One for each event loop. As a context manager, it counts the requests that are open.

    While any is, it polls on a timer too, and a missed tick shows that the loop was held up. Timing the
    loop's own work would not do: a process can be frozen while it waits.
    """

    def __init__(self) -> None:
        self.offset = wall_offset()
        self.since = self._parse_at = monotonic()
        """Whatever is read now came after this time, or it would have been read already."""
        self.loop_since = self._turned = self._backlog_until = self.since
        """The same for sockets that the event loop watches by itself, which `catch_up` does not read."""
        self.token_gap = 0.0
        """The mean gap in the latest stream that had kernel times."""
        self.busy = False
        """Under high load only the timer polls, as waking for each token costs more than reading it.
        A token keeps its kernel time while it waits, and ticks are much shorter than the gaps of tokens."""
        self.unparsed: deque[Polled] = deque()
        """The connections with unparsed reads. Parsing many in a row costs less than waking up for each."""
        self._open, self._next = 0, math.inf
        self._alarms: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = count()
        self._connections: dict[PythonSocketReader, Polled] = {}
        self._loop, self._timer = gevent.get_hub().loop, Timer(self._turn)
        self._selector = Selector() if sys.platform == "linux" else None
        self._watchers: dict[object, Any] = {}
        if self._selector:
            self._watchers[self] = self._loop.io(self._selector.fileno(), _READ, ref=False)
            self._watchers[self].start(self._turn)

    def add(self, connection: Polled, reader: PythonSocketReader, descriptor: int) -> None:
        if self._selector:
            self._selector.add(reader)
            self._connections[reader] = connection
        else:
            self._watchers[reader] = self._loop.io(descriptor, _READ)
            self._watchers[reader].start(connection.read)

    def remove(self, reader: PythonSocketReader) -> None:
        if not self._selector:
            self._watchers.pop(reader).close()
        elif self._connections.pop(reader, None):
            self._selector.remove(reader)

    def __enter__(self) -> None:
        self._open += 1
        if self._next == math.inf:
            self.offset = wall_offset()
            self.since = self.loop_since = self._turned = now = monotonic()
            self._plan(now)
            self._set_timer()

    def __exit__(self, *_: object) -> None:
        self._open -= 1

    def at(self, due: float, callback: Callable[[], object]) -> None:
        """For an open request. The callback must neither block nor raise."""
        heapq.heappush(self._alarms, (due, next(self._numbers), callback))
        if due < self._next:
            self._next = due
            self._set_timer()

    def catch_up(self) -> None:
        """Send and read now, if it is time to. Call it between pieces of work that may come in a row."""
        if monotonic() >= self._next:
            self._poll()  # The timer stays expired, so the loop takes a turn as soon as it is free.

    def gather(self) -> None:
        """Bring the times of every open reply up to date, but for its backlog."""
        for reader in self._connections:
            reader.gather()

    def watched_until(self) -> float:
        """Now, or the start of the pause that the loop is just coming out of."""
        now = monotonic()
        return self.loop_since if now - self.loop_since > _PAUSE else now

    def abandon(self) -> None:
        """In a forked process, which shares the selector and the timer with its parent."""
        self._timer.stop()
        self._connections.clear()
        for watcher in self._watchers.values():
            watcher.stop()

    def _turn(self) -> None:
        now = monotonic()
        if now - self._turned > _PAUSE:
            # What came during the pause may be read a turn later.
            self.loop_since, self._backlog_until = self._turned, now + _TICK / 2
        elif now > self._backlog_until:
            self.loop_since = now
        self._turned = now
        try:
            self._poll()
            if self.unparsed and (now >= self._parse_at or not self.busy):
                self._parse_at = now + _PARSE_EVERY
                for _ in range(len(self.unparsed)):
                    self.unparsed.popleft().parse_backlog()
                    self.catch_up()
        finally:
            self._set_timer()

    def _poll(self) -> None:
        alarms = self._alarms
        while alarms and alarms[0][0] <= monotonic():
            heapq.heappop(alarms)[2]()
        now = monotonic()
        if not -_CLOCK_STEP < time() - now - self.offset < _CLOCK_STEP:
            self.offset = wall_offset()
        if self._selector:
            for reader, found in self._selector.read(self.offset):
                if connection := self._connections.get(reader):
                    connection.receive(found)
            if self.busy != (self._open >= _BUSY_STREAMS and self.token_gap >= _BUSY_GAP):
                self._switch()
        self.since = now if self._selector else self.loop_since
        self._plan(now)

    def _switch(self) -> None:
        self.busy = not self.busy
        if self.busy:
            self._watchers[self].stop()
        else:
            self._watchers[self].start(self._turn)

    def _plan(self, polled: float) -> None:
        """When to poll next. An alarm that comes soon after a tick takes its place."""
        tick = max(polled + (_BUSY_TICK if self.busy else _TICK), monotonic() + _LEAST_FOR_OTHERS)
        if self._alarms and (due := self._alarms[0][0]) < tick + _BUSY_TICK / 4:
            self._next = due
        else:
            self._next = tick if self._open or self._alarms or self.unparsed else math.inf

    def _set_timer(self) -> None:
        if self._next == math.inf:
            self._timer.stop()
        else:
            self._timer.set(self._next, bool(self._alarms))


_thread: Any = get_original("_thread", "_local")()


def poller() -> Poller:
    """This thread's poller, as `query_llm` may be called from several threads."""
    try:
        found: Poller = _thread.poller
    except AttributeError:
        found = _thread.poller = Poller()
    return found


def _after_fork() -> None:
    if inherited := vars(_thread).pop("poller", None):
        inherited.abandon()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
