"""What is known of one request so far. Parsers feed it, and it ends as a Record."""

import logging
import math
from array import array
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

import gevent
from gevent.event import Event

from llm_users.clients import failures
from llm_users.clients.failures import Failure

_log = logging.getLogger(__name__)
_CUTS = (failures.STREAM_CUT, failures.CONNECTION_RESET, failures.STALLED, failures.TIMEOUT)


class LateRead(NamedTuple):
    """A read that came after a pause of ours, and the token events in it."""

    first: int
    events: int
    unwatched: float
    """The seconds from the start of the pause to the time that the read was given."""
    stamped: bool
    segments: int | None = None


class Reply:
    """Times are monotonic seconds. Whichever of `end` and `fail` comes first decides."""

    __slots__ = (
        "_on_token", "_over", "abandon_after", "amend_count", "cached_tokens", "connect", "done", "due",
        "ended", "failure", "finish_reason", "hidden_tokens", "input_tokens", "lag", "late_reads", "now",
        "output_tokens", "pieces", "received", "retried", "sent", "stall_timeout", "stamped", "start", "text",
        "thoughts", "timeout", "times", "token_per_event", "ungathered", "whole",
    )  # fmt: skip

    def __init__(
        self,
        due: float | None = None,
        timeout: float = math.inf,
        stall_timeout: float = math.inf,
        abandon_after: float | None = None,
        on_token: Callable[[str, float], None] | None = None,
    ) -> None:
        self.due, self.timeout, self.stall_timeout = due, timeout, stall_timeout
        self.abandon_after = math.inf if abandon_after is None else abandon_after
        self._on_token = on_token
        self._over = Event()

        # Set by the transport.
        self.now = monotonic()
        """When the bytes that are being parsed arrived."""
        self.start = self.now if due is None else due
        self.sent: float | None = None
        self.lag = max(0.0, self.now - self.start)
        self.connect: float | None = None
        self.received = 0
        self.stamped = True
        self.retried = False
        self.late_reads: list[LateRead] = []

        # Set by the parser, where the server tells.
        self.text: str | None = None
        """The whole text, if it is not the tokens' texts joined."""
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.hidden_tokens = 0
        """Those of `output_tokens` that are reasoning, and may not have been streamed."""
        self.finish_reason: str | None = None
        self.whole = False
        """The last token has come, so a connection that breaks or stalls from now on is no failure."""
        self.token_per_event = False
        self.amend_count: Callable[[int], int] | None = None
        """Corrects our tokenizer's count of the output, where the API knows better."""

        self.times = array("d")
        self.pieces: list[str] = []
        self.ungathered = bytearray()
        """The text of tokens that took the shortcut, which also appends to `times` by itself."""
        self.thoughts: list[str] = []
        self.done = False
        self.ended = self.now
        self.failure: Failure | None = None

    @property
    def watched(self) -> bool:
        return self._on_token is not None

    def gather(self) -> None:
        if self.ungathered:
            self.received += len(self.ungathered)
            self.pieces.append(self.ungathered.decode())
            self.ungathered.clear()

    def token(self, text: str) -> None:
        """An event with generated text has arrived."""
        self.times.append(self.now)
        self.pieces.append(text)
        if self._on_token is not None:
            self._on_token(text, (self.now - self.start) * 1000)

    def thought(self, text: str) -> None:
        """Like `token`, for output that is not part of the answer's text: reasoning or a tool call."""
        self.times.append(self.now)
        self.thoughts.append(text)
        if self._on_token is not None:
            self._on_token(text, (self.now - self.start) * 1000)

    def end(self) -> None:
        """The reply is complete, as of `now`."""
        if not self.done:
            self.gather()
            self.done, self.ended = True, self.now
            self._over.set()

    def end_whole(self) -> None:
        """Like `end`, but a reply with no output of any kind has failed."""
        if not (self.times or self.text or any(self.pieces) or self.thoughts or self.output_tokens):
            raise Failure(failures.EMPTY_REPLY, "The stream was empty: it ended before any token")
        self.end()

    def fail(self, error: Exception) -> None:
        """End with a Failure. Any other exception is a bug of ours."""
        if self.done:
            return
        if not isinstance(error, Failure):
            _log.debug("A request failed through a bug", exc_info=error)
            error = Failure(failures.TESTER_BUG, f"{type(error).__name__}: {error}")
        if not (self.whole and error.name in (*_CUTS, failures.CUT_OFF, failures.ABANDONED)):
            self.failure, self.now = error.with_traceback(None), monotonic()
        self.end()

    def mark_sent(self) -> float:
        """Call just before the write. In an open loop, a wait for a connection is not our lateness."""
        now = monotonic()
        if self.due is None:
            self.start = now
        elif self.sent is None:
            self.lag += max(0.0, now - max(self.due, self.now))
        self.sent = self.now = now
        return now

    def again(self) -> None:
        """Forget a failure that came before any token, to send the request once more."""
        self.done, self.failure, self.retried, self.received = False, None, True, 0
        self._over.clear()

    def wait(self) -> None:
        """Block until the reply is over or out of time. No timer is touched for a token."""
        looked_again = False
        while not self.done:
            now = monotonic()
            deadline, failure = self.deadline()
            if deadline > now:
                looked_again = False
                gevent.get_hub().loop.update_now()
                self._over.wait(min(deadline - now, self.stall_timeout, 3600))
            elif looked_again or failure.name == failures.ABANDONED:
                self.fail(failure)
            else:
                # If this process was held up, what it waits for may be lying in the socket.
                looked_again = True
                self._over.wait(0.002)

    def deadline(self) -> tuple[float, Failure]:
        """When the request will be out of time if no more comes, and why."""
        deadline = self.start + min(self.timeout, self.abandon_after)
        if self.times and self.times[-1] + self.stall_timeout < deadline:
            words = f"No token for {self.stall_timeout:g} s (target.stall_timeout)"
            return self.times[-1] + self.stall_timeout, Failure(failures.STALLED, words)
        if self.abandon_after < self.timeout:
            return deadline, Failure(failures.ABANDONED, "The client hung up, as the workload asks")
        waited_for = "connection" if self.sent is None else "complete reply"
        return deadline, Failure(failures.TIMEOUT, f"No {waited_for} in {self.timeout:g} s (target.timeout)")
