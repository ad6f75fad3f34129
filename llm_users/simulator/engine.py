"""Decides when each token leaves: slots, a first-come queue, and faults."""

import hmac
import random
from collections import Counter, OrderedDict
from functools import partial
from itertools import islice
from time import monotonic

from llm_users.simulator.job import MODEL_FAILED, Job, Refusal
from llm_users.simulator.log import Log
from llm_users.simulator.loop import Loop
from llm_users.simulator.settings import Settings

KEEP_ALIVE = 15.0


class Slot:
    """A running request, or a batch of them."""

    def __init__(self, engine: "Engine", jobs: list[Job], first_due: float, last: int) -> None:
        self.jobs = jobs
        self._engine = engine
        self._first_due = first_due
        self._gap = engine.settings.tpot_ms / 1000
        self._last = last
        self.end_due = first_due + last * self._gap

    def stream(self) -> float | None:
        if not self.jobs:
            return None
        job = self.jobs[0]
        index = job.sent
        if index == self._last:
            self.end()
            return None
        before = monotonic()
        job.token(index)
        wrote = job.channel.link.wrote
        job.last_write = wrote if wrote > before else before
        if not index:
            job.first_write = job.last_write
        job.sent = index + 1
        # From the first token's due time, so that lateness does not pile up.
        return self._first_due + job.sent * self._gap

    def end(self) -> None:
        for job in list(self.jobs):
            # One request's end can take others on its gRPC call with it.
            if job in self.jobs:
                self._engine.conclude(job, self.end_due)


class Engine:
    def __init__(self, loop: Loop, settings: Settings, log: Log) -> None:
        self.settings = settings
        self.queue: OrderedDict[Job, None] = OrderedDict()
        self.running: dict[Job, Slot] = {}
        self.outcomes: Counter[str] = Counter()
        self.tokens_sent = 0
        self._loop = loop
        self._log = log
        self._busy_slots = 0
        self._random = random.Random(settings.seed)
        self._awake_at = monotonic() + settings.wake_up
        self._authorization = f"Bearer {settings.api_key}".encode() if settings.api_key else None

    @property
    def asleep(self) -> bool:
        return monotonic() < self._awake_at

    def admits(self, authorization: bytes) -> bool:
        return self._authorization is None or hmac.compare_digest(authorization, self._authorization)

    def submit(self, job: Job) -> None:
        job.open_requests = len(self.queue) + len(self.running) + 1
        if error := self._screen(job):
            self._record(job, "failed", error, monotonic())
            return
        job.channel.on_hang_up = partial(self._hang_up, job)
        job.begin()
        self.queue[job] = None
        self._fill(job.channel.arrived)
        if job in self.queue:
            self._keep_alive(job)

    def conclude(self, job: Job, due: float) -> None:
        """Send the end of a reply, or the fault that takes its place."""
        channel = job.channel
        before = monotonic()
        error = job.fault
        if job.defect:
            error = job.defect
            job.fail(MODEL_FAILED, job.defect)
        elif error == "stall":
            self._keep_alive(job)
            return
        elif error == "error":
            job.fail(MODEL_FAILED, "CUDA out of memory (simulated)")
        elif error == "cut":
            channel.cut()
        elif error == "reset":
            channel.reset()
        elif error == "empty":
            channel.end_empty(job.streams)
        elif error == "garbage":
            channel.end_in_garbage(job.streams)
        elif channel.link.broken:
            self._hang_up(job)
            return
        else:
            job.finish()
        ended = max(before, channel.link.wrote)
        if not error:
            job.sent = job.length
            if job.streams:
                job.first_write, job.last_write = job.first_write or ended, ended
        self._record(job, "failed" if error else "ok", error, ended)
        self._release(job, due)

    def shut_down(self) -> None:
        for job in [*self.running, *self.queue]:
            self._record(job, "failed", "shutdown", monotonic())

    def _screen(self, job: Job) -> str | None:
        """Answer at once a request that will not run, and return why."""
        refusal = None
        try:
            job.read()
        except Refusal as error:
            refusal = error
        if self.asleep:
            status = "503"
        elif not self.admits(job.channel.authorization):
            status = "401"
        elif refusal:
            job.fail(refusal.status, refusal.message)
            return refusal.message
        else:
            job.fault = self._draw_fault()
            if job.fault == "overloaded":
                job.fail(429, "Model is overloaded")
                return job.fault
            if job.fault not in ("429", "503"):
                return None
            status = job.fault
        job.channel.turn_away(int(status))
        return status

    def _draw_fault(self) -> str | None:
        draw = self._random.random()
        for kind, share in self.settings.faults:
            if (draw := draw - share) < 0:
                return kind
        return None

    def _fill(self, free_since: float) -> None:
        slots = self.settings.slots
        while self.queue and (slots is None or self._busy_slots < slots):
            jobs = self._next_batch()
            self._start(jobs, max(free_since, *(job.channel.arrived for job in jobs)))

    def _next_batch(self) -> list[Job]:
        first, _ = self.queue.popitem(last=False)
        jobs, room = [first], first.batch_limit - first.prompts
        for job in list(islice(self.queue, max(room, 0))):
            if job.api != first.api or job.prompts > room:
                break
            del self.queue[job]
            jobs.append(job)
            room -= job.prompts
        return jobs

    def _start(self, jobs: list[Job], start: float) -> None:
        first, settings = jobs[0], self.settings
        first.lead(jobs)
        prefill = settings.prefill_ms_per_token * sum(job.input_tokens - job.cached_tokens for job in jobs)
        first_due = start + (settings.ttft_ms + prefill) / 1000
        last = first.length - 1
        if first.streams and first.fault:
            last = 0 if first.fault == "empty" else first.length // 2
        slot = Slot(self, jobs, first_due, last)
        self._busy_slots += 1
        for job in jobs:
            job.started = start
            self.running[job] = slot
        if first.streams:
            self._loop.call_at(first_due, slot.stream)
            if first_due - start > KEEP_ALIVE:
                self._keep_alive(first)
        else:
            self._loop.call_at(slot.end_due, slot.end)

    def _keep_alive(self, job: Job) -> None:
        sent = job.sent

        def remind() -> float | None:
            if job.sent != sent or job.channel.on_hang_up is None:
                return None
            job.keep_alive()
            return monotonic() + KEEP_ALIVE

        self._loop.call_at(monotonic() + KEEP_ALIVE, remind)

    def _hang_up(self, job: Job) -> None:
        now = monotonic()
        slot = self.running.get(job)
        if job.channel.link.was_reset:
            self._record(job, "failed", "reset", now)
        elif job.fault == "stall" and slot and now >= slot.end_due:
            self._record(job, "failed", "stall", now)
        else:
            self._record(job, "cancelled", None, now)
        if slot:
            self._release(job, now)
        else:
            del self.queue[job]

    def _release(self, job: Job, at: float) -> None:
        slot = self.running.pop(job)
        slot.jobs.remove(job)
        if not slot.jobs:
            self._busy_slots -= 1
            self._fill(at)

    def _record(self, job: Job, outcome: str, error: str | None, ended: float) -> None:
        job.channel.on_hang_up = None
        self.outcomes[outcome] += 1
        self.tokens_sent += job.sent * job.prompts
        self._log.add(job, outcome, error, ended)
