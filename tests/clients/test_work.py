"""Replies that end in order, with and without the work that was asked for."""

import pytest
from msgspec.structs import replace

from llm_users.clients.recording import Recorder
from llm_users.clients.reply import Reply
from llm_users.datatypes.api import find_api
from llm_users.datatypes.messages import Media, message
from llm_users.datatypes.request import Request
from tests.support.clients import parse, play
from tests.support.mock import CLOSE, DONE, chat, event, response, stream, tgi, usage

ASK = Request("one two three", 150)
LONG = Request("word " * 8000, 5)
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def reply(*events, finish="stop", output=None, prompt=3, **details):
    paced = [step for each in events for step in (0.02, each)]
    return stream(*paced, chat(finish=finish), usage(output or len(events), prompt, **details), DONE)


def turns(*contents):
    return Request(
        messages=[
            message(role, text) for role, text in zip(("user", "assistant", "user"), contents, strict=True)
        ]
    )


@pytest.mark.parametrize(
    ("request_", "counted", "cached", "exact", "cut"),
    [
        (LONG, 2050, None, True, True),
        (LONG, 5900, None, True, True),
        (LONG, 6100, None, True, False),
        (LONG, 4100, None, False, False),
        (LONG, 3900, None, False, True),
        (LONG, 2050, 0, True, True),
        (LONG, 2050, 5950, True, False),
        (LONG, 1, None, True, False),
        (replace(LONG, new_tokens=8000), 1, None, True, True),
        (replace(LONG, new_tokens=2000), 2050, None, True, False),
        (replace(LONG, new_tokens=2000), 2050, 0, True, True),
        (turns("word " * 8000, "yes", "word " * 100), 110, None, True, False),
        (turns("word " * 100, "thought " * 8000, "word " * 100), 220, 0, True, False),
        (Request("word " * 60), 10, None, True, False),
    ],
)
def test_a_prompt_is_cut_unless_a_cache_or_a_template_explains_its_count(
    request_, counted, cached, exact, cut
):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    record = parse(reply(chat("a"), prompt=counted, **details), request=request_, exact=exact)
    assert record.error == ("prompt_cut" if cut else None)


@pytest.mark.parametrize(("counted", "error"), [(1000 + 80, None), (512, "prompt_cut")])
def test_a_reranker_may_count_the_query_once(counted, error):
    request = Request("word " * 80, texts=["word " * 100] * 10)
    results = [{"index": index, "score": 1} for index in range(10)]
    answer = response(200, {"results": results, "usage": {"total_tokens": counted}})
    assert parse(answer, "rerank", request).error == error


@pytest.mark.parametrize(
    ("tokens", "finish", "target", "error"),
    [
        (1, "length", {"ignore_eos": True}, "reply_cut"),
        (100, "length", {"params": {"ignore_eos": True}}, "reply_cut"),
        (100, "length", {"params": {"min_tokens": 150}}, "reply_cut"),
        (149, "length", {"ignore_eos": True}, None),
        (1, "stop", {"ignore_eos": True}, None),
        (1, "length", {}, None),
        (20, "length", {"ignore_eos": True, "params": {"max_tokens": 20}}, None),
        (150, "length", {"ignore_eos": True, "params": {"n": 4}}, None),
        (3, "engine_dead", {}, "server_error"),
        (150, "something_new", {}, None),
    ],
)
def test_a_reply_that_ends_early(tokens, finish, target, error):
    record = parse(reply(chat("a"), finish=finish, output=tokens), request=ASK, **target)
    assert record.error == error and (not error or finish in record.message)


def test_a_limit_in_an_apis_own_words_is_the_one_that_was_asked_for():
    steps = stream(tgi("a"), tgi("b", "ab", generated_tokens=2))
    assert parse(steps, "tgi", ASK, ignore_eos=True, params={"max_new_tokens": 2}).status == "ok"
    assert parse(steps, "tgi", ASK, ignore_eos=True).error == "reply_cut"


@pytest.mark.parametrize(
    ("tokens", "closing", "error"),
    [
        (3, [CLOSE], "stream_cut"),
        (3, [], "stream_cut"),
        (3, [DONE], None),
        (3, [usage(3), CLOSE], None),
        (20, [CLOSE], None),
    ],
)
def test_a_finish_reason_on_every_chunk_does_not_mark_the_end(tokens, closing, error):
    assert play(stream(*[chat(" a", "stop")] * tokens, *closing), request=Request("Hi", 20)).error == error


@pytest.mark.parametrize(
    ("choice", "finish", "error"),
    [
        ("required", "stop", "bad_tool_call"),
        ({"type": "function", "function": {"name": "weather"}}, "stop", "bad_tool_call"),
        ("required", "length", None),
        ("auto", "stop", None),
    ],
)
def test_a_call_that_was_required(choice, finish, error):
    request = replace(ASK, tools=TOOLS, params={"tool_choice": choice})
    assert parse(reply(chat("Sunny"), finish=finish), request=request).error == error


@pytest.mark.parametrize(
    ("name", "arguments", "finish", "broken", "cut"),
    [
        ("weather", '{"city": "Oslo"}', "tool_calls", 0, 0),
        ("weather", "", "tool_calls", 0, 0),
        ("weather", '{"city": "Os', "tool_calls", 1, 0),
        ("weather", '{"city": "Os', "length", 0, 1),
        (None, "{}", "tool_calls", 1, 0),
        ("clock", "{}", "tool_calls", 1, 0),
    ],
)
def test_broken_calls_are_counted(name, arguments, finish, broken, cut):
    call = chat(tool_calls=[{"index": 0, "function": {"name": name, "arguments": arguments}}])
    record = parse(reply(call, finish=finish), request=replace(ASK, tools=TOOLS))
    assert (record.status, record.calls, record.broken_calls, record.cut_calls) == ("ok", 1, broken, cut)


def test_a_call_of_another_tool_than_the_one_that_was_chosen():
    call = chat(tool_calls=[{"index": 0, "function": {"name": "clock", "arguments": "{}"}}])
    params = {"tools": TOOLS, "tool_choice": TOOLS[0]}
    record = parse(reply(call, finish="tool_calls"), request=ASK, params=params)
    assert (record.error, record.broken_calls) == ("bad_tool_call", 1)


def with_media(*media):
    parts = [{"type": "text", "text": "What is this?"}, *({"type": "media", "media": each} for each in media)]
    return Request(max_tokens=5, messages=[message("user", parts)])


IMAGE, SOUND = Media("image", "image/png", b"AAAA"), Media("audio", "audio/wav", b"AAAA", 30)
WORDS = [chat(f" word{n}") for n in range(100)]


@pytest.mark.parametrize(
    ("steps", "request_", "doubts"),
    [
        (reply(*WORDS), ASK, ()),
        (reply(*WORDS[:60]), Request("Hi", 5), ("too_long",)),
        (reply(*[chat(" the")] * 100), ASK, ("one_word",)),
        (reply(chat("No"), finish="content_filter"), ASK, ("refused",)),
        (reply(chat(refusal="No")), ASK, ("refused",)),
        (reply(chat("a"), prompt=20), with_media(IMAGE, IMAGE), ("media_uncounted",)),
        (reply(chat("a"), prompt=20), with_media(SOUND), ("media_uncounted",)),
        (reply(chat("a"), prompt=190), with_media(IMAGE, IMAGE), ()),
    ],
)
def test_doubts_about_a_success(steps, request_, doubts):
    record = parse(steps, request=request_)
    assert record.status == "ok"
    assert record.doubts == doubts


@pytest.mark.parametrize(("counted", "doubts"), [(20, ()), (1000, ("overcounted",))])
def test_a_count_that_the_text_of_a_whole_reply_cannot_explain(counted, doubts):
    choice = {"message": {"content": " a b" * 10}, "finish_reason": "stop"}
    whole = response(200, {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": counted}})
    record = parse(whole, request=Request("Hi", 1000), stream=False)
    assert (record.status, record.doubts) == ("ok", doubts)


def test_a_stream_with_far_more_tokens_than_text_loses_its_tpot_and_is_not_doubted_as_well():
    record = parse(reply(*[chat(" a b")] * 10, output=1000), request=Request("Hi", 1000))
    assert (record.status, record.no_tpot, record.doubts) == ("ok", "uncounted", ())


@pytest.mark.parametrize(
    ("ttft", "gap", "buffered"), [(0.8, 0.001, True), (5, 0.01, False), (0.02, 0.001, False)]
)
def test_a_few_events_in_one_burst_after_a_long_wait_have_no_tpot(ttft, gap, buffered):
    events = [step for each in WORDS[:8] for step in (gap, each)]
    record = parse(stream(ttft, *events, chat(finish="stop"), usage(8), DONE), request=ASK)
    assert (record.buffered, record.tpot_ms is None) == (buffered, buffered)


def test_a_server_that_has_shown_its_speed_is_not_called_buffered_after_a_long_prefill():
    recorder = Recorder(find_api("openai-chat"), True, len, True, str, {})

    def buffered(ttft):
        streamed = Reply()
        streamed.now += ttft
        for _ in range(16):
            streamed.now += 0.002
            streamed.token(" a")
        streamed.end()
        return recorder.record(ASK, streamed, 0).buffered

    assert [buffered(ttft) for ttft in (1, 0.1, 1)] == [True, False, False]


def test_the_model_that_answered_is_kept():
    first = event({"model": "fallback", "choices": [{"delta": {"content": "a"}}]})
    assert parse(reply(first, chat("b")), request=ASK).model == "fallback"
