"""TCP connections, with or without TLS, that know when bytes came in and when they went out."""

import errno
import selectors
import socket
import ssl
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, time
from typing import Protocol

from llm_users.errors import InputError
from llm_users.simulator.net.loop import EventLoop

KERNEL_CLOCK = sys.platform == "linux"
SO_TIMESTAMPNS = 35
TIMESPEC = struct.Struct("@ll")
READ_BYTES = 1 << 16
ACCEPTS_PER_TURN = 32


class ServerProtocol(Protocol):
    """HTTP/1.1 or gRPC, on one connection."""

    def feed(self, data: bytes, at: float) -> None: ...

    def lost(self) -> None: ...


class ServerConnection:
    def __init__(
        self,
        loop: EventLoop,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        make_protocol: Callable[["ServerConnection"], ServerProtocol],
    ) -> None:
        self.loop = loop
        self.wrote = 0.0
        self.broken = False
        self.was_reset = False
        self._sock = sock
        self._unsent = bytearray()
        self._held: list[bytes] | None = None
        self._closing = False
        self._closed = False
        self._tls = None
        if tls:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._tls = tls.wrap_bio(self._incoming, self._outgoing, server_side=True)
        loop.watch(sock, self._on_ready)
        self._protocol = make_protocol(self)

    def write(self, data: bytes) -> None:
        if self.broken or self._closing:
            return
        if self._held is not None:
            self._held.append(data)
            return
        if self._tls:
            self._tls.write(data)
            data = self._outgoing.read()
        self._send(data)

    @contextmanager
    def one_write(self) -> Iterator[None]:
        """What is written inside leaves together, at the end."""
        held = self._held = []
        yield
        self._held = None
        self.write(b"".join(held))

    def close(self, reset: bool = False) -> None:
        """Close once all that was written has left, or at once with a TCP reset."""
        self._closing = True
        if reset:
            self.was_reset = True
            with suppress(OSError):
                linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
                self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        if reset or not self._unsent:
            self._break()

    def _send(self, data: bytes) -> None:
        # Read the clock first: the peer that send() wakes may preempt this process.
        self.wrote = monotonic()
        if self._unsent:
            self._unsent += data
            return
        try:
            sent = self._sock.send(data)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._break()
            return
        if sent < len(data):
            self._unsent += data[sent:]
            self.loop.watch_writes(self._sock, True)

    def _on_ready(self, events: int) -> None:
        if self.broken:
            return
        try:
            if events & selectors.EVENT_WRITE:
                self._flush()
            if events & selectors.EVENT_READ:
                self._read()
        except BlockingIOError:
            pass
        except OSError:
            self._drop()

    def _flush(self) -> None:
        del self._unsent[: self._sock.send(self._unsent)]
        if not self._unsent:
            self.loop.watch_writes(self._sock, False)
            if self._closing:
                self._break()

    def _read(self) -> None:
        age = 0.0
        if KERNEL_CLOCK:
            data, notes, _, _ = self._sock.recvmsg(READ_BYTES, 64)
            if notes:
                seconds, nanoseconds = TIMESPEC.unpack_from(notes[0][2])
                age = max(0.0, time() - seconds - nanoseconds / 1e9)
        else:
            data = self._sock.recv(READ_BYTES)
        at = monotonic() - age
        ended = not data
        if self._tls and data:
            data, ended = self._decrypt(self._tls, data)
        if data and not self._closing:
            self._protocol.feed(data, at)
        if ended:
            self._drop()

    def _decrypt(self, tls: ssl.SSLObject, data: bytes) -> tuple[bytes, bool]:
        """The plain bytes, and whether the peer has ended the TLS session."""
        self._incoming.write(data)
        parts = []
        ended = True
        try:
            while part := tls.read(READ_BYTES):
                parts.append(part)
        except ssl.SSLError as error:
            ended = not isinstance(error, ssl.SSLWantReadError)
        if self._outgoing.pending:
            self._send(self._outgoing.read())
        return b"".join(parts), ended

    def _break(self) -> None:
        # Drop it on the loop's next turn, so that no callback runs in the middle of a write.
        self.broken = True
        self.loop.call_at(0, self._drop)

    def _drop(self) -> None:
        if not self._closed:
            self._closed = self.broken = True
            self.loop.forget(self._sock)
            self._sock.close()
            self._protocol.lost()


class Listener:
    def __init__(
        self,
        loop: EventLoop,
        host: str,
        port: int,
        flag: str,
        tls: ssl.SSLContext | None,
        make_protocol: Callable[[ServerConnection], ServerProtocol],
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._sock = socket.create_server((host, port), family=family, backlog=65535)
        except (OSError, TypeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise InputError(
                    f"Port {port} on {host} is taken. Give another with {flag}, or {flag} 0 for any free one."
                ) from None
            cause = error.__context__ or error  # create_server wraps it, to repeat the address.
            reason = getattr(cause, "strerror", cause)
            raise InputError(
                f"Cannot listen on {host} port {port}: {reason}. Check --host and {flag}."
            ) from None
        self._sock.setblocking(False)
        if KERNEL_CLOCK:
            # Connections inherit it, so bytes that arrive before accept() have their time too.
            self._sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.port: int = self._sock.getsockname()[1]
        self._loop, self._tls, self._make_protocol = loop, tls, make_protocol
        self._listen()

    def close(self) -> None:
        self._sock.close()

    def _listen(self) -> None:
        self._loop.watch(self._sock, self._accept)

    def _accept(self, events: int) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                sock, _ = self._sock.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    # Out of files: callers wait in the backlog, and the loop does not spin.
                    self._loop.forget(self._sock)
                    self._loop.call_at(monotonic() + 0.1, self._listen)
                return
            sock.setblocking(False)
            with suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ServerConnection(self._loop, sock, self._tls, self._make_protocol)
