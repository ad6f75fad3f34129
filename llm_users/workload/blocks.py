"""Prompts that a trace gives as the ids of their blocks. Equal ids stand for equal text."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from llm_users.workload.job import Job, Turn
from llm_users.workload.random_text import RandomText

_ID = np.dtype("<u8")
_LONG_BLOCK = 512


def pack(ids: Sequence[int]) -> bytes:
    try:
        return np.array(ids, "<i8").tobytes()
    except OverflowError:
        return np.array([each % 2**64 for each in ids], _ID).tobytes()


def count(packed: bytes) -> int:
    return len(packed) // _ID.itemsize


def first(packed: bytes, ids: int) -> bytes:
    return packed[: ids * _ID.itemsize]


def after(packed: bytes, ids: int) -> bytes:
    return packed[ids * _ID.itemsize :]


def unpack(packed: bytes) -> list[int]:
    return list(np.frombuffer(packed, _ID).tolist())


def difference(before: bytes, now: bytes) -> tuple[int, bytes]:
    """How many ids two prompts share at their start, and the rest of the second."""
    both = min(count(before), count(now))
    differ = np.flatnonzero(np.frombuffer(before, _ID, both) != np.frombuffer(now, _ID, both))
    kept = int(differ[0]) if len(differ) else both
    return kept, after(now, kept)


class BlockText:
    """The prompts of one conversation. Each is cut from the one before, so only new blocks are written."""

    def __init__(self, job: Job, random_text: RandomText) -> None:
        self._random = random_text
        self._size = job.block_size
        # Each lap has its own text, or the second would be served from the server's cache.
        self._series = f"block of job {job.index}" if job.local_blocks else f"block of lap {job.lap}"
        self._text = ""
        self._ids = b""
        self._ends = array("I", [0])
        """Where in `_text` each whole block ends."""

    def unshared(self, turn: Turn) -> int:
        """How many tokens at the end of a prompt are in no whole block."""
        blocks = min(turn.kept_blocks + count(turn.new_blocks), turn.input_tokens // self._size)
        return turn.input_tokens - blocks * self._size

    def write(self, turn: Turn, tokens: int, own: tuple[str, int], closing: str) -> str:
        """The first `tokens` of the prompt, then `closing`. Text without an id is that of the span `own`."""
        self._ids = first(self._ids, turn.kept_blocks) + turn.new_blocks
        kept = min(turn.kept_blocks, len(self._ends) - 1, tokens // self._size)
        del self._ends[kept + 1 :]
        ids, (whole, rest) = np.frombuffer(self._ids, _ID), divmod(tokens, self._size)
        parts = self._blocks(ids[kept:whole], self._size, opens=not kept)
        start = self._text[: self._ends[-1]]
        self._ends.extend(len(start) + end for end in accumulate(map(len, parts)))
        if whole < len(ids) and rest:
            parts += self._blocks(ids[whole : whole + 1], rest, opens=not whole)
        else:
            parts.append(self._random.own_span(*own, max(tokens - len(ids) * self._size, 0), not len(ids)))
        self._text = "".join([start, *parts, closing])
        return self._text

    def _blocks(self, ids: NDArray[np.uint64], tokens: int, opens: bool) -> list[str]:
        singly = len(ids) if self._size >= _LONG_BLOCK else int(opens)
        alone = enumerate(ids[:singly].tolist())
        blocks = [self._random.span(self._series, each, tokens, opens and not place) for place, each in alone]
        return blocks + self._random.short_spans(self._series, ids[singly:], tokens)
