import pytest

from llm_users.reports.exports.prometheus import exposition
from tests.support.pages import prometheus_samples, reading_of
from tests.support.records import failure, record, run_of


def samples(*arguments):
    return prometheus_samples(exposition(*arguments).decode())


def test_before_any_run_there_is_only_the_state():
    assert samples(None, None, "idle") == {"running": 0, 'state{state="idle"}': 1}


def test_a_running_run_gives_totals_and_recent_figures_in_base_units():
    run = run_of([*(record(at) for at in range(8)), failure(1), failure(2, "timeout")])
    found = samples(run.tally(), reading_of(run), "running")
    expected = {
        "running": 1,
        'requests_total{status="ok"}': 8,
        'requests_total{status="failed"}': 2,
        'failures_total{kind="timeout"}': 1,
        "output_tokens_total": 80,
        "output_tokens_per_second": 8,
        "error_ratio": 0.2,
        "requests_in_flight": 3,
        "tester_trusted": 1,
        'ttft_seconds{percentile="50"}': pytest.approx(0.1, rel=0.01),
        'tpot_seconds{percentile="99"}': pytest.approx(0.02, rel=0.01),
    }
    assert {name: found[name] for name in expected} == expected


def test_after_a_run_the_totals_stay_and_the_recent_figures_go():
    found = samples(run_of([record()]).tally(), None, "ended")
    assert (found["running"], found['requests_total{status="ok"}']) == (0, 1)
    assert not [name for name in found if "second" in name]


def test_what_was_not_measured_is_left_out_and_labels_are_escaped():
    run = run_of([failure(1, 'a"b\\c\nd')])
    found = samples(run.tally(), reading_of(run), "running")
    assert found[r'failures_total{kind="a\"b\\c\nd"}'] == 1
    assert not [name for name in found if "percentile" in name]
