"""A million requests over a master and two workers, with faults: is each accounted for, in flat memory?

The requests are tiny and the loop is closed, so that it ends as soon as the cores allow. Its timings are
not to be trusted, and are not looked at.
"""

from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

from harness.report import NONE, Figure, at_least, at_most, parser, run_cases
from harness.server import Pace, Server
from harness.tool import run_on_two_workers

FAULTS = {
    "429": (0.002, "http_429"),
    "503": (0.002, "http_503"),
    "overloaded": (0.002, "overloaded"),
    "error": (0.002, "server_error"),
    "cut": (0.002, "stream_cut"),
    "reset": (0.002, "connection_reset"),
    "empty": (0.002, "empty_reply"),
    "garbage": (0.002, "bad_reply"),
    "stall": (0.0005, "stalled"),
}
"""Each one's share of the requests, and the failure that it must be recorded as."""
SLOWEST_RATE = 200
MOST_APART_S = 1.0


class Outcome(NamedTuple):
    figures: list[Figure]
    memory_mb: dict[str, float]


def unmatched(recorded, served):
    """The requests of each side with no like one on the other at about the same time."""
    alone = Counter()
    for key in recorded.keys() | served.keys():
        ours, theirs = sorted(recorded[key]), sorted(served[key])
        while ours and theirs:
            if abs(ours[-1] - theirs[-1]) <= MOST_APART_S:
                del ours[-1], theirs[-1]
            else:
                side, later = ("recorded", ours) if ours[-1] > theirs[-1] else ("served", theirs)
                alone[side] += 1
                del later[-1]
        alone.update(recorded=len(ours), served=len(theirs))
    return alone


def check(requests, master, log):
    """Requests are alike if they have the same lengths and the same fate."""
    recorded, served = defaultdict(list), defaultdict(list)
    for record in master.records():
        fate = record.error or record.output_tokens
        recorded[record.prompt_tokens, record.requested_tokens, fate].append(record.start)
    failures = Counter()
    for line in log:
        fate = line.output_tokens
        if line.outcome != "ok":
            fate = (
                FAULTS[line.error][1] if line.error in FAULTS else f"unplanned: {line.error or line.outcome}"
            )
            failures[fate] += 1
        served[line.input_tokens, line.requested_tokens, fate].append(line.received)
    alone, summary = unmatched(recorded, served), master.summary
    true = Counter(failures, ok=len(log) - failures.total())
    said = Counter({name: each["count"] for name, each in summary["errors"].items()})
    said["ok"] = summary["requests"]["ok"]
    return [
        Figure("requests served, less those asked for", len(log) - requests, target=NONE),
        Figure("faults injected", failures.total()),
        Figure("kinds of fault", len(failures), target=at_least(len(FAULTS))),
        Figure("served, with no like record", alone["served"], target=NONE),
        Figure("recorded, with no like request served", alone["recorded"], target=NONE),
        Figure("miscounted in the summary", (true - said).total() + (said - true).total(), target=NONE),
        Figure("requests/s", len(log) / (log[-1].received - log[0].received)),
        Figure("report.html", (master.results / "report.html").stat().st_size / 1e6, " MB", ".2f"),
    ]


def play(requests, users):
    faults = [f"--fault={kind}={share}" for kind, (share, _) in FAULTS.items()]
    with Server(Pace(ttft_ms=1, tpot_ms=0.1), *faults, core=None) as server:
        config = {
            "target": {"url": server.url, "api": "tgi", "stall_timeout": 2},
            "tokenizer": "words",
            "workload": {"input_tokens": {"min": 4, "max": 40}, "output_tokens": {"min": 2, "max": 4}},
            "load": {"users": users, "requests": requests},
            "slo": {"max_error_rate": 0.1},
        }
        master, *workers = run_on_two_workers(server.folder, config, requests / SLOWEST_RATE)
        memory = {"master": master.peak_mb, "larger worker": max(each.peak_mb for each in workers)}
        log = server.log()
        cpu = sum(each.cpu_between(log[0].received) for each in (master, *workers, server.process))
        cost = Figure("CPU a request, the server's included", 1e6 * cpu / len(log), " µs")
        return Outcome([*check(requests, master, log), cost], memory)


def soak(requests, users):
    short, long = play(requests // 10, users), play(requests, users)
    yield from long.figures
    for name, peak in long.memory_mb.items():
        yield Figure(f"{name}: peak memory", peak, " MB")
        growth = 100 * (peak / short.memory_mb[name] - 1)
        yield Figure(f"{name}: over a run a tenth as long", growth, "%", "+.1f", at_most(10, "%"))


def main():
    flags = parser(__doc__)
    flags.add_argument("--requests", type=int, default=1_000_000, help="in the long run")
    flags.add_argument("--users", type=int, default=64, help="over both workers")
    options = flags.parse_args()
    title = f"{options.requests:,} requests"
    run_cases({title: partial(soak, options.requests, options.users)}, options.repeats)


if __name__ == "__main__":
    main()
