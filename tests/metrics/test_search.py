"""Searches against a model: `slots` requests are served at once, each in 0.5 s, and the rest queue."""

import heapq
import random

import msgspec
import pytest

from llm_users.datatypes.run_info import Phase, UserTime, WorkerInfo
from llm_users.errors import Exit, InputError
from llm_users.metrics.answers.search import Search
from llm_users.metrics.tally import Tally
from tests.support.records import START, as_json, config_with, failure, record, run_of

PREFILL, SERVICE = 0.1, 0.5


def requests_of(window, seconds, slots, poisson):
    """The start and the wait of each request, by first come, first served."""
    free = [0.0] * slots
    due = [user / window.users for user in range(window.users)] if window.users else [0.0]
    while (at := heapq.heappop(due)) < seconds:
        served = max(at, free[0])
        heapq.heapreplace(free, served + SERVICE)
        gap = None if window.users else poisson.expovariate(window.rate) if poisson else 1 / window.rate
        heapq.heappush(due, served + SERVICE if window.users else at + gap)
        yield at, served - at


def search_model(slots, plan, slo, *, poisson=None, drain=30, streams=True, spoil=None, looks=3):
    plan = {"min": 1, "max": 1000, "step_duration": 12, **plan}
    run = run_of([], {"search": plan, "slo": slo, "cost_per_hour": 3.6}, duration=None, status="incomplete")
    now, seconds = START, plan["step_duration"]
    tally, search = Tally(run.config, run.info, clock=lambda: now), Search(run.config)
    while (load := search.next_load()) is not None:
        index, window = len(run.info.stages), Phase(start=now, **{plan["over"]: load})
        run.info.stages.append(window)
        waiting = []
        for at, wait in requests_of(window, seconds, slots, poisson):
            ttft = (wait + PREFILL) * 1000
            made = record(now - START + at, ttft, (SERVICE - PREFILL) * 1000, 2, stage=index)
            if not streams:
                made = msgspec.structs.replace(made, ttft_ms=None, tpot_ms=None, gaps=b"")
            waiting.append(spoil(load, made) if spoil else made)
        for look in range(1, looks + 1):
            now = window.start + seconds * look / looks
            tally.add([each for each in waiting if each.start + each.e2e_ms / 1000 <= now])
            waiting = [each for each in waiting if each.start + each.e2e_ms / 1000 > now]
            if look < looks and search.hopeless(tally.stage(index)):
                break
        window.end, now = now, now + drain
        tally.add([cut_off(each, now) for each in waiting if each.start < window.end])
        search.observe(tally.stage(index))
    return as_json(search.result()), search.result().exit_status


def cut_off(made, now):
    if made.start + made.e2e_ms / 1000 <= now:
        return made
    fields = {"status": "cut_off", "stage": made.stage, "e2e_ms": (now - made.start) * 1000}
    return failure(made.elapsed, "cut_off", **fields)


@pytest.mark.parametrize("slots", [1, 7, 45])
def test_users_to_one_user(slots):
    result, status = search_model(slots, {"over": "users"}, {"ttft_ms": 102})
    assert result["capacity"] == {"over": "users", "value": slots, "low": slots, "high": slots + 1}
    assert (result["limit"], status) == ("server", Exit.OK)


@pytest.mark.parametrize("slots", [3, 8, 13])
@pytest.mark.parametrize(
    ("slo", "options"),
    [({"ttft_ms": 150}, {}), ({"ttft_ms": 1e6}, {"drain": 1}), ({"e2e_ms": 1e6}, {"streams": False})],
)
def test_rate_within_five_percent_however_loose_the_slo(slots, slo, options):
    result, _ = search_model(slots, {"over": "rate"}, slo, **options)
    capacity = result["capacity"]
    assert capacity["value"] == pytest.approx(slots / SERVICE, rel=0.05)
    assert capacity["high"] <= capacity["low"] * 1.05
    assert result["cost"]["per_million_output_tokens"] == pytest.approx(
        1000 / (2 * capacity["value"]), rel=0.1
    )


@pytest.mark.parametrize("seed", range(8))
def test_rate_with_poisson_arrivals(seed):
    plan = {"over": "rate", "min": 2, "step_duration": 30}
    result, _ = search_model(10, plan, {"ttft_ms": 1e6}, poisson=random.Random(seed))
    assert result["capacity"]["value"] == pytest.approx(20, rel=0.05)


def test_a_growing_queue_does_not_pass_though_latencies_meet_the_slo():
    result, status = search_model(10, {"over": "rate", "min": 22}, {"ttft_ms": 60_000})
    (step,) = result["steps"]
    assert step["slo"]["met"] and step["queue"]["growth"] == pytest.approx(0.1, rel=0.1)
    assert (result["limit"], result["capacity"]["value"], status) == ("min", None, Exit.FELL_SHORT)
    assert "search.min" in result["verdict"] and "queue kept growing" in result["verdict"]


@pytest.mark.parametrize(("over", "slo"), [("users", 150), ("rate", 150), ("rate", 1e6)])
def test_a_hopeless_step_ends_early_and_a_good_one_does_not(over, slo):
    result, _ = search_model(10, {"over": over, "min": 9}, {"ttft_ms": slo}, looks=12)
    first, worst = result["steps"][0], max(result["steps"], key=lambda step: step["value"])
    assert (first["passed"], first["ended_early"], first["duration_s"]) == (True, False, 12)
    assert (worst["passed"], worst["ended_early"]) == (False, True) and worst["duration_s"] <= 6


def test_it_says_when_the_limit_was_max():
    result, status = search_model(50, {"over": "users", "max": 5}, {"ttft_ms": 150})
    assert [step["value"] for step in result["steps"]] == [1, 2, 4, 5]
    assert (result["limit"], result["capacity"]["high"], status) == ("max", None, Exit.OK)


@pytest.mark.parametrize(("tester_limit", "limit", "value"), [(6, "tester", 6), (14, "server", 10)])
def test_the_tester_is_the_limit_only_if_it_fails_first(tester_limit, limit, value):
    def spoil(load, made):
        return (
            msgspec.structs.replace(
                made, touched=True, late_ms=50, late_first_ms=50, late_last_ms=50, ttft_ms=150
            )
            if load > tester_limit
            else made
        )

    result, status = search_model(10, {"over": "users"}, {"ttft_ms": 102}, spoil=spoil)
    assert (result["limit"], result["capacity"]["value"]) == (limit, value)
    assert status == (Exit.UNTRUSTED if limit == "tester" else Exit.OK)


def test_a_search_needs_its_section_and_says_when_it_did_not_finish():
    with pytest.raises(InputError, match="`search` section"):
        Search(config_with())
    assert Search(config_with({"search.over": "rate"})).result().limit == "unfinished"


def test_lateness_that_cannot_change_a_step_does_not_end_the_search():
    def spoil(load, made):
        return msgspec.structs.replace(made, touched=True, late_ms=20, late_first_ms=20, late_last_ms=20)

    result, status = search_model(10, {"over": "users", "max": 8}, {"ttft_ms": 150}, spoil=spoil)
    assert not any(step["generator"]["trusted"] for step in result["steps"])
    assert (result["limit"], result["capacity"]["value"], status) == ("max", 8, Exit.OK)


def step_that_goes_on(made, slo):
    """How long a step of 5 s at 2 requests a second lasts, and how it ends."""
    plan = {"over": "rate", "min": 2, "step_duration": 5}
    run = run_of([], {"search": plan, "slo": slo}, duration=None, status="incomplete")
    run.info.stages.append(Phase(start=START, rate=2))
    second = 0
    tally, search = Tally(run.config, run.info, clock=lambda: START + second), Search(run.config)
    while second < 5 or search.needs_more(tally.stage(0)):
        tally.add([each for at in (second, second + 0.5) if (each := made(at))])
        second += 1
    return second, search.observe(tally.stage(0))


@pytest.mark.parametrize(
    ("made", "seconds", "finding"),
    [
        (lambda at: record(at, stage=0), 30, "passed"),
        (lambda at: record(at, 900, stage=0), 5, "the p95 TTFT of requests was 900 ms"),
        (lambda at: record(at, stage=0) if at < 8 else None, 13, "undecided, with 16 of the 60 samples"),
        (lambda at: None, 10, "no request was completed"),
    ],
)
def test_a_step_goes_on_until_its_percentiles_can_be_decided(made, seconds, finding):
    lasted, found = step_that_goes_on(made, {"ttft_ms": {"p95": 800}})
    assert lasted == seconds and finding in found


def test_a_search_on_a_percentile():
    result, _ = search_model(7, {"over": "users", "min": 3}, {"ttft_ms": {"p90": 102}})
    assert result["capacity"]["value"] == 7 and "the p90 TTFT" in result["verdict"]


@pytest.mark.parametrize(
    ("info", "status", "words"),
    [
        ({}, Exit.OK, "raise it to find the limit."),
        ({"other_failures": {"GET /search: 500": 2}}, Exit.FELL_SHORT, "(most often GET /search: 500)."),
        ({"workers": {"a": WorkerInfo(lost=True)}}, Exit.UNTRUSTED, "not to be trusted."),
    ],
)
def test_what_went_wrong_outside_the_steps_is_in_the_verdict_and_the_status(info, status, words):
    plan = {"search": {"over": "users", "min": 1, "max": 1}, "slo.ttft_ms": 500}
    run = run_of([record(stage=0)], plan, stages=[Phase(start=START, end=START + 10, users=1)], **info)
    search = Search(run.config)
    search.observe(run.tally().stage(0))
    result = search.result(run.info)
    assert result.exit_status == status and result.verdict.endswith(words)


def test_a_step_whose_ramp_did_not_finish_gives_the_users_that_it_held():
    plan = {"over": "users", "min": 16, "max": 16}
    stage, time = Phase(start=START, end=START + 10, users=16), UserTime(stage=0, reached=7)
    run = run_of(
        [record(n / 10, stage=0) for n in range(100)], {"search": plan}, stages=[stage], user_time=[time]
    )
    search = Search(run.config)
    search.observe(run.tally().stage(0))
    assert search.result().capacity.value == 7 and "7 of 16 users" in search.result().verdict
