"""Findings agree with the tables, are about the loads that were asked for, and claim no more than shows."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from llm_users.datatypes.run_info import Phase
from llm_users.metrics import findings
from llm_users.metrics.finding import Prefill, Waiting
from llm_users.metrics.findings.candidate import time
from tests.support.records import START, record, run_of
from tests.support.served import Served, retimed, token_times

HARDWARE = re.compile("replicas|GPUs")


def served(seed=0, **given):
    return Served(np.random.default_rng(seed), **given)


def found_in(run, stages=None):
    summary = run.summary()
    records = sorted(run.records, key=lambda each: each.start + each.e2e_ms / 1000)
    return findings.find(lambda: [records], summary, run.config, stages=stages).findings, summary


def staged(model, settings=None):
    """A run with a stage for each of the model's rates, or a sweep of its users."""
    loads, over = model.rates or model.users, "rate" if model.rates else "users"
    each = model.duration / 1000 / len(loads)
    phases = [
        Phase(start=START + at * each, end=START + (at + 1) * each, **{over: load})
        for at, load in enumerate(loads)
    ]
    load = {"users": list(loads), "duration": each}
    if model.rates:
        load = {"stages": [{"rate": rate, "duration": each} for rate in loads]}
    return run_of(model.run(), {"load": load} | (settings or {}), duration=each * len(loads), stages=phases)


def plain(records, settings=None):
    return run_of([replace(each, stage=None) for each in records], settings, duration=30)


def just_over_capacity(seed, rates=(2, 7.5, 4, 7.5)):
    server = {"base": 300, "per_token": 0, "step": 100, "slots": 16, "noise": 0.02, "drift": 0}
    model = served(seed, rates=rates, duration=60_000 * len(rates), outputs=(5, 26), **server)
    return staged(model, {"slo.ttft_ms": {"p95": 700}})


@pytest.mark.parametrize("seed", range(3))
def test_just_over_the_capacity_of_fixed_slots_the_queue_is_named(seed):
    run = just_over_capacity(seed)
    (waiting,), summary = found_in(run, {1, 3})
    first, second = (summary.stages[index].metrics["ttft_ms"] for index in (1, 3))
    mean = (first.mean * first.count + second.mean * second.count) / (first.count + second.count)
    assert f"a mean TTFT of {time(mean)} at 7.5 requests/s (2 stages together)" in waiting.text
    assert waiting.slots == 16 and waiting.wait_ms + waiting.prefill_ms == pytest.approx(mean, abs=0.01)


def test_stages_in_which_nothing_was_slow_have_no_finding():
    run = just_over_capacity(0, rates=(2, 12))
    assert [len(found_in(run, stages)[0]) for stages in ({0}, {1}, (), {7})] == [0, 1, 0, 0]


@pytest.mark.parametrize("seed", range(2))
def test_tokens_that_slow_with_the_batch_are_no_queue(seed):
    model = served(seed, rates=(2, 10), duration=60_000, step=10, step_per_request=1)
    found, summary = found_in(staged(model, {"slo": {"tpot_ms": {"p95": 25}, "ttft_ms": {"p95": 500}}}), {1})
    assert not summary.stages[1].outcome.passed and found == []


def test_the_mean_of_a_sweep_s_stage_leaves_out_its_settling_as_the_table_does():
    run = staged(served(users=(2, 32), slots=8, duration=40_000))
    (waiting,), summary = found_in(run, {1})
    stage = summary.stages[1]
    assert stage.settling.requests and f"{time(stage.metrics['ttft_ms'].mean)} at 32 users," in waiting.text
    assert f"{time(summary.metrics['ttft_ms'].mean)} over all stages," in found_in(run)[0][0].text


def test_the_mean_is_the_table_s_though_the_tester_delayed_some_requests():
    model = served(users=(16,), slots=4, turns=6, miss=1, prompts=((500, 1500),))
    records = model.run()
    for each in records[::5]:
        each.ttft_ms += 800
        each.late_ms = each.late_first_ms = 800
    (waiting, cache), summary = found_in(plain(records))
    mean = f"a mean TTFT of {time(summary.metrics['ttft_ms'].mean)}"
    assert mean in waiting.text and mean in cache.text and "the tester's lateness" in waiting.text
    assert waiting.wait_ms == pytest.approx(np.mean(model.waits), rel=0.05)


def test_the_mean_of_one_target_of_several_is_called_that():
    other = "http://localhost:8081"
    records = served(users=(16,), slots=4).run() + served(users=(2,), url=other).run()
    (waiting,), _ = found_in(plain(records, {"targets.other.url": other}))
    assert " s on http://localhost:8080, " in waiting.text


def two_scenarios(lengths, models=(None, None), answered=(None, None)):
    rng = np.random.default_rng(0)
    records = [
        record(
            rng.uniform(0, 30),
            (100, 900)[at % 2] * rng.lognormal(0, 0.03),
            scenario="ab"[at % 2],
            input_tokens=lengths[at % 2],
            model=answered[at % 2],
        )
        for at in range(120)
    ]
    scenarios = [{"name": name, "model": model} for name, model in zip("ab", models, strict=True)]
    return found_in(plain(records, {"workload.scenarios": scenarios}))[0]


def test_the_cost_of_length_is_measured_only_within_one_model():
    assert [type(each) for each in two_scenarios((200, 4000))] == [Prefill]
    assert two_scenarios((200, 4000), models=("small", "large")) == []
    assert two_scenarios((200, 4000), answered=("small", "large")) == []


def test_a_few_tokens_of_a_template_are_no_difference_in_length():
    assert two_scenarios((500, 504)) == []


def test_models_that_share_a_server_share_its_slots():
    records = served(users=(24,), slots=8).run()
    for at, each in enumerate(records):
        each.model = f"adapter-{at % 3}"
    (waiting,), _ = found_in(plain(records))
    assert waiting.slots == 8


@pytest.mark.parametrize(
    ("step", "bound", "advised"), [(1, None, False), (1, 40, False), (20, 60_000, False), (20, 500, True)]
)
def test_hardware_is_advised_only_for_a_miss_and_a_time_that_is_not_small(step, bound, advised):
    records = served(users=(4,), slots=2, step=step, base=10, per_token=0, duration=10_000 * step**0.5).run()
    (waiting,), summary = found_in(plain(records, {"slo.ttft_ms": bound}))
    assert isinstance(waiting, Waiting) and (summary.metrics["ttft_ms"].mean < 100) == (step == 1)
    assert bool(HARDWARE.search(waiting.text)) == advised


@pytest.mark.parametrize(
    "given",
    [
        {"rates": (3,), "per_token": 0.2, "prompts": ((500, 12_000),)},
        {"users": (12,), "ramp": 3000, "blocking": True, "prompts": ((20, 100),) * 5 + ((4000, 9000),)},
    ],
)
def test_gpus_for_prefill_are_advised_only_for_a_miss(given):
    records = served(**given).run()
    texts = [found_in(plain(records, {"slo.e2e_ms": bound}))[0][0].text for bound in (None, 1000)]
    assert [bool(HARDWARE.search(text)) for text in texts] == [False, True]


@pytest.mark.parametrize("flagged", [True, False])
@pytest.mark.parametrize("ours", [True, False])
def test_bursts_that_follow_a_pause_of_the_tester_are_not_put_down_to_a_proxy(flagged, ours):
    """While we do not read, TCP holds the rest back. Only the gaps of the first late read are marked."""
    records = served(users=(8,), outputs=(80, 120)).run()
    for each in records:
        times = token_times(each) + 1000 * each.elapsed
        retimed(each, np.ceil(times / 500) * 500 - 1000 * each.elapsed).buffered = flagged
        each.late_gaps = tuple(range(10)) if ours else ()
    found, summary = found_in(plain(records))
    said = " ".join([*summary.warnings, *(each.text for each in found)])
    assert ("nginx" in said, "the tester's pauses" in said, bool(found)) == (not ours, ours, not ours)
