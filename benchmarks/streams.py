"""How exact and how light one process is, against the server's own log.

The server has one core and llm-users another. It is the simulator, or for the heaviest loads a small
server in C. Each run's pid and command are printed, for a profiler.
"""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from harness.closed_loop import Load, judge
from harness.report import NONE, YES, Figure, at_least, at_most, parser, run_cases, within
from harness.server import FastServer, Pace, Server
from harness.tool import LLM_USERS, run

SLOW = Pace(tpot_ms=500, output_tokens=16)


def play(load, *server_flags, kind=Server, protocol="http", **target):
    with kind(load.pace, *server_flags) as server:
        config = load.config(url=server.urls[protocol], **target)
        ours = run(server.folder, config, load.seconds)
        return judge(load, server, ours, ours.means()), ours.summary


def rows(figures, summary, **targets):
    generator, requests = summary["generator"], summary["requests"]
    yield Figure("mean TTFT error", figures.ttft_error_ms, " ms", "+.2f", targets.get("ttft"))
    yield Figure("mean TPOT error", figures.tpot_error_percent, "%", "+.3f", targets.get("tpot"))
    yield Figure("load delivered", figures.delivered_percent, "%", ".1f", targets.get("delivered"))
    yield Figure("CPU a token", figures.cpu_us, " µs", ".1f", targets.get("cpu"))
    yield Figure("CPU a token, once ramped", figures.ramped_cpu_us, " µs", ".1f")
    yield Figure("peak memory", figures.memory_mb, " MB", target=targets.get("memory"))
    yield Figure("trusted", generator["trusted"], target=YES)
    yield Figure("requests touched", 100 * generator["touched"] / requests["sent"], "%", ".2f")
    yield Figure("requests not completed", requests["sent"] - requests["ok"], target=NONE)
    yield Figure("server's CPU", figures.server_cpu_percent, "%")
    yield Figure("server's lateness, p99", figures.server_late_ms, " ms", ".1f")


def plain(load, kind=Server, **targets):
    return rows(*play(load, kind=kind), **targets)


def tls(load):
    with tempfile.TemporaryDirectory() as folder:
        cert, key = (str(Path(folder, name)) for name in ("cert.pem", "key.pem"))
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
        request += " -addext subjectAltName=IP:127.0.0.1"
        subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
        secure, summary = play(load, cert, key, kind=FastServer, ca_file=cert)
    clear, _ = play(load, kind=FastServer)
    yield from rows(secure, summary)
    yield Figure("CPU a token without TLS", clear.cpu_us, " µs", ".1f")
    yield Figure("CPU with TLS over without", secure.cpu_us / clear.cpu_us, "", ".2f", at_most(1.5))
    yield Figure("the same, once ramped", secure.ramped_cpu_us / clear.ramped_cpu_us, "", ".2f")


def grpc(load):
    triton = partial(play, load, protocol="grpc", api="triton-vllm", model="vllm")
    fast, summary = triton()
    stock, _ = triton(client="stock")
    yield from rows(fast, summary, ttft=within(1, " ms"))
    yield Figure("stock: mean TTFT error", stock.ttft_error_ms, " ms", "+.2f")
    yield Figure("stock: load delivered", stock.delivered_percent, "%", ".1f")
    yield Figure("stock: CPU a token", stock.cpu_us, " µs", ".1f")
    yield Figure("CPU of fast over stock", fast.cpu_us / stock.cpu_us, "", ".2f", at_most(0.25))


def first_request():
    load = Load(streams=1, seconds=0.5, pace=Pace(output_tokens=2))
    with Server(load.pace) as server:
        ours = run(server.folder, load.config(url=server.url), load.seconds)
        return server.log()[0].received - ours.started


def show_help():
    began = time.perf_counter()
    subprocess.run([*LLM_USERS, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def start(_load):
    first, helped = (median(job() for _ in range(3)) for job in (first_request, show_help))
    yield Figure("first request, tokenizer cached", first, " s", ".2f", at_most(2, " s"))
    yield Figure("`llm-users --help`", helped, " s", ".3f", at_most(0.2, " s"))


carried = partial(plain, delivered=at_least(98, "%"))
exact = partial(carried, ttft=within(1, " ms"), tpot=within(0.5, "%"))
CASES = {
    "100": ("{:,} streams", 100, exact),
    "1000": ("{:,} streams", 1000, partial(exact, cpu=at_most(20, " µs"), memory=at_most(150, " MB"))),
    "1500": ("{:,} streams, C server", 1500, partial(carried, kind=FastServer)),
    "2000": ("{:,} streams, C server", 2000, partial(carried, kind=FastServer)),
    "tls": ("{:,} streams with TLS, C server", 1000, tls),
    "grpc": ("{:,} streams of Triton gRPC", 500, grpc),
    "slow": ("{:,} streams of 2 tokens/s", 10_000, partial(carried, memory=at_most(600, " MB"))),
    "start": ("start-up", 1, start),
}


def main():
    flags = parser(__doc__, CASES)
    flags.add_argument("--seconds", type=float, default=15, help="of load in each run, the ramp included")
    flags.add_argument("--scale", type=float, default=1, help="multiplies each case's streams")
    options = flags.parse_args()
    jobs = {}
    for name in options.cases:
        title, streams, case = CASES[name]
        load = Load(max(round(streams * options.scale), 1), options.seconds)
        if name == "slow":  # It gets as long after its slower ramp as the others do.
            load = load._replace(pace=SLOW, seconds=load.seconds + SLOW.reply_s - load.ramp_s)
        jobs[title.format(load.streams)] = partial(case, load)
    run_cases(jobs, options.repeats)


if __name__ == "__main__":
    main()
