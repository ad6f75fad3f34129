"""The process as a whole: real sockets, faults, signals and flags."""

import json
import signal
import socket
import sys
import time

import pytest
import requests

from llm_users.cli import main
from tests.support.simulator import events


def request(tokens, version="1.1", path="/generate_stream"):
    body = json.dumps({"inputs": "a b", "parameters": {"max_new_tokens": tokens}})
    head = f"POST {path} HTTP/{version}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def send(sim, data):
    sock = socket.create_connection(("127.0.0.1", sim.port), timeout=30)
    sock.sendall(data)
    return sock


def read_until(sock, marker, count=1):
    data = b""
    while data.count(marker) < count:
        part = sock.recv(1 << 20)
        assert part, data
        data += part
    return data


def read_all(sock):
    with sock, sock.makefile("rb") as stream:
        return stream.read()


def test_the_log_lies_between_the_schedule_and_what_a_client_saw(simulator):
    sim = simulator("--ttft-ms", 50, "--tpot-ms", 10)
    sent = time.time()
    with send(sim, request(11)) as sock:
        read_until(sock, b'"index":1,')
        first = time.time()
    with send(sim, request(11)) as sock:
        read_until(sock, b"0\r\n\r\n")
    line, whole = sim.log(2)
    assert sent - 0.001 <= line["received"] and 50 <= line["ttft_ms"] <= (first - sent) * 1000 + 1
    assert whole["e2e_ms"] >= 150
    assert whole["ttft_ms"] + 10 * whole["tpot_ms"] == pytest.approx(whole["e2e_ms"], abs=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="needs kernel timestamps")
def test_a_frozen_simulator_owns_up_to_its_lateness(simulator):
    sim = simulator("--ttft-ms", 10)
    sim.log()
    sim.process.send_signal(signal.SIGSTOP)
    with send(sim, request(1)) as sock:
        time.sleep(0.2)
        sim.process.send_signal(signal.SIGCONT)
        read_until(sock, b"0\r\n\r\n")
    assert sim.log()[0]["ttft_ms"] >= 190


def test_streams_overlap_or_queue_and_the_metrics_show_it(simulator):
    sim = simulator("--slots", 200, "--ttft-ms", 0, "--tpot-ms", 60_000, "--max-total-tokens", 1000)
    socks = [send(sim, request(2)) for _ in range(200)]
    for sock in socks:
        read_until(sock, b"data: ")
    with send(sim, request(1)) as waiting:
        read_until(waiting, b"200 OK")
        lines = requests.get(sim.url + "/metrics").text.splitlines()
        assert {"tgi_queue_size 1", "tgi_batch_current_size 200", "vllm:kv_cache_usage_perc 0.6"} <= set(
            lines
        )
        for sock in socks:
            sock.close()
        read_until(waiting, b"0\r\n\r\n")
    log = sim.log(201)
    assert sorted(line["outcome"] for line in log) == ["cancelled"] * 200 + ["ok"]
    assert max(line["open_requests"] for line in log) == 201


def test_pipelining_http_1_0_and_a_reader_that_falls_behind(sim):
    ended = len(sim.log())
    sock = send(sim, request(1, path="/generate") + request(50_000, version="1.0"))
    sim.log(ended + 2)
    _, whole, stream = read_all(sock).decode().split("\r\n\r\n")
    assert whole.startswith('{"generated_text":" when"}HTTP/1.1 200')
    assert [event["index"] for event in events(stream)] == list(range(1, 50_001))


def test_strangers_to_the_protocol_are_sent_away(sim):
    assert read_all(send(sim, b"\x16\x03\x01 hello")).startswith(b"HTTP/1.1 400")
    assert requests.get(sim.url + "/nowhere").status_code == 404
    assert requests.get(sim.url + "/generate").status_code == 405
    with socket.create_connection(("127.0.0.1", int(sim.grpc_url.rpartition(":")[2])), timeout=30) as sock:
        sock.sendall(request(1))
        assert b"HTTP" not in read_all(sock)
    assert requests.get(sim.url + "/health").status_code == 200


def test_each_fault_on_the_wire_and_in_the_log(simulator):
    kinds = ["429", "503", "overloaded", "error", "cut", "reset", "empty", "garbage"]
    sim = simulator("--ttft-ms", 0, "--tpot-ms", 1, *(f"--fault={kind}=0.125" for kind in kinds))
    seen = {}
    while len(seen) < len(kinds):
        try:
            reply = requests.post(
                sim.url + "/generate_stream", json={"inputs": "a", "parameters": {"max_new_tokens": 4}}
            )
            result = (reply.status_code, reply.text.count('"token"'), reply.text.strip().rpartition("\n")[2])
        except requests.RequestException as error:
            result = "reset" if "ConnectionResetError" in repr(error) else "ended early"
        line = sim.log()[-1]
        assert line["outcome"] == "failed"
        seen[line["error"]] = result
    overloaded = '{"error":"Model is overloaded","error_type":"overloaded"}'
    status, tokens, last = seen.pop("error")
    assert (status, tokens, events(last)[0]["error_type"]) == (200, 2, "generation")
    assert seen == {
        "429": (429, 0, overloaded),
        "503": (503, 0, '{"error":"Service Unavailable"}'),
        "overloaded": (200, 0, f"data: {overloaded}"),
        "cut": "ended early",
        "reset": "reset",
        "empty": (200, 0, ""),
        "garbage": (200, 2, "data: {not json"),
    }


def test_a_stall_lasts_until_the_caller_gives_up(simulator):
    sim = simulator("--ttft-ms", 0, "--tpot-ms", 0, "--fault", "stall=1")
    with send(sim, request(4)) as sock:
        read_until(sock, b"data: ", 2)
        sock.settimeout(0.1)
        with pytest.raises(TimeoutError):
            sock.recv(1)
        assert sim.log() == []
    assert [(line["outcome"], line["error"], line["output_tokens"]) for line in sim.log(1)] == [
        ("failed", "stall", 2)
    ]


def test_waking_up(simulator):
    asleep, waking = simulator("--wake-up", 1000), simulator("--wake-up", 0.1)
    assert requests.get(asleep.url + "/info").status_code == 503
    assert requests.post(asleep.url + "/generate_stream", json={"inputs": "a"}).status_code == 503
    time.sleep(0.1)
    assert requests.get(waking.url + "/info").status_code == 200


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly_with_open_requests_logged(simulator, number):
    sim = simulator("--ttft-ms", 60_000)
    with send(sim, request(2)) as sock:
        read_until(sock, b"200 OK")
        sim.process.send_signal(number)
        assert sim.process.wait(30) == 0
    assert [(line["outcome"], line["error"]) for line in sim.log()] == [("failed", "shutdown")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--port TAKEN", "is taken. Give another with --port"),
        ("--grpc-port TAKEN", "is taken. Give another with --grpc-port"),
        ("--port 70000", "from 0 to 65535"),
        ("--ttft-ms nan", "not a number of 0 or more"),
        ("--slots 0", "not a whole number of 1 or more"),
        ("--fault fire=0.1", "a kind among 429, 503"),
        ("--fault cut=10", "from 0 to 1"),
        ("--fault cut=0.6 --fault reset=0.6", "more than 1"),
        ("--max-input-tokens 10 --max-total-tokens 10", "no room for an answer"),
        ("--api-key-env NOT_SET_ANYWHERE", "is not set"),
        ("--tls-cert missing.pem", "Cannot load the certificate missing.pem"),
        ("--tls-key key.pem", "Add --tls-cert"),
        ("--log missing/log.jsonl", "Cannot write the log"),
        ("--log-prompts", "Add --log"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = flags.replace("TAKEN", str(taken.getsockname()[1])).split()
        try:
            status = main(["simulate", "--port", "0", "--grpc-port", "0", *given])
        except SystemExit as error:
            status = error.code
    assert status == 2 and message in capsys.readouterr().err
