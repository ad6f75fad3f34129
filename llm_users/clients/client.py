"""A Request goes in and a Record comes out, whatever the API and whatever goes wrong."""

from collections.abc import Callable
from typing import Literal

import gevent

from llm_users.clients import failures
from llm_users.clients.api import ServerInfo, load_api
from llm_users.clients.checks import scrubber
from llm_users.clients.clock import kernel_timestamps, wall_offset
from llm_users.clients.failures import Failure
from llm_users.clients.recording import make_record
from llm_users.clients.reply import Reply
from llm_users.config import Target
from llm_users.record import Record
from llm_users.request import Request

_CHARS_ON_THE_LOOP = 1000


class Client:
    """One for a process and target, shared by all greenlets.

    `count` gives a text's tokens where the server does not, and `exact` says if it is a real tokenizer.
    """

    def __init__(
        self,
        target: Target,
        server: ServerInfo,
        count: Callable[[str], int] | None,
        exact: bool = True,
        epoch: float | None = None,
    ) -> None:
        self.epoch = wall_offset() if epoch is None else epoch
        """Unix time minus monotonic time."""
        self._target, self._count, self._exact = target, count, exact
        self._scrub = scrubber(target)
        self._transport = load_api(target.api).transport(target, server)
        self._can_stamp = target.client != "stock" and kernel_timestamps() is not None
        self._stamped_lead = 1

    @property
    def clock(self) -> Literal["kernel", "process"]:
        """Who times the tokens. Some sandboxes accept the socket option and then stamp nothing."""
        return "kernel" if self._can_stamp and self._stamped_lead >= 0 else "process"

    def send(
        self, request: Request, due: float | None = None, on_token: Callable[[str, float], None] | None = None
    ) -> Record:
        """Send now, or at `due` on the monotonic clock, and block this greenlet until the end.

        Never raises: a greenlet that is killed gets a `cut_off` record. `on_token(text, ms)` runs in
        the event loop, and must not block.
        """
        target = self._target
        reply = Reply(due, target.timeout, target.stall_timeout, request.abandon_after, on_token)
        try:
            self._transport.run(request, reply)
        except gevent.GreenletExit:
            reply.fail(Failure(failures.CUT_OFF, "The run ended before the reply did"))
        except Exception as error:
            reply.fail(error)
        if reply.received:
            self._stamped_lead += 1 if reply.stamped else -1
        return make_record(request, reply, self.epoch, self._tokens, self._exact, self._scrub)

    def keep_spare(self, count: int) -> None:
        """Keep this many idle connections open, so that no request that is due waits for one."""
        self._transport.keep_spare(count)

    def close(self) -> None:
        self._transport.close()

    def _tokens(self, text: str) -> int | None:
        if self._count is None:
            return None
        try:
            if len(text) <= _CHARS_ON_THE_LOOP:
                return self._count(text)
            tokens: int = gevent.get_hub().threadpool.apply(self._count, (text,))
        except (gevent.GreenletExit, Exception):
            return None  # The request must still get its record.
        return tokens
