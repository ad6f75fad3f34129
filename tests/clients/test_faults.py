"""The server or the network misbehaves."""

import errno
import gzip
import itertools
import os
import resource
import socket
import time

import gevent
import pytest

from llm_users.clients import is_refusal
from llm_users.clients.net import connection, dial
from llm_users.clients.reply import Reply
from llm_users.clients.wire import http1
from llm_users.datatypes.record import TESTER_ERRORS
from llm_users.datatypes.request import Request
from tests.support.clients import REQUEST, client_for, parse, play, send, until
from tests.support.mock import (
    CLOSE,
    DONE,
    HANG,
    RESET,
    STREAM_HEAD,
    Mock,
    chat,
    event,
    response,
    stream,
    tgi,
)

GOOD = stream(chat("a"), chat(finish="stop"), DONE)
GATEWAY_PAGE = (
    b"<!DOCTYPE html><title>Oops</title><style>%s</style><h1>Bad gateway &amp; no upstream</h1>"
    % (b"p {margin: 0}\n" * 100)
)


def failed(record):
    assert record.status == "failed"
    return record.error, record.message


@pytest.mark.parametrize("tokens", [2, 0])
@pytest.mark.parametrize(
    "error",
    [
        event({"error": {"message": "out of memory", "code": 500}}),
        event({"error": "out of memory"}),
        event({"object": "error", "message": "out of memory"}),
        b"event: error\ndata: out of memory\n\n",
    ],
)
def test_failure_inside_200_error_event(tokens, error):
    record = play(stream(*[chat("a")] * tokens, error, DONE))
    assert failed(record) == ("server_error", "out of memory")


def test_failure_inside_200_after_the_finish_reason():
    record = play(stream(chat("a", finish="stop"), event({"error": "late"}), DONE))
    assert failed(record) == ("server_error", "late")


@pytest.mark.parametrize("client", ["fast", "stock"])
@pytest.mark.parametrize(
    ("script", "error", "words"),
    [
        (stream(event({"error": "too long", "error_type": "validation"})), "invalid_request", "too long"),
        (
            stream(event({"error": "Model is overloaded", "error_type": "overloaded"})),
            "overloaded",
            "Model is",
        ),
        (stream(tgi("a"), event({"error": "OOM", "error_type": "generation"})), "server_error", "OOM"),
        (stream(), "empty_reply", "stream was empty"),
        (stream(tgi("a")), "stream_cut", "without its last"),
        (stream(tgi("a"), end=CLOSE), "stream_cut", "hung up"),
        (response(401), "http_401", "no reason given"),
        (response(422, b"Failed to deserialize"), "http_422", "Failed to deserialize"),
        ([RESET], "connection_reset", "reset"),
    ],
)
def test_failure_inside_200_tgi(client, script, error, words):
    name, message = failed(play(script, "tgi", client=client))
    assert name == error
    assert words in message


def test_failure_inside_200_only_the_end_marker():
    scripts = [stream(DONE), stream(chat(role="assistant"), DONE), stream(0.2, chat("a", "stop"), DONE)]
    first, second, third = map(play, scripts)
    assert (first.error, second.error, first.ttft_ms, second.ttft_ms) == (
        "empty_reply",
        "empty_reply",
        None,
        None,
    )
    assert third.ttft_ms >= 200


@pytest.mark.parametrize(
    ("script", "error", "words"),
    [
        (stream(chat("a"), DONE), "stream_cut", "no finish_reason; [DONE] came"),
        (stream(*[chat("a")] * 5), "stream_cut", "no finish_reason"),
        (stream(chat("a"), chat("b")[:20], end=CLOSE), "stream_cut", "hung up"),
        ([b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{", CLOSE], "stream_cut", "hung up"),
        (stream(chat("a"), 0.02, end=RESET), "connection_reset", "reset"),
        ([CLOSE], "connection_reset", "without an answer"),
        (stream(chat("a", finish="abort")), "server_error", "abort"),
        (stream(chat("a"), b"data: {broken\n\n"), "bad_reply", "{broken"),
        (stream(b"data: [1]\n\n"), "bad_reply", "[1]"),
        (stream(b"data: " + b"[" * 100_000 + b"\n\n"), "bad_reply", "[[["),
        (stream(b"\x00\x1b[2J rubbish"), "bad_reply", r"\x1b[2J rubbish"),
        (stream(b'{"error": "not an event"}'), "server_error", "not an event"),
        ([b"SSH-2.0-OpenSSH\r\n"], "bad_reply", "does not answer in HTTP"),
        ([STREAM_HEAD, b"zz\r\n"], "bad_reply", "Broken HTTP"),
        (response(200, b"<html>Log in</html>"), "bad_reply", "Log in"),
        (response(200, {"status": "fine"}), "bad_reply", "fine"),
        (response(200, {"error": {"message": "busy", "type": "rate_limit_error"}}), "overloaded", "busy"),
        (response(200, b"xx", content_encoding="gzip"), "bad_reply", "damaged"),
        (response(200, b"xx", content_encoding="br"), "bad_reply", "compressed with br"),
        (response(502, GATEWAY_PAGE), "http_502", "Oops Bad gateway & no upstream"),
        (response(400, {"error": "Unknown: stream_options"}), "http_400", "params.stream_options to null"),
        (response(422, {"detail": "Unknown: ignore_eos"}), "http_422", "target.ignore_eos to false"),
        (response(204), "empty_reply", "204"),
        (response(429, {"error": {"message": "Slow down"}}, retry_after=1), "http_429", "Slow down"),
        (response(503, {"detail": [{"msg": "loading"}]}), "http_503", "loading"),
        (response(500, gzip.compress(b"packed"), content_encoding="gzip"), "http_500", "packed"),
        (response(400, event({"error": "as an event"})), "http_400", "as an event"),
        (response(307, location="https://elsewhere/v1?key=k"), "http_307", "https://elsewhere/v1."),
    ],
)
def test_each_fault_has_its_name_and_is_sent_once(script, error, words):
    with Mock(script) as mock:
        record = send(mock.url)
    assert record.error == error
    assert words in record.message
    assert (len(mock.posts), record.retried) == (1, False)


@pytest.mark.parametrize(
    ("head", "filler", "error"),
    [
        (b"HTTP/1.1 200 OK\r\nX: ", b"x" * 65536, "too_large"),
        (b"HTTP/1.1 200 OK\r\n\r\n{", b" " * 65536, "too_large"),
        (b"HTTP/1.1 200 OK\r\n\r\n", chat("x" * 65536), "too_large"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n", gzip.compress(b"{" * (3 << 20)), "too_large"),
        (b"HTTP/1.1 502 No\r\n\r\n", b"x" * 65536, "http_502"),
    ],
    ids=["headers", "document", "stream", "bomb", "error"],
)
def test_an_endless_reply_is_refused(monkeypatch, head, filler, error):
    for module in (connection, http1):
        monkeypatch.setattr(module, "REPLY_BYTES", 4 << 20)
    assert play(itertools.chain([head], itertools.repeat(filler))).error == error


def test_a_refusal_that_comes_during_the_upload():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = client_for(f"http://127.0.0.1:{listener.getsockname()[1]}", count=None)
        sending = gevent.spawn(client.send, Request("x" * (32 << 20)))
        gevent.socket.wait_read(listener.fileno())
        with listener.accept()[0] as sock:
            gevent.socket.wait_read(sock.fileno())
            sock.sendall(response(413, b"too big")[0])
        assert failed(sending.get()) == ("http_413", "too big")


def test_comments_do_not_put_off_a_stall():
    script = itertools.chain(stream(chat("a"))[:-1], itertools.cycle(stream(0.02, b":\n\n")[1:-1]))
    record = play(script, stall_timeout=0.15)
    assert record.error == "stalled"
    assert record.e2e_ms - record.ttft_ms >= 150


def test_tokens_without_text_put_off_a_stall_only_until_the_limit():
    reply = Reply(stall_timeout=1)
    reply.limit = 2
    reply.token("a")
    reply.now += 10
    reply.silent()
    assert reply.deadline() == reply.now + 1
    reply.silent()
    assert (reply.deadline(), reply.overdue().name) == (reply.times[0] + 1, "stalled")


def test_the_wait_for_the_first_token_is_no_stall():
    assert play(stream(0.2, chat("a", "stop") + DONE), stall_timeout=0.05).status == "ok"


def test_timeout_hangs_up():
    with Mock([HANG]) as mock:
        record = send(mock.url, timeout=0.2)
        until(lambda: mock.hang_ups == 1)
    assert (record.error, record.e2e_ms >= 200) == ("timeout", True)


def test_a_cut_off_request_keeps_what_it_saw_and_hangs_up():
    seen = []
    with Mock(stream(chat("a b"), end=HANG)) as mock:
        sending = gevent.spawn(client_for(mock.url).send, REQUEST, None, lambda *token: seen.append(token))
        until(lambda: seen)
        sending.kill()
        until(lambda: mock.hang_ups == 1)
    record = sending.value
    assert (record.status, record.error, record.text, record.output_tokens) == (
        "cut_off",
        "cut_off",
        "a b",
        2,
    )
    assert record.silent_ms == pytest.approx(record.e2e_ms - record.ttft_ms, abs=0.01)


def test_a_request_cut_off_before_it_is_due_never_leaves():
    with Mock(GOOD) as mock:
        sending = gevent.spawn(client_for(mock.url).send, REQUEST, time.monotonic() + 60)
        until(lambda: mock.connections)
        sending.kill()
    assert (sending.value.status, sending.value.e2e_ms, mock.posts) == ("cut_off", None, [])


def test_abandoning_hangs_up():
    with Mock([HANG]) as mock:
        record = send(mock.url, request=Request("a", abandon_after=0.2))
        until(lambda: mock.hang_ups == 1)
    assert (record.status, record.error, record.e2e_ms >= 200) == ("cut_off", "abandoned", True)


def test_wrong_model_names_status_reason_and_model():
    record = play(response(404, {"error": {"message": "No such model"}}), model="misspelt")
    assert is_refusal(record.error)
    assert record.error == "http_404"
    assert "No such model" in record.message
    assert "misspelt" in record.message


def test_a_key_that_the_server_repeats_is_hidden(monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "made-up-marker")
    record = play(
        lambda seen: response(401, {"error": seen.headers["authorization"]}), api_key_env="MOCK_KEY"
    )
    assert "Bearer ***" in record.message
    assert "marker" not in repr(record)


def test_a_key_of_one_request_is_hidden_too():
    headers = {"X-Tenant-Key": "made-up-marker", "X-Tenant": "acme"}
    request = Request("Hi", headers=headers, params={"api_key": "other-invention"})
    record = parse(response(401, {"error": "acme: made-up-mar... or other-invention"}), request=request)
    assert record.message.startswith("acme: ***... or *** ")


def test_a_key_is_hidden_wherever_the_server_puts_it(monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "made-up-marker")
    closing = event({"id": "made-up-marker", "choices": [{"finish_reason": "made-up-marker"}]})
    record = play(stream(chat("a"), closing), api_key_env="MOCK_KEY")
    assert (record.server_id, record.finish_reason) == ("***", "***")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry_after": 5}, 5),
        ({"retry_after": 1, "retry_after_ms": 250}, 0.25),
        ({"retry_after": "Fri, 31 Dec 2999 23:59:59 GMT"}, 3600),
        ({"retry_after": "Thu, 01 Jan 2015 00:00:00 GMT"}, None),
        ({"retry_after": "nan"}, None),
        ({"retry_after": "soon"}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert parse(response(429, **headers)).retry_after_s == seconds


def test_a_server_that_goes_away():
    with Mock(GOOD) as mock:
        client = client_for(mock.url)
        assert client.send(REQUEST).status == "ok"
    name, message = failed(client.send(REQUEST))
    assert name == "connect_failed"
    assert mock.url in message


def test_running_out_of_files_is_our_fault():
    with Mock(GOOD) as mock:
        client = client_for(mock.url)
        gevent.sleep(0)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            record = client.send(REQUEST)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert record.error == "tester_out_of_files"
    assert record.error in TESTER_ERRORS


def test_running_out_of_ports_is_our_fault(monkeypatch):
    def no_port(*_):
        raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))

    monkeypatch.setattr(dial, "_connect_to", no_port)
    assert play(GOOD).error == "tester_out_of_ports"
