"""Broken servers that must not pass, and healthy ones that must."""

import numpy as np
import pytest

from llm_users.datatypes.record import pack_gaps
from llm_users.datatypes.run_info import Phase
from llm_users.errors import Exit
from llm_users.metrics.tally import Tally
from tests.support.records import (
    START,
    as_json,
    cut_off,
    exit_status,
    failure,
    flow,
    record,
    run_of,
    summarise,
    users,
    warned,
)

HEALTHY = [record(n / 10) for n in range(100)]


def test_streams_that_stall_for_good_are_hung_and_fail_the_run():
    stalled = [cut_off(n / 4, 40, 100, 3, scenario="default", url="http://a") for n in range(40)]
    run = run_of(HEALTHY + stalled, {"slo.ttft_ms": 500, "load.rate": 14})
    tally = run.tally()
    summary = as_json(tally.summary())
    assert (summary["requests"]["hung"], summary["requests"]["cut_off"]) == (40, 40)
    assert summary["error_rate"] == pytest.approx(40 / 140) == 1 - summary["slo"]["attainment"]
    assert (
        summary["scenarios"]["default"]["requests"]["hung"]
        == summary["urls"]["http://a"]["requests"]["hung"]
        == 40
    )
    assert exit_status(summary) == Exit.FELL_SHORT and "40 of 140 requests hung" in summary["verdict"]
    assert [tally.is_hung(each) for each in run.records] == [False] * 100 + [True] * 40


@pytest.mark.parametrize(
    ("usual", "cut", "hung"),
    [
        (record(), cut_off(1, 3.01), True),
        (record(), cut_off(1, 2.9), False),
        (record(ttft_ms=1000), cut_off(1, 10), False),
        (record(ttft_ms=1000), cut_off(1, 12), True),
        (record(ttft_ms=1000), cut_off(1, 4, 100, 3), True),
        (record(tpot_ms=400), cut_off(1, 4, 100, 3), False),
        (record(ttft_ms=None, e2e_ms=800), cut_off(1, 8), False),
        (record(ttft_ms=None, e2e_ms=800), cut_off(1, 10), True),
        (record(), cut_off(1, 30, 100, 3, silent_ms=15), True),
        (record(), cut_off(1, 30, 100, 3, silent_ms=15, requested_tokens=1000), False),
        (record(), cut_off(1, 30, error="abandoned"), True),
        (record(), cut_off(1, 30, input_tokens=5000), False),
        (record(ttft_ms=None, e2e_ms=800), cut_off(1, 30, requested_tokens=500), False),
        (record(), cut_off(1, 30, requested_tokens=500), True),
        (record(), cut_off(1, 30, e2e_ms=None, silent_ms=29_000), True),
        (record(input_tokens=5000, cached_tokens=4950), cut_off(1, 30, input_tokens=5000), False),
        (record(), cut_off(1, 30, scenario="other"), False),
        (record(), cut_off(1, 30, stage=1), False),
    ],
)
def test_a_silence_is_held_against_the_same_wait_of_like_successes(usual, cut, hung):
    assert summarise([cut, *[usual] * 20])["requests"]["hung"] == hung


def test_what_an_interrupt_cut_is_not_hung_but_what_an_earlier_step_left_is():
    summary = summarise([*HEALTHY, cut_off(1, 5), cut_off(1, 12)], status="interrupted")
    assert summary["requests"]["hung"] == 1


@pytest.mark.parametrize(
    "stuck",
    [cut_off(0, 40), failure(error="timeout", e2e_ms=9000), record(ttft_ms=11_000)],
    ids=["cut off", "timed out", "answered in the drain"],
)
def test_users_that_hung_during_the_warm_up_do_not_leave_a_lighter_run_to_pass(stuck):
    stuck.warmup = True
    summary = summarise([*HEALTHY, *[stuck] * 7], warmup=1, user_time=[users(8)])
    assert exit_status(summary) == Exit.FELL_SHORT and "requests of the warm-up hung" in summary["verdict"]


def closed_loop(users, frozen=(), *, ttft=lambda n: 0.05, seconds=20, streams=True):
    """Replies of 20 tokens, from a server that does nothing during each of the `frozen` spans."""

    def thawed(times):
        for begin, end in frozen:
            times = np.where(times > begin, times + end - begin, times)
        return times

    records = []
    for user in range(users):
        at = user * 0.03
        while thawed(at) < seconds:
            ideal = at + ttft(len(records)) + np.arange(20) * 0.01
            start, times, at = float(thawed(at)), thawed(ideal), ideal[-1]
            fields = {"e2e_ms": float(times[-1] - start) * 1000, "gaps": pack_gaps(times) * streams}
            records.append(
                record(start, float(times[0] - start) * 1000 if streams else None, 10, 20, **fields)
            )
    return records


@pytest.mark.parametrize(
    ("users", "frozen", "streams"),
    [
        (8, [(5, 15)], True),
        (8, [(5, 15)], False),
        (1, [(5.1, 15.1)], True),
        (8, [(2, 7), (12, 17)], True),
        (4, [(0, 10)], True),
    ],
)
def test_a_server_that_is_frozen_for_half_of_the_run(users, frozen, streams):
    slo = {"e2e_ms": 1000, "attainment": 0.95}
    summary = summarise(closed_loop(users, frozen, streams=streams), {"slo": slo}, duration=20)
    assert summary["slo"]["attainment"] > 0.95
    assert summary["silence"]["total_s"] == pytest.approx(10, abs=0.1)
    assert summary["silence"]["longest_s"] == pytest.approx(frozen[0][1] - frozen[0][0], abs=0.1)
    assert exit_status(summary) == Exit.FELL_SHORT and "sent nothing for 10" in summary["verdict"]


@pytest.mark.parametrize(
    "records",
    [
        closed_loop(1, ttft=lambda n: 3, seconds=60),
        closed_loop(8, ttft=lambda n: 6, seconds=60, streams=False),
        closed_loop(1, ttft=lambda n: 3 if n % 20 == 0 else 0.05, seconds=60),
        [record(at) for at in range(0, 60, 7)],
        [*closed_loop(2, seconds=60), record(5, gaps=pack_gaps([0, 30]), e2e_ms=30_100)],
        [record(at, gaps=pack_gaps([0, 0.02, 9]), e2e_ms=9100, late_gaps=(1,)) for at in range(0, 60, 10)],
        [record(at, e2e_ms=5000) for at in range(0, 60, 5)],
        [*(record(n / 4, 20) for n in range(200)), record(50, 4000, input_tokens=10_000)],
        [*(record(n / 4, None, e2e_ms=90) for n in range(200)), record(50, None, None, 500, e2e_ms=4000)],
    ],
    ids=[
        "slow prefill",
        "lockstep",
        "some long prompts",
        "idle",
        "one stream",
        "our pause",
        "unsent tokens",
        "long prompt",
        "long reply",
    ],
)
def test_slow_or_idle_is_not_silent(records):
    summary = summarise(records, duration=60)
    assert (summary["silence"]["total_s"], exit_status(summary)) == (0, Exit.OK)


def test_a_silence_that_is_short_for_the_run_still_fails_its_stage():
    records = closed_loop(4, [(1, 4)], seconds=100)
    for each in records:
        each.stage = int(each.elapsed > 10)
    stages = [Phase(start=START, end=START + 10, users=4), Phase(start=START + 10, users=4)]
    summary = summarise(records, {"slo.attainment": 0.95}, duration=100, stages=stages)
    assert [each["slo"]["met"] for each in (summary, *summary["stages"])] == [True, False, True]
    assert exit_status(summary) == 1 and "at 4 users, it sent nothing for 3.0" in summary["verdict"]


def test_a_silence_is_still_found_after_days_of_sparse_requests():
    run = run_of([], duration=None)
    tally = Tally(run.config, run.info)
    tally.add([record(n * 10, 2500, output_tokens=2) for n in range(21_000)] + [record(210_000, 100_000)])
    assert tally.summary().silence.total_s == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize(
    ("bound", "made", "words"),
    [
        (
            "tpot_ms",
            record(ttft_ms=None, e2e_ms=2, no_tpot="not_streamed"),
            "TPOT could not be measured for 70 of 70",
        ),
        ("tpot_ms", record(tpot_ms=None, no_tpot="one_event"), "because the reply came in one event"),
        ("tpot_ms", record(3, 3000, 0.01, buffered=True), "held back and came at once"),
        ("ttft_ms", record(ttft_ms=None, e2e_ms=2), "TTFT could not be measured"),
        ("itl_ms", record(tpot_ms=None), "ITL could not be measured"),
        ("first_answer_ms", record(ttft_ms=1, tpot_ms=1), "no answer was streamed"),
    ],
)
@pytest.mark.parametrize("limit", [50, {"p95": 50}])
def test_a_bound_that_could_not_be_measured_is_not_met(bound, made, words, limit):
    summary = summarise([made] * 70, {"slo": {bound: limit}})
    assert (summary["slo"]["unjudged"], summary["slo"]["met"], exit_status(summary)) == (70, False, 1)
    assert words in summary["verdict"]
    assert summary["slo"]["goodput_per_s"] == (0 if limit == 50 else 7)


@pytest.mark.parametrize(("unjudged", "met"), [(5, True), (6, False)])
@pytest.mark.parametrize("slo", [{"tpot_ms": 50, "attainment": 0.95}, {"tpot_ms": {"p94.5": 50}}])
def test_unjudged_requests_matter_only_if_they_could_turn_the_verdict(unjudged, met, slo):
    records = HEALTHY[unjudged:] + [record(tpot_ms=None)] * unjudged
    assert summarise(records, {"slo": slo})["slo"]["met"] is met


def test_requests_without_output_neither_miss_nor_dilute_a_bound_on_tokens():
    embedded = [record(ttft_ms=None, output_tokens=None, e2e_ms=900, items=4)] * 900
    slo = summarise(HEALTHY + embedded, {"slo.ttft_ms": 200})["slo"]
    assert (slo["met"], slo["unjudged"], slo["judged"]) == (True, 0, 100)
    assert not summarise([*HEALTHY, *embedded, *[record(ttft_ms=300)] * 3], {"slo.ttft_ms": 200})["slo"][
        "met"
    ]


def test_a_scenario_whose_every_request_was_cut_off_has_not_met_its_own_slo():
    scenarios = [{"name": "default"}, {"name": "long", "slo": {"tpot_ms": 50}}]
    summary = summarise([*HEALTHY, cut_off(1, 40, scenario="long")], {"workload.scenarios": scenarios})
    assert exit_status(summary) == 1 and "none of the long requests finished" in summary["verdict"]


@pytest.mark.parametrize(
    ("quick", "others", "met", "words"),
    [
        (96, [record(ttft_ms=900)] * 4, True, "The SLO was met"),
        (94, [record(ttft_ms=900)] * 6, False, "the p95 TTFT of requests was 900 ms (800 ms allowed)"),
        (94, [cut_off(1, 9, 100, 3)] * 6, True, "The SLO was met"),
        (94, [cut_off(1, 2, 900, 3)] * 6, False, "was 900 ms"),
        (94, [cut_off(1, 2, error="abandoned")] * 6, False, "falls among those that never ended"),
        (94, [failure(error="timeout", e2e_ms=700)] * 6, True, "The SLO was met"),
        (94, [failure(error="timeout", e2e_ms=900)] * 6, False, "falls among those that never ended"),
        (94, [cut_off(1, 2)] * 6, False, "falls among those that never ended"),
        (94, [cut_off(1, 1.5)] * 6, True, "The SLO was met"),
        (59, [], None, "undecided, with 59 of the 60 samples"),
        (19, [record(ttft_ms=900)], None, "undecided"),
        (10, [record(ttft_ms=900)] * 5, False, "was 900 ms"),
    ],
)
def test_percentile_bounds(quick, others, met, words):
    summary = summarise(HEALTHY[:quick] + others, {"slo": {"ttft_ms": {"p95": 800}, "max_error_rate": 1}})
    assert summary["slo"]["percentiles"][0]["met"] is met and words in summary["verdict"]
    assert exit_status(summary) == (0 if met else 1)
    assert summary["slo"]["good"] == summary["requests"]["ok"]


def test_itl_is_bounded_for_each_request_or_by_percentile():
    records = HEALTHY[:95] + [record(gaps=pack_gaps([0, 0.02, 0.3]))] * 5
    assert summarise(records, {"slo.itl_ms": 100})["slo"]["misses"]["itl_ms"] == 5
    assert summarise(records, {"slo.itl_ms": {"p99": 100}})["slo"]["met"]
    assert not summarise(records, {"slo.itl_ms": {"p99.5": 100}})["slo"]["met"]


def test_a_scenarios_percentiles_are_its_own():
    scenarios = [{"name": "default"}, {"name": "batch", "slo": {"ttft_ms": {"p90": 5000}}}]
    settings = {"slo.ttft_ms": {"p90": 200}, "workload.scenarios": scenarios}
    summary = summarise(HEALTHY + [record(ttft_ms=1500, scenario="batch")] * 50, settings)
    found = [(each["scenario"], each["value"], each["met"]) for each in summary["slo"]["percentiles"]]
    assert found == [(None, 100, True), ("batch", 1500, True)]


@pytest.mark.parametrize("staged", [False, True])
def test_a_server_that_completes_half_of_what_it_is_sent(staged):
    records = [record(n / 20, 10 + n * 50, 10, stage=0 if staged else None) for n in range(200)]
    stages = [Phase(start=START, end=START + 10, rate=20)] * staged
    summary = summarise(records, {"load.rate": 20, "slo.e2e_ms": 60_000}, stages=stages)
    for group in (summary, *summary["stages"]):
        assert (
            group["throughput"]["requests_per_s"]
            == group["slo"]["goodput_per_s"]
            == pytest.approx(9.99, abs=0.02)
        )
    assert "The queue kept growing at 20 requests/s: the server completed only about 10" in summary["verdict"]


def test_users_that_stopped_are_not_in_the_load():
    summary = summarise(HEALTHY, {"load.users": 10}, users_stopped=[START + 0.1] * 9)
    assert summary["load"] == "1 of 10 users" and warned(summary, "9 users stopped")
    assert summarise(HEALTHY, {"load.users": 10}, users_stopped=[START + 9.9] * 10)["load"] == "10 users"


def test_the_verdict_names_the_failures_of_a_locustfiles_own_calls():
    summary = summarise(HEALTHY, other_failures={"GET /search: 500": 3})
    assert exit_status(summary) == 1 and "failed 3 times (most often GET /search: 500)" in summary["verdict"]


def test_the_commonest_messages_of_an_error_are_kept():
    records = [failure(message="hiccup"), *(failure(message=f"odd {'x' * n}") for n in range(80))]
    records += [failure(message=f"out of memory in request cmpl-{n}a") for n in range(30)]
    error = summarise(records)["errors"]["http_500"]
    assert error["messages"][0] == {"message": "out of memory in request cmpl-0a", "count": 30}
    assert (error["count"], error["example"]) == (111, error["messages"][0]["message"])


@pytest.mark.parametrize(
    ("slo", "flows", "words"),
    [
        ({"flow_ms": 600}, [flow()] * 10, "The SLO was met"),
        (
            {"flow_ms": 600},
            [*[flow()] * 500, flow(flow_ms=700, name="rare")],
            "0% of rare flows succeeded within",
        ),
        ({"flow_ms": 600}, [flow(), flow(flow_ms=700, status="cut_off")], "50% of rag flows"),
        ({"flow_ms": {"p50": 400}}, [flow()] * 10, "the p50 flow time of rag flows was 500 ms"),
        ({"flow_ms": 600}, [flow(warmup=True)], "no flow was timed"),
        ({}, [flow(), flow(status="failed", error="http_500")], "50% of rag flows failed"),
        ({}, [flow(), flow(flow_ms=30_000, status="cut_off")], "50% of rag flows hung"),
        ({}, [flow(status="cut_off", silent_ms=500)], "none of the rag flows finished"),
        ({"ttft_ms": 500}, [flow(), flow(flow_ms=30_000, status="cut_off", silent_ms=20)], "The SLO was met"),
    ],
)
def test_flows(slo, flows, words):
    summary = summarise(HEALTHY, {"slo": slo}, flows=flows)
    assert words in summary["verdict"] and exit_status(summary) == (words != "The SLO was met")


def test_a_pass_says_so_when_many_requests_never_ended():
    summary = summarise(HEALTHY[:5] + [cut_off(9, 10, 100, 45)] * 95, {"slo.ttft_ms": 500})
    assert summary["verdict"].endswith("The drain cut off 95 of the 100 requests.")


@pytest.mark.parametrize(
    ("cut", "hung", "words"),
    [
        (cut_off(1, 40, 100, 3, scenario="b"), 1, "1 of 101 requests hung"),
        (cut_off(1, 40, scenario="b"), 0, "none of the b requests finished or was still giving text"),
        (cut_off(1, 40, 100, 3, scenario="b", silent_ms=20), 0, "none of the b requests finished"),
        (cut_off(1, 2, scenario="b", error="abandoned"), 0, "none of the b requests finished"),
    ],
)
def test_a_scenario_that_gets_nowhere_does_not_pass(cut, hung, words):
    summary = summarise([*HEALTHY, cut])
    assert (summary["requests"]["hung"], exit_status(summary)) == (hung, 1) and words in summary["verdict"]


@pytest.mark.parametrize(
    ("slo", "status"),
    [
        ({}, 0),
        ({"ttft_ms": 200, "tpot_ms": 30}, 0),
        ({"ttft_ms": {"p90": 200}, "itl_ms": {"p99": 30}}, 0),
        ({"e2e_ms": 5000}, 1),
    ],
)
def test_replies_that_were_all_abandoned_are_judged_by_what_was_measured(slo, status):
    records = [cut_off(n / 20, n / 20 + 1, 100, 45, error="abandoned") for n in range(199)]
    slow = cut_off(1, 2, 900, 5, error="abandoned", requested_tokens=45)
    assert exit_status(summarise([*records, slow], {"slo": slo})) == status


@pytest.mark.parametrize("bound", [50, {"p50": 50}])
@pytest.mark.parametrize(("error", "status"), [("cut_off", 1), ("abandoned", 0)])
def test_what_the_drain_ended_before_its_first_token_is_unjudged_for_tpot(bound, error, status):
    summary = summarise(HEALTHY[:11] + [cut_off(9, 10, error=error)] * 37, {"slo.tpot_ms": bound})
    assert (exit_status(summary), summary["slo"]["unjudged"]) == (status, 37 * status)
    assert ("cut off before their first token" in summary["verdict"]) == bool(status)


def test_a_scenario_with_an_slo_of_its_own_that_was_never_drawn_is_undecided():
    scenarios = [{"name": "default"}, {"name": "rare", "slo": {"ttft_ms": 500}}]
    summary = summarise(HEALTHY, {"workload.scenarios": scenarios, "slo.ttft_ms": 500})
    assert (exit_status(summary), summary["slo"]["undecided"]) == (1, True) and "rare" in summary["verdict"]


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(("slow", "status"), [(2, 0), (8, 1)])
def test_a_scenario_fails_the_run_or_a_step_where_its_own_requests_prove_a_miss(slow, status, staged):
    stage = 0 if staged else None
    records = [record(n / 20, stage=stage) for n in range(200)]
    records += [record(n, 900 if n < slow else 100, scenario="rare", stage=stage) for n in range(10)]
    stages = [Phase(start=START, end=START + 10, users=2)] * staged
    summary = run_of(records, {"slo.ttft_ms": {"p90": 500}}, stages=stages).summary()
    assert summary.slo.percentiles[0].met
    assert [each.outcome.status for each in (summary, *summary.stages)] == [status] * (1 + staged)
    assert ("p90 TTFT of rare requests" in summary.verdict) == bool(status)


@pytest.mark.parametrize(
    ("records", "slo", "words"),
    [
        ([record(doubts=("refused",)), record(no_text=True)] * 5, {}, "were refused or filtered"),
        ([record(no_text=True)] * 99 + [record()], {}, None),
        (HEALTHY + [record(no_text=True, scenario="b")] * 10, {}, "all 10 b requests held no text"),
        (HEALTHY + [record(no_text=True, scenario="b")] * 2, {}, None),
        ([record(calls=1, broken_calls=1)] * 10 + [record(calls=1, cut_calls=1)], {}, "bad_tool_call"),
        ([record(calls=1, broken_calls=1)] * 9 + [record(calls=1, cut_calls=1)] * 9, {}, None),
        ([record(calls=1, broken_calls=1)] * 50 + [record(calls=1)], {}, None),
        (HEALTHY + [record(calls=1, broken_calls=1)] * 10, {"max_error_rate": 0.2}, None),
        ([*HEALTHY, failure(error="crosstalk")], {"max_error_rate": 0.5}, "crosstalk"),
    ],
)
def test_replies_that_are_all_of_no_use_fail_the_run_and_some_do_not(records, slo, words):
    summary = summarise(records, {"slo": slo})
    assert exit_status(summary) == bool(words) and (words or "succeeded") in summary["verdict"]


def test_a_run_is_labelled_by_what_it_held_and_by_the_models_that_answered():
    records = [record(n / 10, output_tokens=12, requested_tokens=150, model="ab"[n % 2]) for n in range(100)]
    summary = summarise(records, {"load.users": 20}, user_time=[users(4, reached=7)])
    assert summary["load"] == "7 of 20 users with replies of 12 of the 150 tokens asked"
    assert (exit_status(summary), summary["models"]) == (0, {"a": 50, "b": 50})
    assert summary["verdict"].endswith(
        f"The load was {summary['load']}; the replies came from a (50), b (50)."
    )


def unstreamed(start, end):
    return record(start, None, None, 64, e2e_ms=(end - start) * 1000)


@pytest.mark.parametrize(
    ("records", "seconds", "rate"),
    [
        ([unstreamed(n / 20, n // 5 / 2 + 0.5 + n % 5 / 20) for n in range(200)], 10, 10),
        ([unstreamed(at, at + 8.3) for at in (0, 8.3) for _ in range(8)], 15, 8 / 8.3),
        ([unstreamed(0, 8.3)] * 8, 5, 8 / 8.3),
        ([unstreamed(max(n - 63, 0) / 2, (n + 1) / 2) for n in range(84)], 10, 2),
    ],
    ids=["twice the capacity", "waves", "all end in the drain", "64 users on one slot"],
)
def test_the_throughput_of_replies_that_are_not_streamed(records, seconds, rate):
    throughput = summarise(records, {"target.stream": False}, duration=seconds)["throughput"]
    assert throughput["requests_per_s"] == pytest.approx(rate, rel=0.015)
    assert throughput["output_tokens_per_s"] == pytest.approx(64 * throughput["requests_per_s"], rel=1e-4)
    assert throughput["input_tokens_per_s"] == pytest.approx(50 * throughput["requests_per_s"], rel=1e-4)


def test_a_failure_among_replies_that_were_abandoned_in_mid_text_is_one_of_many():
    records = [cut_off(n / 20, n / 20 + 1, 100, 45, error="abandoned") for n in range(199)]
    assert exit_status(summarise([*records, failure()], {"slo.max_error_rate": 0.01})) == 0


@pytest.mark.parametrize(("input_tokens", "hung"), [(40_000, 0), (50, 1)])
def test_a_flow_that_waits_for_a_large_request_has_not_hung(input_tokens, hung):
    waiting = flow(4, 6000, status="cut_off", silent_ms=6000)
    records = [*HEALTHY, cut_off(4, 10, input_tokens=input_tokens)]
    assert summarise(records, flows=[flow(), waiting])["flows"]["rag"]["hung"] == hung


@pytest.mark.parametrize(("count", "status"), [(2, 0), (3, 1)])
def test_a_scenario_that_gets_nowhere_in_one_stage_takes_three_requests(count, status):
    records = [record(n / 5, stage=n // 50, scenario="ab"[n < 5]) for n in range(100)]
    stages = [Phase(start=START + at, end=START + at + 10, users=2) for at in (0, 10)]
    stuck = [cut_off(19, 20, stage=1, scenario="b")] * count
    assert exit_status(summarise(records + stuck, duration=20, stages=stages)) == status


def test_one_late_read_in_a_small_stage_does_not_make_the_run_untrusted():
    late = record(1, 900, stage=0, touched=True, late_ms=800, late_first_ms=800, late_last_ms=800)
    records = [
        late,
        *(record(n, stage=0) for n in range(9)),
        *(record(10 + n / 100, stage=1) for n in range(990)),
    ]
    stages = [Phase(start=START + at, end=START + at + 10, rate=rate) for at, rate in ((0, 1), (10, 99))]
    summary = summarise(records, {"slo.ttft_ms": 500}, duration=20, stages=stages)
    assert (exit_status(summary), summary["stages"][0]["generator"]["trusted"]) == (0, False)


@pytest.mark.parametrize(
    "stream",
    [
        cut_off(1, 2.5, 100, 2, error="abandoned", requested_tokens=20),
        cut_off(1, 15, 4000, 1, requested_tokens=20),
        cut_off(1, 9.08, 100, 400, requested_tokens=20),
    ],
    ids=["frozen after two tokens", "one late token", "far beyond its limit"],
)
def test_a_stream_that_is_not_shown_to_be_hung_is_not_therefore_giving_text(stream):
    assert exit_status(summarise([stream] * 8, {"slo.ttft_ms": 5000})) == 1


def test_a_reply_that_never_ends_has_hung():
    assert summarise([*HEALTHY, cut_off(1, 9.08, 100, 400, requested_tokens=10)])["requests"]["hung"] == 1


def test_a_pass_names_the_requests_that_gave_up_before_any_text():
    summary = summarise(HEALTHY + [cut_off(1, 2, error="abandoned")] * 100, {"slo.tpot_ms": 50})
    assert summary["verdict"].endswith("100 of the 200 requests were abandoned before any text came.")


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [(2050, 2050, 1), (8000, 2050, 0), (2050, 8000, 0)],
    ids=["cut", "cached", "swapped"],
)
def test_a_shared_prefix_excuses_a_low_count_only_if_it_was_once_counted_in_full(first, second, status):
    def prompt(counted, repeated, **fields):
        return record(
            prompt_tokens=8000, input_tokens=counted, ideal_cached_tokens=int(counted * repeated), **fields
        )

    summary = summarise([prompt(first, 0, warmup=True), prompt(second, 0.75), *[prompt(2050, 0.75)] * 9])
    assert (exit_status(summary), "prompt_cut" in summary["verdict"]) == (status, bool(status))
