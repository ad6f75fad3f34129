"""The sending side of a process: it does as the master says, and reports back."""

import logging
import math
import os
import tempfile
import time
from pathlib import Path
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import gevent
from gevent.event import Event
from gevent.queue import Empty, Queue
from locust.env import Environment
from locust.runners import WorkerRunner

from llm_users import __version__
from llm_users.errors import Exit, InputError
from llm_users.plugin import messages, system
from llm_users.plugin.line import open_line
from llm_users.plugin.messages import Deal, Drain, Ping, Pong, Prepare, Ready, Reset
from llm_users.plugin.open_loop import OpenLoop
from llm_users.plugin.station import Station
from llm_users.plugin.stats import shift_clock
from llm_users.plugin.timetable import Timetable
from llm_users.workload import load_tokenizer, unpack_tokenizer

logger = logging.getLogger(__name__)

WORKERS: WeakKeyDictionary[Environment, "Worker"] = WeakKeyDictionary()

_REPORT_EVERY = 0.2
_REPORT_GAP = 0.002
_MASTER_SILENCE = 4.0
"""Seconds without a word from the master after which nothing new is sent."""
_PINGS = 5
_PATIENCE = 30.0


class Worker:
    def __init__(self, environment: Environment) -> None:
        assert environment.runner
        self._environment, self._runner = environment, environment.runner
        self._run = 0
        self._station: Station | None = None
        self._open_loop: OpenLoop | None = None
        self._greenlet: Any = None
        self._ready, self._started, self._asked = Event(), Event(), Event()
        self._pongs = Queue()
        self._heard = monotonic()
        self._deadline = math.inf
        self._drained = 0
        self._left = False
        self._master_epoch: float | None = None
        self._parent = os.getppid()
        WORKERS[environment] = self
        messages.listen(self._runner, messages.TO_WORKER, self._receive)
        environment.events.test_start.add_listener(lambda **_: self._started.set())
        environment.events.test_stopping.add_listener(self._close)
        if isinstance(self._runner, WorkerRunner):
            self._runner.register_message(messages.REFUSAL, self._refused, concurrent=True)
            environment.events.report_to_master.add_listener(self._add_to_stats)
            system.take_signals(self._on_signal)
            self._send_stats()

    def station(self) -> Station:
        """The current run's. A worker that joins late has users before it is ready."""
        while self._station is None:
            self._ready.wait()
        return self._station

    def _send(self, message: messages.ToMaster) -> None:
        messages.send(self._runner, messages.TO_MASTER, self._run, message)

    def _receive(self, _sender: str, run: int, message: messages.ToWorker) -> None:
        self._heard = monotonic()
        if isinstance(message, Prepare):
            self._forget_run()
            self._run, self._drained, self._left, self._deadline = run, 0, False, math.inf
            self._greenlet = gevent.spawn(self._serve, message)
        elif isinstance(message, Reset):
            self._runner.stats.reset_all()
        elif run != self._run:
            return
        elif isinstance(message, Pong):
            if message.sent is not None:
                self._pongs.put((monotonic() - message.sent, message))
        elif self._station is None or self._open_loop is None:
            return
        elif isinstance(message, Timetable):
            self._station.follow(message)
        elif isinstance(message, Deal):
            for job in message.jobs:
                (self._station.stock if job.at is None else self._open_loop).add(job)
            self._open_loop.keep_spare()
        else:
            self._deadline = monotonic() + message.seconds
            gevent.spawn(self._drain, self._station, self._open_loop, message)

    def _serve(self, order: Prepare) -> None:
        with tempfile.TemporaryDirectory(prefix="llm-users-") as scratch:
            try:
                station, warnings = self._prepare(order, Path(scratch))
            except Exception as error:
                if not isinstance(error, InputError):
                    logger.exception("This worker could not prepare")
                self._send(Ready(problem=str(error)))
                return
            classes = [self._user_class(name) for name in order.setups]
            self._station, self._open_loop = station, OpenLoop(station, classes, self._started)
            self._master_epoch = station.epoch
            system.calm_collector()
            self._ready.set()
            self._send(Ready(warnings=warnings))
            while True:
                self._asked.wait(_REPORT_EVERY)
                self._asked.clear()
                self._report(station)
                if isinstance(self._runner, WorkerRunner):
                    self._watch_master(station)
                gevent.sleep(_REPORT_GAP)

    def _user_class(self, name: str) -> Any:
        known = self._environment.available_user_classes or self._environment.user_classes_by_name
        if name not in known:
            raise InputError(f"its locustfile has no class {name}. Start it with `llm-users worker`.")
        return known[name]

    def _prepare(self, order: Prepare, scratch: Path) -> tuple[Station, list[str]]:
        for name in order.setups:
            self._user_class(name)
        first, packed = next(iter(order.setups.values())), order.tokenizer
        if packed is None:
            tokenizer = load_tokenizer(first.config.get("tokenizer"), first.server.tokenizer_hint)
        else:
            tokenizer = system.off_loop(lambda: unpack_tokenizer(packed))
        lines = {name: open_line(setup, tokenizer, scratch) for name, setup in order.setups.items()}
        warnings = system.claim_files(next(iter(lines.values())).config, order.workers)
        return Station(self._environment, order.worker, lines, self._epoch(), self._asked.set), warnings

    def _epoch(self) -> float:
        """The master's clock minus our monotonic one, from the quickest of a few round trips."""
        self._pongs, trips = Queue(), []
        for _ in range(_PINGS):
            self._send(Ping(monotonic()))
            try:
                trip, pong = self._pongs.get(timeout=_PATIENCE)
            except Empty:
                raise InputError("the master stopped answering. Check the network between them.") from None
            trips.append((trip, pong.now - pong.sent - trip / 2))
        return float(min(trips)[1])

    def _report(self, station: Station) -> None:
        report = station.report()
        report.drained, report.last = self._drained, self._left
        self._send(report)

    def _watch_master(self, station: Station) -> None:
        silent = monotonic() - self._heard > _MASTER_SILENCE
        station.pause(silent)
        options = self._environment.parsed_options
        if silent and options and options.processes and os.getppid() != self._parent:
            logger.error("The process that forked this worker is gone, so it ends too.")
            self._parent, self._deadline = os.getppid(), 0
            gevent.spawn(self._runner.quit)

    def _drain(self, station: Station, open_loop: OpenLoop, order: Drain) -> None:
        open_loop.wind_down(lambda: self._deadline)
        station.drain(lambda: self._deadline)
        self._deadline = self._deadline if station.leaving else math.inf
        self._report(station)
        self._send_stats()
        self._drained = max(self._drained, order.number)
        self._report(station)

    def _on_signal(self, _number: int) -> None:
        if self._station and self._station.leaving:
            self._deadline = 0
        else:
            self._runner.quit()

    def _leave(self, station: Station) -> None:
        """Finish what is open and report it. After the master's own drain there is nothing left."""
        station.leaving = True
        self._deadline = min(self._deadline, monotonic() + station.load.drain)
        self._report(station)
        while (self._open_loop or station.not_yet_due) and monotonic() < self._deadline:
            gevent.sleep(0.05)  # No more are dealt to it, and those in hand are due within a second.
        station.drain(lambda: self._deadline)
        self._report(station)
        self._send_stats()
        self._left = True
        self._report(station)
        gevent.sleep(0.1)  # The link sends in the background.

    def excuse_caller(self) -> None:
        """A listener or a task may stop the run. The drain must neither wait for it nor kill it."""
        if self._station and self._open_loop is not None:
            self._station.senders.discard(gevent.getcurrent())
            self._open_loop.arrivals.discard(gevent.getcurrent())

    def _send_stats(self) -> None:
        if isinstance(self._runner, WorkerRunner):
            self._runner._send_stats()

    def _add_to_stats(self, data: dict[str, Any], **_: Any) -> None:
        data[messages.VERSION_KEY] = __version__
        if self._master_epoch is None:
            data["stats_total"]["start_time"] = math.inf  # The master keeps the earliest.
        elif abs(skew := monotonic() + self._master_epoch - time.time()) > 0.1:
            shift_clock(data, skew)

    def _refused(self, msg: Any, **_: Any) -> None:
        logger.error("The master refused this worker: %s", msg.data)
        self._environment.process_exit_code = Exit.BAD_INPUT
        self._runner.quit()

    def _close(self, **_: Any) -> None:
        self.excuse_caller()
        if self._station and isinstance(self._runner, WorkerRunner):
            self._leave(self._station)
        self._started.clear()
        self._forget_run()

    def _forget_run(self) -> None:
        station, open_loop, greenlet = self._station, self._open_loop, self._greenlet
        self._ready.clear()
        if station:
            station.close()
        if open_loop is not None:
            open_loop.close()
        self._station = self._open_loop = self._greenlet = None
        if greenlet:
            greenlet.kill(block=False)
