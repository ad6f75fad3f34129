"""One socket, read in the event loop's own callback, with the kernel's time for each read."""

import _socket
import struct
import sys
from array import array
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import gevent

from llm_users.clients import failures
from llm_users.clients.clock import PULSE, TIMESPEC, wall_offset
from llm_users.clients.dial import Tls
from llm_users.clients.failures import Failure, os_failure
from llm_users.clients.per_loop import turns
from llm_users.clients.reply import LateRead, Reply
from llm_users.clients.shortcut import Shortcut, several_tokens
from llm_users.limits import MIB, REPLY_BYTES
from llm_users.record import TOUCHED_MS

_LATE = TOUCHED_MS / 1000
_READ, _WRITE = 1, 2
_SMALL_READ, _LARGE_READ = 8 * 1024, 256 * 1024
"""A read allocates its whole size first, so it is large only after a full one."""
_QUICK_READS = 255
"""Then one read takes the general path, which holds the reply to its limit."""
_SIOCOUTQ = 0x5411
_DATA_SEGMENTS_IN = struct.Struct("152xI")

_seconds_and_nanos = TIMESPEC.unpack


class Session(Protocol):
    """A protocol's state on one connection, which carries one request at a time.

    `feed` and `hung_up` run in the event loop: they must not block, and may raise Failure.
    """

    def start(self, call: Any, reply: Reply) -> None:
        """Write the request that the transport's `encode` made."""

    def feed(self, data: bytes) -> Shortcut | None:
        """Take bytes, also while idle. May give a shortcut, which is offered the next reads first."""

    def hung_up(self) -> None:
        """The server closed the connection with the reply open. Unless this ends it, it was cut."""

    def release(self) -> bool:
        """The request is over, in any way. Whether the connection can carry another; else it is closed."""


class Connection:
    __slots__ = (
        "_allowed", "_awaiting", "_backlog", "_floor", "_merges", "_on_close", "_quick", "_reader", "_reads",
        "_receive", "_shortcut", "_size", "_sock", "_text", "_times", "_tls", "_writer", "closed",
        "idle_since", "reply", "session", "setup", "unread",
    )  # fmt: skip
    _shortcut: Shortcut
    _times: "array[float]"
    _text: bytearray

    def __init__(
        self,
        sock: _socket.socket,
        tls: Tls | None,
        open_session: Callable[["Connection"], Session],
        on_close: Callable[["Connection"], object],
    ) -> None:
        self._sock, self._tls, self._on_close = sock, tls, on_close
        self._receive: Callable[..., Any] = getattr(sock, "recvmsg", self._receive_unstamped)
        self._size = _SMALL_READ
        self._allowed = self._quick = 0
        """The reads that the shortcut was allowed, and those that it has left."""
        self._backlog = bytearray()
        self._writer: Any = None
        self._floor = monotonic()
        self._reads = self._merges = 0
        self.reply: Reply | None = None
        self.closed = False
        self.unread = False
        """The server is known to have closed the connection without reading the request."""
        self.idle_since: float | None = None
        self.setup = 0.0
        """The seconds that it took to open."""
        self._reader = gevent.get_hub().loop.io(sock.fileno(), _READ)
        self._reader.start(turns().ready.append, self)
        self._awaiting = turns().awaiting
        self.session = open_session(self)

    def start(self, call: Any, reply: Reply) -> None:
        self._segments()
        self.reply = reply
        self._floor = reply.mark_sent()
        if self.closed:
            raise Failure(failures.CONNECTION_RESET, "The server hung up as soon as it had accepted")
        self._awaiting[self._sock.fileno()] = self
        self.session.start(call, reply)

    def write(self, data: bytes) -> None:
        """Never blocks or raises: what the socket cannot take now follows when it can."""
        if self.closed or not data:
            return
        try:
            self._backlog += self._tls.encrypt(data) if self._tls else data
        except OSError as error:
            self._lost(error)
        else:
            self._flush()

    @property
    def writing(self) -> bool:
        return bool(self._backlog)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._awaiting.pop(self._sock.fileno(), None)
            self._reader.close()
            self._stop_writing()
            self._sock.close()
            self._on_close(self)

    def read(self) -> None:
        """Take what has arrived. This is the hot path: it runs once for each token."""
        try:
            data, stamps, _, _ = self._receive(self._size, 32)
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error)
            return
        try:
            plain = data if self._tls is None else self._tls.decrypt(data)
            if self._quick and stamps:
                seconds, nanos = _seconds_and_nanos(stamps[0][2])
                arrived, times = seconds - PULSE.offset + nanos * 1e-9, self._times
                if times[-1] <= arrived <= monotonic():
                    if (text := self._shortcut(plain)) is not None:  # Late or not, it has its own time.
                        times.append(arrived)
                        self._text += text.encode()
                        self._quick -= 1
                        return
                    if self._take_several(plain, arrived):
                        return
            if data:
                self._take(plain, len(data), stamps)
        except Exception as error:
            self._abort(error)
        if not data or (self._tls and self._tls.ended):
            self._lost(None)

    def _take_several(self, data: bytes, arrived: float) -> bool:
        """A few tokens that met in one read. If catching up cost more, a process could never catch up.

        None of them is the first, and the last has its own time, so TTFT and TPOT are as they would be.
        """
        texts = several_tokens(self._shortcut, data)
        if not texts or len(texts) > self._quick:
            return False
        self._times.extend([arrived] * len(texts))
        self._text += "".join(texts).encode()
        self._quick -= len(texts)
        return True

    def _take(self, data: bytes, size: int, stamps: Any) -> None:
        """The general path."""
        self._reads += 1 + self._allowed - self._quick
        self._allowed = self._quick = 0
        self._size = _LARGE_READ if size >= _SMALL_READ else _SMALL_READ
        reply = self.reply
        if not data:
            return
        if reply is None:
            self.session.feed(data)
            return
        reply.gather()
        if reply.times:
            self._floor = max(self._floor, reply.times[-1])
        arrived = now = monotonic()
        if stamps:
            seconds, nanos = _seconds_and_nanos(stamps[0][2])
            arrived = seconds - PULSE.offset + nanos * 1e-9
            if not self._floor <= arrived <= now:
                arrived = self._after_clock_step(arrived, now)
        else:
            reply.stamped = False
        reply.now = self._floor = arrived
        reply.received += size
        if reply.received > REPLY_BYTES:
            raise Failure(failures.TOO_LARGE, f"The reply is over {REPLY_BYTES // MIB} MiB")
        late, awaited = arrived - PULSE.since > _LATE, not reply.times
        shortcut = self._feed_late(data, reply, bool(stamps)) if late else self.session.feed(data)
        if awaited and (reply.times or reply.done):
            self._awaiting.pop(self._sock.fileno(), None)
        if shortcut and not reply.watched:
            self._shortcut, self._times, self._text = shortcut, reply.times, reply.ungathered
            self._allowed = self._quick = _QUICK_READS

    def _after_clock_step(self, arrived: float, now: float) -> float:
        """A stamp that cannot be true: the wall clock was set, before the bytes came or after."""
        offset = wall_offset()
        again, PULSE.offset = arrived + PULSE.offset - offset, offset
        if self._floor <= again <= now:
            return again
        return self._floor if 0 < self._floor - again < _LATE else now

    def _feed_late(self, data: bytes, reply: Reply, stamped: bool) -> Shortcut | None:
        """The kernel gives merged segments the last one's time. A late read of just one does no harm."""
        first, was_done = len(reply.times), reply.done
        shortcut = self.session.feed(data)
        count = len(reply.times) - first
        if not was_done and (not stamped or count >= (1 if reply.whole or reply.done else 2)):
            segments = self._segments()
            if segments != 1 or not stamped:
                reply.late_reads.append(LateRead(first, count, reply.now - PULSE.since, stamped, segments))
        return shortcut

    def _segments(self) -> int | None:
        """The most segments that a read since the last call can have held, where the OS tells."""
        if sys.platform != "linux":
            return None
        try:
            info = self._sock.getsockopt(_socket.IPPROTO_TCP, _socket.TCP_INFO, _DATA_SEGMENTS_IN.size)
            (segments,) = _DATA_SEGMENTS_IN.unpack(info)
        except (OSError, struct.error):
            return None
        before, self._merges = self._merges, segments - self._reads
        return self._merges - before + 1 if segments and self._merges >= before else None

    def _receive_unstamped(self, size: int, _: int) -> tuple[bytes, None, int, None]:
        return self._sock.recv(size), None, 0, None

    def _flush(self) -> None:
        try:
            del self._backlog[: self._sock.send(self._backlog)]
        except BlockingIOError:
            pass
        except OSError as error:
            self._stop_writing()
            self.read()  # The server may have said why, as with a 413.
            self._lost(error)
            return
        if not self._backlog:
            self._stop_writing()
        elif self._writer is None:
            self._writer = gevent.get_hub().loop.io(self._sock.fileno(), _WRITE)
            self._writer.start(self._flush)

    def _stop_writing(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _lost(self, error: OSError | None) -> None:
        if self.closed:
            return
        reply = self.reply
        if reply is None or reply.done:
            self.close()
        elif error is not None:
            self.unread = isinstance(error, BrokenPipeError)
            self._abort(os_failure(error, failures.CONNECTION_RESET, "The connection was lost"))
        elif not reply.received:
            self.unread = self._unacknowledged()
            self._abort(Failure(failures.CONNECTION_RESET, "The server hung up without an answer"))
        else:
            try:
                self.session.hung_up()
            except Exception as problem:
                self._abort(problem)
            self._abort(Failure(failures.STREAM_CUT, "The server hung up in the middle of its reply"))

    def _unacknowledged(self) -> bool:
        """A server that had the request when it closed would have acknowledged all of it."""
        if sys.platform != "linux":
            return False
        import fcntl

        try:
            return any(fcntl.ioctl(self._sock.fileno(), _SIOCOUTQ, bytes(4)))
        except OSError:
            return False

    def _abort(self, error: Exception) -> None:
        if self.reply is not None:
            self.reply.fail(error)
        self.close()
