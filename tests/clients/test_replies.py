"""Counts, timings and text from replies that succeed."""

import gzip
import zlib
from importlib.resources import files

import pytest

from llm_users.clients import Client, ServerInfo
from llm_users.config import Target
from llm_users.datatypes.request import Request
from llm_users.workload import load_tokenizer
from tests.support.clients import REQUEST, client_for, parse, play
from tests.support.mock import (
    CLOSE,
    DONE,
    HANG,
    LAST_CHUNK,
    STREAM_HEAD,
    Mock,
    chat,
    chunk,
    event,
    response,
    stream,
    tgi,
    usage,
)

STOP = chat(finish="stop")
GZIP_HEAD = STREAM_HEAD.replace(b"OK\r\n", b"OK\r\nContent-Encoding: gzip\r\n")


def test_wrong_token_counts_no_usage_and_no_start_marker(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = dict.fromkeys(
        ["<s>", "?", "Hello", *files("llm_users.workload").joinpath("words.txt").read_text().split()]
    )
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    count = load_tokenizer(str(tmp_path / "tokenizer.json"), None).count
    record = play(stream(chat("Hello"), chat(" there"), STOP, DONE), count=count)
    assert (record.output_tokens, record.counted_by) == (2, "tokenizer")


def test_wrong_token_counts_whole_or_a_letter_an_event():
    answer = "the same four words"
    for pieces in ([answer], answer):
        record = play(stream(*map(chat, pieces), STOP, DONE))
        assert (record.text, record.output_tokens, record.counted_by) == (answer, 4, "tokenizer")


def test_events_are_counted_when_nothing_better_is_known():
    record = play(stream(chat("a b"), chat("c"), STOP), count=None)
    assert (record.output_tokens, record.counted_by, record.input_tokens) == (2, "events", None)


@pytest.mark.parametrize("count", [0, -1, 2**64 - 1])
def test_a_usage_block_that_cannot_be_true_is_not_believed(count):
    record = play(stream(chat("a b"), STOP, usage(count, prompt=count), DONE))
    assert (record.input_tokens, record.output_tokens, record.counted_by) == (3, 2, "tokenizer")


def test_a_long_text_is_counted_off_the_loop():
    import threading

    threads = []
    play(stream(chat("a " * 5000), STOP), count=lambda text: threads.append(threading.get_ident()) or 1)
    assert sorted(thread == threading.get_ident() for thread in threads) == [False, True]


@pytest.mark.parametrize(
    ("api", "params", "script"),
    [
        ("tgi", {"return_full_text": True}, response(200, [{"generated_text": "one two three four"}])),
        (
            "openai-completions",
            {"echo": True},
            stream(*(event({"choices": [{"text": text}]}) for text in ("one two", " three four")), STOP),
        ),
    ],
)
def test_an_echoed_prompt_is_not_output(api, params, script):
    record = play(script, api, params=params)
    assert (record.text, record.output_tokens) == (" four", 1)


def test_wrong_ttft_role_only_event_first():
    record = parse(stream(chat(role="assistant"), chat(""), 0.3, chat("Hi"), STOP, DONE))
    assert record.ttft_ms == 300
    assert record.tpot_ms is None


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning": "let me "},
        {"reasoning_content": "let me "},
        {"reasoning": "let me ", "reasoning_content": "let me "},
        {"tool_calls": [{"index": 0, "function": {"arguments": "let me "}}]},
    ],
)
def test_wrong_ttft_reasoning_first(delta):
    record = parse(stream(0.1, chat(**delta), 0.4, chat("Yes"), STOP, DONE))
    assert (record.ttft_ms, record.e2e_ms) == (100, 500)
    assert (record.text, record.output_tokens) == ("Yes", 3)


@pytest.mark.parametrize(
    "respell",
    [
        lambda data: data.replace(b"data: ", b"data:"),
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b": keep-alive\n\n" + data,
        lambda data: b"data:\n\nevent: ping\ndata: hello\n\nevent: message\nid: 4\n" + data,
        lambda data: data.replace(b", ", b",\ndata: "),
    ],
)
@pytest.mark.parametrize("api", ["tgi", "openai-chat"])
def test_sse_parsing_other_spellings(api, respell):
    events = [tgi("a"), tgi(" b", "a b", generated_tokens=2)]
    events = events if api == "tgi" else [chat("a"), chat(" b"), STOP, usage(2), DONE]
    record = parse(stream(*map(respell, events)), api)
    assert (record.status, record.text, record.output_tokens, len(record.gaps_ms)) == ("ok", "a b", 2, 1)


def test_sse_parsing_chinese_a_byte_at_a_time():
    raw = b"".join(stream(chat("你好,世界"), STOP, DONE))
    record = play(step for byte in raw for step in (bytes([byte]), 0.0002))
    assert (record.status, record.text) == ("ok", "你好,世界")


def test_sse_parsing_usage_with_no_choices():
    record = play(stream(chat("a"), chat("b"), STOP, 0.02, usage(7, prompt=11), DONE))
    assert (record.input_tokens, record.prompt_tokens, record.output_tokens) == (11, 3, 7)
    assert len(record.gaps_ms) == 1


def test_json_that_is_not_quite_valid():
    texts = [rb'"\ud83d"', rb'"\ude00"', b'"\xff"', b'[{"type":"text","text":"!"}]']
    events = [b'data: {"p":NaN,"choices":[{"delta":{"content":%s}}]}\n\n' % text for text in texts]
    assert play(stream(*events, STOP)).text == "😀\ufffd!"


@pytest.mark.parametrize(
    "script",
    [
        stream(chat("a"), STOP),
        stream(chat("a"), STOP, end=CLOSE),
        stream(chat("a"), STOP, DONE, end=HANG),
        stream(chat("a"), usage(1), DONE),
        [b"HTTP/1.0 200 OK\r\n\r\n", chat("a"), STOP, CLOSE],
        [b"HTTP/1.1 100 Continue\r\nContent-Encoding: br\r\n\r\n", *stream(chat("a"), STOP)],
        response(200, chat("a") + STOP, content_type="text/plain"),
    ],
)
def test_ways_to_frame_and_end_a_good_stream(script):
    record = play(script)
    assert (record.status, record.text) == ("ok", "a")
    assert record.ttft_ms is not None


@pytest.mark.parametrize("asked_to_stream", [False, True])
def test_a_whole_reply_has_no_token_timings(asked_to_stream):
    message = {"content": "a b", "reasoning": "hm"}
    record = play(response(200, {"choices": [{"message": message}]}), stream=asked_to_stream)
    assert (record.text, record.output_tokens, record.ttft_ms, record.tpot_ms) == ("a b", 3, None, None)


def test_tgi_counts_from_headers():
    script = response(200, {"generated_text": "a"}, x_prompt_tokens=9, x_generated_tokens=2)
    record = play(script, "tgi", stream=False)
    assert (record.input_tokens, record.output_tokens, record.counted_by) == (9, 2, "server")


def test_an_event_of_16_mib_and_a_prompt_of_8():
    with Mock(stream(chat("x" * (16 << 20)), STOP)) as mock:
        record = client_for(mock.url, count=None).send(Request("y" * (8 << 20)))
    assert len(record.text) == 16 << 20
    assert len(mock.posts[0].json["messages"][0]["content"]) == 8 << 20


def test_buffering_gzip_is_not_asked_for():
    steps = [0.05, chat("a ")] * 12 + [STOP]

    def script(seen):
        if seen.headers["accept-encoding"] == "identity":
            return stream(*steps)
        return [0.6, GZIP_HEAD, chunk(gzip.compress(b"".join(steps[1::2]) + STOP)), LAST_CHUNK]

    record = play(script)
    assert record.gaps_ms.mean() > 30
    assert not record.buffered


def test_a_gzip_reply_is_read_as_it_comes():
    packer = zlib.compressobj(wbits=31)
    first = packer.compress(chat("a")) + packer.flush(zlib.Z_SYNC_FLUSH)
    rest = packer.compress(chat("b") + STOP) + packer.flush()
    record = play([GZIP_HEAD, chunk(first), 0.3, chunk(rest), LAST_CHUNK])
    assert record.text == "ab"
    assert record.gaps_ms[0] > 100


def test_buffering_forty_events_in_one_write():
    record = play(stream(0.2, chat("a ") * 40 + STOP + DONE))
    assert record.buffered


def test_speculative_decoding_is_not_buffering():
    assert not play(stream(*[0.02, chat("a ") * 6] * 6, STOP)).buffered


def test_on_token_sees_each_token_with_its_time():
    seen = []
    with Mock(stream(chat(reasoning="a"), 0.02, chat("b"), STOP)) as mock:
        record = client_for(mock.url).send(REQUEST, on_token=lambda *token: seen.append(token))
    assert [(text, kind) for text, _, kind in seen] == [("a", "reasoning"), ("b", "answer")]
    assert seen[0][1] == pytest.approx(record.ttft_ms, abs=0.001)


@pytest.mark.parametrize(
    ("events", "params", "status"),
    [(5, {}, "ok"), (4, {}, "failed"), (2, {"max_tokens": 2}, "ok"), (5, {"n": 2}, "failed")],
)
def test_done_needs_no_finish_reason_after_all_the_tokens_asked_for(events, params, status):
    assert play(stream(*[chat("a ")] * events, DONE), params=params).status == status


def test_tgi_events_count_before_an_estimate_from_words():
    token = {"token": {"text": "ab"}}
    with Mock(stream(event(token), event(token), event(token | {"generated_text": "ababab"}))) as mock:
        client = Client(Target(url=mock.url), ServerInfo(), load_tokenizer("words", None).count, exact=False)
        record = client.send(REQUEST)
        client.close()
    assert (record.output_tokens, record.counted_by) == (3, "events")
