"""The listeners that attach the plugin to Locust."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gevent
from locust import User
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from llm_users.errors import Exit, InputError
from llm_users.plugin import locust_compat, scrubbing, system
from llm_users.plugin.llm_user import is_llm_user
from llm_users.plugin.master.control import Master
from llm_users.plugin.repeat import repeat_flags
from llm_users.plugin.settings import Settings
from llm_users.plugin.ui.terminal import Terminal
from llm_users.plugin.worker.control import Worker
from llm_users.plugin.worker.stats import REQUEST_TYPE

logger = logging.getLogger(__name__)


@dataclass
class CommandContext:
    """State shared between an `llm-users` command and the plugin, as Locust's `main` takes no arguments."""

    settings: Settings | None = None
    master: Master | None = None
    terminal: Terminal | None = None
    parser: Any = None
    """Locust's argument parser, with the options that a locustfile adds."""
    chosen: str = ""
    """The line that tells what `--processes auto` chose. Empty where it did not apply."""
    forks: int = 0
    """The workers to wait for before Locust does."""


COMMAND = CommandContext()


def add_options(parser: Any, **_: Any) -> None:
    COMMAND.parser = parser
    group = parser.add_argument_group("llm-users options")
    for flag, value, about in (
        ("config", "<filename>", "The YAML file that names the server, the workload and the load."),
        ("out", "<folder>", "Where to write the results. Defaults to results/<timestamp>."),
    ):
        group.add_argument(f"--llm-{flag}", metavar=value, help=about, env_var=f"LOCUST_LLM_{flag.upper()}")
    about = "Make a run that the tester may have distorted a warning, and not status 3."
    group.add_argument(
        "--llm-allow-untrusted", action="store_true", help=about, env_var="LOCUST_LLM_ALLOW_UNTRUSTED"
    )


def attach(environment: Environment, **_: Any) -> None:
    runner, options = environment.runner, environment.parsed_options
    classes = (environment.available_user_classes or {}).values()
    if runner is None or options is None or not any(map(is_llm_user, classes)):
        return
    COMMAND.terminal = terminal = Terminal(environment, from_our_command=COMMAND.settings is not None)
    try:
        locust_compat.check(runner)
    except InputError as error:
        terminal.error(str(error))
        system.abort(Exit.BAD_INPUT, bool(options.processes))
    taskless = [each.__name__ for each in classes if is_llm_user(each) and not each._has_tasks()]
    locust_compat.patch_locust(environment, taskless, any(map(is_llm_user, environment.user_classes)))
    locust_compat.ignore_locusts_signal_handlers()
    if COMMAND.parser:
        scrubbing.hide_secret_options(options, list(locust_compat.marked_options(COMMAND.parser)))
    scrubbing.scrub_logs()
    locust_compat.scrub_stats(environment, REQUEST_TYPE)
    if not isinstance(runner, MasterRunner):
        Worker(environment)
    if isinstance(runner, WorkerRunner):
        return
    settings = replace(
        settings_of(options, environment.available_user_classes or {}),
        repeat_flags=partial(repeat_flags, environment, COMMAND.parser, bool(COMMAND.chosen)),
    )
    COMMAND.master = master = Master(environment, settings, terminal)
    terminal.status = master.status
    try:
        if any(map(is_llm_user, environment.user_classes)):
            if options.headless or options.autostart or master.settings.names_a_server:
                master.configs(master.settings)
            if not environment.shape_class:
                options.run_time = None  # Locust's timer would count the preparation, and skip the drain.
        if environment.web_ui:
            from llm_users.plugin.ui import web

            web.install(environment, master)
    except InputError as error:
        terminal.error(str(error))
        system.abort(Exit.BAD_INPUT, bool(options.processes))
    if COMMAND.chosen:
        logger.info("%s", COMMAND.chosen)
    gevent.get_hub().loop.update_now()  # Or timers would count from before this start-up.
    master.take_signals(COMMAND.forks)


def settings_of(options: Namespace, classes: Mapping[str, User | type[User]]) -> Settings:
    """The command's own, with Locust's options laid over them."""
    given = COMMAND.settings or Settings()
    return replace(
        given.overridden({"target.url": options.host} if options.host else {}),
        file=given.file or options.llm_config,
        out=given.out or options.llm_out,
        hosts={name: each.host for name, each in classes.items() if is_llm_user(each)},
        users=options.num_users,
        spawn_rate=options.spawn_rate,
        run_time=options.run_time,
        allow_untrusted=given.allow_untrusted or options.llm_allow_untrusted,
    )
