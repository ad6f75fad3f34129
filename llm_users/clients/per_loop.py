"""What the connections of one event loop share. `query_llm` may be called from several threads."""

from typing import Any

from gevent.monkey import get_original
from gevent.threadpool import ThreadPool

_thread: Any = get_original("_thread", "_local")()


def read_buffer() -> memoryview:
    """One serves every connection, as what is read is parsed before the next read."""
    if not hasattr(_thread, "buffer"):
        _thread.buffer = memoryview(bytearray(256 * 1024))
    buffer: memoryview = _thread.buffer
    return buffer


def handshake_threads() -> Any:
    """A TLS handshake takes milliseconds, so a burst of them on the loop would hold up every token."""
    if not hasattr(_thread, "handshakes"):
        _thread.handshakes = ThreadPool(2, idle_task_timeout=5)
    return _thread.handshakes
