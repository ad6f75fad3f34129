"""Joins the rows of a trace into conversations, looking only so far ahead."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llm_users.limits import PROMPT_TOKENS
from llm_users.workload import blocks
from llm_users.workload.files.times import MICROSECONDS
from llm_users.workload.job import Job, Turn

LOOK_AHEAD = 20_000
"""Rows that are read beyond a conversation's first. A turn that comes later begins a new conversation."""

_OWN_BLOCK = 64
"""The block size of a conversation that has no ids."""
_OWN_IDS = 2**62
"""Where the ids that are made up for a conversation begin, far from those that a trace counts up."""


class Row(NamedTuple):
    time: int
    place: int
    line: int
    input_tokens: int
    output_tokens: int
    ids: bytes
    scenario: str
    is_timed: bool = True
    delay: float = 0.0
    key: str | None = None
    """What a later turn knows this one by."""
    follows: str | None = None
    """The key of an earlier turn."""
    model: str | None = None
    includes_template: bool = False
    """Its length is a server's count, with the chat template and special tokens."""


@dataclass
class _OpenConversation:
    job: Job
    first: int
    last: Row
    keys: set[str] = field(default_factory=set)


def without_template(row: Row, tokens: int, block_size: int) -> Row:
    """Leave room for the `tokens` that the server will add. They take the place of the first blocks too."""
    if not row.includes_template:
        return row
    ids = blocks.after(row.ids, tokens // block_size)
    return row._replace(input_tokens=max(row.input_tokens - tokens, 1), ids=ids)


def job_of(row: Row, start: int, block_size: int) -> Job:
    turns = [Turn(row.input_tokens, row.output_tokens, new_blocks=row.ids, model=row.model)]
    return Job(
        0, turns, (row.time - start) / MICROSECONDS, row.scenario, block_size=block_size if row.ids else 0
    )


def hold_additions(rows: Iterable[Row]) -> bool | None:
    """Whether each later row of a conversation holds only what its turn adds, and not the whole prompt.

    A whole prompt is as long as the one before plus its reply. It may grow by less, where the history
    leaves out reasoning, and it may drop now and then, where the history is compacted.
    None where no row gives cause to doubt that they are whole.
    """
    last: dict[str | None, Row] = {}
    later = short = 0
    breaks = []
    second_rows: dict[str | None, bool] = {}  # Whether each conversation's is a break.
    for row in rows:
        if row.follows and (before := last.get(row.follows)):
            later += 1
            continues = blocks.difference(before.ids, row.ids)[0]
            if not continues and row.input_tokens < before.input_tokens + before.output_tokens:
                short += 1
                # The id of a partial block changes as it fills, so a single id shows nothing.
                if row.input_tokens <= before.input_tokens or (row.ids and blocks.count(before.ids) > 1):
                    breaks.append(row.key)
                    second_rows.setdefault(row.key, True)
            second_rows.setdefault(row.key, False)
        last[row.key] = row
    mostly_short = short > max(later / 2, 1)
    if not (breaks or mostly_short):
        return None
    repeated, at_once = len(breaks) - len(set(breaks)), sum(second_rows.values()) > len(second_rows) / 2
    return repeated > later / 4 or (mostly_short and (at_once or len(breaks) > max(later / 4, 1)))


def conversations(
    rows: Iterator[Row], start: int, block_size: int, additions: bool, too_long: Callable[[Row], None]
) -> Iterator[Job]:
    """In the order of their first rows. With `additions`, the history is added to each later row."""
    waiting: deque[_OpenConversation] = deque()
    by_key: dict[str | None, _OpenConversation] = {}
    for number, row in enumerate(rows):
        if found := by_key.get(row.follows):
            if additions:
                history = found.last.input_tokens + found.last.output_tokens
                row = row._replace(input_tokens=history + row.input_tokens, ids=b"")
            if row.input_tokens > PROMPT_TOKENS:
                too_long(row)
            else:
                found.job.turns.append(_turn_after(found.last, row))
            found.job.block_size = block_size if row.ids else found.job.block_size
            found.last = row
        else:
            waiting.append(found := _OpenConversation(job_of(row, start, block_size), number, row))
        if row.key is not None:
            found.keys.add(row.key)
            by_key[row.key] = found
        while number - waiting[0].first > LOOK_AHEAD and len(waiting) > 1:
            oldest = waiting.popleft()
            for key in oldest.keys:
                by_key.pop(key, None)
            yield _finished(oldest)
    yield from map(_finished, waiting)


def _turn_after(before: Row, row: Row) -> Turn:
    turn = Turn(row.input_tokens, row.output_tokens, pause=row.delay, model=row.model)
    turn.kept_blocks, turn.new_blocks = blocks.difference(before.ids, row.ids)
    if row.is_timed:
        turn.pause, turn.pause_from_start = (row.time - before.time) / MICROSECONDS, True
    return turn


def _finished(conversation: _OpenConversation) -> Job:
    """A prompt without ids starts with the one before it, as a history does, and goes on with its own."""
    job, own, known = conversation.job, _OWN_IDS + conversation.first * PROMPT_TOKENS, 0
    if len(job.turns) == 1:
        return job
    if not job.block_size:
        job.block_size, job.local_blocks = _OWN_BLOCK, True
    for turn in job.turns:
        if not (turn.kept_blocks or turn.new_blocks):
            needed = math.ceil(turn.input_tokens / job.block_size)
            turn.kept_blocks = min(known, needed)
            turn.new_blocks = blocks.pack(range(own + known, own + needed))
        known = turn.kept_blocks + blocks.count(turn.new_blocks)
    return job
