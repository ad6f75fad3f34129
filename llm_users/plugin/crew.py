"""The master's view of the workers in one run."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

import gevent
from locust.runners import STATE_MISSING, MasterRunner, Runner

from llm_users.errors import InputError
from llm_users.plugin import messages
from llm_users.plugin.messages import Drain, Pong, Prepare, Ready, Report
from llm_users.run_info import WorkerInfo

logger = logging.getLogger(__name__)

LOCAL = "local"
_SILENCE = 1.0
"""A worker that has been silent for longer is dealt nothing, well before Locust finds it missing."""
_INTRODUCTION = 30.0
_PREPARATION = 300.0
_LAST_WORD = 5.0
"""Seconds beyond the drain that a worker has for its answer."""
_POLL = 0.01


@dataclass
class Member:
    id: str
    name: str
    ready: Ready | None = None
    report: Report = field(default_factory=Report)
    heard: float = field(default_factory=monotonic)
    owed: int = 0
    """Requests dealt to it that it has neither settled nor refunded."""
    stocked: int = 0
    """Jobs dealt to its stock so far."""
    info: WorkerInfo = field(default_factory=WorkerInfo)
    cpu_seconds: float = 0.0
    seconds: float = 0.0

    def note(self, report: Report) -> None:
        elapsed, self.heard, self.report = monotonic() - self.heard, monotonic(), report
        self.owed -= report.settled + report.refunded
        self.info.stalled_s = round(self.info.stalled_s + report.stalled, 3)
        if report.cpu:
            self.cpu_seconds += report.cpu * elapsed
            self.seconds += elapsed
            self.info.cpu_mean = round(self.cpu_seconds / self.seconds, 3)
            self.info.cpu_max = round(max(self.info.cpu_max, report.cpu), 3)


class Crew:
    """`vetted` holds the workers that have shown the right version."""

    def __init__(self, runner: Runner, run: int, vetted: set[str]) -> None:
        self._runner, self._run, self._vetted = runner, run, vetted
        self.members: dict[str, Member] = {}
        self._drains = 0
        self._drain_ends = 0.0

    def connected(self) -> list[str]:
        if not isinstance(self._runner, MasterRunner):
            return [LOCAL]
        return [node.id for node in self._runner.clients.all if node.state != STATE_MISSING]

    @property
    def working(self) -> list[Member]:
        """Ready, connected, and not yet gone."""
        members = (self.members.get(each) for each in self.connected())
        return [m for m in members if m and m.ready and not m.ready.problem and not m.report.last]

    @property
    def responsive(self) -> list[Member]:
        """Those to deal to."""
        staying = [member for member in self.working if not member.report.leaving]
        return [member for member in staying if monotonic() - member.heard < _SILENCE] or staying

    def tell(self, member: Member, message: messages.ToWorker) -> None:
        messages.send(self._runner, messages.TO_WORKER, self._run, message, member.id)

    def tell_all(self, message: messages.ToWorker) -> None:
        """The missing too, who will read it if they come back."""
        for member in list(self.members.values()):
            if member.ready and not member.report.last:
                self.tell(member, message)

    def beat(self, now: float) -> None:
        self.tell_all(Pong(now))

    def enrol(self, order: Callable[[str, int], Prepare]) -> None:
        """Have the workers that are new to the run prepare for it."""
        connected = self.connected()
        for each in connected:
            if each not in self.members and (each == LOCAL or each in self._vetted):
                member = self.members[each] = Member(each, self._name(each))
                self.tell(member, order(member.name, len(connected)))

    def _name(self, worker: str) -> str:
        if not isinstance(self._runner, MasterRunner):
            return LOCAL
        index = self._runner.get_worker_index(worker)
        return f"{worker.rpartition('_')[0]}#{index}"

    def assemble(self, order: Callable[[str, int], Prepare]) -> None:
        """Wait until every connected worker is ready."""
        began = monotonic()
        while True:
            self.enrol(order)
            for member in self.members.values():
                if member.ready and member.ready.problem:
                    where = "" if member.id == LOCAL else f"worker {member.name} cannot start: "
                    raise InputError(where + member.ready.problem)
            connected = self.connected()
            if not connected:
                raise InputError("no worker is connected. Start one with `llm-users worker`.")
            late = set(connected) - {member.id for member in self.working}
            if not late:
                return
            waited = monotonic() - began
            if waited > (_PREPARATION if late <= self._vetted else _INTRODUCTION):
                raise InputError(
                    f"worker {self._name(min(late))} did not get ready in {waited:.0f} s. "
                    "Check that it runs llm-users, and read its log."
                )
            gevent.sleep(_POLL)

    def wait_until_started(self) -> None:
        began = monotonic()
        while (
            not all(member.report.started for member in self.working) and monotonic() - began < _PREPARATION
        ):
            gevent.sleep(_POLL)

    def drain(self, seconds: float) -> None:
        """Have the workers end their open requests within `seconds`, and wait for their records."""
        self._drains += 1
        self.hurry(seconds)
        while any(self._behind(self.working)) and monotonic() < self._drain_ends:
            gevent.sleep(_POLL)

    def hurry(self, seconds: float) -> None:
        self._drain_ends = monotonic() + seconds + _LAST_WORD
        self.tell_all(Drain(seconds, self._drains))

    def _behind(self, members: list[Member]) -> Iterator[Member]:
        return (m for m in members if m.report.drained < self._drains and not m.report.last)

    def settle(self) -> dict[str, WorkerInfo]:
        """After the last drain: what each worker did, and what is missing of those that never answered."""
        served = [m for m in self.members.values() if m.ready and not m.ready.problem]
        for member in self._behind(served):
            member.info.lost = True
            member.info.missing = max(member.report.in_flight, member.owed - member.report.stock)
        return {member.name: member.info for member in served}
