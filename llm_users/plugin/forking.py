"""What a command does just before Locust forks: it sets the number of workers, and loads what they share."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from llm_users.clients import check_server
from llm_users.clients.detect import detect_api
from llm_users.clients.net.address import target_address
from llm_users.config import Config, Target
from llm_users.config.target import AUTO
from llm_users.errors import InputError
from llm_users.heap import return_memory
from llm_users.plugin import machine, processes
from llm_users.plugin.master.preparation import tokenizer_name
from llm_users.plugin.settings import Settings, UserClass
from llm_users.workload import load_tokenizer, share_with_forks

_ASK_SECONDS = 1.0


def plan_forks(
    options: Namespace, settings: Settings, classes: Sequence[UserClass], shaped: bool, auto: bool
) -> str:
    """With `auto`, set Locust's `processes`, and give the line that says why.

    No error or warning is shown here. The run meets the same one, and knows how to show it or to wait it out.
    """
    note = ""
    logging.disable()
    with suppress(InputError):
        if settings.names_a_server:
            config = next(iter(settings.configs(classes, shaped).values()))
        else:
            config = settings.as_written(classes, "http://localhost")
        if auto and (settings.names_a_server or not options.headless):
            open_ended = shaped or not options.headless
            needed = float("inf") if open_ended else processes.processes_needed(config, settings.search)
            replicas = [
                each for target in (config.target, *config.targets.values()) for each in target.replicas
            ]
            local = any(machine.is_this_machine(target_address(each).host) for each in replicas)
            options.processes, note = processes.choose(config, needed, machine.this_machine(), local)
        if options.processes and (config.tokenizer or settings.names_a_server):
            _share_tokenizer(config)
    logging.disable(logging.NOTSET)
    return note


def _share_tokenizer(config: Config) -> None:
    model = None if config.tokenizer else _ask_for_model(config.target)
    share_with_forks(load_tokenizer(config.tokenizer, model))
    return_memory()


def _ask_for_model(target: Target) -> str | None:
    """Without waiting for a server that is not ready."""
    target = target.model_copy(update={"ready_timeout": 0, "timeout": _ASK_SECONDS})
    if target.api == AUTO:
        target = target.model_copy(update={"api": detect_api(target)})
    return tokenizer_name(target, check_server(target))
