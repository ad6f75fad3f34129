"""Writes to a socket without blocking."""

import _socket
from collections.abc import Callable, Iterable
from typing import Any

import gevent

_WRITE = 2
_SLICE = 512 * 1024
"""The most that is copied, encrypted and sent in one turn of the loop, so that no token waits for it."""


class SocketWriter:
    """What the socket cannot take now follows when it can. A body is never joined or copied whole."""

    __slots__ = ("_encrypt", "_on_error", "_pieces", "_sock", "_unsent", "_watcher")

    def __init__(
        self,
        sock: _socket.socket,
        encrypt: Callable[[bytes | memoryview], bytes] | None,
        on_error: Callable[[OSError], None],
    ) -> None:
        self._sock, self._encrypt, self._on_error = sock, encrypt, on_error
        self._pieces: list[bytes | memoryview] = []
        self._unsent: bytes | memoryview = b""
        self._watcher: Any = None

    @property
    def busy(self) -> bool:
        return self._watcher is not None

    def write(self, pieces: Iterable[bytes]) -> None:
        self._pieces += filter(None, pieces)
        if self._pieces:
            self._flush()

    def stop(self) -> None:
        self._pieces.clear()
        self._unsent = b""
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None

    def _flush(self) -> None:
        try:
            self._unsent = data = self._unsent or self._next_slice()
            sent = self._sock.send(data)
            self._unsent = memoryview(data)[sent:] if sent < len(data) else b""
        except BlockingIOError:
            pass
        except OSError as error:
            self.stop()
            self._on_error(error)
        if not (self._unsent or self._pieces):
            self.stop()
        elif self._watcher is None:
            self._watcher = gevent.get_hub().loop.io(self._sock.fileno(), _WRITE)
            self._watcher.start(self._flush)

    def _next_slice(self) -> bytes | memoryview:
        pieces, room = self._pieces, _SLICE
        for count, piece in enumerate(pieces):
            if len(piece) > room:
                view = memoryview(piece)
                taken, self._pieces = [*pieces[:count], view[:room]], [view[room:], *pieces[count + 1 :]]
                break
            room -= len(piece)
        else:
            taken, self._pieces = pieces, []
        plain = taken[0] if len(taken) == 1 else b"".join(taken)
        return self._encrypt(plain) if self._encrypt else plain
