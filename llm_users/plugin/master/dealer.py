"""Deals jobs to the workers. All are drawn here, so a seed gives the same traffic with any worker count."""

import random
from collections import defaultdict
from collections.abc import Iterator

from llm_users.config import Config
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


class Dealer:
    """`deal` draws about `at_a_time` jobs, so that the caller can let other work run between two calls."""

    def __init__(self, config: Config, source: Iterator[Job], workers: Workers, at_a_time: int) -> None:
        self._config, self._source, self._workers, self._at_a_time = config, source, workers, at_a_time
        self._random = random.Random(f"{config.seed} arrivals")
        self._exhausted = False
        self._turn = 0
        self._phase: Phase | None = None
        self._times: Iterator[float | Job] = iter(())
        self._next: float | Job | None = None
        self.dealt_until = 0.0

    @property
    def done(self) -> bool:
        """A trace has been played to its end."""
        working = self._workers.working
        busy = any(w.report.jobs.running or w.timed > w.report.jobs.arrived for w in working)
        return self._exhausted and not busy

    def deal(self, schedule: Schedule, now: float) -> bool:
        """Send the workers the jobs that they need now. True if there are more to send."""
        self.dealt_until = now + _AHEAD
        workers = self._workers.responsive(now)
        more = [self._refill(worker, len(workers)) for worker in workers]
        return (bool(workers) and self._deal_timed(schedule, now, workers)) or any(more)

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
        batch = [job for _ in range(min(wanted, self._at_a_time)) if (job := self._draw())]
        if batch:
            for job in batch:
                job.at = None
            worker.queued += len(batch)
            self._workers.tell(worker, Deal(batch))
        return bool(batch) and wanted > self._at_a_time

    def _deal_timed(self, schedule: Schedule, now: float, workers: list[WorkerState]) -> bool:
        """Deal the arrivals that are due soon, round-robin."""
        batches: dict[int, list[Job]] = defaultdict(list)
        room, more = self._workers.room(), False
        for _ in range(self._at_a_time):
            entry = self._peek(schedule)
            if entry is None or (due := schedule.start + (at := _offset(entry))) > self.dealt_until:
                break
            measured = due >= schedule.measured_from
            if measured and room <= 0 and due > now + _SKIP_WITHIN:
                break
            self._next = None
            if (room > 0 or not measured) and (job := entry if isinstance(entry, Job) else self._draw()):
                job.at, self._turn, room = at, self._turn + 1, room - measured
                batches[self._turn % len(workers)].append(job)
                workers[self._turn % len(workers)].warm_up += not measured
        else:
            more = True
        for index, batch in batches.items():
            workers[index].timed += len(batch)
            self._workers.tell(workers[index], Deal(batch))
        return more

    def _peek(self, schedule: Schedule) -> float | Job | None:
        """The next arrival: seconds since the load began, or a trace's job with its own time."""
        while True:
            if self._next is None:
                self._next = next(self._times, None)
            phase, entry = self._phase, self._next
            if phase and entry is not None and schedule.start + _offset(entry) < phase.until - _ROUNDING:
                return entry
            after = phase.start if phase else 0.0
            phase = next((p for p in schedule.phases if p.start > after and not p.closed_loop), None)
            if phase is None:
                return None
            self._phase, self._times = phase, self._arrivals(phase, schedule.start)
            self._next = entry if isinstance(entry, Job) else None

    def _arrivals(self, phase: Phase, start: float) -> Iterator[float | Job]:
        if phase.rate is None:
            return iter(self._draw, None)
        load, ramp = self._config.load, None if phase.to is None else phase.until - phase.start
        times = arrival_times(load.arrivals, load.burstiness, self._random, phase.rate, phase.to, ramp)
        return (phase.start - start + time for time in times)

    def _draw(self) -> Job | None:
        job = next(self._source, None)
        self._exhausted = job is None
        return job


def _offset(entry: float | Job) -> float:
    return (entry.at or 0.0) if isinstance(entry, Job) else entry
