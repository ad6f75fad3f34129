"""The schedule's arithmetic, exactly, on a scripted clock."""

import heapq
import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from llm_users.simulator import engine, timing
from llm_users.simulator.inference import Inference
from llm_users.simulator.options import Options


class Scripted(Inference):
    def read(self):
        self.times, self.pings = [], []

    def token(self, index):
        self.times.append(round(engine.monotonic() * 1000))

    def finish(self):
        self.token(self.length - 1)

    def keep_alive(self):
        self.pings.append(engine.monotonic())

    def fail(self, status, message):
        raise AssertionError(message)


class Bench:
    """Stands in for the loop, the clock and the log."""

    def __init__(self, monkeypatch, **options):
        self.now, self.timers, self.order, self.outcomes = 0.0, [], itertools.count(), []
        for module in (engine, timing):
            monkeypatch.setattr(module, "monotonic", lambda: self.now)
        self.engine = engine.Engine(self, Options(ttft_ms=100, tpot_ms=20, **options), self)

    def call_at(self, due, timer):
        heapq.heappush(self.timers, (due, next(self.order), timer))

    def add(self, request, outcome, error, ended):
        self.outcomes.append(outcome)

    def submit(self, length, input_tokens=0, streams=True):
        connection = SimpleNamespace(wrote=0.0, broken=False, was_reset=False, one_write=nullcontext)
        request = Scripted(
            SimpleNamespace(connection=connection, arrived=self.now, headers={}), self.engine.options
        )
        request.length, request.input_tokens, request.streams = length, input_tokens, streams
        self.engine.submit(request)
        return request

    def run(self, until=1000.0):
        while self.timers and self.timers[0][0] <= until:
            due, _, timer = heapq.heappop(self.timers)
            self.now = max(self.now, due)
            if (again := timer()) is not None:
                self.call_at(again, timer)
        self.now = until


@pytest.fixture
def bench(monkeypatch):
    return lambda **options: Bench(monkeypatch, **options)


def test_prefill_and_gaps(bench):
    run = bench(prefill_ms_per_token=0.5)
    streamed, whole = run.submit(3, input_tokens=100), run.submit(3, input_tokens=100, streams=False)
    run.run()
    assert (streamed.times, whole.times) == ([150, 170, 190], [190])


def test_a_slot_goes_to_the_request_that_has_waited_longest(bench):
    run = bench(slots=2)
    requests = [run.submit(length) for length in (11, 1, 2, 1, 1)]
    run.run()
    assert [request.times[0] for request in requests] == [100, 100, 200, 320, 400]
    assert [request.open_requests for request in requests] == [1, 2, 3, 4, 5]


def test_a_pause_delays_only_what_was_due_in_it(bench):
    run = bench(slots=1)
    first, second = run.submit(3), run.submit(2)
    run.now = 0.2
    run.run()
    assert (first.times, second.times) == ([200, 200, 200], [240, 260])


def test_a_hang_up_gives_up_a_slot_or_a_place_in_the_queue(bench):
    run = bench(slots=1)
    running, waiting, last = run.submit(100), run.submit(100), run.submit(1)
    run.run(until=0.13)
    waiting.channel.on_hang_up()
    running.channel.on_hang_up()
    run.run()
    assert (running.times, waiting.times, last.times) == ([100, 120], [], [230])
    assert run.outcomes == ["cancelled", "cancelled", "ok"]


def test_a_long_wait_is_broken_by_keep_alives(bench):
    run = bench(slots=1)
    running, waiting = run.submit(2000), run.submit(2000)
    run.run()
    assert (running.pings, waiting.pings) == ([], [15, 30])


def test_faults_follow_their_shares_and_the_seed(bench):
    def faults(seed):
        run = bench(faults=(("cut", 0.1), ("stall", 0.3)), seed=seed)
        return [run.submit(2).fault for _ in range(2000)]

    drawn = faults(1)
    assert drawn == faults(1) != faults(2)
    assert 150 < drawn.count("cut") < 250 and 520 < drawn.count("stall") < 680


@pytest.mark.parametrize("streams", [True, False])
def test_decoding_slows_with_the_batch(bench, streams):
    run = bench(tpot_ms_per_request=5)
    short, long = run.submit(2), run.submit(4, streams=streams)
    run.run()
    assert short.times == [100, 125]
    assert long.times == ([100, 125, 145, 165] if streams else [165])


def test_a_blocking_prefill_holds_up_every_stream_and_the_next_prefill(bench):
    run = bench(blocking_prefill=True, prefill_ms_per_token=1)
    streamed, whole = run.submit(4), run.submit(4, streams=False)
    run.run(until=0.13)
    first, second = run.submit(2, input_tokens=300), run.submit(2, input_tokens=200)
    run.run()
    assert (streamed.times, whole.times) == ([100, 120, 640, 660], [660])
    assert (first.times, second.times) == ([530, 650], [730, 750])


def test_a_buffered_stream_leaves_all_at_once(bench):
    run = bench(faults=(("buffered", 1),))
    request = run.submit(3)
    run.run()
    assert (request.times, run.outcomes) == ([140, 140, 140], ["ok"])
