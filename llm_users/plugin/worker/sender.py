"""Sends a request when the schedule and the lease allow it, and adds the run's fields to its record."""

import math
from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent
from gevent.event import Event
from locust.exception import StopUser
from msgspec.structs import replace

from llm_users.config import Config, Retries
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request
from llm_users.datatypes.run_info import Phase
from llm_users.plugin.budget import Lease, Usage
from llm_users.plugin.messages import MAIN_TARGET
from llm_users.plugin.schedule import Schedule
from llm_users.plugin.system import yield_to_loop
from llm_users.plugin.worker.greenlets import Greenlets
from llm_users.plugin.worker.outbox import Outbox, OutgoingRequest
from llm_users.plugin.worker.retries import pause_before_retry
from llm_users.plugin.worker.stats import token_listener

_LONGEST_STAGGER = 1.0
"""Locust starts users in bursts a second apart, and the stagger only smooths each burst."""
_CUTS_AT_A_TIME = 200


class Sender:
    """`report_soon` triggers an early report. Times are on the master's clock, `epoch` ahead of ours."""

    def __init__(
        self,
        name: str,
        place: int,
        config: Config,
        epoch: float,
        outbox: Outbox,
        report_soon: Callable[[], None],
    ) -> None:
        self.name, self._outbox, self._report_soon, self.epoch = name, outbox, report_soon, epoch
        self._place, self._load, self._retries = place, config.load, config.workload.retries
        self._tenants = {each.name for each in config.workload.tenants if each.users}
        self.schedule, self.lease, self.usage = Schedule(), Lease(-math.inf), Usage()
        self.leaving = self.closed = False
        self.in_flight, self._cap = 0, config.load.max_in_flight
        self.warm_ups_held = Counter[tuple[str | None, str]]()
        """The users that wait to retry a request of the warm-up, whose latency no figure will show."""
        self.busy: set[Any] = set()
        """The greenlets that have a request open, or are running its listeners."""
        self.greenlets = Greenlets()
        self._exchanging: set[Any] = set()
        self._changed, self._closing = Event(), Event()
        self._next_user = self._drained_at = 0.0

    def now(self) -> float:
        return monotonic() + self.epoch

    @property
    def near_cap(self) -> bool:
        """Whether half of this worker's share of `load.max_in_flight` is open."""
        return 2 * self.in_flight + 1 >= self._cap

    def why_held(self, refusal: Record, warmup: bool) -> tuple[str | None, str]:
        """The tenant whose user waits, if it is one's, and the failure."""
        tenant = refusal.scenario if refusal.scenario in self._tenants else None
        return tenant, f"{refusal.error}{' in the warm-up' * warmup}"

    def follow(self, schedule: Schedule) -> None:
        self.schedule, self._cap = schedule, max(self._load.max_in_flight // schedule.workers, 1)
        self._wake()

    def renew(self, lease: Lease) -> None:
        before, self.lease, self.usage.lease = self.lease, lease, lease.number
        if self.usage.blocked or self.now() > before.until:
            self._wake()
        if (lease.limit or 0) < (before.limit or 0):
            self._report_soon()  # Another worker waits for what this frees.

    def close(self) -> None:
        """Stop the users that wait here, or Locust would wait out its `--stop-timeout` for them."""
        self.closed = True
        self._closing.set()
        self.greenlets.close()
        self.follow(Schedule())
        gevent.spawn(self.cut_off)

    def _wake(self) -> None:
        changed, self._changed = self._changed, Event()
        changed.set()

    def wait_for_turn(self, new_user: bool, closed_loop: bool) -> float:
        """Block until users may send; or if not `closed_loop`, until anything may be sent.

        Returns the time at which a new user was to begin, and 0 for any other.
        """
        slot = 0.0
        while not self.closed:
            now, schedule = self.now(), self.schedule
            phase = schedule.phase_at(now)
            if not phase or (closed_loop and not phase.closed_loop) or self.leaving or now > self.lease.until:
                start = schedule.next_start(now)
                self._changed.wait(None if start is None else start - now)
            elif new_user and schedule.spacing:
                first = now + schedule.stagger(self._place)
                slot = min(self._next_user, now + _LONGEST_STAGGER) if self._next_user > now else first
                new_user = False
                self._next_user = slot + schedule.spacing * schedule.workers
                self.pause(slot - now)
            else:
                return slot
        raise StopUser

    def pause(self, seconds: float | None) -> None:
        """Pause a user, until the run ends if `seconds` is None."""
        if (seconds is None or seconds > 0) and self._closing.wait(seconds):
            raise StopUser

    def send(self, outgoing: OutgoingRequest, run: Callable[..., Record | Exception]) -> Record | None:
        """Send now or when it is due, and wait for the record. None if the load has ended by then.

        `run(function, *args)` makes the call. If it uses another greenlet, the request goes on when its user
        is stopped or times out.
        """
        if (admitted := self._admit(outgoing)) is None:
            return None
        start = admitted[1]
        if self.in_flight >= self._cap and outgoing.ready_at is None:
            return self._stamp_and_store(outgoing, [self._dropped(outgoing.request, start)], *admitted)
        self.in_flight += 1
        outcome = run(self._run, outgoing, admitted)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _admit(self, outgoing: OutgoingRequest) -> tuple[Phase, float, bool] | None:
        """The request's phase, its start, and whether it is warm-up."""
        while True:
            now = self.now()
            start = now if outgoing.due is None else outgoing.due
            phase = self.schedule.phase_at(start)
            if phase is None or start < self._drained_at or (self.leaving and outgoing.due is None):
                return None
            warmup = outgoing.in_setup or start < self.schedule.measured_from
            # Timed jobs are sent even after the lease expires: a worker has few, and must skip none.
            leased = outgoing.due is not None or now <= self.lease.until
            if leased and (warmup or self.usage.take(self.lease, now)):
                return phase, start, warmup
            self.usage.blocked += 1
            self._report_soon()
            try:
                self._changed.wait()
            finally:
                self.usage.blocked -= 1

    def _run(self, outgoing: OutgoingRequest, admitted: tuple[Phase, float, bool]) -> Record | Exception:
        self.busy.add(current := gevent.getcurrent())
        try:
            return self._stamp_and_store(outgoing, self._exchange(outgoing, current, admitted[2]), *admitted)
        except Exception as error:  # A listener's StopUser or the like is raised again in the user.
            return error
        finally:
            self.busy.discard(current)

    def _exchange(self, outgoing: OutgoingRequest, current: Any, warmup: bool) -> list[Record]:
        """A record for each attempt. The request stays open between them, so a drain waits for it."""
        self._exchanging.add(current)
        try:
            attempts = [self._attempt(outgoing, outgoing.request, outgoing.due)]
            if self._retries:
                self._retry(outgoing, attempts, self._retries, warmup and outgoing.ready_at is not None)
            return attempts
        finally:
            self._exchanging.discard(current)
            self.in_flight -= 1

    def _attempt(self, outgoing: OutgoingRequest, request: Request, due: float | None) -> Record:
        client = outgoing.endpoint.clients[request.target or MAIN_TARGET]
        due = None if due is None else due - self.epoch
        return client.send(request, due, token_listener(request), outgoing.can_defer and not self._retries)

    def _retry(self, outgoing: OutgoingRequest, attempts: list[Record], retries: Retries, held: bool) -> None:
        """Add the later attempts. If the person gives up or the drain ends first, the last failure stands."""
        request, first = outgoing.request, attempts[0]
        first.first_id = first.id
        while (pause := pause_before_retry(retries, last := attempts[-1])) is not None:
            waited = (last.e2e_ms or 0) / 1000 + pause
            patience = request.abandon_after and request.abandon_after - waited
            due = first.start + waited
            if (patience is not None and patience <= 0) or not self._back_off(due, last, held):
                return
            late_ms = round(1000 * max(self.now() - due, 0), 3)
            record = self._attempt(outgoing, replace(request, abandon_after=patience), None)
            attempts.append(record := record.timed_from(1000 * (record.start - first.start)))
            record.attempt, record.first_id, last.superseded = last.attempt + 1, first.id, True
            # Waking late is the tester's doing, like any other send that is late.
            record.retry_wait_ms, record.send_lag_ms = round(record.retry_wait_ms - late_ms, 3), late_ms

    def _back_off(self, until: float, refusal: Record, held: bool) -> bool:
        """False if the request was cut off meanwhile."""
        cause = self.why_held(refusal, warmup=True)
        self.warm_ups_held[cause] += held
        try:
            if gevent.getcurrent() not in self._exchanging:
                return False
            gevent.sleep(until - self.now())
        except gevent.GreenletExit:
            return False
        finally:
            self.warm_ups_held[cause] -= held
        return True

    def _stamp_and_store(
        self, outgoing: OutgoingRequest, attempts: list[Record], phase: Phase, start: float, warmup: bool
    ) -> Record:
        """Gives the last attempt, which stands for the request."""
        schedule, first, last = self.schedule, attempts[0], attempts[-1]
        for record in attempts:
            record.worker, record.stage, record.warmup = self.name, phase.stage, warmup
            record.elapsed = round(record.start - schedule.start, 6)
        if last.status != "failed":
            tokens = last.tokens_between(schedule.measured_from, schedule.measured_to or math.inf)
            last.measured_tokens = round(tokens, 3)
        if outgoing.ready_at is not None:
            ready_at = max(outgoing.ready_at, phase.start, 0 if warmup else schedule.measured_from)
            idle = 1000 * (first.start - ready_at) - (first.connect_ms or 0) - first.watch_ms
            first.idle_ms = round(max(idle, 0.0), 3)
        try:
            if first is not last:
                self._outbox.add_superseded(outgoing, attempts[:-1])
        finally:
            self._outbox.add(outgoing, last)
        return last

    def _dropped(self, request: Request, start: float) -> Record:
        return Record(
            status="dropped",
            error="dropped",
            message=f"Not sent: load.max_in_flight ({self._load.max_in_flight:,}) was reached",
            start=round(start, 6),
            prompt_tokens=request.input_tokens,
            requested_tokens=request.max_tokens,
            scenario=request.scenario,
            turn=request.turn,
            probe=request.probe,
            conversation=request.conversation,
        )

    def cut_off(self) -> None:
        """End the open requests, each with a record, and refuse any that was due before now."""
        self._drained_at = math.inf if self.leaving else self.now()

        def cut(greenlet: Any) -> None:
            if greenlet in self._exchanging:
                self._exchanging.remove(greenlet)
                greenlet.throw(gevent.GreenletExit)

        while self.in_flight:
            for greenlet in list(self._exchanging)[:_CUTS_AT_A_TIME]:
                gevent.get_hub().loop.run_callback(cut, greenlet)
            yield_to_loop()
