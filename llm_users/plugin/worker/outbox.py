"""What becomes of a finished request: it is checked, told to Locust's listeners, and kept for the master."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import gevent
import msgspec
from gevent.threadpool import ThreadPool
from locust.env import Environment

from llm_users.datatypes.record import Flow, Record
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import UserData
from llm_users.plugin.messages import Batch
from llm_users.plugin.worker.caught import CaughtReply
from llm_users.plugin.worker.endpoint import Endpoint
from llm_users.plugin.worker.stats import log_tokens, publish
from llm_users.plugin.worker.texts import text_line
from llm_users.workload.prefixes import fingerprint

_FULL = 120
"""Records that a report can take without holding the loop for more than a millisecond or two."""


class Call(msgspec.Struct):
    """A request, and how its user sends it."""

    endpoint: Endpoint
    request: Request
    context: UserData
    due: float | None
    aside: bool
    """It is not part of the load, and counts as warm-up."""
    behind: float | None
    """For a user that sends back to back, the seconds after its last reply at which it was woken."""
    caught: CaughtReply | None
    unhurried: bool
    """No other request waits for its record."""


@cache
def _thread() -> ThreadPool:
    sys.setswitchinterval(0.0005)  # The longest for which the thread keeps the loop from reading.
    return ThreadPool(1)


class Outbox:
    """`ask` has the worker report soon. `measuring` is called before each measured record is counted."""

    def __init__(
        self, environment: Environment, ask: Callable[[], None], measuring: Callable[[], None]
    ) -> None:
        self._environment, self._ask, self._measuring = environment, ask, measuring
        self._batch = Batch()
        self.held: set[CaughtReply] = set()
        """Replies that the user's code is judging."""

    def add(self, call: Call, record: Record) -> None:
        endpoint = call.endpoint
        if endpoint.config.save_text or endpoint.checker.is_slow(call.request):
            text = _thread().apply(_examine, (call, record))
        else:
            text = _examine(call, record)
        if call.caught is None:
            self._count(call, record, text)
        else:
            self.held.add(call.caught)
            call.caught._hold(record, lambda: self._count(call, record, text), endpoint.scrub)

    def _count(self, call: Call, record: Record, text: bytes | None) -> None:
        if not record.warmup:
            self._measuring()
        batch = self._batch
        self.held.discard(call.caught)
        batch.records.append(record.without_reply())  # A copy, which the user's code cannot spoil.
        batch.fingerprints.append(fingerprint(call.request, record))
        batch.targets.append(call.request.target)
        if text:
            batch.texts.append(text)
        if len(batch.records) == _FULL:
            self._ask()
        publish(self._environment, record, call.context)

    def add_flow(self, flow: Flow) -> None:
        if not flow.warmup:
            self._measuring()
        self._batch.flows.append(flow)

    def release_held(self, forgotten_only: bool) -> list[Any]:
        """Each in a greenlet, as a listener may block."""
        return [
            gevent.spawn(each._release) for each in self.held if each._is_forgotten() or not forgotten_only
        ]

    def take(self) -> Batch:
        batch, self._batch = self._batch, Batch()
        log_tokens(self._environment, batch.records)
        return batch


def _examine(call: Call, record: Record) -> bytes | None:
    endpoint = call.endpoint
    endpoint.checker.check(call.request, record)
    return text_line(call.request, record, endpoint.scrub) if endpoint.config.save_text else None
