"""Turns messages into what an API takes, and counts the tokens that this adds."""

from llm_users.config import Target, Workload
from llm_users.datatypes.messages import Message, media_kind, media_parts, message, text_of
from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError
from llm_users.workload.template import Messages
from llm_users.workload.tokenizer import Tokenizer

SEPARATOR = "\n\n"
MEDIA_MARK = "\ufdd0"
"""Keeps an image's place in a raw prompt. Unicode sets this character aside for such uses."""

_GUESS_PER_MESSAGE = 8
"""The tokens around a message in a template that we do not have; common ones take 4 to 6."""
_USUAL_PER_MESSAGE = 4
_SLACK = 2
"""A message's first and last words may be split otherwise once there is text around them."""


class Layout:
    def __init__(self, workload: Workload, target: Target, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.takes = target.description.takes
        self.marks_cache = target.description.marks_cache
        self.chat = target.description.chat
        """The API takes messages, and the server applies the template."""
        self.templated = (
            workload.chat_template and self.takes == "prompt" and not self.chat and bool(tokenizer.template)
        )
        """We apply the template."""

    def text(self, messages: Messages) -> str:
        """The prompt for a raw-prompt API."""
        if self.templated:
            return self._tokenizer.chat_prompt(messages)
        parts: list[str] = []
        for said in messages:
            if text := text_of(said):
                # A reply that carries on from its prompt stays joined to it, as in the server's cache.
                continues = said.get("role") == "assistant" and text[0].isspace()
                parts += [text] if continues or not parts else [SEPARATOR, text]
        return "".join(parts)

    def text_and_media(self, messages: list[Message]) -> tuple[str, list[WireObject]]:
        """`text`, with a mark for each part that is not text, and those parts."""
        media = list(media_parts(messages))
        return self.text([_marked(said) for said in messages] if media else messages), media

    def one_message(self, text: str, media: list[WireObject]) -> Message:
        """What `text_and_media` gave, as the only message of a request."""
        pieces, parts = iter(text.split(MEDIA_MARK, len(media))), []
        for part in (*media, None):
            if piece := next(pieces, ""):
                parts.append({"type": "text", "text": piece})
            parts += [part] if part else []
        return message("user", parts)

    def overhead(self, system: str | None) -> tuple[int, int]:
        """Tokens that the server sees beyond the turns' text: in a first request, and in each later one."""
        opening = [] if system is None else [message("system", system)]
        word = self._tokenizer.lexicon.openers[0]
        one = [*opening, message("user", word)]
        first = self._seen(one)
        further = self._seen([*one, message("assistant", word), message("user", word)]) - first - 2
        wrapped = self.chat or self.templated or system
        return first - 1 + (_SLACK if wrapped else 0), further + 2 * _SLACK

    def template_tokens(self) -> int:
        """The tokens around a single message. Unlike `overhead`, it is a best guess and has no slack."""
        return self._seen([message("user", self._tokenizer.lexicon.openers[0])], _USUAL_PER_MESSAGE) - 1

    def _seen(self, messages: Messages, guess: int = _GUESS_PER_MESSAGE) -> int:
        tokenizer = self._tokenizer
        if not self.chat:
            return tokenizer.count(self.text(messages)) + tokenizer.special_tokens
        try:
            return tokenizer.count(tokenizer.chat_prompt(messages)) + tokenizer.special_tokens
        except InputError:  # The server has a template of its own.
            contents = sum(tokenizer.count(text_of(said)) for said in messages)
            return contents + guess * (len(messages) + 1)


def _marked(said: Message) -> Message:
    if not isinstance(parts := said.get("content"), list):
        return said
    return said | {
        "content": "".join(MEDIA_MARK if media_kind(part) else text_of({"content": [part]}) for part in parts)
    }
