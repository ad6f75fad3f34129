"""gRPC on the fast transport: a connection for each open call, so that each has its own timestamps."""

from collections.abc import Callable

from llm_users import __version__
from llm_users.clients import failures
from llm_users.clients.connection import Connection
from llm_users.clients.failures import Failure
from llm_users.clients.grpc_wire import Call, Wire
from llm_users.clients.pool import Pool
from llm_users.clients.reply import Reply
from llm_users.clients.route import Address, Route
from llm_users.config import Target
from llm_users.config.secrets import credentials
from llm_users.request import Request

_NOT_IN_HTTP2 = ("host", "connection", "keep-alive", "proxy-connection", "upgrade", "te", "content-type")


def metadata(target: Target) -> dict[str, str]:
    """The target's headers and key, as gRPC takes them."""
    headers = {name.lower(): value for name, value in credentials(target).headers.items()}
    return {name: value for name, value in headers.items() if name not in _NOT_IN_HTTP2}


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
    }
    headers = [(name.encode(), value.encode()) for name, value in (fields | metadata(target)).items()]
    return Pool(Route(target, address), lambda connection: _Session(connection, address, headers), call)


class _Session:
    __slots__ = ("_connection", "_headers", "_prefix", "_wire")

    def __init__(self, connection: Connection, address: Address, headers: list[tuple[bytes, bytes]]) -> None:
        self._connection, self._prefix, self._headers = connection, address.path, headers
        self._wire = Wire()
        connection.write(self._wire.outgoing())

    def start(self, call: Call, reply: Reply) -> None:
        self._wire.start([(b":path", f"{self._prefix}{call.method}".encode()), *self._headers], call, reply)
        data = self._wire.outgoing()
        reply.mark_sent()  # Again: framing the request is our work, not the server's.
        self._connection.write(data)

    def feed(self, data: bytes) -> None:
        connection, wire = self._connection, self._wire
        try:
            answer = wire.feed(data)
        except Failure as failure:
            reply = connection.reply
            if wire.unprocessed and reply and connection.idle_since is not None and not reply.retried:
                # The server was closing an idle connection as the call set out. The pool sends it again.
                connection.unread, reply.received = True, 0
                raise Failure(failures.CONNECTION_RESET, failure.message) from None
            raise
        if answer:
            connection.write(wire.outgoing())
            if connection.reply is None and not wire.reusable:
                connection.close()

    def hung_up(self) -> None:
        if self._wire.goodbye:
            raise Failure(failures.STREAM_CUT, f"The server hung up in mid-call: {self._wire.goodbye}")

    def release(self) -> bool:
        self._wire.finish()
        self._connection.write(self._wire.outgoing())
        return self._wire.reusable
