"""A prompt's text, reduced to checksums that show how much of their start two prompts share."""

import json
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple
from zlib import crc32

_CHECKSUM_BYTES = 4
_CHUNK = 64
"""The bytes of text in a checksum. A message's last chunk is short, which allows for its template."""
_MEDIA_CHUNKS = 32
"""An image or a sound counts as about 500 tokens, however large its data."""
_BYTES_A_TOKEN = 4
_MEDIA = re.compile("image|audio|video|file|blob|uri")
_NOT_TEXT = ("role", "type", "cache_control", "finish_reason")
_INCOMPLETE = re.compile(rb"redacted-by-litellm|litellm_truncated")


class Fingerprint(NamedTuple):
    checksums: bytes
    previous: int
    """The length of the checksums before the last reply. They are the previous turn's."""


def fingerprint(tools: Any, system: Any, messages: Any, tokens: int) -> Fingerprint | None:
    """None unless the log holds the whole text, as equal placeholders would look like a shared prefix."""
    if not messages:
        return None
    opening = [{"content": json.dumps(tools)}] * bool(tools) + [{"role": "system", "content": system}] * bool(
        system
    )
    sums: list[int] = []
    previous = 0
    for said in (*opening, *(messages if isinstance(messages, list) else [messages])):
        role = str(said.get("role", "")) if isinstance(said, dict) else "user"
        if role == "assistant":
            previous = len(sums)
        text = "\n".join([role, *_texts(said)]).encode(errors="replace")
        if _INCOMPLETE.search(text):
            return None
        sums += [crc32(text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK)]
    if len(sums) * _CHUNK < tokens:  # No token is shorter than a byte.
        return None
    return Fingerprint(struct.pack(f">{len(sums)}I", *sums), previous * _CHECKSUM_BYTES)


def estimated_tokens(*texts: Any) -> int:
    """For a call whose usage was not logged. 0 if there is no text."""
    return -(-sum(len(text.encode(errors="replace")) for text in _texts(list(texts))) // _BYTES_A_TOKEN)


def common_length(one: bytes, other: bytes) -> int:
    """How many bytes of whole checksums the two share at their start."""
    both = min(len(one), len(other))
    differing_bits = (int.from_bytes(one[:both]) ^ int.from_bytes(other[:both])).bit_length()
    return (both * 8 - differing_bits) // (8 * _CHECKSUM_BYTES) * _CHECKSUM_BYTES


def _texts(value: Any) -> Iterator[str]:
    """What a message says, the same in OpenAI's, Anthropic's and OpenTelemetry's form of it."""
    if isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict) and _MEDIA.search(str(value.get("type", ""))):
        yield f"{crc32(json.dumps(value).encode()):0{_CHUNK}}" * _MEDIA_CHUNKS
    elif isinstance(value, dict):
        yield from _texts([value[key] for key in sorted(value) if key not in _NOT_TEXT])
    elif value is not None:
        yield str(value)
