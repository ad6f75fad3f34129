"""The master's view of the workers in one run. No I/O."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import cycle

from llm_users.datatypes.run_info import WorkerInfo
from llm_users.plugin.budget import Budget, Lease
from llm_users.plugin.messages import LOCAL, Ready, Report, TenantShare, ToWorker

_SILENT_AFTER = 1.0
"""A worker that is silent for this many seconds gets no more jobs, well before Locust marks it missing."""
LEASE = 4.0
"""Seconds after its latest report for which a worker may go on sending."""
_CLOCK_ERROR = 0.5
_PACE_WINDOW = 0.5
_SHORTEST_STALL = 0.1
_MOST_STALLS = 1000


@dataclass
class WorkerState:
    id: str
    name: str
    last_heard: float
    connected: bool = True
    ready: Ready | None = None
    report: Report = field(default_factory=Report)
    info: WorkerInfo = field(default_factory=WorkerInfo)
    queued: int = 0
    """Jobs dealt to its queue so far."""
    timed: int = 0
    """Jobs with a time dealt to it so far; the first `warm_up` of them are not measured."""
    warm_up: int = 0
    timed_by_main_load: int = 0
    """What `timed` was after the latest job of the main load."""
    queued_for_tenants: Counter[str] = field(default_factory=Counter)
    pace: float = 0.0
    """About how many requests it has started in the last half second."""
    _cpu_seconds_measured: float = 0.0

    @property
    def prepared(self) -> bool:
        return self.ready is not None and not self.ready.problem

    @property
    def working(self) -> bool:
        return self.connected and self.prepared and not self.report.last

    @property
    def in_queue(self) -> int:
        return self.queued - self.report.jobs.taken

    @property
    def not_yet_due(self) -> int:
        """Timed jobs that will be measured."""
        return self.timed - max(self.report.jobs.arrived, self.warm_up)

    def note(self, report: Report, now: float) -> None:
        info, before = self.info, self.report
        elapsed = report.time - before.time if before.time else 0.0
        self.last_heard, self.report = now, report
        self.pace = self.pace * math.exp(-elapsed / _PACE_WINDOW) + report.usage.used - before.usage.used
        if report.cpu and elapsed > 0:
            self._cpu_seconds_measured += elapsed
            info.cpu_mean += (report.cpu - info.cpu_mean) * elapsed / self._cpu_seconds_measured
            info.cpu_wait += (report.cpu_wait - info.cpu_wait) * elapsed / self._cpu_seconds_measured
            info.cpu_max = round(max(info.cpu_max, report.cpu), 3)
        if report.stalled:
            self._note_stall(round(report.time - report.stalled, 3), round(report.time, 3))

    def _note_stall(self, begin: float, end: float) -> None:
        stalls = self.info.stalls
        self.info.stalled_s = round(self.info.stalled_s + end - begin, 3)
        if stalls and begin - stalls[-1][1] < 0.002:
            stalls[-1] = stalls[-1][0], end
        elif end - begin >= _SHORTEST_STALL:
            if len(stalls) == _MOST_STALLS:
                stalls.remove(min(stalls, key=lambda stall: stall[1] - stall[0]))
            stalls.append((begin, end))


class Workers:
    """`send(worker, message)` delivers in order, or not at all."""

    def __init__(self, send: Callable[[str, ToWorker], None], requests: int | None) -> None:
        self._send = send
        self.all: dict[str, WorkerState] = {}
        self.budget = None if requests is None else Budget(requests)

    @property
    def working(self) -> list[WorkerState]:
        return [worker for worker in self.all.values() if worker.working]

    @property
    def in_flight(self) -> int:
        return sum(worker.report.in_flight for worker in self.working)

    @property
    def oldest_open(self) -> float | None:
        return min(filter(None, (worker.report.oldest_open for worker in self.working)), default=None)

    def responsive(self, now: float) -> list[WorkerState]:
        """The workers that can be dealt jobs."""
        staying = [worker for worker in self.working if not worker.report.leaving]
        return [worker for worker in staying if now - worker.last_heard < _SILENT_AFTER] or staying

    def update(self, connected: Mapping[str, str], now: float) -> list[WorkerState]:
        """Take the names of the connected workers, by id. Returns those that have just joined."""
        joined = [WorkerState(each, name, now) for each, name in connected.items() if each not in self.all]
        self.all |= {worker.id: worker for worker in joined}
        for worker in self.all.values():
            worker.connected = worker.id in connected
        return joined

    def note(self, worker: WorkerState, report: Report, now: float) -> None:
        worker.note(report, now)
        if self.budget:
            self.budget.note(worker.id, report.usage)

    def tell(self, worker: WorkerState, message: ToWorker) -> None:
        self._send(worker.id, message)

    def tell_all(self, message: ToWorker) -> None:
        """Missing workers are included, as they will read it if they come back."""
        for worker in self._listening():
            self.tell(worker, message)

    def _listening(self) -> list[WorkerState]:
        return [worker for worker in self.all.values() if worker.prepared and not worker.report.last]

    def share_tenants(self, users: Mapping[str, int]) -> None:
        """Deal each tenant's users out in turn, going on from the worker at which the last tenant's ended."""
        workers = [worker for worker in self._listening() if worker.connected and not worker.report.leaving]
        shares = [TenantShare({name: [] for name in users}) for _ in workers]
        places = ((name, at / count) for name, count in users.items() for at in range(count))
        for share, (name, place) in zip(cycle(shares), places):
            share.places[name].append(place)
        for worker, share in zip(workers, shares, strict=True):
            self.tell(worker, share)

    def renew_leases(self) -> None:
        for worker in self._listening():
            self._renew(worker)

    def _renew(self, worker: WorkerState) -> None:
        until = math.inf if worker.id == LOCAL else worker.last_heard + LEASE
        self.tell(worker, self.budget.lease(worker.id, until) if self.budget else Lease(until))

    def share_budget(self, now: float) -> None:
        if not self.budget:
            return
        for worker in self.all.values():
            if worker.report.last or (
                not worker.connected and now > worker.last_heard + LEASE + _CLOCK_ERROR
            ):
                self.budget.release(worker.id)
        awake = [worker for worker in self.working if now - worker.last_heard < _SILENT_AFTER]
        for each in self.budget.share_out({w.id: w.in_queue + w.not_yet_due for w in awake}):
            self._renew(self.all[each])

    def room(self) -> float:
        """How many more jobs fit in `load.requests`. None are dealt beyond it, so the first are sent."""
        if not self.budget:
            return math.inf
        return self.budget.left - sum(
            w.in_queue + w.not_yet_due + w.report.usage.blocked for w in self.working
        )

    def not_drained(self, drain: int) -> list[WorkerState]:
        """The workers that have not yet confirmed the drain with this number."""
        return [worker for worker in self._listening() if worker.report.drained < drain]

    def mark_lost(self, drain: int) -> None:
        """After the last drain, mark the workers that never answered, and count their lost records."""
        for worker in self.not_drained(drain):
            worker.info.lost = True
            # With `load.requests`, the other workers have sent the jobs that it had not begun.
            worker.info.missing = worker.report.in_flight + (0 if self.budget else worker.not_yet_due)
