"""What the master sends to a worker: drawn lengths and a file's content, but no random text or media."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from llm_users.datatypes.messages import Message, message, text_of
from llm_users.datatypes.request import DEFAULT_SCENARIO
from llm_users.datatypes.untyped import WireObject

CountedMessage = tuple[Message, int]
"""A message and the length of its text."""


class Turn(msgspec.Struct, omit_defaults=True):
    """One request, or sub-agents. In a job straight from a file, a length that is not known yet is 0."""

    input_tokens: int = 0
    """The length of the new message, without the history. With a `block_size`, of the whole prompt."""
    output_tokens: int = 0
    text: str | None = None
    """The new message, where it is not random text. An empty one adds no text."""
    history: tuple[CountedMessage, ...] = ()
    """Messages from a file that go before the new one."""
    reply: str | None = None
    """The recorded answer, until it has been counted."""
    batch: tuple[tuple[str | None, int], ...] = ()
    """The texts to embed, or to rank for the query in `text`, with their lengths. None is random text."""
    media: tuple[WireObject, ...] = ()
    """Parts from a file, for the new message."""
    images: tuple[tuple[int, int], ...] = ()
    """The width and height of each image to make."""
    kept_blocks: int = 0
    """How many blocks the prompt shares with the start of the one before it."""
    new_blocks: bytes = b""
    """The ids of the blocks that follow those, packed by `blocks.pack`."""
    agents: "tuple[list[Turn], ...]" = ()
    """Conversations that run side by side, in place of a request."""
    pause: float = 0.0
    """Recorded seconds from the end of the reply before."""
    pause_from_start: bool = False
    """The pause counts from the start of the request before, as its end was not recorded."""
    think_time: float = 0.0
    """Seconds to pause after the reply."""
    abandon_after: float | None = None
    probe: bool = False
    canary: bool = False
    model: str | None = None
    """In place of the target's."""


class Job(msgspec.Struct, omit_defaults=True):
    """A conversation, which most often has one turn."""

    index: int
    turns: list[Turn]
    at: float | None = None
    """When it is due, in seconds since the load began."""
    scenario: str = DEFAULT_SCENARIO
    prefix: int | None = None
    """Which of the shared prefixes it starts with."""
    lap: int = 0
    """How many times its trace or file has been gone through before."""
    spare: int | None = None
    """Tokens by which replies may exceed the lengths asked for before the server's limit is reached."""
    tools: str | None = None
    """The definitions, as JSON."""
    tools_tokens: int = 0
    """The length of those that came from its own record."""
    recorded_replies: bool = False
    """The turns' `history` holds the replies, so the server's are not added."""
    block_size: int = 0
    """Where it is set, each prompt is whole in itself, and made of blocks of this many tokens."""
    local_blocks: bool = False
    """Its block ids are its own: the same id in another job is other text."""
    of_tenant: bool = False
    """Its scenario has a load of its own."""


class Uncounted(msgspec.Struct, frozen=True):
    """A warning about jobs that is shown without a count."""

    text: str


Events = Counter[str | Uncounted]
"""What happened to jobs, such as being clipped, and to how many. Each event becomes a warning."""


def is_plain_prompt(said: Message) -> bool:
    """Whether a message is a user's text and nothing else."""
    return said == message("user", text_of(said))


def requests_of(turns: list[Turn]) -> Iterator[Turn]:
    """The turns that are requests, those of sub-agents too."""
    for turn in turns:
        for agent in turn.agents:
            yield from requests_of(agent)
        if not turn.agents:
            yield turn
