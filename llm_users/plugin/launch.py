"""Running Locust's own `main` in this process, for the commands that send load."""

import os
import shutil
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import locust.main
from locust.exception import RPCError

from llm_users.datatypes.untyped import UserData
from llm_users.errors import Exit, InputError
from llm_users.plugin import locust_compat, locustfile, system
from llm_users.plugin.forking import plan_forks
from llm_users.plugin.hooks import COMMAND, settings_of
from llm_users.plugin.llm_user import is_llm_user
from llm_users.plugin.repeat import BUILT_IN_LOCUSTFILE
from llm_users.plugin.settings import Settings

_MOST_WAIT = 60
"""Seconds for which a master waits for its own forks, as one may have died."""
_LONGEST_TEMP = 70
"""The path of a Unix socket may have about 100 bytes."""


class Launched(NamedTuple):
    status: int
    folder: Path | None
    error: str
    """The errors that the run has shown, if any."""


def launch(
    overrides: UserData,
    *,
    config_file: str | None = None,
    out: str | None = None,
    locust_args: Sequence[str] = (),
    web: bool = False,
    search: bool = False,
    allow_untrusted: bool = False,
    processes: str | None = None,
) -> Launched:
    """`processes` is a number or `auto`. Without it, a run that has no locustfile takes `auto`."""
    COMMAND.settings = Settings(config_file, overrides, out, search=search, allow_untrusted=allow_untrusted)
    defaults = {"LOCUST_LOCUSTFILE": BUILT_IN_LOCUSTFILE, "LOCUST_LOGLEVEL": "INFO" if web else "WARNING"}
    args = [*([] if web else ["--headless"]), *locust_args]
    args += ["--processes", processes] if processes and processes != "auto" else []
    open_link = any(word.startswith("--master") for word in locust_args)

    def before_fork(options: Namespace, classes: dict[str, Any], shaped: bool) -> None:
        alone = not (open_link or options.master or options.worker)
        if processes == "auto" and not alone:
            raise InputError("--processes auto is for a run on one machine. Remove it, or give a number.")
        by_default = alone and options.processes is None and options.locustfile == BUILT_IN_LOCUSTFILE
        only_prints = options.list_commands or options.show_task_ratio or options.show_task_ratio_json
        auto = (processes == "auto" or by_default) and not only_prints and sys.platform != "win32"
        picked = [each for name, each in classes.items() if name in (options.user_classes or classes)]
        if (auto or options.processes) and not options.worker and (ours := list(filter(is_llm_user, picked))):
            signal.signal(signal.SIGINT, _pass_on)  # gevent would print a KeyboardInterrupt.
            COMMAND.chosen = plan_forks(options, settings_of(options, classes), ours, shaped, auto)
            system.hold_signals()
        if alone and options.processes:
            at_end.enter_context(_private_link())
            options.expect_workers_max_wait = options.expect_workers_max_wait or _MOST_WAIT
            # A locustfile's `init` listeners must run before the master reads what workers send.
            COMMAND.forks = options.processes if options.locustfile == BUILT_IN_LOCUSTFILE else 0

    with ExitStack() as at_end:
        status = _run_locust(args, defaults, before_fork)
    error = "\n".join(COMMAND.terminal.errors if COMMAND.terminal else ())
    if COMMAND.master and COMMAND.master.run:
        return Launched(status, COMMAND.master.run.folder.path, error)
    # Locust ends with 1 if it cannot start, but our 1 means that the server fell short.
    return Launched(Exit.BAD_INPUT if status in (1, -1) else status, None, error)


@contextmanager
def _private_link() -> Iterator[None]:
    """The link carries prompts and secrets, so it lies in a folder that only this user can open."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP
    with tempfile.TemporaryDirectory(prefix="llm-users-", dir=None if fits else "/tmp") as folder:
        locust_compat.link_through(Path(folder, "link"))
        try:
            yield
        finally:
            # Locust ends only the workers that have connected. The others would try for five minutes.
            if not (COMMAND.master and COMMAND.master.run):
                system.signal_children(signal.SIGKILL)


def launch_worker(locust_args: Sequence[str]) -> int:
    """Run a worker, which gets its locustfile from the master.

    Locust 2.48 saves that file in the shared temporary folder, where it could overwrite another run's.
    So the worker gets a temporary folder of its own.
    """
    own = tempfile.tempdir = tempfile.mkdtemp(prefix="llm-users-")
    process = os.getpid()
    try:
        return _run_locust(["--worker", *locust_args], {"LOCUST_LOCUSTFILE": "-"})
    finally:
        if os.getpid() == process:
            shutil.rmtree(own, ignore_errors=True)


def _run_locust(
    args: Sequence[str], defaults: Mapping[str, str], before_fork: Callable[..., None] = lambda *_: None
) -> int:
    """`defaults` are set as Locust's environment variables, so the user's flags and variables win."""
    loopback = {"LOCUST_WEB_HOST": "127.0.0.1", "LOCUST_MASTER_BIND_HOST": "127.0.0.1"}
    for name, value in {**loopback, **defaults}.items():
        os.environ.setdefault(name, value)
    locust_compat.wrap_main(locustfile.Model, before_fork)
    sys.argv = ["locust", *args]
    signal.signal(signal.SIGTERM, _pass_on)
    process = os.getpid()
    try:
        locust.main.main()
    except SystemExit as end:
        if os.getpid() != process:  # A forked worker must not return into the command.
            sys.stdout.flush()
            os._exit(end.code if isinstance(end.code, int) else 1)
        if isinstance(end.code, str):
            raise
        return int(end.code or 0)
    except RPCError as error:
        raise InputError(f"{error}. Choose another --master-bind-host or --master-bind-port.") from None
    except OSError as error:
        raise InputError(f"{error}. Check the paths given to --csv, --html and the like.") from None
    return 0


def _pass_on(number: int, _frame: Any) -> None:
    """Handles SIGTERM until `init`. The parent of `--worker --processes` never gets there, and keeps it."""
    if not system.signal_children(number):
        sys.exit(128 + number)
