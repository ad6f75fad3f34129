"""Reads sockets with kernel timestamps, and plain tokens without a parser. `native/` does the same in C."""

import _socket
import struct
from array import array
from collections.abc import Callable
from time import monotonic
from typing import Literal

from gevent.monkey import get_original

from llm_users.clients.wire.extension import EXTENSION
from llm_users.clients.wire.fast_path import Match

Received = tuple[bytes, int, float | None]
"""The plain bytes, how many the socket gave (0 at its end), and the kernel's time on the monotonic clock."""
Found = Received | int | Exception
"""What the general path must see; the number of tokens, if several were taken at once; or an error."""

SMALL_READ, _LARGE_READ = 8 * 1024, 256 * 1024
"""A read allocates its whole size first, so it is large only after a full one."""
_EPOLLIN = 1

_seconds_and_nanos = struct.Struct("ll").unpack


class PythonSocketReader:
    """Reads one socket."""

    __slots__ = ("_decrypt", "_left", "_match", "_receive", "_size", "_text", "_times", "descriptor", "reads")

    def __init__(self, sock: _socket.socket, decrypt: Callable[[bytes], bytes] | None) -> None:
        self._receive = getattr(sock, "recvmsg", None) or (lambda size, _: (sock.recv(size), None, 0, None))
        self._decrypt, self._size, self.descriptor = decrypt, SMALL_READ, sock.fileno()
        self.reads = self._left = 0

    def expect(self, match: Match, times: "array[float]", text: bytearray, reads: int) -> None:
        """Add the tokens that `match` finds to `times` and `text`, for that many reads or until it fails."""
        self._match, self._times, self._text, self._left = match, times, text, reads

    def gather(self) -> None:
        """Bring `times` and `text` up to date. Only the C reader buffers tokens, until this or `forget`."""

    def forget(self) -> None:
        """Expect no more tokens, and let go of their reply."""
        if self._left:
            self._left = 0
            del self._match, self._times, self._text

    def read(self, offset: float) -> Found | None:
        """`offset` is Unix time minus monotonic time. This is the hot path: it runs once for each token."""
        try:
            data, stamps, _, _ = self._receive(self._size, 32)
            self.reads += 1
            plain = data if self._decrypt is None else self._decrypt(data)
        except BlockingIOError:
            return None
        except Exception as error:
            return error
        arrived = None
        if stamps:
            seconds, nanos = _seconds_and_nanos(stamps[0][2])
            arrived = seconds - offset + nanos * 1e-9
            expected = self._left > 1 and len(data) < SMALL_READ
            if expected and self._times[-1] <= arrived <= monotonic() and (tokens := self._match(plain)):
                count, text = tokens
                self._left -= 1
                self._text += text
                if count == 1:
                    self._times.append(arrived)
                    return None
                self._times.extend([arrived] * count)
                return count
        self.forget()
        self._size = _LARGE_READ if len(data) >= SMALL_READ else SMALL_READ
        return plain, len(data), arrived


class PythonSelector:
    """Reads all the sockets that are ready, in the order in which they became so. Linux only."""

    def __init__(self) -> None:
        self._epoll = get_original("select", "epoll")()
        self._readers: dict[int, PythonSocketReader] = {}

    def fileno(self) -> int:
        """It is readable while any of the sockets is."""
        return int(self._epoll.fileno())

    def add(self, reader: PythonSocketReader) -> None:
        self._epoll.register(reader.descriptor, _EPOLLIN)
        self._readers[reader.descriptor] = reader

    def remove(self, reader: PythonSocketReader) -> None:
        """Before its socket is closed."""
        self._epoll.unregister(reader.descriptor)
        del self._readers[reader.descriptor]

    def read(self, offset: float) -> list[tuple[PythonSocketReader, Found]]:
        """Never waits. Gives what is left to do, which for a plain token is nothing."""
        readers = self._readers
        ready = [readers[descriptor] for descriptor, _ in self._epoll.poll(0, len(readers) + 1)]
        return [(reader, found) for reader in ready if (found := reader.read(offset)) is not None]


SocketReader: type[PythonSocketReader] = EXTENSION.SocketReader if EXTENSION else PythonSocketReader
Selector: type[PythonSelector] = EXTENSION.Selector if EXTENSION else PythonSelector
READER: Literal["c", "python"] = "c" if EXTENSION else "python"
