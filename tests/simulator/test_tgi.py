"""The TGI routes against TGI's schema, real replies, our fixtures, and its own Python client."""

import json
from pathlib import Path

import jsonschema
import pytest
import requests
from text_generation import Client
from text_generation.errors import GenerationError, OverloadedError, ValidationError

from llm_users.simulator import words
from tests.support.simulator import events

FIXTURES = Path(__file__).parents[1] / "fixtures/tgi"
WIRE = Path(__file__).parents[3] / "shared/data/wire/tgi"
needs_wire = pytest.mark.skipif(not WIRE.is_dir(), reason="TGI's schema and real replies are not here")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def post(sim, path, inputs="a b c", **parameters):
    return requests.post(sim.url + path, json={"inputs": inputs, "parameters": parameters})


def shape(value):
    """Keys in their order and the types of values, with a list standing for its first item."""
    if isinstance(value, dict):
        return [(key, shape(item)) for key, item in value.items()]
    return [shape(value[0])] if isinstance(value, list) else type(value)


def paths(value, prefix=""):
    """The typed path of each value that is not null."""
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in paths(item, f"{prefix}.{key}")}
    if isinstance(value, list):
        return {path for item in value for path in paths(item, prefix + "[]")}
    return set() if value is None else {(prefix, type(value))}


def validate(value, name):
    def plain(node):
        """OpenAPI 3.0's `nullable`, as JSON Schema spells it."""
        if isinstance(node, list):
            return [plain(item) for item in node]
        if not isinstance(node, dict):
            return node
        inner = {key: plain(item) for key, item in node.items() if key != "nullable"}
        return {"anyOf": [inner, {"type": "null"}]} if node.get("nullable") else inner

    components = plain(json.loads((WIRE / "openapi.json").read_text())["components"])
    schema = {"$ref": f"#/components/schemas/{name}", "components": components}
    jsonschema.Draft202012Validator(schema).validate(value)


def test_replies_have_the_form_of_the_fixtures(sim):
    stream = post(sim, "/generate_stream", max_new_tokens=3, details=True)
    assert stream.headers["content-type"] == "text/event-stream"
    assert [shape(e) for e in events(stream.text)] == [
        shape(e) for e in events((FIXTURES / "stream.sse").read_text())
    ]
    assert post(sim, "/generate_stream", temperature=0).text == (FIXTURES / "stream_error.sse").read_text()
    whole = post(sim, "/generate", max_new_tokens=2, details=True, decoder_input_details=True)
    assert shape(whole.json()) == shape(json.loads((FIXTURES / "generate.json").read_text()))
    assert (whole.headers["x-prompt-tokens"], whole.headers["x-generated-tokens"]) == ("3", "2")
    assert shape(requests.get(sim.url + "/info").json()) == shape(
        json.loads((FIXTURES / "info.json").read_text())
    )


@needs_wire
def test_replies_and_fixtures_fit_the_schema(sim):
    chat = {"messages": [{"role": "user", "content": "a b"}], "max_tokens": 3}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}

    def openai(path, body):
        return requests.post(sim.url + path, json=body)

    replies = {
        "Info": [requests.get(sim.url + "/info").json(), json.loads((FIXTURES / "info.json").read_text())],
        "ModelInfo": requests.get(sim.url + "/v1/models").json()["data"],
        "GenerateResponse": [
            post(sim, "/generate").json(),
            *post(sim, "/", decoder_input_details=True, top_n_tokens=2, best_of=2, do_sample=True).json(),
            json.loads((FIXTURES / "generate.json").read_text()),
        ],
        "StreamResponse": [
            *events(post(sim, "/generate_stream", max_new_tokens=3).text),
            *events(post(sim, "/generate_stream", max_new_tokens=3, details=True, top_n_tokens=2).text),
            *events((FIXTURES / "stream.sse").read_text()),
        ],
        "ErrorResponse": [post(sim, "/generate", top_p=1).json()],
        "TokenizeResponse": [post(sim, "/tokenize").json()],
        "ChatTokenizeResponse": [openai("/chat_tokenize", chat).json()],
        "ChatCompletion": [openai("/v1/chat/completions", chat).json()],
        "ChatCompletionChunk": events(openai("/v1/chat/completions", chat | streamed).text),
        "CompletionFinal": [openai("/v1/completions", {"prompt": "a"}).json()],
        "Chunk": events(openai("/v1/completions", {"prompt": "a", "max_tokens": 3} | streamed).text),
    }
    for name, values in replies.items():
        assert values, name
        for value in values:
            validate(value, name)
    with pytest.raises(jsonschema.ValidationError):
        validate({"index": 1, "token": {"text": "no id"}}, "StreamResponse")


@needs_wire
def test_replies_hold_all_that_real_ones_do(sim):
    def real(name):
        return paths(json.loads((WIRE / f"{name}.json").read_text()))

    whole = paths(post(sim, "/generate", decoder_input_details=True, seed=0, do_sample=True).json())
    assert real("test_mt0_base") <= whole
    assert real("test_flash_llama_simple") <= whole
    streamed = {"max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for name, path, body in [
        ("test_chat_hfhub_usage", "/v1/chat/completions", chat),
        ("test_flash_llama_completion_many_prompts_stream", "/v1/completions", {"prompt": "a"}),
    ]:
        assert real(name) <= paths(events(requests.post(sim.url + path, json=body | streamed).text))


def test_the_text_generation_client(sim):
    client = Client(sim.url)
    whole = client.generate("a b c", max_new_tokens=40)
    streamed = list(client.generate_stream("a b c", max_new_tokens=40))
    assert whole.generated_text == streamed[-1].generated_text == words.text(40)
    assert "".join(reply.token.text for reply in streamed) == words.text(40)
    assert whole.details.generated_tokens == streamed[-1].details.generated_tokens == 40
    stopped = client.generate("a", stop_sequences=["me do"])
    assert (stopped.generated_text, stopped.details.finish_reason) == (
        " when rain came down",
        "stop_sequence",
    )


def test_the_text_generation_client_knows_the_errors(strict, simulator):
    faulty = simulator("--ttft-ms", 0, "--tpot-ms", 0, "--fault", "overloaded=0.5", "--fault", "error=0.5")
    for call in (Client.generate, lambda *arguments: list(Client.generate_stream(*arguments))):
        with pytest.raises(ValidationError, match="must be <= 20"):
            call(Client(strict.url), "a")
        raised = set()
        for _ in range(8):
            with pytest.raises((OverloadedError, GenerationError)) as caught:
                call(Client(faulty.url), "a")
            raised.add(caught.type)
        assert raised == {OverloadedError, GenerationError}


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ("", {}, "`inputs` cannot be empty"),
        ("a " * 11, {}, "less than 10 tokens. Given: 11"),
        ("a " * 10, {"max_new_tokens": 11}, "must be <= 20"),
        ("a", {"max_new_tokens": 0}, "`max_new_tokens`"),
        ("a", {"temperature": 0}, "`temperature`"),
        ("a", {"top_p": 1.0}, "`top_p`"),
        ("a", {"typical_p": 0}, "`typical_p`"),
        ("a", {"top_k": 0}, "`top_k`"),
        ("a", {"repetition_penalty": 0}, "`repetition_penalty`"),
        ("a", {"frequency_penalty": 3}, "`frequency_penalty`"),
        ("a", {"stop": list("vwxyz")}, "`stop`"),
        ("a", {"top_n_tokens": 6}, "`top_n_tokens`"),
        ("a", {"truncate": 11}, "`truncate`"),
        ("a", {"best_of": 2}, "`best_of`"),
    ],
)
def test_validation_is_a_status_or_an_event_under_200(strict, inputs, parameters, message):
    whole = post(strict, "/generate", inputs, **parameters)
    stream = post(strict, "/generate_stream", inputs, **parameters)
    assert (whole.status_code, stream.status_code) == (422, 200)
    for error in (whole.json(), *events(stream.text)):
        assert error["error_type"] == "validation" and message in error["error"]
    assert [line["outcome"] for line in strict.log()[-2:]] == ["failed", "failed"]


def test_what_just_fits_is_served(strict):
    assert post(strict, "/generate", "a " * 10, max_new_tokens=10).json() == {
        "generated_text": words.text(10)
    }
    assert post(strict, "/generate", "a " * 50, truncate=10).headers["x-prompt-tokens"] == "10"


@pytest.mark.parametrize(
    ("body", "kind", "status"),
    [("{", "application/json", 400), ('{"inputs": 1}', "application/json", 422), ("{}", "text/plain", 415)],
)
def test_bodies_that_do_not_parse_are_refused_in_plain_text(sim, body, kind, status):
    reply = requests.post(sim.url + "/generate_stream", body, headers={"content-type": kind})
    assert reply.status_code == status and reply.headers["content-type"].startswith("text/plain")


def test_defaults(sim):
    assert post(sim, "/", max_new_tokens=1).json() == [{"generated_text": "a b c when"}]
    last = events(post(sim, "/generate_stream", max_tokens=1, details=True).text)[-1]
    assert last["token"]["special"] and last["details"]["finish_reason"] == "eos_token"
    assert (
        last["index"] == last["details"]["generated_tokens"] == len(last["generated_text"].split()) + 1 == 100
    )
