"""Outages, unjudged stages, recovery and retries, on seeded records and a queueing model."""

import numpy as np
import pytest

from llm_users.datatypes.run_info import Phase, UserTime, WorkerInfo
from llm_users.metrics.checks import Kind, State
from llm_users.metrics.judge.conditions import loads_of
from llm_users.reports.text import facts, tables
from tests.support.pages import Page
from tests.support.records import START, cut_off, failure, flow, record, run_of
from tests.support.spikes import Server, findings_of, healthy_outages, play, recovery_error, spike

SLO = {"slo.ttft_ms": 500}


def steady(bad=(), seconds=60, rate=10, miss=lambda at: record(at, 900), **fields):
    times = np.arange(0, seconds, 1 / rate).round(6).tolist()
    return [miss(at) if any(low <= at < high for low, high in bad) else record(at, **fields) for at in times]


def spans(records, settings=SLO, **info):
    found = run_of(records, settings, **{"duration": 60, **info}).summary().outages
    return [(round(each.from_s), round(each.to_s)) for each in found]


def spiked(bad, recovery=10, stages=(20, 10, 30), records=None, settings=None, **options):
    """The second stage is not judged."""
    edges, records = np.cumsum([0, *stages]).tolist(), records or steady(bad, sum(stages), **options)
    phases = [
        Phase(start=START + edges[at], end=START + edges[at + 1], rate=10, stage=at, judge=at != 1)
        for at in range(len(stages))
    ]
    for each in records:
        each.stage = int(np.searchsorted(edges, each.elapsed, "right")) - 1
    load = [{"rate": 10, "duration": seconds, "judge": at != 1} for at, seconds in enumerate(stages)]
    settings = {**SLO, "load.stages": load, "slo.recovery": recovery, **(settings or {})}
    return run_of(records, settings, duration=edges[-1], stages=phases)


@pytest.mark.parametrize(
    "miss", [lambda at: record(at, 900), failure, lambda at: cut_off(at, at + 1, error="abandoned")]
)
def test_an_outage_runs_from_its_first_miss_to_its_last(miss):
    assert spans(steady([(20, 30)], miss=miss)) == [(20, 30)]


def test_an_outage_takes_a_second_and_ten_requests():
    assert spans(steady([(20, 20.85)])) == []
    assert spans(steady([(20, 20.5)], rate=100)) == []
    assert spans(steady([(20, 29)], rate=1)) == []
    assert spans(steady([(20, 21.1)])) == [(20, 21)]


def test_a_short_recovery_parts_two_long_outages_and_a_few_good_requests_do_not():
    assert spans(steady([(5, 25), (27, 50)])) == [(5, 25), (27, 50)]
    assert spans(steady([(5, 25), (25.5, 50)])) == [(5, 50)]


def test_an_outage_needs_most_requests_to_miss():
    def share(missing):
        return steady([(20, 40)], miss=lambda at: record(at, 900 if round(at * 10) % 10 < missing else 100))

    assert spans(share(4)) == []
    assert spans(share(7)) == [(20, 40)]


def test_misses_that_are_spread_by_chance_make_no_outage():
    for seed in range(5):
        late = iter(np.random.default_rng(seed).random(600) < 0.3)
        assert spans(steady([(0, 60)], miss=lambda at, late=late: record(at, 100 + 800 * next(late)))) == []


def test_percentiles_flows_warm_up_and_the_testers_lateness():
    assert spans(steady([(20, 30)]), {"slo.ttft_ms": {"p95": 500}}) == [(20, 30)]
    assert spans(steady([(20, 30)]), {"slo.ttft_ms": {"p50": 500}}) == []
    assert spans(steady([(20, 30)]), {"slo.ttft_ms": {"p50": 400}}) == [(20, 30)]
    assert spans(steady([(0, 5)], miss=lambda at: record(at, 900, warmup=True)), warmup=5) == []
    assert spans(steady([(20, 30)], miss=lambda at: record(at, 900, send_lag_ms=800))) == []
    flows = [flow(at / 2, 3000 if 40 <= at < 60 else 500) for at in range(120)]
    assert spans(steady(), {"slo.flow_ms": 1000}, flows=flows) == [(20, 30)]


def test_a_busy_tenant_does_not_hide_the_outage_of_the_main_load():
    settings = {**SLO, "workload.scenarios": [{"name": "batch", "rate": 30}]}
    assert spans(steady([(20, 30)]) + steady(rate=30, scenario="batch"), settings) == [(20, 30)]


def test_the_verdict_and_the_timelines_show_an_outage(tmp_path):
    run = run_of(steady([(20, 30), (50, 60)]), SLO, duration=60)
    assert "missed the SLO from 20.0 s to 29.9 s, from 50.0 s to the end." in run.summary().verdict
    chart = Page((run.write(tmp_path / "run") / "report.html").read_text()).chart("Requests in flight")
    assert [round(span["start"]) for span in chart["spans"] if span.get("outage")] == [20, 50]


def test_the_time_to_recover_is_within_a_tenth_or_a_second_of_the_truth():
    errors, truths = zip(*map(recovery_error, range(8)), strict=True)
    assert max(errors) <= 1
    assert max(truths) > 20


def test_healthy_queues_have_no_outage():
    assert [healthy_outages(seed) for seed in range(12)] == [[]] * 12


def test_a_spike_has_figures_and_no_checks_and_the_run_passes_if_it_recovers_in_time():
    summary = (run := spiked([(21, 36)], miss=failure)).summary()
    _, during, after = summary.stages

    assert summary.outcome.passed, summary.verdict
    assert (during.checks, during.slo.met, during.requests.failed) == ([], None, 90)
    assert during.slo.attainment == pytest.approx(0.1)
    assert during.recovery_s == pytest.approx(6, abs=0.2)
    assert (after.requests.failed, after.slo.judged, after.outcome.passed) == (60, 200, True)
    assert (summary.requests.sent, summary.slo.judged, summary.slo.met) == (600, 400, True)
    assert "it recovered 5.9 s after the spike" in summary.verdict
    assert facts.facts(summary, None)["SLO"].startswith("in the time that was judged: 100% within")
    assert facts.about(summary, None, run.config)["SLO"].endswith(
        "not judged at 10 requests/s, or for 10 s after"
    )
    assert [row[-1].text for row in tables.stages(summary, None).rows] == ["met", "not judged", "met"]
    assert (summary.sweep, [load for load, _ in loads_of(summary)]) == (None, [summary])


def test_a_late_recovery_fails_even_where_the_attainment_allows_for_its_misses():
    summary = spiked([(21, 41)], settings={"slo.attainment": 0.9}).summary()
    assert [check.kind for check in summary.outcome.unmet] == [Kind.RECOVERY]
    assert summary.verdict.startswith("The server fell short: it took 10.9 s to recover")
    assert summary.slo.met is False


def test_an_outage_that_comes_back_within_the_time_to_recover_counts():
    assert spiked([(21, 31), (35, 39)]).summary().stages[1].recovery_s == pytest.approx(9, abs=0.2)


def test_a_server_that_never_recovers_has_no_time_to_recover():
    summary = spiked([(21, 60)]).summary()
    assert (summary.stages[1].recovery_s, summary.outages[0].ongoing) == (None, True)
    assert "it did not recover" in summary.verdict


@pytest.mark.parametrize("stages", [(20, 10, 8), (20, 10)])
def test_with_no_judged_request_after_the_spike_there_is_no_pass(stages):
    (check,) = spiked([], stages=stages).summary().outcome.unmet
    assert (check.kind, check.state) == (Kind.RECOVERY, State.UNDECIDED)


def test_without_slo_recovery_the_next_stage_is_judged_from_its_start():
    assert spiked([(21, 30)], recovery=None).summary().outcome.passed
    assert spiked([(21, 36)], recovery=None).summary().outcome.missed(Kind.ATTAINMENT)


def test_a_miss_before_the_spike_and_a_leak_during_it_still_fail():
    assert spiked([(5, 8)]).summary().outcome.missed(Kind.ATTAINMENT)
    assert spiked([(25, 25.1)], miss=lambda at: failure(at, "crosstalk")).summary().outcome.missed(Kind.LEAKS)


def test_silence_dropped_requests_flows_and_users_held_off_in_a_spike_are_not_judged():
    frozen = spiked(
        [],
        records=[
            record(22, 7000),
            record(22.1, 6900),
            *(each for each in steady() if not 22 <= each.elapsed < 29),
        ],
    )
    assert frozen.summary().stages[1].silence.total_s > 5
    dropped = spiked([(20, 30)], miss=lambda at: failure(at, "dropped", status="dropped"))
    dropped.info.user_time = [UserTime(stage=1, seconds=10, planned_s=100, held_s={"http_429": 90})]
    flows = spiked([], settings={"slo.flow_ms": 1000})
    flows.flows = [
        flow(at, 5000 if 20 <= at < 35 else 500, stage=(at >= 20) + (at >= 30)) for at in range(60)
    ]
    for run in (frozen, dropped, flows):
        assert run.summary().outcome.passed, run.summary().verdict


def test_a_spike_that_the_tester_did_not_deliver_proves_nothing():
    run = spiked([], stages=(100, 5, 100))
    run.info.workers = {"local": WorkerInfo(stalled_s=4, stalls=[(START + 100.5, START + 104.5)])}
    assert run.summary().outcome.status == 3


def retried(at, last, failures=2):
    waits = [0, 500, 1500][: failures + 1]
    earlier = [
        failure(at, "http_429", e2e_ms=wait + 5, attempt=number, retry_wait_ms=wait, superseded=True)
        for number, wait in enumerate(waits[:-1], 1)
    ]
    last.attempt, last.retry_wait_ms = len(waits), waits[-1]
    return [*earlier, last]


def test_a_request_is_judged_by_its_last_attempt_and_timed_from_its_first():
    records = [*retried(1, record(1, 1600)), *retried(2, record(2, 600), 1), record(3), record(4)]
    summary = run_of(records).summary()
    counts = summary.requests

    assert (counts.sent, counts.ok, counts.failed, counts.superseded) == (7, 4, 3, 3)
    assert (summary.error_rate, summary.outcome.passed) == (0, True)
    assert (summary.attempts.mean, summary.attempts.max) == (1.75, 3)
    assert summary.verdict.startswith("All 4 requests succeeded")
    assert facts.facts(summary, None)["Retries"].endswith("they added 75% to the load")
    bounded = run_of(records, {"slo.ttft_ms": 1000}).summary()
    assert (bounded.slo.judged, bounded.slo.good) == (4, 3)
    assert run_of([*records, *retried(5, failure(5, e2e_ms=1505))]).summary().error_rate == 0.2


def test_a_wait_between_attempts_is_no_silence_of_the_server_and_not_in_flight():
    records = [
        *steady(seconds=5),
        failure(6, superseded=True),
        record(6, 30_100, attempt=2, retry_wait_ms=30_000),
    ]
    tally = run_of(records, duration=40).tally()
    timeline = tally.charts().timeline
    assert tally.summary().silence.total_s == 0
    assert (timeline.in_flight[20], timeline.sent_per_s[36], timeline.retries_per_s[36]) == (0, 1, 1)


def test_retries_that_keep_an_overload_going_are_a_finding():
    storm = findings_of(play(Server(timeout=2, attempts=3), spike(after=40), 1)[0])["RetryStorm"]
    assert storm.lasted_s == pytest.approx(40, abs=1.5)
    assert 2 <= storm.added_share <= 3  # Two for each new request, and those of the spike's last ones.


@pytest.mark.parametrize(
    ("server", "stages"),
    [
        (Server(timeout=2), spike(after=40)),
        (Server(queue=8, attempts=3), spike(after=40)),
        (Server(timeout=2, attempts=3), [(10, 20, True), (40, 10, False), (25, 20, True)]),
    ],
    ids=["no retries", "it sheds the load", "the load stays too high"],
)
def test_no_retry_storm_where_retries_are_not_the_cause(server, stages):
    run = play(server, stages, 1)[0]
    assert run.summary().outages
    assert "RetryStorm" not in findings_of(run)


def test_a_server_that_the_spike_brought_down_is_no_retry_storm():
    burst = np.arange(20, 30, 1 / 40).tolist() + np.arange(30, 60, 0.1).tolist()
    down = [each for at in burst for each in retried(at, failure(at, "http_503", e2e_ms=1505))]
    assert "RetryStorm" not in findings_of(run_of(steady(seconds=20) + down, SLO, duration=60))


def test_a_request_that_the_spike_spoiled_is_not_judged_unless_it_had_missed_already():
    def passes(*more):
        return spiked([], records=[*steady(), *more], settings={"slo.tpot_ms": 30}).summary().outcome.passed

    assert passes(*(record(19.7, 100, 90) for _ in range(9)))
    assert passes(*(failure(19.7, "timeout", e2e_ms=5000) for _ in range(9)))
    assert not passes(*(record(18, 100, 90) for _ in range(9)))
    assert not passes(*(record(19, 900, 90) for _ in range(9)))


def test_a_server_that_refuses_nearly_all_is_no_retry_storm_and_one_that_is_mute_is_in_doubt():
    burst = np.arange(20, 30, 1 / 40).tolist() + np.arange(30, 60, 0.1).tolist()
    lasts = [
        failure(at, "http_503", e2e_ms=1505) if n % 20 else record(at, 1600) for n, at in enumerate(burst)
    ]
    broken = [each for last in lasts for each in retried(last.elapsed, last)]
    assert "RetryStorm" not in findings_of(run_of(steady(seconds=20) + broken, SLO, duration=60))
    mute = findings_of(play(Server(timeout=2, attempts=3), spike(after=20), 1)[0])["RetryStorm"]
    assert "a server that has hung looks the same" in mute.text
