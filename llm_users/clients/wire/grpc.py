"""The client's side of gRPC over HTTP/2, one call at a time. It takes and gives bytes, and does no I/O."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import hpack
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from llm_users.clients import failures
from llm_users.clients.failures import Failure, ProtocolFailure
from llm_users.clients.reply import Reply
from llm_users.clients.wire.grpc_status import (
    UNAVAILABLE,
    check_headers,
    check_status,
    code_name,
    reset_failure,
)
from llm_users.limits import EVENT_BYTES, MIB

_FRAME = struct.Struct(">IBI")  # The length and the type in one word, the flags, the stream.
_PREFIX = struct.Struct(">BI")  # Before each message: whether it is compressed, and its length.
_DATA, _HEADERS, _SETTINGS, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 4, 7, 8, 9
_END_HEADERS = 4
_MAX_FRAME = 16384
_FIRST_WINDOW = 65535
# No reply may be as long as this window, so only the connection's ever needs topping up.
_WINDOW = 2**31 - 1
_TOP_UP = 64 * MIB
_LONGEST_TEMPLATE = 1024
_LAST_STREAM = 2**31 - 3


class Parser(Protocol):
    """Reads the messages of one call into a Reply. Either method may raise Failure."""

    def message(self, data: bytes) -> bytes | None:
        """One message. May call `reply.end()` at an end marker.

        For a plain token, gives its text: a repeat with another text would only add that text.
        """

    def end(self) -> None:
        """The status was OK. Raise unless that makes a whole reply."""


Templates = dict[int, tuple[bytes, bytes]]
"""By a message's size, what stood before and after the text of a plain token. Protobuf states each length,
so a message of the same size that has both is that token with another text."""


class Call(NamedTuple):
    method: str
    message: bytes
    parser: Parser
    limit: int = EVENT_BYTES
    """The most bytes in one message of the reply."""
    templates: Templates | None = None
    """Shared by the calls of one pool. With it, plain tokens take the fast path."""


class _PlainEncoder(hpack.Encoder):
    """Writes headers without HPACK's table and Huffman code, so each field needs encoding only once."""

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        return b"".join(_plain_field(*field) for field in headers)


@lru_cache(maxsize=64)
def _plain_field(name: bytes, value: bytes) -> bytes:
    return b"\0" + b"".join(hpack.hpack.encode_integer(len(part), 7) + part for part in (name, value))


class Channel:
    """One connection. `start` a call, then send what `outgoing` gives, and `feed` it what comes back.

    A fault of the call fails its Reply; a fault of the connection is raised as a Failure.

    h2 spends more on a DATA frame than everything else spends on a token. So the plain DATA frames of
    the open call bypass it, and their flow-control credit is returned from here.
    """

    _call: Call
    _reply: Reply

    def __init__(self, bypass_h2: bool = True) -> None:
        self.goaway: str | None = None
        """The server's reason, once it has said that it takes no more calls on this connection."""
        self.unprocessed = False
        """The server's GOAWAY declared that it never began the call."""
        self.after_token = False
        """The latest bytes ended with a plain token, so `match` may take what follows."""
        self._h2 = H2Connection(
            H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        )
        self._h2.local_settings = Settings(
            initial_values={SettingCodes.ENABLE_PUSH: 0, SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW}
        )
        self._h2.encoder = _PlainEncoder()
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_WINDOW - _FIRST_WINDOW)
        self._bypass_h2 = bypass_h2
        self._has_settings = self._in_header_block = False
        self._stream = self._left_open = self._credit_owed = 0
        self._plain_stream = -1
        self._partial_frame = b""
        self._partial_message = bytearray()
        self._upload: memoryview | None = None
        self._headers: dict[Any, Any] = {}

    @property
    def reusable(self) -> bool:
        return self.goaway is None and self._h2.highest_outbound_stream_id < _LAST_STREAM

    def start(self, headers: Sequence[tuple[bytes, bytes]], call: Call, reply: Reply) -> None:
        """Send one message as the whole of a call."""
        self._call, self._reply, self._headers = call._replace(message=b""), reply, {}
        self._partial_message.clear()
        self._stream = self._h2.get_next_available_stream_id()
        try:
            self._h2.send_headers(self._stream, headers)
        except H2Error as error:
            raise Failure(UNAVAILABLE, f"The server takes no call: {error}") from None
        self._upload = memoryview(_PREFIX.pack(0, len(call.message)) + call.message)

    def finish(self) -> None:
        """The Reply is over: cancel the call, unless the server has only its status left to send.

        Nobody waits for that status. It has until the end of the next call to come.
        """
        self._reset(self._left_open)
        self._left_open = self._stream
        one_stream_only = self._h2.remote_settings.max_concurrent_streams < 2
        if self._reply.failure is not None or self._upload is not None or one_stream_only:
            self._reset(self._stream)
        self._stream, self._plain_stream, self._upload = 0, -1, None
        del self._call, self._reply

    def outgoing(self) -> bytes:
        """What there is to send now: as much of the request as the server has room for, and answers."""
        while self._upload is not None and not self._reply.done:
            room = min(self._h2.local_flow_control_window(self._stream), self._h2.max_outbound_frame_size)
            if room <= 0:
                break
            piece, rest = self._upload[:room], self._upload[room:]
            self._h2.send_data(self._stream, bytes(piece), end_stream=not rest)
            self._upload = rest or None
        data = self._h2.data_to_send()
        if self._credit_owed > _TOP_UP:
            data += _FRAME.pack(4 << 8 | _WINDOW_UPDATE, 0, 0) + self._credit_owed.to_bytes(4)
            self._credit_owed = 0
        return data

    def feed(self, chunk: bytes | memoryview) -> bool:
        """Read bytes from the server, and say whether `outgoing` may have something new."""
        data = self._partial_frame + chunk
        at, size, answer, plain = 0, len(data), False, False
        while size - at >= 9:
            word, flags, stream = _FRAME.unpack_from(data, at)
            length, kind = word >> 8, word & 0xFF
            if not self._has_settings and (kind != _SETTINGS or length > _MAX_FRAME):
                hint = "That port speaks HTTP: use http://, or Triton's gRPC port, which is usually 8001"
                raise ProtocolFailure(hint if data[:5] == b"HTTP/" else "The reply is not HTTP/2")
            if length > _MAX_FRAME:
                raise ProtocolFailure(f"Broken HTTP/2: a frame of {length} bytes")
            end = at + 9 + length
            if end > size:
                break
            if stream == self._plain_stream and kind == _DATA and not flags and not self._in_header_block:
                self._credit_owed += length
                plain = self._read_body(data[at + 9 : end])
            else:
                self._read_frame(kind, flags, data[at:end])
                answer, plain = True, False
            at = end
        self._partial_frame = data[at:]
        self.after_token = plain and at == size and not (self._reply.done or self._reply.on_token)
        return answer or self._credit_owed > _TOP_UP

    def match(self, data: bytes) -> tuple[int, bytes] | None:
        """The fast path's `Match`. It takes whole DATA frames of one message each."""
        count, at, text, templates = 0, 0, "", self._call.templates
        while templates and len(data) - at >= 9:
            word, flags, stream = _FRAME.unpack_from(data, at)
            start, at = at + 9, at + 9 + (word >> 8)
            before, after = templates.get(word >> 8, (b"", b""))
            if (word & 0xFF, flags, stream) != (_DATA, 0, self._plain_stream) or not before:
                return None
            if not (data.startswith(before, start) and data.startswith(after, at - len(after))):
                return None
            count, text = (
                count + 1,
                text + data[start + len(before) : at - len(after)].decode(errors="replace"),
            )
            if at == len(data):
                self._credit_owed += at - 9 * count
                return count, text.encode()
        return None

    def _learn(self, data: bytes, text: bytes) -> bool:
        length = len(text).to_bytes(4, "little")  # As Triton writes it before each string.
        before, found, after = data.partition(length + text)
        if self._call.templates is None or len(data) > _LONGEST_TEMPLATE or not found or found in after:
            return False
        self._call.templates[len(data)] = before + length, after
        return True

    def _read_body(self, data: bytes) -> bool:
        """True if `data` was one message with a plain token."""
        reply, call, partial = self._reply, self._call, self._partial_message
        if reply.done:
            return False
        try:
            if (
                not partial
                and 5 <= len(data) <= call.limit
                and _PREFIX.unpack_from(data) == (0, len(data) - 5)
            ):
                text = call.parser.message(data[5:])
                return text is not None and self._learn(data, text)
            partial += data
            while len(partial) >= 5 and not reply.done:
                compressed, size = _PREFIX.unpack_from(partial)
                if compressed:
                    raise Failure(failures.BAD_REPLY, "A message is compressed, which was not asked for")
                if size > call.limit:
                    raise Failure(failures.TOO_LARGE, f"A gRPC message is over {call.limit // MIB} MiB")
                if len(partial) < 5 + size:
                    break
                message = bytes(memoryview(partial)[5 : 5 + size])
                del partial[: 5 + size]
                call.parser.message(message)
        except Failure as failure:
            reply.fail(failure)
        return False

    def _read_frame(self, kind: int, flags: int, frame: bytes) -> None:
        self._has_settings = True
        if kind > _CONTINUATION:  # An extension's frame is to be ignored, but h2 fails on some, as on ORIGIN.
            if self._in_header_block:
                raise ProtocolFailure("Broken HTTP/2: another frame interrupts the headers")
            return
        if kind == _GOAWAY and len(frame) >= 17 and not self._in_header_block:
            # h2 would refuse every frame after this one, though the calls that the server has begun go on.
            last_stream, code = struct.unpack_from(">II", frame, 9)
            self.goaway = f"GOAWAY {code_name(code)} {frame[17:].decode(errors='replace')}".strip()
            if last_stream & _WINDOW < self._stream and not self._reply.done:
                self.unprocessed = not self._headers
                raise Failure(UNAVAILABLE, f"The server turned the call away: {self.goaway}")
            return
        self._in_header_block = kind in (_HEADERS, _CONTINUATION) and not flags & _END_HEADERS
        try:
            happened = self._h2.receive_data(frame)
        except (H2Error, ValueError) as error:
            raise ProtocolFailure(f"Broken HTTP/2: {error}") from None
        for event in happened:
            if isinstance(event, events.DataReceived):
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if self._stream and getattr(event, "stream_id", None) == self._stream:
                try:
                    self._read_event(event)
                except Failure as failure:
                    self._reply.fail(failure)

    def _read_event(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._read_body(event.data)
        elif isinstance(event, events.TrailersReceived):
            self._headers.update(event.headers)
        elif isinstance(event, events.ResponseReceived):
            self._headers.update(event.headers)
            self._reply.headers = self._headers
            # h2 holds a stated length against the frames that it has seen.
            if self._bypass_h2 and b"content-length" not in self._headers:
                self._plain_stream = self._stream
            check_headers(self._headers)
        elif isinstance(event, events.StreamEnded) and not self._reply.done:
            check_status(self._headers)
            if self._partial_message:
                raise Failure(failures.STREAM_CUT, "The call ended in the middle of a message")
            self._call.parser.end()
            self._reply.end()
        elif isinstance(event, events.StreamReset):
            raise reset_failure(event.error_code)

    def _reset(self, number: int) -> None:
        if (stream := self._h2.streams.get(number)) and not stream.closed:
            self._h2.reset_stream(number, ErrorCodes.CANCEL)
