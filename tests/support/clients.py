"""Short ways to drive a client in the test's own process, with no monkey-patching."""

import time

import gevent

from llm_users.clients import Client, ServerInfo
from llm_users.clients.http1 import Call, Response
from llm_users.clients.recording import make_record
from llm_users.clients.reply import Reply
from llm_users.config import Target
from llm_users.request import Request
from tests.support.mock import Mock

REQUEST = Request("one two three", 5)


def count_words(text):
    return len(text.split())


def client_for(url, api="openai-chat", count=count_words, **target):
    return Client(Target(url=url, api=api, **target), ServerInfo(), count)


def send(url, api="openai-chat", request=REQUEST, **target):
    client = client_for(url, api, **target)
    try:
        return client.send(request)
    finally:
        client.close()


def play(script, api="openai-chat", request=REQUEST, **target):
    """The record of one request to a server that answers with `script`."""
    with Mock(script) as mock:
        return send(mock.url, api, request, **target)


def parse(parser, pieces):
    """The record of a response that arrives in `pieces`, with no socket."""
    reply = Reply()
    response = Response(Call("/", b"", parser(reply)), reply, "http://mock")
    for piece in pieces:
        response.feed(piece)
    assert reply.done
    return make_record(REQUEST, reply, 0, count_words, True, str)


def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        gevent.sleep(0.005)
