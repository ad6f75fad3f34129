"""`self.client` of a user: its own requests, and the jobs that it is dealt."""

from collections.abc import Callable, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gevent
from locust.exception import StopUser

from llm_users.clients import failures
from llm_users.plugin.standalone import send_alone
from llm_users.plugin.station import Station
from llm_users.plugin.worker import WORKERS
from llm_users.record import Record
from llm_users.request import DEFAULT_SCENARIO, Request
from llm_users.workload import Job

if TYPE_CHECKING:
    from llm_users.plugin.users import LLMUser


@dataclass(eq=False)
class _Due:
    time: float


_ARRIVAL: ContextVar[_Due | None] = ContextVar("arrival", default=None)
"""Set in the greenlet of an open-loop arrival."""

_BACK_OFF = 0.1
"""A user's pause after it could not connect, without which users would spin on a dead server."""
_NO_CONNECTION = (failures.CONNECT_FAILED, failures.OUT_OF_FILES, failures.OUT_OF_PORTS)


class UserClient:
    def __init__(self, user: "LLMUser") -> None:
        self._user = user
        self._joined: Station | None = None
        self._new = self._closed_loop = True
        self._setting_up = False
        self._unclaimed: dict[_Due, bool] = {}
        self._behind = self._back_to_back_until = 0.0

    def generate(
        self,
        prompt: str | list[dict[str, Any]],
        max_tokens: int | None = None,
        *,
        name: str = DEFAULT_SCENARIO,
        model: str | None = None,
        **params: Any,
    ) -> Record:
        """Send a prompt or chat messages, and wait for the whole reply.

        `name` names the rows in the stats, and `params` are laid over `target.params`. A failure
        does not raise: it is counted, and stands in the record's `error`.
        """
        if not isinstance(prompt, str | list):
            raise TypeError(f"generate() takes a string or a list of messages, not {type(prompt).__name__}")
        text, messages = (prompt, None) if isinstance(prompt, str) else ("", prompt)
        return self._send(Request(text, max_tokens, messages, scenario=name, model=model, params=params))

    @property
    def _station(self) -> Station:
        if self._joined is None:
            self._joined = WORKERS[self._user.environment].station()
        return self._joined

    def _send(self, request: Request) -> Record:
        """A request from the user's own code."""
        if self._user.environment not in WORKERS:
            return send_alone(self._user, request)
        station = self._station
        if not station.closed:
            try:
                return self._send_in_turn(station.lines[type(self._user).__name__].writer.finish(request))
            except StopUser:
                if (
                    not station.closed
                    or _ARRIVAL.get() is not None
                    or gevent.getcurrent() is self._user._greenlet
                ):
                    raise
        # This is `on_stop`, or a greenlet of the user's own, where StopUser would be an error.
        gevent.sleep(_BACK_OFF)
        return Record(
            status="cut_off", error="cut_off", message="Not sent: the run has ended", start=station.now()
        )

    def _send_in_turn(self, request: Request) -> Record:
        """Under `load.requests`, the request uses up one of a job's."""
        station = self._station
        while True:
            due = self._claim_arrival()
            if due is None:
                self._wait_for_turn()
            dealt = due is not None or (station.load.requests is not None and not self._setting_up)
            if dealt and due is None:
                station.refund(len(self._take_job().turns) - 1)
            if record := self._deliver(request, due, dealt):
                return record
            if _ARRIVAL.get() is not None:
                raise StopUser

    def _claim_arrival(self) -> float | None:
        """The due time of this greenlet's arrival. A greenlet that a task has spawned takes the oldest."""
        due = _ARRIVAL.get() or next(iter(self._unclaimed), None)
        if due is None or due not in self._unclaimed:
            return None
        del self._unclaimed[due]
        return due.time

    def _serve_arrival(self, job: Job, time: float, work: Callable[[], object]) -> None:
        """Run the user's own code for one arrival. Its first request leaves at `time`."""
        due = _Due(time)
        _ARRIVAL.set(due)
        self._unclaimed[due] = True
        try:
            work()
        finally:
            self._station.refund(len(job.turns) - 1 + self._unclaimed.pop(due, False))

    def _open_loop_start(self) -> None:
        """`on_start` for the instance that serves an open loop. What it sends counts as warm-up."""
        self._closed_loop, self._new, self._setting_up = False, False, True
        try:
            self._user.on_start()
        finally:
            self._setting_up = False

    def _run_job(self, job: Job | None = None, due: float | None = None) -> None:
        """Hold the conversation of a job: the one given, or the next in the worker's stock."""
        station = self._station
        if job is None:
            self._wait_for_turn()
            job = self._take_job()
        requests: Generator[Request, str, None] = station.lines[type(self._user).__name__].writer.requests(
            job
        )
        left, closed_loop = len(job.turns), due is None
        try:
            request = next(requests)
            for turn in job.turns:
                left -= 1
                record = self._deliver(request, due, dealt=True)
                if record is None:
                    return
                goes_on = left > 0 and record.status == "ok"
                if goes_on:
                    request, due = requests.send(record.text), None
                else:
                    station.refund(left)
                    left = 0
                if turn.think_time and (goes_on or closed_loop):
                    station.rest(turn.think_time)
                if not goes_on:
                    return
        finally:
            station.refund(left)

    def _wait_for_turn(self) -> None:
        self._station.mark_started()  # An `on_start` that sends cannot end before the load begins.
        self._station.wait_for_turn(self._new, self._closed_loop)
        self._new = False

    def _take_job(self) -> Job:
        station, greenlet = self._station, gevent.getcurrent()
        if greenlet not in station.takers:
            station.takers.add(greenlet)
            greenlet.rawlink(station.takers.discard)
        return station.take_job()

    def _retire(self) -> None:
        """The user's own workload has run out."""
        self._station.takers.discard(gevent.getcurrent())
        self._station.finished_users += 1

    def _deliver(self, request: Request, due: float | None, dealt: bool) -> Record | None:
        station, user = self._station, self._user
        line, context, began = station.lines[type(user).__name__], user.context(), station.now()
        behind = self._behind if began < self._back_to_back_until else None
        self._back_to_back_until = 0.0
        record = station.send(line, request, context, due, dealt, self._setting_up, behind)
        # Only after a success: no tester keeps up with a server that refuses everything at once.
        if record and record.status == "ok" and self._closed_loop:
            now = station.now()
            self._behind = now - record.start - (record.e2e_ms or 0) / 1000
            # A user that pauses for longer than a request takes is held back by that, not by us.
            self._back_to_back_until = now + (now - began)
        if record and record.error in _NO_CONNECTION and due is None:
            gevent.sleep(_BACK_OFF)
        return record
