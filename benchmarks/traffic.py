"""Whether open-loop traffic leaves when it should, by the server's log."""

import csv
import json
import tempfile
from collections import Counter
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from harness import CannotMeasure
from harness.process import say
from harness.report import NONE, YES, Figure, at_most, parser, run_cases, within
from harness.server import Pace, Server
from harness.tool import TOKENIZER, cached_tokenizer, run, run_on_two_workers
from tokenizers import Tokenizer

SAMPLES = {"Azure": "azure2023_conv_200.csv", "Mooncake": "mooncake_conversation_200.jsonl"}
LONG_PROMPT = 32_000
LONG_A_SECOND = 2
ROWS_A_SECOND = 100


def config(server, workload, **load):
    target = {"url": server.url, "api": "tgi"}
    return {"target": target, "tokenizer": TOKENIZER, "workload": workload, "load": load}


def read_sample(path):
    """Seconds, input and output tokens of each row. The product's own reader is what is on trial."""
    with path.open() as file:
        if path.suffix == ".csv":
            _header, *lines = csv.reader(file)
            rows = [(datetime.fromisoformat(at).timestamp(), int(i), int(o)) for at, i, o in lines]
        else:
            lines = map(json.loads, file)
            rows = [(row["timestamp"] / 1000, row["input_length"], row["output_length"]) for row in lines]
    return [(at - rows[0][0], *lengths) for at, *lengths in rows]


def replay(path, speed, two_workers):
    rows = read_sample(path)
    with Server(Pace(tpot_ms=5), "--log-prompts") as server:
        play = (server.folder, config(server, {"trace": str(path), "speed": speed}), rows[-1][0] / speed)
        ours = run_on_two_workers(*play)[0] if two_workers else run(*play)
        start, served = ours.read("run.json")["start"], server.log()
        trusted = ours.summary["generator"]["trusted"]
    tokenizer = Tokenizer.from_file(f"{cached_tokenizer()}/tokenizer.json")
    due = {}
    for at, *lengths in reversed(rows):
        due.setdefault(tuple(lengths), []).append(start + at / speed)
    errors = []
    for line in served:
        length = len(tokenizer.encode(line.prompt, add_special_tokens=False))
        if times := due.get((length, line.requested_tokens)):
            errors.append(1000 * abs(line.received - times.pop()))
    if not errors:
        raise CannotMeasure(f"No request had the lengths of a row of {path.name}.")
    yield Figure(
        "rows and requests with no match in length", len(rows + served) - 2 * len(errors), target=NONE
    )
    yield Figure("send time's error, p50", np.median(errors), " ms", ".2f")
    yield Figure("send time's error, p99", np.percentile(errors, 99), " ms", ".2f", at_most(5, " ms"))
    yield Figure("trusted", trusted, target=YES)


def short_requests(rate, seconds):
    pace = Pace(ttft_ms=20, tpot_ms=10, output_tokens=8)
    workload = {"input_tokens": 32, "output_tokens": pace.output_tokens}
    with Server(pace) as server:
        load = config(server, workload, rate=rate, arrivals="constant", duration=seconds)
        ours = run(server.folder, load, seconds)
        served, summary = server.log(), ours.summary
    first, last = served[0].received, served[-1].received
    each_second = Counter(int(line.received - first) for line in served)
    worst = max((each_second[second] / rate - 1 for second in range(int(last - first))), key=abs)
    held = (len(served) - 1) / (last - first)
    yield Figure("rate's error", 100 * (held / rate - 1), "%", "+.2f", within(1, "%"))
    yield Figure("rate's error in the worst second", 100 * worst, "%", "+.1f")
    yield Figure("requests not completed", round(rate * seconds) - summary["requests"]["ok"], target=NONE)
    yield Figure("CPU", 100 * ours.share_of_core(first, last), "%")
    yield Figure("trusted", summary["generator"]["trusted"], target=YES)


def stream_errors(rate, long_rate, seconds):
    """The errors of the ordinary streams: in TTFT (ms), TPOT (%) and send time (ms). And the rest's count."""
    pace = Pace()
    scenarios = [{"name": "ordinary", "weight": rate}]
    if long_rate:
        scenarios.append(
            {"name": "long", "weight": long_rate, "input_tokens": LONG_PROMPT, "output_tokens": 8}
        )
    workload = {"output_tokens": pace.output_tokens, "scenarios": scenarios}
    with Server(pace) as server:
        load = config(server, workload, rate=rate + long_rate, arrivals="constant", duration=seconds)
        said = [record for record in run(server.folder, load, seconds).records() if record.status == "ok"]
        served = server.log()
    ordinary = sorted((each for each in said if each.scenario == "ordinary"), key=lambda each: each.start)
    true = [line for line in served if line.requested_tokens == pace.output_tokens]
    if len(true) != len(ordinary):
        raise CannotMeasure(f"The server got {len(true)} ordinary requests, and {len(ordinary)} succeeded.")
    errors = [
        (a.ttft_ms - b.ttft_ms, 100 * (a.tpot_ms / b.tpot_ms - 1), 1000 * (b.received - a.start))
        for a, b in zip(ordinary, true, strict=True)
    ]
    return *np.transpose(errors), len(served) - len(true)


def long_prompts(rate, seconds):
    alone_ttft, alone_tpot, alone_send, _ = stream_errors(rate, 0, seconds)
    ttft, tpot, send, long_ones = stream_errors(rate, LONG_A_SECOND, seconds)
    if not long_ones:
        raise CannotMeasure("No long prompt was drawn. Raise --seconds.")
    yield Figure("long prompts sent", long_ones)
    yield Figure(
        "others' mean TTFT moved by", fmean(ttft) - fmean(alone_ttft), " ms", "+.2f", within(1, " ms")
    )
    yield Figure("others' mean TPOT moved by", fmean(tpot) - fmean(alone_tpot), "%", "+.3f", within(0.5, "%"))
    yield Figure("others' send delay, p99", np.percentile(send, 99), " ms", ".2f", at_most(5, " ms"))
    yield Figure("the same without long prompts", np.percentile(alone_send, 99), " ms", ".2f")


def write_trace(path, rows):
    """In Azure's form."""
    ends = [f".{n * 10**7 // ROWS_A_SECOND:07},{20 + n},{2 + n % 7}\n" for n in range(ROWS_A_SECOND)]
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for second in range(rows // ROWS_A_SECOND):
            stamp = str(datetime(2024, 1, 1) + timedelta(seconds=second))
            file.write(stamp + stamp.join(ends))


def large_traces(sizes):
    seconds, peaks = 3, []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder, Server(Pace()) as server:
            write_trace(path := Path(folder, "trace.csv"), rows)
            ours = run(server.folder, config(server, {"trace": str(path)}, duration=seconds), seconds)
            first = server.log()[0].received - ours.started
        peaks.append(ours.peak_mb)
        yield Figure(f"{rows:,} rows: first request", first, " s", ".2f", at_most(5, " s"))
        yield Figure(f"{rows:,} rows: peak memory", ours.peak_mb, " MB")
    yield Figure("growth in memory", 100 * (peaks[-1] / peaks[0] - 1), "%", "+.1f", within(5, "%"))


def replays(folder, speed):
    jobs = {}
    for name, file in SAMPLES.items():
        if not (path := (folder / file).absolute()).exists():
            say(f"Skipping {name}, as there is no {path}.")
            continue
        for where, two_workers in (("one process", False), ("two workers", True)):
            jobs[f"{name} at {speed:g} times its speed, {where}"] = partial(replay, path, speed, two_workers)
    return jobs


def main():
    flags = parser(__doc__, ("replay", "rate", "long", "large"))
    samples = Path(__file__).resolve().parents[2] / "shared/data/traces"
    flags.add_argument("--samples", type=Path, default=samples, help=f"holds {', '.join(SAMPLES.values())}")
    flags.add_argument("--speed", type=float, default=3, help="at which the samples are played")
    flags.add_argument("--rate", type=float, default=1000, help="of short requests a second")
    flags.add_argument("--streams", type=int, default=200, help="that run beside the long prompts")
    flags.add_argument("--seconds", type=float, default=15, help="of load for `rate` and `long`")
    flags.add_argument("--rows", type=int, nargs=2, default=[10**6, 10**7], help="in the large traces")
    options = flags.parse_args()
    cases, seconds = options.cases, options.seconds
    jobs = replays(options.samples, options.speed) if "replay" in cases else {}
    if "rate" in cases:
        jobs[f"{options.rate:,.0f} short requests/s"] = partial(short_requests, options.rate, seconds)
    if "long" in cases:
        title = f"prompts of {LONG_PROMPT:,} tokens beside {options.streams:,} streams"
        jobs[title] = partial(long_prompts, options.streams / Pace().reply_s, seconds)
    if "large" in cases:
        jobs["large traces"] = partial(large_traces, options.rows)
    run_cases(jobs, options.repeats)


if __name__ == "__main__":
    main()
