"""A run's states and its first replies, without I/O."""

import random

import pytest

from llm_users.datatypes.record import Record
from llm_users.errors import InputError
from llm_users.plugin.master.first_replies import FirstReplies
from llm_users.plugin.master.lifecycle import Ending, Lifecycle, State
from llm_users.plugin.master.workers import WorkerState
from llm_users.plugin.messages import Batch, Report

OPEN = [state for state in State if state not in (State.IDLE, State.WRITING, State.ENDED)]
CLOSING = [State.DRAINING, State.WRITING, State.ENDED]


def any_event(life, rng):
    progress = (rng.choice([0, 2, 2, 2]), rng.choice([0, 3]), rng.choice([None, 0, 5]), rng.random() < 0.1)
    events = [
        *[lambda: life.enter(rng.choice(OPEN))] * 6,
        lambda: life.enter(rng.choice(CLOSING)),
        lambda: life.observe(*progress),
        lambda: life.end(rng.choice([Ending.TIME, Ending.STOPPED, Ending.SHAPE])),
        lambda: life.stop(rng.choice([Ending.STOPPED, Ending.SIGNAL])),
        lambda: life.fail(InputError(str(rng.random()))),
    ]
    rng.choice(events)()


def test_in_any_order_of_events_a_run_only_moves_toward_its_end():
    for seed in range(1000):
        life, rng = Lifecycle(), random.Random(seed)
        for _ in range(25):
            before = vars(life).copy()
            any_event(life, rng)
            if before["ending"]:
                assert life.state is before["state"] or life.state in CLOSING, seed
                assert life.ending in (before["ending"], Ending.FAILED, Ending.NO_WORKERS), seed
            if before["state"] in (State.WRITING, State.ENDED):
                assert CLOSING.index(life.state) >= CLOSING.index(before["state"]), seed
                assert life.problem or life.interrupted == before["interrupted"], seed
            assert life.problem is (before["problem"] or life.problem), seed
            early = life.ending in (Ending.STOPPED, Ending.SIGNAL, Ending.NO_WORKERS, Ending.FAILED)
            assert life.result(False) == "interrupted" or not (early or life.cut_off), seed
            assert life.result(True) == "incomplete"


@pytest.mark.parametrize("state", OPEN)
@pytest.mark.parametrize("ending", [Ending.STOPPED, Ending.SIGNAL])
def test_stop_works_in_every_state_and_a_second_one_cuts_requests_off(state, ending):
    life = Lifecycle(state)
    life.stop(ending)
    assert (life.ending, life.cut_off, life.result(False)) == (ending, False, "interrupted")
    life.stop(ending)
    assert life.cut_off


def test_a_count_or_a_workload_ends_with_its_last_reply():
    life = Lifecycle(State.RUNNING)
    life.observe(workers=1, in_flight=1, requests_left=0, out_of_work=True)
    assert life.ending is None
    life.observe(workers=1, in_flight=0, requests_left=0, out_of_work=False)
    assert (life.ending, life.result(False)) == (Ending.REQUESTS, "complete")


def batch(*errors, target=None):
    records = [
        Record(status="failed" if error else "ok", error=error, message="No", start=10) for error in errors
    ]
    return Batch(records=records, targets=[target] * len(records))


@pytest.mark.parametrize(
    ("errors", "oldest_open", "loading"),
    [
        (["http_503"] * 3, None, True),
        (["http_503"] * 3, 10.9, True),
        (["http_503"] * 3, 10.0, False),
        (["http_503", None], None, False),
        (["http_503", "http_500"], None, False),
    ],
)
def test_503_means_loading_only_if_the_server_does_nothing_else(errors, oldest_open, loading):
    first = FirstReplies(known_ready=False)
    first.add(batch(*errors), tokens=0, now=10)
    first.decide(11, oldest_open)
    (stored,), uncounted = first.release(measured_from=600, at_end=False)
    assert (first.loading, uncounted) == (loading, len(errors) * loading)
    assert {record.warmup for record in stored.records} == {loading}


def test_a_target_that_refuses_everything_is_named_though_another_answers():
    first = FirstReplies(known_ready=True)
    first.add(batch(None, "http_401"), 0, 10)
    first.add(batch("http_401", target="ranker"), 0, 10)
    assert first.problem(is_final=False) is None
    assert "targets.ranker.api_key_env" in str(first.problem(is_final=True))


def test_stalls_that_adjoin_are_one():
    worker = WorkerState("a", "a", 0)
    for time, stalled in ((10, 0), (10.2, 0.15), (10.4, 0.2), (10.6, 0), (15, 4.4)):
        worker.note(Report(time=time, stalled=stalled), time)
    assert (worker.info.stalls, worker.info.stalled_s) == ([(10.05, 10.4), (10.6, 15)], 4.75)
