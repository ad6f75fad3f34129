"""Which percentiles and rows the tables show."""

import numpy as np
import pytest
from msgspec.structs import replace

from llm_users.reports.exports.markdown import summary_markdown
from llm_users.reports.text import facts, tables
from llm_users.reports.text.percentiles import tail
from llm_users.text.wording import number
from tests.support.records import cut_off, flow, record, run_of, synthetic_run
from tests.support.reports import report_of


def column(table, title, unit):
    at = [(each.title, each.unit) for each in table.columns].index((title, unit))
    return [row[at].text for row in table.rows]


def latency_columns(table):
    return [f"{each.title} {each.unit.removesuffix(', ms')}" for each in table.columns if "ms" in each.unit]


@pytest.mark.parametrize(
    ("slo", "shown"),
    [
        ({}, ["TTFT p50", "TTFT p99", "TPOT p50"]),
        ({"ttft_ms": {"p95": 900}}, ["TTFT p50", "TTFT p95", "TPOT p50"]),
        (
            {"ttft_ms": {"p75": 900}, "tpot_ms": {"p99.9": 90}},
            ["TTFT p50", "TTFT p75", "TPOT p50", "TPOT p99.9"],
        ),
        ({"ttft_ms": {"p90": 1, "p95": 900}}, ["TTFT p50", "TTFT p90", "TPOT p50"]),
        (
            {"itl_ms": {"p95": 90}, "e2e_ms": {"p50": 9}},
            ["TTFT p50", "TTFT p99", "TPOT p50", "e2e p50", "ITL p95"],
        ),
    ],
    ids=["no bound", "p95", "any percentile", "the one that missed", "other figures"],
)
def test_stages_and_scenarios_show_the_percentile_that_is_bounded(slo, shown):
    summary = synthetic_run({"slo": slo}, rates=(5, 10), duration=10, scenarios=("a", "b")).summary()
    for table, groups in (
        (tables.stages(summary, None), summary.stages),
        (tables.breakdowns(summary)[1], summary.scenarios.values()),
    ):
        assert latency_columns(table.narrow()) == shown
        for name in slo.get("ttft_ms", ()):
            judged = [b.value for group in groups for b in group.slo.percentiles if f"p{b.percent:g}" == name]
            assert [each.rstrip("*") for each in column(table, "TTFT", f"{name}, ms")] == [
                *map(number, judged)
            ]


def test_a_tail_is_the_value_that_was_judged():
    records = [record(at / 10) for at in range(80)] + [cut_off(at / 10, 10) for at in range(20)]
    summary = run_of(records, {"slo.ttft_ms": {"p90": 500}}).summary()
    assert tail(summary, "tpot_ms")[0] == "p99"
    name, cell = tail(summary, "ttft_ms")
    assert name == "p90" and cell.text != "100" and summary.metrics["ttft_ms"].p90 == 100


def test_a_bound_of_one_scenario_does_not_pass_for_the_figure_of_all():
    own = [{"name": "a", "slo": {"ttft_ms": {"p90": 500}}}, {"name": "b"}]
    records = [record(at / 20, (100, 900)[at % 2], scenario="ab"[at % 2]) for at in range(100)]
    summary = run_of(records, {"workload.scenarios": own}).summary()
    assert [tail(group, "ttft_ms").cell.text for group in (summary, summary.scenarios["a"])] == ["900", "100"]


def test_flows_show_the_percentile_that_is_bounded():
    flows = [flow(at / 10, 100 + at) for at in range(80)]
    summary = run_of([record()], {"slo.flow_ms": {"p75": 500}}, flows=flows).summary()
    assert float(*column(tables.breakdowns(summary)[0], "p75", "ms")) == pytest.approx(159, abs=2)


@pytest.mark.parametrize("own_slos", [False, True])
def test_of_many_scenarios_only_a_page_shows_more_than_the_worst_few(own_slos):
    rng, slo = np.random.default_rng(0), {"ttft_ms": {"p95": 500}}
    names = [f"tenant-{number}" for number in range(40)]
    records = [record(at / 40, rng.uniform(50, 150), scenario=names[at % 40]) for at in range(400)]
    records = [replace(each, ttft_ms=900) if each.scenario == "tenant-33" else each for each in records]
    scenarios = [{"name": name, "slo": slo if own_slos else None} for name in names]
    run = run_of(records, {"workload.scenarios": scenarios} | ({} if own_slos else {"slo": slo}))
    summary = run.summary()
    cut = [table for table in tables.in_brief(summary, None) if table.worst_first]
    assert len(cut) == 1 + own_slos
    for table in cut:
        assert [row[-1].text for row in table.rows] == ["missed", *["undecided"] * 4]
        assert "tenant-33" in table.rows[0][0].text and "And 35 more (35 undecided)" in table.note
    assert summary_markdown(summary).count("tenant-") < 25
    page = report_of(run)
    assert all(f">{name}<" in page for name in names)


def test_a_cost_has_its_unit():
    summary = run_of([record()], {"cost_per_hour": 4}).summary()
    assert "in the unit of `cost_per_hour`" in facts.facts(summary, None)["Cost"]
