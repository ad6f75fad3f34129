import json
import socket

import pytest

from llm_users.cli import main
from tests.support.tokenizers import save, trained
from tests.support.workloads import ids


@pytest.fixture
def config(tmp_path):
    """Names a server that nobody may call."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        save(tmp_path / "tokenizer")
        (tmp_path / "c.yaml").write_text(
            f"target: {{url: 'http://127.0.0.1:{server.getsockname()[1]}'}}\ntokenizer: ./tokenizer\n"
            "workload: {input_tokens: {min: 1, max: 900}, output_tokens: 12}"
        )
        yield str(tmp_path / "c.yaml")
        with pytest.raises(BlockingIOError):
            server.accept()


def rows(capsys, *argv):
    assert main(["prompts", *argv, "--jsonl"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_jsonl_gives_whole_prompts_with_their_lengths(config, capsys):
    first, again = rows(capsys, config, "-n", "20"), rows(capsys, config, "-n", "20")
    assert [list(row) for row in first] == [["prompt", "input_tokens", "output_tokens"]] * 20
    backend = trained("byte_bpe")
    assert [len(ids(backend, row["prompt"])) for row in first] == [row["input_tokens"] for row in again]
    assert first != again
    salted = config, "--set", "workload.salt=5"
    assert rows(capsys, *salted) == rows(capsys, *salted)


@pytest.mark.parametrize(
    ("setting", "api", "key"),
    [
        ("seed=1", "tgi", "prompt"),
        ("workload.audio.seconds=1", "openai-chat", "messages"),
        ("workload.batch=2", "openai-embeddings", "texts"),
        ("target.ttft_probe=0.1", "triton-hf", "prompt"),
        ("workload.scenarios=[{name: a, batch: 2}]", "openai-embeddings", "texts"),
        ("target.path=/v1/messages", "anthropic-messages", "prompt"),
    ],
)
def test_auto_is_an_api_that_takes_the_workload(config, capsys, setting, api, key):
    assert main(["prompts", config, "-n", "1", "--jsonl", "--set", setting]) == 0
    out, err = capsys.readouterr()
    assert key in json.loads(out)
    assert f"these are for {api}." in err


def test_conversations_are_shown_with_stand_in_replies(config, capsys):
    shown = rows(capsys, config, "-n", "3", "--set", "workload.turns=2", "--set", "target.api=openai-chat")
    assert [row["turn"] for row in shown] == [1, 2, 1]
    assert len(ids(trained("byte_bpe"), shown[1]["messages"][1]["content"])) == 12


def test_the_readable_form_is_short_and_safe_for_a_terminal(tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "\x1b[2J" + "word " * 999}))
    assert main(["prompts", "-n", "2", "--set", f"workload.file={tmp_path / 'p.jsonl'}"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("--- 1: about 999 tokens in, 150 out\n\\x1b[2Jword")
    assert len(out) < 1500
    assert "estimates" in err
    assert "repeat" in err


@pytest.mark.parametrize(
    ("api", "settings", "words"),
    [
        (
            "openai-chat",
            ["turns=2", "tools=[{type: function, function: {name: ls}}]"],
            ["tools ls", "<call ls {}>", "[tool] "],
        ),
        ("openai-chat", ["images.count=1", "audio.seconds=1"], ["<image, ", "<audio, 33 kB>"]),
        ("rerank", ["batch=20"], ["20 texts", "[text 20] ", "more ...]"]),
        ("openai-transcriptions", [], ["audio in\n[user] <audio, "]),
    ],
)
def test_every_kind_of_request_is_shown(capsys, api, settings, words):
    flags = [
        "--set=tokenizer=words",
        f"--set=target.api={api}",
        *(f"--set=workload.{each}" for each in settings),
    ]
    assert main(["prompts", "-n", "2", *flags]) == 0
    out = capsys.readouterr().out
    assert [each for each in words if each not in out] == []
    assert len(rows(capsys, "-n", "2", *flags)) == 2


@pytest.mark.parametrize(
    ("setting", "named"), [("workload.input_tokens.mx=5", "mx"), ("tokenizer=/no/such/folder", "`tokenizer`")]
)
def test_bad_input_gives_one_message(config, capsys, setting, named):
    assert main(["prompts", config, "--set", setting]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert named in err
