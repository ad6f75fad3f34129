"""The gRPC fast path against a scripted server: statuses, resets, GOAWAY, flow control and reuse."""

from contextlib import closing

import gevent
import pytest
import trustme

from llm_users.clients import Client, check_server, is_refusal
from llm_users.config import Target
from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from tests.support.clients import REQUEST, client_for, count_words, send, until
from tests.support.grpc_mock import OK, GrpcMock, error, goaway, reset, sentence, status, token
from tests.support.mock import CLOSE, Mock, response

WHOLE = [token(" a"), token(" b", final=True), OK]


def play(script, api="triton-vllm", request=REQUEST, **target):
    with GrpcMock(script) as mock:
        return send(mock.url, api, request, model="m", **target)


def connect(mock, **target):
    return closing(client_for(mock.url, "triton-vllm", model="m", **target))


@pytest.mark.parametrize("client", ["fast", "stock"])
@pytest.mark.parametrize(
    ("script", "name", "words"),
    [
        ([status(8, "queue%20is%20full %E2%9C%97")], "grpc_resource_exhausted", "queue is full ✗"),
        ([token(" a"), status(13, "boom")], "grpc_internal", "boom"),
        ([status(16, "no key")], "grpc_unauthenticated", "no key"),
        ([token(" a"), token(" b"), error("the engine died"), OK], "server_error", "the engine died"),
        ([error("no status follows")], "server_error", "no status follows"),
        ([error("Request for unknown model: 'm' is not found"), OK], "unknown_model", "'m'"),
        ([token(final=True), OK], "empty_reply", "empty"),
        ([OK], "empty_reply", "empty"),
        ([token(" a", finish_reason="None"), OK], "stream_cut", "finish_reason"),
        ([token(" a", True, finish_reason="abort"), OK], "server_error", "abort"),
    ],
)
def test_a_failure_has_a_name_and_the_servers_words(script, name, words, client):
    record = play(script, client=client)
    assert (record.status, record.error) == ("failed", name)
    assert words in record.message
    assert is_refusal(name) == (name in ("grpc_unauthenticated", "unknown_model"))


@pytest.mark.parametrize(
    ("script", "name", "words"),
    [
        ([token(" a"), reset(2)], "stream_cut", "INTERNAL_ERROR"),
        ([token(" a"), reset(8)], "grpc_cancelled", "CANCEL"),
        ([reset(7)], "grpc_unavailable", "REFUSED_STREAM"),
        ([goaway(begun=False)], "grpc_unavailable", "GOAWAY"),
        ([token(" a"), goaway(code=11, words=b"too_many_pings"), CLOSE], "stream_cut", "too_many_pings"),
        ([token(" a"), CLOSE], "stream_cut", "hung up"),
        ([b"\xff\xff\xff", OK], "bad_reply", "Not a message"),
    ],
)
def test_a_broken_call_is_not_sent_again(script, name, words):
    with GrpcMock(script) as mock:
        record = send(mock.url, "triton-vllm", model="m")
    assert (record.error, record.retried, len(mock.calls)) == (name, False, 1)
    assert words in record.message


@pytest.mark.parametrize("client", ["fast", "stock"])
def test_the_empty_final_response_is_asked_for_and_is_not_a_token(client):
    def script(call):
        asked = call.request.parameters["triton_enable_empty_final_response"].bool_param
        return [token(" a"), 0.02, token(" b"), 0.02, token(" c"), *[token(final=True)] * asked]

    record = play(script, "triton-trtllm", client=client, timeout=20)
    assert (record.status, record.output_tokens, len(record.gaps_ms)) == ("ok", 3, 2)
    assert record.e2e_ms < 10_000


@pytest.mark.parametrize("client", ["fast", "stock"])
def test_a_server_with_no_final_flag_ends_by_its_status(client):
    assert play([token(" a"), token(" b"), OK], client=client).text == " a b"


def test_a_unary_reply_counts_only_under_status_ok():
    assert play([sentence(" a b"), OK], "triton-hf").output_tokens == 2
    assert play([sentence(" a b"), status(13)], "triton-hf").error == "grpc_internal"


@pytest.mark.parametrize(("max_streams", "left_open"), [(100, 1), (1, 0)])
def test_calls_that_the_server_leaves_open_do_not_pile_up(max_streams, left_open):
    with GrpcMock(WHOLE[:2], max_streams=max_streams) as mock, connect(mock) as client:
        assert [client.send(REQUEST).status for _ in range(5)] == ["ok"] * 5
        until(lambda: sum(not call.cancelled for call in mock.calls) == left_open)
        assert mock.connections == 1


def test_a_connection_is_used_again_after_a_cancel_a_stall_and_an_error():
    scripts = iter([[token("")], [token(" a")], [status(13)], WHOLE])
    with GrpcMock(lambda _: next(scripts)) as mock, connect(mock, stall_timeout=0.5) as client:
        records = [client.send(Request("x", 5, abandon_after=0.6)), *(client.send(REQUEST) for _ in range(3))]
    assert [record.error for record in records] == ["abandoned", "stalled", "grpc_internal", None]
    assert [call.cancelled for call in mock.calls] == [True, True, False, False]
    assert mock.connections == 1


@pytest.mark.parametrize("kind", ["fast", "stock"])
def test_a_killed_greenlet_cancels_its_call(kind):
    with GrpcMock([token(" a")]) as mock, connect(mock, client=kind) as client:
        seen = []
        sender = gevent.spawn(client.send, REQUEST, on_token=lambda *token: seen.append(token))
        until(lambda: seen)
        sender.kill()
        until(lambda: mock.closed or mock.calls[0].cancelled)
    assert (sender.value.status, sender.value.output_tokens) == ("cut_off", 1)


def test_a_graceful_goaway_lets_the_call_finish():
    with GrpcMock([token(" a"), goaway(), 0.02, *WHOLE]) as mock, connect(mock) as client:
        records = [client.send(REQUEST) for _ in range(2)]
    assert [(record.text, record.retried) for record in records] == [(" a a b", False)] * 2
    assert mock.connections == 2


def test_a_call_that_crosses_a_goaway_is_sent_again_and_marked():
    scripts = iter([WHOLE, [goaway(begun=False)], WHOLE])
    with GrpcMock(lambda _: next(scripts)) as mock, connect(mock) as client:
        records = [client.send(REQUEST) for _ in range(2)]
    assert [(record.status, record.retried) for record in records] == [("ok", False), ("ok", True)]


@pytest.mark.parametrize("goodbye", [[0.05, goaway()], [0.05, CLOSE]])
def test_a_connection_that_was_closed_while_idle_is_no_failure(goodbye):
    with GrpcMock(WHOLE + goodbye) as mock, connect(mock) as client:
        client.send(REQUEST)
        until(lambda: mock.closed == 1)
        record = client.send(REQUEST)
    assert (record.status, record.retried, len(mock.calls)) == ("ok", False, 2)


def test_pings_are_answered_in_a_call_and_between_calls():
    def ping(call):
        call.h2.ping(b"12345678")

    with GrpcMock([ping, *WHOLE, 0.05, ping]) as mock, connect(mock) as client:
        assert client.send(REQUEST).status == "ok"
        until(lambda: mock.pongs == 2)


def test_large_messages_go_both_ways():
    prompt, text = "word " * 400_000, " é" * 3_000_000
    with GrpcMock([sentence(text), OK]) as mock:
        record = send(mock.url, "triton-hf", Request(prompt, 5), model="m")
    assert record.text == text
    assert mock.calls[0].request.raw_input_contents[0][4:] == prompt.encode()


def test_headers_the_key_and_a_prefix_are_sent(monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "made-up-key")
    with GrpcMock([status(16, "bad key made-up-key")]) as mock:
        headers = {"X-Team": "a", "Host": "gateway.test", "Connection": "close"}
        record = send(f"{mock.url}/team/", "triton-vllm", model="m", api_key_env="MOCK_KEY", headers=headers)
    sent = mock.calls[0].headers
    assert (sent["authorization"], sent["x-team"]) == ("Bearer made-up-key", "a")
    assert sent[":authority"] == "gateway.test"
    assert sent[":path"] == "/team/inference.GRPCInferenceService/ModelStreamInfer"
    assert record.message == "bad key ***"


def test_grpcs_checks_the_certificate(simulator, tmp_path):
    authority, ca_file, pem = trustme.CA(), str(tmp_path / "ca.pem"), tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    url = simulator("--tls-cert", pem, "--ttft-ms", 1, "--tpot-ms", 1).grpc_url
    with pytest.raises(InputError, match="certificate"):
        check_server(Target(api="triton-vllm", url=url))
    for settings in ({"ca_file": ca_file}, {"verify_tls": False}, {"ca_file": ca_file, "client": "stock"}):
        target = Target(api="triton-vllm", url=url, **settings)
        with closing(Client(target, check_server(target), count_words)) as client:
            assert client.send(REQUEST).output_tokens == 5


@pytest.mark.parametrize("client", ["fast", "stock"])
def test_a_proxy_is_asked_for_a_tunnel_unless_the_host_is_exempt(monkeypatch, client):
    with GrpcMock(WHOLE) as mock, Mock(response(403)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.test")
        assert send(mock.url, "triton-vllm", model="m", client=client).status == "failed"
        assert (proxy.requests[0].method, f"grpc://{proxy.requests[0].path}") == ("CONNECT", mock.url)
        monkeypatch.setenv("no_proxy", "127.0.0.0/8")
        assert send(mock.url, "triton-vllm", model="m", client=client).status == "ok"
