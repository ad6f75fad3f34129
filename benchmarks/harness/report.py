"""The command line and the Markdown that the benchmarks have in common."""

import argparse
import platform
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from harness import CannotMeasure
from harness.process import CORES, say
from llm_users import __version__


class Target(NamedTuple):
    words: str
    holds: Callable[[float], bool]


def within(bound, unit):
    return Target(f"within {bound:g}{unit}", lambda value: abs(value) <= bound)


def at_most(bound, unit=""):
    return Target(f"at most {bound:g}{unit}", lambda value: value <= bound)


def at_least(bound, unit=""):
    return Target(f"at least {bound:g}{unit}", lambda value: value >= bound)


NONE = Target("none", lambda value: value == 0)
YES = Target("yes", bool)


class Figure(NamedTuple):
    """One measurement. `form` is a format specification."""

    name: str
    value: float | bool
    unit: str = ""
    form: str = ",.0f"
    target: Target | None = None


def spread(values, form=",.0f", unit=""):
    """The median, then the least and the most where they differ."""
    if isinstance(values[0], bool):
        return ("yes" if values[0] else "no") if len(set(values)) == 1 else f"{sum(values)} of {len(values)}"
    low, middle, high = (format(pick(values), form) for pick in (min, median, max))
    return middle + unit + ("" if low == high else f" ({low} to {high})")


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def print_figures(cases):
    """`cases` maps a title to the figures of each repeat.

    The median is held to the target, but a yes or a none must hold in every repeat.
    """
    rows = []
    for title, repeats in cases.items():
        for index, same in enumerate(zip(*repeats, strict=True)):
            name, _, unit, form, target = same[0]
            values = [figure.value for figure in same]
            verdict = ["", ""]
            if target:
                judged = values if target in (YES, NONE) else [median(values)]
                verdict = [target.words, "met" if all(map(target.holds, judged)) else "**missed**"]
            rows.append(["" if index else title, name, spread(values, form, unit), *verdict])
    print_table(["case", "figure", "measured", "target", "result"], rows)


def print_hardware(repeats):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    runs = "One run each." if repeats == 1 else f"Medians of {repeats} runs, with the least and the most."
    print(
        f"{model[1] if model else platform.machine()}, {len(CORES)} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; Linux {platform.release()}; "
        f"Python {platform.python_version()}; llm-users {__version__}. "
        f"The machine was {psutil.cpu_percent(0.5):.0f}% busy beforehand. {runs}",
        flush=True,
    )


def parser(description, cases=None):
    flags = argparse.ArgumentParser(description=description, formatter_class=_Help)
    if cases:
        flags.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases), help="what to run")
    flags.add_argument("--repeats", type=int, default=1, help="runs of each measurement")
    return flags


class _Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def measure(jobs, repeats):
    """Call each of `jobs` in turn, `repeats` times over. Gives the results by key, and the failures."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that servers are stopped on the way out.
    print_hardware(repeats)
    results, failed = {}, []
    for repeat in range(1, repeats + 1):
        for key, job in jobs.items():
            say(f"{key}, run {repeat} of {repeats}")
            try:
                result = job()
            except CannotMeasure as error:
                say(str(error))
                failed.append(key)
            else:
                results.setdefault(key, []).append(result)
    return results, failed


def conclude(failed):
    if failed:
        sys.exit(f"\nCould not measure: {'; '.join(failed)}. The causes are above.")


def run_cases(jobs, repeats):
    """Each of `jobs` gives Figures."""
    results, failed = measure({title: lambda job=job: list(job()) for title, job in jobs.items()}, repeats)
    print_figures(results)
    conclude(failed)
