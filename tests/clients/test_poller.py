"""When sockets are read and parsed, and when timed requests leave."""

import math
import os
import socket
import subprocess
import sys
import time

import gevent
import pytest

from llm_users.clients.net import poller as poller_module
from llm_users.clients.net.poller import Poller, poller
from tests.support.clients import REQUEST, client_for, play, until
from tests.support.mock import DONE, HANG, STREAM_HEAD, Mock, chat, chunk, event, stream

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs epoll and kernel timestamps")
STOP = chat(finish="stop")


@pytest.fixture
def always_busy(monkeypatch):
    """No read is late, and a backlog is parsed only when something needs it."""
    poller()._parse_at = 0
    monkeypatch.setattr(poller_module, "_BUSY_STREAMS", 0)
    monkeypatch.setattr(poller_module, "_BUSY_GAP", 0)
    monkeypatch.setattr("llm_users.clients.net.connection._LATE", math.inf)
    monkeypatch.setattr(Poller, "since", property(lambda _: 0.0, lambda *_: None), raising=False)
    with poller():
        until(lambda: poller().busy and not poller().unparsed)
    monkeypatch.setattr(poller(), "_parse_at", math.inf)


def test_alarms_ring_in_order_and_never_early():
    rung, now = [], time.monotonic()
    with poller():
        for due in (now + 0.03, now + 0.0105, now - 1, now + 0.01):
            poller().at(due, lambda due=due: rung.append((due, time.monotonic())))
        until(lambda: len(rung) == 4)
    assert rung == sorted(rung)
    assert all(due <= when for due, when in rung)


def test_work_in_a_row_lets_a_request_leave_between_its_pieces():
    rung = []
    with poller():
        poller().at(time.monotonic() + 0.01, lambda: rung.append(True))
        time.sleep(0.02)
        assert not rung
        poller().catch_up()
    assert rung


def test_catching_up_does_not_hide_a_pause_from_sockets_that_it_does_not_read():
    with poller():
        gevent.sleep(0.01)
        began = time.monotonic()
        for _ in range(20):
            time.sleep(0.002)
            poller().catch_up()
        assert poller().watched_until() <= began


def test_a_connection_that_is_closed_before_its_request_is_due_costs_it_nothing():
    with Mock(stream(chat("a"), STOP, DONE)) as mock:
        sending = gevent.spawn(client_for(mock.url).send, REQUEST, time.monotonic() + 1.5)
        until(lambda: mock._sockets)
        next(iter(mock._sockets)).shutdown(socket.SHUT_RDWR)
        record = sending.get()
    assert (record.status, record.retried, len(mock.posts), mock.connections) == ("ok", False, 1, 2)


@linux
def test_a_reply_that_is_parsed_later_keeps_its_times(always_busy):
    with Mock(stream(0.05, chat("a "), 0.1, chat("b"), STOP, DONE)) as mock:
        client = client_for(mock.url)
        sending = gevent.spawn(client.send, REQUEST, None, None, True)
        until(lambda: mock.posts and not mock.open)
        gevent.sleep(0.3)
        assert not sending.ready()
        poller()._parse_at, parsed = 0, time.monotonic()
        record = sending.get()
    assert (record.status, record.text) == ("ok", "a b")
    assert record.ttft_ms >= 50
    assert record.start - client.epoch + record.e2e_ms / 1000 < parsed - 0.29


@linux
def test_a_failure_that_is_parsed_later_keeps_its_time(always_busy):
    with Mock(stream(chat("a "), 0.05, event({"error": "Out of memory"}))) as mock:
        client = client_for(mock.url)
        sending = gevent.spawn(client.send, REQUEST, None, None, True)
        until(lambda: mock.posts and not mock.open)
        gevent.sleep(0.3)
        poller()._parse_at, parsed = 0, time.monotonic()
        record = sending.get()
    assert record.error == "server_error"
    assert record.start - client.epoch + record.e2e_ms / 1000 < parsed - 0.29


@linux
@pytest.mark.parametrize(
    ("script", "status"),
    [(stream(chat("a"), STOP, DONE), "ok"), ([STREAM_HEAD, chunk(chat("a")), HANG], "cut_off")],
)
def test_what_was_read_and_not_yet_parsed_counts_when_the_run_ends(always_busy, script, status):
    with Mock(script) as mock:
        client = client_for(mock.url)
        sending = gevent.spawn(client.send, REQUEST, None, None, True)
        until(lambda: any(b"content" in read[0] for each in poller().unparsed for read in each._backlog))
        until(lambda: status != "ok" or any(b"DONE" in read[0] for read in poller().unparsed[-1]._backlog))
        sending.kill()
    assert (sending.value.status, sending.value.text) == (status, "a")


def test_without_epoll_the_event_loop_watches_each_socket(monkeypatch):
    monkeypatch.setattr(poller_module, "Selector", lambda: None)
    monkeypatch.setattr(poller_module._thread, "poller", Poller(), raising=False)
    words = [f"{number} " for number in range(40)]
    record = play(stream(*(step for word in words for step in (0.001, chat(word))), STOP, DONE))
    assert (record.status, record.text, poller()._watchers) == ("ok", "".join(words), {})


FORKING = """
import os, sys, gevent
from tests.support.clients import REQUEST, client_for, send
kept = client_for(sys.argv[1], timeout=20)
kept.send(REQUEST)
if child := gevent.fork():
    assert os.waitpid(child, 0)[1] == 0
    assert kept.send(REQUEST).text == "a b"
kept.close()
child = child and gevent.fork()
assert {send(sys.argv[1], timeout=20).text for _ in range(20)} == {"a b"}
sys.exit(child and os.waitpid(child, 0)[1] > 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_reads_its_own_sockets(pytestconfig):
    with Mock(stream(0.002, chat("a "), 0.002, chat("b"), STOP, DONE)) as mock:
        command = [sys.executable, "-c", FORKING, mock.url]
        subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=60)
    assert len(mock.posts) == 62
