"""The run's state in words, the same in the terminal and on the pages."""

import math
from typing import NamedTuple

from llm_users.plugin.master.lifecycle import State, Status
from llm_users.plugin.master.run import Run
from llm_users.reports.live import WINDOW
from llm_users.text.wording import plural

STARTING = (State.CHECKING, State.WAITING_FOR_SERVER, State.WAITING_FOR_WORKERS)
SENDING = (State.WARMING_UP, State.RUNNING)
_SHORTEST_SILENCE = 2.0


class StatusText(NamedTuple):
    title: str
    facts: list[str]
    alarm: str = ""
    done: float | None = None
    """The share of the warm-up, of the measured time or of a search's step that has passed."""


def describe(status: Status, run: Run | None) -> StatusText:
    """`run` is None until this start has begun to send load."""
    state = status.state
    if state is State.ENDED and status.problem:
        return StatusText("could not start" if not run else "refused" if run.info.refusal else "failed", [])
    if state is State.ENDED:
        return StatusText(state, [status.ending or ""])
    if run is None or state is State.WRITING:
        return StatusText(state, list(status.details) or [""])
    if state is State.DRAINING:
        awaited = plural(status.in_flight, "open request")
        if not status.in_flight:
            awaited = f"the last report of {', '.join(status.waiting_for[:3]) or 'the workers'}"
        limit = "" if status.seconds_left is None else f"{clock(status.seconds_left)} left at most"
        return StatusText(state, [status.ending or "", f"waiting for {awaited}", limit], _silence(run))

    facts = [status.load or "", *status.details[: state is State.WARMING_UP]]
    if status.stage:
        facts.insert(
            0, f"stage {status.stage} of {status.stages}" if status.stages else f"step {status.stage}"
        )
    if status.seconds_left is not None:
        facts.append(f"{clock(status.seconds_left)} left")
    if status.requests_left is not None:
        facts.append(f"{plural(status.requests_left, 'request')} left")
    return StatusText(state, facts, _silence(run), _done(status, run))


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(math.ceil(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def _done(status: Status, run: Run) -> float | None:
    shares = []
    if status.seconds_left is not None:
        began = run.info.start if status.state is State.WARMING_UP else run.info.measured_from
        if status.stage and not status.stages and status.phase:
            began = status.phase.start
        passed = max(run.now() - began, 0)
        shares.append(passed / max(passed + status.seconds_left, 1e-3))
    if status.requests_left is not None and run.config.load.requests:
        shares.append(1 - status.requests_left / run.config.load.requests)
    return max(shares, default=None)


def _silence(run: Run) -> str:
    """A warning if the server has been silent for longer than a first token or a reply usually takes."""
    if run.silent_s < _SHORTEST_SILENCE:
        return ""
    recent = run.tally.recent(6 * WINDOW)
    usual = recent.metrics["ttft_ms"] or recent.metrics["e2e_ms"]
    if usual and run.silent_s < 1.5 * usual.p99 / 1000:
        return ""
    return f"the server has sent nothing for {run.silent_s:.0f} s"
