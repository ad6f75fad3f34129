from itertools import islice

import pytest

from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from llm_users.workload import Source, Tokenizer, Writer, load_tokenizer
from tests.support.tokenizers import CHATML, KINDS, save, trained
from tests.support.workloads import configure, converse, ids, play

REPLIES = [" there was a café,\n\n1234 你好。 " * 20, "Yes.", "No."]


def conversation(config, tokenizer, reply=lambda request: REPLIES[(request.turn - 1) % 3], **limits):
    return converse(Writer(config, tokenizer), next(Source(config, tokenizer, **limits)), reply)


@pytest.mark.parametrize("templated", [False, True])
@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_raw_prompt_carries_the_history_and_knows_its_length(kind, templated, tmp_path):
    tokenizer = load_tokenizer(save(tmp_path, kind, CHATML), None)
    config = configure(turns=4, input_tokens=200, system="Be brief. " * 40, chat_template=templated)
    requests = conversation(config, tokenizer)
    assert [request.turn for request in requests] == [1, 2, 3, 4]
    assert [r.input_tokens for r in requests] == [len(ids(trained(kind), r.prompt)) for r in requests]
    assert requests[1].prompt.startswith(
        requests[0].prompt + (REPLIES[0].strip() if templated else REPLIES[0])
    )
    assert "No." in requests[3].prompt.removeprefix(requests[2].prompt)
    assert ("<|im_start|>user" in requests[0].prompt) == templated


def test_a_template_that_rewrites_the_history_is_still_counted_right(tmp_path):
    moving = "{% for m in messages %}{{ 'last: ' * loop.last }}{{ m.content[9:] | upper }} {% endfor %}"
    tokenizer = load_tokenizer(save(tmp_path, template=moving), None)
    requests = conversation(configure(turns=4, input_tokens=20, chat_template=True), tokenizer)
    assert [r.input_tokens for r in requests] == [len(ids(trained("byte_bpe"), r.prompt)) for r in requests]


def test_a_chat_api_gets_messages(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path), None)
    first, second, _ = conversation(configure("openai-chat", turns=3, system=""), tokenizer)
    assert [each["role"] for each in second.messages] == ["system", "user", "assistant", "user"]
    assert second.messages[:3] == [*first.messages, {"role": "assistant", "content": REPLIES[0]}]
    assert second.messages[1] != second.messages[3]
    assert (first.input_tokens, second.input_tokens) == (
        550,
        1100 + len(ids(trained("byte_bpe"), REPLIES[0])),
    )


@pytest.mark.parametrize("templated", [False, True])
def test_a_long_history_is_not_tokenized(templated, tmp_path, monkeypatch):
    tokenizer = load_tokenizer(save(tmp_path, template=CHATML), None)
    counted, count = [], tokenizer.count
    monkeypatch.setattr(tokenizer, "count", lambda text: counted.append(len(text)) or count(text))
    requests = play(configure(turns=5, input_tokens=30_000, chat_template=templated), 1, tokenizer)
    assert requests[-1].input_tokens > 150_000
    assert sum(counted) < 5000


@pytest.mark.parametrize("reply_tokens", [5, 50, 400])
def test_a_conversation_ends_before_it_outgrows_the_limit(reply_tokens, tmp_path):
    tokenizer = load_tokenizer(save(tmp_path, "llama", CHATML), None)
    config = configure(turns=50, input_tokens=100, output_tokens=50, chat_template=True)
    reply = tokenizer.lexicon.words[0] * reply_tokens
    requests = conversation(config, tokenizer, lambda request: reply, max_total_tokens=1000)
    assert 4 <= len(requests) <= 6
    assert max(len(trained("llama").encode(request.prompt)) for request in requests) <= 950
    source = Source(config, tokenizer, max_total_tokens=1000)
    list(islice(source, 3))
    assert source.warnings == ["Conversations ended early, before they could outgrow the server's limits: 3."]


@pytest.mark.parametrize("kind", ["llama", "byte_bpe"])
def test_the_server_sees_one_start_token(kind, tmp_path):
    tokenizer = load_tokenizer(save(tmp_path, kind, CHATML), None)
    (request,) = play(configure(chat_template=True), 1, tokenizer)
    assert trained(kind).encode(request.prompt).tokens.count("<s>") == 1


def test_a_missing_template_is_a_warning_and_a_failing_one_stops_the_start(tmp_path):
    config = configure(chat_template=True, input_tokens=9)
    assert "has no chat template" in Source(config, Tokenizer()).warnings[0]
    assert len(play(config, 1)[0].prompt.split()) == 9
    failing = load_tokenizer(save(tmp_path, template="{{ raise_exception('No system role') }}"), None)
    with pytest.raises(InputError, match="No system role"):
        Source(config, failing)


def test_requests_from_own_code_get_the_system_prompt_and_template(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path, "llama", CHATML), None)
    own = Request("Hi", max_tokens=3, input_tokens=1)

    def finish(request, *api, **workload):
        return Writer(configure(*api, **workload), tokenizer).finish(request)

    assert finish(own) is own
    assert finish(own, system="S") == Request("S\n\nHi", max_tokens=3)
    assert finish(own, chat_template=True).prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    chat = finish(own, "openai-chat", system="S")
    assert chat.messages == [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    assert finish(chat, "openai-chat", system="other").messages == chat.messages
