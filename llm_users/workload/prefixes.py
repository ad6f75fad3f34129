"""How much of each prompt a prefix cache without limit could have hit.

A worker makes a fingerprint of each prompt and its reply: the checksums of its start at fixed lengths.
The master keeps those in a radix tree. Lengths are in characters, 64 apart at first and then 1.6%, so that a
prompt of any size has a few hundred at most.
"""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from zlib import crc32

import msgspec

from llm_users.datatypes.messages import Media, Message, reasoning_of
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request
from llm_users.limits import MIB, PROMPT_BYTES

_STEP = 64
_HASH = 4
"""Bytes in a checksum."""
_MOST_BYTES = 16 * MIB
_NODE_BYTES = 350
_TOKENS_AROUND_MESSAGE = 5
_MEDIA_CHARS = 2000
"""An image or a sound counts as this many characters."""

_CUTS = [0]
while _CUTS[-1] < PROMPT_BYTES:
    _CUTS.append(_CUTS[-1] + max(_STEP, _CUTS[-1] // _STEP))
_PIECES = list(map(slice, [0, *_CUTS], _CUTS))
"""What lies before each cut."""


class Fingerprint(msgspec.Struct, array_like=True, gc=False):
    checksums: bytes
    """One for each of `_CUTS` that the prompt and its reply reach."""
    length: int
    """Of the prompt alone."""
    lead_tokens: int
    """What the server puts before the text: the start of its template, and any tools."""


def fingerprint(request: Request, record: Record) -> Fingerprint | None:
    """None for a request that generates no text, or that the server is not known to have worked on."""
    if request.texts is not None or not record.input_tokens or not (record.ttft_ms or record.status == "ok"):
        return None
    prompt, reply, has_media = request.prompt, record.text, False
    if request.messages:
        parts: list[str] = []
        has_media = any([_add_message(parts, message) for message in request.messages])  # noqa: C419
        prompt, parts = "".join(parts), []
        _add_message(parts, record.as_message())
        reply = "".join(parts)
    sent = prompt.encode(errors="replace")
    text = sent + reply.encode(errors="replace")
    checksum = crc32(repr((request.target, request.model, request.tools)).encode(errors="replace"))
    pieces = _PIECES[: bisect_right(_CUTS, len(text))]
    checksums = array("I", [checksum := crc32(text[piece], checksum) for piece in pieces])
    around = _TOKENS_AROUND_MESSAGE * max(len(request.messages or ()), 1)
    lead = record.input_tokens - (record.prompt_tokens or record.input_tokens) - around
    return Fingerprint(checksums.tobytes(), len(sent), 0 if has_media else max(lead, 0))


def _add_message(parts: list[str], message: Message) -> bool:
    """True if it has media. A first message of the user's is the same as a plain prompt."""
    role, content, has_media = message.get("role"), message.get("content"), False
    if parts or role != "user":
        parts.append(f"\0{role}\0")
    parts += filter(None, [reasoning_of(message)])
    if isinstance(content, list):
        for part in content:
            if isinstance(part, dict) and isinstance(part.get("text"), str):
                parts.append(part["text"])
            else:
                media = part.get("media") if isinstance(part, dict) else None
                data = media.base64 if isinstance(media, Media) else repr(part).encode(errors="replace")
                parts.append(f"{crc32(data):x}".ljust(_MEDIA_CHARS))
                has_media = True
    elif content:
        parts.append(str(content))
    if calls := message.get("tool_calls"):
        parts.append(repr([call.get("function") if isinstance(call, dict) else call for call in calls]))
    return has_media


class _Node(msgspec.Struct, gc=False):
    """A stretch of text at which no prompt has branched off."""

    checksums: bytes
    first_used: float
    last_used: float
    prompt: tuple[int, int]
    """The characters and the tokens of the prompt that it came with."""


class PrefixTree:
    """Forgets what was used longest ago once it holds 16 MiB: some 30,000 prompts of 500 tokens."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[bytes, _Node] = OrderedDict()
        """By their first checksum, which covers all the text before it too."""
        self._bytes = 0

    def add(self, record: Record, fingerprint: Fingerprint) -> None:
        """Fills in the record's `ideal_cached_tokens`, `prefix_age_s` and `fresher_prefixes`."""
        checksums, start = fingerprint.checksums, record.start
        end = start + (record.e2e_ms or 0) / 1000
        in_prompt = bisect_right(_CUTS, fingerprint.length) * _HASH
        at = shared = 0
        age: float | None = None
        prompt, lead = (fingerprint.length, record.input_tokens or 0), fingerprint.lead_tokens
        earlier = prompt
        while node := self._nodes.get(key := checksums[at : at + _HASH]):
            if not checksums.startswith(node.checksums, at):
                self._split(node, _common_start(node.checksums, checksums[at : at + len(node.checksums)]))
            if at < in_prompt:
                idle = start - node.last_used if start > node.last_used else 0.0
                if age is not None and idle > age and (shared > _HASH or lead):
                    part = _tokens(shared // _HASH, lead, prompt, earlier), round(age, 3)
                    record.fresher_prefixes += (part,)
                shared, earlier = at + len(node.checksums), node.prompt
                # Records come in the order in which they end. If a later request was taken for the first to
                # send this text, this one gets its hit, with no age, so that the share comes out right.
                age = idle if node.first_used <= start else None
            if start < node.first_used:
                node.first_used = start
            if end > node.last_used:
                node.last_used = end
            self._nodes.move_to_end(key)
            at += len(node.checksums)
        if at < len(checksums):
            self._keep(_Node(checksums[at:], start, end, prompt))
            self._bytes += len(checksums) - at
        while self._bytes > _MOST_BYTES:
            self._bytes -= _NODE_BYTES + len(self._nodes.popitem(last=False)[1].checksums)
        shared = min(shared, in_prompt)
        record.ideal_cached_tokens = _tokens(shared // _HASH, lead, prompt, earlier)
        record.prefix_age_s = round(age, 3) if shared > _HASH and age is not None else None

    def _split(self, node: _Node, at: int) -> None:
        self._keep(_Node(node.checksums[at:], node.first_used, node.last_used, node.prompt))
        node.checksums = node.checksums[:at]

    def _keep(self, node: _Node) -> None:
        self._nodes[node.checksums[:_HASH]] = node
        self._bytes += _NODE_BYTES


def _common_start(one: bytes, other: bytes) -> int:
    """The length in bytes of the checksums that two runs of them begin with."""
    size = min(len(one), len(other))
    differences = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return (size - (differences.bit_length() + 7) // 8) // _HASH * _HASH


def _tokens(cuts: int, lead: int, prompt: tuple[int, int], earlier: tuple[int, int]) -> int:
    """The first cut is at 0, and stands for the model and the tools. A match ends between two cuts.

    Code and prose differ in characters a token, so the earlier prompt's own count serves as far as it goes.
    """
    if cuts <= 1:
        return cuts * lead
    chars = min((_CUTS[cuts - 1] + _CUTS[min(cuts, len(_CUTS) - 1)]) / 2, prompt[0])
    start, end = (0, lead), prompt
    if 0 < earlier[0] < prompt[0] and earlier[1] < prompt[1]:
        start, end = (start, earlier) if chars <= earlier[0] else (earlier, prompt)
    return int(start[1] + (end[1] - start[1]) * (chars - start[0]) / (end[0] - start[0]))
