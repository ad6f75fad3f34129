"""A small model of a server and a tester, which plays a drawn workload. Times are seconds of the run."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from llm_users.datatypes.record import Record, pack_gaps
from llm_users.datatypes.run_info import Phase, UserTime, WorkerInfo
from tests.support.records import START, flow, run_of

NEVER = math.inf
SIZES = {"default": (400, 20), "chat": (400, 20), "long": (2000, 40), "rare": (100, 10)}
"""Each scenario's tokens, in and out."""


class Workload:
    """Large enough to judge, with bounds that an ordinary request meets with room to spare."""

    def __init__(self, rng):
        pick = rng.choice
        self.closed, self.streams = pick([True, False]), pick([True, True, False])
        self.shape = pick(["steady", "steady", "stages", "sweep"])
        self.weights = pick([{"default": 1}, {"chat": 0.6, "long": 0.35, "rare": 0.05}])
        self.turns, self.flows = pick([1, 1, 3]), pick([True, False, False])
        self.think = pick([0, 0, 0.5]) if self.closed or self.turns > 1 else 0
        self.warmup, self.drain, self.timeout = pick([0, 3]), pick([0, 0.5, 30]), pick([20, 600, 600])
        self.abandons, self.patience = pick([0, 0, 0, 0.3, 1]), pick([0.4, 1, 3] if self.streams else [2, 3])
        self.max_error_rate, self.has_large = pick([0, 0, 0.02, 0.05]), pick([True, False, False])
        self.gap, self.blemished = pick([0.01, 0.02]), pick([True, False])

        limits = {"ttft_ms": 700, "tpot_ms": 60, "e2e_ms": 2500} if self.streams else {"e2e_ms": 2500}
        if self.streams and self.abandons == 1 and self.patience < 3:
            del limits["e2e_ms"]  # Too few replies would end to judge it.
        self.form = pick(["none", "each", "percentile"])
        figures = [] if self.form == "none" else rng.sample(list(limits), min(pick([1, 1, 2]), len(limits)))
        self.limits = {figure: limits[figure] for figure in figures}
        self.allowance = pick([0.05, 0.1] if self.has_large or self.blemished else [0.01, 0.05, 0.1])
        can_own = "long" in self.weights and figures and self.allowance > 0.01
        self.own_slo = pick([None, "alone", "beside the run's"]) if can_own else None
        self.run_limits = {} if self.own_slo == "alone" else self.limits

        load = pick([1, 4, 12] if self.shape == "steady" else [4, 12])
        self.loads = [load] if self.shape == "steady" else rng.sample([load // 4, load, load], 3)
        if self.shape == "sweep":
            self.loads = [load // 4, load // 2, load]
        self.small_stage, self.crowd = self.loads.index(min(self.loads)), self.closed and self.loads[0] >= 4
        lengths = [0.6 if self.shape == "stages" and each < load else 1 for each in self.loads]
        pace = 1 / (0.15 + 25 * self.gap + self.think) if self.closed else 1
        requests = 600 if self.allowance == 0.01 else 400 if self.own_slo else pick([200, 300])
        unit = requests / pace / sum(a * b for a, b in zip(self.loads, lengths, strict=True))
        self.durations = [math.ceil(each * unit) for each in lengths]
        edges = list(accumulate(self.durations, initial=self.warmup))
        self.windows, self.end = list(pairwise(edges)), edges[-1]

    def at(self, share):
        """The time at which this share of the measured time has passed."""
        return self.warmup + share * (self.end - self.warmup)

    def stage_at(self, time):
        if self.shape == "steady" or time < self.warmup:
            return None
        return sum(time >= end for _, end in self.windows)

    def bounds(self, limits):
        percentile = f"p{100 - 100 * self.allowance:g}"
        return limits if self.form == "each" else {name: {percentile: ms} for name, ms in limits.items()}

    def settings(self, undrawn_scenario):
        key, steps = "users" if self.closed else "rate", zip(self.loads, self.durations, strict=True)
        load = {key: self.loads if self.shape == "sweep" else self.loads[0], "duration": self.durations[0]}
        if self.shape == "stages":
            load = {"stages": [{key: each, "duration": duration} for each, duration in steps]}
        scenarios = [
            {"name": name, "weight": weight, "input_tokens": SIZES[name][0], "output_tokens": SIZES[name][1]}
            | ({"slo": self.bounds(self.limits)} if self.own_slo and name == "long" else {})
            for name, weight in self.weights.items()
        ]
        if undrawn_scenario:
            scenarios.append({"name": "undrawn", "weight": 1e-6, "slo": {"e2e_ms": 2500}})
        workload = {"turns": self.turns, "think_time": self.think, "input_tokens": 400, "output_tokens": 20}
        workload["scenarios"] = scenarios if len(scenarios) > 1 else []
        workload["abandon"] = {"share": self.abandons, "after": self.patience} if self.abandons else None
        slo = {"max_error_rate": self.max_error_rate, "attainment": 1 - self.allowance}
        slo |= self.bounds(self.run_limits)
        load |= {"warmup": self.warmup, "drain": self.drain}
        target = {"target.stream": self.streams, "target.timeout": self.timeout, "target.stall_timeout": 600}
        return target | {"load": load, "workload": workload, "slo": slo}


@dataclass
class Reply:
    """What the server would do with a request, if it were given the time."""

    first: float
    gap: float
    tokens: int
    stops: float = NEVER
    """The time of the run from which it sends no more text."""
    pings: bool = False
    """It sends events without text for as long as it is open."""
    burst: bool = False
    """All of it comes at the end."""
    refusal: dict = field(default_factory=dict)
    marks: dict = field(default_factory=dict)
    """Like `refusal`, fields of the record. These are set if it succeeds."""

    def slow_down(self, workload, times):
        figure, ms = next(iter(workload.limits.items()))
        if figure == "ttft_ms":
            self.first = times * ms / 1000
        else:
            self.gap = times * ms / 1000 / (self.tokens - 1 if figure == "e2e_ms" else 1)


@dataclass
class Tester:
    """Its faults, as shares of the requests, of the measured time, or of a user's time."""

    lost: float = 0
    frozen: float = 0
    idle: float = 0
    late: float = 0
    lag: float = 0.05
    ramp_late: float = 0
    stuck_flows: int = 0
    undrawn_scenario: bool = False


class Play:
    """`harm(reply, record, user)` may change what the server does with the request of a blank record."""

    def __init__(self, rng, workload, tester, harm):
        self.rng, self.workload, self.tester, self.harm = rng, workload, tester, harm
        self.records, self.flows, self.user_time, self.held = [], [], [], []
        self.freeze = workload.at(0.3), workload.at(0.3 + tester.frozen)
        (self.play_users if workload.closed else self.play_rate)()

    def play_rate(self):
        w = self.workload
        for rate, (time, end) in zip([w.loads[0], *w.loads], [(0, w.warmup), *w.windows], strict=True):
            while (time := time + self.rng.expovariate(rate / w.turns)) < end:
                self.converse(time, w.end, None)

    def play_users(self):
        w = self.workload
        stages = [UserTime(stage=w.stage_at(begin), seconds=end - begin) for begin, end in w.windows]
        for user in range(max(w.loads)):
            planned = user / w.loads[0] if user < w.loads[0] else 0
            free = started = planned + (w.at(self.tester.ramp_late) if self.tester.ramp_late else 0)
            self.held = []
            for index, (begin, end) in enumerate(w.windows):
                if user >= w.loads[index]:
                    continue
                free, begin = max(free, begin if index else 0), max(begin, planned)
                while free < end:
                    free = self.converse(free, end, user)
                stages[index].planned_s += end - begin
                stages[index].unstarted_s += max(min(started, end) - begin, 0)
                for why, since, until in self.held:
                    held = Counter({why: min(until, end) - max(since, begin)})
                    stages[index].held_s = dict(Counter(stages[index].held_s) + (+held))
        self.user_time = stages

    def converse(self, time, last_start, user):
        """One conversation, which is also a flow. Returns the time at which its user is free."""
        w, begin, made = self.workload, time, []
        scenario = self.rng.choices(list(w.weights), list(w.weights.values()))[0]
        while len(made) < w.turns and time < last_start and not (made and made[-1].error):
            record, progress = self.request(time, scenario, len(made) + 1, user)
            made.append(record)
            time = ended = record.elapsed + record.e2e_ms / 1000
            if record.retry_after_s:
                time += record.retry_after_s
                self.held.append((record.error + " in the warm-up" * record.warmup, ended, time))
            time += w.think
        if w.flows and made:
            fields = {"stage": w.stage_at(begin), "warmup": begin < w.warmup}
            if record.error == "cut_off":
                progress = max(progress, begin if len(made) == 1 else record.elapsed - w.think)
                fields |= {"status": "cut_off", "silent_ms": (ended - progress) * 1000}
            elif record.status in ("failed", "dropped"):
                fields |= {"status": "failed", "error": record.error}
            self.flows.append(flow(begin, (ended - begin) * 1000, "session", **fields))
        return time

    def request(self, due, scenario, turn, user):
        """The record, and the time of its last token, or 0."""
        w, rng, tester = self.workload, self.rng, self.tester
        wait = self.freeze[1] - due if self.freeze[0] <= due < self.freeze[1] else 0
        if w.closed:
            wait += tester.idle / (1 - tester.idle) * (0.15 + 25 * w.gap + w.think)
            wait = min(wait, w.end - due - 1e-6)
        elif rng.random() < tester.late:
            wait += tester.lag
        start, lag = (due + wait, 0) if w.closed else (due, wait)
        prompt, tokens = SIZES[scenario]
        if w.has_large and len(self.records) % 200 == 150:
            prompt, tokens = rng.choice([(40_000, tokens), (prompt, 400)])
        record = Record(status="ok", start=START + start, elapsed=start, scenario=scenario, turn=turn)
        record.stage, record.warmup = w.stage_at(start), start < w.warmup
        record.input_tokens = record.prompt_tokens = prompt
        record.requested_tokens, record.idle_ms = tokens, (wait - lag) * 1000
        record.send_lag_ms = record.late_ms = lag * 1000
        record.touched = lag > 0.005
        first = (0.05 + prompt / 10_000) * rng.lognormvariate(0, 0.12)
        reply = Reply(first, w.gap * rng.lognormvariate(0, 0.08), tokens)
        self.harm(reply, record, user)
        progress = self.receive(reply, record, lag)
        record.measured_tokens = record.tokens_between(START + w.warmup, START + w.end)
        self.records.append(record)
        return record, progress

    def receive(self, reply, record, lag):
        w, start = self.workload, record.elapsed
        ends = {"cut_off": max(w.end + w.drain - start, lag), "timeout": lag + w.timeout}
        if self.rng.random() < w.abandons:
            ends["abandoned"] = lag + w.patience
        error = min(ends, key=ends.get)
        first = lag + reply.first
        last, until = first + reply.gap * (reply.tokens - 1), min(ends[error], reply.stops - start)
        whole, fields = reply.burst or not w.streams, {}
        if reply.refusal:
            fields, took, count = {"status": "failed", **reply.refusal}, lag + 0.1, 0
        elif last <= until:
            fields, took, count = {"finish_reason": "length", **reply.marks}, last, reply.tokens
        else:
            fields = {"status": "failed" if error == "timeout" else "cut_off", "error": error}
            took, count = ends[error], 0 if whole or until < first else 1 + int((until - first) / reply.gap)
        progress = first + reply.gap * (count - 1) if count else 0
        record.e2e_ms = took * 1000
        if count:
            record.output_tokens, record.counted_by = count, "events" if "error" in fields else "server"
        if count and w.streams:
            record.ttft_ms = (last if whole else first) * 1000
            record.gaps = pack_gaps([0, 0 if whole else reply.gap]) * (count - 1)
            record.tpot_ms = reply.gap * 1000 if count > 1 and not whole else None
            record.buffered, record.no_tpot = whole, "at_once" if whole else None
        if fields.get("status") == "cut_off":
            record.silent_ms = min(took - max(progress, lag), 0.02 if reply.pings else NEVER) * 1000
        for name, value in fields.items():
            setattr(record, name, value)
        return start + progress if count else 0

    def run(self):
        w, tester, frozen = self.workload, self.tester, self.freeze[1] - self.freeze[0]
        records = sorted(self.records, key=lambda record: record.elapsed + record.e2e_ms / 1000)
        missing = math.ceil(tester.lost * len(records))
        stalls = [(START + self.freeze[0], START + self.freeze[1])] if frozen else []
        worker = WorkerInfo(cpu_mean=0.2, lost=missing > 0, missing=missing, stalls=stalls, stalled_s=frozen)
        for begin in (w.at(index / 20) for index in range(round(tester.stuck_flows))):
            ms, stage = (w.end + w.drain - begin) * 1000, w.stage_at(begin)
            self.flows.append(flow(begin, ms, "lookup", status="cut_off", silent_ms=ms, stage=stage))
        key = "users" if w.closed else "rate"
        stages = [
            Phase(start=START + begin, end=START + end, stage=index, **{key: w.loads[index]})
            for index, (begin, end) in enumerate([] if w.shape == "steady" else w.windows)
        ]
        info = {"stages": stages, "workers": {"local": worker}, "user_time": self.user_time}
        info |= {"duration": w.end - w.warmup, "warmup": w.warmup, "flows": self.flows}
        info["status"] = "incomplete" if missing else "complete"
        return run_of(records[: len(records) - missing], w.settings(tester.undrawn_scenario), **info)
