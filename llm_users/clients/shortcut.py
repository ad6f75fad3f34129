"""The usual read is one HTTP chunk, holding one event, holding one token. This takes it in one step.

The general parsers cost more, less for their work than for the objects that they
touch: with a thousand streams, none of those is in the CPU's cache.
"""

from collections.abc import Callable

from llm_users.clients.api import DECODE_ERRORS

Shortcut = Callable[[bytes], str | None]
"""Gives a token's text, or None for anything that the general path must look at. It has no state."""

_LONGEST = 1024
_MOST_AT_ONCE = 4
_TAIL = b"\n\n\r\n"
_CR, _LF = 13, 10


def _heads() -> dict[int, tuple[bytes, int]]:
    """By the size of a whole chunk, how it begins if it is one `data:` line."""
    lines = {length: b"%x\r\n" % length for length in range(len(b"data: \n\n"), _LONGEST)}
    return {len(line) + length + 2: (line + b"data: ", len(line) + 6) for length, line in lines.items()}


def one_token(plain_text: Callable[[bytes], str | None]) -> Shortcut:
    """`plain_text(event)` gives the text of an event that holds nothing else. It may fail to decode."""
    heads = _heads()

    def shortcut(chunk: bytes) -> str | None:
        try:
            head, start = heads[len(chunk)]
            event = chunk[start:-4]
            if chunk[:start] != head or chunk[-4:] != _TAIL or _LF in event or _CR in event:
                return None
            return plain_text(event)
        except (KeyError, *DECODE_ERRORS):
            return None

    return shortcut


def several_tokens(shortcut: Shortcut, data: bytes) -> list[str]:
    """The texts of two to four chunks of one token each, or none. A longer burst may be buffering."""
    *chunks, rest = data.split(_TAIL, _MOST_AT_ONCE)
    if rest or len(chunks) < 2:
        return []
    texts = []
    for chunk in chunks:
        if (text := shortcut(chunk + _TAIL)) is None:
            return []
        texts.append(text)
    return texts
