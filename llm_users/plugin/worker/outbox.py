"""Checks a finished request's reply, fires Locust's events, and queues its record for the master."""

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

_RECORDS_PER_REPORT = 120
"""Records that a report can take without holding the loop for more than a millisecond or two."""


class OutgoingRequest(msgspec.Struct):
    """A request, and how its user sends it."""

    endpoint: Endpoint
    request: Request
    context: UserData
    due: float | None
    in_setup: bool
    """Sent from an open loop's `on_start`. It is not part of the load, and counts as warm-up."""
    ready_at: float | None
    """When a user would have sent it, had the tester lost no time since the last reply."""
    caught: CaughtReply | None
    can_defer: bool
    """Its reply may be parsed later, in a batch, as no other request waits for its record."""


@cache
def _thread() -> ThreadPool:
    sys.setswitchinterval(0.0005)  # The longest for which the thread keeps the loop from reading.
    return ThreadPool(1)


class Outbox:
    """`report_soon` triggers an early report. `on_measured` is called before counting a measured record."""

    def __init__(
        self, environment: Environment, report_soon: Callable[[], None], on_measured: Callable[[], None]
    ) -> None:
        self._environment, self._report_soon, self._on_measured = environment, report_soon, on_measured
        self._batch = Batch()
        self.held: set[CaughtReply] = set()
        """Replies under `catch_response` whose `with` block has not ended."""

    def add(self, outgoing: OutgoingRequest, record: Record) -> None:
        endpoint = outgoing.endpoint
        if endpoint.config.save_text or endpoint.checker.is_slow(outgoing.request):
            text = _thread().apply(_check_reply, (outgoing, record))
        else:
            text = _check_reply(outgoing, record)
        if outgoing.caught is None:
            self._count(outgoing, record, text)
        else:
            self.held.add(outgoing.caught)
            outgoing.caught._hold(record, lambda: self._count(outgoing, record, text), endpoint.scrub)

    def add_superseded(self, outgoing: OutgoingRequest, records: list[Record]) -> None:
        """The attempts before a request's last. All are queued before a listener can raise."""
        for record in records:
            self._queue(outgoing, record, None)
        for record in records:
            publish(self._environment, record, outgoing.context)

    def _count(self, outgoing: OutgoingRequest, record: Record, text: bytes | None) -> None:
        self.held.discard(outgoing.caught)
        self._queue(outgoing, record, text)
        publish(self._environment, record, outgoing.context)

    def _queue(self, outgoing: OutgoingRequest, record: Record, text: bytes | None) -> None:
        if not record.warmup:
            self._on_measured()
        batch = self._batch
        batch.records.append(record.without_reply())  # A copy, which the user's code cannot change.
        batch.fingerprints.append(fingerprint(outgoing.request, record))
        batch.targets.append(outgoing.request.target)
        if text:
            batch.texts.append(text)
        if len(batch.records) == _RECORDS_PER_REPORT:
            self._report_soon()

    def add_flow(self, flow: Flow) -> None:
        if not flow.warmup:
            self._on_measured()
        self._batch.flows.append(flow)

    def release_held(self, forgotten_only: bool) -> list[Any]:
        """Count the held replies, each in its own greenlet, as a listener may block."""
        return [
            gevent.spawn(each._release) for each in self.held if each._never_entered() or not forgotten_only
        ]

    def take(self) -> Batch:
        batch, self._batch = self._batch, Batch()
        log_tokens(self._environment, batch.records)
        return batch


def _check_reply(outgoing: OutgoingRequest, record: Record) -> bytes | None:
    endpoint = outgoing.endpoint
    endpoint.checker.check(outgoing.request, record)
    return text_line(outgoing.request, record, endpoint.scrub) if endpoint.config.save_text else None
