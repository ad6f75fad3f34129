"""Settings of glibc's malloc. With another C library they do nothing."""

import ctypes
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_KEPT = 16 << 20


def _call(function: str, *args: int) -> None:
    with suppress(AttributeError, OSError, TypeError):
        getattr(ctypes.CDLL(None), function)(*args)


def reuse_memory() -> None:
    """Keep freed memory for the next batch of records, whose arrays would else be paged in anew each time.

    All threads share one arena, so that streams reuse what loading the tokenizer freed.
    """
    _call("mallopt", _TRIM_THRESHOLD, 2 * _KEPT)
    _call("mallopt", _MMAP_THRESHOLD, _KEPT)
    _call("mallopt", _ARENA_MAX, 1)


def return_memory() -> None:
    """Return free memory to the system. Parsing a tokenizer, or ending many streams, frees megabytes."""
    _call("malloc_trim", 0)
