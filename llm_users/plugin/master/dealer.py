"""Deals jobs to the workers. All are drawn here, so a seed gives the same traffic with any worker count."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from llm_users.config import Config, Load
from llm_users.datatypes.run_info import Phase
from llm_users.plugin.master.workers import Workers, WorkerState
from llm_users.plugin.messages import Deal
from llm_users.plugin.schedule import Schedule
from llm_users.workload import Job, arrival_times

_AHEAD = 1.0
"""Seconds before their time at which timed jobs are dealt."""
_SKIP_WITHIN = 0.1
"""An arrival that does not fit in `load.requests` is skipped once it is due within this many seconds."""
_LEAST_RESERVE = 32
_ROUNDING = 1e-5


class _Arrivals:
    """The timed jobs of the main load, or with a `rate` those of a tenant, which holds it in every phase."""

    def __init__(self, load: Load, source: Iterator[Job], seed: str, rate: float | None = None) -> None:
        self._load, self._source, self._random, self._rate = load, source, random.Random(seed), rate
        self.exhausted = False
        self._phase: Phase | None = None
        self._times: Iterator[float | Job] = iter(())
        self._next: float | Job | None = None

    def peek(self, schedule: Schedule) -> float:
        """When the next is due, in seconds since the load began. Infinite if none is planned."""
        while True:
            if self._next is None:
                self._next = next(self._times, None)
            phase, entry = self._phase, self._next
            if phase and entry is not None and schedule.start + _offset(entry) < phase.until - _ROUNDING:
                return _offset(entry)
            after = phase.start if phase else 0.0
            phase = next(
                (p for p in schedule.phases if p.start > after and (self._rate or not p.closed_loop)), None
            )
            if phase is None:
                return math.inf
            self._phase, self._times = phase, self._times_in(phase, schedule.start)
            self._next = entry if isinstance(entry, Job) else None

    def pop(self, wanted: bool) -> Job | None:
        """The job of the arrival that `peek` found. None is drawn for one that is not wanted."""
        entry, self._next = self._next, None
        return None if not wanted else entry if isinstance(entry, Job) else self.draw()

    def _times_in(self, phase: Phase, start: float) -> Iterator[float | Job]:
        """A trace's jobs bring their own."""
        rate, to = (self._rate, None) if self._rate else (phase.rate, phase.to)
        if rate is None:
            return iter(self.draw, None)
        load, ramp = self._load, None if to is None else phase.until - phase.start
        times = arrival_times(load.arrivals, load.burstiness, self._random, rate, to, ramp)
        return (phase.start - start + time for time in times)

    def draw(self) -> Job | None:
        job = next(self._source, None)
        self.exhausted = job is None
        return job


class Dealer:
    """`deal` draws about `at_a_time` jobs, so that the caller can let other work run between two calls."""

    def __init__(
        self,
        config: Config,
        source: Iterator[Job],
        workers: Workers,
        at_a_time: int,
        tenants: Mapping[str, Iterator[Job]] = {},
    ) -> None:
        self._config, self._tenants, self._workers, self._at_a_time = config, tenants, workers, at_a_time
        self._main = _Arrivals(config.load, source, f"{config.seed} arrivals")
        self._timed = [self._main] * (not config.has_only_tenants) + [
            _Arrivals(config.load, tenants[each.name], f"{config.seed} arrivals of {each.name}", each.rate)
            for each in config.workload.tenants
            if each.rate
        ]
        self._turn = 0
        self.dealt_until = 0.0

    @property
    def done(self) -> bool:
        """A trace has been played to its end."""
        working = self._workers.working
        busy = any(w.report.jobs.running or w.timed_by_main_load > w.report.jobs.received for w in working)
        return self._main.exhausted and not busy

    def deal(self, schedule: Schedule, now: float) -> bool:
        """Send the workers the jobs that they need now. True if there are more to send."""
        self.dealt_until = now + _AHEAD
        workers = self._workers.responsive(now)
        more = [self._refill(worker, len(workers)) for worker in workers]
        more += [
            self._refill_tenant(worker, name) for worker in workers for name in worker.report.tenant_jobs
        ]
        return (bool(workers and self._timed) and self._deal_timed(schedule, now, workers)) or any(more)

    def _refill(self, worker: WorkerState, workers: int) -> bool:
        """Top up a worker's queue: a job for each waiting user, and a reserve.

        The reserve shrinks as `load.requests` runs out, so that no job waits here while another worker idles.
        """
        jobs = worker.report.jobs
        if not jobs.takers:
            return False
        room = self._workers.room()
        # A trace's jobs may be whole recorded conversations, of megabytes each.
        least = 2 + jobs.takers // 8 if self._config.workload.trace else max(jobs.takers, _LEAST_RESERVE)
        reserve = min(max(least, worker.pace), max(room - self._config.load.peak_users, 0) / (4 * workers))
        wanted = int(min(jobs.waiting + reserve - worker.in_queue, room))
        batch = [job for _ in range(min(wanted, self._at_a_time)) if (job := self._main.draw())]
        if batch:
            for job in batch:
                job.at = None
            worker.queued += len(batch)
            self._workers.tell(worker, Deal(batch))
        return bool(batch) and wanted > self._at_a_time

    def _refill_tenant(self, worker: WorkerState, name: str) -> bool:
        """These jobs take up no room in `load.requests`, or slow users would hold up the main load's end."""
        jobs = worker.report.tenant_jobs[name]
        reserve = max(jobs.takers, _LEAST_RESERVE) if jobs.takers else 0
        wanted = jobs.waiting + reserve - (worker.queued_for_tenants[name] - jobs.taken)
        if batch := list(islice(self._tenants[name], min(max(wanted, 0), self._at_a_time))):
            worker.queued_for_tenants[name] += len(batch)
            self._workers.tell(worker, Deal(batch))
        return wanted > self._at_a_time

    def _deal_timed(self, schedule: Schedule, now: float, workers: list[WorkerState]) -> bool:
        """Deal the arrivals that are due soon, in their order and round-robin."""
        batches: dict[int, list[Job]] = defaultdict(list)
        room, more = self._workers.room(), False
        times = [each.peek(schedule) for each in self._timed]
        for _ in range(self._at_a_time):
            first = times.index(at := min(times))
            if (due := schedule.start + at) > self.dealt_until:
                break
            measured = due >= schedule.measured_from
            if measured and room <= 0 and due > now + _SKIP_WITHIN:
                break
            if job := self._timed[first].pop(wanted=room > 0 or not measured):
                job.at, self._turn, room = at, self._turn + 1, room - measured
                batches[self._turn % len(workers)].append(job)
                worker = workers[self._turn % len(workers)]
                worker.timed, worker.warm_up = worker.timed + 1, worker.warm_up + (not measured)
                worker.timed_by_main_load = worker.timed_by_main_load if job.of_tenant else worker.timed
            times[first] = self._timed[first].peek(schedule)
        else:
            more = True
        for index, batch in batches.items():
            self._workers.tell(workers[index], Deal(batch))
        return more


def _offset(entry: float | Job) -> float:
    return (entry.at or 0.0) if isinstance(entry, Job) else entry
