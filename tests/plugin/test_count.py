"""Seeded runs of the master's count, dealer and lifecycle against model workers, with no I/O and no clock."""

import random
from collections import deque
from itertools import count

import pytest
from msgspec.structs import replace

from llm_users.config import load_config
from llm_users.plugin.budget import Budget, Lease, Usage
from llm_users.plugin.master.dealer import Dealer
from llm_users.plugin.master.lifecycle import Ending, Lifecycle, State
from llm_users.plugin.master.workers import Workers
from llm_users.plugin.messages import Deal, Jobs, Ready, Report
from llm_users.plugin.schedule import Schedule
from llm_users.workload import Job

TICK, START = 0.1, 1000.0
MISSING_AFTER = 4.5
"""Locust's heartbeat."""


class ModelWorker:
    """Holds conversations of `turns()` requests, and counts them with the real `Usage`."""

    def __init__(self, rng, users, turns, schedule):
        self.rng, self.turns, self.schedule, self.users = rng, turns, schedule, users
        self.idle, self.inbox, self.outbox = users, deque(), deque()
        self.lease, self.usage, self.jobs = Lease(0), Usage(), Jobs(takers=users)
        self.queue, self.timed, self.wanting, self.open = deque(), [], [], []
        self.measured = []
        self.frozen_until = self.cut_until = self.last_heard = 0.0
        self.leaving = self.gone = False

    def step(self, now):
        if self.gone or now < self.frozen_until:
            return
        # As after a thaw, its timers may fire before it has read its messages.
        for part in self.rng.sample([self.read, self.work], 2):
            part(now)
        self.gone = self.leaving and not (self.open or self.timed)
        self.jobs.waiting, self.usage.blocked = self.idle, len(self.wanting)
        report = Report(
            time=now, in_flight=len(self.open), usage=replace(self.usage), jobs=replace(self.jobs)
        )
        self.outbox.append(replace(report, leaving=self.leaving, last=self.gone))

    def read(self, now):
        while self.inbox and now >= self.cut_until and self.rng.random() < 0.9:
            if isinstance(message := self.inbox.popleft(), Deal):
                for job in message.jobs:
                    (self.queue if job.at is None else self.timed).append(job)
            else:
                self.lease, self.usage.lease = message, message.number

    def work(self, now):
        for end, job, left in [each for each in self.open if each[0] <= now]:
            self.open.remove((end, job, left))
            self.go_on(job, left, now)
        while now >= START and self.queue and (self.idle or self.leaving):
            self.jobs.taken, self.idle = self.jobs.taken + 1, max(self.idle - 1, 0)
            self.go_on(self.queue.popleft().index, self.turns(), now)
        while self.timed and START + self.timed[0].at <= now:
            self.jobs.arrived += 1
            job = self.timed.pop(0)
            self.go_on(job.index, self.turns(), START + job.at)
        for job, left, due in list(self.wanting):
            warm_up = (now if self.users else due) < self.schedule.measured_from
            if warm_up or self.usage.take(self.lease, now):
                self.wanting.remove((job, left, due))
                self.open.append((now + self.rng.uniform(0, 0.4), job, left - 1))
                self.measured += [] if warm_up else [(now, job)]

    def go_on(self, job, left, due):
        if left and not self.leaving:
            self.wanting.append((job, left, due))
        else:
            self.idle += bool(self.users)


class ModelRun:
    def __init__(self, seed, total, kind, workers, warmup=0.0, turns=(1,)):
        self.rng, self.total, self.now = random.Random(seed), total, START - 0.3
        load = {"load.users": 3 * workers} if kind == "users" else {"load.rate": 25}
        config = load_config(
            None, {"target.url": "http://h", "load.requests": total, "load.warmup": warmup, **load}
        )
        self.schedule = Schedule(start=START)
        self.schedule.add_load(config.load, START)
        self.models, self._model = {}, (3 * (kind == "users"), lambda: self.rng.choice(turns), self.schedule)
        self.workers = Workers(lambda to, message: self.models[to].inbox.append(message), total)
        self.dealer = Dealer(config, (Job(index, []) for index in count()), self.workers, 7)
        self.life = Lifecycle(State.RUNNING)
        for _ in range(workers):
            self.join()

    def join(self):
        self.models[f"w{len(self.models)}"] = model = ModelWorker(self.rng, *self._model)
        model.last_heard = self.now

    def tick(self):
        self.now = now = self.now + TICK
        connected = {
            name: name for name, model in self.models.items() if now - model.last_heard < MISSING_AFTER
        }
        for worker in self.workers.update(connected, now):
            worker.ready = Ready()
        for name, model in self.models.items():
            model.step(now)
            while model.outbox and now >= model.cut_until and self.rng.random() < 0.8:
                self.workers.note(self.workers.all[name], model.outbox.popleft(), now)
                model.last_heard = now
        self.workers.share_budget(now)
        self.workers.renew_leases()
        while self.dealer.deal(self.schedule, now):
            pass
        working, left = self.workers.working, self.workers.budget.left
        self.life.observe(len(working), self.workers.in_flight, left, self.dealer.done)

    def play(self, mishap=lambda: None):
        while self.life.ending is None:
            assert self.now < START + 300, "the run does not end"
            mishap()
            self.tick()
        assert self.life.ending is Ending.REQUESTS
        for _ in range(15):  # Whatever is still on its way must start nothing more.
            self.tick()
        return [job for model in self.models.values() for _, job in model.measured]

    def sometimes(self, share):
        """A worker other than the first, which is to finish the run."""
        others = list(self.models.values())[1:]
        return self.rng.choice(others) if others and self.rng.random() < share else None


def model_run(seed, **options):
    rng = random.Random(seed)
    drawn = {
        "total": rng.choice([1, 7, 60, 150]),
        "kind": rng.choice(["users", "rate"]),
        "workers": rng.randint(1, 4),
    }
    return ModelRun(seed, **drawn | {"warmup": rng.choice([0, 0.8]), "turns": (0, 1, 1, 2, 6)} | options)


SEEDS = range(40)


def test_the_total_is_exact_with_warm_up_and_conversations_that_end_early():
    for seed in SEEDS:
        run = model_run(seed)
        assert len(run.play()) == run.total, seed


def test_the_total_is_exact_while_workers_join_leave_freeze_and_are_cut_off_briefly():
    for seed in SEEDS:
        run = model_run(seed)

        def mishap(run=run):
            if run.rng.random() < 0.02 and len(run.models) < 8:
                run.join()
            if model := run.sometimes(0.02):
                model.leaving = True
            if (model := run.sometimes(0.05)) and not model.outbox and run.now >= model.cut_until:
                model.frozen_until = run.now + run.rng.uniform(0, 12)
            if (
                (model := run.sometimes(0.05))
                and run.now - model.last_heard < 0.5
                and run.now >= model.frozen_until
            ):
                model.cut_until = run.now + run.rng.uniform(0, 2)

        assert len(run.play(mishap)) == run.total, seed


def test_all_that_a_lost_worker_had_not_begun_is_sent_by_the_others():
    for seed in SEEDS:
        run = model_run(seed, workers=3, total=150)

        def mishap(run=run):
            if model := run.sometimes(0.05):
                model.gone = True
                model.outbox.clear()

        run.play(mishap)
        told = {name: worker.report.usage.used for name, worker in run.workers.all.items()}
        assert sum(told.values()) == 150, seed
        assert all(len(model.measured) == told[name] for name, model in run.models.items() if not model.gone)


def test_a_worker_that_is_cut_off_for_good_stops_before_its_share_goes_to_others():
    for seed in range(5):
        run = model_run(seed, workers=2, total=300, kind="users", warmup=0, turns=(1000,))
        for _ in range(10):
            run.tick()
        lost = run.models["w1"]
        lost.cut_until = float("inf")
        run.play()
        assert 0 < lost.measured[-1][0] - lost.last_heard <= 4.0, seed


@pytest.mark.parametrize("kind", ["users", "rate"])
def test_any_number_of_workers_sends_the_first_jobs_and_no_others(kind):
    for seed in range(30):
        run = model_run(seed, kind=kind, warmup=0, turns=(1,))
        assert sorted(run.play()) == list(range(run.total)), seed


def test_a_share_is_not_given_away_before_its_worker_has_confirmed():
    budget = Budget(10)
    budget.share_out({"a": 0})
    budget.share_out({"a": 0, "b": 0})
    assert (budget.lease("a", 0).limit, budget.lease("b", 0).limit) == (5, 0)

    budget.note("a", Usage(used=7, lease=budget.lease("a", 0).number))
    budget.note("b", Usage(blocked=4))
    budget.share_out({"a": 0, "b": 0})
    assert (budget.left, budget.lease("b", 0).limit) == (3, 3)
