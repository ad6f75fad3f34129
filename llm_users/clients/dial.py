"""Opens a socket to a server: name look-up, connection, proxy tunnel and TLS handshake."""

import _socket
import errno
import ipaddress
import os
import time
from typing import Any

import gevent
import gevent.socket
from gevent.lock import Semaphore

from llm_users.clients import failures
from llm_users.clients.clock import ask_for_timestamps
from llm_users.clients.failures import Failure, os_failure
from llm_users.clients.per_loop import handshake_threads
from llm_users.clients.route import Route

_NAME_LIFE = 10.0
_NEXT_ADDRESS_AFTER = 3.0
_TUNNEL_HEAD_BYTES = 64 * 1024
_UNDER_WAY = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


class Tls:
    """TLS in memory, so that the socket stays ours to read with timestamps."""

    __slots__ = ("_errors", "_incoming", "_outgoing", "_ssl", "ended")

    def __init__(self, route: Route) -> None:
        import ssl

        assert route.context is not None
        self._errors = ssl
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = route.context.wrap_bio(self._incoming, self._outgoing, server_hostname=route.address.host)
        self.ended = False

    def shake_hands(self, sock: _socket.socket, url: str) -> None:
        while isinstance(error := handshake_threads().apply(self._step), self._errors.SSLWantReadError):
            _send(sock, self._outgoing.read())
            if not (data := _receive(sock)):
                raise Failure(failures.TLS_ERROR, f"{url} hung up during the TLS handshake")
            self._incoming.write(data)
        if isinstance(error, self._errors.SSLCertVerificationError):
            raise Failure(
                failures.TLS_ERROR,
                f"The certificate of {url} was refused: {error.verify_message}. Name its CA in "
                "target.ca_file, or set target.verify_tls: false.",
            )
        if error is not None:
            raise _tls_failure(error.reason)
        _send(sock, self._outgoing.read())

    def _step(self) -> Exception | None:
        try:
            self._ssl.do_handshake()
        except self._errors.SSLError as error:
            return error.with_traceback(None)
        return None

    def encrypt(self, data: bytes) -> bytes:
        self._ssl.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        incoming = self._incoming
        incoming.write(data)
        plain = b""
        try:
            # A read gives one whole record. Asking until it raises would cost more than the decryption.
            while incoming.pending:
                piece = self._ssl.read(16384)
                if not piece:
                    self.ended = True
                    break
                plain += piece
        except self._errors.SSLWantReadError:
            pass
        except self._errors.SSLError as error:
            raise _tls_failure(error.reason) from None
        return plain


def _tls_failure(reason: str | None) -> Failure:
    words = (reason or "unknown error").lower().replace("_", " ")
    if "alert" in words and any(clue in words for clue in ("certificate", "unknown ca", "handshake")):
        words += ". The server may want a client certificate: see target.cert_file and target.key_file."
    elif any(clue in words for clue in ("version number", "record layer", "packet length")):
        words += ". The server may not speak TLS on this port: try the URL without the s."
    return Failure(failures.TLS_ERROR, f"TLS failed: {words}")


class Dialer:
    """Opens connections along one route. Each call blocks only its own greenlet."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._first_hop = route.proxy.address if route.proxy else route.address
        self._places: list[tuple[int, Any]] = []
        self._expires = 0.0
        self._looking_up = Semaphore()

    def dial(self) -> tuple[_socket.socket, Tls | None]:
        route = self.route
        place = f"the proxy {self._first_hop.origin} ({route.proxy.variable})" if route.proxy else None
        try:
            sock = self._connect()
            try:
                if route.tunnel:
                    self._tunnel(sock)
                tls = Tls(route) if route.context else None
                if tls:
                    tls.shake_hands(sock, route.address.origin)
            except BaseException:
                sock.close()
                raise
        except OSError as error:
            doing = f"Cannot connect to {place or route.address.url}"
            raise os_failure(error, failures.CONNECT_FAILED, doing) from None
        return sock, tls

    def _look_up(self) -> list[tuple[int, Any]]:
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

    def _resolve(self, host: str, port: int) -> list[tuple[int, Any]]:
        def ask() -> list[tuple[int, Any]] | OSError:
            try:
                return [(row[0], row[4]) for row in _socket.getaddrinfo(host, port, 0, _socket.SOCK_STREAM)]
            except OSError as error:
                return error

        found: list[tuple[int, Any]] | OSError = gevent.get_hub().threadpool.apply(ask)
        if not isinstance(found, OSError):
            return sorted(found, key=lambda place: place not in self._places[:1])
        if not self._places:
            _socket.socket().close()  # With no file to spare, the resolver blames the name.
            raise found
        return self._places

    def _connect(self) -> _socket.socket:
        places = self._look_up()
        errors: list[OSError] = []
        for place in places:
            try:
                sock = _connect_to(*place, None if place is places[-1] else _NEXT_ADDRESS_AFTER)
            except OSError as error:
                errors.append(error)
            else:
                if errors:
                    self._places = [place, *(other for other in places if other is not place)]
                return sock
        raise next((error for error in errors if error.errno != errno.ENETUNREACH), errors[0])

    def _tunnel(self, sock: _socket.socket) -> None:
        proxy, place = self.route.proxy, self.route.address.host_port
        assert proxy is not None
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
