"""Queueing models whose true capacity is known, and a search that is played against one in no real time.

The models and their judge share nothing with the product. The records go through its tally.
"""

import heapq
import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from llm_users.datatypes.run_info import Phase
from llm_users.metrics.answers.search import Search
from llm_users.metrics.answers.search.planner import pace_of
from llm_users.metrics.tally import Tally
from tests.support.records import START, cut_off, record, run_of

_LOOKS = 4


@dataclass(frozen=True)
class Queue:
    """Times are seconds. A token takes `token + per_request * n` while n requests are running."""

    slots: int
    prefill: float
    token: float
    tokens: float
    per_request: float = 0.0
    spread: float = 0.5  # of the lognormal reply lengths, as a share of their mean

    @property
    def reply(self):
        return self.prefill + self.token * (self.tokens - 1)

    @property
    def most_per_s(self):
        return self.slots / (self.reply * (1 + self.per_request * self.slots / self.token))

    def _lengths(self, rng):
        sigma = math.sqrt(math.log1p(self.spread**2))
        while True:
            drawn = self.tokens * rng.lognormal(-(sigma**2) / 2, sigma, 256)
            yield from np.maximum(np.rint(drawn), 2).tolist()

    def _serve(self, due, lengths, again_until=0.0):
        """Until `again_until`, each reply is followed by a request."""
        rows, running, waiting, let_in = [], [], [], 0
        now = work = 0.0  # `work` counts the tokens that a request would have got, had it always run
        while due or running:
            step = self.token + self.per_request * len(running)
            ends = now + (running[0][0] - work) * step if running else math.inf
            arrives = bool(due) and due[0] < ends
            then = heapq.heappop(due) if arrives else ends
            now, work = then, work + (then - now) / step
            if arrives:
                waiting.append(now)
            else:
                _, start, began, tokens, size = heapq.heappop(running)
                first = began + (now - began) * (size - tokens + 1) / size
                rows.append((start, first - start, now - start, tokens))
                if now < again_until:
                    heapq.heappush(due, now)
            if let_in < len(waiting) and len(running) < self.slots:
                tokens = next(lengths)
                size = self.prefill / self.token + tokens - 1
                heapq.heappush(running, (work + size, waiting[let_in], now, tokens, size))
                let_in += 1
        return np.array(rows).reshape(-1, 4)

    def play(self, over, load, seconds, seed, ramp=1.0, arrivals="poisson"):
        """Rows of start, TTFT, e2e and tokens, from idle. With one seed, a shorter time begins the same."""
        times, sizes = (np.random.default_rng([*seed, each]) for each in range(2))
        if over == "users":
            return self._serve((np.arange(load) * ramp / load).tolist(), self._lengths(sizes), seconds)
        most = int(load * seconds * 1.5) + 50
        gaps = times.exponential(1 / load, most) if arrivals == "poisson" else np.full(most, 1 / load)
        starts = np.cumsum(gaps)
        return self._serve(starts[starts < seconds].tolist(), self._lengths(sizes))


def meets(slo, rows):
    _, ttft, e2e, tokens = rows.T
    figures = {"ttft_ms": ttft * 1000, "e2e_ms": e2e * 1000, "tpot_ms": (e2e - ttft) / (tokens - 1) * 1000}
    within = np.ones(len(rows), bool)
    for name, bound in slo.items():
        if not isinstance(bound, dict):
            within &= figures[name] <= bound
        elif any(np.percentile(figures[name], float(key[1:])) > each for key, each in bound.items()):
            return False
    return within.mean() >= 0.99


def true_capacity(queue, over, slo, requests=400_000):
    """The highest load at which a very long run meets the SLO."""
    users = over == "users"
    low, high = (1, 4 * queue.slots) if users else (queue.most_per_s / 10, queue.most_per_s)
    while high - low > 1 if users else high / low > 1.004:
        load = (low + high) // 2 if users else math.sqrt(low * high)
        rows = queue.play(over, load, requests / (queue.most_per_s if users else load), (0,), queue.reply)
        low, high = (load, high) if meets(slo, rows) else (low, load)
    return low


class Played:
    """Does for a search what the plugin does. `spoil(load, record)` gives what is recorded instead."""

    def __init__(self, queue, settings, seed=0, spoil=None):
        self.queue, self.seed, self.spoil = queue, seed, spoil or (lambda _, made: made)
        self.run = run_of([], {"search.over": "rate", **settings}, duration=None, status="incomplete")
        self.over, self.now = self.run.config.search.over, 0.0
        self.tally = Tally(self.run.config, self.run.info, clock=lambda: START + self.now)

    def _records(self, rows, load, began, stage):
        made = (
            record(began + start, ttft * 1000, (e2e - ttft) / (tokens - 1) * 1000, int(tokens), stage=stage)
            for start, ttft, e2e, tokens in rows.tolist()
        )
        return [self.spoil(load, each) for each in made]

    def _rows(self, load, *plan):
        return self.queue.play(self.over, load, *plan)

    def _add(self, records):
        self.run.records += records
        self.tally.add(records)

    def step(self, load, seconds, ramp, drain, is_over):
        stages, began, arrivals = self.run.info.stages, self.now, self.run.config.load.arrivals
        index = len(stages)
        stages.append(Phase(start=START + began, **{self.over: load}))

        @cache
        def rows_until(end):
            return self._rows(load, end, (self.seed, index), ramp, arrivals)

        seen = looks = 0
        while not (looks and is_over(self.tally.stage(index))):
            looks += 1
            lasted = seconds * looks / _LOOKS
            rows, self.now = rows_until(max(lasted, seconds)), began + lasted + 1e-4
            ended = int((rows[:, 0] + rows[:, 2] <= lasted).sum())
            self._add(self._records(rows[seen:ended], load, began, index))
            seen = ended
        stages[-1].end, rest = START + self.now, rows_until(lasted)[seen:]
        ends = rest[:, 0] + rest[:, 2]
        self.now = began + min(max(ends.tolist(), default=lasted), lasted + drain) + 0.3
        self._add(self._records(rest[ends <= lasted + drain], load, began, index))
        self._add(
            [cut_off(began + at, self.now, stage=index) for at in rest[ends > lasted + drain, 0].tolist()]
        )
        return self.tally.stage(index)

    def search(self, steps=math.inf):
        """What it said is in `said`."""
        search = Search(self.run.config)
        alone = self._records(self.queue.play("users", 1, 20 * self.queue.reply, (self.seed,)), 0, 0, None)
        paces = (
            pace_of(alone[: at + 1], last.elapsed + last.e2e_ms / 1000, True) for at, last in enumerate(alone)
        )
        self.said = [search.begin(next(filter(None, paces)))]
        while (planned := search.planned) and len(self.said) <= steps:
            stage = self.step(planned.load, planned.seconds, planned.ramp, planned.drain, search.is_over)
            self.said.append(search.observe(stage, self.tally.scenario_checks(stage.index)))
        self.run.info.status, self.run.info.measured_to = "complete", START + self.now
        return search.result(self.run.info)
