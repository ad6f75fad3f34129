"""What a search does and says, against queueing models. Each reply of `fixed` takes 0.5 s."""

import pytest
from msgspec.structs import replace

from llm_users.datatypes.run_info import WorkerInfo
from llm_users.errors import Exit
from llm_users.metrics.answers.search import Search
from llm_users.metrics.answers.search.plan import Plan, plan_for
from llm_users.metrics.answers.search.planner import Pace, pace_of
from llm_users.metrics.checks import Kind
from tests.support.queues import Played, Queue
from tests.support.records import config_with, failure, record

USERS, EVEN = {"search.over": "users", "load.ramp": 0}, {"load.arrivals": "constant"}


def fixed(slots):
    return Queue(slots, 0.1, 0.4, 2, spread=0)


def searched(queue, *settings, seed=0, spoil=None, **slo):
    merged = {"search.step_duration": 3, "slo": slo} | {k: v for each in settings for k, v in each.items()}
    return Played(queue, merged, seed, spoil).search()


def failed(made, error="http_500"):
    return failure(made.elapsed, error, stage=made.stage)


@pytest.mark.parametrize("slots", [1, 7, 45])
def test_users_to_one_user(slots):
    result = searched(fixed(slots), USERS, {"search.step_duration": None}, ttft_ms=120)
    capacity, held = result.capacity, result.steps[result.best]
    assert (capacity.value, capacity.low, capacity.high) == (slots, slots, slots + 1)
    assert capacity.interval[0] <= slots <= capacity.interval[1] <= slots + 2
    assert (result.limit, result.exit_status) == ("server", Exit.OK)
    assert (held.purpose, held.value, held.passed) == ("hold", slots, True) and held.duration_s >= 60
    assert (result.limited_by.kind, result.limited_by.figure) == (Kind.ATTAINMENT, "ttft_ms")
    assert f"limited by the bound on TTFT: at {slots + 1} users" in result.verdict


@pytest.mark.parametrize("slots", [3, 13])
@pytest.mark.parametrize("slo", [{"ttft_ms": 150}, {"ttft_ms": 1e6}, {"e2e_ms": {"p90": 1e6}}])
def test_an_even_rate_comes_near_what_the_server_completes_however_loose_the_slo(slots, slo):
    result = searched(fixed(slots), EVEN, {"cost_per_hour": 3.6, "search.step_duration": 10}, **slo)
    assert 0.9 <= result.capacity.value / (2 * slots) <= 1 and result.limit == "server"
    assert result.cost.per_million_output_tokens == pytest.approx(500 / result.capacity.value, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("queue", [Queue(8, 0.1, 0.02, 20), Queue(256, 0.05, 0.01, 150, 0.0002)])
def test_with_no_bound_on_latency_a_rate_has_its_bend_where_the_queue_starts_to_grow(queue, seed):
    result = searched(queue, {"search.step_duration": None}, seed=seed)
    low, high = result.capacity.interval
    assert (result.limit, result.exit_status) == ("bend", Exit.OK)
    assert 0.8 * queue.most_per_s <= result.capacity.value <= low <= queue.most_per_s <= high
    assert result.verdict.startswith("The bend") and "SLO" not in result.verdict and "TTFT" in result.verdict


@pytest.mark.parametrize(
    ("queue", "least", "most"),
    [(Queue(8, 0.1, 0.02, 20), 8, 9), (fixed(1), 1, 1), (Queue(500, 0.02, 0.01, 20, 0.0005), 16, 25)],
)
def test_with_no_bound_on_latency_users_have_their_bend_where_throughput_levels_off(queue, least, most):
    """The last doubles its time for a token at 20 users."""
    result = searched(queue, {"search.over": "users"})
    assert result.limit == "bend" and least <= result.capacity.value <= most


@pytest.mark.parametrize("queue", [Queue(64, 0.01, 0.002, 20), Queue(8, 2, 0.5, 100)])
def test_the_first_replies_say_where_to_start_and_how_long_a_step_must_be(queue):
    played = Played(queue, {"slo.ttft_ms": 2000 * queue.prefill, "search.step_duration": 0.1, **EVEN})
    result = played.search()
    assert 0.5 < result.steps[0].value * queue.reply < 2 and result.limit == "server"
    assert 0.5 < result.capacity.value / queue.most_per_s < 1
    assert all(step.duration_s > 2 * queue.reply for step in result.steps if not step.ended_early)
    assert not any(step.requests.cut_off for step in result.steps if step.passed)


def test_it_takes_about_as_long_as_it_says():
    played = Played(Queue(16, 0.3, 0.1, 15), {"slo.ttft_ms": {"p95": 800}})
    played.search()
    said = int(played.said[0].rpartition("about ")[2].partition(" min")[0])
    assert 0.5 < played.now / 60 / said < 2


def test_the_pace_leaves_out_a_cold_first_reply_and_spans_a_conversation():
    records = [record(0, 30_000), *(record(30 + 2 * n, 820, turn=n % 3 + 1) for n in range(1, 10))]
    assert pace_of(records[:2], 33, True) is None and pace_of([], 100, True) is None
    assert pace_of(records, 50, True) == pytest.approx(Pace(1, 2, 6, True))
    assert not pace_of([failure(n) for n in range(6)], 1, True).answered
    calls = [record(n, 820, conversation=str(n // 2)) for n in range(12)]
    assert pace_of(calls, 12, True) == pytest.approx(Pace(1, 1, 2, True))
    assert not pace_of([], 11, False).answered


def test_it_goes_lower_than_it_began_unless_min_is_written():
    slo = {"ttft_ms": {"p90": 300}}
    result = searched(fixed(1), {"search.step_duration": 200}, **slo)
    assert result.limit == "server" and result.capacity.value < result.steps[0].value / 4
    result = searched(fixed(1), {"search.min": 1.5, "search.step_duration": 200}, **slo)
    assert (result.limit, result.capacity.value, result.exit_status) == ("min", None, Exit.FELL_SHORT)
    assert {step.value for step in result.steps} == {1.5} and "at 1.5 requests/s, the p90" in result.verdict


def test_a_growing_queue_does_not_pass_though_latencies_meet_the_slo():
    result = searched(fixed(10), EVEN, {"search.min": 24, "search.step_duration": 12}, ttft_ms=60_000)
    assert all(step.slo.met and not step.passed for step in result.steps)
    assert result.limit == "min" and "queue kept growing" in result.verdict


@pytest.mark.parametrize(("settings", "slo"), [(USERS, 150), (EVEN, 150), (EVEN, 1e6)])
def test_a_hopeless_step_ends_early_and_a_good_one_does_not(settings, slo):
    result = searched(fixed(10), settings, {"search.min": 9, "search.step_duration": 12}, ttft_ms=slo)
    first, worst = result.steps[0], max(result.steps, key=lambda step: step.value)
    assert (first.passed, first.ended_early, round(first.duration_s)) == (True, False, 12)
    assert (worst.passed, worst.ended_early) == (False, True) and worst.duration_s < 7


@pytest.mark.parametrize("slo", [{"ttft_ms": 150}, {}])
def test_max_binds_and_is_held(slo):
    result = searched(fixed(50), USERS, {"search.max": 5, "search.peak": 12}, **slo)
    assert [step.value for step in result.steps] == [1, 2, 4, 5, 5]
    assert (result.limit, result.capacity.high, result.exit_status) == ("max", None, Exit.OK)
    assert result.plan.replicas == 3 and result.limited_by is None


def test_a_load_that_fails_only_when_it_is_held_is_not_the_answer():
    played = Played(fixed(20), {**USERS, "slo.ttft_ms": 120, "search.step_duration": 3})

    def runs_hot(load, made):
        since = made.start - played.run.info.stages[-1].start if made.stage is not None else 0
        return replace(made, ttft_ms=400) if load > 15 and since > 9.5 else made

    played.spoil = runs_hot
    result = played.search()
    holds = [(step.value, step.passed) for step in result.steps if step.purpose == "hold"]
    assert holds[0][0] > 15 and not holds[0][1] and holds[-1] == (result.capacity.value, True)
    assert 10 <= result.capacity.value <= 15 < result.capacity.low


@pytest.mark.parametrize("users", [1, 4])
def test_one_stray_failure_does_not_end_the_climb(users):
    strays = []

    def once(load, made):
        if load == users and not strays:
            strays.append(made)
            return failed(made)
        return made

    result = searched(fixed(20), USERS, {"search.step_duration": 10}, spoil=once, ttft_ms=120)
    assert result.capacity.value == 20 and f"a step failed: at {users} user" in result.warnings[-1]


@pytest.mark.parametrize("seed", range(5))
def test_a_server_that_fails_at_any_load_gets_no_capacity_by_luck(seed):
    def spoil(_, made):
        return failed(made) if hash((seed, made.start)) % 50 == 0 else made

    result = searched(fixed(20), {"search.step_duration": None}, seed=seed, spoil=spoil, ttft_ms=500)
    assert (result.capacity.value, result.plan, result.exit_status) == (None, None, Exit.FELL_SHORT)


def test_a_server_that_answers_nothing_is_asked_only_twice():
    result = searched(fixed(20), spoil=lambda _, made: failed(made))
    assert len(result.steps) == 2 and result.limit == "min" and "100% of requests failed" in result.verdict


def test_refusals_are_a_limit_with_no_bound_on_latency():
    result = searched(
        fixed(50), USERS, spoil=lambda load, made: failed(made, "http_429") if load > 11 else made
    )
    assert (result.limit, result.capacity.value) == ("server", 11) and "the error rate" in result.verdict


def test_a_rare_scenario_is_not_hidden_by_the_rest():
    """Above 12 users, a tenth of the twentieth that is `rag` misses: 0.5% of all, which the SLO allows."""
    counts = iter(range(10**9))

    def spoil(load, made):
        count = next(counts)
        slow = load > 12 and count % 200 == 0
        return replace(made, scenario="chat" if count % 20 else "rag", ttft_ms=400 if slow else made.ttft_ms)

    mix = {"workload.scenarios": [{"name": "chat"}, {"name": "rag"}], "search.step_duration": 30}
    result = searched(fixed(30), USERS, mix, spoil=spoil, ttft_ms=120)
    assert result.capacity.value <= 12 and result.limited_by.name == "rag"


def test_a_server_that_dies_is_said_to_have():
    played = Played(fixed(10), {**USERS, "slo.ttft_ms": 120})
    played.spoil = lambda _, made: failed(made) if len(played.run.info.stages) > 5 else made
    result = played.search()
    assert result.limit == "min" and len(result.steps) <= 8
    assert "stopped serving at" in result.verdict and "after 8 users had no miss" in result.verdict


@pytest.mark.parametrize("ends", [{"search.max": 12.25}, {"search.max": 3.14159}, {"search.min": 19.996}])
def test_the_ends_of_the_range_are_tried_as_they_are_written(ends):
    result = Played(fixed(10), {"slo.ttft_ms": 150, "search.step_duration": 3, **ends}).search(steps=40)
    assert result.limit != "unfinished" and set(ends.values()) <= {step.value for step in result.steps}


def test_a_bend_below_min_is_not_put_at_min():
    result = searched(fixed(4), {"search.over": "users", "search.min": 16})
    assert result.capacity.interval[0] == 1 and "at or below search.min" in result.verdict


def late(made, ms):
    return replace(made, touched=True, late_ms=ms, late_first_ms=ms, late_last_ms=ms)


@pytest.mark.parametrize(("tester_limit", "limit", "value"), [(6, "tester", 6), (14, "server", 10)])
def test_the_tester_is_the_limit_only_if_it_fails_first(tester_limit, limit, value):
    def spoil(load, made):
        return replace(late(made, 50), ttft_ms=150) if load > tester_limit else made

    result = searched(fixed(10), USERS, {"search.step_duration": 10}, spoil=spoil, ttft_ms=120)
    assert (result.limit, result.capacity.value) == (limit, value)
    assert result.exit_status == (Exit.UNTRUSTED if limit == "tester" else Exit.OK)
    assert ("limit was the tester" in result.verdict) == (limit == "tester")


def test_lateness_that_cannot_change_a_step_does_not_end_the_search():
    result = searched(fixed(10), USERS, {"search.max": 8}, spoil=lambda _, made: late(made, 20), ttft_ms=150)
    assert not any(step.generator.trusted for step in result.steps)
    assert (result.limit, result.capacity.value, result.exit_status) == ("max", 8, Exit.OK)


def test_a_search_that_did_not_finish_confirms_nothing():
    assert Search(config_with({"search.over": "rate"})).result().limit == "unfinished"
    result = Played(fixed(10), {**USERS, "slo.ttft_ms": 120, "search.peak": 40}).search(steps=5)
    assert (result.limit, result.capacity.value, result.capacity.low, result.plan) == (
        "unfinished",
        None,
        8,
        None,
    )
    assert "So far, the capacity is between" in result.verdict


def test_the_hold_goes_on_until_its_percentiles_can_be_decided():
    result = searched(fixed(10), EVEN, {"search.min": 2, "search.max": 2}, ttft_ms={"p95": 800})
    climb, hold = result.steps
    assert climb.outcome.needs_samples and result.capacity.high is None
    assert hold.passed and 60 <= hold.requests.sent < 80


def test_a_figure_that_no_reply_has_does_not_hold_the_search():
    def unstreamed(_, made):
        return replace(made, ttft_ms=None, tpot_ms=None, gaps=b"")

    played = Played(fixed(10), {**USERS, "slo.tpot_ms": {"p95": 800}}, spoil=unstreamed)
    result = played.search()
    assert result.limit == "min" and "TPOT" in result.verdict and played.now < 600


@pytest.mark.parametrize(
    ("info", "status", "words"),
    [
        ({}, Exit.OK, "raise it to find the limit."),
        ({"other_failures": {"GET /search: 500": 2}}, Exit.FELL_SHORT, "(most often GET /search: 500)."),
        ({"workers": {"a": WorkerInfo(lost=True)}}, Exit.UNTRUSTED, "not to be trusted."),
    ],
)
def test_what_went_wrong_outside_the_steps_is_in_the_verdict_and_the_status(info, status, words):
    played = Played(fixed(1), {**USERS, "search.max": 1, "slo.ttft_ms": 500})
    for name, value in info.items():
        setattr(played.run.info, name, value)
    result = played.search()
    assert result.exit_status == status and result.verdict.endswith(words)


@pytest.mark.parametrize(
    ("peak", "capacity", "plan"),
    [
        (40, 7, Plan(40, 6, 0.05, 8, 8760)),
        (2.1, 0.7, Plan(2.1, 3, 0, 1.05, 4380)),
        (1, 4, Plan(1, 1, 3, None, 1460)),
    ],
)
def test_a_plan(peak, capacity, plan):
    assert plan_for(peak, capacity, 2) == plan and plan_for(peak, capacity, None).cost_per_month is None
