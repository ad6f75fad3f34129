"""Whatever the shortcut takes, the general path reads the same."""

import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_users.clients import openai, tgi
from llm_users.clients.clock import ask_for_timestamps
from llm_users.clients.connection import Connection
from llm_users.clients.http1 import Call, HttpSession
from llm_users.clients.reply import Reply
from llm_users.clients.route import Address
from llm_users.clients.shortcut import several_tokens
from tests.support import mock

TEXT = st.text(max_size=4) | st.sampled_from([" word", "\ud83d", "\n\n\r\n"])
ODD = st.none() | TEXT | st.sampled_from([0, 7, [], {}, "", "stop"])


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


DELTA = some(content=ODD, reasoning=ODD, reasoning_content=ODD, refusal=ODD, role=TEXT)
CHOICE = some(delta=DELTA | ODD, text=ODD, finish_reason=ODD)
ODD_EVENTS = {
    openai: some(choices=st.lists(CHOICE, max_size=2), usage=some(completion_tokens=ODD) | ODD, error=ODD),
    tgi: some(token=some(text=ODD, special=st.booleans()), generated_text=ODD, details=ODD, error=ODD),
}
PLAIN_EVENTS = {
    openai: TEXT.map(lambda text: {"choices": [{"delta": {"content": text}}]}),
    tgi: TEXT.map(lambda text: {"token": {"text": text}}),
}
FORMS = [b"data: %s\n\n"] * 12 + [
    b"data:%s\n\n",
    b"data: %s\r\n\r\n",
    b"data: %s\n",
    b"event: error\ndata: %s\n\n",
]


@st.composite
def reads(draw, api):
    """A stream's bytes, mostly cut between chunks."""
    pieces = [(mock.chunk(mock.chat("A") if api is openai else mock.tgi("A"))), b""]
    for _ in range(draw(st.integers(2, 12))):
        event = draw(ODD_EVENTS[api] if draw(st.integers(0, 5)) == 5 else PLAIN_EVENTS[api])
        data = json.dumps(event, indent=draw(st.sampled_from([None] * 12 + [0]))).encode()
        chunk = mock.chunk(draw(st.sampled_from(FORMS)) % data)
        cut = draw(st.sampled_from([len(chunk)] * 8 + [0, 0, 0, 1, 3, 4, 20, -4, -2, -1]))
        pieces[-1] += chunk[:cut]
        pieces += [chunk[cut:]] if cut else []
        pieces[-1] += b"" if cut else chunk
    return [mock.STREAM_HEAD, *filter(None, pieces), mock.LAST_CHUNK]


@pytest.fixture(scope="module")
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ask_for_timestamps(server)
        yield server


def read(listener, api, pieces, shortcut):
    with socket.create_connection(listener.getsockname()) as ours, listener.accept()[0] as theirs:
        ask_for_timestamps(ours)
        theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = Address("http", "mock", 80, "", "")
        connection, reply = Connection(ours, None, lambda each: HttpSession(each, address), id), Reply()
        connection.start((b"POST", Call("/", b"", api.Parser(reply), shortcut=shortcut)), reply)
        for piece in pieces:
            if not connection.closed:
                theirs.sendall(piece)
                connection.read()
        connection.close()
    assert reply.done
    failure = reply.failure and (reply.failure.name, reply.failure.message)
    counts = len(reply.times), reply.output_tokens
    return "".join(reply.pieces), reply.text, reply.thoughts, counts, reply.finish_reason, failure


@pytest.mark.parametrize("api", [openai, tgi])
def test_a_stream_reads_the_same_with_and_without_it(listener, api):
    taken = []

    def counting(chunk):
        text = api.SHORTCUT(chunk)
        taken.append(text is not None)
        return text

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(reads(api))
    def check(pieces):
        assert read(listener, api, pieces, counting) == read(listener, api, pieces, None)

    check()
    assert 20 < sum(taken) < len(taken) - 20


def test_a_stream_longer_than_its_allowance_keeps_every_token(listener):
    words = [f" w{number}" for number in range(700)]
    pieces = mock.stream(*map(mock.chat, words), mock.chat(finish="stop"))
    text, _, _, (events, _), _, failure = read(listener, openai, pieces, openai.SHORTCUT)
    assert (text, events, failure) == ("".join(words), 700, None)


@pytest.mark.parametrize(("count", "taken"), [(1, 0), (2, 2), (4, 4), (5, 0)])
def test_only_a_few_tokens_are_taken_at_once(count, taken):
    assert several_tokens(openai.SHORTCUT, mock.chunk(mock.chat("a")) * count) == ["a"] * taken
