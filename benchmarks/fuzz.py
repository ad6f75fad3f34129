"""Fuzzes the reply parsers. Needs `pip install atheris`; further flags are libFuzzer's.

    python benchmarks/fuzz.py openai-chat -max_total_time=60

Whatever the bytes, a request must end as a storable record that does not blame the tester.
"""

import argparse
import gzip
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["llm_users.clients"]):
    from llm_users.clients import ServerInfo
    from llm_users.clients.apis.triton import over_grpc
    from llm_users.clients.apis.triton.answers import TextAnswer
    from llm_users.clients.failures import Failure
    from llm_users.clients.recording import Recorder
    from llm_users.clients.reply import Reply
    from llm_users.clients.wire import grpc
    from llm_users.clients.wire.http1 import Response
    from llm_users.clients.wire.sse import EventParser
    from llm_users.config import Target
    from llm_users.datatypes.record import Record
    from llm_users.datatypes.request import Request

CAPTURES = Path(__file__).parents[1] / "tests/fixtures/captures"
RECORDER = Recorder(
    Target(url="http://host").description, True, lambda text: len(text.encode()), True, str, {}
)
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
GRPC_HEADERS = [(b":method", b"POST"), (b":scheme", b"http"), (b":path", b"/m"), (b":authority", b"host")]
EVENTS = {
    "openai-chat": [
        b'{"choices":[{"delta":{"content":[{"text":"a"}],"reasoning":"b"}}]}',
        b'{"choices":[{"delta":{"tool_calls":[{"function":{"name":"f"}}]},"finish_reason":"stop"}]}',
        b'{"choices":[{"message":{"content":"a"}}],"usage":{"prompt_tokens":1,"completion_tokens":'
        b'9999999999999999999,"prompt_tokens_details":{"cached_tokens":1}}}',
    ],
    "tgi": [
        b'{"token":{"text":"a","special":false,"logprob":NaN},"generated_text":null}',
        b'{"token":{"text":"b"},"generated_text":"ab","details":{"finish_reason":"length",'
        b'"generated_tokens":2,"input_length":9999999999999999999}}',
    ],
    "openai-responses": [
        b'{"type":"response.output_text.delta","delta":"a"}',
        b'{"type":"response.completed","response":{"status":"completed","usage":{"output_tokens":1}}}',
    ],
    "anthropic-messages": [
        b'{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"a"}}',
        b'{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":1}}',
    ],
    "triton-vllm": [
        b'{"text_output":"Hi a","num_output_tokens":1,"num_input_tokens":1,"finish_reason":"None"}',
        b'{"text_output":"b","finish_reason":"length"}',
    ],
}


def pieces(data):
    """The first byte is the size of each read."""
    size = data[0] + 1 if data else 1
    return [data[at : at + size] for at in range(1, len(data), size)]


def triton_answer(reply):
    return TextAnswer(reply, "Hi", excluded=False, accumulates=False)


def outcome(reply):
    reply.fail(Failure("stream_cut", "The bytes ran out"))
    record = RECORDER.record(Request("Hi"), reply, 0)
    assert record.error != "tester_bug", record.message
    msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=Record)
    assert all(0 <= (count or 0) < 2**31 for count in (record.input_tokens, record.output_tokens))
    return record


def fuzz_sse(data):
    def events(reads):
        found = []
        parser = EventParser(lambda *event: found.append(event))
        for read in reads:
            parser.feed(read)
        return found

    assert events(pieces(data)) == events([data[1:]])


def fuzz_http(api):
    target = Target(api=api, url="http://host", path="/", model="m")
    encode = target.description.transport(target, ServerInfo())._encode

    def run(data):
        reply = Reply()
        response = Response(encode(Request("Hi", 9), reply)[1], reply, "http://host")
        try:
            for read in pieces(data):
                response.feed(read)
            response.hung_up()
        except Failure as failure:
            reply.fail(failure)
        outcome(reply)

    return run


def fuzz_grpc(data):
    reply, channel = Reply(), grpc.Channel()
    channel.start(GRPC_HEADERS, grpc.Call("m", b"", over_grpc.Responses(triton_answer(reply), True)), reply)
    channel.outgoing()
    try:
        for read in pieces(data):
            if channel.feed(read):
                channel.outgoing()
    except Failure as failure:
        reply.fail(failure)
    else:
        outcome(reply)
        channel.finish()


def grpc_seed():
    from h2.config import H2Configuration
    from h2.connection import H2Connection
    from tritonclient.grpc.service_pb2 import ModelStreamInferResponse

    channel, server = grpc.Channel(), H2Connection(H2Configuration(client_side=False))
    channel.start(GRPC_HEADERS, grpc.Call("m", b"", None), Reply())
    server.initiate_connection()
    server.receive_data(channel.outgoing())
    server.send_headers(1, [(":status", "200"), ("content-type", "application/grpc")])
    response = ModelStreamInferResponse()
    for name, kind, raw in [
        ("text_output", "BYTES", b"\1\0\0\0a"),
        ("num_output_tokens", "UINT32", b"\1\0\0\0"),
    ]:
        response.infer_response.outputs.add(name=name, datatype=kind, shape=[1])
        response.infer_response.raw_output_contents.append(raw)
    message = response.SerializeToString()
    server.send_data(1, (b"\0" + len(message).to_bytes(4) + message) * 2)
    server.ping(bytes(8))
    server.send_headers(1, [("grpc-status", "0"), ("grpc-message", "a%20b")], end_stream=True)
    server.close_connection()
    return server.data_to_send()


def seeds(name):
    if name == "grpc":
        return [grpc_seed()]
    events = [*EVENTS.get(name, [b"a"]), b'{"error":{"message":"no","type":"validation"}}']
    body = b"".join(b"data: %s\n\n" % event for event in events)
    found = [HEAD + body, HEAD[:-2] + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(body)]
    found += [HEAD + b": hi\r\nevent: error\r\ndata: no\r\n\r\n"]
    found += [b"HTTP/1.1 %d X\r\n\r\n%s" % (status, event) for event in events for status in (200, 400)]
    return found + [path.read_bytes() for path in CAPTURES.glob("*.http") if name in EVENTS]


TARGETS = {"sse": fuzz_sse, "grpc": fuzz_grpc} | {api: fuzz_http(api) for api in EVENTS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="fuzz-") as corpus:
        for index, seed in enumerate(seeds(options.target)):
            Path(corpus, str(index)).write_bytes(b"\xff" + seed)
        defaults = ["-max_total_time=60", "-max_len=4096", "-timeout=20", f"-artifact_prefix={corpus}-"]
        atheris.Setup([sys.argv[0], *defaults, *flags, corpus], TARGETS[options.target])
        atheris.Fuzz()
