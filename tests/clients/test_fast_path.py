"""Whatever the fast path takes, in C or in Python, the general path reads the same."""

import copy
import json
import os
import re
import select
import socket
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_users.clients import ServerInfo
from llm_users.clients.net import connection as connection_module
from llm_users.clients.net.clock import ask_for_timestamps, kernel_timestamps, wall_offset
from llm_users.clients.net.connection import Connection
from llm_users.clients.net.http import HttpSession
from llm_users.clients.net.poller import poller
from llm_users.clients.net.reader import PythonSelector, PythonSocketReader
from llm_users.clients.reply import Reply
from llm_users.clients.wire import fast_path
from llm_users.clients.wire.fast_path import NUMBER, SAME_TEXT, STRING, TEXT, FastPath, PythonTemplate
from llm_users.clients.wire.http1 import Response
from llm_users.config import Target
from llm_users.datatypes.request import Request
from tests.support import mock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs kernel timestamps")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
PYTHON = SimpleNamespace(Template=PythonTemplate, SocketReader=PythonSocketReader, Selector=PythonSelector)
C = find_spec("llm_users.clients._reader") and import_module("llm_users.clients._reader")
READERS = [PYTHON, C] if C else [PYTHON]
needs_c = pytest.mark.skipif(not (C or os.environ.get("CI")), reason="the C reader is not built")


def choice(finish=None, index=0, **delta):
    return None, {"id": "a", "choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def named(kind, **fields):
    return kind, {"type": kind, **fields}


def block(kind, **text):
    return named("content_block_delta", index=int(kind == "text"), delta={"type": f"{kind}_delta", **text})


def tgi(text, number, special=False, **more):
    token = {"id": number, "text": text, "logprob": -number / 7, "special": special}
    return None, {"index": number, "token": token, **more}


# For each API: the events of a text and a number. The first are plain tokens, and the last ends the reply.
EVENTS = {
    "openai-chat": [
        lambda text, n: choice(content=text),
        lambda text, n: choice(reasoning=text, reasoning_content=text),
        lambda text, n: choice(reasoning=text, reasoning_content="other"),
        lambda text, n: choice(content=text, reasoning=text),
        lambda text, n: choice(content=text, index=n % 2),
        lambda text, n: choice(tool_calls=[{"index": n % 2, "function": {"arguments": text}}]),
        lambda text, n: (None, choice(content=text)[1] | {"usage": {"completion_tokens": n}}),
        lambda text, n: (None, choice(content=text)[1] | {"error": text * (n % 2)}),
        lambda text, n: choice("stop", content=text),
    ],
    "openai-completions": [
        lambda text, n: (None, {"created": n, "choices": [{"text": text, "finish_reason": None}]}),
        lambda text, n: (None, {"choices": [{"text": text, "finish_reason": "stop"}]}),
    ],
    "openai-responses": [
        lambda text, n: named("response.output_text.delta", delta=text, sequence_number=n, obfuscation=text),
        lambda text, n: named("response.reasoning_text.delta", delta=text, sequence_number=n),
        lambda text, n: named("response.function_call_arguments.delta", delta=text, output_index=n % 2),
        lambda text, n: named("response.completed", response={"status": "completed"}),
    ],
    "anthropic-messages": [
        lambda text, n: block("text", text=text),
        lambda text, n: block("thinking", thinking=text),
        lambda text, n: block("signature", signature=text),
        lambda text, n: named("ping"),
        lambda text, n: named("message_delta", delta={"stop_reason": "end_turn"}),
    ],
    "tgi": [
        tgi,
        lambda text, n: tgi(text, n, special=True),
        lambda text, n: tgi(text, n, details={"finish_reason": "length"}),
    ],
    "triton-vllm": [
        lambda text, n: (None, {"text_output": text, "num_output_tokens": 1, "finish_reason": "None"}),
        lambda text, n: (None, {"text_output": text, "num_output_tokens": n % 3}),
        lambda text, n: (None, {"text_output": [text, "beam"]}),
        lambda text, n: (None, {"text_output": text, "num_output_tokens": 1, "finish_reason": "stop"}),
    ],
}
WORDS = st.sampled_from([" word", " rain", "", '"\\/', "é字", "😀", "\ud83d", "\n\n\r\n"]) | st.text(
    max_size=3
)


def sse(event, space=b" ", end=b"\n", ascii_only=False):
    name, data = event
    line = b"data:" + space + json.dumps(data, ensure_ascii=ascii_only).encode(errors="backslashreplace")
    return (b"event: %s%s" % (name.encode(), end) if name else b"") + line + end + end


@st.composite
def reads(draw, api):
    """A stream's bytes, mostly cut between chunks."""
    style = draw(st.tuples(st.sampled_from([b" ", b""]), st.sampled_from([b"\n", b"\r\n"]), st.booleans()))
    *kinds, last = EVENTS[api]
    runs = draw(
        st.lists(
            st.tuples(st.sampled_from([kinds[0]] * 2 + kinds), st.lists(WORDS, min_size=4, max_size=8)),
            min_size=1,
            max_size=4,
        )
    )
    events = [kind(text, number) for kind, texts in runs for number, text in enumerate(texts)]
    chunks = [mock.chunk(sse(event, *style)) for event in [*events, last("end", 0)]]
    cuts, body = [0], b""
    for chunk in chunks:
        body += chunk
        cuts += [
            len(body) + shift for shift in draw(st.sampled_from([[0]] * 9 + [[], [], [-1], [-4, 0], [3]]))
        ]
    return [mock.STREAM_HEAD, *filter(None, (body[a:b] for a, b in pairwise([*cuts, None]))), mock.LAST_CHUNK]


@pytest.fixture(scope="module")
def listener():
    kernel_timestamps()
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def call_of(api, reply):
    target = Target(api=api, url="http://127.0.0.1:1", model="m", path="/")
    return target.description.transport(target, ServerInfo())._encode(Request("Hi", 500), reply)[1]._call


def read(listener, api, pieces, reader, parse_every=1):
    """What the reply holds, and how many events its parser saw. With no reader, there is no fast path."""
    reply, seen, selector = Reply(), [], (reader or PYTHON).Selector()
    reply.unhurried = parse_every > 1
    call = call_of(api, reply)
    parse = call.parser.event
    parser = SimpleNamespace(event=lambda *event: seen.append(1) or parse(*event), end=call.parser.end)
    fresh = copy.copy(call.fast_path)
    fresh._known = []
    with (
        pytest.MonkeyPatch.context() as patch,
        socket.create_connection(listener.getsockname()) as ours,
        listener.accept()[0] as theirs,
    ):
        patch.setattr(fast_path, "Template", (reader or PYTHON).Template)
        patch.setattr(connection_module, "SocketReader", (reader or PYTHON).SocketReader)
        for name, value in {"token_gap": 0.02, "busy": True, "_selector": selector, "since": 0}.items():
            patch.setattr(poller(), name, value)
        ask_for_timestamps(ours)
        offset = (
            wall_offset() + 0.001
        )  # A stamp that seemed to lie in the future would take the general path.
        theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(ours, None, HttpSession, id)
        call.parser, call.fast_path = parser, reader and fresh
        connection.start(([b"POST"], Response(call, reply, "http://mock")), reply)
        connection._floor -= 1
        for number, piece in enumerate(pieces, 1):
            if not reply.done:
                poller().since = time.monotonic() - 0.002
                theirs.sendall(piece)
                assert select.select([selector], [], [], 20)[0]
                for _, found in selector.read(offset):
                    connection.receive(found)
                if number % parse_every == 0 or number == len(pieces):
                    connection.parse_backlog()
        connection.close()
    assert reply.done
    assert list(reply.times) == sorted(reply.times)
    runs = [(run.first, run.kind, run.choice, run.call, "".join(run.pieces)) for run in reply.runs]
    failure = reply.failure and (reply.failure.name, reply.failure.message)
    counts = len(reply.times), len(reply.silences), reply.output_tokens
    return (runs, reply.text, counts, reply.finish_reason, failure), len(seen)


@pytest.mark.parametrize("api", EVENTS)
def test_a_stream_reads_the_same_in_c_in_python_and_without_it(listener, api):
    spared = []

    @seeded
    @given(reads(api))
    def check(pieces):
        expected, all_events = read(listener, api, pieces, None)
        first, *others = [read(listener, api, pieces, reader) for reader in READERS]
        assert first[0] == expected
        assert others == [first] * len(others)
        assert all(read(listener, api, pieces, reader, parse_every=3)[0] == expected for reader in READERS)
        spared.append(all_events - first[1])

    check()
    assert sum(spared) > 10


@pytest.mark.parametrize("reader", READERS, ids=["python", "c"][: len(READERS)])
@pytest.mark.parametrize(
    ("api", "kind"),
    [*((api, 0) for api in EVENTS), ("openai-chat", 1), ("openai-responses", 1), ("anthropic-messages", 1)],
)
def test_nearly_all_tokens_and_reasoning_of_a_long_stream_take_it(listener, api, kind, reader):
    words = [f" w{number}" for number in range(600)]
    events = [*(EVENTS[api][kind](word, n) for n, word in enumerate(words)), EVENTS[api][-1]("", 0)]
    (runs, _, _, _, failure), parsed = read(listener, api, mock.stream(*map(sse, events)), reader)
    assert (runs[0][1], runs[0][-1], failure) == (["answer", "reasoning"][kind], "".join(words), None)
    assert parsed < 10


CAPTURES = Path(__file__).parents[1] / "fixtures/captures"
ROUTES = {"chat": "openai-chat", "completions": "openai-completions", "responses": "openai-responses"}
ROUTES |= {"messages": "anthropic-messages"}


@pytest.mark.parametrize(
    ("path", "api"),
    [(path, api) for route, api in ROUTES.items() for path in sorted(CAPTURES.glob(f"*-{route}.http"))],
    ids=lambda each: getattr(each, "stem", ""),
)
def test_a_real_servers_tokens_take_it(listener, path, api):
    events = re.findall(rb"(?:event:.*\n)?data:.*\n\r?\n", path.read_bytes())
    pieces = mock.stream(*events)
    expected, all_events = read(listener, api, pieces, None)
    for reader in READERS:
        found, parsed = read(listener, api, pieces, reader)
        assert found == expected
        assert all_events - parsed >= max(expected[2][0] - 3, 1)


def test_a_burst_is_taken_whole_or_not_at_all():
    match, burst = FastPath(["content"]).learn(mock.chat("b")), mock.chunk(mock.chat("a")) * 20
    assert match(burst) == (20, b"a" * 20)
    assert match(burst + mock.chunk(mock.chat("a", "stop"))) is match(burst[:-1]) is None


LITERALS = [b'data: {"n":', b',"s":"', b'","t":"', b'","u":"', b'"}\n\n']
ATOMS = [b"a", b"\\n", b'\\"', b"\\u00e9", b"\\u5B57", b"\\u0000", "é😀".encode()] * 4
ATOMS += [b"\\ud83d", b"\\u12", b"\\x", b"\\", b'"', b"\n", b"\xff", b"\xc3", b"\xed\xa0\x80", b"\x7f"]
NUMBERS = [b"0", b"12", b"-0.5", b"1e-7", b"2.5E+3"] * 4 + [b"", b"01", b"1.", b"-", b"1e", b".5", b"NaN"]
STRINGS = st.lists(st.sampled_from(ATOMS), max_size=3).map(b"".join)


@needs_c
@settings(seeded, max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(NUMBERS), STRINGS, STRINGS), min_size=1, max_size=2), st.data())
def test_the_c_template_equals_the_python_one(events, data):
    parts = ([*zip(LITERALS, [number, free, text, text, b""], strict=True)] for number, free, text in events)
    chunks = bytearray(b"".join(mock.chunk(b"".join(a + b for a, b in event)) for event in parts))
    if data.draw(st.integers(0, 3)) == 3:
        at = data.draw(st.integers(0, len(chunks) - 1))
        chunks[at : at + data.draw(st.integers(0, 99))] = data.draw(st.binary(max_size=2))
    holes = bytes([NUMBER, STRING, TEXT, SAME_TEXT])
    assert C.Template(LITERALS, holes).match(bytes(chunks)) == PythonTemplate(LITERALS, holes).match(
        bytes(chunks)
    )
