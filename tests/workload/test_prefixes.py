import random

import pytest
from msgspec.structs import replace

from llm_users import Record, Request
from llm_users.datatypes.messages import Media, message
from llm_users.reports.folder import read_records
from llm_users.workload import prefixes
from llm_users.workload.prefixes import PrefixTree, fingerprint
from tests.support.records import START, run_of


def words(seed, count):
    """Each is one token, of six characters."""
    rng = random.Random(seed)
    return "".join(f" {rng.randrange(10**5):05}" for _ in range(count))


def send(tree, request, start, tokens, reply="", **fields):
    fields = {"status": "ok", "prompt_tokens": tokens, "input_tokens": tokens, "e2e_ms": 1000} | fields
    record = Record(start=start, text=reply, **fields)
    if made := fingerprint(request, record):
        tree.add(record, made)
    return record


@pytest.mark.parametrize("shared", [100, 2000, 100_000])
def test_a_shared_prefix_is_found_within_one_percent(shared):
    tree, prefix = PrefixTree(), words("prefix", shared)
    first, second = (send(tree, Request(prefix + words(n, 500)), 10 * n, shared + 500) for n in (0, 1))
    assert (first.ideal_cached_tokens, first.prefix_age_s) == (0, None)
    assert second.ideal_cached_tokens == pytest.approx(shared, rel=0.01, abs=6)
    assert second.prefix_age_s == 9


def test_a_turn_repeats_the_prompt_and_reply_before_it_and_has_that_turns_age():
    tree, system = PrefixTree(), message("system", words("system", 300))
    history = [system, message("user", words(1, 400))]
    first = send(tree, Request(messages=history), 0, 700, words(2, 300))
    other = send(tree, Request(messages=[system, message("user", words(3, 400))]), 20, 700)
    history += [first.as_message(), message("user", words(4, 400))]
    second = send(tree, Request(messages=history), 31, 1400)
    assert other.ideal_cached_tokens == pytest.approx(300, abs=8)
    assert (second.ideal_cached_tokens, second.prefix_age_s) == (pytest.approx(1000, abs=12), 30)


def test_only_a_request_that_was_served_by_the_same_model_counts():
    tree, text = PrefixTree(), words(1, 500)
    assert send(tree, Request(text), 0, 500, status="failed").ideal_cached_tokens is None
    assert send(tree, Request(text), 5, 500).ideal_cached_tokens == 0
    assert send(tree, Request(text, model="lora"), 6, 500).ideal_cached_tokens == 0
    assert send(tree, Request(text), 6, 500).ideal_cached_tokens >= 494


def test_a_history_keeps_its_own_count_when_denser_text_follows():
    tree, history = PrefixTree(), [message("user", words(1, 1000))]
    first = send(tree, Request(messages=history), 0, 1000, "Yes")
    history += [first.as_message(), message("user", "{}" * 3000)]
    assert send(tree, Request(messages=history), 5, 7000).ideal_cached_tokens == pytest.approx(1000, abs=50)


def test_a_prefix_is_new_once_in_whatever_order_its_requests_end():
    tree, prefix = PrefixTree(), words("prefix", 500)
    records = [send(tree, Request(prefix + words(start, 100)), start, 600) for start in (3, 2, 1, 4)]
    assert [each.ideal_cached_tokens > 490 for each in records] == [False, True, True, True]
    assert [each.prefix_age_s for each in records] == [None, None, None, 0]


def test_tools_lead_every_prompt_and_a_new_image_ends_what_is_shared():
    tree, tools = PrefixTree(), [{"type": "function"}]
    found = [send(tree, Request(words(n, 100), tools=tools), n, 100, input_tokens=1105) for n in (1, 2)]
    assert [each.ideal_cached_tokens for each in found] == [0, 1000]
    for data in (b"one", b"two"):
        parts = [{"type": "media", "media": Media("image", "image/png", data)}, {"text": words(1, 500)}]
        record = send(tree, Request(messages=[message("user", parts)]), 9, 500, input_tokens=900)
        assert record.ideal_cached_tokens == 0


def test_memory_is_bounded_and_what_is_in_use_stays(monkeypatch):
    monkeypatch.setattr(prefixes, "_MOST_BYTES", 20_000)
    tree, prefix = PrefixTree(), words("prefix", 200)
    records = [send(tree, Request(prefix + words(n, 100)), n, 300) for n in range(300)]
    assert len(tree._nodes) < 70
    assert all(each.ideal_cached_tokens == pytest.approx(200, abs=8) for each in records[1:])


def test_each_part_of_a_prompt_counts_for_the_cache_chart_at_its_own_age(tmp_path):
    """The system prompt is always in use and stays cached. Each history rests for 23 s, and is lost."""
    tree, system, records = PrefixTree(), message("system", words("system", 4000)), []
    histories = [[system] for _ in range(12)]
    for turn in range(6):
        for agent, history in enumerate(histories):
            start = 24 * turn + 1.5 * agent
            history.append(message("user", words(f"{turn} {agent}", 300)))
            fields = {"cached_tokens": 4000 * bool(records), "ttft_ms": 50}
            records.append(send(tree, Request(messages=history), START + start, 4300 + 300 * turn, **fields))
    assert records[-1].fresher_prefixes == ((pytest.approx(4000, rel=0.02), 0.5),)
    run = run_of(records, duration=200)
    (stored,) = read_records(run.write(tmp_path / "run", finish=False))

    def hits(records):
        return {each.from_s: each.hit_share for each in run_of(records, duration=200).tally().charts().cache}

    assert hits(stored) == pytest.approx({0: 1, 5: 1, 20: 0}, abs=0.01)
    older = [replace(each, fresher_prefixes=()) for each in records]
    assert hits(older)[20] == pytest.approx(0.82, abs=0.02)


def test_a_conversation_that_shares_nothing_has_one_age():
    tree, history = PrefixTree(), []
    for turn in range(3):
        send(tree, Request(words(f"other {turn}", 100)), 10 * turn + 5, 100)
        history.append(message("user", words(turn, 100)))
        assert not send(tree, Request(messages=history), 10 * turn + 8, 100 * len(history)).fresher_prefixes
