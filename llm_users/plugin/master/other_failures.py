"""The failures that make Locust itself fail a test, and that have no record."""

import re
from collections import Counter

from locust.runners import Runner

from llm_users.plugin import locust_compat
from llm_users.plugin.master.run import Run
from llm_users.plugin.scrubbing import scrub
from llm_users.plugin.worker.stats import REQUEST_TYPE
from llm_users.text.safe import one_line

_KEPT = 10
_QUERY = re.compile(r"\?[^\s'\"]+")
"""A URL's query is removed, as it may hold a key that only the locustfile knows."""
_PLACE = re.compile(r'", line \d+, in (\w+)')


def other_failures(runner: Runner, run: Run) -> dict[str, int]:
    """The most common failures, with their counts. Those inside a flow count as the flow's instead."""
    reports = [worker.report for worker in run.workers.all.values()]
    in_flows: Counter[str] = Counter()
    for call, count in (each for report in reports for each in report.failed_in_flows.items()):
        in_flows[scrub(call)] += count
    found: Counter[str] = Counter()

    def add(text: str, count: int) -> None:
        found[one_line(_QUERY.sub("", scrub(text)), 200)] += count

    for error in runner.errors.values():
        if error.method != REQUEST_TYPE:
            call = scrub(f"{error.method} {error.name}")
            excused = min(in_flows[call], error.occurrences)
            in_flows[call] -= excused
            add(f"{call}: {locust_compat.describe(error)}", error.occurrences - excused)
    for exception in locust_compat.task_errors(runner):
        places = _PLACE.findall(exception["traceback"])[-1:]
        add(", in ".join([f"a task raised: {exception['msg']}", *places]), exception["count"])
    if locust_compat.take_unhandled_exception() or any(report.raised for report in reports):
        add("an event listener or a greenlet raised; see the log", 1)
    return dict((+found).most_common(_KEPT))
