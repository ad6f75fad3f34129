"""How scenarios with a load of their own are judged, and what a search makes of them."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from llm_users.metrics.answers.sweep import served_by
from llm_users.metrics.checks import Kind
from llm_users.reports.exports.csv import summary_csv
from tests.support.queues import Played, Queue, true_capacity
from tests.support.records import failure, record, run_of, synthetic_run, users

BATCH = {"workload.scenarios": [{"name": "chat"}, {"name": "batch", "rate": 20}]}


def requests(scenario, count, late=0, **fields):
    times = np.linspace(0, 10, count, endpoint=False).tolist()
    return [record(at, 900 if n < late else 100, scenario=scenario, **fields) for n, at in enumerate(times)]


def test_a_tenant_cannot_carry_the_main_load_to_a_pass():
    records = requests("chat", 100, late=2) + requests("batch", 200)
    summary = run_of(records, {**BATCH, "load.rate": 10, "slo.ttft_ms": 500}).summary()
    assert summary.outcome.missed(Kind.ATTAINMENT, "run").count == 100
    assert summary.load == summary.load_asked == "10 requests/s beside batch at 20 requests/s"


def test_a_tenant_with_the_runs_slo_fails_it_by_a_proved_miss_and_not_for_being_rare():
    settings, chat = {**BATCH, "load.rate": 30, "slo.ttft_ms": {"p95": 500}}, requests("chat", 300)
    assert run_of(chat + requests("batch", 5), settings).summary().outcome.passed
    missed = run_of(chat + requests("batch", 5, late=5), settings).summary().outcome
    assert missed.missed(Kind.PERCENTILE, "scenario").name == "batch"


def test_tenants_alone_must_prove_the_slo_themselves():
    settings = {"workload.scenarios": [{"name": "batch", "users": 1}], "slo.ttft_ms": {"p95": 500}}
    summary = run_of(requests("batch", 5), settings).summary()
    assert (summary.outcome.needs_samples, summary.load) == (True, "batch at 1 user")


def test_each_stage_has_the_figures_of_each_scenario_and_of_the_main_load():
    summary = synthetic_run(BATCH, rates=(10, 40), duration=10, scenarios=("chat", "batch")).summary()
    for stage in summary.stages:
        parts = stage.scenarios.values()
        assert sum(each.requests.sent for each in parts) == stage.requests.sent
        rates = [each.throughput.output_tokens_per_s for each in parts]
        assert sum(rates) == pytest.approx(stage.throughput.output_tokens_per_s)
        assert stage.main_load.throughput == stage.scenarios["chat"].throughput
        assert served_by(stage).load == stage.scenarios["chat"].requests.sent / 10
    assert '"scenario in stage","batch, 2: 40 requests/s"' in summary_csv(summary)


class Beside(Played):
    """A tenant sends at a steady rate to the same queue."""

    RATE = 8

    def _rows(self, load, *plan):
        return super()._rows(load + self.RATE, *plan)

    def _records(self, rows, load, began, stage):
        made = super()._records(rows, load, began, stage)
        for each in made if stage is not None else ():
            if random.Random(each.start).random() < self.RATE / (load + self.RATE):
                each.scenario = "batch"
        return made


def test_a_search_finds_what_fits_beside_a_tenant():
    queue, slo = Queue(slots=8, prefill=0.1, token=0.02, tokens=20), {"ttft_ms": {"p95": 600}}
    settings = {"slo": slo, "workload.scenarios": [{"name": "batch", "rate": Beside.RATE}], "search.peak": 50}
    settings["load.rate"] = 1  # As the plugin sets it for a search.
    result = Beside(queue, settings, seed=1).search()
    truth = true_capacity(queue, "rate", slo, 20_000) - Beside.RATE

    assert 0.7 * truth < result.capacity.value <= 1.03 * truth
    assert "beside batch at 8 requests/s, which the plan takes each replica to carry" in result.verdict
    assert "count conversations" not in result.verdict


def test_a_run_whose_main_load_sent_nothing_is_undecided():
    summary = run_of(requests("batch", 200), {**BATCH, "load.rate": 0.01}).summary()
    assert "the main load none" in summary.outcome.missed(Kind.DRAWN).reason


def test_tenants_alone_share_the_runs_slo_as_scenarios_do():
    tenants = [{"name": "a", "rate": 30}, {"name": "b", "rate": 1}]
    settings = {"workload.scenarios": tenants, "slo.ttft_ms": {"p95": 500}}
    assert run_of(requests("a", 300) + requests("b", 5), settings).summary().outcome.passed
    assert not run_of(requests("a", 300) + requests("b", 5, late=5), settings).summary().outcome.passed


@pytest.mark.parametrize(
    ("elsewhere", "silent"), [({"target": "b"}, True), ({"model": "b"}, True), ({}, False)]
)
def test_a_tenant_on_another_server_does_not_hide_that_the_main_one_is_silent(elsewhere, silent):
    chat = [each for each in requests("default", 200) if not 3 <= each.elapsed < 7] + [record(3, 4000)] * 2
    settings = {
        "targets.b.url": "http://b",
        "workload.scenarios": [{"name": "batch", "rate": 5, **elsewhere}],
    }
    summary = run_of(chat + requests("batch", 50), {**settings, "load.users": 2}).summary()
    assert bool(summary.outcome.missed(Kind.SILENCE)) == silent


@pytest.mark.parametrize("held", [None, "batch"])
def test_each_load_must_be_applied_by_itself(held):
    times = [users(2, http_429=12), users(40)]
    times[held is None].tenant = "batch"
    run = run_of(requests("chat", 50) + requests("batch", 50), {**BATCH, "load.users": 2}, user_time=times)
    check = run.summary().outcome.missed(Kind.HELD_OFF)
    assert (check.value, "for batch" in check.reason) == (0.4, bool(held))


def test_a_tenant_that_is_meant_to_be_turned_away_has_no_outage():
    tenant = {"name": "batch", "rate": 5, "slo": {"max_error_rate": 0.9}}
    refused = [failure(at / 5, "http_429", scenario="batch") for at in range(40)]
    records = requests("default", 50) + requests("batch", 10) + refused
    assert not run_of(records, {"workload.scenarios": [tenant], "load.rate": 5}).summary().outages


def test_a_tenant_on_another_server_costs_a_search_no_capacity():
    class Elsewhere(Played):
        def _records(self, rows, load, began, stage):
            made = super()._records(rows, load, began, stage)
            return made + [
                replace(each, scenario="batch", input_tokens=3000) for each in made if stage is not None
            ]

    queue, tenant = Queue(8, 0.1, 0.02, 20), {"name": "batch", "rate": 5, "target": "b"}
    settings = {"load.rate": 1, "targets.b.url": "http://b", "workload.scenarios": [tenant]}
    beside, alone = (each.search().capacity for each in (Elsewhere(queue, settings), Played(queue, {})))
    assert beside.value == pytest.approx(alone.value, rel=0.1)


def test_without_an_slo_a_search_stays_under_the_bend_that_a_large_tenant_leaves():
    queue = Queue(8, 0.1, 0.02, 20)
    settings = {"load.rate": 1, "workload.scenarios": [{"name": "batch", "rate": Beside.RATE}]}
    found = [Beside(queue, settings, seed).search().capacity.value for seed in range(2)]
    assert all(0.7 < value / (queue.most_per_s - Beside.RATE) < 0.95 for value in found)
