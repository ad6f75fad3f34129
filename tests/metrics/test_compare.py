import json
from functools import cache

import pytest

from llm_users.errors import Exit
from llm_users.metrics.compare import Result, compare
from tests.support.records import failure, record, run_of, synthetic_run

PAIRS = 200


def result_of(run):
    return Result("run", run.summary(), run.config)


@cache
def result(seed, **options):
    return result_of(synthetic_run(seed=seed, **{"rate": 5, "output_tokens": 2, **options}))


def compared(base, new, **options):
    comparison = compare(
        base if type(base) is list else [base], new if type(new) is list else [new], **options
    )
    json.dumps(comparison, allow_nan=False)
    return comparison


def verdicts(comparison):
    return {figure["name"]: figure["verdict"] for figure in comparison["figures"]}


def test_false_alarms_and_power_on_correlated_runs():
    """docs/slo.md quotes these two counts."""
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


def test_empty_runs_are_too_little_data():
    empty = result_of(run_of([]))
    assert compared(empty, empty)["result"] == compared(result(1), empty)["result"] == "too little data"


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
    assert "2 output tokens in the base, and 9 in the new" in second


def test_an_untrusted_run_makes_the_comparison_untrusted():
    late = result_of(run_of([record(at / 10, touched=True) for at in range(100)]))
    comparison = compared(result(1), late)
    assert comparison["exit_status"] == Exit.UNTRUSTED and "Not to be trusted" in comparison["verdict"]
