"""Token times when the tester itself is held up."""

import json
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import gevent
import pytest

from llm_users.clients.lateness import lateness, looks_buffered, opens_with_a_burst
from llm_users.clients.net import dial
from llm_users.clients.net.connection import Connection
from llm_users.clients.net.poller import poller
from llm_users.clients.reply import LateRead, Reply
from tests.support.clients import REQUEST, client_for, play, until
from tests.support.mock import DONE, STREAM_HEAD, Mock, chat, chunk, stream

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs kernel timestamps")
STOP = chat(finish="stop")


def held_up(*steps):
    """The record of a reply that is all sent while the loop is blocked, and for 0.5 s more."""
    blocked, sent = [], []

    def script(seen):
        while not blocked:
            time.sleep(0.001)
        yield from steps
        sent.append(time.monotonic())

    with Mock(script) as mock:
        client = client_for(mock.url)
        sending = gevent.spawn(client.send, REQUEST)
        until(lambda: mock.posts)
        blocked.append(True)
        while not sent:
            time.sleep(0.001)
        time.sleep(0.5)
        record = sending.get()
    return record, (sent[0] + client.epoch - record.start) * 1000


def test_a_late_read_of_one_segment_is_exact():
    record, sent_by_ms = held_up(0.05, b"".join(stream(chat("a ") * 40, STOP, DONE)))
    assert 50 <= record.ttft_ms <= sent_by_ms + 1
    assert (record.touched, record.buffered) == (False, True)


def test_a_late_read_of_merged_segments_is_touched_and_not_buffered():
    record, _ = held_up(*stream(*[0.005, chat("a ")] * 20, STOP, DONE))
    assert record.late_ms > 90
    assert (record.touched, record.buffered) == (True, False)


def test_a_late_read_does_not_hide_buffering():
    record, _ = held_up(*stream(chat("a ") * 40 + STOP + DONE))
    assert record.buffered


def test_the_closing_burst_is_not_touched():
    record, _ = held_up(0.05, *stream(chat("a"), STOP, DONE))
    assert not record.touched


def test_without_kernel_timestamps_any_late_read_is_touched(monkeypatch):
    monkeypatch.setattr(dial, "ask_for_timestamps", lambda sock: False)
    record, sent_by_ms = held_up(b"".join(stream(chat("a"), STOP)))
    assert record.ttft_ms > sent_by_ms + 400
    assert record.late_ms > 400
    with Mock(stream(chat("a"), STOP)) as mock:
        client = client_for(mock.url)
        for _ in range(2):
            client.send(REQUEST)
    assert client.clock == "process"


def test_a_pause_of_ours_is_no_timeout():
    with Mock([0.05, b"".join(stream(chat("a"), STOP))]) as mock:
        sending = gevent.spawn(client_for(mock.url, timeout=1).send, REQUEST)
        until(lambda: mock.posts)
        time.sleep(1.1)
        assert sending.get().status == "ok"


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_of_the_wall_clock_moves_no_figure(monkeypatch, step):
    receive = Connection.receive

    def stamped_before_a_step(self, found):
        poller().offset += step
        receive(self, (*found[:2], found[2] and found[2] + step))

    monkeypatch.setattr(Connection, "receive", stamped_before_a_step)
    record = play(stream(0.05, chat("a "), 0.3, chat("b"), STOP))
    assert 50 <= record.ttft_ms < record.e2e_ms < 10_000
    assert 0 < record.tpot_ms < 10_000
    gevent.sleep(0.01)
    assert abs(poller().offset - (time.time() - time.monotonic())) < 60


STEADY = list(range(100, 320, 20))


@pytest.mark.parametrize(
    ("times_ms", "late_read", "first_ms", "last_ms", "gaps"),
    [
        ([100, 120, 180, 180, 180, 200], (2, 3, 50), 0, 0, (1, 2, 3)),  # Only the middle moved.
        ([100, 120, 900, 900, 900, 920], (2, 3, 50), 0, 0, (2, 3)),  # The long gap is the server's.
        ([140, 140, 140, 160, 180, 200], (0, 3, 50), 50, 0, (0, 1)),
        ([900] * 5, (0, 5, 800), 800, 0, (0, 1, 2, 3)),
        ([100, *STEADY], (0, 2, 300), 40, 0, (0,)),  # Most of the pause came before the first token.
        ([100, 120, 140, 200, 200, 200], (3, 3, 50), 0, 0, (2, 3, 4)),  # The last has its own time.
        ([100, 100, 100, 160, 160, 160], (0, 3, 7), 0, 0, ()),  # Too short a pause to have merged three.
        ([100, 120, 140, 160], (3, 1, 50), 0, 0, ()),
        ([100, 120, 140, 180], (3, 1, 50), 0, 20, ()),  # The last token has the time of a late [DONE].
    ],
)
def test_what_a_late_read_can_have_moved(times_ms, late_read, first_ms, last_ms, gaps):
    reply = Reply()
    reply.times = [each / 1000 for each in times_ms]
    reply.late_reads = [LateRead(*late_read[:2], late_read[2] / 1000, stamped=True)]
    assert lateness(reply) == (pytest.approx(first_ms / 1000), pytest.approx(last_ms / 1000), gaps)


def test_the_gaps_that_a_pause_in_mid_stream_explains_are_marked():
    paused, resumed = threading.Event(), threading.Event()

    def script(seen):
        yield from stream(*[0.02, chat("a ")] * 4)[:-1]
        paused.wait(20)
        yield from [chunk(chat("a ")), 0.1] * 3 + [chunk(chat("a "))]
        resumed.set()
        yield from stream(0.2, chat("a "), STOP)[1:]

    with Mock(script) as mock:
        client = client_for(mock.url)
        sending = gevent.spawn(client.send, REQUEST)
        until(lambda: client.activity().events == 4)
        paused.set()
        resumed.wait(20)
        record = sending.get()
    assert set(record.late_gaps) >= {3, 4, 5, 6}


def reused(nodelay, *steps):
    """Which of six replies on one connection were held for an ACK."""

    def script(seen):
        for sock in mock._sockets:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, nodelay)
        return stream(*steps)

    with Mock(script) as mock:
        client = client_for(mock.url)
        return [client.send(REQUEST).held_for_ack for _ in range(6)]


def test_a_burst_that_the_server_held_for_our_delayed_ack_is_marked():
    steps = [0.002, chat("a ")] * 5 + [STOP, DONE]
    held = reused(False, *steps)
    assert (held[0], any(held)) == (False, True)
    assert not any(reused(True, *steps))


def test_a_server_that_always_sends_events_together_is_not_blamed_for_that():
    assert not opens_with_a_burst([1, 1, 2, 2, 3, 3])
    assert opens_with_a_burst([1, 1, 2, 3, 4, 5])
    assert opens_with_a_burst([0, 1, 1, 1])


@pytest.mark.parametrize(("burst", "expected"), [(1, False), (8, False), (17, True), (150, True)])
def test_which_bursts_look_buffered(burst, expected):
    reply = Reply()
    reply.times = [index // burst * 0.02 * burst for index in range(150)]
    assert looks_buffered(reply) == expected


FROZEN = """
import json, sys
from tests.support.clients import REQUEST, client_for
record = client_for(sys.argv[1]).send(REQUEST)
print(json.dumps([record.status, record.touched, record.buffered]))
"""


def test_a_process_frozen_inside_the_poll_is_touched(pytestconfig):
    def script(seen):
        yield STREAM_HEAD
        time.sleep(0.1)
        process.send_signal(signal.SIGSTOP)
        # The last of these is fresh when the process wakes, so its age gives nothing away.
        yield from [0.02, chunk(chat("a "))] * 15
        process.send_signal(signal.SIGCONT)
        yield from stream(*[0.02, chat("a ")] * 5, STOP)[1:]

    with Mock(script) as mock:
        command = [sys.executable, "-c", FROZEN, mock.url]
        with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as process:
            if not select.select([process.stdout], [], [], 60)[0]:
                process.kill()
            assert json.loads(process.stdout.read()) == ["ok", True, False]
