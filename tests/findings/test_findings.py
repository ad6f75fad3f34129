import re

import numpy as np
import pytest
from msgspec.structs import replace

from llm_users.metrics import findings
from llm_users.metrics.findings import rows
from llm_users.metrics.summary import Silence
from llm_users.reports.folder import upgrade
from tests.findings import planted
from tests.findings.planted import CAUSES, CONFIG, NOTHING_KNOWN, URLS, find, summary_with, trial
from tests.support.records import as_json, config_with, failure, record, run_of, sweep_run
from tests.support.served import Served, retimed, token_times


def kinds(records, summary=None):
    return [finding["kind"] for finding in find(records, summary).findings]


def served(**given):
    return Served(np.random.default_rng(0), **given)


@pytest.mark.parametrize("cause", CAUSES, ids=lambda cause: cause.__name__)
def test_a_planted_cause_is_named_first_with_its_size(cause):
    trials = [trial(cause, seed) for seed in range(20)]
    assert sum(sized and found[0] is named for found, named, sized in trials) >= 18
    assert sum(len(found) > 1 for found, _, _ in trials) <= 2


def test_healthy_runs_get_none():
    assert sum(bool(trial(planted.healthy, seed)[0]) for seed in range(40)) <= 2


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_a_server_that_is_full_from_the_first_moment_shows_its_slots(slots):
    model = served(users=(3 * slots,), slots=slots, prompts=((550, 550),), duration=60_000)
    (waiting,) = find(model.run()).findings
    assert (waiting["slots"], waiting["prefill_ms_per_1000_tokens"]) == (slots, None)
    assert waiting["prefill_ms"] == pytest.approx(40 + 0.05 * 550, rel=0.15)
    assert "1,000" not in waiting["text"]


def test_slots_show_even_where_prefill_varies_wildly():
    """As on llama.cpp with a busy CPU."""
    load = {"users": (6,), "slots": 2, "outputs": (5, 8), "duration": 60_000}
    runs = [Served(np.random.default_rng(seed), base=1200, step=300, noise=0.6, **load) for seed in range(10)]
    slots = [finding.get("slots") for model in runs for finding in find(model.run()).findings]
    assert slots.count(2) >= 7


def test_a_sweep_names_the_stage_from_which_waiting_dominates():
    summary = summary_with(stages=sweep_run(users=(2, 8, 16, 32), duration=1).summary().stages)
    (waiting,) = find(served(users=(2, 8, 16, 32), slots=8).run(), summary).findings
    assert 9 <= waiting["from_open_requests"] <= 16 and "stage 3 (16 users)" in waiting["text"]


@pytest.mark.parametrize(
    ("marks", "expected"), [("none", ["pauses"]), ("late_gaps", []), ("late_ms", []), ("an older record", [])]
)
def test_a_pause_of_ours_is_never_blamed_on_the_server(marks, expected):
    records = served(users=(12,), ramp=2000).run()
    for each in records:
        times = token_times(each) + 1000 * each.elapsed
        read = np.where(times % 1000 > 800, np.ceil(times / 1000) * 1000, times)
        retimed(each, read - 1000 * each.elapsed)
        if marks == "late_gaps":
            each.late_gaps = tuple(np.flatnonzero(each.gaps_ms > 100).tolist())
        elif marks == "late_ms":
            each.late_ms, each.touched = 200, True
    run = run_of([], definitions=1 if marks == "an older record" else 2).info
    (upgraded,) = upgrade.records_for_findings([records], run)
    assert kinds(upgraded) == expected


def test_our_late_sends_are_not_waiting():
    records = served(users=(2, 16)).run()
    for each in records:
        if each.stage:
            retimed(each, token_times(each) + 500).late_ms = 500
    assert kinds(records) == []


def test_pauses_on_a_server_that_is_always_prefilling_are_not_put_down_to_that():
    freezes = [(start, 300) for start in range(2000, 28_000, 2000)]
    model = served(rates=(20,), prompts=((1000, 4000),), freezes=freezes)
    (pauses,) = find(model.run()).findings
    assert pauses["cause"] is None and "by chance" in pauses["text"]


def test_the_picture_shows_the_streams_that_stood_still_and_the_prompt_that_held_them():
    model = served(users=(40,), ramp=3000, blocking=True, prompts=((20, 40),) * 60 + ((9000, 9000),))
    found = find(model.run())
    picture = as_json(found.picture)
    assert picture["pause_ms"] == pytest.approx(max(model.pauses), rel=0.1)
    (cause,) = [stream for stream in picture["streams"] if stream["cause"]]
    assert picture["cause_tokens"] == 9000 and cause["wait_ms"][1] > picture["pause_ms"] / 2
    assert 10 < len(picture["streams"]) <= 24
    ticks = np.concatenate([stream["tokens_ms"] for stream in picture["streams"]])
    assert (ticks < 0).sum() > 100 and not ((ticks > 30) & (ticks < picture["pause_ms"] - 30)).any()


def test_a_stream_whose_first_event_alone_is_passed_on_at_once():
    records = served(users=(8,), outputs=(80, 120)).run()
    for each in records:
        times = token_times(each)
        retimed(each, times[np.minimum((np.arange(len(times)) + 19) // 20 * 20, len(times) - 1)])
    (held,) = find(records).findings
    assert held["delay_ms"] == pytest.approx(19 * 20, rel=0.1) and "TTFT" not in held["text"]


@pytest.mark.parametrize(("wait", "expected"), [(0, ["held_back", "silence"]), (4000, ["silence"])])
def test_a_silence_explains_only_the_bursts_that_waited_for_it(wait, expected):
    records = served(users=(8,), outputs=(30, 40)).run()
    for each in records[::3]:
        times = token_times(each)
        retimed(each, np.full(len(times), times[-1] + wait)).buffered = True
    silence = Silence(total_s=4, longest_s=4, longest_at_s=5, share=0.3)
    assert sorted(each["kind"] for each in find(records, summary_with(silence=silence)).findings) == expected


def test_other_targets_are_no_replicas():
    records = served(users=(4,)).run() + served(users=(4,), url=URLS[1], step=50).run()
    assert kinds(records) == ["slow_replica"]
    apart = config_with({"targets.big.url": URLS[1]})
    assert findings.find(lambda: [records], NOTHING_KNOWN, apart).findings == []


def test_the_first_sender_of_a_prefix_has_missed_nothing():
    def shared(age):
        return [
            record(at, input_tokens=1000, ideal_cached_tokens=900, cached_tokens=900, prefix_age_s=1)
            if at % 2
            else record(
                at, 300, input_tokens=1000, ideal_cached_tokens=900, cached_tokens=0, prefix_age_s=age
            )
            for at in range(40)
        ]

    assert (kinds(shared(None)), kinds(shared(5))) == ([], ["cache_misses"])


def test_cache_misses_from_the_servers_metrics_alone():
    records = served(users=(8,), turns=6, prompts=((500, 1500),)).run()
    for each in records:
        each.cached_tokens = None
    said = [
        summary_with(tokens=replace(NOTHING_KNOWN.tokens, cached_from="metrics", cached_share=share))
        for share in (0.1, 0.7)
    ]
    assert [kinds(records, summary) for summary in (None, *said)] == [[], ["cache_misses"], []]


def test_findings_come_in_the_order_of_the_time_that_they_cost():
    model = served(users=(16,), slots=4, turns=6, miss=1, prompts=((500, 1500),), duration=60_000)
    assert kinds(model.run()) == ["waiting", "cache_misses"]


def test_windows_and_the_sample_change_little(monkeypatch):
    prompts = ((20, 100),) * 12 + ((4000, 9000),)
    records = served(users=(16,), slots=8, blocking=True, prompts=prompts, duration=200_000).run()
    whole = find(records).findings
    for name, size in {"WINDOW_ROWS": 300, "SAMPLE_ROWS": 400, "_BATCH_ROWS": 100}.items():
        monkeypatch.setattr(rows, name, size)
    parts = as_json(findings.find(lambda: ([each] for each in records), NOTHING_KNOWN, CONFIG).findings)
    assert [finding["kind"] for finding in parts] == ["waiting", "pauses"]
    assert parts[0]["wait_ms"] == pytest.approx(whole[0]["wait_ms"], rel=0.1)
    assert parts[1]["lost_share"] == pytest.approx(whole[1]["lost_share"], rel=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "made",
    [
        lambda at: failure(at),
        lambda at: failure(at, status="dropped", e2e_ms=None),
        lambda at: record(0, 0, 0, url=URLS[at % 2]),
        lambda at: record(at, output_tokens=1, input_tokens=None, ideal_cached_tokens=500),
        lambda at: record(at, tpot_ms=700, input_tokens=0, cached_tokens=9, ideal_cached_tokens=0),
        lambda at: record(at, None, None, None, e2e_ms=5, items=2, url=URLS[at % 2]),
        lambda at: record(at, warmup=True),
    ],
)
@pytest.mark.parametrize("count", [0, 1, 40])
def test_records_that_tell_nothing(made, count):
    assert findings.find(lambda: [[made(at) for at in range(count)]], NOTHING_KNOWN, CONFIG) == ([], None)


def advice(cause, settings, software=None, seed=0, **changes):
    records = [replace(each, **changes) for each in cause(np.random.default_rng(seed))[0]]
    records.sort(key=lambda each: each.start + each.e2e_ms / 1000)
    return findings.find(lambda: [records], NOTHING_KNOWN, config_with(settings), software).findings[0].text


@pytest.mark.parametrize(
    ("api", "software", "flags"),
    [
        ("tgi", None, ["--max-batch-prefill-tokens"]),
        ("openai-chat", "tgi", ["--max-batch-prefill-tokens"]),
        ("openai-chat", "vllm", ["--max-num-batched-tokens"]),
        ("openai-chat", None, []),
    ],
)
def test_advice_on_prefill_names_only_a_flag_that_this_server_has(api, software, flags):
    assert re.findall(r"--[\w-]+", advice(planted.blocking_prefill, {"target.api": api}, software)) == flags


def test_advice_on_the_cache_names_no_setting_that_is_on():
    assert "target.session_header" in advice(planted.cache_misses, {}, cached_tokens=1)
    routed = advice(planted.cache_misses, {"target.session_header": "X-Chat"}, cached_tokens=1)
    assert "target.session_header" not in routed and "route by X-Chat" in routed
    unmarked = {"target.api": "anthropic-messages", "target.params.cache_control": None}
    text = advice(planted.cache_misses, unmarked, cached_tokens=0)
    assert "cache_control" in text and "memory" not in text
