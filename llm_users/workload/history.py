"""The messages of a conversation so far, and how they go into a request."""

from collections.abc import Sequence
from typing import Any

from llm_users.datatypes.messages import Media, message, text_of
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import WireObject
from llm_users.workload.counting import NOTHING, Counted, TokenCounter
from llm_users.workload.job import CountedMessage, is_plain_prompt
from llm_users.workload.layout import MEDIA_MARK, SEPARATOR, Layout


def user_message(counted: Counted, media: Sequence[WireObject] = ()) -> CountedMessage:
    text, tokens = counted
    if not media:
        return message("user", text), tokens
    parts = _with_media(media)
    return message("user", [{"type": "text", "text": text}, *parts] if text else parts), tokens


class History:
    """Each message is counted once, so the work for a turn grows with what is new in it."""

    def __init__(self, layout: Layout, counter: TokenCounter) -> None:
        self._layout = layout
        self._counter = counter
        self.messages: list[CountedMessage] = []
        self._sent = NOTHING
        """The last raw prompt."""
        self._sent_messages = 0

    def add_recorded(self, recorded: Sequence[CountedMessage]) -> None:
        for said, tokens in recorded:
            if isinstance(said["content"], list):
                said = said | {"content": _with_media(said["content"])}
            self.messages.append((said, tokens))

    def add_system(self, system: CountedMessage | None) -> None:
        if system and self.messages[0][0]["role"] != "system":
            self.messages.insert(0, system)

    def add_prefix(self, prefix: Counted) -> None:
        """Put it before the first text of the user's."""
        for index, (said, tokens) in enumerate(self.messages):
            if said["role"] != "user":
                continue
            content: str | list[Any]
            if isinstance(own := said["content"], str):
                content = prefix[0] + SEPARATOR + own
                tokens = self._counter.count(content, prefix, [(own, tokens)])
            else:
                content = [{"type": "text", "text": prefix[0]}, *own]
                tokens += prefix[1]
            self.messages[index] = said | {"content": content}, tokens
            return

    def fill(self, request: Request) -> None:
        """Give the request its prompt or its messages, and their length."""
        layout, messages = self._layout, [said for said, _ in self.messages]
        if len(messages) == 1 and is_plain_prompt(messages[0]) and not layout.templated:
            request.prompt, request.input_tokens = self._sent = messages[0]["content"], self.messages[0][1]
        elif layout.chat:
            request.messages = messages
            request.input_tokens = sum(tokens for _, tokens in self.messages)
        else:
            text, media = layout.text_and_media(messages)
            new = self.messages[self._sent_messages :]
            # With keys beyond `role` and `content`, such as tool calls, a length is not that of the text.
            known = [(text_of(said), tokens) for said, tokens in new if len(said) == 2]
            plain = text.replace(MEDIA_MARK, "") if media else text
            self._sent = plain, self._counter.count(plain, self._sent, known)
            request.input_tokens = self._sent[1]
            if media:
                request.messages = [layout.one_message(text, media)]
            else:
                request.prompt = text
        self._sent_messages = len(messages)


def _with_media(parts: Sequence[WireObject]) -> list[WireObject]:
    """On its way to a worker, a Media inside a part became a dict."""
    return [
        part | {"media": Media(**part["media"])} if isinstance(part.get("media"), dict) else part
        for part in parts
    ]
