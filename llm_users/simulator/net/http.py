"""HTTP/1.1: requests in, whole or streamed replies out."""

from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
import msgspec

from llm_users.datatypes.untyped import WireObject
from llm_users.limits import PROMPT_BYTES
from llm_users.simulator.net.channel import Channel, Refusal
from llm_users.simulator.net.connection import ServerConnection

JSON = b"content-type: application/json\r\n"
TEXT = b"content-type: text/plain; charset=utf-8\r\n"
EVENTS = b"content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"

_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
} | {529: b"HTTP/1.1 529 Overloaded\r\n"}
_GATEWAY = {
    401: b"",
    429: b'{"error":"Model is overloaded","error_type":"overloaded"}',
    503: b'{"error":"Service Unavailable"}',
}


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def named_event(name: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))


def json_object(body: bytes) -> WireObject:
    try:
        return msgspec.json.decode(body, type=WireObject)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"Failed to parse the request body as JSON: {error}") from None


class HttpExchange(Channel):
    """One request and its reply."""

    transport = "http"
    method = path = ""
    keep_alive = chunked = True
    streaming = False

    def __init__(self, connection: ServerConnection, received: float, on_end: Callable[[], None]) -> None:
        super().__init__(connection, {}, received)
        self._on_end = on_end

    def respond(self, status: int, body: bytes = b"", headers: bytes = JSON) -> None:
        head = self._head(status, headers + b"content-length: %d\r\n" % len(body))
        self.connection.write(head if self.method == "HEAD" else head + body)
        self._on_end()

    def respond_json(self, value: Any, status: int = 200, headers: bytes = b"") -> None:
        self.respond(status, msgspec.json.encode(value), JSON + headers)

    def start(self, headers: bytes = EVENTS, first: bytes = b"") -> None:
        """Begin a streamed reply."""
        self.connection.write(self._stream_head(headers) + self._chunk(first))

    def write(self, data: bytes) -> None:
        self.connection.write(b"%x\r\n%b\r\n" % (len(data), data) if self.chunked else data)

    def end(self, data: bytes = b"", headers: bytes = EVENTS) -> None:
        """End a streamed reply, and begin it if need be."""
        head = b"" if self.streaming else self._stream_head(headers)
        self.connection.write(head + self._chunk(data) + (b"0\r\n\r\n" if self.chunked else b""))
        self._on_end()

    def reject(self, status: int) -> None:
        self.respond(status, _GATEWAY[status], JSON if _GATEWAY[status] else b"")

    def end_with_fault(self, fault: str, streamed: bool) -> None:
        if fault in ("cut", "reset"):
            if not self.streaming:
                self.connection.write(self._head(200, JSON + b"content-length: 100\r\n") + b"{")
            self.connection.close(reset=fault == "reset")
        elif streamed:
            self.end(b"data: {not json\n\n" if fault == "garbage" else b"")
        else:
            self.respond(200, b"{not json" if fault == "garbage" else b"")

    def _head(self, status: int, headers: bytes) -> bytes:
        return (
            _STATUS_LINES[status] + headers + (b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n")
        )

    def _stream_head(self, headers: bytes) -> bytes:
        self.streaming = True
        return self._head(200, headers + (b"transfer-encoding: chunked\r\n" if self.chunked else b""))

    def _chunk(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self.chunked else data


class HttpProtocol:
    """A connection's requests, answered in turn. The `on_` methods are httptools' callbacks."""

    def __init__(self, connection: ServerConnection, handle: Callable[[HttpExchange], None]) -> None:
        self.connection = connection
        self._handle = handle
        self._parser = httptools.HttpRequestParser(self)
        self._waiting: deque[HttpExchange] = deque()
        self._current: HttpExchange | None = None
        self._at = 0.0
        self._size = 0

    def feed(self, data: bytes, at: float) -> None:
        self._at = at
        self._size += len(data)
        if self._size > PROMPT_BYTES:
            self._refuse(413, b"The request is too large.")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400, b"This port speaks HTTP/1.1.")
            return
        self._serve()

    def lost(self) -> None:
        self._waiting.clear()
        if self._current and self._current.on_hang_up:
            self._current.on_hang_up()

    def _next(self) -> None:
        """The current reply is complete."""
        if self._current and not self._current.keep_alive:
            self._waiting.clear()
            self.connection.close()
        self._current = None
        if self._waiting:
            self.connection.loop.call_at(0, self._serve)

    def _serve(self) -> None:
        if self._waiting and not self._current:
            self._current = self._waiting.popleft()
            self._handle(self._current)

    def _refuse(self, status: int, reason: bytes) -> None:
        if not self._current:
            self._current = HttpExchange(self.connection, self._at, self._next)
            self._current.keep_alive = False
            self._current.respond(status, reason, TEXT)
        self.connection.close()

    def on_message_begin(self) -> None:
        self._incoming = HttpExchange(self.connection, self._at, self._next)
        self._url = b""
        self._parts: list[bytes] = []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._incoming.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._incoming.headers.get(b"expect", b"").lower() == b"100-continue" and not self._current:
            self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        exchange = self._incoming
        exchange.arrived = self._at
        exchange.method = self._parser.get_method().decode()
        exchange.path = (httptools.parse_url(self._url).path or b"/").decode(errors="replace")
        exchange.body = b"".join(self._parts)
        # HTTP/1.0, which nginx speaks to its upstream by default, ends a stream by closing.
        exchange.chunked = self._parser.get_http_version() != "1.0"
        exchange.keep_alive = exchange.chunked and self._parser.should_keep_alive()
        self._parts = []
        self._size = 0
        self._waiting.append(exchange)
