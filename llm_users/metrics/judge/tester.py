"""Whether the figures are the server's, or the tester's own lateness could have moved them."""

import math
from collections.abc import Collection, Iterable
from typing import Literal

from llm_users.datatypes.figures import MAIN, label_of
from llm_users.datatypes.record import TOUCHED_MS
from llm_users.datatypes.run_info import WorkerInfo
from llm_users.metrics.judge import offered
from llm_users.metrics.judge.evidence import LoadEvidence, TesterEvidence
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.summary import Generator, Stage
from llm_users.text.wording import first_few, number, percent, plural

_MOST_SHIFT = 0.05
_FEWEST_HIDDEN, _MOST_HIDDEN = 50, 0.3
COMFORTABLE_CPU = 0.6
"""The share of a core at which a process still reads tokens on time."""
FULL_CPU = 0.85
_NOTABLE_WAIT = 0.02
_MOST_NAMED = 3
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
        w.cpu_mean >= COMFORTABLE_CPU or (w.cpu_max >= FULL_CPU and w.cpu_wait < w.cpu_mean / 2)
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


def lateness_at(stages: Iterable[Stage]) -> str | None:
    """The tester's faults in any of these stages, said once: the first in full, and the others by name."""
    late = [stage for stage in stages if stage.generator.message]
    if not late:
        return None
    others = list(dict.fromkeys(stage.load for stage in late))[1:]
    more = f" It also fell behind at {first_few(others, _MOST_NAMED)}." if others else ""
    return f"At {late[0].load}: {late[0].generator.message}{more}"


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


def loss_message(load: LoadEvidence) -> str:
    """Kernel times keep the latencies right however late we are, but not the number of open requests."""
    if load.stalled_s > load.tester_s / 2:
        seconds = number(load.longest_stalled_s)
        what = f"A process sent nothing for {seconds} s, as it or the master was frozen or cut off"
    elif load.late_s > load.waiting_s:
        what = "Requests left well after they were due"
    else:
        what = "Users stood waiting for the tester"
    return f"{what}, which cost {percent(min(load.tester_s / load.seconds, 1))} of the load."


def _errors_message(errors: int) -> str:
    return (
        f"{plural(errors, 'request')} failed in the tester, not in the server; see the errors "
        "named tester_*. If it ran out of files or ports, raise `ulimit -n` or spread the load over more "
        "processes and hosts."
    )


def judge_tester(tester: TesterEvidence) -> Generator:
    workers, touched, lag = tester.workers, tester.touched, tester.send_lag
    load, moved = tester.load, _moved_figure(tester) if touched else None
    idle, short = ratio(load.waiting_s, load.seconds), offered.tester_fell_short(load)
    lost = min(load.tester_s / load.seconds, 1) if short else 0
    hidden = ratio(tester.late_gaps, tester.late_gaps + tester.gaps) or 0
    too_many_hidden = hidden > _MOST_HIDDEN and tester.late_gaps >= _FEWEST_HIDDEN
    late = bool(moved or short or too_many_hidden)

    processes, cause = max(len(workers), 1), _cause(workers, max(hidden, lost, idle or 0))
    cpu = sum(worker.cpu_mean for worker in workers)
    # A full core hides how much more work there was, so the demand is taken to be half as much again.
    demand = sum(w.cpu_mean * (1.5 if w.cpu_mean > 0.9 else 1) for w in workers)
    needed = max(math.ceil(max(demand, cpu / max(1 - lost, 0.01)) / COMFORTABLE_CPU), 1)
    if late and cause in ("process", None):
        needed = max(needed, processes + 1)
    delays: dict[Literal["sends", "reads"], int] = {"sends": tester.late_sends, "reads": tester.late_reads}
    generator = Generator(
        trusted=not (late or tester.errors),
        delivered=not (short or tester.errors),
        applied_share=offered.applied_share(load),
        message=None,
        late=[what for what, count in delays.items() if count],
        cause=cause if touched or load.tester_s or tester.late_gaps else None,
        touched=touched,
        touched_share=ratio(touched, tester.sent),
        late_gaps=tester.late_gaps,
        idle_share=idle,
        stalled_s=tidy(load.longest_stalled_s),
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
    if short:
        faults.append(loss_message(load))
    if late:
        faults.append(advice(generator))
    if tester.errors:
        faults.append(_errors_message(tester.errors))
    generator.message = " ".join(faults) or None
    return generator
