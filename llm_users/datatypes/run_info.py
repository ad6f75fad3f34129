"""What is known of a run besides its config and its records: run.json."""

import math
from typing import Literal

import msgspec


class Phase(msgspec.Struct, kw_only=True):
    """A stretch of one load, such as a warm-up, a stage or a step of a search. Times are Unix seconds."""

    start: float
    end: float | None = None
    """None while it lasts for as long as there are requests."""
    users: int | None = None
    rate: float | None = None
    """With neither users nor a rate, a trace plays at its own times."""
    to: float | None = None
    """Where a linear ramp of users or rate ends."""
    stage: int | None = None
    """Its place in `RunInfo.stages`, if it gets figures of its own."""
    judge: bool = True

    @property
    def closed_loop(self) -> bool:
        return self.users is not None

    @property
    def until(self) -> float:
        return math.inf if self.end is None else self.end


class WorkerInfo(msgspec.Struct, kw_only=True):
    """One process that sent load. CPU is in shares of one core."""

    cpu_mean: float = 0.0
    cpu_max: float = 0.0
    cpu_wait: float = 0.0
    """The share of the time in which it was ready to run, but the machine gave it no core."""
    stalled_s: float = 0.0
    """Seconds in which it could not send, because it or the master was held up."""
    stalls: list[tuple[float, float]] = []
    """When the longest of those began and ended."""
    reader: str | None = None
    """What read its sockets: the C extension (`c`), or `python`."""
    lost: bool = False
    """It never gave its last report."""
    missing: int = 0
    """Requests that it was given or had open, and of which no record came."""


class UserTime(msgspec.Struct, kw_only=True):
    """What became of the planned users in the measured time of a stage, or of a run without stages."""

    stage: int | None = None
    seconds: float = 0.0
    """For how long there were users."""
    planned_s: float = 0.0
    """Like the next two, in seconds summed over users. Users that stopped by themselves are not planned."""
    unstarted_s: float = 0.0
    """Of users that the ramp was late to start."""
    held_s: dict[str, float] = {}
    """Of users that waited because the server had turned them away, by the failure."""
    reached: int | None = None
    """The users at the end, if the ramp had not finished."""
    tenant: str | None = None
    """None for the main load."""


class RunInfo(msgspec.Struct, kw_only=True):
    """Times are Unix seconds on the master's clock."""

    format: int = 1
    definitions: int = 1
    """The version of the figures' definitions that the records follow."""
    version: str = ""
    status: Literal["complete", "interrupted", "incomplete"] = "incomplete"
    """Stays `incomplete` until the run has ended in order."""
    start: float
    """When the load began, warm-up included."""
    measured_from: float
    measured_to: float | None = None
    """None: the measured time lasts until the last reply."""
    stages: list[Phase] = []
    """`Record.stage` is an index into this; empty when the load had no stages."""
    shape: str | None = None
    """The name of the user's own LoadTestShape, where one replaced `load`."""
    salt: int | None = None
    tokenizer: str = ""
    clock: Literal["kernel", "process"] = "kernel"
    workers: dict[str, WorkerInfo] = {}
    warnings: list[str] = []
    command: list[str] | None = None
    """The command line that repeats the test, given the results folder's config.yaml."""
    allow_untrusted: bool = False
    deserted: bool = False
    """The last worker left, which ended the run early."""
    load_changed: bool = False
    """The users or the rate were changed by hand during the run."""
    refusal: str | None = None
    """The server refused the first requests, which ended the run. This says how, as a sentence."""
    other_failures: dict[str, int] = {}
    """The commonest failures that have no record: those of ordinary Locust users, and tasks that raised."""
    users_stopped: list[float] = []
    """When each user stopped by itself, as by raising StopUser."""
    user_time: list[UserTime] = []
    server_software: str | None = None
    """Such as `vllm` or `tgi`, where the main target said so. Advice names only what that server has."""
    server_version: str | None = None
    server_forces_length: bool = True
    """False where it was known that target.ignore_eos has no effect there."""
    server_cached_share: float | None = None
    """The prefix cache's hit rate over the run, from the server's metrics."""

    def unjudged_spans(self, recovery: float | None) -> list[tuple[float, float]]:
        """Each unjudged stage with the `recovery` after it, in seconds since the load began. None overlap."""
        spans: list[tuple[float, float]] = []
        for stage in self.stages:
            if not stage.judge:
                begin = stage.start - self.start
                begin = spans.pop()[0] if spans and begin <= spans[-1][1] + 1e-5 else begin
                spans.append((begin, stage.until + (recovery or 0) - self.start))
        return spans
