"""One process's share of a run: it lets requests out on time, and keeps a record of each."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent
from gevent.event import Event
from gevent.pool import Group
from locust.env import Environment
from locust.exception import StopUser

from llm_users.plugin import events
from llm_users.plugin.line import Line
from llm_users.plugin.messages import Report
from llm_users.plugin.stats import log_tokens, publish
from llm_users.plugin.stock import Stock
from llm_users.plugin.system import CpuMeter
from llm_users.plugin.timetable import Phase, Timetable
from llm_users.record import Record
from llm_users.reports.folder import encode_records
from llm_users.request import Request
from llm_users.workload import Job

_ADMIT_AHEAD = 0.01
"""A request is handed to the client this long before it is due, to be encoded and given a connection."""
_LONGEST_STAGGER = 1.0
"""Locust starts users in bursts a second apart, and the stagger only smooths each burst."""
_CUTS_AT_A_TIME = 200
_REPORT_BATCH = 40
"""Records that a report can take without holding the loop for more than a millisecond or two."""
_FROZEN = 1.0
"""Seconds between two reports that only a frozen process takes."""


class Station:
    """`ask` has the worker send `report()` soon. Times are on the master's clock."""

    def __init__(
        self,
        environment: Environment,
        name: str,
        lines: dict[str, Line],
        epoch: float,
        ask: Callable[[], None],
    ) -> None:
        self.environment, self.lines, self.epoch = environment, lines, epoch
        self._name, self._ask = name, ask
        for line in lines.values():
            line.client.epoch = epoch
        self.load = next(iter(lines.values())).config.load
        self.timetable = Timetable(start=math.inf, measured_from=math.inf)
        self.stock = Stock(ask)
        self.takers: set[Any] = set()
        """The users that take jobs."""
        self.finished_users = 0
        self.started = self.leaving = False
        self._paused = False
        self._closed = Event()
        self._changed = Event()
        self.senders = Group()
        self._in_flight = self.not_yet_due = 0
        self._next_user = 0.0
        self._records: list[Record] = []
        self._settled = self._refunded = 0
        self._cpu = CpuMeter()
        self._reported = self.now()

    def now(self) -> float:
        return monotonic() + self.epoch

    def mark_started(self) -> None:
        if not self.started:
            self.started = True
            self._ask()

    def follow(self, timetable: Timetable) -> None:
        self.timetable = timetable
        self._wake()

    def pause(self, paused: bool) -> None:
        """Hold back users. Timed jobs go on, as few are in hand and none may be skipped."""
        if paused != self._paused:
            self._paused = paused
            self._wake()

    def close(self) -> None:
        """Stop the users that wait here, or Locust would wait out its `--stop-timeout` for them."""
        self._closed.set()
        self._wake()
        self.stock.release()
        self.senders.kill(block=False)
        for line in self.lines.values():
            line.client.close()

    def _wake(self) -> None:
        changed, self._changed = self._changed, Event()
        changed.set()

    def phase_at(self, time: float) -> Phase | None:
        return None if self.closed else self.timetable.phase_at(time)

    @property
    def closed(self) -> bool:
        return bool(self._closed.is_set())

    def wait_for_turn(self, new_user: bool = False, closed_loop: bool = True) -> None:
        """Block until users may send; or if not `closed_loop`, until anything may be sent."""
        while True:
            if self.closed:
                raise StopUser
            now = self.now()
            phase = self.phase_at(now)
            if not phase or (closed_loop and not phase.closed_loop) or self.leaving or self._paused:
                start = self.timetable.next_start(now)
                self._changed.wait(None if start is None else start - now)
            elif new_user and self.timetable.spacing:
                new_user, slot = False, min(max(now, self._next_user), now + _LONGEST_STAGGER)
                self._next_user = slot + self.timetable.spacing * self.timetable.workers
                gevent.sleep(slot - now)
            else:
                return

    def rest(self, seconds: float | None) -> None:
        """Pause a user, for good if `seconds` is None."""
        if self._closed.wait(seconds):
            raise StopUser

    def take_job(self) -> Job:
        job = self.stock.take()
        if job is None:
            raise StopUser
        return job

    def refund(self, requests: int) -> None:
        """Hand back requests of a dealt job that will not count, so that the total comes out exact."""
        self._refunded += requests
        if requests and self.load.requests:
            self._ask()

    def send(
        self,
        line: Line,
        request: Request,
        context: dict[str, Any],
        due: float | None,
        dealt: bool,
        aside: bool = False,
        behind: float | None = None,
    ) -> Record | None:
        """Send now or at `due`, and wait for the record. None if the load has ended by then.

        The request has a greenlet of its own, so that it runs to its end even if its user is stopped.
        `dealt` says that it belongs to a job; this settles or refunds it, whatever happens. One that is
        `aside` is not part of the load, and counts as warm-up. A user that sends back to back says how
        many seconds `behind` its last reply it was woken.
        """
        if due is not None and (wait := due - _ADMIT_AHEAD - self.now()) > 0:
            self.not_yet_due += 1
            gevent.sleep(wait)
            self.not_yet_due -= 1
        start = self.now() if due is None else due
        phase = self.phase_at(start)
        if phase is None or (self._paused and due is None):
            self.refund(dealt)
            return None
        warmup = aside or start < self.timetable.measured_from
        if warmup and due is None:  # The master knows of itself which timed requests are warm-up.
            self.refund(dealt)
            dealt = False

        def keep(record: Record) -> Record | Exception:
            self._stamp(record, phase, warmup)
            if behind is not None:
                idle = 1000 * (behind + record.start - start) - (record.connect_ms or 0)
                record.idle_ms = round(max(idle, 0.0), 3)
            self._records.append(record)
            self._settled += dealt
            if len(self._records) == _REPORT_BATCH:
                self._ask()
            try:
                publish(self.environment, record, context)
            except Exception as error:  # StopUser and its kin, from a listener, are meant for the user.
                return error
            return record

        if not phase.closed_loop and self._in_flight >= max(
            self.load.max_in_flight // self.timetable.workers, 1
        ):
            outcome = keep(self._dropped(request, start))
        else:
            self._in_flight += 1
            sender = self.senders.spawn(lambda: keep(self._exchange(line, request, due)))
            outcome = sender.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome if isinstance(outcome, Record) else None

    def _exchange(self, line: Line, request: Request, due: float | None) -> Record:
        def on_token(text: str, elapsed_ms: float) -> None:
            events.token.fire(request=request, text=text, elapsed_ms=elapsed_ms)

        try:
            return line.client.send(
                request,
                None if due is None else due - self.epoch,
                on_token if events.token._handlers else None,
            )
        finally:
            self._in_flight -= 1

    def _dropped(self, request: Request, start: float) -> Record:
        return Record(
            status="dropped",
            error="dropped",
            message=f"Not sent: load.max_in_flight ({self.load.max_in_flight:,}) was reached",
            start=round(start, 6),
            prompt_tokens=request.input_tokens,
            requested_tokens=request.max_tokens,
            scenario=request.scenario,
            turn=request.turn,
            probe=request.probe,
        )

    def _stamp(self, record: Record, phase: Phase, warmup: bool) -> None:
        table = self.timetable
        record.worker, record.stage, record.warmup = self._name, phase.stage, warmup
        record.elapsed = round(record.start - table.start, 6)
        if record.status != "failed":
            tokens = record.tokens_between(table.measured_from, table.measured_to or math.inf)
            record.measured_tokens = round(tokens, 3)

    def drain(self, deadline: Callable[[], float]) -> None:
        """Wait for the open requests until `deadline()`, on the monotonic clock, and cut off the rest."""
        while len(self.senders) and monotonic() < deadline():
            self.senders.join(timeout=0.05)
        gevent.sleep(0)  # A greenlet that is killed before it has started leaves no record.
        senders = list(self.senders)
        for first in range(0, len(senders), _CUTS_AT_A_TIME):
            gevent.killall(senders[first : first + _CUTS_AT_A_TIME], timeout=None)

    def report(self) -> Report:
        """What has happened since the last one."""
        if not self.takers or self.leaving:
            self._refunded += self.stock.clear()
        now, before = self.now(), self._reported
        self._reported = now
        # A stock that has run dry is no fault where a total is nearly reached.
        held_up = self._paused or (self.stock.waiting and not self.load.requests) or now - before > _FROZEN
        log_tokens(self.environment, self._records)
        kernel = all(line.client.clock == "kernel" for line in self.lines.values())
        report = Report(
            records=encode_records(self._records),
            settled=self._settled,
            refunded=self._refunded,
            in_flight=self._in_flight,
            received=self.stock.received,
            stock=len(self.stock),
            waiting=self.stock.waiting,
            takers=len(self.takers),
            finished_users=0 if self.not_yet_due else self.finished_users,
            stalled=now - before if held_up and self.timetable.phase_at(before) else 0.0,
            cpu=self._cpu.read(),
            clock="kernel" if kernel else "process",
            started=self.started,
            leaving=self.leaving,
        )
        self._records, self._settled, self._refunded = [], 0, 0
        return report
