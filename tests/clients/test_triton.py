"""The three Triton APIs over HTTP, gRPC and tritonclient, against the simulator and mocks."""

import random
from contextlib import closing

import gevent
import pytest

from llm_users.clients import Client, ServerInfo, check_server
from llm_users.clients.apis.triton.answers import NemoAnswer, TextAnswer
from llm_users.clients.apis.triton.backends import TRTLLM, inference
from llm_users.clients.apis.triton.echo import echo_length
from llm_users.clients.apis.triton.model import Input, Model, ModelConfig
from llm_users.clients.apis.triton.over_grpc import Responses
from llm_users.clients.failures import Failure
from llm_users.clients.reply import Reply
from llm_users.config import Target
from llm_users.datatypes.request import Request
from llm_users.simulator.words import text
from tests.support.clients import REQUEST, count_words, play
from tests.support.grpc_mock import sentence as grpc_sentence
from tests.support.grpc_mock import token
from tests.support.mock import CLOSE, Mock, event, response, stream
from tests.support.simulator import Simulator

MODELS = {
    "hf": "triton-hf",
    "vllm": "triton-vllm",
    "ensemble": "triton-trtllm",
    "tensorrt_llm_bls": "triton-trtllm",
}
PROMPT = " ".join(f"word{number}" for number in range(50))
every_wire = pytest.mark.parametrize("wire", ["http", "grpc", "stock"])


@pytest.fixture(scope="module")
def sim():
    with Simulator("--ttft-ms", 30, "--tpot-ms", 5) as server:
        yield server


@pytest.fixture(scope="module")
def old_sim():
    with Simulator("--ttft-ms", 1, "--tpot-ms", 1, "--echo") as server:
        yield server


def connect(server, wire, model, **fields):
    url, client = server.url if wire == "http" else server.grpc_url, "stock" if wire == "stock" else "fast"
    target = Target(api=MODELS[model], url=url, model=model, client=client, **fields)
    return closing(Client(target, check_server(target), count_words))


def ask(server, wire, model, request=REQUEST, **fields):
    """The record, and the simulator's own account of the request."""
    with connect(server, wire, model, **fields) as client:
        before = len(server.log())
        return client.send(request), server.log(before + 1)[-1]


def piece(text, **more):
    return event({"model_name": "m", "text_output": text, **more})


def sentence(text):
    return response(
        200, {"outputs": [{"name": "sentences", "datatype": "BYTES", "shape": [1, 1], "data": [text]}]}
    )


@every_wire
@pytest.mark.parametrize("model", ["vllm", "ensemble", "tensorrt_llm_bls"])
def test_a_stream_has_the_same_text_and_counts_on_every_wire(sim, wire, model):
    record, truth = ask(sim, wire, model)
    assert (record.status, record.text, record.output_tokens, record.input_tokens) == ("ok", text(5), 5, 3)
    assert len(record.gaps_ms) == 4
    assert 29 < record.ttft_ms <= record.e2e_ms
    assert (truth["outcome"], truth["output_tokens"]) == ("ok", 5)
    assert (record.counted_by, record.finish_reason) == (
        ("server", "length") if model == "vllm" else ("tokenizer", None)
    )


@every_wire
@pytest.mark.parametrize("model", MODELS)
def test_a_reply_that_is_not_streamed_has_no_token_timings(sim, wire, model):
    record, _ = ask(sim, wire, model, stream=model == "hf")
    assert (record.status, record.text, record.output_tokens) == ("ok", text(5), 5)
    assert (record.ttft_ms, record.tpot_ms, record.gaps) == (None, None, b"")
    assert record.ms_per_output_token > 49 / 5


@pytest.mark.parametrize("wire", ["http", "grpc"])
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("model", ["hf", "ensemble", "tensorrt_llm_bls"])
def test_an_echoed_prompt_is_not_output(old_sim, wire, model, streamed):
    record, _ = ask(old_sim, wire, model, Request(PROMPT, 5), stream=streamed)
    assert (record.text, record.output_tokens) == (text(5), 5)


@pytest.mark.parametrize(
    "echo",
    [[PROMPT], [f"<s> {PROMPT}"], [f" {word}" for word in PROMPT.split()]],
    ids=["apart", "bos", "words"],
)
def test_an_echo_in_a_stream_is_no_token_and_spoils_the_servers_count(echo):
    echoes = (piece(part, num_output_tokens=count_words(part)) for part in echo)
    script = stream(*echoes, 0.1, *(piece(" new", num_output_tokens=1) for _ in range(5)))
    record = play(script, "triton-vllm", Request(PROMPT, 5), model="m")
    assert (record.text, record.output_tokens, len(record.gaps_ms)) == (" new" * 5, 5, 4)
    assert record.ttft_ms > 99


def test_a_reply_that_only_begins_like_the_prompt_keeps_its_tokens_and_times():
    script = stream(piece("word0"), 0.3, piece(" word1"), piece(" else"))
    record = play(script, "triton-trtllm", Request(PROMPT, 5), model="m")
    assert (record.text, len(record.gaps_ms)) == ("word0 word1 else", 2)
    assert record.gaps_ms[0] > 0 or record.touched


@pytest.mark.parametrize(
    ("prompt", "reply", "output"),
    [
        ("Hello", "Hello world", " world"),
        ("Hello", " Hello world", " Hello world"),
        ("I", "It was", "It was"),
        ("A question ,  spaced oddly by someone ?", "A question, spaced oddly by someone? Yes", " Yes"),
        (
            "<|user|>\nTell me about the rivers of Spain</s>\n",
            "\nTell me about the rivers of Spain\nEbro",
            "\nEbro",
        ),
        ("Tell me about the rivers of Spain", "Tell me about the rivers of France", None),
    ],
)
def test_an_echo_is_found_as_a_tokenizer_gives_it_back(prompt, reply, output):
    assert reply[echo_length(reply, prompt) :] == (output or reply)


def test_text_that_accumulates_unannounced_is_counted_once():
    record = play(stream(piece(" a"), piece(" a b"), piece(" a b c")), "triton-trtllm", model="m")
    assert (record.text, record.output_tokens) == (" a b c", 3)
    assert play(stream(*[piece(" a")] * 3), "triton-trtllm", model="m").output_tokens == 3


@pytest.mark.parametrize("wire", ["http", "grpc"])
def test_a_long_stream_takes_the_fast_path_and_keeps_its_text_and_count(sim, wire, monkeypatch):
    seen, take = [], TextAnswer.take
    monkeypatch.setattr(TextAnswer, "take", lambda *response: seen.append(1) or take(*response))
    record, _ = ask(sim, wire, "vllm", Request("x", 100))
    assert (record.text, record.output_tokens, record.counted_by) == (text(100), 100, "server")
    assert len(record.gaps_ms) == 99
    assert len(seen) < 90


def test_vllms_counts_are_summed_and_a_token_may_have_no_text():
    pieces = [piece(" a b c", num_output_tokens=3), piece("", num_output_tokens=1, num_input_tokens=7)]
    record = play(stream(*pieces, piece("", num_output_tokens=0)), "triton-vllm", model="m")
    assert (record.output_tokens, record.input_tokens, len(record.gaps_ms)) == (4, 7, 1)


@pytest.mark.parametrize(
    ("api", "script", "name", "words"),
    [
        ("triton-vllm", stream(piece(" a"), event({"error": "boom"})), "server_error", "boom"),
        ("triton-vllm", response(400, event({"error": "boom"})), "http_400", "boom"),
        ("triton-vllm", response(200, {"error": "boom"}), "server_error", "boom"),
        ("triton-vllm", response(400, {"error": "Request for unknown model: 'm'"}), "unknown_model", "'m'"),
        ("triton-vllm", response(404, {"error": "no"}), "http_404", "/v2/models/m/generate_stream"),
        ("triton-vllm", stream(piece(" a"), end=CLOSE), "stream_cut", "hung up"),
        ("triton-vllm", stream(piece("")), "empty_reply", "empty"),
        ("triton-vllm", stream(event({"choices": []})), "bad_reply", "choices"),
        ("triton-hf", sentence("An error occurred: out of memory"), "server_error", "out of memory"),
        ("triton-hf", sentence(""), "empty_reply", "empty"),
        ("triton-hf", response(200, {"outputs": []}), "bad_reply", "no sentences"),
        ("triton-hf", response(200, b"<html>"), "bad_reply", "html"),
    ],
)
def test_a_failure_over_http_has_a_name_and_the_servers_words(api, script, name, words):
    record = play(script, api, model="m")
    assert (record.status, record.error) == ("failed", name)
    assert words in record.message


@every_wire
def test_nemos_error_under_success_is_a_failure(sim, wire):
    record, _ = ask(sim, wire, "hf", Request("", 5))
    assert (record.error, record.output_tokens) == ("server_error", None)
    assert record.message.startswith("An error occurred: ")


@pytest.mark.parametrize(
    ("reply", "limit", "count"), [("\n" * 16, 16, 16), ("a\n\n\n\nb", 5, 5), ("a\n\nb", 50, 2), (" ", 1, 1)]
)
def test_newlines_that_a_tokenizer_joins_are_counted_when_they_explain_the_shortfall(reply, limit, count):
    assert play(sentence(reply), "triton-hf", Request("x", limit), model="m").output_tokens == count


@every_wire
def test_sampling_fields_logits_and_scores_go_through_params(sim, wire):
    params = {"temperature": 0.5, "top_k": 3, "top_p": 1, "output_logits": True, "output_scores": True}
    record, truth = ask(sim, wire, "hf", Request("x", 5, params={"top_k": None}), params=params)
    assert record.text == text(5)
    assert truth["params"] | {"top_k": 3} == params | {"max_length": 5}
    assert "top_k" not in truth["params"]


@every_wire
def test_params_and_ignore_eos_reach_the_streaming_backends(sim, wire):
    sent = ask(sim, wire, "vllm", params={"stop": ["zzz"]}, ignore_eos=True)[1]["params"]
    assert sent["sampling_parameters"] == {"max_tokens": 5, "ignore_eos": True, "stop": ["zzz"]}
    sent = ask(sim, wire, "ensemble", params={"stop_words": ["y", "z"], "random_seed": 7}, ignore_eos=True)
    assert [sent[1]["params"][name] for name in ("stop_words", "seed", "min_tokens")] == [["y", "z"], 7, 5]


@pytest.mark.parametrize("model", ["hf", "vllm", "ensemble"])
def test_a_probe_asks_for_one_token_whatever_the_params(sim, model):
    params = {"max_length" if model == "hf" else "max_tokens": 9}
    record, truth = ask(sim, "grpc", model, Request("x", 1, probe=True), stream=False, params=params)
    assert (record.probe, record.output_tokens, truth["requested_tokens"]) == (True, 1, 1)


def test_names_types_and_shapes_come_from_the_config():
    inputs = [
        Input("text_input", dims=(-1,)),
        Input("streaming", "TYPE_BOOL"),
        Input("stop", "TYPE_BOOL"),
        Input("sampling_param_stop", dims=(-1,)),
        Input("sampling_param_max_tokens", "TYPE_UINT64"),
        Input("sampling_param_exclude_input_from_output", "TYPE_BOOL"),
    ]
    target = Target(api="triton-trtllm", url="localhost:1", params={"stop": ["a", "b"]})
    to = target.description.destination(target, ServerInfo())
    made = inference(TRTLLM, Model("llmapi", ModelConfig(inputs)), to, REQUEST, Reply())
    assert {name: rest for name, *rest in made.inputs} == {
        "text_input": ["BYTES", [1], [REQUEST.prompt]],
        "streaming": ["BOOL", [1], [True]],
        "sampling_param_exclude_input_from_output": ["BOOL", [1], [True]],
        "sampling_param_stop": ["BYTES", [2], ["a", "b"]],
        "sampling_param_max_tokens": ["UINT64", [1], [5]],
    }


@pytest.mark.parametrize("suffix", ["", "/", "/v2", "/v2/models/m/generate_stream"])
def test_a_prefix_is_kept(suffix):
    with Mock(stream(piece(" a"))) as mock:
        target = Target(api="triton-vllm", url=f"{mock.url}/team/a{suffix}", model="m")
        with closing(Client(target, ServerInfo(), None)) as client:
            client.send(REQUEST)
    assert mock.posts[0].path == "/team/a/v2/models/m/generate_stream"


@every_wire
@pytest.mark.parametrize("model", ["hf", "vllm"])
def test_the_server_sees_an_abandoned_request_cancelled(sim, wire, model):
    with connect(sim, wire, model) as client:
        client.send(REQUEST)
        before = len(sim.log())
        record = client.send(Request("x", 100_000, abandon_after=0.3))
        while len(sim.log()) == before:
            gevent.sleep(0.01)
        assert (record.error, sim.log()[-1]["outcome"]) == ("abandoned", "cancelled")
        assert client.send(REQUEST).status == "ok"


@pytest.mark.parametrize("client", ["fast", "stock"])
def test_twenty_grpc_users_overlap_under_locust_with_no_set_up(runs, simulator, client):
    server = simulator("--ttft-ms", 100, "--tpot-ms", 100)
    load = {"users": 20, "duration": 2.5, "ramp": 0}
    run = runs.locust(runs.config(server.grpc_url, "triton-vllm", {"client": client}, load=load))
    requests, log = run.wait(0, seconds=60).summary["requests"], server.log()
    assert requests["sent"] == requests["ok"] == len(log)
    assert max(line["open_requests"] for line in log) == 20
    assert run.output.count("Aggregated") > 2  # Twice is the end; the rest were printed on the way.


def test_damaged_messages_are_the_servers_fault_and_never_our_bug():
    rng, names = random.Random(1), set()
    whole = token(" a", True, finish_reason="length", num_output_tokens=1), grpc_sentence("a b")
    for _ in range(3000):
        reply, nemo = Reply(), rng.random() < 0.5
        answer = NemoAnswer(reply) if nemo else TextAnswer(reply, PROMPT, False, rng.random() < 0.5)
        message = bytearray(whole[nemo])
        for _ in range(rng.randint(1, 2)):
            message[rng.randrange(len(message))] = rng.randrange(256)
        try:
            responses = Responses(answer, decoupled=not nemo)
            responses.message(bytes(message))
            responses.end()
        except Failure as failure:
            names.add(failure.name)
    assert {"bad_reply", "empty_reply"} <= names
