"""Series of nightly runs, from seeded records. Run as a module, it measures the trend's error rates."""

import math
from functools import cache

import msgspec
import numpy as np

from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.trend import trend_of
from tests.support.records import START, synthetic_run

DAY = 86_400
STEP = 0.01
"""A night's slowdown is a whole number of these, on a log scale, so that runs can be shared among series."""


def run(seed, slowdown=1.0, settings=None, **more):
    more = {"rate": 5, "duration": 60, **more}
    return synthetic_run({"label": "nightly", **(settings or {})}, seed=seed, slowdown=slowdown, **more)


@cache
def night(seed, slowdown=1.0, **more):
    made = run(seed, slowdown, **more)
    return Result("", made.tally().summary(), made.config)


def dated(nights):
    return [
        each._replace(
            name=f"night-{day}", summary=msgspec.structs.replace(each.summary, start=START + day * DAY)
        )
        for day, each in enumerate(nights)
    ]


def store(made, path, day=0):
    """Write a run as if it had been made `day` days later."""
    for record in made.records:
        record.start += day * DAY
    made.info.start += day * DAY
    made.info.measured_from += day * DAY
    made.info.measured_to += day * DAY
    return made.write(path)


def _series(rng, slowdowns, noise, failures):
    steps = [round(rng.normal(math.log(each), noise) / STEP) for each in slowdowns]
    seeds = rng.permutation(100 if noise else 1000).tolist()
    return dated(
        [
            night(seed + 1000 * (step + 200), math.exp(step * STEP), failures=failures)
            for seed, step in zip(seeds, steps, strict=False)
        ]
    )


def _measure(series=200):
    cases = {
        "no change, 7 runs": [1] * 7,
        "no change, 30 runs": [1] * 30,
        "no change, 30 runs, in which 1% fail": [1] * 30,
        "10% slower from the 16th of 30": [1] * 15 + [1.1] * 15,
        "20% slower from the 16th of 30": [1] * 15 + [1.2] * 15,
        "20% slower in the last of 15": [1] * 14 + [1.2],
        "20% slower for 3 of 30": [1] * 14 + [1.2] * 3 + [1] * 13,
    }
    for name, slowdowns in cases.items():
        first = next((day for day, each in enumerate(slowdowns) if each > 1), None)
        for noise in (0, 0.03):
            rng, hits = np.random.default_rng(0), 0
            for _ in range(series):
                found = [
                    shift
                    for line in trend_of(_series(rng, slowdowns, noise, 0.01 * ("fail" in name))).lines
                    for shift in line.shifts
                ]
                hits += any(first is None or (shift.worse and abs(shift.run - first) <= 1) for shift in found)
            print(f"{name}, nights differ by {noise:.0%}: {hits / series:.1%}", flush=True)


if __name__ == "__main__":
    _measure()
