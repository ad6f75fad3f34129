"""The kernel's receive times, and how they lie on the monotonic clock."""

import _socket
import sys
import time
from functools import cache

_SO_TIMESTAMPNS = 35


def ask_for_timestamps(sock: _socket.socket) -> bool:
    if sys.platform != "linux":
        return False
    try:
        sock.setsockopt(_socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    except OSError:
        return False
    return True


@cache
def kernel_timestamps() -> _socket.socket | None:
    """A socket that keeps stamping switched on, which takes Linux a moment. None if there is none."""
    sock = _socket.socket()
    if ask_for_timestamps(sock):
        return sock
    sock.close()
    return None


def wall_offset() -> float:
    """Unix time minus monotonic time."""
    while True:
        before, wall, after = time.monotonic(), time.time(), time.monotonic()
        if after - before < 0.0002:
            return wall - (before + after) / 2
