"""How scenarios with a load of their own are judged, and what a search makes of them."""

import random

import numpy as np
import pytest

from llm_users.metrics.answers.sweep import served_by
from llm_users.metrics.checks import Kind
from llm_users.reports.exports.csv import summary_csv
from tests.support.queues import Played, Queue, true_capacity
from tests.support.records import record, run_of, synthetic_run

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
