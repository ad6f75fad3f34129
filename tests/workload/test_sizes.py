"""Settings that are each within their limit, but whose product is not."""

import gzip

import pytest

from llm_users.config import dump_config, load_config
from llm_users.errors import InputError
from llm_users.text import decoding
from llm_users.workload import Source, Tokenizer
from tests.support.workloads import configure, jsonl

WORDS = Tokenizer()
CHAT, EMBED = "openai-chat", "openai-embeddings"
LARGEST = {"count": 100, "width": 8192, "height": 8192}
LONG_TAIL = {"dist": "lognormal", "mean": 2000, "stddev": 8000}


@pytest.mark.parametrize(
    ("api", "workload", "cause"),
    [
        (CHAT, {"images": LARGEST}, "images.count x width x height comes to 6,710,886,400 pixels"),
        (CHAT, {"images": LARGEST | {"count": 1}, "turns": 100}, "turns x images.count x width"),
        (CHAT, {"images": {"count": 100, "width": 1, "height": 1}, "turns": 1000}, "100,000 images"),
        (CHAT, {"images": LARGEST, "scenarios": [{"name": "heir"}]}, "in scenario heir"),
        (CHAT, {"audio": {"seconds": 3600}, "turns": 100}, "turns x audio.seconds"),
        (CHAT, {"turns": 10_000_000}, "`turns` comes to 10,000,000"),
        (CHAT, {"turns": {"values": {1: 99, 10_000_000: 1}}}, "`turns` comes to 10,000,000"),
        (CHAT, {"turns": 1000, "input_tokens": {"min": 1, "max": 200_000}}, "turns x (input_tokens"),
        (CHAT, {"turns": 1000, "output_tokens": {"values": [1, 200_000]}}, "turns x (input_tokens"),
        (CHAT, {"scenarios": [{"name": name, "system_tokens": 10**7} for name in "abc"]}, "system_tokens"),
        (EMBED, {"batch": 10_000, "input_tokens": 100_000}, "batch x input_tokens comes to 1,000,000,000"),
        (EMBED, {"batch": 10_000, "input_tokens": {"mean": 100_000, "stddev": 10}}, "batch x input_tokens"),
        ("rerank", {"batch": 10_000, "input_tokens": {"histogram": {"9-99999": 1}}}, "batch x input_tokens"),
    ],
)
def test_a_product_is_refused_by_a_run_though_its_stored_config_opens(tmp_path, api, workload, cause):
    (stored := tmp_path / "config.yaml").write_text(dump_config(configure(api, **workload)))
    config = load_config(stored, any_api=True)
    with pytest.raises(InputError, match="keep it within") as caught:
        Source(config, WORDS)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("api", "workload"),
    [
        (CHAT, {"images": {"count": 100, "width": 1920, "height": 1080}}),
        (CHAT, {"images": {"count": 16, "width": LONG_TAIL, "height": LONG_TAIL}}),
        (CHAT, {"images": LARGEST | {"count": 4}}),
        (CHAT, {"audio": {"seconds": 60}, "turns": 100}),
        (CHAT, {"turns": {"dist": "lognormal", "mean": 50, "stddev": 100}, "input_tokens": LONG_TAIL}),
        (CHAT, {"input_tokens": 10**7, "output_tokens": 10**7, "prefix": {"tokens": 10**6, "count": 10**6}}),
        (EMBED, {"batch": 2048, "input_tokens": 8192}),
        (EMBED, {"batch": 1000, "input_tokens": LONG_TAIL}),
    ],
)
def test_large_but_possible_requests_are_drawn(api, workload):
    assert next(Source(configure(api, **workload), WORDS)).turns


def test_turns_that_a_server_or_a_file_ends_early_are_not_counted(tmp_path):
    assert len(next(Source(configure(turns=1000, input_tokens=30_000), WORDS, 100_000)).turns) == 3
    assert next(Source(configure(turns=10**7, file=jsonl(tmp_path, [{"prompt": "Hi"}])), WORDS)).turns


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("file", {"prompt": "a " * 100_000}),
        ("trace", {"timestamp": 0, "input_length": 100_000, "output_length": 1}),
    ],
    ids=["file", "trace"],
)
def test_a_batch_of_recorded_lengths_is_refused_as_it_is_drawn(tmp_path, key, row):
    source = Source(configure(EMBED, batch=10_000, **{key: jsonl(tmp_path, [row])}), WORDS)
    with pytest.raises(InputError, match="`batch` comes to"):
        next(source)


@pytest.mark.parametrize("key", ["file", "trace"])
@pytest.mark.parametrize("end", [b"\n", b"\r", b" \r\n"])
def test_a_gzip_of_empty_lines_is_refused(tmp_path, key, end):
    (path := tmp_path / "data.gz").write_bytes(gzip.compress(end * 2**20) * 32)
    with pytest.raises(InputError, match=r"data.gz unpacks to over 2,000,000 lines .* remove them"):
        Source(configure(**{key: str(path)}), WORDS)


def test_a_gzip_may_have_any_number_of_lines_that_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "GZIP_LINES", 1000)
    (path := tmp_path / "data.gz").write_bytes(gzip.compress(b"".join(b"%d\n\n" % n for n in range(50_000))))
    assert len(list(decoding.TextFile(path).lines())) == 100_000
    path.write_bytes(gzip.compress(b"Hello\n" + b"#\n" * 500_000))
    with pytest.raises(InputError, match="empty or the same"):
        list(decoding.TextFile(path).lines())
