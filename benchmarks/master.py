"""How many records a second a real master takes, while it also deals the jobs.

The master has one core. On another, synthetic workers speak to it over Locust's link: they send no
request, and answer each job with a made-up record when its reply would have ended.
"""

import json
import math
import sys
import zlib
from functools import partial
from pathlib import Path

from harness.process import SERVER_CORE, Process
from harness.report import NONE, YES, Figure, at_least, parser, run_cases
from harness.server import Pace, Server
from harness.tool import Run, free_port, master_flags

PACE = Pace()
USABLE_SHARE_OF_CORE = 0.8


def feed(rate, seconds, workers, worker_streams):
    port = free_port()
    with Server(PACE) as server:  # The master checks it before the run; it gets no load.
        folder = server.folder
        config = {
            "target": {"url": server.url, "api": "openai-chat"},
            "tokenizer": "words",
            "workload": {"output_tokens": PACE.output_tokens},
            "load": {"rate": rate, "arrivals": "constant", "duration": seconds},
            "slo": {"ttft_ms": 500, "tpot_ms": 50},
        }
        script = Path(__file__).resolve().with_name("synthetic_workers.py")
        command = [sys.executable, script, port, workers, PACE.ttft_ms, PACE.tpot_ms, "sent.json"]
        with (
            Run(folder, config, *master_flags(port, workers)) as master,
            Process(command, folder / "workers.txt", SERVER_CORE) as crowd,
        ):
            master.finish(seconds)
            crowd.wait(30)
        sent = json.loads((folder / "sent.json").read_text())
        with (master.results / "requests.jsonl").open("rb") as file:
            checksums = [zlib.crc32(line) for line in file]
        start, tallied = master.read("run.json")["start"], master.summary["requests"]["ok"]

    # Jobs are dealt a second ahead, so this is the time in which it both deals and takes records.
    busy = start + PACE.reply_s + 0.5, start + seconds - 1
    cpu, taken = master.share_of_core(*busy), len(checksums) / seconds
    yield Figure("records/s stored", taken, target=at_least(0.99 * rate))
    yield Figure("records sent, less those stored", sent["records"] - len(checksums), target=NONE)
    yield Figure("records sent, less those in the summary", sent["records"] - tallied, target=NONE)
    yield Figure("stored byte for byte", sent["checksum"] == sum(checksums), target=YES)
    yield Figure("jobs that reached a worker after their time", sent["late_jobs"], target=NONE)
    yield Figure("master's CPU", 100 * cpu, "%")
    yield Figure("master's CPU a record", 1e6 * cpu / taken, " µs")
    yield Figure("master's peak memory", master.peak_mb, " MB")
    yield Figure("from the last record sent to the master's exit", master.ended - sent["last"], " s", ".1f")
    yield Figure("synthetic workers' CPU", 100 * crowd.share_of_core(*busy), "%")
    scaled = f"scaled to {USABLE_SHARE_OF_CORE:.0%} of a core"
    for label, records in (("at this rate", taken), (scaled, taken * USABLE_SHARE_OF_CORE / cpu)):
        tokens = records * PACE.output_tokens
        needed = math.ceil(tokens / PACE.tokens_per_s(worker_streams))
        yield Figure(f"on paper, {label}: tokens/s, at {PACE.output_tokens} a reply", tokens)
        yield Figure(f"on paper, {label}: workers of {worker_streams:,} streams", needed)


def main():
    flags = parser(__doc__)
    flags.add_argument("--rate", type=float, default=10_000, help="records a second")
    flags.add_argument("--seconds", type=float, default=20, help="of load")
    flags.add_argument("--workers", type=int, default=30, help="synthetic workers")
    flags.add_argument("--worker-streams", type=int, default=1000, help="that a real worker carries")
    options = flags.parse_args()
    if options.seconds < PACE.reply_s + 3:
        flags.error(f"--seconds must be at least {math.ceil(PACE.reply_s + 3)}")
    job = partial(feed, options.rate, options.seconds, options.workers, options.worker_streams)
    run_cases({f"{options.rate:,.0f} records/s from {options.workers} workers": job}, options.repeats)


if __name__ == "__main__":
    main()
