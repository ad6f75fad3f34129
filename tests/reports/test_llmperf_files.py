"""llmperf's files, held against a pair that llmperf itself wrote."""

import json
from pathlib import Path

import pytest

from llm_users.reports.exports import llmperf
from tests.support.records import failure, record

FIXTURES = Path(__file__).parents[1] / "fixtures/llmperf"
SUMMARY = json.loads((FIXTURES / "org-m-1-5_100_10_summary.json").read_text())
RESPONSES = json.loads((FIXTURES / "org-m-1-5_100_10_individual_responses.json").read_text())


def figures_of(*records):
    return llmperf.results(llmperf.responses(records, count_template=True), llmperf.run_seconds(records))


def test_llmperfs_own_responses_give_llmperfs_own_summary():
    seconds = 3 * 60 / SUMMARY["results_num_completed_requests_per_min"]
    settings = {key: SUMMARY[key] for key in list(SUMMARY)[2:8]}
    settings["additional_sampling_params"] = {"temperature": 0}
    stem = llmperf.file_stem("org/m-1.5", 100, 10)
    ours = llmperf.summary(stem, settings, llmperf.results(RESPONSES, seconds), {"a": "1"})
    assert [(key, type(value)) for key, value in ours.items()] == [(k, type(v)) for k, v in SUMMARY.items()]
    assert ours | {"timestamp": SUMMARY["timestamp"]} == pytest.approx(SUMMARY)


@pytest.mark.parametrize(
    ("model", "stem"), [("a//b--c", "a-b-c_5_6"), ("../x y", "-x-y_5_6"), ("模型:7b", "模型-7b_5_6")]
)
def test_a_model_name_becomes_a_file_name(model, stem):
    assert llmperf.file_stem(model, 5, 6) == stem


def test_a_response_keeps_llmperfs_definitions_with_true_counts():
    sent = record(ttft_ms=500, tpot_ms=10, output_tokens=10, connect_ms=10, e2e_ms=790, prompt_tokens=42)
    (entry,) = llmperf.responses([sent], count_template=False)
    assert list(entry) == list(RESPONSES[0])
    assert list(entry.values()) == pytest.approx([None, "", 0.06, 0.51, 0.8, 12.5, 52, 10, 42])
    assert llmperf.responses([sent], count_template=True)[0]["number_input_tokens"] == 50


def test_responses_are_in_the_order_of_ending_and_the_run_lasts_to_the_last():
    records = [record(0, ttft_ms=3000, output_tokens=1), record(1, ttft_ms=100, output_tokens=1)]
    assert [entry["ttft_s"] for entry in llmperf.responses(records, count_template=True)] == [0.1, 3]
    assert figures_of(*records)["num_completed_requests_per_min"] == pytest.approx(40)


def test_failures_are_kept_and_stay_out_of_the_statistics():
    records = [
        record(),
        failure(1, "http_429", "slow down"),
        failure(2, "http_429"),
        failure(3, "stream_cut", None),
        record(4, status="cut_off", error="cut_off", output_tokens=500),
    ]
    entries = llmperf.responses(records, count_template=True)
    assert [entry["error_code"] for entry in entries] == [None, 429, 429, -1, -1]
    assert [entries[1]["error_msg"], entries[3]["error_msg"]] == ["slow down", "stream_cut"]
    assert {entry["ttft_s"] for entry in entries[1:]} == {None}
    figures = figures_of(*records)
    assert (figures["num_requests_started"], figures["number_errors"], figures["error_rate"]) == (5, 4, 0.8)
    assert figures["error_code_frequency"] == "{429: 2, -1: 2}"
    assert figures["number_output_tokens"]["max"] == "10"
    assert "Error Code Frequency\n{429: 2, -1: 2}\n" in llmperf.console_text(figures)


@pytest.mark.parametrize("only", [record(), record(ttft_ms=None, e2e_ms=9.0), failure(e2e_ms=None)])
def test_what_one_request_leaves_undefined_is_null(only, tmp_path):
    llmperf.save(tmp_path / "a.json", llmperf.summary("a", {}, figures_of(only), {}))
    saved = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert [key for key in saved if key.startswith("results")] == [
        k for k in SUMMARY if k.startswith("results")
    ]
    assert saved["results_ttft_s_stddev"] is None
    assert (saved["results_ttft_s_mean"] is None) == (only.ttft_ms is None)


def test_an_earlier_file_is_moved_aside(tmp_path):
    moved = [llmperf.save(tmp_path / "a.json", run) for run in range(3)]
    assert moved == [None, tmp_path / "a.json.1", tmp_path / "a.json.2"]
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"a.json.1": "0", "a.json.2": "1", "a.json": "2"}
