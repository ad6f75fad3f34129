"""Opens a socket to a server: name look-up, connection, proxy tunnel and TLS handshake."""

import _socket
import errno
import ipaddress
import os
import time
from functools import partial
from typing import Any

import gevent
import gevent.socket
from gevent.lock import Semaphore

from llm_users.clients import failures
from llm_users.clients.failures import Failure, os_failure
from llm_users.clients.net.address import Address
from llm_users.clients.net.clock import ask_for_timestamps
from llm_users.clients.net.proxy import Proxy, find_proxy
from llm_users.clients.net.tls import Tls, tls_context
from llm_users.config import Target

Place = tuple[int, Any]
"""An address family, and an address of it."""

_NAME_LIFE = 10.0
_AVOID_FOR = 60.0
_NEXT_ADDRESS_AFTER = 3.0
_TUNNEL_HEAD_BYTES = 64 * 1024
_UNDER_WAY = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


class Dialer:
    """Opens connections to one server. Each call blocks only its own greenlet."""

    def __init__(self, target: Target, address: Address) -> None:
        """Raises InputError for a bad certificate file or proxy."""
        self._address, self._context = address, tls_context(target, address)
        self.proxy = find_proxy(address)
        self.tunnels = address.tls or address.grpc
        """Whether a proxy is asked for a tunnel. Else it is sent the requests."""
        self._first_hop = self.proxy.address if self.proxy else address
        self._places: list[Place] = []
        self._expires = 0.0
        self._looking_up = Semaphore()
        self._avoided: dict[Place, float] = {}
        self._family: int | None = None
        self._turn = os.getpid()  # Workers should not all begin with the same address.
        self.spreads = False
        """The name has several addresses, over which the connections are spread."""

    def dial(self) -> tuple[_socket.socket, Tls | None]:
        proxy = self.proxy
        try:
            sock = self._connect()
            try:
                if proxy and self.tunnels:
                    _tunnel(sock, proxy, self._address.host_port)
                tls = Tls(self._context, self._address) if self._context else None
                if tls:
                    tls.shake_hands(partial(_send, sock), partial(_receive, sock))
            except BaseException:
                sock.close()
                raise
        except OSError as error:
            place = f"the proxy {proxy.address.origin} ({proxy.variable})" if proxy else self._address.url
            raise os_failure(error, failures.CONNECT_FAILED, f"Cannot connect to {place}") from None
        return sock, tls

    def _look_up(self) -> list[Place]:
        with self._looking_up:
            if time.monotonic() >= self._expires:
                host, port = self._first_hop.host, self._first_hop.port
                try:
                    version = ipaddress.ip_address(host).version
                    self._places = [(_socket.AF_INET if version == 4 else _socket.AF_INET6, (host, port))]
                except ValueError:
                    self._places = self._resolve(host, port)
                self._expires = time.monotonic() + _NAME_LIFE
        return self._places

    def _resolve(self, host: str, port: int) -> list[Place]:
        def ask() -> list[Place] | OSError:
            try:
                return [(row[0], row[4]) for row in _socket.getaddrinfo(host, port, 0, _socket.SOCK_STREAM)]
            except OSError as error:
                return error

        found: list[Place] | OSError = gevent.get_hub().threadpool.apply(ask)
        if not isinstance(found, OSError):
            return list(dict.fromkeys(found))
        if not self._places:
            _socket.socket().close()  # Raises if out of files, which the resolver reports as a bad name.
            raise found
        return self._places

    def _in_turn(self, places: list[Place]) -> list[Place]:
        """The order to try addresses in. Only one family rotates, as IPv4 and IPv6 lead to the same hosts."""
        now = time.monotonic()
        usable = [place for place in places if self._avoided.get(place, 0) < now] or places
        family = self._family if any(place[0] == self._family for place in usable) else usable[0][0]
        equals = sorted(place for place in usable if place[0] == family)
        self._turn, self.spreads = self._turn + 1, len(equals) > 1
        first = self._turn % len(equals)
        return [*equals[first:], *equals[:first], *(place for place in places if place not in equals)]

    def _connect(self) -> _socket.socket:
        places = self._in_turn(self._look_up())
        errors: list[OSError] = []
        for place in places:
            try:
                sock = _connect_to(*place, None if place is places[-1] else _NEXT_ADDRESS_AFTER)
            except OSError as error:
                errors.append(error)
                self._avoided[place] = time.monotonic() + _AVOID_FOR
            else:
                self._family = place[0]
                self._avoided.pop(place, None)
                return sock
        raise next((error for error in errors if error.errno != errno.ENETUNREACH), errors[0])


def _tunnel(sock: _socket.socket, proxy: Proxy, place: str) -> None:
    _send(sock, f"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n{proxy.authorization}\r\n".encode())
    head = b""
    while not head.endswith((b"\r\n\r\n", b"\n\n")) and len(head) < _TUNNEL_HEAD_BYTES:
        # Byte by byte, as an HTTP/2 server's first frame may follow at once.
        if not (byte := _receive(sock, 1)):
            break
        head += byte
    answer = head.partition(b"\n")[0].decode(errors="replace").strip()
    if not answer.partition(" ")[2].startswith("2"):
        raise Failure(
            failures.PROXY_ERROR,
            f"The proxy {proxy.address.origin} ({proxy.variable}) refused a tunnel to {place}: "
            f"{answer or 'no answer'}",
        )


def _connect_to(family: int, place: Any, timeout: float | None) -> _socket.socket:
    sock = _socket.socket(family, _socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        ask_for_timestamps(sock)
        code = sock.connect_ex(place)
        if code in _UNDER_WAY:
            gevent.socket.wait_write(sock.fileno(), timeout)
            code = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
        if code == errno.EADDRNOTAVAIL and not _reachable(family, place):
            code = errno.ENETUNREACH
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _reachable(family: int, place: Any) -> bool:
    """Tells a machine with no address of this family from one that is out of ports. Sends nothing."""
    sock = _socket.socket(family, _socket.SOCK_DGRAM)
    try:
        return sock.connect_ex(place) == 0
    finally:
        sock.close()


def _send(sock: _socket.socket, data: bytes) -> None:
    while data:
        try:
            data = data[sock.send(data) :]
        except BlockingIOError:
            gevent.socket.wait_write(sock.fileno())


def _receive(sock: _socket.socket, size: int = 16384) -> bytes:
    while True:
        try:
            return sock.recv(size)
        except BlockingIOError:
            gevent.socket.wait_read(sock.fileno())
