import random
from itertools import pairwise

import pytest

from llm_users.workload import Job, Tokenizer, Turn, Writer, load_tokenizer, unpack_tokenizer
from llm_users.workload.blocks import pack
from llm_users.workload.counting import TokenCounter
from llm_users.workload.words import CLOSINGS
from tests.support.tokenizers import KINDS, save, trained
from tests.support.workloads import configure, converse, ids, play


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """Our tokenizer, and the library's own to check it by."""
    return load_tokenizer(save(tmp_path_factory.mktemp("t"), request.param), None), trained(request.param)


def prompt(writer, tokens, index=0, hash_ids=(), **job):
    return converse(
        writer,
        Job(index, [Turn(tokens, 1, new_blocks=pack(hash_ids))], block_size=512 * bool(hash_ids), **job),
    )[0].prompt


def test_prompts_encode_to_the_length_drawn(pair):
    tokenizer, backend = pair
    writer = Writer(configure(), tokenizer)
    for tokens in [*range(1, 200), 550, 4095, 4096, 4097, 4200]:
        assert len(ids(backend, prompt(writer, tokens, index=tokens))) == tokens


def test_a_plain_prompt_is_written_without_a_pause_and_like_any_other():
    pauses = []
    writer = Writer(configure(), Tokenizer(), lambda: pauses.append(1))
    lengths = [*range(1, 50), 550, 4096, 4096]
    plain = [converse(writer, Job(tokens, [Turn(tokens, 3)])) for tokens in lengths]
    assert not pauses
    assert plain == [converse(writer, Job(tokens, [Turn(tokens, 3, think_time=1)])) for tokens in lengths]
    assert pauses


@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_very_long_prompt_is_exact_and_lets_the_loop_run(kind, tmp_path):
    pauses = []
    writer = Writer(configure(), load_tokenizer(save(tmp_path, kind), None), lambda: pauses.append(1))
    assert len(ids(trained(kind), prompt(writer, 100_003))) == 100_003
    assert len(pauses) >= 20


def test_prefixes_are_shared_and_part_of_the_length(pair):
    tokenizer, backend = pair
    config = configure(input_tokens={"min": 101, "max": 300}, prefix={"tokens": 100, "count": 3})
    requests = play(config, 60, tokenizer)
    encoded = [tuple(ids(backend, request.prompt)) for request in requests]
    assert [len(each) for each in encoded] == [request.input_tokens for request in requests]
    assert len({each[:100] for each in encoded}) == len({each[0] for each in encoded}) == 3
    assert len({each[:110] for each in encoded}) == 60


def test_equal_hash_ids_give_equal_blocks_on_another_worker(pair):
    tokenizer, backend = pair
    here, there = Writer(configure(), tokenizer), Writer(configure(), unpack_tokenizer(tokenizer.pack()))
    whole = ids(backend, prompt(here, 1024, 0, hash_ids=(0, 1)))
    longer = ids(backend, prompt(there, 1400, 1, hash_ids=(0, 1, 2)))
    forked = ids(backend, prompt(there, 515, 2, hash_ids=(0, 3)))
    few_ids = ids(backend, prompt(there, 900, 3, hash_ids=(0,)))
    assert [len(each) for each in (whole, longer, forked, few_ids)] == [1024, 1400, 515, 900]
    assert longer[:1024] == whole
    assert forked[:512] == few_ids[:512] == whole[:512]
    assert forked[512] != whole[512]


def test_text_is_new_with_each_salt_and_lap():
    def blocks(salt, lap):
        return prompt(Writer(configure(salt=salt), Tokenizer()), 512, hash_ids=(0,), lap=lap)[:60]

    assert len({blocks(1, 0), blocks(2, 0), blocks(1, 1)}) == 3
    first, again, other = ([r.prompt for r in play(configure(salt=salt), 50)] for salt in (1, 1, 2))
    assert first == again
    assert len({text[:40] for text in first + other}) == 100


def test_no_two_prompts_start_alike():
    tokenizer = Tokenizer()
    starts = [tuple(request.prompt.split()[:2]) for request in play(configure(input_tokens=20), 5000)]
    openers = len(tokenizer.lexicon.openers)
    assert len({start[0] for start in starts[:openers]}) == openers
    assert len(set(starts)) == 5000


def test_the_instruction_is_as_long_as_there_is_room_for():
    writer = Writer(configure(), Tokenizer())
    texts = {tokens: prompt(writer, tokens) for tokens in (3, 16, 128)}
    assert [len(text.split()) for text in texts.values()] == list(texts)
    assert "\n" not in texts[3]
    assert texts[16].endswith(CLOSINGS[1])
    assert texts[128].endswith(CLOSINGS[0])


def test_counting_in_slices_equals_counting_whole(pair):
    tokenizer, backend = pair
    rng = random.Random(3)
    pieces = [*tokenizer.lexicon.words[:30], "\n\n", "  ", "<|im_end|>", "42", "é", "你好。", "x", "'s"]
    meter, earlier = TokenCounter(tokenizer, lambda: None), ("", 0)
    for _ in range(25):
        kept = earlier[0][: rng.choice([len(earlier[0]), rng.randint(0, len(earlier[0]))])]
        before, part, after = ("".join(rng.choices(pieces, k=rng.choice([0, 3, 200]))) for _ in range(3))
        text = kept + before + part + after
        earlier = text, meter.count(text, earlier, [(part, len(ids(backend, part)))])
        assert earlier[1] == len(ids(backend, text))


def test_long_text_is_counted_in_short_slices(monkeypatch):
    tokenizer, counted, at_pause = Tokenizer(), [], [0]
    monkeypatch.setattr(tokenizer, "count", lambda text: counted.append(len(text)) or len(text.split()))
    assert TokenCounter(tokenizer, lambda: at_pause.append(sum(counted))).count("some word " * 5000) == 10_000
    assert max(later - sooner for sooner, later in pairwise([*at_pause, sum(counted)])) < 1200
