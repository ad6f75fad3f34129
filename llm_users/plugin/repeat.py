"""The flags that a repeat of a run needs besides its config.yaml."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from locust.env import Environment

from llm_users.plugin import locust_compat
from llm_users.plugin.scrubbing import is_secret_option, values_of

BUILT_IN_LOCUSTFILE = str(Path(__file__).with_name("locustfile.py"))
_TAGS = {"tags", "exclude_tags"}


def repeat_flags(environment: Environment, parser: Any, auto: bool) -> list[str]:
    """`parser` is Locust's argument parser, or None if it has not built one. `auto` chose the processes."""
    options = environment.parsed_options
    assert options
    words: list[Any] = []
    if options.locustfile != BUILT_IN_LOCUSTFILE:
        words += ["-f", options.locustfile]
    if len(environment.user_classes) < len(environment.available_user_classes or ()):
        words += [each.__name__ for each in environment.user_classes]
    if auto:
        words += ["--processes", "auto"] * (options.locustfile != BUILT_IN_LOCUSTFILE)
    elif options.master and not options.processes:
        words += ["--master", "--expect-workers", getattr(environment.runner, "worker_count", 1)]
        words += ["--master-bind-host", options.master_bind_host]
    elif options.processes is not None:
        words += ["--processes", options.processes]
    return [str(word) for word in (*words, *(_own_options(options, parser) if parser else ()))]


def _own_options(options: Any, parser: Any) -> Iterator[Any]:
    """Tags, and the options that a locustfile adds. A value that may be a secret is masked."""
    ours = {"llm_config", "llm_out", "llm_allow_untrusted"}
    for action, shown in locust_compat.added_options(parser, also=_TAGS):
        name = action.dest
        value = getattr(options, name, None)
        if name in ours or not action.option_strings or value in (None, "", action.default):
            continue
        yield action.option_strings[-1]
        if action.nargs != 0:
            yield from ["***"] if is_secret_option(action, shown, value) else values_of(value)
