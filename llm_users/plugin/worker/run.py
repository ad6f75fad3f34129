"""One process's share of a run: it follows the master's messages, and reports five times a second."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gevent
from gevent.event import Event
from locust.env import Environment
from msgspec.structs import replace

from llm_users.metrics.judge.tester import COMFORTABLE_CPU
from llm_users.plugin import locust_compat
from llm_users.plugin.budget import Lease
from llm_users.plugin.messages import Deal, Drain, Measuring, Report, ToMaster
from llm_users.plugin.schedule import Schedule
from llm_users.plugin.system import CpuMeter
from llm_users.plugin.worker import flows
from llm_users.plugin.worker.arrivals import Arrivals
from llm_users.plugin.worker.endpoint import Endpoint
from llm_users.plugin.worker.job_queue import JobQueue
from llm_users.plugin.worker.outbox import Outbox
from llm_users.plugin.worker.sender import Sender
from llm_users.plugin.worker.token_meter import TokenMeter
from llm_users.plugin.worker.user_tracker import UserTracker

_REPORT_EVERY, _REPORT_GAP, _POLL = 0.2, 0.002, 0.02
_FROZEN_AFTER = 1.0
"""A gap of this many seconds between two reports means that the process was frozen."""
_CLEANUP_GRACE = 1.0
"""Seconds after the last request for listeners, `with` blocks and flows to end."""
_LEAST_SPARE = 4
_MOST_NAMES = 1000


class WorkerRun:
    def __init__(
        self,
        environment: Environment,
        name: str,
        place: int,
        endpoints: dict[str, Endpoint],
        epoch: float,
        user_tracker: UserTracker,
        send: Callable[[ToMaster], None],
    ) -> None:
        self._environment, self._send = environment, send
        self.endpoints, self.user_tracker = endpoints, user_tracker
        self.config = next(iter(endpoints.values())).config
        self.load = self.config.load
        self._clients = [client for endpoint in endpoints.values() for client in endpoint.clients.values()]
        for client in self._clients:
            client.epoch = epoch
        self._report_wanted = Event()
        self.outbox = Outbox(environment, self._report_wanted.set, self._end_warm_up)
        self.sender = Sender(name, place, self.config, epoch, self.outbox, self._report_wanted.set)
        self.queue = JobQueue(self._report_wanted.set)
        self.arrivals = Arrivals(environment, self.sender)
        tenants = self.config.workload.tenants
        self.tenant_queues = {each.name: JobQueue(self._report_wanted.set) for each in tenants if each.users}
        self.tenant_users: dict[str, int] = {}
        self.deadline = math.inf
        """When open requests are cut off."""
        self._started = self._left = self._raised = False
        self._drained = 0
        self._cpu, self._tokens = CpuMeter(), TokenMeter(self._clients, epoch)
        self._measuring_since = 0.0
        flows.FAILED_CALLS.clear()
        self._reported = self.sender.now()

    def serve_arrivals(self, classes: Sequence[Any], tenant: Any, test_started: Event) -> None:
        """Serve the open loop's arrivals, until killed. `tenant` serves those of tenants."""
        test_started.wait()  # Locust clears its stats as the test starts.
        self.arrivals.set_up(classes if self.load.has_open_loop else ())
        self.mark_started()
        self.arrivals.serve(tenant)

    @property
    def has_spare_cpu(self) -> bool:
        return self._cpu.used < COMFORTABLE_CPU

    def mark_started(self) -> None:
        if not self._started:
            self._started = True
            self._report_wanted.set()

    def handle(self, message: Schedule | Lease | Deal | Drain) -> None:
        if isinstance(message, Schedule):
            self.sender.follow(message)
        elif isinstance(message, Lease):
            self.sender.renew(message)
        elif isinstance(message, Deal):
            for job in message.jobs:
                if job.at is not None:
                    self.arrivals.add(job)
                else:
                    (self.tenant_queues[job.scenario] if job.of_tenant else self.queue).add(job)
            self._keep_spare_connections()
        else:
            self.deadline = min(message.until, self.deadline if self.sender.leaving else math.inf)
            gevent.spawn(self._answer_drain, message.number)

    def _end_warm_up(self) -> None:
        """Locust's stats start afresh with the measured time, here and on the master."""
        schedule = self.sender.schedule
        if self._measuring_since != schedule.measured_from > schedule.start:
            self._measuring_since = schedule.measured_from
            self._environment.stats.reset_all()
            flows.FAILED_CALLS.clear()
            self._send(Measuring(schedule.measured_from))

    def _keep_spare_connections(self) -> None:
        """Open connections ahead for the timed jobs that were dealt, so that none of them waits for one."""
        count = self.arrivals.largest_burst()
        for client in self._clients:
            client.keep_spare(count and count + _LEAST_SPARE)

    def _answer_drain(self, number: int) -> None:
        self._drain()
        self._drained = max(self._drained, number)
        self.deadline = self.deadline if self.sender.leaving else math.inf
        self.report()

    def leave(self) -> None:
        """Finish what is open and report it. After the master's own drain there is nothing left."""
        self.sender.leaving = True
        self.deadline = min(self.deadline, self.sender.now() + self.load.drain)
        self.report()
        self._drain()
        self._left = True
        self.report()
        gevent.sleep(0.1)  # The link sends in the background.

    def _drain(self) -> None:
        sender = self.sender
        while (sender.in_flight or sender.busy or self.arrivals.on_schedule) and sender.now() < self.deadline:
            gevent.sleep(_POLL)
        self.arrivals.give_up()
        sender.cut_off()
        give_up_at = sender.now() + _CLEANUP_GRACE
        while (sender.busy or self.outbox.held or flows.still_open()) and sender.now() < give_up_at:
            gevent.sleep(_POLL)
        gevent.joinall(self.outbox.release_held(forgotten_only=False), timeout=_CLEANUP_GRACE)
        for opened in flows.still_open():
            opened.cut_short = True
            opened.end()
        self._keep_spare_connections()
        self.report()
        assert self._environment.runner
        locust_compat.send_stats(self._environment.runner)

    def close(self) -> None:
        self.sender.close()
        for queue in (self.queue, *self.tenant_queues.values()):
            queue.close()
        self.arrivals.close()
        for client in self._clients:
            client.close()

    def report_when_due(self) -> None:
        self._report_wanted.wait(_REPORT_EVERY)
        self._report_wanted.clear()
        self.report()
        gevent.sleep(_REPORT_GAP)

    def report(self) -> None:
        """Tell the master what has happened since the last one."""
        sender, queue, arrivals = self.sender, self.queue, self.arrivals
        if not queue.takers or sender.leaving:
            queue.clear()
        now, before = sender.now(), self._reported
        if now > sender.schedule.measured_from:
            self._end_warm_up()
        self.outbox.release_held(forgotten_only=True)
        batch = self.outbox.take()
        tokens, latest_output, oldest_open = self._tokens.read(batch.records)
        self._reported = now
        self._cpu.update()
        self._raised |= locust_compat.take_unhandled_exception()
        users = self.user_tracker.report(sender.epoch, sender.warm_ups_held)
        users.active += any(arrival.claimed for arrival in arrivals.pending)  # It has a request to send yet.
        users.of_tenants = self.tenant_users
        self._send(
            Report(
                time=now,
                batch=batch,
                failed_in_flows=dict(flows.FAILED_CALLS.most_common(_MOST_NAMES)),
                raised=self._raised,
                in_flight=sender.in_flight,
                tokens=tokens,
                latest_output=latest_output,
                oldest_open=oldest_open,
                usage=replace(sender.usage),
                jobs=replace(
                    queue.progress(),
                    arrived=arrivals.arrived,
                    received=arrivals.received,
                    running=len(arrivals.running),
                ),
                tenant_jobs={name: each.progress() for name, each in self.tenant_queues.items()},
                users=users,
                stalled=self._stalled(before, now),
                cpu=self._cpu.used,
                cpu_wait=self._cpu.waited,
                clock="kernel" if all(client.clock == "kernel" for client in self._clients) else "process",
                started=self._started,
                leaving=sender.leaving,
                drained=self._drained,
                last=self._left,
            )
        )

    def _stalled(self, before: float, now: float) -> float:
        if not self.sender.schedule.phase_at(before):
            return 0.0
        if now - before > _FROZEN_AFTER:
            return now - before
        # An empty queue is normal near the end of `load.requests`, and for a round trip to the master.
        starved = (
            0.0 if self.load.requests or self.queue.starved_for < _REPORT_EVERY else self.queue.starved_for
        )
        return min(max(starved, now - self.sender.lease.until), now - before)
