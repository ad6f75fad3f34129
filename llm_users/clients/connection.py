"""One socket, read in the event loop's own callback, with the kernel's time for each read."""

import _socket
import struct
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import gevent

from llm_users.clients import failures
from llm_users.clients.clock import PULSE, TIMESPEC, wall_offset
from llm_users.clients.dial import Tls
from llm_users.clients.failures import Failure, os_failure
from llm_users.clients.per_loop import read_buffer
from llm_users.clients.reply import LateRead, Reply
from llm_users.limits import MIB, REPLY_BYTES
from llm_users.record import TOUCHED_MS

_LATE = TOUCHED_MS / 1000
_READ, _WRITE = 1, 2
_SIOCOUTQ = 0x5411
_DATA_SEGMENTS_IN = struct.Struct("152xI")

_seconds_and_nanos = TIMESPEC.unpack


class Session(Protocol):
    """A protocol's state on one connection, which carries one request at a time.

    `feed` and `hung_up` run in the event loop: they must not block, and may raise Failure.
    """

    def start(self, call: Any, reply: Reply) -> None:
        """Write the request that the transport's `encode` made."""

    def feed(self, data: bytes | memoryview) -> None:
        """Take bytes, also while idle. A memoryview is valid during the call only."""

    def hung_up(self) -> None:
        """The server closed the connection with the reply open. Unless this ends it, it was cut."""

    def release(self) -> bool:
        """The request is over, in any way. Whether the connection can carry another; else it is closed."""


class Connection:
    __slots__ = (
        "_backlog", "_buffers", "_floor", "_merges", "_on_close", "_reader", "_reads", "_receive", "_sock",
        "_tls", "_writer", "closed", "idle_since", "reply", "session", "setup", "unread",
    )  # fmt: skip

    def __init__(
        self,
        sock: _socket.socket,
        tls: Tls | None,
        open_session: Callable[["Connection"], Session],
        on_close: Callable[["Connection"], object],
    ) -> None:
        self._sock, self._tls, self._on_close = sock, tls, on_close
        self._receive: Callable[..., Any] = getattr(sock, "recvmsg_into", self._receive_unstamped)
        self._buffers = (read_buffer(),)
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
        self._reader.start(self.read)
        self.session = open_session(self)

    def start(self, call: Any, reply: Reply) -> None:
        self._segments()
        self.reply = reply
        self._floor = reply.mark_sent()
        if self.closed:
            raise Failure(failures.CONNECTION_RESET, "The server hung up as soon as it had accepted")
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
            self._reader.close()
            self._stop_writing()
            self._sock.close()
            self._on_close(self)

    def read(self) -> None:
        """Take what has arrived. This is the hot path: it runs once for each token."""
        try:
            size, stamps, _, _ = self._receive(self._buffers, 32)
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error)
            return
        if not size:
            self._lost(None)
            return
        self._reads += 1
        reply, tls = self.reply, self._tls
        try:
            data: bytes | memoryview = self._buffers[0][:size]
            if tls:
                data = tls.decrypt(data)
            if reply is None:
                if data:
                    self.session.feed(data)
            elif data:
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
                if arrived - PULSE.since > _LATE:
                    self._feed_late(data, reply, bool(stamps))
                else:
                    self.session.feed(data)
        except Exception as error:
            self._abort(error)
        if tls and tls.ended:
            self._lost(None)

    def _after_clock_step(self, arrived: float, now: float) -> float:
        """A stamp that cannot be true: the wall clock was set, before the bytes came or after."""
        offset = wall_offset()
        again, PULSE.offset = arrived + PULSE.offset - offset, offset
        if self._floor <= again <= now:
            return again
        return self._floor if 0 < self._floor - again < _LATE else now

    def _feed_late(self, data: bytes | memoryview, reply: Reply, stamped: bool) -> None:
        """The kernel gives merged segments the last one's time. A late read of just one does no harm."""
        first, was_done = len(reply.times), reply.done
        self.session.feed(data)
        count = len(reply.times) - first
        if was_done or (stamped and count < (1 if reply.whole or reply.done else 2)):
            return
        segments = self._segments()
        if segments != 1 or not stamped:
            reply.late_reads.append(LateRead(first, count, reply.now - PULSE.since, stamped, segments))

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

    def _receive_unstamped(self, buffers: tuple[memoryview], _: int) -> tuple[int, None, int, None]:
        return self._sock.recv_into(buffers[0]), None, 0, None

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
