import os
from functools import cache
from itertools import pairwise

import msgspec
import pytest

from llm_users.errors import Exit, InputError
from llm_users.metrics.answers.compare import compare
from llm_users.metrics.answers.differences import Result
from llm_users.reports.folder import upgrade
from llm_users.reports.text import comparisons
from tests.support.records import as_json, cut_off, failure, flow, record, run_of, synthetic_run, users

PAIRS = int(os.environ.get("PAIRS", "40"))
"""docs/slo.md quotes the counts for 200."""


def result_of(run):
    return Result("run", run.summary(), run.config)


@cache
def result(seed, **options):
    return result_of(synthetic_run(seed=seed, **{"rate": 5, "output_tokens": 2, **options}))


def compared(base, new, **options):
    comparison = compare(
        base if type(base) is list else [base], new if type(new) is list else [new], **options
    )
    return as_json(comparison)


def verdicts(comparison):
    return {figure["name"]: figure["verdict"] for figure in comparison["figures"]}


def test_false_alarms_and_power_on_correlated_runs():
    alarms = caught = 0
    for pair in range(PAIRS):
        base = result(pair)
        alarms += compared(base, result(pair + 1))["result"] == "worse"
        caught += compared(base, result(1000 + pair, slowdown=1.15))["result"] == "worse"
    print(f"{alarms} false alarms and {caught} slowdowns caught, in {PAIRS} pairs each")
    assert alarms <= 0.05 * PAIRS
    assert caught >= 0.9 * PAIRS


@pytest.mark.parametrize(
    ("slowdown", "tolerance", "outcome", "status"),
    [
        (1, 0.05, "same", 0),
        (1.03, 0.08, "same", 0),
        (1.15, 0.05, "worse", 1),
        (1.15, 0.25, "same", 0),
        (0.8, 0.05, "better", 0),
    ],
)
def test_verdicts(slowdown, tolerance, outcome, status):
    steady = {"drift": 0, "rate": 50, "duration": 100}
    comparison = compared(
        result(1, **steady), result(1, slowdown=slowdown, **steady), tolerance=tolerance, strict=True
    )
    assert (comparison["result"], comparison["exit_status"], comparison["warnings"]) == (outcome, status, [])
    first = comparison["figures"][0]
    assert first["low"] < slowdown - 1 < first["high"]


def test_too_little_data_passes_with_a_warning_unless_strict():
    base, new = result(1, duration=1), result(2, duration=1, slowdown=1.3)
    comparison = compared(base, new)
    assert (comparison["result"], comparison["exit_status"]) == ("too little data", Exit.OK)
    assert "Too little data for TTFT p50" in comparison["warnings"][-1]
    assert compared(base, new, strict=True)["exit_status"] == Exit.FELL_SHORT


def test_repeats_show_the_noise_between_runs():
    def runs(*paces):
        return [result(seed, slowdown=pace, drift=0) for seed, pace in enumerate(paces)]

    assert compared(runs(1), runs(1.15))["result"] == "worse"
    assert compared(runs(0.8, 1, 1.25), runs(0.92, 1.15, 1.44))["result"] == "too little data"
    assert compared(runs(0.99, 1, 1.01), runs(1.14, 1.15, 1.16))["result"] == "worse"


def test_a_change_within_the_testers_precision_is_none():
    def steady(ttft):
        return result_of(run_of([record(at / 10, ttft) for at in range(100)]))

    assert verdicts(compared(steady(2), steady(2.8)))["ttft_ms.p50"] == "same"
    assert verdicts(compared(steady(2), steady(3.2)))["ttft_ms.p50"] == "worse"


def test_more_errors_are_a_regression():
    assert verdicts(compared(result(1), result(1, failures=0.1)))["error_rate"] == "worse"
    assert verdicts(compared(result(1, failures=0.1), result(1)))["error_rate"] == "better"
    assert verdicts(compared(result(1, failures=0.1), result(2, failures=0.1)))["error_rate"] != "worse"


@pytest.mark.parametrize("count", [2, 100])
def test_a_new_run_in_which_everything_failed_is_worse(count):
    broken = result_of(run_of([failure(at / 10) for at in range(count)]))
    assert compared(result(1), broken)["exit_status"] == Exit.FELL_SHORT
    assert compared(broken, broken)["result"] == "too little data"


def test_an_empty_run_is_no_base_and_no_pass():
    empty = result_of(run_of([]))
    assert compared(empty, empty)["result"] == compared(empty, result(1))["result"] == "too little data"
    assert compared(result(1), empty)["exit_status"] == Exit.FELL_SHORT


def test_a_sweep_is_compared_stage_by_stage():
    comparison = compared(result(1, rates=(5, 10)), result(2, rates=(5, 10), slowdown=1.2))
    assert {f["stage"] for f in comparison["figures"] if f["verdict"] == "worse"} == {
        "5 requests/s",
        "10 requests/s",
    }


def test_replies_that_are_not_streamed():
    found = verdicts(compared(result(1, streams=False), result(2, streams=False, slowdown=1.3)))
    assert found["ms_per_output_token.p50"] == "worse" and "ttft_ms.p50" not in found


def test_differing_workloads_are_named():
    other = result_of(synthetic_run({"workload.output_tokens": 9, "seed": 5}, rate=6, output_tokens=9))
    first, second = compared(result(1), other)["warnings"][:2]
    assert "differ in workload.output_tokens, load.rate, so" in first
    assert "did not hold the same load: 6 requests/s, against 5 requests/s" in second


def changed(run, change):
    """The run, with `change(index, record)` giving new fields for each record."""
    run.records = [msgspec.structs.replace(each, **change(n, each)) for n, each in enumerate(run.records)]
    return result_of(run)


def slower(each, ms, **fields):
    return {"ttft_ms": each.ttft_ms + ms, "e2e_ms": each.e2e_ms + ms, **fields}


def short_run(seed, **options):
    """About 230 requests: too few for an interval of p99."""
    return synthetic_run(seed=seed, **{"rate": 5, "duration": 46, "output_tokens": 2, **options})


def test_false_alarms_and_power_on_a_tail_of_few_samples():
    runs = [result_of(short_run(seed)) for seed in range(PAIRS + 1)]
    alarms = sum(compared(base, new)["result"] == "worse" for base, new in pairwise(runs))
    caught = sum(
        compared(base, changed(short_run(1000 + n), lambda n, each: slower(each, 800 * (n % 20 == 0))))[
            "result"
        ]
        == "worse"
        for n, base in enumerate(runs[: PAIRS // 4])
    )
    print(f"{alarms} false alarms in {PAIRS} pairs, and {caught} slow tails caught in {PAIRS // 4}")
    assert alarms <= 0.05 * PAIRS
    assert caught >= 0.9 * PAIRS / 4


def test_a_far_slower_tail_is_worse_whether_or_not_the_median_has_an_interval():
    base = [result(seed, duration=2) for seed in (1, 2)]
    assert verdicts(compared(base, result(3, duration=8, slowdown=4)))["e2e_ms.p90"] == "worse"
    assert (
        verdicts(compared(result(1, duration=8), result(3, duration=8, slowdown=4)))["e2e_ms.p90"] == "worse"
    )


def as_released(result):
    """As a baseline that was kept as the summary.json of definitions 1."""
    new = ("definitions", "uncorrected", "tails", "silence", "flows", "checks")
    summary = {key: value for key, value in as_json(result.summary).items() if key not in new}
    summary["requests"] = {key: value for key, value in summary["requests"].items() if key != "hung"}
    later = ("delivered", "verdict_holds", "late", "cause", "met_on_time", "on_time", "stalled_s")
    summary["generator"] = {key: value for key, value in summary["generator"].items() if key not in later}
    return Result("old", upgrade.summary(summary))


def test_an_older_summary_is_still_a_baseline_and_says_what_it_lacks():
    new = changed(short_run(2), lambda n, each: slower(each, 800 * (n % 20 == 0)))
    comparison = compared(as_released(result_of(short_run(1))), new)
    assert comparison["exit_status"] == 1 and "took over" in comparison["verdict"]
    assert (
        "hung requests" in comparison["uncorrected"]["old"]
        and "older definitions" in comparison["warnings"][-1]
    )


@pytest.mark.parametrize(("count", "every"), [(200, 3), (18, 2), (400, 50)])
def test_hung_requests_are_a_regression(count, every):
    healthy = [record(at / 20) for at in range(count)]
    hanging = [cut_off(n / 20, 50, 100, 3) if n % every == 0 else each for n, each in enumerate(healthy)]
    base, new = (result_of(run_of(each, duration=20)) for each in (healthy, hanging))
    comparison = compared(base, new)
    assert comparison["exit_status"] == 1
    assert "requests hung" in comparison["verdict"] or "cut off or abandoned" in comparison["verdict"]


def test_one_hung_request_is_no_strict_pass():
    healthy = [record(at / 20) for at in range(2000)]
    base, new = (result_of(run_of(healthy + more, duration=100)) for more in ([], [cut_off(1, 130)]))
    comparison = compared(base, new, strict=True)
    assert comparison["exit_status"] == 1 and "1 request hung" in comparison["warnings"][-1]


def test_requests_that_trickle_until_they_are_cut_off_are_a_regression_and_a_shorter_run_is_none():
    def run(count, open_at_the_end):
        records = [record(at / 20) for at in range(count)] + [cut_off(1, 2)] * open_at_the_end
        return result_of(run_of(records, duration=count / 20))

    assert verdicts(compared(run(200, 0), run(200, 30)))["cut_off_rate"] == "worse"
    assert verdicts(compared(run(2000, 16), run(100, 16)))["cut_off_rate"] != "worse"


def test_a_server_that_went_silent_is_a_regression():
    def run(frozen):
        records = [record(n / 20 + frozen * (n >= 200)) for n in range(400)]
        return result_of(run_of(records + [record(10, frozen * 1000 + 100)] * 2, duration=20 + frozen))

    assert verdicts(compared(run(0), run(5)))["silent_share"] == "worse"


def test_a_tolerance_for_each_figure():
    base, new = result(1), result(2, slowdown=1.3)
    found = verdicts(compared(base, new, tolerances={"ttft_ms": 0.9, "ttft_ms.p50": 0.1}))
    assert (found["ttft_ms.p50"], found["ttft_ms.p90"], found["tpot_ms.p50"]) == ("worse", "same", "worse")
    with pytest.raises(InputError, match=r"'ttft\.p99', which is not compared. Use one of ttft_ms"):
        compared(base, new, tolerances={"ttft.p99": 0.2})


def test_embeddings_are_compared_by_requests_a_second():
    def run(seed, **options):
        fields = {"output_tokens": None, "measured_tokens": 0, "items": 8}
        return changed(synthetic_run(seed=seed, streams=False, **options), lambda *_: fields)

    comparison = compared(run(1), run(2, rate=6))
    assert list(verdicts(comparison)) == [
        "e2e_ms.p50",
        "e2e_ms.p90",
        "e2e_ms.p99",
        "requests_per_s",
        "error_rate",
    ]
    assert verdicts(comparison)["requests_per_s"] == "worse"


def test_a_slower_flow_is_a_regression_though_its_requests_are_not():
    def run(ms):
        return result_of(
            run_of([record(at / 10) for at in range(100)], flows=[flow(at / 10, ms) for at in range(100)])
        )

    assert compared(run(500), run(500), strict=True)["exit_status"] == 0
    assert compared(run(500), run(700))["verdict"].startswith("It got worse: flow time p50 (rag) +40.0%")


@pytest.mark.parametrize(
    ("slowdown", "late", "every", "options", "status"),
    [
        (1, 30, 1, {}, Exit.UNTRUSTED),
        (1, 30, 1, {"allow_untrusted": True}, Exit.FELL_SHORT),
        (1, 30, 1, {"tolerance": 0.9}, Exit.OK),
        (2, 30, 1, {}, Exit.FELL_SHORT),
        (1, 150, 40, {}, Exit.OK),
    ],
)
def test_lateness_makes_it_untrusted_only_where_it_could_change_the_answer(
    slowdown, late, every, options, status
):
    def made_late(n, each):
        return {} if n % every else slower(each, late, touched=True, late_ms=late, send_lag_ms=late)

    steady = {"drift": 0, "rate": 20, "output_tokens": 2}
    new = changed(synthetic_run(seed=1, slowdown=slowdown, **steady), made_late)
    comparison = compared(result(1, **steady), new, **options)
    assert (comparison["exit_status"], comparison["trusted"]) == (status, every > 1)


def test_a_run_whose_load_was_not_delivered_is_no_side_to_compare():
    idle = changed(short_run(1), lambda *_: {"idle_ms": 100})
    comparison = compared(result_of(short_run(1)), idle)
    assert comparison["exit_status"] == Exit.UNTRUSTED and "did not deliver the load" in comparison["verdict"]


def test_a_server_that_cuts_its_replies_short_has_not_got_better():
    def run(tokens, count):
        return result_of(run_of([record(10 * n / count, output_tokens=tokens) for n in range(count)]))

    comparison = compared(run(20, 100), run(10, 200))
    assert (
        comparison["exit_status"] == 1 and "10 output tokens a request, against 20" in comparison["verdict"]
    )
    assert compared(run(20, 100), run(10, 200), tolerances={"output_tokens": 0.6})["exit_status"] == 0


def test_lengths_that_may_differ_by_chance_are_too_little_data_and_no_failure():
    base, new = (
        result_of(run_of([record(at, output_tokens=tokens) for at, tokens in enumerate(lengths)]))
        for lengths in ([5, 30, 10, 80, 20], [5, 20, 10, 50, 15])
    )
    comparison = compared(base, new)
    assert (comparison["result"], comparison["exit_status"]) == ("too little data", 0)
    assert "may not have done the same work" in comparison["verdict"]


def test_a_lighter_load_is_not_the_same_work():
    def run(reached):
        records, time = [record(n / 10) for n in range(100)], users(20, reached=reached)
        return result_of(run_of(records, {"load.users": 20}, user_time=[time]))

    assert compared(run(None), run(19))["exit_status"] == compared(run(2), run(3))["exit_status"] == 0
    comparison = compared(run(None), run(7))
    assert comparison["exit_status"] == 1 and "7 of 20 users, against 20 users" in comparison["verdict"]


def test_a_check_that_only_the_new_run_failed_is_a_regression_however_few_its_requests():
    def run(failed, ttft_ms=100):
        records = [failure(at) if at < failed else record(at, ttft_ms) for at in range(10)]
        return result_of(run_of(records, {"slo.ttft_ms": {"p50": 101}}))

    assert compared(run(0), run(1))["exit_status"] == compared(run(1), run(1, 102))["exit_status"] == 1
    assert (
        "failed a check that the base passed: 10% of requests failed" in compared(run(0), run(1))["verdict"]
    )
    assert compared(run(1), run(1))["exit_status"] == compared(run(1), run(0))["exit_status"] == 0


def test_a_slower_scenario_is_named_though_the_whole_looks_the_same():
    def run(ms):
        mix = [record(n / 20, 300) if n % 5 else record(n / 20, ms, scenario="quick") for n in range(200)]
        return result_of(run_of(mix))

    comparison = compared(run(20), run(250), strict=True)
    assert comparison["result"] == "worse" and "TTFT p50 (quick)" in comparison["verdict"]
    assert {each["scenario"] for each in comparison["figures"] if each["verdict"] == "worse"} == {"quick"}
    assert compared(run(20), run(20), strict=True)["exit_status"] == 0


def test_equal_runs_of_twelve_seconds_are_seldom_called_worse():
    runs = [result(seed, duration=12, rate=25) for seed in range(PAIRS + 1)]
    alarms = sum(compared(base, new)["result"] == "worse" for base, new in pairwise(runs))
    print(f"{alarms} false alarms in {PAIRS} pairs of 12 s")
    assert alarms <= 0.05 * PAIRS


def test_what_is_shown_claims_no_more_than_is_known():
    def ttft(base, new):
        return compare([base], [new]).figures[0]

    unsure = ttft(result(1, duration=12), result(2, duration=12, slowdown=0.8, drift=0.15))
    assert (unsure.verdict, comparisons.verdict(unsure)) == ("same", "no worse")
    wild = [[result(1, slowdown=pace) for pace in paces] for paces in ((1, 3), (2,))]
    assert compare(*wild).figures[0].low is None
    base = result_of(run_of([record(n / 10, 100 + n) for n in range(19)]))
    slow = compare([base], [result_of(run_of([record(n / 15, 9000 + n) for n in range(121)]))])
    assert next(each.note for each in slow.figures if each.note).startswith("at least 99 of 121 took over")


def test_more_requests_that_are_abandoned_are_a_regression():
    gave_up = [
        cut_off(n / 10, n / 10 + 1, error="abandoned") if n % 5 == 0 else record(n / 10) for n in range(200)
    ]
    base, new = (
        result_of(run_of(each, duration=20)) for each in ([record(n / 10) for n in range(200)], gave_up)
    )
    assert verdicts(compared(base, new))["cut_off_rate"] == "worse"


@pytest.mark.parametrize(("empty", "status"), [(3, 0), (98, 1)])
def test_replies_that_lost_their_text_are_not_the_same_work(empty, status):
    base, new = (
        result_of(run_of([record(n / 10, no_text=n < count) for n in range(100)])) for count in (0, empty)
    )
    assert compared(base, new)["exit_status"] == status
