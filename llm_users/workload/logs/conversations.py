"""Finds the turn that a call follows.

A conversation is replayed one turn after another, so calls that ran side by side must stay apart, even if
they share a session or a trace.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from llm_users.limits import TURNS
from llm_users.workload.logs.call import Call

_MOST_HELD = 50_000
_MOST_SIDE_BY_SIDE = 100
_LATE_END = 0.1
"""A gateway may log a call's end after the client has sent the next, by this share of its duration."""


@dataclass(eq=False, slots=True)
class LastTurn:
    conversation: int
    number: int
    start: int
    end: int
    input_tokens: int
    block_ids: bytes
    is_continued: bool = False


class Conversations:
    """Takes calls in time order, and remembers the last turns of the latest conversations."""

    def __init__(self) -> None:
        self.count = self.most_turns = 0
        self._open: OrderedDict[Hashable, list[LastTurn]] = OrderedDict()
        self._held = 0

    def previous(self, call: Call) -> LastTurn | None:
        """The turn whose whole prompt this call repeats before a reply, or the last to end in its session."""
        by_text = self._open.get(_text_key(call, call.text.previous), []) if call.text else []
        by_session = [turn for turn in self._open.get(_session_key(call), []) if _has_ended(turn, call)]
        votes = Counter(
            turn
            for turn in (*by_text, *by_text, *by_session)
            if turn.start < call.start and not turn.is_continued
        )
        return max(votes, key=lambda turn: (votes[turn], _has_ended(turn, call), turn.end), default=None)

    def add(self, call: Call, previous: LastTurn | None, block_ids: bytes) -> LastTurn:
        if previous:
            previous.is_continued = True
            conversation, number = previous.conversation, previous.number + 1
        else:
            conversation, number = self.count + 1, 1
            self.count += 1
        turn = LastTurn(
            conversation, number, call.start, call.end, call.input_tokens, block_ids, number == TURNS
        )
        self.most_turns = max(self.most_turns, number)
        for key in filter(None, (_session_key(call), _text_key(call, None))):
            before = self._open.pop(key, [])
            self._open[key] = [each for each in before[-_MOST_SIDE_BY_SIDE:] if not each.is_continued] + [
                turn
            ]
            self._held += len(self._open[key]) - len(before)
        while self._held > _MOST_HELD:
            self._held -= len(self._open.popitem(last=False)[1])
        return turn


def _session_key(call: Call) -> Hashable:
    return (call.tenant, session) if (session := call.session or call.trace) else None


def _text_key(call: Call, length: int | None) -> Hashable:
    return (call.tenant, hash(call.text.checksums[:length])) if call.text else None


def _has_ended(turn: LastTurn, call: Call) -> bool:
    if turn.end == turn.start:  # No end was logged, so only a longer prompt shows that it was waited for.
        return call.input_tokens > turn.input_tokens
    return turn.end - _LATE_END * (turn.end - turn.start) <= call.start
