"""HTTP/1.1 on a connection: writes a call, and hands the body to the API's parser."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import httptools
from gevent.event import Event

from llm_users import __version__
from llm_users.clients import failures
from llm_users.clients.connection import Connection
from llm_users.clients.failures import Failure, error_words, reported
from llm_users.clients.pool import Pool
from llm_users.clients.reply import Reply
from llm_users.clients.route import Address, Route
from llm_users.clients.shortcut import Shortcut
from llm_users.clients.sse import EventParser
from llm_users.config import Target
from llm_users.config.secrets import credentials
from llm_users.limits import MIB, REPLY_BYTES
from llm_users.request import Request

Headers = dict[bytes, bytes]
"""A reply's headers, by their names in lower case."""

_HEAD_BYTES = MIB
_ERROR_BYTES = 64 * 1024
_LINGER = 0.05
_FRAMING = ("content-length", "transfer-encoding")
_LEFT_OUT_BY = {
    "stream_options": "set target.params.stream_options to null",
    "ignore_eos": "set target.ignore_eos to false",
}
"""Fields of ours that strict servers refuse."""


class Parser(Protocol):
    """Reads one successful reply into a Reply. Any method may raise Failure."""

    def event(self, data: bytes) -> None:
        """The data of one server-sent event. May call `reply.end()` at an end marker."""

    def end(self) -> None:
        """The body ended properly after its events. Raise unless that makes a whole reply."""

    def document(self, body: bytes, headers: Headers) -> None:
        """A whole body that was not a stream of events."""


class Call(NamedTuple):
    path: str
    """From the root: it includes the URL's prefix."""
    body: bytes | None
    """None makes it a GET."""
    parser: Parser
    model: str | None = None
    """Named in the message if the server refuses it."""
    headers: Mapping[str, str] = {}
    """Laid over `Content-Type: application/json`."""
    on_status: Callable[[int, bytes], None] | None = None
    """Takes a status other than 2xx and its body, in place of the usual `http_NNN` failure."""
    shortcut: Shortcut | None = None
    """Must agree with `parser` on every event that it takes."""


def http_pool(
    target: Target, address: Address, call: Callable[[Request, Reply], Call], anonymous: bool = False
) -> Pool:
    """The transport for an HTTP API, whose `call(request, reply)` says what to send."""
    route = Route(target, address)
    ours = {
        "Host": address.authority,
        "User-Agent": f"llm-users/{__version__}",
        "Accept": "*/*",
        # A compressor on the way would hold tokens back.
        "Accept-Encoding": "identity",
        "Content-Type": "application/json",
    }
    theirs = {} if anonymous else credentials(target).headers
    forwarded = route.proxy if not route.tunnel else None
    origin, proxy_line = (address.origin, forwarded.authorization) if forwarded else ("", "")
    usual = _header_lines(ours, theirs) + proxy_line

    def encode(request: Request, reply: Reply) -> tuple[bytes, Call]:
        made = call(request, reply)
        lines = _header_lines(ours, theirs, made.headers) + proxy_line if made.headers else usual
        place = f"{origin}{made.path or '/'}{address.query} HTTP/1.1\r\n{lines}"
        if made.body is None:
            return f"GET {place}\r\n".encode(), made
        head = f"POST {place}Content-Length: {len(made.body)}\r\n\r\n"
        return head.encode() + made.body, made._replace(body=b"")

    return Pool(route, lambda connection: HttpSession(connection, address), encode)


def _header_lines(*layers: Mapping[str, str]) -> str:
    lines = {name.lower(): f"{name}: {value}\r\n" for layer in layers for name, value in layer.items()}
    return "".join(line for name, line in lines.items() if name not in _FRAMING)


class HttpSession:
    __slots__ = ("_address", "_connection", "_response")

    def __init__(self, connection: Connection, address: Address) -> None:
        self._connection, self._address = connection, address
        self._response: Response | None = None

    def start(self, call: tuple[bytes, Call], reply: Reply) -> None:
        self._response = Response(call[1], reply, self._address.origin)
        self._connection.write(call[0])

    def feed(self, data: bytes) -> Shortcut | None:
        if self._response is None:
            self._connection.close()  # Such as a 408 for having been idle.
            return None
        return self._response.feed(data)

    def hung_up(self) -> None:
        if self._response is not None:
            self._response.hung_up()

    def release(self) -> bool:
        response = self._response
        assert response is not None
        if not response.complete and response.reply.failure is None and response.keep_alive:
            # The end marker has come, and the body's last chunk should be just behind it.
            response.on_complete = Event()
            response.on_complete.wait(_LINGER)
        self._response = None
        response.dispose()
        return response.complete and response.keep_alive


class Response:
    """Parses one HTTP response, with no I/O. The `on_` methods are httptools' callbacks."""

    __slots__ = (
        "_between_chunks", "_body", "_call", "_events", "_headers", "_http", "_inflater", "_origin",
        "_status", "_stream", "complete", "keep_alive", "on_complete", "reply",
    )  # fmt: skip

    def __init__(self, call: Call, reply: Reply, origin: str) -> None:
        self._call, self.reply, self._origin = call, reply, origin
        self._headers: Headers = {}
        self._status = 0
        self._body = bytearray()
        self._inflater: Any = None
        self._events: EventParser | None = None
        self._stream: Callable[[bytes], None] = self._take
        self.complete = self.keep_alive = self._between_chunks = False
        self.on_complete: Event | None = None
        self._http: Any = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> Shortcut | None:
        """Gives the shortcut when `data` leaves the stream between two chunks and two events."""
        try:
            self._http.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.keep_alive = False
            what = f"Broken HTTP ({error})" if self._status else f"{self._origin} does not answer in HTTP/1.1"
            raise Failure(failures.BAD_REPLY, f"{what}: {data[:1000]!r}") from None
        if not self._status and self.reply.received > _HEAD_BYTES:
            raise Failure(failures.TOO_LARGE, f"The reply's headers are over {_HEAD_BYTES // MIB} MiB")
        events, reply = self._events, self.reply
        if events and events.between and self._between_chunks and data[-1:] == b"\n" and not self._inflater:
            return self._call.shortcut if reply.times and not (reply.whole or reply.done) else None
        return None

    def hung_up(self) -> None:
        framed = any(name.encode() in self._headers for name in _FRAMING)
        if self._status >= 300 or (self._status and not framed):
            self.on_message_complete()

    def dispose(self) -> None:
        """Break the reference cycles, so that the garbage collector has nothing to do."""
        self._http = self._events = None
        self._stream = _ignore

    def on_message_begin(self) -> None:
        if self.complete:
            self.keep_alive = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._http.get_status_code()
        if status < 200 or self._status:
            return
        self._status, self.keep_alive = status, self._http.should_keep_alive()
        coding = self._headers.get(b"content-encoding", b"").strip().lower()
        if coding in (b"gzip", b"x-gzip", b"deflate"):
            self._inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
            self._stream = self._inflate
        elif coding not in (b"", b"identity") and status < 300:
            words = (
                f"The reply is compressed with {coding.decode(errors='replace')}, though none was asked for"
            )
            self.reply.fail(Failure(failures.BAD_REPLY, words))

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_body(self, chunk: bytes) -> None:
        if not self.reply.done:
            try:
                self._stream(chunk)
            except Exception as error:
                self.reply.fail(error)

    def on_message_complete(self) -> None:
        if not self._status:
            self._headers.clear()  # Those were of an interim response, such as 100 Continue.
            return
        self.complete = True
        if self.on_complete is not None:
            self.on_complete.set()
        if not self.reply.done:
            try:
                self._conclude()
            except Exception as error:
                self.reply.fail(error)

    def _inflate(self, chunk: bytes) -> None:
        while chunk and not self.reply.done:
            try:
                plain = self._inflater.decompress(chunk, MIB)
            except zlib.error as error:
                raise Failure(failures.BAD_REPLY, f"The compressed reply is damaged: {error}") from None
            chunk = self._inflater.unconsumed_tail
            if self._inflater.eof:
                chunk, self._inflater = self._inflater.unused_data, zlib.decompressobj(32 + zlib.MAX_WBITS)
            self.reply.received += len(plain)
            if self.reply.received > REPLY_BYTES:
                raise Failure(failures.TOO_LARGE, f"The reply is over {REPLY_BYTES // MIB} MiB")
            self._take(plain)

    def _take(self, chunk: bytes) -> None:
        """The body up to the first token: finds out what it is, and keeps its start for messages."""
        if self._events is None and not self._body and self._status < 300:
            if not (start := chunk.lstrip()[:1]) and not self._is_labelled_stream():
                return
            if self._call.body is not None and (self._is_labelled_stream() or start in b"de:"):
                self._events = EventParser(self._call.parser.event, self._named_event)
        if self._events is None:
            self._body += chunk
            if self._status >= 300 and len(self._body) > _ERROR_BYTES:
                self._conclude()
            return
        self._body += chunk[: 1024 - len(self._body)]
        self._events.feed(chunk)
        if self.reply.times and self._inflater is None:
            self._stream = self._events.feed
            self._body.clear()

    def _is_labelled_stream(self) -> bool:
        return b"event-stream" in self._headers.get(b"content-type", b"").lower()

    def _named_event(self, kind: bytes, data: bytes) -> None:
        if kind == b"error":
            raise reported(error_words(data))
        try:
            self._call.parser.event(data)
        except Failure as failure:
            if failure.name != failures.BAD_REPLY:  # Else it is a ping or the like.
                raise

    def _conclude(self) -> None:
        call, body = self._call, bytes(self._body)
        self._body.clear()
        if self._status >= 300:
            (call.on_status or self._refused)(self._status, body)
        elif call.body is None:
            call.parser.document(body, self._headers)
        elif not body.strip() and not self.reply.times:
            raise Failure(failures.EMPTY_REPLY, f"The stream was empty: status {self._status} with no body")
        elif self._events is None or (not self.reply.times and body.lstrip()[:1] in b"{[<"):
            call.parser.document(body, self._headers)
        elif not self.reply.times and b"data" not in body and not body.lstrip().startswith(b":"):
            raise Failure(failures.BAD_REPLY, f"Not a stream of events: {error_words(body)}")
        else:
            call.parser.end()
        self.reply.end()

    def _refused(self, status: int, body: bytes) -> None:
        url = self._origin + self._call.path
        if status < 400:
            place = self._headers.get(b"location", b"").decode(errors="replace").partition("?")[0]
            body = f"Redirected to {place}. Redirects are not followed: put that in target.url".encode()
        raise http_failure(status, body, url, self._call.model)


def http_failure(status: int, body: bytes, url: str, model: str | None = None) -> Failure:
    """The `http_NNN` failure, with the server's words and whatever helps to put the request right."""
    words = error_words(body) or f"Status {status} with no reason given"
    if status == 400 and "max_completion_tokens" in words and "max_tokens" in words:
        hint = "set target.params.max_tokens to null, and the limit goes as max_completion_tokens"
    elif status in (400, 422) and (hints := [fix for name, fix in _LEFT_OUT_BY.items() if name in words]):
        hint = f"to leave it out, {' and '.join(hints)}"
    elif status in (401, 403, 404, 405) or (status == 400 and model and "model" in words.lower()):
        hint = f"POST {url}, model {model}" if model else f"POST {url}"
    else:
        return Failure(f"http_{status}", words)
    # The hint goes last but must survive the cut to one line.
    return Failure(f"http_{status}", f"{words} ({hint})" if len(words) < 200 else f"({hint}) {words}")


def _ignore(chunk: bytes) -> None:
    pass
