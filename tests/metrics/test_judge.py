"""Everything that says whether a run passed must say what its checks say."""

import random
from xml.etree import ElementTree

import pytest

from llm_users.datatypes.run_info import Phase
from llm_users.errors import Exit
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.setups import side_by_side
from llm_users.reports.exports.junit import RunEnding, runs_junit
from llm_users.reports.text import headline
from tests.support.records import (
    START,
    as_json,
    cut_off,
    failure,
    flow,
    record,
    run_of,
    summarise,
    sweep_run,
    users,
)

HEALTHY = [record(n / 10) for n in range(100)]
LATE = [record(n / 10, 900, touched=True, late_ms=800, late_first_ms=800) for n in range(100)]


def unmet(group):
    return [
        (each["kind"], each["scope"], each["state"]) for each in group["checks"] if each["state"] != "passed"
    ]


@pytest.mark.parametrize(
    ("records", "slo", "info", "expected"),
    [
        (HEALTHY, {"ttft_ms": 200}, {}, []),
        (HEALTHY, {"ttft_ms": 50}, {}, [("attainment", "run", "failed")]),
        (HEALTHY, {"ttft_ms": {"p90": 50}}, {}, [("percentile", "run", "failed")]),
        (HEALTHY, {"ttft_ms": {"p99": 200}}, {}, [("percentile", "run", "undecided")]),
        (
            [record(tpot_ms=None)],
            {"tpot_ms": 50},
            {},
            [("attainment", "run", "undecided"), ("judged", "run", "undecided")],
        ),
        ([*HEALTHY, failure()], {}, {}, [("error_rate", "run", "failed")]),
        ([failure()], {"max_error_rate": 1}, {}, [("successes", "run", "failed")]),
        (HEALTHY, {}, {"user_time": [users(4, http_429=20)]}, [("held_off", "run", "failed")]),
        ([*HEALTHY, failure(error="crosstalk", warmup=True)], {}, {}, [("leaks", "run", "failed")]),
        ([record(no_text=True)], {}, {}, [("content", "run", "failed")]),
        ([*HEALTHY, cut_off(9, 10, scenario="b")], {}, {}, [("finished", "scenario", "undecided")]),
        (HEALTHY, {}, {"other_failures": {"GET /": 1}}, [("other_failures", "run", "failed")]),
        (HEALTHY, {"flow_ms": 400}, {"flows": [flow()]}, [("attainment", "flow", "failed")]),
        (HEALTHY, {"flow_ms": 400}, {}, [("flows_timed", "run", "undecided")]),
        (LATE, {}, {}, [("lateness", "run", "failed")]),
        (HEALTHY, {}, {"status": "incomplete"}, [("records", "run", "failed"), ("load", "run", "failed")]),
    ],
)
def test_each_fault_is_named_by_its_check(records, slo, info, expected):
    assert unmet(summarise(records, {"slo": slo}, **info)) == expected


def test_a_check_holds_the_values_behind_it():
    scenarios = [{"name": "default"}, {"name": "batch", "slo": {"ttft_ms": {"p90": 800}}}]
    summary = summarise(
        HEALTHY + [record(ttft_ms=900, scenario="batch")] * 50, {"workload.scenarios": scenarios}
    )
    (check,) = (each for each in summary["checks"] if each["state"] != "passed")
    assert check == {
        "missed": 50,
        "allowed": 0.1,
        "kind": "percentile",
        "scope": "scenario",
        "state": "failed",
        "name": "batch",
        "figure": "ttft_ms.p90",
        "value": 900,
        "limit": 800,
        "count": 50,
        "reason": "the p90 TTFT of batch requests was 900 ms (800 ms allowed)",
        "chance": 0,
    }
    assert check in summary["scenarios"]["batch"]["checks"] and not unmet(summary["scenarios"]["default"])


@pytest.mark.parametrize(
    ("slow", "failed", "met"), [(4, 0, True), (6, 0, False), (0, 2, True), (0, 3, False)]
)
@pytest.mark.parametrize("bound", [600, {"p95": 600}])
def test_flows_and_requests_with_the_same_times_get_the_same_checks(slow, failed, met, bound):
    times = [900] * slow + [300] * (100 - slow - failed)
    records = [record(ttft_ms=ms, output_tokens=1) for ms in times] + [failure()] * failed
    flows = [flow(flow_ms=ms) for ms in times] + [flow(status="failed")] * failed
    slo = {"e2e_ms": bound, "flow_ms": bound, "attainment": 0.95, "max_error_rate": 0.02}
    summary = summarise(records, {"slo": slo}, flows=flows)
    of_requests, of_flows = (
        [(each["kind"], each["state"], each.get("value"), each.get("count")) for each in group["checks"]]
        for group in (summary["scenarios"]["default"], summary["flows"]["rag"])
    )
    assert of_requests == of_flows and summary["slo"]["met"] is met


def test_words_in_a_name_decide_nothing():
    name = "could not be, and is undecided"
    summary = summarise(HEALTHY, {"slo.flow_ms": 400}, flows=[flow(name=name)])
    assert summary["verdict"].startswith("The server fell short") and not summary["slo"]["undecided"]


def two_stages(slow, quick, sweep):
    records = [record(6 + n / 10, 900 if n < slow else 100, stage=0) for n in range(slow + quick)]
    records += [record(10 + n / 100, stage=1) for n in range(1000)]
    stages = [Phase(start=START + at, end=START + at + 10, users=users) for at, users in ((0, 2), (10, 6))]
    written = {"stages": [{"users": stage.users, "duration": 10} for stage in stages]}
    settings = {"load": {"users": [2, 6], "duration": 10} if sweep else written, "slo.ttft_ms": 500}
    return run_of(records, settings, duration=20, stages=stages).summary()


@pytest.mark.parametrize(
    ("slow", "quick", "sweep", "passes"), [(3, 0, False, False), (1, 9, False, True), (1, 9, True, False)]
)
def test_a_good_stage_hides_no_bad_one_and_only_a_sweep_fails_for_what_may_be_chance(
    slow, quick, sweep, passes
):
    summary = two_stages(slow, quick, sweep)
    assert summary.slo.attainment > 0.99 and summary.outcome.passed is passes
    opening = "The SLO was met" if passes else "The server fell short: at 2 users, "
    assert summary.verdict.startswith(opening) and ". " not in summary.verdict


def test_a_sweep_that_found_its_limit_says_so_once_and_in_neutral_words():
    summary = sweep_run({"slo.ttft_ms": 300}, users=(4, 16, 64, 128)).summary()
    assert (summary.outcome.status, headline.badge(summary)) == (Exit.FELL_SHORT, ("LIMIT", ""))
    assert summary.verdict.startswith("The highest load that passed is 16 users; at 64 users")
    assert headline.misses(summary, None) == []


def test_the_verdict_gives_the_worst_miss_and_the_others_follow_once_each():
    records = [*HEALTHY, *[record(ttft_ms=900)] * 50, failure(error="crosstalk"), cut_off(1, 40, 100, 3)]
    summary = run_of(records, {"slo.ttft_ms": {"p90": 500}}).summary()
    assert summary.verdict == "The server fell short: it gave 1 request the text of another (crosstalk)."
    errors, percentile = headline.misses(summary, None)
    assert "failed or hung" in errors and "p90 TTFT" in percentile
    assert headline.warnings(summary, None) == []


def drawn_run(rng):
    records = list(rng.choice([HEALTHY, HEALTHY, HEALTHY[:5], LATE]))
    records += rng.choice([[], [], [failure()], [cut_off(1, 40, 100, 3)], [record(ttft_ms=900)] * 5])
    slo = {"ttft_ms": rng.choice([None, 500, {"p95": 500}]), "max_error_rate": rng.choice([0, 0.1])}
    return run_of(
        records,
        {"slo": slo},
        flows=rng.choice([[], [flow()], [flow(status="failed")]]),
        other_failures=rng.choice([{}, {}, {}, {"GET /": 1}]),
        allow_untrusted=rng.random() < 0.3,
    )


def test_the_status_the_badge_the_sentence_junit_and_a_set_up_agree_with_the_checks():
    seen = set()
    for seed in range(80):
        summary = drawn_run(random.Random(seed)).summary()
        status, checks = summary.outcome.status, as_json(summary.checks)
        passed = all(each["state"] == "passed" or each.get("waived") for each in checks)
        assert (status == Exit.OK) is passed
        assert headline.badge(summary).word == {0: "OK", 1: "FAILED", 3: "UNTRUSTED"}[status]
        assert ("not to be trusted." in summary.verdict) is (status == Exit.UNTRUSTED)
        assert any(words in summary.verdict for words in ("was met", "succeeded")) is passed
        assert (
            bool(
                ElementTree.fromstring(runs_junit([RunEnding(status, "run", summary)])).findall(".//failure")
            )
            is not passed
        )
        assert bool(side_by_side([[Result("run", summary)]]).points[0].met) is passed
        seen.add(status)
    assert seen == {Exit.OK, Exit.FELL_SHORT, Exit.UNTRUSTED}
