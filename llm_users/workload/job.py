"""What the master deals to a worker: all that is drawn or read, and none of the random text."""

from typing import Any

import msgspec

from llm_users.request import DEFAULT_SCENARIO


class Turn(msgspec.Struct, omit_defaults=True):
    """One request."""

    input_tokens: int
    """The length of the new message, without the history. 0 sends the history as it is."""
    output_tokens: int
    text: str | None = None
    """The new message, where it is not random text."""
    think_time: float = 0.0
    """Seconds to pause after the reply."""
    abandon_after: float | None = None
    probe: bool = False


class Job(msgspec.Struct, omit_defaults=True):
    """A conversation, which most often has one turn."""

    index: int
    turns: list[Turn]
    at: float | None = None
    """When it is due, in seconds since the load began."""
    scenario: str = DEFAULT_SCENARIO
    prefix: int | None = None
    """Which of the shared prefixes it starts with."""
    hash_ids: tuple[int, ...] = ()
    lap: int = 0
    """How many times its trace or file has been gone through before."""
    history: tuple[tuple[dict[str, Any], int], ...] = ()
    """Messages from a file that go before the first turn, each with its length."""
    spare: int | None = None
    """Tokens by which replies may exceed the lengths asked for before the server's limit is reached."""
