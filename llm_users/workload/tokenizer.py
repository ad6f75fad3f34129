"""Counts tokens, and travels from the master to the workers."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from llm_users.errors import InputError
from llm_users.workload.backend import encode_all, open_backend
from llm_users.workload.template import ChatTemplate, Messages
from llm_users.workload.words import Lexicon, find_lexicon, whitespace_lexicon

WORDS = "words"
"""The name of the stand-in that takes each whitespace word for a token."""

_LONG_TEXT = 2000
"""Characters from which it is worth letting other threads run, and then waiting for the GIL."""

_UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, which put no space between words."""
_UNSPACED = re.compile(f"[{_UNSPACED_SCRIPTS}]")
_WORD = re.compile(rf"[^\s{_UNSPACED_SCRIPTS}]+|\S")


class _Packed(msgspec.Struct):
    name: str
    definition: bytes | None
    template: ChatTemplate | None
    lexicon: Lexicon


class Tokenizer:
    """A model's tokenizer, given as the content of a tokenizer.json; without one, `words`."""

    def __init__(
        self,
        name: str = WORDS,
        definition: bytes | None = None,
        template: ChatTemplate | None = None,
        lexicon: Lexicon | None = None,
    ) -> None:
        self.name = name
        self.exact = definition is not None
        self.template = template
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._packed: bytes | None = None
        self._backend = None if definition is None else open_backend(definition)
        self.special_tokens = 0
        """How many tokens a server adds around a raw prompt."""
        self._added_start = ""
        if self._backend is None:
            self.lexicon = whitespace_lexicon()
            return
        self.lexicon = lexicon or find_lexicon(self._backend, name)
        marked = self._backend.encode(self.lexicon.openers[0])
        self.special_tokens = len(marked) - 1
        if marked.special_tokens_mask[0]:
            self._added_start = marked.tokens[0]

    def count(self, text: str) -> int:
        """The length of `text`, with no special token added. Safe in any thread."""
        if self._backend is None or len(text) >= _LONG_TEXT:
            return self.count_all([text])[0]
        return len(self._backend.encode(_encodable(text), add_special_tokens=False))

    def count_all(self, texts: Sequence[str]) -> list[int]:
        """The length of each text, found without holding the GIL."""
        if self._backend is None:
            return [_count_words(text) for text in texts]
        return [len(each) for each in encode_all(self._backend, [_encodable(text) for text in texts])]

    def offsets_after_word(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        """Where each token of each text begins and ends, if a word comes before the text."""
        if self._backend is None:
            return [[word.span() for word in _WORD.finditer(text)] for text in texts]
        word = self.lexicon.openers[0]
        encoded, shift = encode_all(self._backend, [word + text for text in texts], offsets=True), len(word)
        return [[(start - shift, end - shift) for start, end in each.offsets[1:]] for each in encoded]

    def without_special_tokens(self, text: str) -> str:
        """With a space in place of each, as a server would take it for the end of a text or of a turn."""
        added = self._backend.get_added_tokens_decoder().values() if self._backend else ()
        special = [re.escape(token.content) for token in added if token.special]
        return re.sub("|".join(special), " ", text) if special else text

    def chat(self, messages: Messages) -> str:
        """What transformers' `apply_chat_template` gives, with the generation prompt."""
        if self.template is None:
            raise InputError(
                f"tokenizer {self.name} has no chat template. Name a chat model's in `tokenizer`."
            )
        return self.template.render(messages)

    def chat_prompt(self, messages: Messages) -> str:
        """`chat` for a raw-prompt API. The server will add the start token, and two confuse a model."""
        return self.chat(messages).removeprefix(self._added_start)

    def pack(self) -> bytes:
        if self._packed is None:
            definition = None if self._backend is None else self._backend.to_str().encode()
            parts = _Packed(self.name, definition, self.template, self.lexicon)
            self._packed = zlib.compress(msgspec.msgpack.encode(parts), 1)
        return self._packed


_inherited: dict[bytes, Tokenizer] = {}


def share_with_forks(tokenizer: Tokenizer) -> None:
    """A worker that is forked after this uses the parent's pages, and builds no copy of its own."""
    _inherited[tokenizer.pack()] = tokenizer


@lru_cache(maxsize=1)
def unpack_tokenizer(packed: bytes) -> Tokenizer:
    """The master's tokenizer, on a worker. Needs no file and no hub."""
    if packed in _inherited:
        return _inherited[packed]
    parts = msgspec.msgpack.decode(zlib.decompress(packed), type=_Packed)
    return Tokenizer(parts.name, parts.definition, parts.template, parts.lexicon)


def _count_words(text: str) -> int:
    """A character of a script without spaces counts as a word, or a whole page would be one token."""
    return len((text if text.isascii() else _UNSPACED.sub(" x ", text)).split())


def _encodable(text: str) -> str:
    """JSON can hold half a surrogate pair, which the tokenizer refuses."""
    return text if text.isascii() else text.encode(errors="replace").decode()
