"""Finds the words that a tokenizer takes as one token each, however they are strung together."""

import re
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files
from itertools import islice
from string import ascii_lowercase
from typing import Any

import msgspec

from llm_users.errors import InputError
from llm_users.workload.backend import encode_all

CLOSINGS = (
    ".\n\nWrite a very long story that uses all of these words, in twenty chapters of many paragraphs each."
    "\n\nChapter 1\n\nOnce upon a time,",
    ".\n\nTell a long story. Once,",
)
"""Instructions that end a prompt, the longest first.

Each ends in an open sentence, which a model without a chat template carries on.
"""

_ENOUGH = 64
_MOST_FROM_VOCABULARY = 1000
_MOST_IN_PAIRS = 128
_SPANS_A_SPACE = re.compile(r"[a-zA-Z][▁Ġ ]")

Encode = Callable[[list[str]], list[list[int]]]


class Lexicon(msgspec.Struct, frozen=True):
    """An opener, any words and perhaps a closing make a text whose length is the sum of theirs."""

    openers: list[str]
    """One token each at the start of a text."""
    words: list[str]
    """One token each after any other. Each holds its own leading space."""
    closings: list[tuple[str, int]]
    """Each instruction, with its length after a word."""


def common_words() -> list[str]:
    return (files(__package__) / "words.txt").read_text(encoding="ascii").split()


def whitespace_lexicon() -> Lexicon:
    """For the `words` tokenizer."""
    words = common_words()
    closings = [(text, len(f"word{text}".split()) - 1) for text in CLOSINGS]
    return Lexicon(words, [f" {word}" for word in words], closings)


def find_lexicon(backend: Any, name: str) -> Lexicon:
    """Try common English words on a `tokenizers.Tokenizer`, then its own vocabulary, then bare letters."""

    def encode(texts: list[str]) -> list[list[int]]:
        return [each.ids for each in encode_all(backend, texts)]

    # No vocabulary holds these characters, so they show what stands for an unknown word.
    unusable = {*backend.get_added_tokens_decoder(), *encode(["\U00010d4a\ua6e5"])[0][-1:]}
    words = _single_tokens(encode, (f" {word}" for word in common_words()), unusable)
    if len(words) < _ENOUGH:
        words = _single_tokens(encode, [*words, *_vocabulary(backend)], unusable)[:_MOST_FROM_VOCABULARY]
    spaced = len(words) >= 2
    if not spaced:
        words = _single_tokens(encode, ascii_lowercase, unusable)
    in_pairs = not spaced or _merges_words(backend)
    if in_pairs:
        words = _never_merging(encode, words[:_MOST_IN_PAIRS])
    if len(words) >= 2:
        words, closings = _measure_closings(encode, words)
        if openers := _openers(encode, words, unusable, in_pairs):
            return Lexicon(openers, words, closings)
    raise InputError(
        f"tokenizer {name} has no words of one token, so prompts of an exact length cannot be made "
        "with it. Name another in `tokenizer`, or set `tokenizer: words` for estimated lengths."
    )


def _single_tokens(encode: Encode, candidates: Iterable[str], unusable: set[int]) -> list[str]:
    """The candidates that add one token to a text, each a different token."""
    words = list(candidates)
    once, twice = encode([f"a{word}" for word in words]), encode([f"a{word}{word}" for word in words])
    found: dict[int, str] = {}
    for word, one, two in zip(words, once, twice, strict=True):
        if one and two == [*one, one[-1]] and one[-1] not in unusable:
            found.setdefault(one[-1], word)
    return list(found.values())


def _vocabulary(backend: Any) -> Iterator[str]:
    """Likely words among the commonest tokens, in any script."""
    for index in range(min(backend.get_vocab_size(), 20 * _MOST_FROM_VOCABULARY)):
        word = backend.decode([index]).strip("▁Ġ ").removesuffix("</w>")
        if word.isalpha():
            yield f" {word}"


def _merges_words(backend: Any) -> bool:
    """Whether one token can hold the end of a word and the space after it."""
    if backend.pre_tokenizer is not None:
        sample = backend.normalizer.normalize_str("ab cd") if backend.normalizer else "ab cd"
        if len(backend.pre_tokenizer.pre_tokenize_str(sample)) > 1:
            return False
    return _SPANS_A_SPACE.search("\0".join(backend.get_vocab(with_added_tokens=False))) is not None


def _never_merging(encode: Encode, words: list[str]) -> list[str]:
    """Words of which every pair, in either order, stays the same two tokens."""
    kept: dict[str, int] = {}
    for word, ids in zip(words, encode([f"a{word}{word}" for word in words]), strict=True):
        texts = encode([f"a{word}{word}{other}{word}" for other in kept])
        if texts == [[*ids, token, ids[-1]] for token in kept.values()]:
            kept[word] = ids[-1]
    return list(kept)


def _measure_closings(encode: Encode, words: list[str]) -> tuple[list[str], list[tuple[str, int]]]:
    """Measure the instructions, and drop the odd word that merges with their first characters."""
    bare = encode([f"a{word}{word}" for word in words])
    joined = encode([f"a{word}{word}{CLOSINGS[0][:8]}" for word in words])
    added = [len(after) - len(before) for before, after in zip(bare, joined, strict=True)]
    usual = max(set(added), key=added.count)
    words = [word for word, length in zip(words, added, strict=True) if length == usual]
    before, *closed = encode([f"a{words[0] * 2}{text}" for text in ("", *CLOSINGS)])
    return words, [(text, len(ids) - len(before)) for text, ids in zip(CLOSINGS, closed, strict=True)]


def _openers(encode: Encode, words: list[str], unusable: set[int], in_pairs: bool) -> list[str]:
    """Spellings that are one token at the very start, where a tokenizer may or may not add a space."""
    followers = words if in_pairs else words[:1]

    def usable(candidates: list[str]) -> list[str]:
        pairs = iter(encode([opener + word for opener in candidates for word in followers]))
        found: dict[int, str] = {}
        for opener, ids in zip(candidates, encode(candidates), strict=True):
            stays = [pair[:-1] == ids for pair in islice(pairs, len(followers))]
            if len(ids) == 1 and ids[0] not in unusable and all(stays):
                found.setdefault(ids[0], opener)
        return list(found.values())

    bare = [word.lstrip() for word in words]
    openers = usable([*bare, *(word.capitalize() for word in bare)])
    # A leading space is the last resort, as chat templates and some servers trim it.
    return openers if len(openers) >= _ENOUGH else max(openers, usable(words), key=len)
