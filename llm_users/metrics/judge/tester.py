"""Whether the figures are the server's, or the tester's own lateness could have moved them."""

import math
from collections.abc import Collection, Iterator
from typing import Literal

from llm_users.datatypes.figures import MAIN, label_of
from llm_users.datatypes.record import TOUCHED_MS
from llm_users.datatypes.run_info import WorkerInfo
from llm_users.metrics.judge.evidence import TesterEvidence
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.summary import Generator
from llm_users.text.wording import number, percent, plural

_MOST_SHIFT = 0.05
_FEWEST_IDLE, _MOST_IDLE = 20, 0.1
_LONG_STALL, _MOST_STALLED = 4.0, 0.1
_FEWEST_HIDDEN, _MOST_HIDDEN = 50, 0.3
_MOST_BEHIND = 0.025
"""The median send lag as a share of the time, where sends fall 5% short of their rate."""
_COMFORTABLE_CPU = 0.6
"""The share of a core at which a process still reads tokens on time."""
_FULL_CPU = 0.85
_NOTABLE_WAIT = 0.02
_STATISTICS = {"p50": "median", "mean": "mean", "p90": "p90"}


def _moved_figure(tester: TesterEvidence) -> str | None:
    """The figure that taking our lateness out moves furthest, if any moves by more than 5% and 5 ms."""
    shifts = []
    for figure in MAIN:
        for case in tester.on_time.values():
            if not ((seen := tester.seen.get(figure)) and (on_time := case.get(figure))):
                continue
            for statistic, word in _STATISTICS.items():
                value = seen.of(statistic)
                if (shift := abs(value - on_time.of(statistic))) > max(TOUCHED_MS, _MOST_SHIFT * value):
                    shifts.append(
                        (shift / max(value, 1), f"the {word} {label_of(figure)} by {number(shift)} ms")
                    )
    return max(shifts, key=lambda each: each[0])[1] if shifts else None


def _cause(
    workers: Collection[WorkerInfo], late_share: float
) -> Literal["process", "machine", "paused"] | None:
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


def lateness_message(generator: Generator, sent: int) -> str:
    """What was late, without a full stop."""
    what = " and ".join({"sends": "sending", "reads": "reading"}[each] for each in generator.late)
    count = f" for {generator.touched:,} of {plural(sent, 'request')}" if generator.touched else ""
    return f"The tester was more than {TOUCHED_MS:g} ms late{f' in {what}' if what else ''}{count}"


def advice(generator: Generator) -> str:
    cause, needed = generator.cause, max(generator.processes_needed or 0, generator.processes + 1)
    more = f"at least {plural(needed, 'process')}, each with a core of its own (--processes {needed})"
    if cause == "process":
        return f"Its process was full, with CPU use up to {generator.cpu_max:.0%}: this load needs {more}."
    if cause is None:
        return f"Give it a quiet machine, or {more}."
    used = f"the tester used only {generator.cpu_mean:.0%} of a core"
    if cause == "machine":
        why = f"The machine was busy: {used}, and waited for one {generator.cpu_wait:.0%} of the time"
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


def _idled_often(tester: TesterEvidence) -> bool:
    """A single pause does not count. With few users, three waits and one second for each user are enough."""
    users = max((tester.idle_ms + tester.open_ms) / 1000 / max(tester.seconds, 1), 1)
    return tester.idled >= _FEWEST_IDLE or (tester.idled >= 3 * users and tester.idle_ms >= 1000 * users)


def _undelivered(tester: TesterEvidence) -> Iterator[str]:
    lag_s = tester.send_lag.p50 / 1000 if tester.send_lag else 0
    if lag_s > max(1, _MOST_BEHIND * tester.seconds):
        yield f"Half of the requests left {number(lag_s)} s late or more: the rate was lower than asked for."
    if tester.stalled_s >= _LONG_STALL and tester.stalled_s > _MOST_STALLED * tester.seconds:
        yield stall_message(tester.stalled_s)
    if tester.errors:
        yield (
            f"{plural(tester.errors, 'request')} failed in the tester, not in the server; see the errors "
            "named tester_*. If it ran out of files or ports, raise `ulimit -n` or spread the load over more "
            "processes and hosts."
        )


def judge_tester(tester: TesterEvidence) -> Generator:
    workers, touched, lag = tester.workers, tester.touched, tester.send_lag
    idle = ratio(tester.idle_ms, tester.idle_ms + tester.open_ms)
    too_idle = idle if idle and idle > _MOST_IDLE and _idled_often(tester) else 0
    moved, undelivered = _moved_figure(tester) if touched else None, list(_undelivered(tester))
    hidden = ratio(tester.late_gaps, tester.late_gaps + tester.gaps) or 0
    too_many_hidden = hidden > _MOST_HIDDEN and tester.late_gaps >= _FEWEST_HIDDEN
    late = bool(moved or too_idle or too_many_hidden)

    processes, cause = max(len(workers), 1), _cause(workers, max(hidden, idle or 0))
    cpu = sum(worker.cpu_mean for worker in workers)
    # A full core hides how much more work there was, so the demand is taken to be half as much again.
    demand = sum(w.cpu_mean * (1.5 if w.cpu_mean > 0.9 else 1) for w in workers)
    needed = max(math.ceil(max(demand, cpu / max(1 - too_idle, 0.01)) / _COMFORTABLE_CPU), 1)
    if late and cause in ("process", None):
        needed = max(needed, processes + 1)
    delays: dict[Literal["sends", "reads"], int] = {"sends": tester.late_sends, "reads": tester.late_reads}
    generator = Generator(
        trusted=not (late or undelivered),
        delivered=not (too_idle or undelivered),
        message=None,
        late=[what for what, count in delays.items() if count],
        cause=cause if touched or tester.idled or tester.late_gaps else None,
        touched=touched,
        touched_share=ratio(touched, tester.sent),
        late_gaps=tester.late_gaps,
        idle_share=idle,
        stalled_s=tidy(tester.stalled_s),
        tester_errors=tester.errors,
        send_lag_p99_ms=lag.p99 if lag else None,
        send_lag_max_ms=lag.max if lag else None,
        cpu_mean=ratio(cpu, processes) if cause else None,
        cpu_max=tidy(max(worker.cpu_max for worker in workers)) if cause else None,
        cpu_wait=tidy(max(worker.cpu_wait for worker in workers)) if cause else None,
        processes=processes,
        processes_needed=needed if cause or late else None,
    )
    faults = []
    if moved:
        share = percent(touched / tester.sent)
        faults.append(f"{lateness_message(generator, tester.sent)} ({share}), enough to move {moved}.")
    if too_many_hidden:
        faults.append(f"The tester's pauses hid {hidden:.0%} of the gaps between tokens.")
    if too_idle:
        faults.append(idle_message(too_idle))
    if late:
        faults.append(advice(generator))
    generator.message = " ".join(faults + undelivered) or None
    return generator
