"""Server-sent events, as the HTML standard defines them. Takes bytes however they are split."""

from collections.abc import Callable

from llm_users.clients.failures import TOO_LARGE, Failure
from llm_users.limits import EVENT_BYTES, MIB

_BOM = b"\xef\xbb\xbf"
_CR, _LF = 13, 10


class EventParser:
    """Calls `on_message(data)` for each plain event, and `on_named(type, data)` for the others.

    `id` and `retry` serve to resume a stream, which a load test must not do, so they are skipped.
    """

    __slots__ = ("_after_cr", "_data", "_first", "_line", "_on_message", "_on_named", "_type", "between")

    def __init__(self, on_message: Callable[[bytes], None], on_named: Callable[[bytes, bytes], None]) -> None:
        self._on_message, self._on_named = on_message, on_named
        self._line = bytearray()
        self._data = bytearray()
        self._type = b""
        self._first = True
        self._after_cr = False
        self.between = False

    def feed(self, chunk: bytes) -> None:
        # The shortcut: between events comes exactly one more, of one line.
        if self.between:
            line, _, rest = chunk.partition(b"\n")
            if rest == b"\n" and line[:6] == b"data: " and _CR not in line and len(line) < EVENT_BYTES:
                self._on_message(line[6:])
                return
        self.feed_lines(chunk)

    def feed_lines(self, chunk: bytes) -> None:
        """The general path."""
        if not chunk:
            return
        if self._after_cr and chunk[0] == _LF:
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        if _CR in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        if lines and self._first:
            lines[0], self._first = lines[0].removeprefix(_BOM), False
        for line in lines:
            if line:
                self._field(line)
            else:
                self._dispatch()
        self._line += rest
        self._check(len(self._line))
        self.between = not (self._line or self._data or self._type or self._after_cr or self._first)

    def _field(self, line: bytes) -> None:
        self._check(len(line))
        name, _, value = line.partition(b":")
        if name == b"data":
            self._data += value.removeprefix(b" ")
            self._data.append(_LF)
        elif name == b"event":
            self._type = value.removeprefix(b" ")

    def _dispatch(self) -> None:
        kind, self._type = self._type, b""
        if self._data:
            data = bytes(self._data)[:-1]
            self._data.clear()
            if kind in (b"", b"message"):
                self._on_message(data)
            else:
                self._on_named(kind, data)

    def _check(self, more: int) -> None:
        if len(self._data) + more > EVENT_BYTES:
            raise Failure(TOO_LARGE, f"An event is over {EVENT_BYTES // MIB} MiB")
