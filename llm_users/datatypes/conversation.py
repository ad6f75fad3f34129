"""The unit of work: a generator that yields steps, and is sent the Record of each Request.

Its length need not be known. One request is a conversation of one turn.
"""

from collections.abc import Generator
from typing import NamedTuple

from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request


class Wait(NamedTuple):
    """A pause before the next step."""

    seconds: float


class Parallel(NamedTuple):
    """Conversations to hold side by side, such as sub-agents. The next step follows when all have ended."""

    conversations: "list[Conversation]"


Conversation = Generator[Request | Wait | Parallel, Record | None, None]
