"""Counts the tokens of a growing prompt, in slices short enough for the loop that reads tokens."""

from collections.abc import Iterable

from llm_users.workload.random_text import PauseHook
from llm_users.workload.tokenizer import Tokenizer

_SLICE = 800
_CONTEXT = 64
"""Characters before a cut that are counted with the next slice. Longer than any word or special token."""

Counted = tuple[str, int]
"""A text and its length in tokens."""

NOTHING: Counted = ("", 0)


class TokenCounter:
    """Tokens merge across a cut, so each slice is counted as what it adds to the text before it."""

    def __init__(self, tokenizer: Tokenizer, pause: PauseHook = lambda: None) -> None:
        self._count = tokenizer.count
        self._pause = pause
        self._since_pause = 0

    def count(self, text: str, earlier: Counted = NOTHING, parts: Iterable[Counted] = ()) -> int:
        """The length of `text`, which starts much like `earlier` and may then hold `parts`, in order."""
        old, tokens = earlier
        done = _common_start(old, text)
        tokens -= self._added(old, done, len(old))
        for part, part_tokens in parts:
            # A template may trim a message or rewrite it. It is then counted like any other text.
            if len(part) > 4 * _CONTEXT and (at := text.find(part, max(done - _CONTEXT, 0))) >= 0:
                tokens += self._added(text, done, at + _CONTEXT) + part_tokens - self._count(part[:_CONTEXT])
                done = at + len(part)
        return tokens + self._added(text, done, len(text))

    def shorten(self, counted: Counted, most: int) -> Counted:
        """The start of a text, of at most `most` tokens."""
        text, tokens = counted
        while tokens > most and text:
            shorter = text[: len(text) * most // tokens]
            text, tokens = shorter, self.count(shorter, (text, tokens))
        return text, tokens

    def _added(self, text: str, start: int, end: int) -> int:
        tokens = 0
        for cut in range(start, end, _SLICE):
            context, stop = max(cut - _CONTEXT, 0), min(cut + _SLICE, end)
            if self._since_pause + stop - cut > _SLICE:
                self._since_pause = 0
                self._pause()
            self._since_pause += stop - context
            tokens += self._count(text[context:stop]) - self._count(text[context:cut])
        return tokens


def _common_start(one: str, other: str) -> int:
    """How many characters two texts share, found by comparing whole stretches at a time."""
    if other.startswith(one):
        return len(one)
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(one[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
