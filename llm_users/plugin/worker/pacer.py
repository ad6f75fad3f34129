"""Decides when one user's requests are sent, whether they come from its own code or from the workload."""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar

import gevent
from locust import User
from locust.exception import StopUser

from llm_users.clients import failures
from llm_users.clients.net.poller import poller
from llm_users.datatypes.conversation import Conversation, Parallel, Wait
from llm_users.datatypes.record import Flow, Record
from llm_users.datatypes.request import Request
from llm_users.plugin.worker import flows
from llm_users.plugin.worker.arrivals import AHEAD, Arrival
from llm_users.plugin.worker.caught import CaughtReply
from llm_users.plugin.worker.endpoint import Endpoint
from llm_users.plugin.worker.greenlets import call_in_new_greenlet
from llm_users.plugin.worker.job_queue import JobQueue
from llm_users.plugin.worker.outbox import OutgoingRequest
from llm_users.plugin.worker.run import WorkerRun

_ARRIVAL: ContextVar[Arrival | None] = ContextVar("arrival", default=None)
"""Set in the greenlet of an open-loop arrival."""

_ENCODE_EVERY, _ENCODE_AHEAD = 0.025, 0.01
"""Timed requests are passed to the client in batches, which costs less, and early enough to be encoded."""
_BACK_OFF = 0.1
"""A user's pause after it could not connect, without which users would spin on a dead server."""
_PAUSE_AFTER_OVERLOAD = 0.5
"""As OpenAI's and Anthropic's SDKs wait, where the server does not say how long."""
_PAUSE_WHILE_LOADING = 1.0
_TIMER_ROUNDING = 0.001
_NO_CONNECTION = (failures.CONNECT_FAILED, failures.OUT_OF_FILES, failures.OUT_OF_PORTS)


class Pacer:
    def __init__(
        self,
        user: User,
        run: WorkerRun,
        endpoint: Endpoint,
        closed_loop: bool = True,
        is_tenant: bool = False,
    ) -> None:
        self._user, self._run, self.sender, self._endpoint = user, run, run.sender, endpoint
        self._closed_loop, self._is_tenant, self._new = closed_loop, is_tenant, not is_tenant
        self._setting_up, self._first_turn = False, True
        self._unclaimed: dict[Arrival, None] = {}
        self._ready_at, self._behind = self.sender.now(), 0.0
        """When the user last came out of a reply, a pause or its own code, and how late it was by then."""
        self._held: tuple[float, tuple[str | None, str]] | None = None
        """Until when the server has turned the user away, and why."""

    def set_up_for_arrivals(self) -> None:
        """`on_start` for the instance that serves an open loop. What it sends counts as warm-up."""
        self._closed_loop, self._new, self._setting_up = False, False, True
        try:
            self._user.on_start()
        finally:
            self._setting_up = False

    def serve(self, arrival: Arrival, work: Callable[[], object]) -> None:
        """Run the user's own code for one arrival. Its first request leaves when that is due."""
        _ARRIVAL.set(arrival)
        self._unclaimed[arrival] = None
        try:
            work()
        finally:
            self._unclaimed.pop(arrival, None)

    def send(self, request: Request, caught: CaughtReply | None) -> Record:
        """A request from the user's own code."""
        self._ready_at = self.sender.now()
        try:
            request = self._endpoint.complete(request)
            while not self.sender.closed:
                if arrival := self._own_arrival():
                    due = self._claim(arrival)
                else:
                    due = None
                    if self.sender.now() >= self.sender.schedule.end:
                        self._end_with_load()  # The wait for a search's next step is not the server's.
                    self._wait_for_turn()
                if record := self._deliver(request, arrival, due, call_in_new_greenlet, caught):
                    return record
                self._end_with_load()
        except StopUser:
            if not self.sender.closed or _ARRIVAL.get() or gevent.getcurrent() is self._user.greenlet:
                raise
        # This is `on_stop`, or a greenlet of the user's own, where StopUser would be an error.
        gevent.sleep(_BACK_OFF)
        message = "Not sent: the run has ended"
        record = Record(status="cut_off", error="cut_off", message=message, start=self.sender.now())
        if caught:
            caught._hold(record, None)
        return record

    def _end_with_load(self) -> None:
        flows.end_with_load()
        if _ARRIVAL.get():
            raise StopUser

    def begin_flow(self, name: str) -> tuple[Flow, float, Callable[[Flow], None]]:
        """Wait until the user may send. Returns the flow, its monotonic start, and what will store it."""
        sender = self.sender
        if (arrival := self._own_arrival()) and arrival.late_by == math.inf:
            sender.pause(arrival.due - _TIMER_ROUNDING - sender.now())
            start, arrival.late_by = arrival.due, max(sender.now() - arrival.due, 0)
        else:
            if not sender.closed:
                self._wait_for_turn()
            start = sender.now()
        schedule = sender.schedule
        if (phase := schedule.phase_at(start)) is None and _ARRIVAL.get():
            raise StopUser
        flow = Flow(name=name, status="ok", start=round(start, 6), flow_ms=0, worker=sender.name)
        flow.warmup = self._setting_up or phase is None or start < schedule.measured_from
        if phase:
            flow.elapsed, flow.stage = round(start - schedule.start, 6), phase.stage
        return flow, min(start, sender.now()) - sender.epoch, self._run.outbox.add_flow

    def _own_arrival(self) -> Arrival | None:
        """This greenlet's arrival, until a request has claimed it. A spawned greenlet takes the oldest."""
        arrival = _ARRIVAL.get() or next(iter(self._unclaimed), None)
        return None if arrival is None or arrival.claimed else arrival

    def _claim(self, arrival: Arrival) -> float:
        """The time at which the request is due."""
        arrival.claimed = True
        del self._unclaimed[arrival]
        return max(arrival.due, self.sender.now() - arrival.late_by)

    def begin_after(self, seconds: float) -> None:
        """If there is no load now, wait until there has been some for this long."""
        sender = self.sender
        if self._first_turn or not sender.schedule.phase_at(sender.now()):
            self._first_turn = False
            self._wait_for_turn()
            self._ready_at = sender.now() + seconds
            sender.pause(seconds)

    def play_next(self, own_queue: JobQueue | None = None) -> None:
        """Play the conversation of the next job in the worker's queue, or in a tenant's own."""
        queue = own_queue or self._run.queue
        if (
            getattr(self._user.wait_time, "__func__", None) is not User.wait_time
        ):  # It has a pause of its own.
            self._ready_at = self.sender.now()
        self._wait_for_turn()
        if (job := queue.take()) is None:
            raise StopUser
        self._play(self._endpoint.conversation(job, queue.jobs), None, None)

    def play_arrival(self, arrival: Arrival) -> None:
        job = arrival.job
        self._play(self._endpoint.writer.conversation(job), arrival, arrival.due, len(job.turns) == 1)

    def _play(
        self, conversation: Conversation, arrival: Arrival | None, due: float | None, can_defer: bool = False
    ) -> None:
        """Play a conversation until it ends or the load does. Its first request is sent at `due`."""
        sender, step = self.sender, self._next_step(conversation, None)
        run = sender.greenlets.call if self._closed_loop else operator.call
        while step is not None:
            if isinstance(step, Wait):
                # The next prompt is written during the pause, and an open loop has no pause at the end.
                until = (sender.now() if due is None else due) + step.seconds
                step, due = self._next_step(conversation, None), None if due is None else until
                if step is not None or self._closed_loop:
                    self._run.arrivals.pending.discard(arrival)
                    sender.pause(until - (0 if due is None else AHEAD) - sender.now())
                    self._ready_at = max(self._ready_at, until)
                continue
            record = None
            if isinstance(step, Parallel):
                self._play_all(step.conversations, arrival, due)
            elif (record := self._deliver(step, arrival, due, run, None, can_defer)) is None:
                return
            step, arrival, due = self._next_step(conversation, record), None, None

    def _next_step(
        self, conversation: Conversation, record: Record | None
    ) -> Request | Wait | Parallel | None:
        """Any client takes time to write its request. That is lost load only where users compete for it."""
        began = self.sender.now()
        try:
            return conversation.send(record)
        except StopIteration:
            return None
        finally:
            if self._closed_loop and self._run.has_spare_cpu:
                now = self.sender.now()
                self._ready_at = min(self._ready_at + now - began, now)

    def _play_all(
        self, conversations: list[Conversation], arrival: Arrival | None, due: float | None
    ) -> None:
        def play(conversation: Conversation) -> Exception | None:
            try:
                self._play(conversation, arrival, due)
            except Exception as error:
                return error
            return None

        greenlets = [gevent.spawn(play, each) for each in conversations]
        try:
            errors = [greenlet.get() for greenlet in greenlets]
        finally:
            gevent.killall(greenlets, block=False)
        for error in filter(None, errors):
            raise error

    def _wait_for_turn(self) -> None:
        poller().catch_up()
        self._run.mark_started()  # An `on_start` that sends cannot end before the load begins.
        if self._held:
            held = self._run.user_tracker.held
            (until, held[self._user]), self._held = self._held, None
            try:
                self.sender.pause(until - self.sender.now())
            finally:
                held.pop(self._user, None)
            self._ready_at = max(self._ready_at, until)
        follows_users = self._closed_loop and not self._is_tenant
        self._ready_at = max(self._ready_at, self.sender.wait_for_turn(self._new, follows_users))
        self._new = False

    def _deliver(
        self,
        request: Request,
        arrival: Arrival | None,
        due: float | None,
        run: Callable[..., Record | Exception],
        caught: CaughtReply | None,
        can_defer: bool = False,
    ) -> Record | None:
        sender = self.sender
        if due is not None:
            self._sleep_until(due - due % _ENCODE_EVERY - _ENCODE_AHEAD)
            if sender.near_cap:  # Keep it brief: it counts as open from hand-over until it is parsed.
                can_defer = False
                self._sleep_until(due - _ENCODE_AHEAD / 2)
        self._run.arrivals.pending.discard(arrival)
        self._run.user_tracker.sent(self._user)
        began, context = sender.now(), self._user.context()
        ready_at = self._ready_at - self._behind + sender.now() - began if self._closed_loop else None
        self._behind = 0.0
        outgoing = OutgoingRequest(
            self._endpoint, request, context, due, self._setting_up, ready_at, caught, can_defer
        )
        record = sender.send(outgoing, run)
        if record and self._closed_loop:
            self._plan_next(record)
        return record

    def _sleep_until(self, time: float) -> None:
        if (wait := time - self.sender.now()) > 0:
            gevent.sleep(wait)

    def _plan_next(self, record: Record) -> None:
        self._ready_at = now = self.sender.now()
        if record.status != "failed":  # No tester keeps up with instant refusals, so those do not count.
            self._behind = max(now - record.start - (record.e2e_ms or 0) / 1000, 0)
        elif pause := record.retry_after_s or self._pause_after(record.error):
            self._held = now + pause, self.sender.why_held(record, record.warmup)

    def _pause_after(self, error: str | None) -> float:
        if self.sender.schedule.server_loading:
            return _PAUSE_WHILE_LOADING
        if error in failures.OVERLOADS:
            return _PAUSE_AFTER_OVERLOAD
        return _BACK_OFF if error in _NO_CONNECTION else 0.0
