"""Records from a model of an LLM server, with causes of slowness planted and their true sizes known.

It shares nothing with the simulator. Like vLLM it decodes all running requests in steps.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from llm_users.datatypes.record import Record, pack_gaps
from tests.support.records import START


@dataclass
class Served:
    """Times are in ms. `users` or `rates` has a value for each stage; a user never leaves."""

    rng: np.random.Generator
    users: tuple = ()
    rates: tuple = ()
    duration: float = 30_000
    ramp: float = 0
    think: float = 0
    prompts: tuple = ((200, 1000),)  # ranges of lengths, drawn evenly
    outputs: tuple = (30, 100)
    turns: int = 1
    streams: bool = True
    url: str = "http://localhost:8080"

    base: float = 40
    per_token: float = 0.05
    step: float = 20
    step_per_request: float = 0
    noise: float = 0.1
    drift: float = 0.05
    accepted: int = 1  # tokens a step, as with speculative decoding
    slots: float = math.inf
    kv_tokens: float = math.inf
    blocking: bool = False
    in_step: bool = False  # blocking, and the prompts of a step get their first tokens with its other tokens
    miss: float = 0
    freezes: tuple = ()  # (start, length)

    waits: list = field(default_factory=list)
    missed_ms: list = field(default_factory=list)
    pauses: list = field(default_factory=list)  # those that held three streams or more
    lost_ms: float = 0

    def run(self):
        rng, order, records = self.rng, count(), []
        arrivals = [(at, next(order), 0, 1) for at in self._starts()]
        heapq.heapify(arrivals)
        queue, prefilling, running, steps = deque(), [], [], []
        freezes, now, pace, held = deque(self.freezes), 0.0, 0.0, 0

        while arrivals or queue or prefilling or running:
            before = now
            if freezes and freezes[0][0] <= now:
                frozen = freezes.popleft()[1]
                now += frozen
                if len(running) >= 3:
                    self.pauses.append(frozen)
            horizon = now + (self.step if running and not self.blocking else 0)
            while arrivals and arrivals[0][0] <= horizon:
                queue.append(self._request(*heapq.heappop(arrivals)))
            paused, batch = 0, []
            while (
                queue and len(running) + len(prefilling) + len(batch) < self.slots and held < self.kv_tokens
            ):
                request = queue.popleft()
                held += request["input"]
                let_in = max(now, request["start"])
                factor = math.exp(self.drift * pace + rng.normal(0, self.noise))
                work = self.per_token * (request["input"] - request["cached"]) * factor
                request["first"] = let_in + work + self.base * factor
                self.waits.append(let_in - request["start"])
                batch.append(request)
                if self.blocking:
                    now, paused = now + work, paused + work
            if self.in_step and batch:
                now, paused = now + self.base, paused + self.base
            for request in batch:
                if self.in_step:
                    request["first"] = now + self.step
                heapq.heappush(prefilling, (request["first"], next(order), request))
            if paused > 2 * self.step and len(running) >= 3:
                self.pauses.append(paused)
                self.lost_ms += paused * len(running)
            while prefilling and prefilling[0][0] <= now:
                request = heapq.heappop(prefilling)[2]
                request["step"] = len(steps)
                last = len(steps) + math.ceil((request["output"] - 1) / self.accepted)
                heapq.heappush(running, (last, next(order), request))
            if running:
                now += (self.step + self.step_per_request * len(running)) * math.exp(self.drift * pace)
                steps.append(now)
            else:
                due = [heap[0][0] for heap in (arrivals, prefilling) if heap]
                now = max(now, min(due, default=now))
            kept = math.exp((before - now) / 2000)
            pace = kept * pace + math.sqrt(1 - kept**2) * rng.normal()
            while running and running[0][0] <= len(steps):
                request = heapq.heappop(running)[2]
                held -= request["input"]
                records.append(self._record(request, steps[request["step"] :]))
                again = now + 0.5 + self.think * rng.exponential()
                goes_on = request["turn"] < self.turns
                if again < self.duration and (self.users or goes_on):
                    said = request["input"] + request["output"]
                    history = (said, request["turn"] + 1) if goes_on else (0, 1)
                    heapq.heappush(arrivals, (again, next(order), *history))
        return records

    @property
    def _stage_ms(self):
        return self.duration / len(self.users or self.rates)

    def _starts(self):
        for stage, (before, users) in enumerate(zip((0, *self.users), self.users, strict=False)):
            yield from stage * self._stage_ms + np.linspace(0, self.ramp + 5, users - before)
        for stage, rate in enumerate(self.rates):
            number = self.rng.poisson(rate * self._stage_ms / 1000)
            yield from (stage + self.rng.random(number)) * self._stage_ms

    def _request(self, start, _, history, turn):
        rng = self.rng
        low, high = self.prompts[rng.integers(len(self.prompts))]
        cached = 0 if rng.random() < self.miss else history // 16 * 16
        self.missed_ms.append(self.per_token * (history - cached))
        lengths = {
            "input": history + int(rng.integers(low, high + 1)),
            "output": int(rng.integers(*self.outputs)),
        }
        return {"start": float(start), "turn": turn, "ideal": history, "cached": cached, **lengths}

    def _record(self, request, steps):
        times = np.repeat([request["first"], *steps], self.accepted)[self.accepted - 1 :][: request["output"]]
        times = np.maximum.accumulate(times + self.rng.exponential(0.05, len(times)))
        record = Record(
            status="ok",
            id="an id",
            url=self.url,
            start=START + request["start"] / 1000,
            elapsed=request["start"] / 1000,
            stage=int(request["start"] / self._stage_ms),
            turn=request["turn"],
            e2e_ms=float(times[-1] - request["start"]),
            input_tokens=request["input"],
            output_tokens=request["output"],
            cached_tokens=request["cached"],
            ideal_cached_tokens=request["ideal"],
        )
        return retimed(record, times - request["start"]) if self.streams else record


def token_times(record):
    """In ms from the record's start."""
    return record.ttft_ms + np.concatenate(([0], np.cumsum(record.gaps_ms)))


def retimed(record, times):
    record.ttft_ms, record.e2e_ms = float(times[0]), float(times[-1])
    record.tpot_ms = (record.e2e_ms - record.ttft_ms) / (len(times) - 1)
    record.gaps = pack_gaps(times / 1000)
    return record
