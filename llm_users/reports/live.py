"""What is read from a run while it lasts, for the terminal, the live page and Prometheus."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from llm_users.config import Config
from llm_users.metrics.server import ServerSample
from llm_users.metrics.summary import Generator
from llm_users.metrics.tally.recent import Recent

WINDOW = 10
"""The seconds that each live figure looks back over."""
_STALE_SAMPLE = 5.0


class ServerLoad(NamedTuple):
    """By the servers' own metrics."""

    queue: float | None = None
    batch: float | None = None
    cache: float | None = None


class Reading(Struct, kw_only=True):
    recent: Recent
    generator: Generator
    server: ServerLoad
    in_flight: int
    cpu: float
    """The share of a core that the tester's busiest process uses."""
    silent_s: float


class TokenRate:
    """Tokens a second over the window, from a running total, so that a long reply counts as it arrives."""

    def __init__(self) -> None:
        self._totals = deque([(0.0, 0.0)])

    def add(self, elapsed: float, total: float) -> float | None:
        if elapsed <= 0:
            return None
        self._totals.append((elapsed, total))
        while self._totals[1][0] <= elapsed - WINDOW:
            self._totals.popleft()
        since, before = self._totals[0]
        return (total - before) / (elapsed - since)


def server_load(samples: Sequence[ServerSample], now: float) -> ServerLoad:
    """From each replica's latest sample: queues and batches are added up, and cache use is averaged."""
    fresh = takewhile(lambda sample: now - sample.time < _STALE_SAMPLE, reversed(samples))
    latest = {sample.url: sample for sample in reversed(list(fresh))}.values()
    queues = [each.queue for each in latest if each.queue is not None]
    batches = [each.batch for each in latest if each.batch is not None]
    caches = [each.cache for each in latest if each.cache is not None]
    return ServerLoad(
        sum(queues) if queues else None, sum(batches) if batches else None, fmean(caches) if caches else None
    )


def has_output(config: Config) -> bool:
    targets = [config.target_of(each) for each in config.sent_scenarios]
    return any(target.description.has_output for target in targets)
