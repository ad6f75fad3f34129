"""The master process: it turns Locust's start and stop into runs, and exits with the last one's status."""

import atexit
import logging
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Protocol

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from locust import TaskSet, User
from locust.env import Environment
from locust.runners import STATE_RUNNING, STATE_SPAWNING

from llm_users.clients.detect import api_hint
from llm_users.config import Config
from llm_users.config.loading import Detect
from llm_users.errors import Exit, InputError
from llm_users.metrics.answers.search import Search, SearchResult
from llm_users.metrics.summary import Summary
from llm_users.plugin import locust_compat, system
from llm_users.plugin.llm_user import LLMUser, is_llm_user
from llm_users.plugin.master.first_replies import NoSuchRoute
from llm_users.plugin.master.fleet import Fleet
from llm_users.plugin.master.lifecycle import Ending, Lifecycle, State, Status
from llm_users.plugin.master.load_control import LoadController
from llm_users.plugin.master.other_failures import other_failures
from llm_users.plugin.master.preparation import ServerChecks, prepare
from llm_users.plugin.master.run import Run, as_problem
from llm_users.plugin.master.spawner import Ramp, Spawner
from llm_users.plugin.master.status import status_of
from llm_users.plugin.settings import Settings
from llm_users.plugin.worker.control import WORKERS

logger = logging.getLogger(__name__)


class Display(Protocol):
    def error(self, message: str) -> None: ...
    def progress(self, run: Run) -> AbstractContextManager[None]: ...
    def summary(self, summary: Summary, path: Path, search: SearchResult | None) -> None: ...


class Master:
    def __init__(self, environment: Environment, settings: Settings, terminal: Display) -> None:
        assert environment.runner and environment.parsed_options
        self._environment, self._runner = environment, environment.runner
        self._options, self._terminal = environment.parsed_options, terminal
        self.settings = settings
        """The settings of the next run."""
        self.run: Run | None = None
        """The latest run that began to send load."""
        self._exit_status: int | None = None
        """The latest run's. In the web UI, a start that fails does not change it."""
        self._life = Lifecycle(State.IDLE)
        self._controller: LoadController | None = None
        """Set while a run has load."""
        self._run_greenlet: Any = None
        self._start_settled, self._test_started, self._written = Event(), Event(), Event()
        self._start_settled.set()
        self._written.set()
        self._stopping = Semaphore()
        self._signalled = False
        self._fleet = Fleet(self._runner, self._on_refusal)
        self._spawner, self._locust_stop = Spawner(self._runner), self._runner.stop
        locust_compat.wrap_runner(self._runner, self._on_start, self._on_stop)
        environment.events.test_start.add_listener(lambda **_: self._test_started.set())
        environment.events.quitting.add_listener(self._on_quitting)
        atexit.register(self._on_exit)

    def take_signals(self, forks: int) -> None:
        """Once that many workers are up, since Locust cannot stop one that is still starting."""
        system.wait_for_forks(lambda: len(self._fleet.verified()) >= forks)
        system.take_signals(self._on_signal)

    @property
    def busy(self) -> bool:
        return self._life.busy

    @property
    def _classes(self) -> list[type[LLMUser]]:
        return [each for each in self._environment.user_classes if is_llm_user(each)]

    def status(self) -> Status:
        return status_of(self._life, self.run)

    def configs(self, settings: Settings, detect: Detect | None = None) -> dict[str, Config]:
        configs = settings.configs(self._classes, self._environment.shape_class is not None, detect)
        for each in self._classes:
            open_loop = configs[each.__name__].load.has_open_loop
            if open_loop and any(isinstance(task, type) and issubclass(task, TaskSet) for task in each.tasks):
                raise InputError(
                    f"{each.__name__} has a TaskSet, which runs without end and so cannot follow a rate "
                    "or a trace. Use plain tasks, or load.users.",
                    key="load.users",
                )
        return configs

    def wait_for_start(self, timeout: float | None = None) -> bool:
        """Wait until the load has begun, or the start has failed or been cancelled."""
        return bool(self._start_settled.wait(timeout))

    def change_users(self, users: int, rate: float) -> None:
        if self._controller and users != self._spawner.users:
            self._controller.change_users(users, rate)

    def stop(self, ending: Ending = Ending.STOPPED) -> None:
        """Cancel the start, or end the load; during a drain, cut the open requests off. Never blocks."""
        self._cancel_start()
        self._life.stop(ending)

    def _cancel_start(self) -> None:
        if not self._start_settled.is_set() and self._life.ending is None:
            gevent.spawn(lambda: self._start_settled.is_set() or self._run_greenlet.kill())

    def _on_start(
        self,
        user_count: int,
        spawn_rate: float,
        wait: bool = False,
        user_classes: list[type[User]] | None = None,
    ) -> None:
        ramp, shaped = Ramp(user_count, spawn_rate, user_classes), self._environment.shape_class is not None
        if not self._classes:
            self._spawner.go([ramp])
        elif not self.busy and self._runner.state not in (STATE_RUNNING, STATE_SPAWNING):
            self._life = Lifecycle()
            for event in (self._start_settled, self._test_started, self._written):
                event.clear()
            self._run_greenlet = gevent.spawn(
                self._execute_run, self._life, self.settings, ramp if shaped else None
            )
            self.wait_for_start()
        elif self._controller and not self._life.ending and shaped:
            self._spawner.go([ramp])
        elif not self._life.ending:
            try:
                self.change_users(user_count, spawn_rate)
            except InputError as error:
                logger.warning("%s", error)

    def _on_stop(self, send_stop_to_client: bool = True) -> None:
        """Locust stops its users only once the run has drained and is written."""
        if worker := WORKERS.get(self._environment):
            worker.do_not_wait_for(gevent.getcurrent())
        self._cancel_start()
        self._life.end(Ending.SHAPE if locust_compat.called_by_shape(self._runner) else Ending.STOPPED)
        self._written.wait()
        if not self._stopping.locked():
            with self._stopping:
                self._spawner.halt()
                locust_compat.stop_and_wait(self._runner, self._locust_stop, send_stop_to_client)

    def _execute_run(self, life: Lifecycle, settings: Settings, shape_tick: Ramp | None) -> None:
        """One run, from its checks to its end. Once load has begun, results are written whatever happens."""
        try:
            run, controller = self._begin(life, settings, shape_tick)
            with self._terminal.progress(run):
                try:
                    controller.play()
                except Exception as error:
                    life.fail(as_problem(error))
                controller.end_load()
                run.drain()
        except gevent.GreenletExit:
            pass
        except Exception as error:
            life.fail(as_problem(error))
        try:
            self._write_results(life)
        except Exception as error:
            self._terminal.error(str(as_problem(error)))
        if self.run:
            self.run.running = False
        self._controller = None
        self._start_settled.set()
        self._written.set()
        self._stop_locust(life)

    def _begin(self, life: Lifecycle, settings: Settings, tick: Ramp | None) -> tuple[Run, LoadController]:
        checks = ServerChecks(life)
        configs = self.configs(settings, checks.detect)
        search = Search(next(iter(configs.values())), settings.allow_untrusted) if settings.search else None
        if shape := self._environment.shape_class:
            logger.info("%s sets the load, in place of the config's `load`.", type(shape).__name__)
        uses_workload = any(not each._has_tasks() and each.workload is None for each in self._classes)
        uses_workload |= any(config.workload.tenants for config in configs.values())
        run = Run(prepare(configs, uses_workload, life, checks), life, self._fleet)
        run.searching = search
        run.wait_for_workers()
        for each in self._classes:
            each.host = configs[each.__name__].target.url  # For Locust's pages.
        system.tune_garbage_collector()
        controller = LoadController(self._environment, run, self._spawner, search)
        controller.spawn_first_users(tick)
        self._test_started.wait()
        run.wait_until_started()
        try:
            run.scrapers.start()
            controller.build_schedule()
            run.begin(settings)
        except BaseException:
            run.scrapers.stop(last_scrape=False)
            raise
        run.info.shape = type(shape).__name__ if shape else None
        self.run, self._controller = run, controller
        self._start_settled.set()
        return run, controller

    def _write_results(self, life: Lifecycle) -> None:
        run, controller = self.run, self._controller
        if run is None or controller:
            self._exit_status = Exit.BAD_INPUT
        if run is None or controller is None:
            life.enter(State.WRITING)
            if life.problem:
                self._terminal.error(str(life.problem))
            return
        if not run.workers.working:
            life.end(Ending.NO_WORKERS)
        run.info.deserted = life.ending is Ending.NO_WORKERS
        run.info.other_failures = other_failures(self._runner, run)
        summary = run.finish()
        if isinstance(life.problem, NoSuchRoute):
            life.problem.fix += (api_hint(run.config, life.problem.target).strip(),)
        if life.problem:
            self._terminal.error(f"{life.problem} The results so far are in {run.folder.path}.")
            return
        self._exit_status = run.search.exit_status if run.search else summary.outcome.status
        self._terminal.summary(summary, run.folder.path, run.search)

    def _stop_locust(self, life: Lifecycle) -> None:
        """Stop or quit as Locust does at the end of --run-time, since we have turned its timer off."""
        gevent.sleep(0.01)  # Let a pending call of `stop` or `quit` go first.
        self._stopping.wait()
        locust_compat.end_shape(self._runner)
        leaving = self._options.headless or self._signalled
        if not leaving:
            self._runner.stop()
        life.enter(State.ENDED)
        if not leaving and self._options.autoquit != -1 and life.ending not in (Ending.STOPPED, Ending.SHAPE):
            gevent.sleep(self._options.autoquit)
            leaving = True
        if leaving:
            self._shut_down()

    def _shut_down(self) -> None:
        self._runner.quit()
        if self._environment.web_ui:
            self._environment.web_ui.stop()

    def _on_signal(self, number: int) -> None:
        first, self._signalled = not self._signalled, True
        waiting_for_workers = self._run_greenlet is None and (
            self._options.headless or self._options.autostart
        )
        if first and (not self._written.is_set() or waiting_for_workers):
            self._environment.process_exit_code = 128 + number
        if first and self._controller and self.run:
            drain = self.run.config.load.drain
            logger.warning("Stopping: open requests get %g s. Ctrl-C again cuts them off.", drain)
        if not self._written.is_set():
            self.stop(Ending.SIGNAL)
        elif first:
            self._stopping.wait()
            self._shut_down()
            if waiting_for_workers:
                system.abort(128 + number, bool(self._options.processes))

    def _on_refusal(self, worker: str, why: str) -> None:
        if self.run and self.run.running:
            self.run.warn(f"Worker {worker} was refused: {why}")
            return
        self._terminal.error(f"worker {worker} was refused: {why}")
        if self._options.headless and len(self._fleet.refused) == 1:
            gevent.spawn(self._abort_start)

    def _abort_start(self) -> None:
        self._environment.process_exit_code = Exit.BAD_INPUT
        waiting_for_workers = self._run_greenlet is None
        self._runner.quit()
        if waiting_for_workers:
            system.abort(Exit.BAD_INPUT, bool(self._options.processes))

    def _on_exit(self) -> None:
        """Write the results if a locustfile has called sys.exit(), which skips Locust's `quitting`."""
        self.stop()
        self._life.cut_off = True
        while self._controller:
            with suppress(SystemExit):
                self._written.wait()

    def _on_quitting(self, environment: Environment, **_: Any) -> None:
        if not self._written.is_set():
            self._runner.stop()
        explained = self._fleet.refused or self._signalled
        if self._exit_status is None and self._classes and self._options.headless and not explained:
            self._terminal.error("Locust ended before any load began, so there are no results.")
            self._exit_status = Exit.BAD_INPUT
        if environment.process_exit_code is not None or (status := self._exit_status) is None:
            return
        if status == Exit.OK and locust_compat.take_unhandled_exception():
            status = Exit.BAD_INPUT
        elif status == Exit.FELL_SHORT:
            status = self._options.exit_code_on_error
        environment.process_exit_code = int(status)
