"""The figures of replies whose truth is known. Time is scripted, so nothing here waits."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from llm_users.clients.reply import LateRead, Reply
from llm_users.datatypes.record import NO_TPOT, known_finish
from llm_users.datatypes.request import Request
from tests.support.clients import count_words, parse
from tests.support.mock import DONE, chat, event, stream, usage

STOP = chat(finish="stop")
ASK = Request("one two three", 1000)
WORDS = ["a", "of", "the", "tree", "house", "number", "quickly", "everyone"]


def figures(*steps, **options):
    record = parse(stream(*steps), request=ASK, **options)
    assert record.status == "ok", record.message
    return record


def paced(*events, ms=20):
    return [step for each in events for step in (ms / 1000, each)]


def call(arguments="", **function):
    return chat(tool_calls=[{"index": 0, "function": {"arguments": arguments, **function}}])


def of_choice(index, content=None, finish=None):
    return event({"choices": [{"index": index, "delta": {"content": content}, "finish_reason": finish}]})


COUNTERS = pytest.mark.parametrize("exact", [True, False], ids=["tokenizer", "estimate"])


@COUNTERS
@pytest.mark.parametrize("silent", [chat(""), chat()])
def test_tokens_without_text_count_and_are_timed(exact, silent):
    text = paced(*[chat(" word")] * 5)
    sent = figures(*text, *paced(*[silent] * 25), STOP, usage(30), DONE, exact=exact)
    unsent = figures(*text, 0.5, STOP, usage(30), DONE, exact=exact)
    assert (sent.tpot_ms, unsent.tpot_ms) == (20, 20)
    assert (list(sent.gaps_ms), list(unsent.gaps_ms)) == (pytest.approx([20] * 29), pytest.approx([20] * 4))


def test_the_end_of_sequence_token_is_timed_by_the_finish_reason():
    events = map(chat, ["H", "ugging", " Face", ":"])
    assert figures(*paced(*events, STOP, ms=116), usage(5), DONE).tpot_ms == 116
    assert figures(*paced(chat("Yes"), STOP), usage(2), DONE).tpot_ms == 20


@pytest.mark.parametrize(("text", "tokens"), [(" word", 10), (" word", 11), (" two words", 20)])
def test_a_finish_reason_that_is_merely_late_is_no_token(text, tokens):
    record = figures(*paced(*[chat(text)] * 10), 0.5, STOP, usage(tokens), DONE)
    assert record.tpot_ms == 20 / len(text.split())


def test_empty_events_that_the_count_leaves_out_are_no_tokens():
    record = figures(chat(""), *paced(chat("a"), chat(""), chat(" b"), chat("")), STOP, usage(2), DONE)
    assert (record.ttft_ms, record.tpot_ms, len(record.gaps_ms)) == (20, 40, 1)


@COUNTERS
@pytest.mark.parametrize("text", [" word" * 8, "字" * 8])
def test_several_tokens_in_the_first_event_are_not_spread_over_the_later_time(exact, text):
    count = len if "字" in text else count_words
    assert figures(*paced(*[chat(text)] * 4, ms=160), STOP, usage(32), count=count, exact=exact).tpot_ms == 20


def test_events_that_come_in_bursts_as_from_azures_content_filter():
    assert figures(*paced(*[chat(" word") * 8] * 4, ms=160), STOP, usage(32)).tpot_ms == 20


def test_a_tool_call_whose_markup_was_held_back():
    """As llama.cpp does: 15 tokens to the name, 4 more to the arguments, and 6 after them."""
    pieces = paced(*map(call, ['"', "city", '":', ' "', "Paris", '"', "}"]), ms=148)
    name, end = call("{", name="get_weather"), chat(finish="tool_calls")
    record = figures(15 * 0.148, name, 3 * 0.148, *pieces, 6 * 0.148, end, usage(31))
    assert record.tpot_ms == 148


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([call('{"city": "Paris"}', name="f"), 0.2, STOP, usage(30)], "one_event"),
        (
            [*paced(call('{"city": ', name="f"), call('"New York", '), call('"days": 3}')), STOP, usage(30)],
            "tool_call",
        ),
        ([chat(" word") * 30, STOP, usage(30)], "at_once"),
        ([0.3, chat(" word") * 29, 0.002, chat(" word"), STOP, usage(30)], "at_once"),
        ([STOP, usage(30, completion_tokens_details={"reasoning_tokens": 30})], "hidden_reasoning"),
        (
            [chat("4"), STOP, usage(30, completion_tokens_details={"reasoning_tokens": 29})],
            "hidden_reasoning",
        ),
        ([*paced(*[chat(" word")] * 20), STOP, usage(200)], "uncounted"),
        ([*paced(*[chat(" word")] * 20), STOP, usage(3)], "miscounted"),
    ],
)
@COUNTERS
def test_what_cannot_be_told_is_null_with_a_reason(steps, reason, exact):
    record = figures(*steps, DONE, exact=exact)
    assert (record.tpot_ms, record.no_tpot) == (None, reason)
    assert reason in NO_TPOT


def test_choices_are_timed_apart_and_the_reply_is_whole_when_all_are():
    steps = [step for _ in range(10) for index in range(4) for step in (0.01, of_choice(index, f" w{index}"))]
    ends = [of_choice(index, finish="stop") for index in range(4)]
    record = figures(*steps, *ends, usage(40), DONE, params={"n": 4})
    assert (record.tpot_ms, record.text, record.output_tokens) == (40, " w0" * 10, 40)
    assert list(record.gaps_ms) == pytest.approx([40] * 9)
    cut = parse(stream(*steps, *ends[:3], usage(40), DONE), request=ASK, params={"n": 4})
    assert cut.error == "stream_cut"
    assert figures(chat("a"), STOP, DONE, params={"n": 4}).text == "a"


@pytest.mark.parametrize(
    "more",
    [
        {"total_tokens": 55, "completion_tokens_details": {"reasoning_tokens": 15}},
        {"total_tokens": 55},
        {"completion_tokens_details": {"reasoning_tokens": 15}},
        {"completion_tokens": 35, "total_tokens": 55, "completion_tokens_details": {"reasoning_tokens": 15}},
        {"completion_tokens": 35, "total_tokens": 55, "reasoning_tokens": 15},
    ],
)
def test_hidden_reasoning_is_output_but_not_in_tpot(more):
    record = figures(*paced(*[chat(" word")] * 20), STOP, usage(20, prompt=20, **more), DONE)
    assert (record.output_tokens, record.reasoning_tokens, record.tpot_ms) == (35, 15, 20)


def test_a_summary_of_hidden_reasoning_is_not_in_tpot():
    details = {"completion_tokens_details": {"reasoning_tokens": 500}}
    steps = *paced(*[chat(reasoning=" sum")] * 5, ms=300), *paced(*[chat(" word")] * 10)
    record = figures(*steps, STOP, usage(510, **details), DONE)
    assert (record.ttft_ms, record.first_answer_ms, record.tpot_ms) == (300, 1520, 20)


@pytest.mark.parametrize(
    "thought",
    [
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": " hm"}]}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": " hm"}]},
        {"content": "", "reasoning": " hm", "reasoning_content": " hm"},
    ],
)
def test_reasoning_in_each_servers_form(thought):
    record = figures(0.08, *paced(*[chat(**thought)] * 3, chat("Yes")), STOP, usage(4), DONE)
    assert (record.ttft_ms, record.first_answer_ms, record.tpot_ms) == (100, 160, 20)
    assert (record.text, record.reasoning, record.reasoning_tokens) == ("Yes", " hm" * 3, 3)


@pytest.mark.parametrize(
    "closing",
    [
        usage(1, 100, prompt_tokens_details={"cached_tokens": 90}),
        usage(1, 100, prompt_cache_hit_tokens=90, prompt_tokens_details={"cached_tokens": 0}),
        usage(1, 100, cached_tokens=90),
        usage(1, 100, num_cached_tokens=90),
        usage(1, 10, total_tokens=101, cache_read_input_tokens=90),
        usage(1.0, "100", cached_tokens=90),
        event(
            {
                "choices": [],
                "usage": {"prompt_tokens": 100, "completion_tokens": 1},
                "timings": {"cache_n": 90},
            }
        ),
        event({"choices": [{"usage": {"prompt_tokens": 100, "completion_tokens": 1, "cached_tokens": 90}}]}),
        event(
            {
                "choices": [],
                "x_groq": {"usage": {"prompt_tokens": 100, "completion_tokens": 1, "cached_tokens": 90}},
            }
        ),
    ],
)
def test_counts_under_each_servers_names(closing):
    record = figures(chat("a b"), STOP, closing, DONE)
    assert (record.input_tokens, record.cached_tokens, record.output_tokens) == (100, 90, 1)


@pytest.mark.parametrize(
    ("closing", "error"),
    [
        (chat(finish="insufficient_system_resource"), "overloaded"),
        (chat(finish="cancelled"), "server_error"),
        (chat(finish="TIMEOUT"), "server_error"),
        (chat(finish={"type": "abort"}), "server_error"),
        (
            event(
                {"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]}
            ),
            "server_error",
        ),
        (
            event({"choices": [{"finish_reason": "stop", "error": {"code": 429, "message": "Slow down"}}]}),
            "overloaded",
        ),
        (event({"choices": [{"finish_reason": "stop"}], "x_groq": {"error": "over_capacity"}}), "overloaded"),
        (STOP + event({"code": 500, "message": "Engine died"}), "server_error"),
        (STOP, None),
    ],
)
def test_ways_in_which_a_server_gives_up(closing, error):
    record = parse(stream(chat("a"), closing, DONE))
    assert record.error == error
    assert record.finish_reason is None or known_finish(record.finish_reason)


def test_late_gaps_are_those_of_the_choice_that_is_recorded():
    reply = Reply()
    reply.late_reads.append(LateRead(4, 4, 0.2, stamped=True))
    pair = of_choice(0, " a") + of_choice(1, " b")
    ends = of_choice(0, finish="stop") + of_choice(1, finish="stop")
    steps = stream(*paced(pair, pair), 0.2, pair * 2, *paced(pair, pair), ends)
    record = parse(steps, request=ASK, reply=reply, params={"n": 2})
    assert list(record.gaps_ms) == pytest.approx([20, 200, 0, 20, 20])
    assert record.late_gaps == (1, 2)


@dataclass
class Truth:
    steps: list
    choices: int
    tpot_ms: float
    ttft_ms: float
    first_answer_ms: float
    output_tokens: int
    reasoning_tokens: int | None
    """None where silent tokens leave it open which kind they are of."""


def made_up_reply(draw):
    """A server that makes a token in each choice at every step, and shows them in one of many ways."""
    step, start, length = draw.uniform(0.005, 0.1), draw.uniform(0.05, 2), draw.randint(20, 200)
    choices = draw.choice([1, 1, 1, 2, 4])
    form = draw.choice(["within", "apart", "total only", "unnamed", "continuous", "none"])
    hidden = draw.choice([0, 0, draw.randint(length // 4, 3 * length)]) if choices == 1 else 0
    thoughts = 0 if hidden else draw.choice([0, draw.randint(1, length // 2)])
    bundle = draw.choice([1, 1, 2, 3, 8]) if form != "unnamed" or not hidden else 1
    bundle = min(bundle, length // 6)
    thoughts -= thoughts % bundle
    silent_tail = draw.choice([0, 1, draw.randint(0, length // 3)]) if form != "none" else 0
    silent_share = draw.choice([0, 0, 0.2]) if bundle == 1 and form != "none" else 0
    if form == "unnamed" and hidden:
        silent_share = 0
    sends_silent = bundle == 1 and draw.random() < 0.5

    steps, held, first, answered = [chat("", role="assistant"), start], [], None, None
    for place in range(length):
        now = start + place * step
        last_text = length - silent_tail - 1
        if place > last_text or (place not in (0, thoughts) and draw.random() < silent_share):
            steps += [of_choice(index, "") for index in range(choices) if sends_silent]
        else:
            held.append(f" {draw.choice(WORDS)}")
        if held and (len(held) == bundle or place == last_text):
            delta = {"reasoning" if place < thoughts else "content": "".join(held)}
            running = (
                {"usage": {"prompt_tokens": 9, "completion_tokens": place + 1}}
                if form == "continuous"
                else {}
            )
            steps += [event({"choices": [{"index": i, "delta": delta}], **running}) for i in range(choices)]
            held, first, answered = [], first or now, answered or (now if place >= thoughts else None)
        steps += [step] * (place < length - 1)
    steps += [of_choice(index, finish="length") for index in range(choices)]

    shown, total = length * choices, length * choices + hidden
    details = {"completion_tokens_details": {"reasoning_tokens": hidden}}
    steps += {
        "within": [usage(total, 9, total_tokens=total + 9, **details)],
        "apart": [usage(shown, 9, total_tokens=total + 9, **details)],
        "total only": [usage(shown, 9, total_tokens=total + 9)],
        "unnamed": [usage(total, 9)],
        "continuous": [usage(total, 9, **details)],
        "none": [],
    }[form]
    counted = form != "none"
    reasoning = thoughts * choices + hidden * (counted and form != "unnamed")
    known = total if counted else shown
    is_open = thoughts and (silent_share or silent_tail > 1)
    times = (step * 1000, first * 1000, answered * 1000)
    return Truth(steps, choices, *times, known, None if is_open else reasoning)


def test_every_figure_is_near_the_truth_or_null_with_a_reason():
    outcomes = Counter()
    for seed in range(400):
        draw = random.Random(seed)
        truth, exact = made_up_reply(draw), draw.random() < 0.5
        record = figures(*truth.steps, DONE, exact=exact, params={"n": truth.choices})
        outcomes[record.no_tpot] += 1
        if record.no_tpot is None:
            assert record.tpot_ms == pytest.approx(truth.tpot_ms, rel=0.05), seed
        else:
            assert (record.tpot_ms, record.no_tpot in NO_TPOT) == (None, True), seed
        assert record.ttft_ms == pytest.approx(truth.ttft_ms, abs=0.01), seed
        assert record.first_answer_ms == pytest.approx(truth.first_answer_ms, abs=0.01), seed
        assert record.output_tokens == truth.output_tokens, seed
        if truth.reasoning_tokens is not None:
            assert (record.reasoning_tokens or 0) == pytest.approx(truth.reasoning_tokens, rel=0.05, abs=1), (
                seed
            )
    assert outcomes[None] > 0.9 * outcomes.total()


def any_event(draw):
    text, index = draw.choice(["", "a", " word", " two words", "字字", "\n", " "]), draw.choice([0, 0, 0, 1])
    counts = {name: draw.choice([None, 0, 1, 2, 3, 7, 40]) for name in ("total_tokens", "reasoning_tokens")}
    return draw.choice(
        [
            *[of_choice(index, text)] * 4,
            chat(reasoning=text),
            chat(text, reasoning=text),
            call(text, name=draw.choice(["f", None])),
            of_choice(index, text, finish="stop"),
            usage(draw.randint(0, 40), **counts),
        ]
    )


def test_events_in_any_order_give_figures_that_agree_with_each_other():
    for seed in range(500):
        draw = random.Random(seed)
        steps = [
            s for _ in range(draw.randint(0, 12)) for s in (draw.choice([0, 0.02, 0.5]), any_event(draw))
        ]
        ends = [of_choice(index, finish="stop") for index in (0, 1) if draw.random() < 0.9]
        count, exact = draw.choice([None, count_words, len]), draw.random() < 0.5
        record = parse(stream(*steps, *ends, DONE), request=ASK, count=count, exact=exact)
        assert record.error in (None, "stream_cut", "empty_reply"), seed
        assert (record.ttft_ms or 0) + record.gaps_ms.sum() <= record.e2e_ms + 0.1, seed
        assert record.tpot_ms is None or 0 < record.tpot_ms <= record.e2e_ms + 0.1, seed
        assert (record.reasoning_tokens or 0) <= (record.output_tokens or 0) or record.error, seed
        if record.status == "ok" and (record.output_tokens or 0) > 1:
            assert (record.tpot_ms is None) == (record.no_tpot in NO_TPOT), seed


def test_a_reply_whose_tokens_all_lack_text_is_marked():
    assert figures(*paced(*[chat("")] * 5), STOP, usage(5), DONE).no_text
    assert not figures(*paced(*[chat("")] * 4, chat("a")), STOP, usage(5), DONE).no_text
    assert figures(STOP, usage(1), DONE).no_text
    assert not parse(stream(STOP, usage(1), DONE), request=Request("Hi", 1)).no_text
