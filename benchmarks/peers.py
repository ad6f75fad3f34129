"""llm-users and other load testers, in turn, against a server that logs its true timings.

Nothing is pinned: each tool may use every core, and shares them with the server. The peers are installed
on first use, under $LLM_USERS_BENCH_DIR or ~/.cache/llm-users-bench.
"""

import json
import resource
import shlex
import sys
from functools import partial
from pathlib import Path
from statistics import median

from harness import CannotMeasure
from harness.closed_loop import Figures, Load, judge
from harness.process import Process
from harness.report import Figure, at_most, conclude, measure, parser, print_figures, print_table, spread
from harness.rivals import CONFIG, QUIET, TOOLS, program
from harness.tool import cached_tokenizer

US = "llm-users"
RUST = ("vllm-rs", "sglang")
TARGETS = {100: at_most(1.05), 1000: at_most(0.95)}
"""For our CPU a token over each Rust tester's, by the number of streams."""
SERVER_FULL_PERCENT = 90
COLUMNS = {
    "TTFT error, ms": ("ttft_error_ms", "+,.2f"),
    "TTFT true, ms": ("ttft_true_ms", ",.1f"),
    "TPOT error, %": ("tpot_error_percent", "+.2f"),
    "CPU a token, µs": ("cpu_us", ".1f"),
    "the same, once ramped": ("ramped_cpu_us", ".1f"),
    "CPU a request, µs": ("request_cpu_us", ",.0f"),
    "tokens/s": ("tokens_per_s", ",.0f"),
    "of those asked for, %": ("delivered_percent", ".0f"),
    "peak memory, MB": ("memory_mb", ",.0f"),
    "first request, s": ("first_request_s", ".1f"),
    "server's CPU, %": ("server_cpu_percent", ".0f"),
    "server's lateness p99, ms": ("server_late_ms", ".1f"),
}


def play(name, command, load):
    with TOOLS[name].server(load.pace, core=None) as server:
        plan = TOOLS[name].plan(load, server.url)
        plan.prepare(server.folder)
        with Process([*command, *plan.arguments], server.folder / "tool.txt", env=QUIET) as tool:
            tool.wait(20 * load.seconds + 120, plan.statuses)
        try:
            said = plan.said(server.folder)
        except (OSError, LookupError, TypeError, ValueError) as error:
            raise tool.failure(f"reported no timings ({error!r})") from None
        return judge(load, server, tool, said)


def remarks(runs, load):
    typical = Figures(*map(median, zip(*runs, strict=True)))
    found = []
    if typical.server_cpu_percent >= SERVER_FULL_PERCENT:
        found.append("the server was the limit")
    elif typical.server_late_ms > load.pace.tpot_ms:
        found.append("the server had to wait for a core")
    if unfinished := sum(figures.unfinished for figures in runs):
        found.append(f"{unfinished:,} requests unfinished")
    return "; ".join(found)


def print_results(load, runs):
    asked = load.pace.tokens_per_s(load.streams)
    print(f"\n### {load.title}, asking for {asked:,.0f} tokens/s")
    rows = []
    for name, repeats in runs.items():
        cells = [spread([getattr(each, field) for each in repeats], form) for field, form in COLUMNS.values()]
        rows.append([name, *cells, remarks(repeats, load)])
    print_table(["tool", *COLUMNS, "remarks"], rows)
    if US in runs and len(runs) > 1:
        print_figures({US: [list(ratios(each, runs, load)) for each in runs[US]]})


def ratios(ours, runs, load):
    what, field = ("request", "request_cpu_us") if load.rate else ("token", "cpu_us")
    for name, repeats in runs.items():
        if name != US:
            ratio = getattr(ours, field) / median(getattr(each, field) for each in repeats)
            target = TARGETS.get(load.streams) if name in RUST and not load.rate else None
            yield Figure(f"CPU a {what} over {name}'s", ratio, "", ".2f", target)


def print_flags(names, load):
    print(
        f"\n### How each was run, at {load.title}\n\n"
        f"{load.input_tokens} tokens in and {load.pace.output_tokens} out, the first after "
        f"{load.pace.ttft_ms} ms and then one every {load.pace.tpot_ms} ms. "
        "CPU time is the whole process tree's, from the first "
        "request to the exit. Memory is the tree's PSS, or a lone process's RSS. Tokens/s are those that "
        "the server wrote, from the end of the ramp to the last request.\n"
    )
    for name in names:
        tool = TOOLS[name]
        plan = tool.plan(load, "http://HOST:PORT")
        words = shlex.join(word.name if isinstance(word, Path) else str(word) for word in plan.arguments)
        line = f"- **{' '.join(tool.requirements) or name}**: `{name} {words}`"
        line += f", where {CONFIG} is `{json.dumps(plan.config)}`" if plan.config else ""
        print(f"{line}. {tool.note}")


def main():
    flags = parser(__doc__)
    flags.set_defaults(repeats=3)
    flags.add_argument("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS), help="what to run")
    flags.add_argument("--streams", nargs="*", type=int, default=[100, 1000], help="the closed loops")
    flags.add_argument("--rates", nargs="*", type=float, default=[600], help="of requests with 2 tokens out")
    flags.add_argument("--seconds", type=float, default=10, help="of load in each run, the ramp included")
    options = flags.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Not every peer raises it.
    try:
        cached_tokenizer()
        commands = {name: program(name) for name in options.tools}
    except CannotMeasure as error:
        sys.exit(str(error))

    loads = [Load(streams, options.seconds) for streams in options.streams]
    loads += [Load.of_short_requests(rate, options.seconds) for rate in options.rates]
    title = "{} at {.title}".format
    jobs = {
        title(name, load): partial(play, name, commands[name], load)
        for load in loads
        for name in commands
        if TOOLS[name].sends_at_a_rate or not load.rate
    }
    results, failed = measure(jobs, options.repeats)
    for load in loads:
        print_results(load, {name: runs for name in commands if (runs := results.get(title(name, load)))})
    print_flags(commands, loads[0])
    conclude(failed)


if __name__ == "__main__":
    main()
