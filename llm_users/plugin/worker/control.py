"""The worker process: it prepares for each run that the master announces, and drains before it exits."""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import gevent
from gevent.event import Event
from gevent.pool import Group
from gevent.queue import Empty, Queue
from locust.env import Environment

from llm_users import __version__
from llm_users.clients.net.reader import READER
from llm_users.errors import Exit, InputError
from llm_users.plugin import locust_compat, system
from llm_users.plugin.link import Link
from llm_users.plugin.messages import (
    MAIN_TARGET,
    REFUSAL,
    VERSION_KEY,
    Failed,
    Ping,
    Pong,
    Prepare,
    Ready,
    Reset,
    TenantShare,
    ToMaster,
    ToWorker,
)
from llm_users.plugin.scrubbing import hide_secrets_of, scrub, scrubbed_error
from llm_users.plugin.worker.endpoint import Endpoint
from llm_users.plugin.worker.run import WorkerRun
from llm_users.plugin.worker.tenants import TenantUser, TenantUsers
from llm_users.plugin.worker.user_tracker import UserTracker
from llm_users.workload import load_tokenizer, unpack_tokenizer

logger = logging.getLogger(__name__)

WORKERS: WeakKeyDictionary[Environment, "Worker"] = WeakKeyDictionary()

_PINGS = 5
_PONG_TIMEOUT = 30.0
_ORPHAN_POLL = 0.5


class Worker:
    def __init__(self, environment: Environment) -> None:
        assert environment.runner
        self._environment, self._runner = environment, environment.runner
        self.user_tracker = UserTracker()
        self._number = 0
        self._run: WorkerRun | None = None
        self._ended: WorkerRun | None = None
        """The run whose users Locust is stopping."""
        self._greenlets = Group()
        self._ready, self._started = Event(), Event()
        self._pongs = Queue()
        self._epoch: float | None = None
        self._link = Link(self._runner, self._receive, master=False)
        WORKERS[environment] = self
        environment.events.test_start.add_listener(self._on_test_start)
        environment.events.test_stopping.add_listener(self._close)
        environment.events.user_error.add_listener(self._on_user_error)
        locust_compat.log_task_errors_once(lambda: self.user_tracker.error_is_repeat)
        if not self._link.local:
            self._runner.register_message(REFUSAL, self._refused, concurrent=True)
            environment.events.report_to_master.add_listener(self._add_to_stats)
            system.take_signals(self._on_signal)
            locust_compat.send_stats(self._runner)  # The report carries our version.
            if environment.parsed_options and environment.parsed_options.processes:
                gevent.spawn(self._quit_when_orphaned, os.getppid())

    def current_run(self) -> WorkerRun:
        """Blocks until there is a run: Locust gives users to a worker that joins late before it is ready."""
        while (run := self._run or self._ended) is None:
            self._ready.wait()
        return run

    def _on_test_start(self, **_: Any) -> None:
        self._ended = None
        self.user_tracker.clear()
        self._started.set()

    def do_not_wait_for(self, greenlet: Any) -> None:
        """A listener or a task may stop the run. The drain must neither wait for it nor kill it."""
        if self._run:
            self._run.sender.busy.discard(greenlet)
            self._run.arrivals.greenlets.discard(greenlet)

    def _send(self, message: ToMaster) -> None:
        self._link.send(self._number, message)

    def _receive(self, _sender: str, number: int, message: ToWorker) -> None:
        if isinstance(message, Prepare):
            self._forget_run()
            self._number = number
            self._spawn(self._serve, message)
        elif isinstance(message, Reset):
            self._runner.stats.reset_all()
        elif number == self._number and isinstance(message, Pong):
            self._pongs.put((monotonic() - message.sent, message))
        elif number == self._number and self._run and isinstance(message, TenantShare):
            self._tenants.hold(message.places)
        elif number == self._number and self._run and not isinstance(message, Pong | TenantShare):
            self._run.handle(message)

    def _spawn(self, work: Callable[..., None], *args: Any) -> None:
        def crashed(greenlet: Any) -> None:
            cause = scrub(repr(greenlet.exception))
            self._send(Failed(f"a worker failed unexpectedly, with {cause:.200}; its log has the cause."))

        self._greenlets.spawn(work, *args).link_exception(crashed)

    def _on_user_error(self, user_instance: Any, exception: Exception, **_: Any) -> None:
        if isinstance(exception, InputError):  # Such as an unknown target, which no later task will find.
            self._send(Failed(scrub(str(exception))))
        self.user_tracker.raised(user_instance, scrubbed_error(exception))

    def _serve(self, message: Prepare) -> None:
        with tempfile.TemporaryDirectory(prefix="llm-users-") as scratch:
            try:
                classes = [self._user_class(name) for name in message.setups]
                run, warnings = self._prepare(message, Path(scratch))
            except Exception as error:
                if not isinstance(error, InputError):
                    logger.exception("This worker could not prepare")
                key = error.key if isinstance(error, InputError) else ""
                self._send(Ready(problem=str(error), problem_key=key))
                return
            self._run, self._tenants = run, TenantUsers(self._environment, run, self._spawn)
            for each in classes:
                each.host = run.endpoints[each.__name__].config.target.url  # As on the master.
            tenant = TenantUser(self._environment, run, closed_loop=False)
            self._spawn(run.serve_arrivals, classes, tenant, self._started)
            system.tune_garbage_collector()
            self._ready.set()
            self._send(Ready(warnings=warnings, reader=READER))
            while True:
                run.report_when_due()

    def _user_class(self, name: str) -> Any:
        known = self._environment.available_user_classes or self._environment.user_classes_by_name
        if name not in known:
            raise InputError(f"its locustfile has no class {name}. Start it with `llm-users worker`.")
        return known[name]

    def _prepare(self, message: Prepare, scratch: Path) -> tuple[WorkerRun, list[str]]:
        first, packed = next(iter(message.setups.values())), message.tokenizer
        if packed is None:
            tokenizer = load_tokenizer(
                first.config.get("tokenizer"), first.servers[MAIN_TARGET].tokenizer_hint
            )
        else:
            tokenizer = system.off_loop(lambda: unpack_tokenizer(packed))
        endpoints = {
            name: Endpoint(setup, tokenizer, first.corpora, scratch) for name, setup in message.setups.items()
        }
        hide_secrets_of(each.config for each in endpoints.values())
        warnings = system.raise_open_files_limit(next(iter(endpoints.values())).config, message.workers)
        self._epoch = epoch = self._measure_epoch()
        return WorkerRun(
            self._environment, message.worker, message.place, endpoints, epoch, self.user_tracker, self._send
        ), warnings

    def _measure_epoch(self) -> float:
        """The master's clock minus our monotonic one, from the quickest of a few round trips."""
        self._pongs, trips = Queue(), []
        for _ in range(_PINGS):
            self._send(Ping(monotonic()))
            try:
                trip, pong = self._pongs.get(timeout=_PONG_TIMEOUT)
            except Empty:
                raise InputError("the master stopped answering. Check the network between them.") from None
            trips.append((trip, pong.now - pong.sent - trip / 2))
        return float(min(trips)[1])

    def _quit_when_orphaned(self, parent: int) -> None:
        """Unless a master still renews its lease."""
        while os.getppid() == parent or ((run := self._run) and run.sender.now() <= run.sender.lease.until):
            gevent.sleep(_ORPHAN_POLL)
        logger.error("The process that forked this worker is gone, so it ends too.")
        if run:
            run.deadline = 0
        self._runner.quit()

    def _on_signal(self, _number: int) -> None:
        if self._run and self._run.sender.leaving:
            self._run.deadline = 0
        else:
            self._runner.quit()

    def _add_to_stats(self, data: dict[str, Any], **_: Any) -> None:
        data[VERSION_KEY] = __version__
        locust_compat.shift_stats(data, 0 if self._epoch is None else monotonic() + self._epoch - time.time())

    def _refused(self, msg: Any, **_: Any) -> None:
        logger.error("The master refused this worker: %s", msg.data)
        self._environment.process_exit_code = Exit.BAD_INPUT
        self._runner.quit()

    def _close(self, **_: Any) -> None:
        self.do_not_wait_for(gevent.getcurrent())
        if self._run and not self._link.local:
            self._run.leave()
        self._started.clear()
        self._ended = self._run
        self._forget_run()

    def _forget_run(self) -> None:
        run, self._run = self._run, None
        self._ready.clear()
        self._greenlets.kill(block=False)
        if run:
            run.close()
