"""What each further worker costs, and what one command carries with all of the machine.

Nothing is pinned. The large load goes to several copies of the C server, as replicas, since one of them fills
a core long before the tester has filled the machine.
"""

import math
import re
from contextlib import ExitStack
from functools import partial

import numpy as np
from harness.closed_loop import Load
from harness.report import NONE, YES, Figure, at_least, at_most, parser, run_cases, within
from harness.server import FastServer, Pace, tokens_per_s, ttft_errors_ms
from harness.tool import TOKENIZER, run

STREAMS_A_SERVER = 1250


def with_workers(count, tokenizer):
    """The seconds until the first request, and the peak memory. The server's model names the tokenizer."""
    load = Load(streams=count, seconds=3, pace=Pace(output_tokens=10))
    with FastServer(load.pace, core=None) as server:
        config = load.config(url=server.url, model=tokenizer) | {"tokenizer": None}
        ours = run(server.folder, config, load.seconds, "--processes", count, core=None)
        assert ours.read("run.json")["tokenizer"] == tokenizer, ours.output
        return np.array([server.log()[0].received - ours.started, ours.peak_mb])


def workers(options):
    one, many = (with_workers(count, options.tokenizer) for count in (1, options.workers))
    seconds, megabytes = (many - one) / (options.workers - 1)
    yield Figure("first request with one worker", one[0], " s", ".2f")
    yield Figure("memory with one worker", one[1], " MB")
    yield Figure("start-up for each further one", seconds, " s", ".3f", at_most(0.2, " s"))
    yield Figure("memory for each further one", megabytes, " MB", target=at_most(60, " MB"))


def large(options):
    load = Load(options.streams, options.seconds)
    with ExitStack() as stack:
        count = math.ceil(load.streams / STREAMS_A_SERVER)
        servers = [stack.enter_context(FastServer(load.pace, core=None)) for _ in range(count)]
        config = load.config(url=[each.url for each in servers])
        ours = run(servers[0].folder, config, load.seconds, core=None)
        served = [line for each in servers for line in each.log()]
        errors, summary = ttft_errors_ms(ours.records(), served), ours.summary
        print(re.search("Sending from.*", ours.output)[0], summary["generator"]["message"] or "")
    began = min(line.received for line in served)
    ramped = began + load.ramp_s + 1, began + load.seconds
    delivered = tokens_per_s(served, *ramped)
    yield Figure("processes chosen", summary["generator"]["processes"])
    yield Figure("trusted", summary["generator"]["trusted"], target=YES)
    yield Figure("tokens/s", delivered)
    yield Figure(
        "load delivered", 100 * delivered / load.pace.tokens_per_s(load.streams), "%", ".1f", at_least(98)
    )
    yield Figure("requests at the servers, less those that succeeded", len(served) - len(errors), target=NONE)
    yield Figure("mean TTFT error", np.mean(errors), " ms", "+.2f", within(0.1, " ms"))
    yield Figure("a request's TTFT error, p99", np.percentile(np.abs(errors), 99), " ms", ".2f")
    yield Figure("tester's cores", ours.share_of_core(*ramped), "", ".1f")
    yield Figure("servers' cores", sum(each.process.share_of_core(*ramped) for each in servers), "", ".1f")
    yield Figure("peak memory", ours.peak_mb, " MB")
    yield Figure("first request", began - ours.started, " s", ".1f")


CASES = {"workers": workers, "large": large}


def main():
    flags = parser(__doc__, CASES)
    flags.add_argument("--workers", type=int, default=9, help="to compare with one")
    flags.add_argument("--tokenizer", default=TOKENIZER, help="that the workers share")
    flags.add_argument("--streams", type=int, default=10_000, help="of the large load")
    flags.add_argument("--seconds", type=float, default=20, help="of the large load, the ramp included")
    options = flags.parse_args()
    run_cases({name: partial(CASES[name], options) for name in options.cases}, options.repeats)


if __name__ == "__main__":
    main()
