"""Small corrections to Locust, for what would otherwise stall the loop or mislead."""

import logging
from functools import cache
from typing import Any

from locust import argument_parser
from locust.env import Environment
from locust.runners import WorkerRunner
from locust.stats import StatsCSVFileWriter

from llm_users.plugin.settings import is_llm_user


def mend(environment: Environment) -> None:
    if isinstance(environment.runner, WorkerRunner):
        # A forked worker would print its own empty stats into the master's JSON.
        vars(environment.parsed_options).update(json=False, json_file=None)
        # A whole argument parser is built for each spawn message.
        argument_parser.default_args_dict = cache(argument_parser.default_args_dict)
        argument_parser.default_args_dict()

    # With no task of its own, a class of ours runs the workload.
    classes: dict[str, Any] = environment.available_user_classes or {}
    untrue = tuple(
        f"{name} had no tasks left"
        for name, each in classes.items()
        if is_llm_user(each) and not each._has_tasks()
    )
    logging.root.addFilter(lambda record: not str(record.msg).startswith(untrue))
    # Our users are light, and staggered.
    logging.getLogger("locust.runners").addFilter(lambda record: "rate is very high" not in str(record.msg))

    # We keep the time limit ourselves.
    if any(map(is_llm_user, environment.user_classes)):
        logging.getLogger("locust.main").addFilter(lambda record: "No run time limit" not in str(record.msg))

    # While a master waits for its forked workers to exit, the CSV writer can wake to closed files.
    write = StatsCSVFileWriter.stats_writer

    def until_closed(writer: Any) -> None:
        try:
            write(writer)
        except ValueError:
            if not writer.requests_csv_filehandle.closed:
                raise

    StatsCSVFileWriter.stats_writer = until_closed  # type: ignore[method-assign, assignment]
