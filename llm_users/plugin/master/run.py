"""The master's side of one run: it prepares the workers, feeds them, and takes their reports."""

import logging
import secrets
import time
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import gevent
from gevent.event import Event
from gevent.pool import Group

from llm_users.datatypes.record import Record
from llm_users.errors import InputError
from llm_users.metrics.answers.search import Search, SearchResult
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally import Tally
from llm_users.plugin import messages
from llm_users.plugin.master.dealer import Dealer
from llm_users.plugin.master.first_replies import FirstReplies, Refused
from llm_users.plugin.master.fleet import Fleet
from llm_users.plugin.master.lifecycle import Lifecycle, State
from llm_users.plugin.master.preparation import Prepared
from llm_users.plugin.master.results import Results
from llm_users.plugin.master.scrape import Scrapers
from llm_users.plugin.master.workers import Workers, WorkerState
from llm_users.plugin.schedule import Schedule
from llm_users.plugin.settings import Settings
from llm_users.plugin.system import off_loop, yield_to_loop

logger = logging.getLogger(__name__)

_TICK, _RENEW_EVERY, _SAVE_EVERY, _POLL = 0.25, 0.5, 5.0, 0.02
_VERSION_TIMEOUT, _READY_TIMEOUT = 30.0, 300.0
"""Seconds that a worker has to report its version, and to get ready."""
_ANSWER_GRACE = 5.0
"""Seconds after the end of a drain that a worker has to confirm it."""
_FIRST_RECORDS = 200
_LOCAL_DRAW, _MASTER_DRAW = 50, 2_000
"""Jobs drawn before yielding to the event loop. Fewer in a single process, where it also reads tokens."""


class Run:
    """Call `wait_for_workers` and `begin`, change the schedule as needed, then call `drain` and `finish`."""

    def __init__(self, prepared: Prepared, life: Lifecycle, fleet: Fleet) -> None:
        self.config, self.life, self._prepared, self._fleet = prepared.config, life, prepared, fleet
        number = secrets.randbits(48)
        fleet.listeners = {number: self._receive}
        self.workers = Workers(
            lambda to, message: fleet.link.send(number, message, to), self.config.load.requests
        )
        draw = _LOCAL_DRAW if fleet.link.local else _MASTER_DRAW
        self.dealer = Dealer(self.config, prepared.source, self.workers, draw, prepared.source.tenants)
        self.schedule = Schedule()
        self.running = False
        """From the start of the load until the results are written."""
        self.summary: Summary | None = None
        self.searching: Search | None = None
        """The search whose steps it runs. `search` is its result, once the run has ended."""
        self.search: SearchResult | None = None
        self.users: int | None = None
        """The number of users that is asked for now; None in an open loop."""
        self.tokens_arrived = 0.0
        self.drain_ends = 0.0
        self._drains = 0
        self._epoch = time.time() - monotonic()
        self._packed: bytes | None = None
        self._warnings: list[str] = []
        self.first_replies = FirstReplies(all(server.ready for server in prepared.servers.values()))
        self.first_records: list[Record] = []
        """A search takes its pace from them."""
        self._measuring_since = 0.0
        self._greenlets = Group()
        self._jobs_wanted = Event()
        self.scrapers = Scrapers(self.config, prepared.servers[messages.MAIN_TARGET].metrics_urls, self.now)
        for warning in prepared.warnings:
            self.warn(warning)
        for warning in prepared.source.warnings:
            logger.warning("%s", warning)

    def now(self) -> float:
        return monotonic() + self._epoch

    def warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)
            logger.warning("%s", warning)

    @property
    def tally(self) -> Tally:
        return self.results.tally()

    @property
    def in_flight(self) -> int:
        return self.workers.in_flight

    @property
    def cpu(self) -> float:
        return max((worker.report.cpu for worker in self.workers.working), default=0.0)

    @property
    def silent_s(self) -> float:
        """For how long requests have been open, and the server has sent nothing."""
        if (oldest := self.workers.oldest_open) is None:
            return 0.0
        reports = [worker.report for worker in self.workers.working]
        return max(max(r.time for r in reports) - max(oldest, *(r.latest_output for r in reports)), 0.0)

    @property
    def rate(self) -> float | None:
        """Only a plain rate can be changed: stages and searches have theirs planned."""
        phases = self.schedule.phases
        return phases[-1].rate if phases and phases[-1].stage is None else None

    @property
    def next_change(self) -> float:
        """The earliest time from which the schedule can change, as jobs are dealt ahead."""
        return round(max(self.dealer.dealt_until, self.schedule.start, self.now()) + 1e-3, 6)

    def set_rate(self, rate: float) -> None:
        start = self.next_change
        if self.rate is None or self.schedule.server_loading or start >= self.schedule.end:
            raise InputError(
                "the rate can be changed only while a run with a load.rate is sending.", key="load.rate"
            )
        self.warn(
            f"The rate was changed from {self.rate:g} to {rate:g} requests/s after "
            f"{start - self.schedule.start:.0f} s, so the figures mix both."
        )
        self.info.load_changed = True
        self.schedule.change_rate(rate, start)
        self.publish()

    def wait_for_workers(self) -> None:
        """Wait until every connected worker is ready."""
        self.life.enter(State.WAITING_FOR_WORKERS)
        if not self._fleet.link.local:
            self._packed = off_loop(self._prepared.tokenizer.pack)
        began = monotonic()
        while True:
            self.look_for_workers()
            for worker in self.workers.all.values():
                if worker.ready and worker.ready.problem:
                    where = "" if worker.id == messages.LOCAL else f"worker {worker.name} cannot start: "
                    raise InputError(where + worker.ready.problem, key=worker.ready.problem_key)
            if not (connected := self._fleet.connected()):
                raise InputError("no worker is connected. Start one with `llm-users worker`.")
            if not (late := connected.keys() - {worker.id for worker in self.workers.working}):
                return
            waited = monotonic() - began
            if waited > (_READY_TIMEOUT if late <= self.workers.all.keys() else _VERSION_TIMEOUT):
                raise InputError(
                    f"worker {connected[min(late)]} did not get ready in {waited:.0f} s. "
                    "Check that it runs llm-users, and read its log."
                )
            gevent.sleep(_POLL)

    def look_for_workers(self) -> None:
        """Note the workers that were lost, and tell those that have joined to prepare."""
        for worker in self.workers.update(self._fleet.verified(), self.now()):
            ids, setups = list(self._fleet.connected()), self._prepared.setups
            prepare = messages.Prepare(worker.name, setups, self._packed, len(ids), ids.index(worker.id))
            self.workers.tell(worker, prepare)

    def wait_until_started(self) -> None:
        began = monotonic()
        while not (self.life.ending or all(worker.report.started for worker in self.workers.working)):
            if monotonic() - began > _READY_TIMEOUT:
                return
            gevent.sleep(_POLL)
            self.look_for_workers()

    def begin(self, settings: Settings) -> None:
        """Create the results folder and start the load. The schedule must be built first."""
        spawn = partial(gevent.spawn, self._guarded)
        self.results = results = Results(self._prepared, settings, self.schedule, self.workers, spawn)
        self.folder, self.info = results.folder, results.info
        self.server_samples = results.server_samples
        self.scrapers.hand_to(results.add_sample)
        self.running = True
        self.workers.share_budget(self.now())
        self.publish()
        self._spawn(self._deal)
        self._spawn(self._renew_and_save)
        self._fleet.count_from(self.schedule.start, afresh=False)

    def publish(self) -> None:
        """Tell the workers and the results folder of a change to the schedule."""
        self.schedule.workers = max(len(self.workers.working), 1)
        self.workers.renew_leases()
        self.workers.tell_all(self.schedule)
        if users := {each.name: each.users for each in self.config.workload.tenants if each.users}:
            self.workers.share_tenants(users)
        self._jobs_wanted.set()
        self.scrapers.follow(self.schedule)
        self.results.save(self._warnings)

    def drain(self, seconds: float | None = None) -> None:
        """Have the workers end their open requests, and wait for their records."""
        seconds = self.config.load.drain if seconds is None else seconds
        self.life.enter(State.DRAINING)
        self._drains += 1
        told_to_cut_off = None
        while told_to_cut_off is None or (self.awaited and self.now() < self.drain_ends + _ANSWER_GRACE):
            if told_to_cut_off != self.life.cut_off:
                told_to_cut_off = self.life.cut_off
                self.drain_ends = self.now() + (0 if self.life.cut_off else seconds)
                self.workers.tell_all(messages.Drain(self.drain_ends, self._drains))
            gevent.sleep(_POLL)
            self.look_for_workers()

    @property
    def awaited(self) -> list[WorkerState]:
        return [worker for worker in self.workers.not_drained(self._drains) if worker.connected]

    def finish(self) -> Summary:
        """After the last drain: write the results, and give the summary."""
        self._fleet.listeners.clear()
        self._greenlets.kill()
        self.store_batches(at_end=True)
        self.life.enter(State.WRITING)
        self.scrapers.stop()
        self.workers.mark_lost(self._drains)
        self.results.save(self._warnings)
        self.info.status = self.life.result(any(worker.lost for worker in self.info.workers.values()))
        self.search = self.searching.result(self.info) if self.searching else None
        self.summary = self.results.finish(self.search)
        return self.summary

    def _spawn(self, work: Callable[..., None], *args: Any) -> None:
        self._greenlets.spawn(self._guarded, work, *args)

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self.life.fail(as_problem(error))

    def _deal(self) -> None:
        while True:
            self._jobs_wanted.clear()
            self.workers.share_budget(self.now())
            while self.dealer.deal(self.schedule, self.now()):
                yield_to_loop()
            self._jobs_wanted.wait(_TICK)

    def _renew_and_save(self) -> None:
        saved = monotonic()
        while True:
            gevent.sleep(_RENEW_EVERY)
            self.workers.renew_leases()
            if monotonic() - saved > _SAVE_EVERY:
                saved = monotonic()
                self.results.save(self._warnings)
                self._check_refusals(is_final=not self.in_flight)

    def _receive(self, sender: str, message: messages.ToMaster) -> None:
        if (worker := self.workers.all.get(sender)) is None:
            return
        if isinstance(message, messages.Ping):
            self.workers.tell(worker, messages.Pong(self.now(), message.sent))
        elif isinstance(message, messages.Ready):
            self._on_ready(worker, message)
        elif isinstance(message, messages.Failed):
            self.life.fail(InputError(message.problem))
        elif isinstance(message, messages.Measuring):
            if message.since > self._measuring_since:
                self._measuring_since = message.since
                self._fleet.count_from(message.since, afresh=True)
        else:
            self._guarded(self._take_report, worker, message)

    def _on_ready(self, worker: WorkerState, ready: messages.Ready) -> None:
        worker.ready, worker.last_heard, worker.info.reader = ready, self.now(), ready.reader
        for warning in ready.warnings:
            self.warn(warning)
        if self.running and ready.problem:
            self.warn(f"Worker {worker.name} could not join: {ready.problem}")
            self._fleet.refuse(worker.id, ready.problem)
        elif self.running:
            self.publish()
            if self._drains and self.life.state is State.DRAINING:
                self.workers.tell(worker, messages.Drain(self.drain_ends, self._drains))

    def _take_report(self, worker: WorkerState, report: messages.Report) -> None:
        self.workers.note(worker, report, self.now())
        if not self.running:
            return
        if report.jobs.takers or report.tenant_jobs or self.workers.budget:
            self._jobs_wanted.set()
        self.tokens_arrived += report.tokens
        self.first_replies.add(report.batch, report.tokens, self.now())
        self.store_batches()

    def store_batches(self, at_end: bool = False) -> None:
        batches, uncounted = self.first_replies.release(self.schedule.measured_from, at_end)
        if self.workers.budget:
            self.workers.budget.total += uncounted
        for batch in batches:
            self.results.add(batch)
            if (room := _FIRST_RECORDS - len(self.first_records)) > 0:
                tenants = self._prepared.source.tenants
                own = [each for each in batch.records if not (each.scenario in tenants or each.superseded)]
                self.first_records += own[:room]
        self._check_refusals(is_final=at_end)

    def _check_refusals(self, is_final: bool) -> None:
        if problem := self.first_replies.problem(is_final):
            self.life.fail(problem)
            if isinstance(problem, Refused):
                self.info.refusal = problem.cause


def as_problem(error: Exception) -> InputError:
    """The InputError to show for `error`. Call it in an `except` block, as it logs the traceback."""
    if isinstance(error, InputError):
        return error
    logger.exception("The run failed unexpectedly")
    return InputError(f"llm-users failed unexpectedly, with {type(error).__name__}; its log has the cause.")
