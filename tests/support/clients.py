"""Short ways to drive a client in the test's own process, with no monkey-patching."""

import json
import time

import gevent

from llm_users.clients import Client, ServerInfo
from llm_users.clients.recording import Recorder
from llm_users.clients.reply import Reply
from llm_users.clients.wire.http1 import Response
from llm_users.config import Target
from llm_users.datatypes.api import find_api
from llm_users.datatypes.request import Request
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


def call_for(api, request=REQUEST, reply=None, **target):
    """What `api` would send for the request."""
    target = Target(url="http://mock", api=api, **target)
    adapter = target.description
    return adapter.call(adapter.destination(target, ServerInfo()), request, reply or Reply())


def body_for(api, request=REQUEST, **target):
    body = call_for(api, request, **target).body
    return json.loads(b"".join(body) if isinstance(body, list) else body)


def parse(steps, api="openai-chat", request=REQUEST, count=count_words, exact=True, reply=None, **target):
    """The record of a response, with no socket and no waiting. Steps are bytes, or seconds that pass."""
    reply = reply or Reply()
    response = Response(call_for(api, request, reply, **target), reply, "http://mock")
    for step in steps:
        if isinstance(step, bytes):
            response.feed(step)
        else:
            reply.now += step
    assert reply.done
    streams = target.get("stream", True) and find_api(api).streams
    params = {"ignore_eos": target.get("ignore_eos")} | target.get("params", {})
    return Recorder(find_api(api), streams, count or (lambda _: None), exact, str, params).record(
        request, reply, 0
    )


def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        gevent.sleep(0.005)
