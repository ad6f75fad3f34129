"""gRPC on the fast transport: a connection for each open call, so that each has its own timestamps."""

from collections.abc import Callable, Mapping

from llm_users import __version__
from llm_users.clients import failures
from llm_users.clients.failures import Failure
from llm_users.clients.net.address import Address
from llm_users.clients.net.connection import Connection
from llm_users.clients.net.dial import Dialer
from llm_users.clients.net.http import checked_headers
from llm_users.clients.net.pool import Pool
from llm_users.clients.reply import Reply
from llm_users.clients.wire.fast_path import Match
from llm_users.clients.wire.grpc import Call, Channel
from llm_users.config import Target
from llm_users.config.secrets import credentials
from llm_users.datatypes.request import Request

Fields = list[tuple[bytes, bytes]]

_NOT_IN_HTTP2 = ("host", "connection", "keep-alive", "proxy-connection", "upgrade", "te", "content-type")


def metadata(headers: Mapping[str, str] | None) -> dict[str, str]:
    """HTTP headers as gRPC takes them."""
    lowered = {name.lower(): value for name, value in checked_headers(headers).items()}
    return {name: value for name, value in lowered.items() if name not in _NOT_IN_HTTP2}


def authority(target: Target, address: Address) -> str:
    """HTTP/2's name for the Host header."""
    hosts = (value for name, value in credentials(target).headers.items() if name.lower() == "host")
    return next(hosts, address.authority)


def grpc_pool(target: Target, address: Address, call: Callable[[Request, Reply], Call]) -> Pool:
    """The transport for a gRPC API, whose `call(request, reply)` says what to send."""
    fields = {
        ":method": "POST",
        ":scheme": "https" if address.tls else "http",
        ":authority": authority(target, address),
        "te": "trailers",
        "content-type": "application/grpc",
        "user-agent": f"llm-users/{__version__}",
    } | metadata(credentials(target).headers)

    def encode(request: Request, reply: Reply) -> tuple[Fields, Call]:
        made = call(request, reply)
        headers = {":path": address.path + made.method} | fields | metadata(request.headers)
        return [(name.encode(), value.encode()) for name, value in headers.items()], made

    return Pool(Dialer(target, address), _Session, encode)


class _Session:
    __slots__ = ("_channel", "_connection")

    def __init__(self, connection: Connection) -> None:
        self._connection, self._channel = connection, Channel()
        connection.write(self._channel.outgoing())

    def start(self, call: tuple[Fields, Call], reply: Reply) -> None:
        self._channel.start(*call, reply)
        data = self._channel.outgoing()
        reply.mark_sent()  # Again: framing the request is our work, not the server's.
        self._connection.write(data)

    def feed(self, data: bytes) -> Match | None:
        connection, channel = self._connection, self._channel
        try:
            answer = channel.feed(data)
        except Failure as failure:
            reply = connection.reply
            if channel.unprocessed and reply and connection.reused and not reply.retried:
                # The server was closing an idle connection as the call set out. The pool sends it again.
                connection.not_taken, reply.received = True, 0
                raise Failure(failures.CONNECTION_RESET, failure.message) from None
            raise
        if answer:
            connection.write(channel.outgoing())
            if connection.reply is None and not channel.reusable:
                connection.close()
        return channel.match if channel.after_token else None

    def hung_up(self) -> None:
        if self._channel.goaway:
            raise Failure(failures.STREAM_CUT, f"The server hung up in mid-call: {self._channel.goaway}")

    def release(self) -> bool:
        self._channel.finish()
        self._connection.write(self._channel.outgoing())
        return self._channel.reusable
