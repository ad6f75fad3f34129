"""Process-level set-up for sending load: threads, memory, open files, signals and CPU use."""

import gc
import math
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import gevent
import psutil

from llm_users.config import Config
from llm_users.errors import InputError
from llm_users.heap import return_memory

T = TypeVar("T")

_OTHER_FILES = 64
_FORK_SECONDS = 10
_SLOW_REPLY_SECONDS = 30
"""The reply time that is assumed when estimating how many connections a rate will need."""
_DUPLICATE_WITHIN = 0.1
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


def yield_to_loop() -> None:
    """A sleep of 0 would let other greenlets run, but not let the loop read."""
    gevent.sleep(1e-4)


@cache
def tune_garbage_collector() -> None:
    """A full garbage collection stops the loop for tens of milliseconds; keep them small and rare."""
    gevent.config.track_greenlet_tree = False
    gc.freeze()
    return_memory()
    gc.set_threshold(2_000, 100, 1_000)


def raise_open_files_limit(config: Config, workers: int) -> list[str]:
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
    users = load.peak_users + sum(each.users or 0 for each in config.workload.tenants)
    rate = load.peak_rate + sum(each.rate or 0 for each in config.workload.tenants)
    if (needed := math.ceil(users / workers) + _OTHER_FILES) > limit:
        raise InputError(f"the load needs {needed:,} open files a process, and the limit is {limit:,}. {fix}")
    if min(rate * _SLOW_REPLY_SECONDS, load.max_in_flight) / workers + _OTHER_FILES > limit:
        return [f"The open-files limit is {limit:,}, which this rate will reach if replies are slow. {fix}"]
    return []


_held_signals: list[int] = []


def hold_signals() -> None:
    """Keep Ctrl-C and SIGTERM for `take_signals`, as one amid the forks would end only some of them."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: _held_signals.append(number))


def wait_for_forks(are_up: Callable[[], bool]) -> None:
    """Locust looks for its workers at once, and then only every second. Forks need a small part of one."""
    deadline = time.monotonic() + _FORK_SECONDS
    while not (are_up() or _held_signals) and time.monotonic() < deadline:
        gevent.sleep(0.01)


def take_signals(handler: Callable[[int], None]) -> None:
    """Have `handler` alone deal with Ctrl-C, SIGTERM and SIGHUP, in a greenlet of its own.

    Left to Python, Ctrl-C raises in whichever greenlet is running, which loses open requests.
    """
    last = -math.inf

    def once(number: int) -> None:
        nonlocal last
        if time.monotonic() - last > _DUPLICATE_WITHIN:
            last = time.monotonic()
            handler(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Not under nohup.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        gevent.signal_handler(number, once, number)
    if _held_signals:
        abort(128 + _held_signals[0], forked=True)


def signal_children(number: int) -> bool:
    """Pass a signal to the workers that `--processes` forked. False if there are none."""
    children = psutil.Process().children()
    for child in children:
        with suppress(psutil.Error):
            child.send_signal(number)
    return bool(children)


def abort(status: int, forked: bool) -> NoReturn:
    """End the process, and any workers that it has forked, before Locust's own shutdown is in place."""
    if forked:
        signal_children(signal.SIGKILL)
    sys.exit(status)


class CpuMeter:
    """The shares of the last second or so in which this process ran, and in which it waited for a core."""

    def __init__(self) -> None:
        self.used = self.waited = 0.0
        self._since = time.monotonic(), time.process_time(), _waited_for_core()

    def update(self) -> None:
        then, used, waited = self._since
        if (seconds := time.monotonic() - then) >= 1:
            self._since = time.monotonic(), time.process_time(), _waited_for_core() or waited
            self.used, self.waited = (self._since[1] - used) / seconds, (self._since[2] - waited) / seconds


def _waited_for_core() -> float:
    """The seconds that this process has waited for a core so far. 0 except on Linux."""
    with suppress(OSError):
        return int(Path("/proc/self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
