"""Whether the figures are the server's, or the tester's own lateness could have moved them."""

import math
from collections.abc import Collection, Iterator
from itertools import product

import msgspec

from llm_users.datatypes.record import TOUCHED_MS
from llm_users.datatypes.run_info import RunInfo, WorkerInfo
from llm_users.metrics.batch import ON_TIME, Totals
from llm_users.metrics.group import Requests, request_counts
from llm_users.metrics.histogram import Histograms, Json, ratio, tidy
from llm_users.metrics.tails import tail_of
from llm_users.text.wording import LABELS, number, percent, plural

_MOST_SHIFT = 0.05
_FEWEST_IDLE, _MOST_IDLE = 20, 0.1
_LONG_STALL, _MOST_STALLED = 4.0, 0.1
_FEWEST_UNSEEN, _MOST_UNSEEN = 50, 0.3
_MOST_BEHIND = 0.025
_COMFORTABLE_CPU = 0.6
"""The share of a core at which a process still reads tokens on time."""
_FULL_CPU = 0.85
_NOTABLE_WAIT = 0.02
_STATS = {"p50": "median", "mean": "mean", "p90": "p90"}


def _moved(histograms: Histograms) -> str | None:
    """The figure that taking our lateness out moves furthest, if any moves by more than 5% and 5 ms."""
    shifts = []
    for metric in ("ttft_ms", "tpot_ms", "e2e_ms"):
        if not (seen := histograms.stats(metric)):
            continue
        others = (histograms.stats(each[metric]) for each in ON_TIME.values() if metric in each)
        for on_time, (key, word) in product(filter(None, others), _STATS.items()):
            if (shift := abs(seen[key] - on_time[key])) > max(TOUCHED_MS, _MOST_SHIFT * seen[key]):
                shifts.append(
                    (shift / max(seen[key], 1), f"the {word} {LABELS[metric]} by {number(shift)} ms")
                )
    return max(shifts, key=lambda each: each[0])[1] if shifts else None


def _cause(workers: Collection[WorkerInfo], late_share: float) -> str | None:
    """A process that often waits for a core needs a quieter machine: more processes would only add to it."""
    if not any(worker.cpu_max for worker in workers):
        return None
    if any(
        w.cpu_mean >= _COMFORTABLE_CPU or (w.cpu_max >= _FULL_CPU and w.cpu_wait < w.cpu_mean / 2)
        for w in workers
    ):
        return "process"
    waited = any(w.cpu_wait >= _NOTABLE_WAIT and w.cpu_mean + w.cpu_wait > late_share / 2 for w in workers)
    return "machine" if waited else "paused"


def lateness_message(generator: Json, sent: int) -> str:
    """What was late, without a full stop."""
    what = " and ".join({"sends": "sending", "reads": "reading"}[each] for each in generator["late"])
    count = f" for {generator['touched']:,} of {plural(sent, 'request')}" if generator["touched"] else ""
    return f"The tester was more than {TOUCHED_MS:g} ms late{f' in {what}' if what else ''}{count}"


def advice(generator: Json) -> str:
    cause, needed = generator["cause"], max(generator["processes_needed"] or 0, generator["processes"] + 1)
    more = f"at least {plural(needed, 'process')}, each with a core of its own (--processes {needed})"
    if cause == "process":
        return f"Its process was full, with CPU use up to {generator['cpu_max']:.0%}: this load needs {more}."
    if cause is None:
        return f"Give it a quiet machine, or {more}."
    used = f"the tester used only {generator['cpu_mean']:.0%} of a core"
    if cause == "machine":
        why = f"The machine was busy: {used}, and waited for one {generator['cpu_wait']:.0%} of the time"
    else:
        why = f"The machine was busy or paused: {used}"
    return f"{why}. Run the tester on a quieter machine, or on cores of its own."


def stall_message(seconds: float) -> str:
    """A closed loop sends nothing during a stall, so no record shows it."""
    return (
        f"A process sent nothing for {seconds:.0f} s, because it or the master was frozen or cut off. "
        "The load and the throughput were lower for it."
    )


def idle_message(share: float) -> str:
    """Kernel times keep the latencies right however late we are, but not the number of open requests."""
    return (
        f"Users stood waiting for the tester for at least {share:.0%} of their time, so the load and the "
        "throughput were lower than asked for."
    )


def stalled_seconds(workers: Collection[WorkerInfo], begin: float, end: float) -> float:
    """The most that one process stalled between two Unix times. Older runs have only each one's total."""
    return max(
        (
            sum(max(min(high, end) - max(low, begin), 0) for low, high in w.stalls)
            if w.stalls
            else w.stalled_s
            for w in workers
        ),
        default=0,
    )


def _idled_often(totals: Totals, seconds: float) -> bool:
    """One pause is no pattern. A few users cannot wait 20 times, so three waits and a second each will do."""
    users = max((totals["idle_ms"] + totals["open_ms"]) / 1000 / max(seconds, 1), 1)
    return totals["idled"] >= _FEWEST_IDLE or (
        totals["idled"] >= 3 * users and totals["idle_ms"] >= 1000 * users
    )


def _undelivered(totals: Totals, lag_s: float, stalled: float, seconds: float) -> Iterator[str]:
    """`lag_s` is the median send lag. Sends that fall 5% short of their rate make it 2.5% of the time."""
    if lag_s > max(1, _MOST_BEHIND * seconds):
        yield f"Half of the requests left {number(lag_s)} s late or more: the rate was lower than asked for."
    if stalled >= _LONG_STALL and stalled > _MOST_STALLED * seconds:
        yield stall_message(stalled)
    if errors := totals["tester_errors"]:
        yield (
            f"{plural(errors, 'request')} failed in the tester, not in the server; see the errors named "
            "tester_*. If it ran out of files or ports, raise `ulimit -n` or spread the load over more "
            "processes and hosts."
        )


def trust(requests: Requests, workers: Collection[WorkerInfo], stalled: float, seconds: float) -> Json:
    """`stalled` is the part of `seconds` in which a process could not send."""
    totals, histograms = requests.totals, requests.histograms
    touched, sent = int(totals["touched"]), request_counts(totals)["sent"]
    idle = ratio(totals["idle_ms"], totals["idle_ms"] + totals["open_ms"])
    too_idle = idle if idle and idle > _MOST_IDLE and _idled_often(totals, seconds) else 0
    lag = histograms.quantiles("send_lag_ms", [0.99, 1, 0.5])
    moved = _moved(histograms) if touched else None
    undelivered = list(_undelivered(totals, lag[2] / 1000 if lag else 0, stalled, seconds))
    unseen = ratio(totals["late_gaps"], totals["late_gaps"] + histograms.count("itl_ms")) or 0
    blind = unseen > _MOST_UNSEEN and totals["late_gaps"] >= _FEWEST_UNSEEN
    late = bool(moved or too_idle or blind)

    processes, cause = max(len(workers), 1), _cause(workers, max(unseen, idle or 0))
    cpu = sum(worker.cpu_mean for worker in workers)
    # A full core hides how much more work there was, so the demand is taken to be half as much again.
    demand = sum(w.cpu_mean * (1.5 if w.cpu_mean > 0.9 else 1) for w in workers)
    needed = max(math.ceil(max(demand, cpu / max(1 - too_idle, 0.01)) / _COMFORTABLE_CPU), 1)
    if late and cause in ("process", None):
        needed = max(needed, processes + 1)
    found: Json = {
        "trusted": not (late or undelivered),
        "delivered": not (too_idle or undelivered),
        "verdict_holds": False,
        "message": None,
        "late": [what for what in ("sends", "reads") if totals[f"late_{what}"]],
        "cause": cause if touched or moved or totals["idled"] or totals["late_gaps"] else None,
        "touched": touched,
        "touched_share": ratio(touched, sent),
        "late_gaps": int(totals["late_gaps"]),
        "idle_share": idle,
        "stalled_s": tidy(stalled),
        "tester_errors": int(totals["tester_errors"]),
        "send_lag_p99_ms": lag[0] if lag else None,
        "send_lag_max_ms": lag[1] if lag else None,
        "cpu_mean": ratio(cpu, processes) if cause else None,
        "cpu_max": tidy(max(worker.cpu_max for worker in workers)) if cause else None,
        "cpu_wait": tidy(max(worker.cpu_wait for worker in workers)) if cause else None,
        "processes": processes,
        "processes_needed": needed if cause or late else None,
    }
    faults = []
    if moved:
        faults.append(f"{lateness_message(found, sent)} ({percent(touched / sent)}), enough to move {moved}.")
    if blind:
        faults.append(f"The tester's pauses hid {unseen:.0%} of the gaps between tokens.")
    if too_idle:
        faults.append(idle_message(too_idle))
    if late:
        faults.append(advice(found))
    return found | {"message": " ".join(faults + undelivered) or None}


def worker_figures(run: RunInfo) -> Json:
    workers = msgspec.to_builtins(run.workers)
    bare = {name: {key: each[key] for key in each if key != "stalls"} for name, each in workers.items()}
    readers = {each["reader"] for each in bare.values() if each.get("reader")}
    return {"clock": run.clock, "reader": " and ".join(sorted(readers)) or None, "workers": bare}


def on_time_figures(histograms: Histograms) -> Json:
    """The least and the most that the latencies would have been, had the tester never been late."""
    return {
        case: {
            "metrics": {metric: histograms.stats(series) for metric, series in names.items()},
            "tails": {metric: tail_of(histograms, series) for metric, series in names.items()},
        }
        for case, names in ON_TIME.items()
    }
