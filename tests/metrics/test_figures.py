import pytest

from llm_users.datatypes.run_info import Phase
from tests.support.records import START, as_json, cut_off, exit_status, failure, record, run_of, summarise


@pytest.mark.parametrize(
    ("made", "done"),
    [
        (record(11.81), 0.5),
        (record(11.95), 0),
        (record(1.85, warmup=True), 0.7),
        (record(11, None, e2e_ms=4000), 0.25),
        (record(1, None, e2e_ms=20_000, warmup=True), 0.5),
        (record(5, status="cut_off"), 0),
    ],
)
def test_a_success_counts_by_the_share_of_its_work_inside_the_measured_time(made, done):
    summary = summarise([made], warmup=2, stages=[Phase(start=START + 2, users=1)])
    for group in (summary, *summary["stages"]):
        assert (
            group["throughput"]["requests_per_s"] == group["slo"]["goodput_per_s"] == pytest.approx(done / 10)
        )


def test_a_cached_count_that_is_left_out_is_0_if_any_reply_has_one():
    records = [record(ideal_cached_tokens=0), record(turn=2, cached_tokens=45, ideal_cached_tokens=50)]
    summary = summarise(
        [*records, record(ttft_ms=None, output_tokens=None, items=3, turn=3)], server_cached_share=0.9
    )
    assert (summary["tokens"]["cached_share"], summary["tokens"]["ideal_cached_share"]) == (0.45, 0.5)
    assert [tuple(turn["tokens"].values()) for turn in summary["turns"]] == [(0, 0), (0.9, 1), (None, None)]
    tokens = summarise([record()], server_cached_share=0.9)["tokens"]
    assert (tokens["cached_share"], tokens["cached_from"], tokens["ideal_cached_share"]) == (
        0.9,
        "metrics",
        None,
    )


def test_hits_and_ttft_by_the_age_of_the_prefix():
    fresh = record(ttft_ms=20, cached_tokens=36, ideal_cached_tokens=40, prefix_age_s=3)
    stale = record(ttft_ms=200, ideal_cached_tokens=40, prefix_age_s=9000)
    chart = as_json(run_of([fresh, stale, record()]).tally().charts().cache)
    found = [(each["from_s"], each["to_s"], each["hit_share"], each["ttft_ms"]["p50"]) for each in chart]
    assert found == [(2, 5, 0.9, 20), (3600, None, 0, 200)]


def test_reasoning():
    records = [record(first_answer_ms=ms, reasoning_tokens=6) for ms in (200, 260)]
    summary = summarise([*records, cut_off(1, 1.4, 100, 12)], {"slo.first_answer_ms": 250})
    found = [
        summary["metrics"][name]["mean"]
        for name in ("first_answer_ms", "reasoning_tokens", "user_tokens_per_s")
    ]
    assert found == [230, 6, 50] and summary["slo"]["misses"]["first_answer_ms"] == 2


def test_each_url_has_its_figures_whenever_it_first_appears():
    tally = run_of([record(url="http://a")] * 3).tally()
    tally.add([record(ttft_ms=300, url="http://b"), record(url="http://a")])
    urls = as_json(tally.summary().urls)
    assert {
        url: (each["requests"]["ok"], each["metrics"]["ttft_ms"]["max"]) for url, each in urls.items()
    } == {
        "http://a": (4, 100),
        "http://b": (1, 300),
    }


def test_the_ten_slowest_can_be_found_again():
    records = [record(n / 100, 100 + n % 600, id=f"r{n}") for n in range(700)]
    slowest = summarise([*records, failure(e2e_ms=5000, id="bad"), record(ttft_ms=9000, warmup=True)])[
        "slowest"
    ]
    assert [each["id"] for each in slowest] == ["bad", *(f"r{n}" for n in range(599, 590, -1))]


def test_embeddings_have_items_and_no_figures_or_warnings_about_output():
    records = [
        record(n / 20, None, output_tokens=None, e2e_ms=30, items=16, counted_by=None) for n in range(200)
    ]
    summary = summarise(records, {"target.api": "openai-embeddings", "slo.e2e_ms": 50, "cost_per_hour": 3.6})
    assert list(summary["throughput"].values()) == [20, 1000, None, 320]
    assert (summary["warnings"], exit_status(summary), summary["cost"]["per_million_tokens"]) == ([], 0, 1)
    assert summary["verdict"].endswith("median e2e 30 ms, 320 items/s.")


def test_the_input_of_embeddings_is_shared_out_like_their_items():
    throughput = summarise([record(9.9, None, output_tokens=None, e2e_ms=400, items=4)])["throughput"]
    assert (throughput["items_per_s"], throughput["input_tokens_per_s"]) == pytest.approx(
        (0.1, 1.25), rel=1e-4
    )


def test_audio_seconds_canaries_and_finish_reasons():
    stages = [Phase(start=START + at, end=START + at + 5, users=1) for at in (0, 5)]
    records = [
        record(1 + 5 * n, stage=n, canary=back, audio_s=10) for n, back in ((0, True), (1, True), (1, False))
    ]
    summary = summarise(
        [*records, record(finish_reason="stop"), failure(finish_reason="abort")], stages=stages
    )
    assert [stage["canary"]["share"] for stage in summary["stages"]] == [1, 0.5]
    assert (summary["throughput"]["audio_s_per_s"], summary["finish_reasons"]) == (3, {"abort": 1, "stop": 1})
