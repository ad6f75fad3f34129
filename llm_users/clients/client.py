"""A Request goes in and a Record comes out, whatever the API and whatever goes wrong."""

import hashlib
import itertools
import math
import uuid
from collections.abc import Callable
from time import monotonic
from typing import Literal, NamedTuple, cast

import gevent
import msgspec

from llm_users.clients import failures
from llm_users.clients.api import Adapter, ServerInfo
from llm_users.clients.failures import Failure
from llm_users.clients.net.clock import kernel_timestamps, wall_offset
from llm_users.clients.net.poller import poller
from llm_users.clients.recording import Recorder
from llm_users.clients.reply import OnToken, Reply
from llm_users.clients.scrubbing import scrubber
from llm_users.config import Target
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request

_CHARS_ON_THE_LOOP = 1000
_RECENT_SECONDS = 0.05


class Activity(NamedTuple):
    """Times are on the monotonic clock."""

    events: int
    """The token events so far, of all requests."""
    latest: float
    """When a token last came, or a reply ended, to within 50 ms."""
    oldest: float | None
    """The start of the oldest open request."""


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
        self._timeouts, self._count = (target.timeout, target.stall_timeout), count
        self._api = api = cast(Adapter, target.description)
        params = {"ignore_eos": target.ignore_eos} | target.params
        self._recorder = Recorder(api, target.streams, self._tokens, exact, scrubber(target), params)
        if server.exact_model and target.model in (None, server.model):
            target = target.model_copy(update={"model": server.exact_model})
        self._replicas = [(each.url, api.transport(each, server)) for each in target.replicas]
        self._round_robin = itertools.cycle(range(len(self._replicas)))
        own = {name.lower() for name in target.headers}
        self._id_header, self._session_header = (
            name if name and name.lower() not in own else None
            for name in (target.request_id_header, target.session_header)
        )
        # Some gateways take only a UUID, and counting is cheaper than drawing one.
        self._ids = map(f"{str(uuid.uuid4())[:24]}{{:012x}}".format, itertools.count())
        self._can_stamp = target.client != "stock" and kernel_timestamps() is not None
        self._stamped_balance = 1
        """How many more replies had the kernel's times than lacked them, counting from 1."""
        self._open: dict[Reply, None] = {}
        self._events, self._last_end = 0, 0.0

    @property
    def clock(self) -> Literal["kernel", "process"]:
        """Which clock times the tokens. Some sandboxes accept the socket option and then stamp nothing."""
        return "kernel" if self._can_stamp and self._stamped_balance >= 0 else "process"

    def send(
        self,
        request: Request,
        due: float | None = None,
        on_token: OnToken | None = None,
        unhurried: bool = False,
    ) -> Record:
        """Send now, or at `due` on the monotonic clock, and block this greenlet until the end.

        Never raises: a greenlet that is killed gets a `cut_off` record. `on_token` runs in the event loop,
        and must not block. If `unhurried`, the record may come 25 ms late, with the same figures.
        """
        abandon_after = math.inf if request.abandon_after is None else request.abandon_after
        reply = Reply(due, *self._timeouts, abandon_after, on_token, unhurried and on_token is None)
        url, transport = self._replicas[self._replica_of(request)]
        self._open[reply] = None
        try:
            request = self._with_ids(request)
            if refusal := self._api.refusal(request):
                raise Failure(failures.INVALID_REQUEST, refusal)
            transport.run(request, reply)
        except gevent.GreenletExit:
            reply.fail(Failure(failures.CUT_OFF, "The run ended before the reply did"))
        except Exception as error:
            reply.fail(error)
        finally:
            del self._open[reply]
        self._events += len(reply.times)
        if reply.received:
            self._stamped_balance += 1 if reply.stamped else -1
            self._last_end = max(self._last_end, reply.now if reply.failure is None else 0.0)
        return self._recorder.record(request, reply, self.epoch, url)

    def activity(self) -> Activity:
        now, latest = monotonic(), self._last_end
        poller().gather()
        for reply in self._open:
            if now - (latest := max(latest, reply.last_output() or 0.0)) < _RECENT_SECONDS:
                break
        oldest = next((reply.start for reply in self._open if reply.sent is not None), None)
        return Activity(self._events + sum([len(reply.times) for reply in self._open]), latest, oldest)

    def keep_spare(self, count: int) -> None:
        """Keep this many idle connections open, so that no request that is due waits for one."""
        for _, transport in self._replicas:
            transport.keep_spare(-(-count // len(self._replicas)))

    def close(self) -> None:
        for _, transport in self._replicas:
            transport.close()

    def _replica_of(self, request: Request) -> int:
        """Round robin, except that a conversation stays on one replica, the same one on every worker.

        Conversations are numbered, and each round of numbers visits every replica. The order changes from
        round to round, or a scenario that has every second number would meet only half of them.
        """
        replicas = len(self._replicas)
        if replicas == 1 or not request.conversation:
            return next(self._round_robin)
        name = str(request.conversation)
        number = name.rpartition("-")[2]
        if not (number.isascii() and number.isdigit() and len(number) < 19):
            return _stable_hash(name) % replicas
        return (int(number) + _stable_hash(str(int(number) // replicas))) % replicas

    def _with_ids(self, request: Request) -> Request:
        """Add the request id and session headers. If the user set the id header, its value is the id."""
        headers = dict(request.headers or ())
        own = {name.lower(): value for name, value in headers.items()} if headers else {}
        id_header, session_header = self._id_header, self._session_header
        sent_id = (id_header and own.get(id_header.lower())) or request.id or next(self._ids)
        if id_header and id_header.lower() not in own:
            headers[id_header] = sent_id
        if session_header and request.conversation and session_header.lower() not in own:
            headers[session_header] = request.conversation
        return msgspec.structs.replace(request, id=sent_id, headers=headers)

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


def _stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(text.encode(errors="replace"), digest_size=4).digest())
