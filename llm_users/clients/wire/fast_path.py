"""Recognises a repeat of a token event without parsing it.

Nearly every read is one HTTP chunk, holding one event, holding one token, and it differs from the event
before only in its text and in fields that no parser reads. So an event that the API's parser has accepted
as a plain token becomes a template, and what matches the template needs no parser. The general path costs
more, less for its work than for the objects that it touches: with a thousand streams, none of those is in
the CPU's cache.
"""

import re
from collections.abc import Callable, Iterable, Sequence

import msgspec

from llm_users.clients.wire.extension import EXTENSION

Match = Callable[[bytes], tuple[int, bytes] | None]
"""Gives the number of tokens in a read and their text as UTF-8, or None if the general path must see it."""

TEXT, SAME_TEXT, STRING, NUMBER = range(4)
"""What may stand between two literal parts of a template. `native/template.c` has the same numbers."""

_LONGEST_READ = 8 * 1024
_MOST_TEMPLATES = 16

_CHARACTERS = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})'
_NUMBER = rb"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?+(?:[eE][-+]?[0-9]++)?+"
_HOLES = (rb"(%s++)" % _CHARACTERS, rb"\2", rb"%s*+" % _CHARACTERS, _NUMBER)
_JSON_PART = re.compile(rb'"((?:[^"\\]|\\.)*+)"(\s*:)?|(%s)|([{\[])|[}\]]' % _NUMBER)


class PythonTemplate:
    """An event as literal parts with a hole between each two. `native/template.c` is the C version."""

    __slots__ = ("_chunk",)

    def __init__(self, literals: Sequence[bytes], holes: bytes) -> None:
        pairs = zip(holes, literals[1:], strict=True)
        event = re.escape(literals[0]) + b"".join(_HOLES[hole] + re.escape(after) for hole, after in pairs)
        self._chunk = re.compile(rb"([0-9a-fA-F]{1,4})\r\n%s\r\n" % event).match

    def match(self, data: bytes) -> tuple[int, bytes] | None:
        """See `Match`. It takes whole HTTP chunks of one event each."""
        count, at, text = 0, 0, b""
        while len(data) <= _LONGEST_READ and (chunk := self._chunk(data, at)):
            size, piece = chunk.groups()
            end = chunk.end()
            if int(size, 16) != end - at - len(size) - 4:
                return None
            if 92 in piece or not piece.isascii():
                try:
                    piece = msgspec.json.decode(b'"%s"' % piece).encode()
                except (msgspec.DecodeError, UnicodeError):
                    return None
            count, at, text = count + 1, end, text + piece
            if at == len(data):
                return count, text
        return None


Template = EXTENSION.Template if EXTENSION else PythonTemplate


class FastPath:
    """Describes an API's token events, and keeps the templates that were made of them.

    `text` has the JSON keys, at any depth, that may hold a token's text. `reads` has the other keys that
    the parser looks at: all that stands under those must be repeated exactly.
    """

    def __init__(self, text: Iterable[str], reads: Iterable[str] = ()) -> None:
        self._text = {key.encode() for key in text}
        self._reads = {key.encode() for key in reads}
        self._known: list[Match] = []

    def find(self, event: bytes) -> Match | None:
        """A known template of this event."""
        chunk = _as_chunk(event)
        return next((match for match in self._known if match(chunk)), None)

    def learn(self, event: bytes) -> Match | None:
        """Make a template of an event that the parser took as a plain token."""
        parts = self._split(event) if len(event) <= _LONGEST_READ else None
        if parts is None or not (match := Template(*parts).match)(_as_chunk(event)):
            return None
        self._known = [match, *self._known[: _MOST_TEMPLATES - 1]]
        return self._known[0]

    def _split(self, event: bytes) -> tuple[list[bytes], bytes] | None:
        literals, holes, at = [], bytearray(), 0
        key, text = b"", None
        parents: list[bytes] = []
        for part in _JSON_PART.finditer(event, event.find(b"data:")):
            string, colon, number, opening = part.groups()
            if colon:
                key = string
            elif opening:
                parents.append(key)
            elif string is None and number is None:
                key = parents.pop() if parents else b""
            elif (is_text := key in self._text and string) or self._is_unread(key, parents):
                if is_text and text not in (None, string):
                    return None
                if is_text:
                    # vLLM sends reasoning under both of its names at once.
                    holes.append(TEXT if text is None else SAME_TEXT)
                    text = string
                else:
                    holes.append(NUMBER if number else STRING)
                start, end = part.span(3 if number else 1)
                literals.append(event[at:start])
                at = end
        return None if text is None else ([*literals, event[at:]], bytes(holes))

    def _is_unread(self, key: bytes, parents: list[bytes]) -> bool:
        return key not in self._text and self._reads.isdisjoint([key, *parents])


def _as_chunk(event: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(event), event)
