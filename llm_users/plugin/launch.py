"""Running Locust's own `main` in this process, for the commands that send load."""

import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import locust.main
from locust.exception import RPCError

from llm_users.datatypes.untyped import UserData
from llm_users.errors import Exit, InputError
from llm_users.plugin import locust_compat, locustfile, system
from llm_users.plugin.hooks import COMMAND
from llm_users.plugin.settings import Settings

_LOCUSTFILE = locustfile.__file__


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
) -> Launched:
    COMMAND.settings = Settings(config_file, overrides, out, search=search, allow_untrusted=allow_untrusted)
    defaults = {"LOCUST_LOCUSTFILE": _LOCUSTFILE, "LOCUST_LOGLEVEL": "INFO" if web else "WARNING"}
    if "--processes" in locust_args and not any(word.startswith("--master") for word in locust_args):
        # On Locust's usual port, these workers could join the master of another run on this machine.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        defaults |= {"LOCUST_MASTER_BIND_PORT": port, "LOCUST_MASTER_NODE_PORT": port}
    status = _run_locust([*([] if web else ["--headless"]), *locust_args], defaults)
    error = "\n".join(COMMAND.terminal.errors if COMMAND.terminal else ())
    if COMMAND.master and COMMAND.master.run:
        return Launched(status, COMMAND.master.run.folder.path, error)
    # Locust ends with 1 if it cannot start, but our 1 means that the server fell short.
    return Launched(Exit.BAD_INPUT if status in (1, -1) else status, None, error)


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


def _run_locust(args: Sequence[str], defaults: Mapping[str, str]) -> int:
    """`defaults` are set as Locust's environment variables, so the user's flags and variables win."""
    loopback = {"LOCUST_WEB_HOST": "127.0.0.1", "LOCUST_MASTER_BIND_HOST": "127.0.0.1"}
    for name, value in {**loopback, **defaults}.items():
        os.environ.setdefault(name, value)
    system.use_one_heap()
    locust_compat.fall_back_on(locustfile.Model)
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
