"""Whether `llm-users search` finds a capacity that can be calculated.

A server with N slots, whose log shows that a request holds one for S seconds, completes N / S requests a
second. With one slot, each of U users waits U * S for a reply, so a bound B on that allows B / S users.
"""

import math
from functools import partial
from statistics import median

from harness.process import say
from harness.report import YES, Figure, parser, run_cases, within
from harness.server import Pace, Server
from harness.tool import run

SLOTS = 20
E2E_BOUND_S = 1.63
MOST_STEPS = 12


def search(pace, slots, plan, **sections):
    """The search's result, and the seconds for which a request held a slot."""
    with Server(pace, "--slots", slots) as server:
        config = {
            "target": {"url": server.url, "api": "tgi"},
            "tokenizer": "words",
            "workload": {"input_tokens": 32, "output_tokens": pace.output_tokens},
            "search": plan,
            **sections,
        }
        ours = run(server.folder, config, MOST_STEPS * plan["step_duration"], command="search")
        result = ours.read("search.json")
        say(result["verdict"])
        if result["capacity"]["value"] is None:
            raise ours.failure("found no capacity")
        held = [line.e2e_ms - line.queue_ms for line in server.log() if line.outcome == "ok"]
    return result, median(held) / 1000


def rows(result, true, unit):
    found = result["capacity"]["value"]
    yield Figure("calculated", true, unit, ".4g")
    yield Figure("found", found, unit, ".4g")
    yield Figure("error", 100 * (found / true - 1), "%", "+.1f", within(5, "%"))
    yield Figure("the limit was put down to the server", result["limit"] == "server", target=YES)
    yield Figure("steps", len(result["steps"]))


def users(step):
    plan = {"over": "users", "min": 14, "max": 200, "step_duration": step}
    result, held = search(Pace(20, 5, output_tokens=5), 1, plan, slo={"e2e_ms": 1000 * E2E_BOUND_S})
    return rows(result, math.floor(E2E_BOUND_S / held), " users")


def rate(step, arrivals, ttft_ms):
    plan = {"over": "rate", "min": 35, "max": 1000, "step_duration": step}
    sections = {"load": {"arrivals": arrivals}, "slo": {"ttft_ms": ttft_ms}}
    result, held = search(Pace(50, 25, output_tokens=7), SLOTS, plan, **sections)
    return rows(result, SLOTS / held, " requests/s")


CASES = {
    "users": ("users", users),
    "constant": ("rate, evenly spaced", partial(rate, arrivals="constant", ttft_ms=150)),
    # Random arrivals queue below the capacity too, so only a loose bound leaves N / S as the answer.
    "poisson": ("rate, Poisson", partial(rate, arrivals="poisson", ttft_ms=2000)),
}


def main():
    flags = parser(__doc__, CASES)
    flags.add_argument("--step", type=float, default=6, help="seconds for which each load is held")
    options = flags.parse_args()
    chosen = (CASES[name] for name in options.cases)
    run_cases({title: partial(case, options.step) for title, case in chosen}, options.repeats)


if __name__ == "__main__":
    main()
