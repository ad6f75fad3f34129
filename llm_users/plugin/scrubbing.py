"""Takes a run's secrets out of a text that is to be shown or stored: its targets', and its options'."""

import logging
import re
import sys
from argparse import Action, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, reduce
from types import SimpleNamespace
from typing import Any

import gevent

from llm_users.clients.scrubbing import OPTION_SCRUBS, scrubber
from llm_users.config import Config
from llm_users.config.http_values import KEY_SHAPE
from llm_users.config.scrub import Scrubber
from llm_users.config.secret_names import Place, is_secret_name
from llm_users.text.safe import printable

_SECRET_VALUE = re.compile(rf"{KEY_SHAPE.pattern}|://[^/@:]*:[^/@]+@")
"""A well-known kind of key, or a URL with a password."""
_SMALL_NUMBER = re.compile(r"[\d.]{1,5}")
"""Not looked for in texts: the value of `--token-budget 500` would hide every status 500."""

_run_scrubs: list[Callable[[str], str]] = []


def scrubber_for(config: Config) -> Callable[[str], str]:
    scrubs = [scrubber(target) for target in (config.target, *config.targets.values())]
    return lambda text: reduce(lambda cleaner, scrub: scrub(cleaner), scrubs, text)


def scrub(text: str) -> str:
    """Without any secret that this process knows of."""
    clean = reduce(lambda cleaner, each: each(cleaner), _run_scrubs or OPTION_SCRUBS, text)
    return text if clean == text else printable(clean)  # A scrubber undoes escapes.


def scrubbed_error(error: Exception) -> Exception:
    """The error itself, or if its text holds a secret, a stand-in whose class has the same name."""
    text = scrub(str(error))
    return error if text == str(error) else type(type(error).__name__, (Exception,), {})(text)


def hide_secrets_of(configs: Iterable[Config]) -> None:
    _run_scrubs[:] = map(scrubber_for, configs)


def values_of(option: Any) -> list[Any]:
    return option if isinstance(option, list) else [option]


def is_secret_option(action: Action, shown: bool, value: Any) -> bool:
    names = (action.dest, *(flag.lstrip("-") for flag in action.option_strings))
    named = any(is_secret_name(name, Place.OPTION) for name in names)
    return not shown or named or bool(_SECRET_VALUE.search(str(value)))


def hide_secret_options(options: Namespace, added: list[tuple[Action, bool]]) -> None:
    """The values are read for each text, as the web form and a master change them."""
    scrubber_of = lru_cache(maxsize=1)(Scrubber)

    def scrub_options(text: str) -> str:
        secrets = tuple(
            str(value)
            for action, shown in added
            for value in values_of(getattr(options, action.dest, None))
            if value and is_secret_option(action, shown, value) and not _SMALL_NUMBER.fullmatch(str(value))
        )
        return scrubber_of(secrets)(text)

    OPTION_SCRUBS[:] = [scrub_options]


def scrub_logs() -> None:
    """Scrub every logger's records, and the traceback that gevent prints when a greenlet dies."""
    make_record = logging.getLogRecordFactory()

    def make_scrubbed(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.name != "locust.stats_logger":  # Its tables were scrubbed as they were filled.
            with suppress(Exception):  # Arguments that do not fit the message are a handler's to report.
                if record.exc_info:
                    record.exc_text = scrub(logging.Formatter().formatException(record.exc_info))
                if (text := scrub(record.getMessage())) != record.getMessage():
                    record.msg, record.args = text, None
        return record

    logging.setLogRecordFactory(make_scrubbed)
    gevent.get_hub().exception_stream = SimpleNamespace(write=lambda text: sys.stderr.write(scrub(text)))
