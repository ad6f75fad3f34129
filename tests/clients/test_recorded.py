"""What real servers sent, and TGI's own schema."""

import json
from pathlib import Path

import jsonschema
import pytest

from llm_users.clients import ServerInfo, openai, tgi
from llm_users.config import Target
from llm_users.request import Request
from tests.support.clients import parse, play
from tests.support.mock import DONE, event, response, stream

CAPTURES = Path(__file__).parent / "captures"
TGI = Path(__file__).parents[3] / "shared/data/wire/tgi"
needs_tgi_files = pytest.mark.skipif(not TGI.is_dir(), reason="TGI's own files are not here")


def tgi_file(name):
    return json.loads((TGI / name).read_text())


def whole_and_bytewise(parser, raw):
    return parse(parser, [raw]), parse(parser, (bytes([byte]) for byte in raw))


@pytest.mark.parametrize("server", ["llamacpp", "transformers"])
@pytest.mark.parametrize(
    ("route", "text", "prompt"), [("chat", "Hello! I'm here", 33), ("completions", " Paris. Paris is the", 5)]
)
def test_captured_streams(server, route, text, prompt):
    raw = (CAPTURES / f"{server}-{route}-stream.http").read_bytes()
    for record in (*whole_and_bytewise(openai.Parser, raw), play([raw], f"openai-{route}")):
        assert (record.status, record.text, record.finish_reason) == ("ok", text, "length")
        assert (record.input_tokens, record.output_tokens, record.counted_by) == (prompt, 5, "server")
        assert len(record.gaps_ms) == 4


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("llamacpp-error-context", "http_400", "request (9031 tokens) exceeds"),
        ("transformers-error-context", "http_400", "The prompt has 9031 tokens"),
        ("llamacpp-error-midstream", "server_error", "Context size has been exceeded."),
    ],
)
def test_captured_errors(name, error, words):
    for record in whole_and_bytewise(openai.Parser, (CAPTURES / f"{name}.http").read_bytes()):
        assert (record.status, record.error) == ("failed", error)
        assert record.message.startswith(words)


def test_tgi_stream_with_an_unfinished_character_and_an_end_token():
    raw = stream(
        b":\n\n",
        b'data:{"index":1,"token":{"id":7,"text":"","logprob":null,"special":false},'
        b'"generated_text":null,"details":null}\n\n',
        b'data: {"index":2,"token":{"id":8,"text":"\xe5\xad\x97","logprob":-1.5,"special":false},'
        b'"generated_text":null,"details":null}\n\n',
        b'data: {"index":3,"token":{"id":2,"text":"</s>","logprob":-0.1,"special":true},'
        b'"generated_text":"\xe5\xad\x97","details":{"finish_reason":"eos_token","generated_tokens":3,'
        b'"seed":null,"input_length":5}}\n\n',
    )
    for record in whole_and_bytewise(tgi.Parser, b"".join(raw)):
        assert (record.text, record.finish_reason, len(record.gaps_ms)) == ("字", "eos_token", 2)
        assert (record.input_tokens, record.output_tokens) == (5, 3)


@needs_tgi_files
@pytest.mark.parametrize("name", ["test_flash_llama_simple.json", "test_mt0_base.json"])
@pytest.mark.parametrize("in_a_list", [False, True])
def test_tgi_real_replies(name, in_a_list):
    reply = tgi_file(name)
    for record in whole_and_bytewise(tgi.Parser, response(200, [reply] if in_a_list else reply)[0]):
        assert (record.status, record.text, record.ttft_ms) == ("ok", reply["generated_text"], None)
        assert record.output_tokens == len(reply["details"]["tokens"])


@needs_tgi_files
def test_tgi_real_chat_stream():
    chunks = tgi_file("test_chat_hfhub_usage.json")
    record = parse(openai.Parser, stream(*map(event, chunks), DONE))
    assert record.status == "ok"
    assert record.text == "".join(each["choices"][0]["delta"]["content"] for each in chunks[:-1])
    assert record.output_tokens == chunks[-1]["usage"]["completion_tokens"]


@needs_tgi_files
@pytest.mark.parametrize(("api", "schema"), [("tgi", "GenerateRequest"), ("openai-chat", "ChatRequest")])
def test_requests_fit_tgi_schema(api, schema):
    components = tgi_file("openapi.json")["components"]
    target = Target(url="http://localhost", api=api, params={"temperature": 0.5})
    module = tgi if api == "tgi" else openai
    body = module.request_body(target, ServerInfo(), Request("Hi", 5, model="lora"))
    for name in (schema, "GenerateParameters"):
        components["schemas"][name]["additionalProperties"] = False  # TGI drops a misspelt key in silence.
    # The schema's bounds are in OpenAPI 3.0's own dialect, so only names and types are checked.
    validator = jsonschema.Draft7Validator(
        {"$ref": f"#/components/schemas/{schema}", "components": components}
    )
    validator.validate(body)
    assert not validator.is_valid({**body, "max_token": 5})
