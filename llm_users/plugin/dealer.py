"""Handing jobs to the workers. As they all come from here, rates and totals hold for any number of them."""

import random
from collections import defaultdict
from collections.abc import Iterator

import gevent

from llm_users.config import Config
from llm_users.plugin.crew import LOCAL, Crew, Member
from llm_users.plugin.messages import Deal
from llm_users.plugin.timetable import Phase, Timetable
from llm_users.workload import Job, Source, arrival_times

AHEAD = 1.0
"""Seconds before their time at which timed jobs are dealt."""

_LOCAL_SLICE, _MASTER_SLICE = 50, 2_000
"""Jobs drawn between two turns of the loop, which in a single process also reads tokens."""
_LEAST_STOCK = 32


class Dealer:
    def __init__(self, config: Config, source: Source, crew: Crew) -> None:
        self._load, self._source, self._crew = config.load, source, crew
        self._random = random.Random(f"{config.seed} arrivals")
        self._left = config.load.requests
        self._users = config.load.peak_users
        self._dry = self._dealing = False
        self._turn = 0
        self._slice = _LOCAL_SLICE if crew.connected() == [LOCAL] else _MASTER_SLICE
        self._phase: Phase | None = None
        self._times: Iterator[float | Job] = iter(())
        self._next: float | Job | None = None
        self.dealt_until = 0.0

    @property
    def done(self) -> bool:
        """There is nothing more to deal, and all that was dealt is accounted for."""
        spent = self._dry or (self._left == 0 and not self._lost_with_stock())
        return spent and not self._dealing and not any(member.owed > 0 for member in self._crew.working)

    def refund(self, requests: int) -> None:
        if self._left is not None:
            self._left += requests

    def deal(self, table: Timetable, now: float) -> None:
        self._dealing = True
        self._reclaim()
        self._restock()
        self.dealt_until = now + AHEAD
        while self._deal_timed(table, self.dealt_until):
            gevent.sleep(1e-4)
        self._dealing = False

    def _reclaim(self) -> None:
        """Deal a lost worker's stock again, but only last of all: it may yet come back and use it."""
        if self._left == 0:
            for member in self._lost_with_stock():
                self._left += member.report.stock
                member.owed -= member.report.stock
                member.report.stock = 0

    def _lost_with_stock(self) -> list[Member]:
        working = {member.id for member in self._crew.working}
        return [m for m in self._crew.members.values() if m.id not in working and m.report.stock]

    def _restock(self) -> None:
        """Give users a job each and some in reserve, but near the end none that another worker could use."""
        members = self._crew.responsive
        for member in members:
            report = member.report
            reserve = max(report.takers, _LEAST_STOCK) if report.takers else 0
            if self._left is not None:
                reserve = min(reserve, max(self._left - self._users, 0) // (4 * len(members)))
            wanted = report.waiting + reserve - report.stock - (member.stocked - report.received)
            while wanted > 0 and self._left != 0 and not self._dry:
                jobs = [job for _ in range(min(wanted, self._slice)) if (job := self._charge(self._draw()))]
                for job in jobs:
                    job.at = None
                member.stocked += len(jobs)
                self._hand(member, jobs)
                wanted -= self._slice
                if wanted > 0:
                    gevent.sleep(1e-4)

    def _deal_timed(self, table: Timetable, until: float) -> bool:
        """Deal a slice of the jobs that are due by `until`, to each worker in turn. True if more are."""
        members = self._crew.responsive
        if not members:
            return False
        hands: dict[int, list[Job]] = defaultdict(list)
        more = True
        for _ in range(self._slice):
            entry = self._peek(table)
            if entry is None or table.start + (at := _offset(entry)) > until:
                more = False
                break
            self._next = None
            warmup = table.start + at < table.measured_from
            if self._left != 0 or warmup:
                job = self._charge(entry if isinstance(entry, Job) else self._draw(), free=warmup)
                if job:
                    job.at, self._turn = at, self._turn + 1
                    hands[self._turn % len(members)].append(job)
        for index, jobs in hands.items():
            self._hand(members[index], jobs)
        return more

    def _peek(self, table: Timetable) -> float | Job | None:
        """The next arrival: seconds since the load began, or a trace's job with its own time."""
        while True:
            if self._next is None:
                self._next = next(self._times, None)
            if (
                self._phase
                and self._next is not None
                and table.start + _offset(self._next) < self._phase.until
            ):
                return self._next
            after = self._phase.start if self._phase else 0.0
            phase = next((p for p in table.phases if p.start > after and not p.closed_loop), None)
            if phase is None:
                return None
            self._phase, self._times, self._next = phase, self._arrivals(phase, table.start), None

    def _arrivals(self, phase: Phase, start: float) -> Iterator[float | Job]:
        if phase.rate is None:
            return iter(self._draw, None)
        duration = None if phase.end is None else phase.end - phase.start
        load = self._load
        times = arrival_times(load.arrivals, load.burstiness, self._random, phase.rate, phase.to, duration)
        return (phase.start - start + time for time in times)

    def _draw(self) -> Job | None:
        job = next(self._source, None)
        self._dry = job is None
        return job

    def _charge(self, job: Job | None, free: bool = False) -> Job | None:
        """Count a job against `load.requests`. The first request of a `free` one is warm-up."""
        if job and self._left is not None:
            del job.turns[self._left + free :]
            self._left -= len(job.turns) - free if job.turns else 0
        return job if job and job.turns else None

    def _hand(self, member: Member, jobs: list[Job]) -> None:
        member.owed += sum(len(job.turns) for job in jobs)
        self._crew.tell(member, Deal(jobs))


def _offset(entry: float | Job) -> float:
    return (entry.at or 0.0) if isinstance(entry, Job) else entry
