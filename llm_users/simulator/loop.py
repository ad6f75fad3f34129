"""The event loop: sockets, and timers.

asyncio would do but for two things: it rounds each wait up to a whole millisecond, and a timer
costs it more than the write of a token does.
"""

import itertools
import select
import selectors
import socket
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from time import monotonic

Timer = Callable[[], float | None]
"""Called when it is due. Returns the time of its next call, if it wants one."""

# Tokens that are due this close together share one wake-up.
SHORTEST_SLEEP = 0.0002
LONGEST_SLEEP = 0.1
# Sockets get their turn even while the timers are behind.
TIMERS_A_TURN = 128
# A timer far ahead would close the line to all others.
LONGEST_IN_LINE = 1.0


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._running = True

    def call_at(self, due: float, timer: Timer) -> None:
        heappush(self._timers, (due, next(self._order), timer))

    def watch(self, sock: socket.socket, on_ready: Callable[[int], None]) -> None:
        self._selector.register(sock, selectors.EVENT_READ, on_ready)

    def watch_writes(self, sock: socket.socket, wanted: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wanted else 0)
        self._selector.modify(sock, events, self._selector.get_key(sock).data)

    def forget(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)

    def stop(self) -> None:
        """Safe to call from a signal handler."""
        self._running = False

    def run(self) -> None:
        heap = self._timers
        # All streams have one gap, so their timers come round in order and need no sorting.
        line: deque[tuple[float, int, Timer]] = deque()
        while self._running:
            now = monotonic()
            for _ in range(TIMERS_A_TURN):
                if line and line[0][0] <= now and not (heap and heap[0][0] < line[0][0]):
                    was_due, order, timer = line.popleft()
                elif heap and heap[0][0] <= now:
                    was_due, order, timer = heappop(heap)
                else:
                    break
                if (due := timer()) is None:
                    continue
                if due - was_due < LONGEST_IN_LINE and (not line or line[-1][0] <= due):
                    line.append((due, order, timer))
                else:
                    heappush(heap, (due, order, timer))
            soonest = min(heap[0][0] if heap else inf, line[0][0] if line else inf)
            self._poll(min(soonest - monotonic(), LONGEST_SLEEP))
        self._poll(0)

    def _poll(self, wait: float) -> None:
        if wait > 0 and hasattr(self._selector, "fileno"):
            # epoll counts in milliseconds, but select() can wait on it to the microsecond.
            if not select.select([self._selector.fileno()], [], [], max(wait, SHORTEST_SLEEP))[0]:
                return
            wait = 0
        for key, events in self._selector.select(wait):
            key.data(events)
