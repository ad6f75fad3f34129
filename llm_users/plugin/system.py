"""Making the process fit to carry load."""

import ctypes
import gc
import math
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import gevent
import psutil

from llm_users.config import Config
from llm_users.errors import InputError

T = TypeVar("T")

_OTHER_FILES = 64
_SLOW_REPLY = 30
"""Seconds of arrivals that may plausibly be open at once."""
_SAME_SIGNAL = 0.1
"""`timeout` and `make` signal a process and its group, so that one signal comes twice."""


def off_loop(work: Callable[[], T]) -> T:
    """Do slow work in a thread, so that heartbeats go on."""

    def attempt() -> tuple[Any, Exception | None]:
        try:
            return work(), None
        except Exception as error:  # The pool would print a traceback.
            return None, error

    result, error = gevent.get_hub().threadpool.apply(attempt)
    if error:
        raise error
    return result  # type: ignore[no-any-return]


@cache
def calm_collector() -> None:
    """A full garbage collection stops the loop for tens of milliseconds; keep them small and rare."""
    gevent.config.track_greenlet_tree = False
    gc.freeze()
    return_memory()
    gc.set_threshold(10_000, 20, 1_000)


def return_memory() -> None:
    """Parsing a tokenizer, or ending many streams, leaves megabytes free but held."""
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def claim_files(config: Config, workers: int) -> list[str]:
    """Raise the open-files limit. Refuse users that cannot fit in it, and warn of a rate that may not."""
    if sys.platform == "win32":
        return []
    import resource

    limit, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 1 << 20, 10_240):  # macOS refuses its own hard limit.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, limit), hard))
            break
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    load = config.load
    fix = "Raise it with `ulimit -n`, or add workers."
    if (needed := math.ceil(load.peak_users / workers) + _OTHER_FILES) > limit:
        raise InputError(f"the load needs {needed:,} open files a process, and the limit is {limit:,}. {fix}")
    if min(load.peak_rate * _SLOW_REPLY, load.max_in_flight) / workers + _OTHER_FILES > limit:
        return [f"The open-files limit is {limit:,}, which this rate will reach if replies are slow. {fix}"]
    return []


def take_signals(handler: Callable[[int], None]) -> None:
    """Have `handler` alone deal with Ctrl-C, SIGTERM and SIGHUP, in a greenlet of its own.

    Locust's own ways lose open requests: Ctrl-C raises in whichever greenlet is running, and the
    handler that it installs for SIGTERM, after `init` and with no option against it, just exits.
    """
    install, last = gevent.signal_handler, -math.inf

    def once(number: int) -> None:
        nonlocal last
        if time.monotonic() - last > _SAME_SIGNAL:
            last = time.monotonic()
            handler(number)

    def unless_locusts(number: int, other: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(other, "__module__", None) != "locust.main":
            return install(number, other, *args, **kwargs)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Not under nohup.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        install(number, once, number)
    gevent.signal_handler = unless_locusts


def signal_children(number: int) -> bool:
    """Pass a signal to the workers that `--processes` forked. False if there are none."""
    children = psutil.Process().children()
    for child in children:
        with suppress(psutil.Error):
            child.send_signal(number)
    return bool(children)


class CpuMeter:
    """This process's share of a core, over the last second or so."""

    def __init__(self) -> None:
        self._share = 0.0
        self._since = time.monotonic(), time.process_time()

    def read(self) -> float:
        now, used = time.monotonic(), time.process_time()
        if now - self._since[0] >= 1:
            self._share = (used - self._since[1]) / (now - self._since[0])
            self._since = now, used
        return self._share
