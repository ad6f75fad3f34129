"""The life of one run, as a state machine. No I/O.

It goes through the states in the order in which they are listed. It may go back to wait for the server,
and a search drains after each step. Once it has an `ending`, it sends no more load.
"""

from enum import StrEnum
from typing import Literal

import msgspec

from llm_users.datatypes.run_info import Phase
from llm_users.errors import InputError


class State(StrEnum):
    IDLE = "idle"
    CHECKING = "checking"
    WAITING_FOR_SERVER = "waiting for the server"
    WAITING_FOR_WORKERS = "waiting for workers"
    WARMING_UP = "warming up"
    RUNNING = "running"
    DRAINING = "draining"
    WRITING = "writing the results"
    ENDED = "ended"


class Ending(StrEnum):
    TIME = "its time was up"
    REQUESTS = "all its requests were sent"
    WORKLOAD = "its workload ran out"
    SEARCH = "the search was done"
    SHAPE = "the shape ended"
    STOPPED = "it was stopped"
    SIGNAL = "it was interrupted"
    NO_WORKERS = "the last worker left"
    FAILED = "it could not go on"


_CLOSING = (State.DRAINING, State.WRITING, State.ENDED)
_EARLY = (Ending.STOPPED, Ending.SIGNAL, Ending.NO_WORKERS, Ending.FAILED)


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """A run's state, for the terminal and the pages."""

    state: State = State.IDLE
    details: tuple[str, ...] = ()
    """What it is doing or waiting for."""
    began: bool = False
    """This start got as far as sending load, so `Master.run` is its run."""
    load: str | None = None
    phase: Phase | None = None
    stage: int | None = None
    """Counted from 1."""
    stages: int | None = None
    seconds_left: float | None = None
    """Of the warm-up, the measured time, a search's step or the drain."""
    requests_left: int | None = None
    in_flight: int = 0
    waiting_for: list[str] = []
    """The workers that a drain has yet to hear from."""
    ending: Ending | None = None
    problem: InputError | None = None


class Lifecycle:
    def __init__(self, state: State = State.CHECKING) -> None:
        self.state = state
        self.details: tuple[str, ...] = ()
        self.ending: Ending | None = None
        self.problem: InputError | None = None
        self.interrupted = False
        self.cut_off = False
        """Whether open requests are cut off at once, with no drain."""

    @property
    def busy(self) -> bool:
        return self.state not in (State.IDLE, State.ENDED)

    def enter(self, state: State, *details: str) -> None:
        """Change state. Once a run has an ending, it can only move on to draining, writing and ended."""
        if self.state in _CLOSING[1:] and state not in _CLOSING[_CLOSING.index(self.state) :]:
            return
        if self.ending is None or state in _CLOSING:
            self.state, self.details = state, details

    def end(self, ending: Ending) -> None:
        """Record why the run ends. The first reason is kept, with one exception.

        Locust stops a test that has lost its workers before we notice, so NO_WORKERS replaces STOPPED.
        """
        if self.state in (State.IDLE, State.WRITING, State.ENDED):
            return
        if self.ending is None or (self.ending, ending) == (Ending.STOPPED, Ending.NO_WORKERS):
            self.ending = ending
            self.interrupted |= ending in _EARLY

    def stop(self, ending: Ending = Ending.STOPPED) -> None:
        """Handle Stop or a signal: end the load, or if it has ended already, cut the drain short."""
        if self.state not in (State.IDLE, State.WRITING, State.ENDED):
            # A first Ctrl-C never cuts requests off, even if it comes during a drain.
            self.cut_off |= self.interrupted if ending is Ending.SIGNAL else self.ending is not None
            self.end(ending)
            self.interrupted = True

    def fail(self, problem: InputError) -> None:
        if self.busy and self.problem is None:
            self.problem, self.ending = problem, Ending.FAILED
            self.interrupted = self.cut_off = True

    def observe(self, workers: int, in_flight: int, requests_left: int | None, out_of_work: bool) -> None:
        """End the run if it has no workers, or nothing left to send.

        In the second case it waits for the last reply, so that the drain's limit cannot cut that off.
        """
        if not workers:
            self.end(Ending.NO_WORKERS)
        elif requests_left == 0 and not in_flight:
            self.end(Ending.REQUESTS)
        elif out_of_work and not in_flight:
            self.end(Ending.WORKLOAD)

    def result(self, lost_workers: bool) -> Literal["complete", "interrupted", "incomplete"]:
        return "incomplete" if lost_workers else "interrupted" if self.interrupted else "complete"
