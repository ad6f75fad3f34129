"""Every use of Locust's internals, each with its reason. `check` says at start-up if one of them is gone."""

import inspect
import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any

import gevent
import locust
import numpy as np
from locust import argument_parser, log, main, runners, stats
from locust.env import Environment
from locust.event import EventHook
from locust.rpc import zmqrpc
from locust.runners import MasterRunner, Runner, WorkerRunner

from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError
from llm_users.plugin.scrubbing import scrub, scrubbed_error

TESTED = "2.49"
_FEWEST_FOR_NUMPY = 12
_WORKERS_READY_TIMEOUT = 5.0
"""Seconds that workers get to say that they are ready again after a stop."""
INDEX_VIEW, SWARM_VIEW, STATS_VIEW = "locust.index", "locust.swarm", "locust.request_stats"
PAGE_NAMES = {
    "args": "templateArgs",
    "users": "userCount",
    "spawnRate": "spawnRate",
    "runTime": "runTime",
    "shape": "shapeClass",
    "fieldBox": "MuiFormControl",
}
"""What form.js looks for in Locust's start page, which has no hook for a field."""
_PAGE_ARGS = ("num_users", "spawn_rate", "run_time", "host", "extra_options", "missing_host_warning", "state")


def check(runner: Runner) -> None:
    parser, web_ui = getattr(argument_parser, "LocustArgumentParser", object)(), runner.environment.web_ui
    relied_on: list[tuple[object, str]] = [
        (runner, "spawning_greenlet shape_greenlet shape_last_tick target_user_classes_count update_state"),
        (runner, "errors exceptions"),
        (runners, "locust_exception_handler"),
        (main, "merge_locustfiles_content get_parser"),
        (zmqrpc, "BaseSocket Server Client zmq"),
        (log, "unhandled_greenlet_exception"),
        (argument_parser, "default_args_dict parse_timespan"),
        (parser, "_actions args_included_in_web_ui secret_args_included_in_web_ui"),
        (EventHook(), "_handlers"),
        (runner.stats, "log_request log_error"),
        (stats, "bucket_response_time"),
        (stats.StatsError, "parse_error"),
        (stats.StatsCSVFileWriter, "stats_writer"),
        (
            runner.stats.total,
            "num_requests start_time last_request_timestamp num_reqs_per_sec num_fail_per_sec",
        ),
        (runner.stats.total, "response_times total_response_time min_response_time max_response_time"),
    ]
    if isinstance(runner, MasterRunner):
        relied_on.append((runner, "clients get_worker_index"))
    if isinstance(runner, WorkerRunner):
        relied_on.append((runner, "_send_stats"))
    if web_ui:
        relied_on.append((web_ui, "template_args userclass_picker_is_active"))
        relied_on.append((web_ui.app and web_ui.app.view_functions.get(STATS_VIEW), "clear_cache"))
    gone = [name for owner, names in relied_on for name in names.split() if not hasattr(owner, name)]
    if gone := gone or (_gone_from_pages(web_ui) if web_ui else []):
        raise InputError(
            f"Locust {locust.__version__} lacks {', '.join(gone)}, which llm-users relies on. "
            f"Install one that has it: pip install 'locust=={TESTED}.*'"
        )


def _gone_from_pages(web_ui: Any) -> list[str]:
    scripts = b"".join(path.read_bytes() for path in Path(locust.__file__).parent.glob("webui/dist/*/*.js"))
    return [
        *(name for name in (INDEX_VIEW, SWARM_VIEW, STATS_VIEW) if name not in web_ui.app.view_functions),
        *(name for name in _PAGE_ARGS if name not in web_ui.template_args),
        *(name for name in PAGE_NAMES.values() if name.encode() not in scripts),
    ]


# Starting and stopping


def wrap_runner(runner: Runner, start: Callable[..., None], stop: Callable[..., None]) -> None:
    """Replace the runner's `start` and `stop`, through which every start, stop and `quit` goes.

    Locust's events come too late to refuse a test or change its users, and none fires for a stop during
    our checks.
    """
    vars(runner).update(start=start, stop=stop)


def stop_and_wait(runner: Runner, locust_stop: Callable[..., None], workers_stay: bool) -> None:
    """Stop the test, and wait until the workers are ready for another.

    A master's own `stop` returns before that, and its state stays `stopping` if a worker was lost.
    """
    if not isinstance(runner, MasterRunner):
        return locust_stop()
    workers = set(connected_workers(runner))
    locust_stop(send_stop_to_client=workers_stay)
    if runner.state == runners.STATE_INIT or not workers_stay:
        return
    deadline = monotonic() + runner.environment.stop_timeout + _WORKERS_READY_TIMEOUT
    while workers - {node.id for node in runner.clients.ready} and monotonic() < deadline:
        gevent.sleep(0.05)
    runner.update_state(runners.STATE_STOPPED)


def wait_for_spawning(runner: Runner) -> None:
    """`start` blocks on a master, and in a single process leaves the work to a greenlet."""
    if runner.spawning_greenlet is not None:
        runner.spawning_greenlet.join()


def report_like_locust(environment: Environment) -> Callable[[Any], None]:
    """Locust's handler for a failed greenlet. It makes StopTest in `test_start` stop the test."""
    handler: Callable[[Any], None] = runners.locust_exception_handler(environment)
    return handler


def spawned(runner: Runner) -> dict[str, int]:
    """The users of each class after the last ramp. A master's public count lags by up to 3 s."""
    return runner.target_user_classes_count


def called_by_shape(runner: Runner) -> bool:
    """A shape that has ended calls `stop`, just as the web UI's button does."""
    return gevent.getcurrent() is runner.shape_greenlet


def end_shape(runner: Runner) -> None:
    """`stop` leaves a shape running if no test has begun."""
    if runner.shape_greenlet is not None:
        runner.shape_greenlet.kill()
        runner.shape_greenlet = runner.shape_last_tick = None


def ignore_locusts_signal_handlers() -> None:
    """Keep Locust from replacing our signal handlers, as its own end the process without a drain.

    It installs them after `init`, through gevent or through Python, and has no option against that.
    """

    def unless_locusts(install: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(number: int, handler: Any, *args: Any, **kwargs: Any) -> Any:
            if str(getattr(handler, "__module__", "")).partition(".")[0] != "locust":
                return install(number, handler, *args, **kwargs)

        return guarded

    gevent.signal_handler = unless_locusts(gevent.signal_handler)
    signal.signal = unless_locusts(signal.signal)


def take_unhandled_exception() -> bool:
    """Whether a listener or a greenlet has raised since the last call. No event reports that."""
    raised, log.unhandled_greenlet_exception = log.unhandled_greenlet_exception, False
    return raised


def wrap_main(default: type[locust.User], before_fork: Callable[..., None]) -> None:
    """Give `default` to locustfiles without a User class, such as one with only an API, which Locust refuses.

    `before_fork(options, classes, shaped)` may still change `processes`, which `init` is too late for.
    """
    if not (hasattr(main, "merge_locustfiles_content") and hasattr(main, "get_parser")):
        return  # `check` reports that later.
    merge, get_parser = main.merge_locustfiles_content, vars(main)["get_parser"]

    def merge_or_fall_back(locustfiles: list[str]) -> Any:
        users, shapes, tasks, shape = merge(locustfiles)
        users = users or {default.__name__: default}
        vars(main)["get_parser"] = partial(parser_for, users, shape is not None)
        return users, shapes, tasks or {default.__name__: default.tasks}, shape

    def parser_for(classes: Mapping[str, type[locust.User]], shaped: bool) -> Any:
        parser = get_parser()

        def parse_args() -> Any:
            del parser.parse_args
            before_fork(options := parser.parse_args(), classes, shaped)
            return options

        parser.parse_args = parse_args
        return parser

    main.merge_locustfiles_content = merge_or_fall_back


# Options and the web UI


def added_options(parser: Any, also: set[str]) -> Iterator[tuple[Any, bool]]:
    """The argparse actions that a locustfile adds, and those in `also`, each with whether to show its value.

    No public API tells them from Locust's own.
    """
    own = set(argument_parser.default_args_dict()) - also
    shown = {*parser.args_included_in_web_ui, *also} - set(parser.secret_args_included_in_web_ui)
    return ((action, action.dest in shown) for action in parser._actions if action.dest not in own)


def marked_options(parser: Any) -> Iterator[tuple[Any, bool]]:
    """As `added_options`, for those that take a value, but hidden only where their author asked for that.

    Locust also hides every option in an argument group, such as ours.
    """
    for action, shown in added_options(parser, also=set()):
        if action.nargs != 0:
            yield action, shown or not hasattr(action, "include_in_web_ui")


def parse_run_time(text: str) -> int:
    """As Locust reads -t. Raises ValueError."""
    return int(vars(argument_parser)["parse_timespan"](text))


def url_prefix(web_ui: Any) -> Any:
    """The prefix of --web-base-path, which Locust applies to its own routes only."""
    return web_ui.app.blueprints[INDEX_VIEW.partition(".")[0]].url_prefix


def call_swarm_view(web_ui: Any) -> Any:
    """Start a test from the current request's form. Only Locust's view handles shapes and options."""
    return web_ui.app.make_response(web_ui.app.view_functions[SWARM_VIEW]())


def drop_cached_stats(web_ui: Any) -> None:
    """Locust answers its page with the same figures for two seconds or more."""
    web_ui.app.view_functions[STATS_VIEW].clear_cache()


def has_class_picker(web_ui: Any) -> bool:
    return bool(web_ui.userclass_picker_is_active)


def form_options(web_ui: Any) -> WireObject:
    """The custom parameters of the start form, by name."""
    return dict(web_ui.template_args["extra_options"])


def fill_page(web_ui: Any, values: Mapping[str, str], options: WireObject, state: str) -> None:
    """Locust fills its start page from the command line just before it renders it, with no hook between."""
    fields = (values[name] for name in ("user_count", "spawn_rate", "run_time", "host"))
    web_ui.template_args.update(zip(_PAGE_ARGS, (*fields, options, False, state), strict=True))


# Workers


def link_through(path: Path) -> None:
    """Have a master and its forks meet at a Unix socket. Locust knows only TCP, open to every local user."""
    rpc: Any = zmqrpc

    def server(*_: Any) -> Any:
        end = rpc.BaseSocket(rpc.zmq.ROUTER, True)
        end.socket.bind(f"ipc://{path}")
        return end

    def client(_host: str, _port: int, identity: str) -> Any:
        end = rpc.BaseSocket(rpc.zmq.DEALER, True)
        end.socket.setsockopt(rpc.zmq.IDENTITY, identity.encode())
        end.socket.connect(f"ipc://{path}")
        return end

    rpc.Server, rpc.Client = server, client


def connected_workers(runner: Runner) -> dict[str, str]:
    """The names of a master's workers that are not missing, by id. No event reports a lost worker.

    They are sorted as Locust sorts those of one machine when it shares out users.
    """
    if not isinstance(runner, MasterRunner):
        return {}
    ids = sorted(node.id for node in runner.clients.all if node.state != runners.STATE_MISSING)
    return {each: f"{each.rpartition('_')[0]}#{runner.get_worker_index(each)}" for each in ids}


def send_stats(runner: Runner) -> None:
    """Send a worker's stats now. Locust does so every 3 s, but a master that quits waits only 0.5 s."""
    if isinstance(runner, WorkerRunner):
        runner._send_stats()


def shift_stats(report: WireObject, skew: float) -> None:
    """Move a worker's stats onto the master's clock, or Locust's requests/s would span the difference."""
    report["stats_total"]["start_time"] = float("inf")  # The master keeps the earliest, which is its own.
    for entry in (*report["stats"], report["stats_total"]) if abs(skew) > 0.1 else ():
        for key in ("start_time", "last_request_timestamp"):
            if entry[key] is not None:
                entry[key] += skew
        for key in ("num_reqs_per_sec", "num_fail_per_sec"):
            entry[key] = {second + round(skew): count for second, count in entry[key].items()}


# Stats and events


def has_listeners(hook: EventHook) -> bool:
    """Firing an event with no listener would cost as much as reading the token."""
    return bool(hook._handlers)


def count_from(request_stats: stats.RequestStats, time: float) -> None:
    """Start Locust's requests/s at `time`, so that it leaves out the preparation and the warm-up."""
    request_stats.total.start_time = time


def describe(error: stats.StatsError) -> str:
    """As on the Failures tab. The error is an exception in one process, and text from a worker."""
    return stats.StatsError.parse_error(error.error)


def log_many(request_stats: stats.RequestStats, name: str, kind: str, values: Any) -> None:
    """What the row's `log` would do for each number in a list or an array, at a fraction of the cost."""
    if not len(values):
        return
    entry, singly = request_stats.get(name, kind), len(values) if len(values) < _FEWEST_FOR_NUMPY else 1
    for value in values[:singly]:
        entry.log(value.item() if isinstance(value, np.generic) else value, 0)
    rest = np.asarray(values[singly:])
    if not len(rest):
        return
    entry.num_requests += len(rest)
    entry.num_reqs_per_sec[int(entry.last_request_timestamp or 0)] += len(rest)
    entry.total_response_time += rest.sum().item()
    entry.min_response_time = min(entry.min_response_time or 0, rest.min().item())
    entry.max_response_time = max(entry.max_response_time, rest.max().item())
    # Locust's buckets have their edges on whole or half milliseconds. So values are counted by the half
    # millisecond, and each count goes to one bucket.
    halves, counts = np.unique((rest * 2).astype(np.int64), return_counts=True)
    for half, count in zip(halves.tolist(), counts.tolist(), strict=True):
        entry.response_times[stats.bucket_response_time(half / 2 + 0.25)] += count


def task_errors(runner: Runner) -> list[Any]:
    """As on the Exceptions tab, each with `msg`, `traceback` and `count`. No event reaches a master."""
    return list(runner.exceptions.values())


# Patches


def patch_locust(environment: Environment, taskless: list[str], timed_by_us: bool) -> None:
    """`taskless` names the classes that run the workload, as they have no task of their own."""
    if isinstance(environment.runner, WorkerRunner):
        # In Locust 2.48, a forked worker would print its own empty stats into the master's JSON.
        vars(environment.parsed_options).update(json=False, json_file=None)
        # A whole argument parser is built for each spawn message, which stalls the loop.
        argument_parser.default_args_dict = cache(argument_parser.default_args_dict)
        argument_parser.default_args_dict()

    if not logging.getLogger("locust.runners").isEnabledFor(logging.DEBUG):
        # `stop` walks the stack for a debug line, which takes 0.1 s. An empty stack is handled there.
        vars(runners)["inspect"] = SimpleNamespace(**vars(inspect) | {"stack": list})

    _drop_log_lines("root", *(f"{name} had no tasks left" for name in taskless))
    # Neither warning applies: our users are cheap to start, and one that has ended needs no stop.
    _drop_log_lines("locust.runners", "Your selected spawn rate is very high", "While stopping users, we")
    if timed_by_us:
        _drop_log_lines("locust.main", "No run time limit")

    # While a master waits for its forked workers to exit, the CSV writer can wake to closed files.
    write = stats.StatsCSVFileWriter.stats_writer

    def until_closed(writer: Any) -> None:
        try:
            write(writer)
        except ValueError:
            if not writer.requests_csv_filehandle.closed:
                raise

    stats.StatsCSVFileWriter.stats_writer = until_closed  # type: ignore[method-assign, assignment]


def scrub_stats(environment: Environment, our_type: str) -> None:
    """Keep secrets out of the names, failures and exceptions that Locust stores. No event lets us edit them.

    It is done where they arise, as a worker's key may be unknown to its master. Requests of `our_type` hold
    only a scenario's name and an error's.
    """
    log_request, log_error = environment.stats.log_request, environment.stats.log_error
    scrub_name = lru_cache(maxsize=1024)(scrub)

    def request(method: str, name: str, *args: Any, **kwargs: Any) -> None:
        is_foreign = method != our_type and isinstance(name, str)
        log_request(method, scrub_name(name) if is_foreign else name, *args, **kwargs)

    def failure(method: str, name: str, error: Any) -> None:
        if method != our_type:
            text = stats.StatsError.parse_error(error)
            name = scrub_name(name) if isinstance(name, str) else name
            error = error if scrub(text) == text else scrub(text)
        log_error(method, name, error)

    def task_error(listener: Callable[..., None], exception: Exception, **others: Any) -> None:
        listener(exception=scrubbed_error(exception), **others)

    vars(environment.stats).update(log_request=request, log_error=failure)
    listeners = environment.events.user_error._handlers
    listeners[:] = [
        partial(task_error, each) if inspect.getmodule(each) is runners else each for each in listeners
    ]


def log_task_errors_once(is_repeat: Callable[[], bool]) -> None:
    """Drop repeats of the traceback that Locust logs, just after `user_error`, whenever a task raises."""
    logging.getLogger("locust.user.task").addFilter(lambda _: not is_repeat())


def _drop_log_lines(logger: str, *starts: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: not str(record.msg).startswith(starts))
