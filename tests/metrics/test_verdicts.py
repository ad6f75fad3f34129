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
        (record(), cut_off(1, 30, 100, 3, silent_ms=15), False),
        (record(), cut_off(1, 30, error="abandoned"), False),
        (record(), cut_off(1, 30, scenario="other"), False),
        (record(), cut_off(1, 30, stage=1), False),
    ],
)
def test_a_silence_is_held_against_the_same_wait_of_like_successes(usual, cut, hung):
    assert summarise([cut, *[usual] * 20])["requests"]["hung"] == hung


def test_what_an_interrupt_cut_is_not_hung_but_what_an_earlier_step_left_is():
    summary = summarise([*HEALTHY, cut_off(1, 5), cut_off(1, 12)], status="interrupted")
    assert summary["requests"]["hung"] == 1


def test_users_that_hung_during_the_warm_up_do_not_leave_a_lighter_run_to_pass():
    summary = summarise([*HEALTHY, *[cut_off(0, 40, warmup=True)] * 7])
    assert exit_status(summary) == Exit.FELL_SHORT and "7 warm-up requests hung" in summary["verdict"]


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
    ],
    ids=["slow prefill", "lockstep", "some long prompts", "idle", "one stream", "our pause", "unsent tokens"],
)
def test_slow_or_idle_is_not_silent(records):
    summary = summarise(records, duration=60)
    assert (summary["silence"]["total_s"], exit_status(summary)) == (0, Exit.OK)


def test_a_short_silence_is_only_a_warning_and_its_stage_is_judged_alone():
    records = closed_loop(4, [(1, 4)], seconds=100)
    for each in records:
        each.stage = int(each.elapsed > 10)
    stages = [Phase(start=START, end=START + 10, users=4), Phase(start=START + 10, users=4)]
    summary = summarise(records, {"slo.attainment": 0.95}, duration=100, stages=stages)
    assert [each["slo"]["met"] for each in (summary, *summary["stages"])] == [True, False, True]
    assert warned(summary, "sent nothing for 3.0") and "Taken alone" in summary["verdict"]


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
    assert exit_status(summary) == 1 and "no long requests ended in time" in summary["verdict"]


@pytest.mark.parametrize(
    ("quick", "others", "met", "words"),
    [
        (96, [record(ttft_ms=900)] * 4, True, "The SLO was met"),
        (94, [record(ttft_ms=900)] * 6, False, "the p95 TTFT of requests was 900 ms (800 ms allowed)"),
        (94, [cut_off(1, 40, 100, 3)] * 6, False, "falls among those that never ended"),
        (94, [failure(error="timeout")] * 6, False, "falls among those that never ended"),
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
    assert summary["load"] == "1.1 users on average (9 of 10 stopped early)" and warned(
        summary, "9 users stopped"
    )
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
    ],
)
def test_flows(slo, flows, words):
    summary = summarise(HEALTHY, {"slo": slo}, flows=flows)
    assert words in summary["verdict"] and exit_status(summary) == (words != "The SLO was met")


def test_a_pass_says_so_when_many_requests_never_ended():
    summary = summarise(HEALTHY[:5] + [cut_off(9, 10, 100, 45)] * 95, {"slo.ttft_ms": 500})
    assert summary["verdict"].endswith("But 95 of the 100 requests were cut off before they ended.")


@pytest.mark.parametrize(
    ("cut", "status", "words"),
    [
        (cut_off(1, 40, 100, 3, scenario="b"), 1, "1 stream stalled in a scenario or stage with no success"),
        (cut_off(1, 40, scenario="b"), 0, "No request of the scenario b succeeded."),
    ],
)
def test_a_scenario_without_a_success_is_not_hung_and_not_overlooked(cut, status, words):
    summary = summarise([*HEALTHY, cut])
    assert (summary["requests"]["hung"], exit_status(summary)) == (0, status) and words in summary["verdict"]
