from functools import cache

import pytest

from llm_users.errors import Exit
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.repeats import spread, worst_status
from llm_users.metrics.answers.setups import side_by_side
from tests.support.records import as_json, failure, record, run_of, sweep_run, synthetic_run, warned

SLO = {"slo.ttft_ms": 300}


def result_of(run, name="folder"):
    return Result(name, run.summary(), run.config)


@cache
def swept(label, cost=None, **server):
    return result_of(sweep_run({**SLO, "label": label, "cost_per_hour": cost}, duration=8, **server))


def laid_out(*setups):
    found = side_by_side([each if type(each) is list else [each] for each in setups])
    return as_json(found)


def test_a_sweep_names_its_best_load_its_miss_and_its_bend():
    summary = as_json(swept("a").summary)
    assert summary["sweep"] == {"best": 2, "missed": 3, "bend": 2}
    assert summary["verdict"].startswith(
        "The highest load that passed is 16 users; at 64 users, 0% of requests"
    )


def test_a_sweeps_stage_is_measured_once_it_has_settled():
    run = sweep_run(users=(2, 8), duration=20)
    early = [each for each in run.records if 20 <= each.elapsed < 21]
    for each in early:
        each.ttft_ms = 90
    summary = as_json(run.summary())
    stage = summary["stages"][1]
    assert (stage["settling"]["seconds"], stage["settling"]["settled"], stage["duration_s"]) == (2, True, 18)
    assert (stage["metrics"]["ttft_ms"]["max"], summary["metrics"]["ttft_ms"]["max"]) == (50, 90)
    assert stage["throughput"]["requests_per_s"] == pytest.approx(8 / 0.4125, rel=0.01)
    assert sum(s["requests"]["sent"] + s["settling"]["requests"] for s in summary["stages"]) == len(
        run.records
    )


def test_a_stage_that_is_too_short_to_settle_keeps_its_second_half_and_says_so():
    summary = as_json(sweep_run(users=(1, 2), duration=2).summary())
    assert [stage["duration_s"] for stage in summary["stages"]] == [1, 1] and warned(
        summary, "too short to settle"
    )


def test_one_set_up_is_quicker_for_each_user_and_the_other_serves_more():
    found = laid_out(swept("quick", 2, tpot_ms=5, slots=4), swept("wide", 3))
    quick, wide = found["setups"]
    assert quick["points"][0]["frontier"] and not wide["points"][0]["frontier"]
    assert [point["frontier"] for point in wide["points"][2:]] == [True, False]
    assert (quick["best"], wide["best"]) == (1, 2)
    best = wide["points"][2]
    assert best["cost"]["per_million_output_tokens"] == pytest.approx(
        3 / 3600 * 1e6 / best["throughput"]["output_tokens_per_s"]
    )
    serves, cheapest, where = found["verdict"].split(". ")
    assert serves.startswith("wide serves the most within the SLO: 98") and "at 16 users" in serves
    assert (
        cheapest.startswith("wide is the cheapest")
        and "wide is ahead up to" in where
        and "and quick from" in where
    )
    assert found["warnings"] == []


def test_equal_set_ups_have_no_winner():
    verdict = laid_out(swept("a"), swept("b", tpot_ms=10.2))["verdict"]
    assert "serve about the same" in verdict and "ahead" not in verdict


def test_a_set_up_that_is_quick_by_refusing_wins_nothing():
    honest = result_of(run_of([record(n / 10) for n in range(90)]), "honest")
    refusing = result_of(run_of([record(n / 20, 10, 5) for n in range(190)] + [failure()] * 50), "refusing")
    found = laid_out(refusing, honest)
    assert found["verdict"].startswith("Only honest has a load without failures")
    assert [setup["points"][0]["frontier"] for setup in found["setups"]] == [False, True]


def test_repeats_are_averaged_and_other_workloads_are_named():
    repeats = [result_of(synthetic_run(slowdown=pace, duration=5)) for pace in (1, 2)]
    found = laid_out(repeats, result_of(synthetic_run({"workload.input_tokens": 9}, rate=5, duration=5), "b"))
    (point,) = found["setups"][0]["points"]
    medians = [each.summary.metrics["tpot_ms"].p50 for each in repeats]
    assert (point["rate"], point["metrics"]["tpot_ms"]["p50"]) == (10, pytest.approx(sum(medians) / 2))
    assert found["warnings"][0].startswith("The workloads differ in workload.input_tokens, so")


def test_embeddings_are_laid_out_by_requests_a_second():
    def embedding(name, count):
        made = [record(10 * n / count, None, output_tokens=None, e2e_ms=30, items=2) for n in range(count)]
        return result_of(run_of(made), name)

    found = laid_out(embedding("a", 100), embedding("b", 150))
    assert (found["speed"], found["paced"]) == ("requests_per_s", False)
    assert found["verdict"].startswith(
        "b serves the most without failures: 15 requests/s at 1 user, 50% more"
    )


def test_other_loads_are_no_other_workload_and_other_units_have_no_winner():
    assert not any("differ" in each for each in laid_out(swept("a"), swept("b", users=(1, 2)))["warnings"])
    embedded = result_of(run_of([record(ttft_ms=None, output_tokens=None, e2e_ms=30, items=2)]), "e")
    assert laid_out(swept("a"), embedded)["verdict"].startswith("No set-up is named the best")


def test_the_spread_between_repeats():
    runs = [run_of([record(ttft_ms=ms)]) for ms in (90, 100, 110)] + [run_of([])]
    row = spread([run.summary() for run in runs])[0]
    assert (row.label, row.min, row.max, row.mean, row.cv) == ("TTFT p50", 90, 110, 100, 0.1)
    assert (worst_status([0, 1, 0]), worst_status([3, 1]), worst_status([3, 130])) == (1, Exit.UNTRUSTED, 130)


def test_a_low_load_with_too_few_samples_is_no_pass_and_hides_none_above_it():
    result = result_of(sweep_run({"slo.ttft_ms": {"p95": 300}}, duration=8))
    assert as_json(result.summary.sweep) == {"best": 2, "missed": 3, "bend": 2}
    assert "too few samples to decide at 1 user" in result.summary.verdict
    (setup,) = laid_out(result)["setups"]
    assert ([point["met"] for point in setup["points"]], setup["best"]) == ([None, True, True, False], 2)
