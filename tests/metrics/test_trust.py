import pytest

from llm_users.datatypes.record import pack_gaps
from llm_users.datatypes.run_info import Phase, WorkerInfo
from llm_users.errors import Exit
from llm_users.reports.exports.markdown import summary_markdown
from llm_users.reports.folder import upgrade
from tests.support.records import START, exit_status, failure, record, run_of, summarise, users, warned

BUSY = {"local": WorkerInfo(cpu_mean=0.11, cpu_max=0.2, cpu_wait=0.15)}


def late(ms, ttft_ms=100, where="late_first_ms", **fields):
    return record(ttft_ms=ttft_ms + ms, touched=True, late_ms=ms, **{where: ms}, **fields)


@pytest.mark.parametrize(
    ("records", "moved"),
    [
        ([late(800)] * 16, "TPOT"),
        ([late(800, where="send_lag_ms")], "TTFT by 800 ms"),
        (next(upgrade.records([[record(ttft_ms=900, touched=True, late_ms=800)] * 16])), "TPOT"),
        ([record(tpot_ms=30, touched=True, late_ms=90, late_last_ms=90)], "by 10 ms"),
        ([record()] * 98 + [late(400)] * 2, "the mean TTFT by 8"),
        ([record()] * 88 + [late(20)] * 12, "the p90 TTFT by 20 ms"),
        ([record()] * 95 + [late(20)] * 5, None),
        ([late(30, 1000)] * 100, None),
        ([late(4.9, 10)] * 100, None),
    ],
)
def test_trust_is_lost_where_lateness_moves_the_mean_p50_or_p90(records, moved):
    summary = summarise(records)
    assert (summary["generator"]["trusted"], exit_status(summary)) == ((False, 3) if moved else (True, 0))
    assert moved in summary["generator"]["message"] if moved else warned(summary, "more than 5 ms late")


@pytest.mark.parametrize(
    ("slo", "status"),
    [
        ({}, Exit.UNTRUSTED),
        ({"ttft_ms": 300}, Exit.OK),
        ({"ttft_ms": {"p90": 300}}, Exit.OK),
        ({"ttft_ms": 70}, Exit.UNTRUSTED),
        ({"ttft_ms": {"p90": 70}}, Exit.UNTRUSTED),
        ({"ttft_ms": 50}, Exit.FELL_SHORT),
        ({"tpot_ms": 21}, Exit.UNTRUSTED),
        ({"tpot_ms": 25}, Exit.OK),
    ],
)
def test_status_3_only_where_lateness_could_change_the_verdict(slo, status):
    summary = summarise([record(ttft_ms=60)] * 80 + [late(30, 60)] * 20, {"slo": slo}, workers=BUSY)
    assert (summary["generator"]["trusted"], exit_status(summary)) == (False, status)
    said = summary["verdict"] if status == Exit.UNTRUSTED else summary["warnings"][0]
    assert "machine was busy" in said and "--processes" not in summary["generator"]["message"]


def test_allow_untrusted_makes_it_a_warning_and_a_miss_still_fails():
    assert exit_status(summarise([late(800)], allow_untrusted=True)) == Exit.OK
    summary = summarise([late(800)], {"slo.ttft_ms": 500}, allow_untrusted=True)
    assert exit_status(summary) == Exit.FELL_SHORT and warned(summary, "not to be trusted")


def test_the_verdict_of_an_untrusted_run_gives_its_failures_too():
    verdict = summarise([late(800)] * 78 + [failure()] * 22)["verdict"]
    assert "not to be trusted. 22% of requests failed, most often with http_500." in verdict


def test_a_miss_that_a_few_late_requests_made_says_so():
    summary = summarise([record()] * 97 + [late(50)] * 3, {"slo.ttft_ms": 120})
    assert exit_status(summary) == Exit.FELL_SHORT and warned(summary, "may have been missed only for that")


def test_a_full_process_is_told_how_many_it_needs_and_what_was_late():
    full = {name: WorkerInfo(cpu_mean=0.99, cpu_max=1) for name in "ab"}
    summary = summarise([late(50, where="send_lag_ms")] * 30 + [failure()], workers=full)
    assert exit_status(summary) == Exit.UNTRUSTED
    assert "sends were late, as its process was full" in summary["verdict"]
    assert "at least 5 processes" in summary["generator"]["message"]


def test_gaps_that_a_pause_of_ours_explains_are_left_out_of_itl_and_counted():
    paused = record(gaps=pack_gaps([0, 0.02, 0.22, 0.22, 0.24]), late_gaps=(1, 2, 99))
    summary = summarise([record(), paused, record()], {"slo.itl_ms": 30})
    itl = summary["metrics"]["itl_ms"]
    assert (itl["count"], itl["min"], itl["max"], summary["generator"]["late_gaps"]) == (20, 20, 20, 2)
    assert summary["slo"]["met"] and warned(summary, "ITL leaves out 2 gaps")


def test_a_tester_that_is_frozen_between_first_and_last_tokens_is_untrusted():
    records = [record(late_gaps=(2, 3, 4, 5))] * 20
    summary = summarise(records, workers={"local": WorkerInfo(cpu_mean=0.04, cpu_max=0.1, cpu_wait=0.07)})
    assert (exit_status(summary), summary["generator"]["cause"]) == (Exit.UNTRUSTED, "paused")
    assert exit_status(summarise(records, {"slo.ttft_ms": 500})) == Exit.OK


@pytest.mark.parametrize(
    ("seconds", "idle_ms", "info", "status"),
    [
        (100, 6, {}, 3),
        (100, 4.9, {}, 0),
        (100, 4.9, {"user_time": [users(1, 100, unstarted_s=5.1)]}, 3),
        (10, 9, {}, 0),
        (10, 11, {}, 3),
        (100, 0, {"workers": {"local": WorkerInfo(stalled_s=5.1, stalls=[(START, START + 5.1)])}}, 3),
        (
            100,
            0,
            {"workers": {"a": WorkerInfo(stalled_s=9, stalls=[(START, START + 9)]), "b": WorkerInfo()}},
            0,
        ),
        (100, 0, {"user_time": [users(1, 100, http_429=5.1)]}, 1),
        (100, 0, {"user_time": [users(1, 100, http_429=4.9)]}, 0),
        (100, 0, {"user_time": [users(1, 100, unstarted_s=2, http_429=4)]}, 1),
        (100, 0, {"user_time": [users(1, 100, unstarted_s=4, http_429=2)]}, 3),
        (100, 6, {"user_time": [users(1, 100, http_429=50)]}, 3),
    ],
)
def test_95_percent_of_the_load_must_be_applied_and_one_second_may_be_lost(seconds, idle_ms, info, status):
    records = [record(n / 10, 50, output_tokens=1, idle_ms=idle_ms) for n in range(10 * seconds)]
    summary = summarise(
        records, {"slo.e2e_ms": 5000}, duration=seconds, **{"user_time": [users(1, seconds)], **info}
    )
    assert exit_status(summary) == status


@pytest.mark.parametrize(("cpu", "status"), [(0.5, 0), (0.95, 3)])
def test_brief_waits_count_where_the_process_is_full(cpu, status):
    records = [record(n / 100, 6, output_tokens=1, idle_ms=4) for n in range(1000)]
    summary = summarise(records, user_time=[users(1)], workers={"local": WorkerInfo(cpu_mean=cpu, cpu_max=1)})
    assert (exit_status(summary), summary["generator"]["applied_share"]) == (status, 0.6 if status else 1)


def test_a_loss_within_the_allowance_is_a_warning():
    summary = summarise([record()], duration=100, user_time=[users(1, 100, http_429=4)])
    assert warned(summary, "Only 96% of the planned load was applied")


@pytest.mark.parametrize("stalls", [[(START + 2, START + 6.1)], []])
@pytest.mark.parametrize(("last", "trusted"), [(7200, True), (20, False)])
def test_a_stall_is_held_against_the_runs_real_length(stalls, last, trusted):
    workers = {"local": WorkerInfo(stalled_s=4.1, stalls=stalls)}
    summary = summarise([record(), record(last)], duration=None, workers=workers)
    assert summary["generator"]["trusted"] is trusted


def test_a_stall_is_held_against_its_own_step_alone():
    stages = [Phase(start=START + at, end=START + at + 30, users=1) for at in (0, 30)]
    workers = {"local": WorkerInfo(stalled_s=4.1, stalls=[(START + 2, START + 6.1)])}
    summary = summarise([record(stage=0), record(31, stage=1)], duration=60, stages=stages, workers=workers)
    assert [stage["generator"]["trusted"] for stage in summary["stages"]] == [False, True]
    assert exit_status(summary) == Exit.UNTRUSTED


def test_a_stage_that_alone_makes_the_run_untrusted_says_what_the_tester_lost():
    stages = [Phase(start=START + begin, end=START + end, users=1) for begin, end in ((0, 10), (10, 200))]
    workers = {"local": WorkerInfo(stalled_s=4, stalls=[(START + 2, START + 6)])}
    summary = summarise([record(stage=0), record(31, stage=1)], duration=200, stages=stages, workers=workers)
    assert (exit_status(summary), summary["generator"]["trusted"]) == (Exit.UNTRUSTED, True)
    assert warned(summary, "At 1 user: A process sent nothing for 4 s")


@pytest.mark.parametrize(
    ("records", "info"),
    [([failure(error="tester_out_of_ports")], {}), ([], {"status": "incomplete"}), ([], {"deserted": True})],
)
def test_a_load_that_was_not_delivered_cannot_pass_however_wide_the_slo(records, info):
    summary = summarise([record(), *records], {"slo.ttft_ms": 9000}, **info)
    assert (summary["error_rate"], summary["generator"]["trusted"]) == (0, False)
    assert exit_status(summary) == Exit.UNTRUSTED


def test_one_late_request_of_a_low_rate_is_not_a_tenth_of_the_load():
    records = [late(400 * (at == 0), where="send_lag_ms", at=at) for at in range(0, 100, 10)]
    assert summarise(records, {"load.rate": 0.1, "slo.ttft_ms": 900}, duration=100)["generator"]["delivered"]


def test_a_rate_that_the_tester_fell_behind_was_not_delivered_whatever_the_bounds():
    records = [late(n * 50, where="send_lag_ms", at=n / 10) for n in range(100)]
    summary = summarise(records, {"load.rate": 10, "slo.tpot_ms": 50})
    assert (
        exit_status(summary) == Exit.UNTRUSTED
        and "well after they were due" in summary["generator"]["message"]
    )


@pytest.mark.parametrize(("bound", "met"), [(500, True), (15, False)])
@pytest.mark.parametrize("figure", ["tpot_ms", "itl_ms"])
def test_a_figure_that_a_late_read_hid_is_good_if_it_cannot_have_been_over_the_bound(figure, bound, met):
    hidden = late(40, tpot_ms=None, gaps=bytes(18), e2e_ms=140, late_gaps=tuple(range(9)))
    summary = summarise([record(tpot_ms=5)] * 40 + [hidden] * 2, {"slo": {figure: bound}})
    assert (summary["slo"]["met"], summary["slo"]["unjudged"]) == (met, 0 if met else 2)
    assert met or all(words in summary["verdict"] for words in ("lack of evidence", "tester's pauses"))


@pytest.mark.parametrize("on_time", [0, 4000], ids=["the run is untrusted", "only those stages are"])
def test_a_tester_that_is_late_in_several_stages_of_a_sweep_is_described_once(on_time):
    stages = [Phase(start=START + 10 * at, end=START + 10 * at + 10, users=at + 1) for at in range(4)]
    records = [late(100, at=10 * stage + 8, stage=stage) for stage in (1, 2, 3)] * 10
    records += [record(8, stage=0)] * on_time
    settings = {"load": {"users": [1, 2, 3, 4], "duration": 10}, "slo.ttft_ms": 150}
    said = summary_markdown(run_of(records, settings, duration=40, stages=stages).summary())
    assert said.count("more than 5 ms late") == 1
    assert ("It also fell behind at 3 users, 4 users." in said) == bool(on_time)
