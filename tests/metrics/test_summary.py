import os
import random
import tracemalloc

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llm_users.datatypes.record import Record, pack_gaps
from llm_users.datatypes.run_info import Phase, WorkerInfo
from llm_users.errors import Exit
from llm_users.metrics.answers.compare import compare
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.setups import side_by_side
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally import Tally
from llm_users.metrics.tally.collector import MOST_TURNS
from llm_users.metrics.tally.details import MOST_NAMES, OTHER
from tests.support.records import (
    START,
    as_json,
    exit_status,
    failure,
    record,
    run_of,
    summarise,
    synthetic_run,
    warned,
)


def test_every_request_is_accounted_for():
    summary = summarise(
        [
            record(1.88, warmup=True, ttft_ms=9, measured_tokens=4),
            failure(1, warmup=True),
            failure(1, "dropped", status="dropped", warmup=True),
            record(2, retried=True),
            record(3, ttft_ms=300),
            record(4, status="failed", error="stream_cut", message="it broke"),
            record(5, status="cut_off", error="abandoned", output_tokens=6),
            failure(6, "dropped", None, status="dropped"),
        ],
        {"cost_per_hour": 3.6},
        warmup=2,
    )
    assert summary["requests"] == {
        "sent": 4,
        "ok": 2,
        "failed": 1,
        "cut_off": 1,
        "warmup": 2,
        "dropped": 1,
    } | {"hung": 0}
    assert summary["errors"] == {
        "dropped": {"count": 1, "example": None, "messages": []},
        "stream_cut": {"count": 1, "example": "it broke", "messages": [{"message": "it broke", "count": 1}]},
    }
    assert (summary["error_rate"], summary["abandoned"], summary["retried"]) == (0.5, 1, 1)
    assert summary["metrics"]["ttft_ms"] == {
        "count": 2, "mean": 200, "min": 100, "p50": 200, "p90": 280, "p95": 290, "p99": 298, "max": 300,
    }  # fmt: skip
    assert summary["metrics"]["itl_ms"]["count"] == 18
    assert summary["throughput"] == {
        "requests_per_s": 0.24,
        "input_tokens_per_s": 15,
        "output_tokens_per_s": 3,
    }
    assert summary["cost"]["per_million_output_tokens"] == pytest.approx(1000 / 3)
    assert summary["cost"]["per_million_tokens"] == pytest.approx(1000 / 18)
    assert exit_status(summary) == Exit.FELL_SHORT


@pytest.mark.parametrize(
    ("records", "verdict"),
    [
        ([], "No request was measured."),
        ([record(warmup=True)], "No request was measured."),
        ([failure(), failure(1)], "No request succeeded: 2 failed (most often http_500)."),
        ([failure(status="cut_off")], "No request succeeded: 1 cut off."),
    ],
)
@pytest.mark.parametrize("duration", [None, 10])
def test_a_run_with_no_success_has_null_figures_and_does_not_pass(records, verdict, duration):
    summary = summarise(records, {"slo.max_error_rate": 1}, duration=duration)
    assert [summary["metrics"][name] for name in ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms")] == [None] * 4
    assert (summary["verdict"], exit_status(summary)) == (verdict, Exit.FELL_SHORT)


def test_single_token_answers_have_no_tpot_and_miss_no_bound_on_it():
    summary = summarise([record(at, output_tokens=1) for at in range(3)], {"slo.tpot_ms": 1})
    assert summary["metrics"]["tpot_ms"] is summary["metrics"]["itl_ms"] is None
    assert exit_status(summary) == Exit.OK


def test_uncounted_tokens_are_null_and_not_zero():
    summary = summarise([record(input_tokens=None, output_tokens=None)], {"cost_per_hour": 1})
    assert summary["throughput"] == {
        "requests_per_s": 0.1,
        "input_tokens_per_s": None,
        "output_tokens_per_s": None,
    }
    assert summary["cost"]["per_million_tokens"] is None


def test_the_measured_time_ends_with_the_last_reply_when_open_ended_or_killed():
    records = [record(0), record(1.72)]
    assert summarise(records, duration=None)["duration_s"] == 2
    assert summarise(records, duration=60, status="incomplete")["duration_s"] == 2
    assert summarise(records, duration=1.8, status="incomplete")["duration_s"] == 1.8
    assert summarise(records, duration=60)["duration_s"] == 60


@pytest.mark.parametrize(
    ("other", "attainment"),
    [
        (record(ttft_ms=200), 1),
        (record(ttft_ms=201), 0.5),
        (record(tpot_ms=51), 0.5),
        (record(output_tokens=500), 0.5),
        (failure(), 0.5),
        (failure(status="dropped"), 0.5),
        (failure(error="tester_out_of_files"), 1),
        (record(status="cut_off"), 1),
        (record(status="cut_off", ttft_ms=201), 0.5),
        (failure(status="cut_off", error="abandoned", e2e_ms=150), 1),
        (failure(status="cut_off", e2e_ms=250), 0.5),
        (record(status="cut_off", output_tokens=1, requested_tokens=10, e2e_ms=1000), 0.5),
    ],
)
def test_attainment(other, attainment):
    slo = {"ttft_ms": 200, "tpot_ms": 50, "e2e_ms": 5000, "max_error_rate": 1}
    found = summarise([record(), other], {"slo": slo})["slo"]
    assert (found["attainment"], found["met"]) == (attainment, attainment == 1)


@pytest.mark.parametrize(("failed", "status"), [(5, Exit.OK), (6, Exit.FELL_SHORT)])
def test_without_bounds_only_the_error_rate_decides(failed, status):
    records = [failure()] * failed + [record()] * (100 - failed)
    assert exit_status(summarise(records, {"slo.max_error_rate": 0.05})) == status


def test_a_scenario_answers_to_its_own_slo():
    scenarios = [{"name": "chat"}, {"name": "batch", "slo": {"ttft_ms": 5000, "attainment": 0.5}}]
    settings = {"slo.ttft_ms": 200, "workload.scenarios": scenarios}
    records = [record(scenario="chat")] * 9 + [record(scenario="batch", ttft_ms=t) for t in (4000, 6000)]
    summary = summarise(records, settings)
    assert summary["slo"]["met"] and summary["slo"]["goodput_per_s"] == 1
    assert summary["scenarios"]["batch"]["slo"]["attainment"] == 0.5
    summary = summarise([*records, records[-1]], settings)
    assert [summary["scenarios"][name]["slo"]["met"] for name in ("chat", "batch")] == [True, False]
    assert "33.3% of batch requests met the SLO" in summary["verdict"]


def test_a_stage_has_the_requests_that_began_in_it_and_the_tokens_that_arrived_in_it():
    stages = [Phase(start=START, end=START + 5, users=1), Phase(start=START + 5, end=START + 10, users=2)]
    stalled = record(3, output_tokens=8, gaps=pack_gaps([0, 0.7, 2.5, 9]), e2e_ms=9100, stage=0)
    records = [record(4.81, stage=0), stalled, record(6, ttft_ms=500, stage=1)]
    first, second = summarise(records, stages=stages)["stages"]
    assert (first["requests"]["sent"], first["metrics"]["itl_ms"]["max"]) == (2, 6500)
    assert (second["load"], second["metrics"]["ttft_ms"]["p50"]) == ("2 users", 500)
    for stage, window, tokens in zip((first, second), stages, (9, 17), strict=True):
        assert sum(each.tokens_between(window.start, window.end) for each in records) == tokens
        assert stage["throughput"]["output_tokens_per_s"] == tokens / 5


def test_turns_and_cached_tokens():
    summary = summarise([record(cached_tokens=0), record(turn=2, cached_tokens=40, ttft_ms=30)])
    assert [(t["turn"], t["metrics"]["ttft_ms"]["p50"]) for t in summary["turns"]] == [(1, 100), (2, 30)]
    assert summary["tokens"]["cached_share"] == 0.4
    plain = summarise([record()])
    assert (plain["turns"], plain["tokens"]["cached_share"]) == ([], None)


def test_probes_give_estimates_and_stay_out_of_the_other_figures():
    def whole(tokens, asked, **fields):
        e2e = 100 + 20 * (tokens - 1)
        return record(ttft_ms=None, output_tokens=tokens, requested_tokens=asked, e2e_ms=e2e, **fields)

    records = [whole(1, 1, probe=True)] * 3 + [
        whole(51, 51),
        whole(11, 11),
        whole(51, 1, probe=True),
        whole(1, 51),
    ]
    summary = summarise(records, {"target.api": "triton-hf", "target.ttft_probe": 0.1})
    metrics = summary["metrics"]
    assert (summary["requests"]["ok"], metrics["e2e_ms"]["count"], metrics["ttft_ms"]) == (7, 2, None)
    assert (metrics["ttft_est_ms"]["max"], metrics["tpot_est_ms"]["min"], metrics["tpot_est_ms"]["max"]) == (
        100,
        20,
        20,
    )
    assert metrics["ms_per_output_token"]["max"] == pytest.approx(300 / 11)
    assert summary["probes"] == {"sent": 4, "too_long": 1, "shortened": 1}
    assert warned(summary, "1 probe that got more than one token")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"buffered": True}, "looks buffered"),
        ({"requested_tokens": 100}, "much shorter"),
        ({"counted_by": "events"}, "stream events were counted"),
        ({"counted_by": "estimate"}, "words were counted"),
        ({"status": "cut_off"}, "load.drain"),
        ({"status": "dropped"}, "max_in_flight"),
        ({"touched": True}, "late for 15 of 315"),
        ({"no_text": True}, "held no text"),
        ({"held_for_ack": True}, "TCP_NODELAY"),
        ({"prompt_tokens": 8000, "input_tokens": 2050}, "only 2,050 tokens of the 8,000 sent"),
        ({"doubts": ("too_long",)}, "30 of 330 replies were far longer than asked for"),
        ({"calls": 2, "broken_calls": 1}, "30 of 60 tool calls had torn arguments"),
        ({"input_tokens": 5000, "cached_tokens": 5000, "ideal_cached_tokens": 0}, "has seen these prompts"),
        (
            {"tpot_ms": None, "e2e_ms": 300, "no_tpot": "one_event"},
            "30 of 330 requests, because the reply came in one",
        ),
        ({"status": "cut_off", "scenario": "long"}, "No request succeeded for the scenario long"),
    ],
)
def test_warnings(fields, words):
    healthy = [record(finish_reason="stop", prompt_tokens=55)] * 300
    assert summarise(healthy)["warnings"] == []
    assert warned(summarise(healthy + [record(**fields)] * (15 if "touched" in fields else 30)), words)


def test_a_p99_of_too_few_samples_is_marked():
    assert summarise([record()] * 299)["few_samples"]["ttft_ms"] == ["p99"]
    assert summarise([record()] * 300)["few_samples"] == {}
    assert warned(summarise([record()] * 5), "too few samples")


def test_a_users_own_shape_names_the_load():
    assert summarise([record()], shape="Spike")["load"] == "the shape Spike"


def test_a_lost_worker_is_named():
    workers = {"a": WorkerInfo(), "b": WorkerInfo(lost=True, missing=7)}
    summary = summarise([record()], status="incomplete", workers=workers)
    assert summary["missing"] == {"workers": ["b"], "requests": 7}
    assert warned(summary, "Lost 1 worker (b)") and "incomplete" in summary["verdict"]
    assert exit_status(summary) == Exit.UNTRUSTED


def test_the_order_and_batching_of_records_change_nothing():
    run = synthetic_run(rates=(3, 9), duration=40, failures=0.05, scenarios=("a", "b"), turns=2)
    tally, shuffled = Tally(run.config, run.info), random.Random(1).sample(run.records, len(run.records))
    for first in range(0, len(shuffled), 7):
        tally.add(shuffled[first : first + 7])
    tally.add([])
    assert tally.summary() == run.summary()


def test_the_timeline_adds_up():
    run = synthetic_run(rate=2, duration=600, failures=0.1)
    summary, timeline = as_json(run.summary()), as_json(run.tally().charts().timeline)
    step, good = timeline["step_s"], [each for each in run.records if each.status == "ok"]
    assert step == 4 and len(timeline["times"]) <= 256
    assert sum(timeline["sent_per_s"]) * step == len(run.records)
    assert sum(timeline["errors"]["http_429"]) == summary["requests"]["failed"]
    assert sum(timeline["in_flight"]) * step == pytest.approx(
        sum(r.e2e_ms for r in run.records) / 1000, rel=1e-3
    )
    arrived = sum(each.tokens_between(START + 40, START + 44) for each in good)
    assert timeline["output_tokens_per_s"][10] * step == pytest.approx(arrived)


def test_recent_figures_forget_the_past():
    old = [record(at, ttft_ms=900) for at in (2, 31, 80)]
    new = [record(95.1, warmup=True), record(96), failure(97, "http_429")]
    for records in (old + new, new + old):
        run = run_of([], duration=None)
        tally = Tally(run.config, run.info, clock=lambda: START + 100)
        for each in records:
            tally.add([each])
        recent = tally.recent(10)
        assert (recent.requests.ok, recent.errors, recent.throughput.output_tokens_per_s) == (
            2,
            {"http_429": 1},
            2,
        )
        assert recent.metrics["ttft_ms"].p99 == pytest.approx(100, rel=0.01)


def test_one_slow_request_among_few_is_the_recent_p99():
    tally = run_of([record(at) for at in range(8)] + [record(8, 900)]).tally(clock=lambda: START + 10)
    ttft = tally.recent(10).metrics["ttft_ms"]
    assert (ttft.min, ttft.p50, ttft.p99) == pytest.approx((100, 100, 900), rel=0.01)


def test_intervals_hold_the_truth_though_requests_are_correlated():
    found = [synthetic_run(seed=seed, rate=5, output_tokens=3).summary().intervals for seed in range(40)]
    assert sum(each["tpot_ms.p50"].low < 20 < each["tpot_ms.p50"].high for each in found) >= 34
    assert all(each["tpot_ms.p50"].high < 1.2 * each["tpot_ms.p50"].low for each in found)
    assert "tpot_ms.p99" not in synthetic_run(rate=2).summary().intervals


def test_names_from_users_code_are_bounded():
    records = [failure(error=f"e{n}", scenario=f"user {n}", turn=n + 1) for n in range(150)]
    summary = summarise(records)
    assert len(summary["scenarios"]) == len(summary["errors"]) == MOST_NAMES + 1
    assert summary["scenarios"][OTHER]["requests"]["sent"] == summary["errors"][OTHER]["count"] == 50
    assert len(summary["turns"]) == MOST_TURNS


def test_memory_does_not_grow_with_requests_or_hours():
    run = run_of([], duration=None, stages=[Phase(start=START, rate=1)])
    tally, batch = (
        Tally(run.config, run.info),
        [record(n / 10, output_tokens=3, stage=0) for n in range(256)],
    )
    held = []
    tracemalloc.start()
    try:
        for _ in range(40):
            for each in batch:
                each.start += 600
            tally.add(batch)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert tally.counts.ok == 40 * 256
    assert max(held[20:]) < max(held[:20]) + 30_000


# A record holds whole microseconds.
times = st.none() | st.just(0.0) | st.floats(0, 1e7).map(lambda ms: round(ms, 3))
counts = st.none() | st.integers(0, 3) | st.integers(0, 10**9)
any_record = st.builds(
    Record,
    status=st.sampled_from(["ok", "ok", "failed", "cut_off", "dropped"]),
    error=st.sampled_from([None, "timeout", "abandoned", "tester_bug"]),
    start=st.floats(START - 1, START + 30),
    stage=st.none() | st.integers(0, 2),
    scenario=st.sampled_from(["default", "own"]),
    gaps=st.lists(st.floats(0, 50), max_size=4).map(lambda each: pack_gaps(sorted(each))),
    late_gaps=st.lists(st.integers(-1, 4), max_size=2).map(tuple),
    **dict.fromkeys(
        ("ttft_ms", "tpot_ms", "e2e_ms", "first_answer_ms", "silent_ms", "prefix_age_s", "audio_s"), times
    ),
    **dict.fromkeys(("send_lag_ms", "late_ms", "late_first_ms", "idle_ms"), st.just(0.0) | st.floats(0, 1e4)),
    **dict.fromkeys(("input_tokens", "output_tokens", "requested_tokens", "prompt_tokens"), counts),
    **dict.fromkeys(("cached_tokens", "ideal_cached_tokens", "items"), counts),
    **dict.fromkeys(("warmup", "probe", "buffered", "touched"), st.sampled_from([False, False, True])),
)


@pytest.mark.filterwarnings("error")
@settings(
    derandomize=True,
    max_examples=int(os.environ.get("EXAMPLES", "25")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(any_record, max_size=12), st.sampled_from([None, 20]))
def test_any_records_give_valid_figures_and_only_a_success_passes(records, duration):
    own = {"name": "own", "slo": {"e2e_ms": {"p50": 90}}}
    slo = {"ttft_ms": 100, "itl_ms": 30, "tpot_ms": {"p90": 20}, "max_error_rate": 0.5}
    plan = {"slo": slo, "workload.scenarios": [own], "load": {"rate": [1, 2], "duration": 10}}
    stages = [Phase(start=START + at, end=START + at + 10, rate=1 + at) for at in (0, 10)]
    summary = summarise(records, plan, duration=duration, stages=stages)
    assert exit_status(summary) != Exit.OK or summary["requests"]["ok"]
    assert summary["slo"]["good"] <= summary["requests"]["ok"] <= summary["requests"]["sent"]
    result = Result("run", msgspec.convert(summary, Summary))
    as_json([side_by_side([[result], [result]]), comparison := compare([result], [result])])
    assert comparison.result != "worse"
