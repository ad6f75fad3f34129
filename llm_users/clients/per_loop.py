"""What the connections of one event loop share. `query_llm` may be called from several threads."""

import sys
from typing import Any, Protocol

import gevent
from gevent.monkey import get_original
from gevent.threadpool import ThreadPool

_thread: Any = get_original("_thread", "_local")()
_poll = None if sys.platform == "win32" else get_original("select", "poll")
_READS_BETWEEN_LOOKS = 200
"""About 4 ms of work."""


class Readable(Protocol):
    closed: bool

    def read(self) -> None: ...


class Turns:
    """Decides in which order sockets are read, once a poll has found them ready.

    libev runs its watchers newest first, which doubles the longest wait. And a first token that waits
    until the second has come loses its own time, so those never wait for a long turn to end.
    """

    def __init__(self) -> None:
        self.ready: list[Readable] = []
        """I/O watchers append to this."""
        self.awaiting: dict[int, Readable] = {}
        """By file descriptor, those whose first token is still to come."""
        loop = gevent.get_hub().loop
        self._check = loop.check(ref=False, priority=loop.MINPRI)
        self._check.start(self._take_turn)

    def _take_turn(self) -> None:
        ready, stride = self.ready, max(_READS_BETWEEN_LOOKS, len(self.awaiting))
        while ready:
            if len(ready) > stride // 2:
                self._read_first_tokens()
            for connection in ready[: -stride - 1 : -1]:
                if not connection.closed:
                    connection.read()
            del ready[-stride:]

    def _read_first_tokens(self) -> None:
        if _poll and self.awaiting:
            poll = _poll()
            for descriptor in self.awaiting:
                poll.register(descriptor, 1)
            for descriptor, _ in poll.poll(0):
                if connection := self.awaiting.get(descriptor):
                    connection.read()


def turns() -> Turns:
    if not hasattr(_thread, "turns"):
        _thread.turns = Turns()
    found: Turns = _thread.turns
    return found


def handshake_threads() -> Any:
    """A TLS handshake takes milliseconds, so a burst of them on the loop would hold up every token."""
    if not hasattr(_thread, "handshakes"):
        _thread.handshakes = ThreadPool(2, idle_task_timeout=5)
    return _thread.handshakes
