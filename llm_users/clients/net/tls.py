"""TLS settings, the handshake, and encryption."""

from collections.abc import Callable
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING, Any

from gevent.monkey import get_original
from gevent.threadpool import ThreadPool

from llm_users.clients import failures
from llm_users.clients.failures import Failure
from llm_users.clients.net.address import Address
from llm_users.config import Target
from llm_users.errors import Fix, InputError

if TYPE_CHECKING:
    import ssl

_thread: Any = get_original("_thread", "_local")()


class Tls:
    """TLS in memory, so that the socket stays ours to read with timestamps."""

    __slots__ = ("_errors", "_incoming", "_origin", "_outgoing", "_ssl", "ended", "queued")

    def __init__(self, context: "ssl.SSLContext", address: Address) -> None:
        import ssl

        self._errors, self._origin = ssl, address.origin
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_hostname=address.host)
        self.ended = False
        self.queued = 0.0
        """The seconds for which the handshake waited behind others of ours."""

    def shake_hands(self, send: Callable[[bytes], None], receive: Callable[[], bytes]) -> None:
        while isinstance(error := self._step_off_loop(), self._errors.SSLWantReadError):
            send(self._outgoing.read())
            if not (data := receive()):
                raise Failure(failures.TLS_ERROR, f"{self._origin} hung up during the TLS handshake")
            self._incoming.write(data)
        if isinstance(error, self._errors.SSLCertVerificationError):
            raise Failure(
                failures.TLS_ERROR,
                f"The certificate of {self._origin} was refused: {error.verify_message}.",
                Fix.TRUST_CA,
            )
        if error is not None:
            raise _tls_failure(error.reason)
        send(self._outgoing.read())

    def _step_off_loop(self) -> "ssl.SSLError | None":
        error: ssl.SSLError | None = _handshake_threads().apply(self._step, (monotonic(),))
        return error

    def _step(self, asked: float) -> Exception | None:
        self.queued += monotonic() - asked
        try:
            self._ssl.do_handshake()
        except self._errors.SSLError as error:
            return error.with_traceback(None)
        return None

    def encrypt(self, data: bytes | memoryview) -> bytes:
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
    """`reason` is OpenSSL's name for the error, such as WRONG_VERSION_NUMBER."""
    code = reason or "UNKNOWN_ERROR"
    words = code.lower().replace("_", " ")
    if "ALERT" in code and any(part in code for part in ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE")):
        words += ". The server may want a client certificate: see target.cert_file and target.key_file."
    elif any(part in code for part in ("VERSION_NUMBER", "RECORD_LAYER", "PACKET_LENGTH")):
        words += ". The server may not speak TLS on this port: try the URL without the s."
    return Failure(failures.TLS_ERROR, f"TLS failed: {words}")


def _handshake_threads() -> Any:
    """A handshake takes milliseconds, so a burst of them on the loop would hold up every token."""
    if not hasattr(_thread, "pool"):
        _thread.pool = ThreadPool(1, idle_task_timeout=5)
    return _thread.pool


def tls_context(target: Target, address: Address) -> "ssl.SSLContext | None":
    """Raises InputError for a bad file."""
    if not address.tls:
        return None
    protocol = "h2" if address.grpc else "http/1.1"
    return _context(target.ca_file, target.verify_tls, target.cert_file, target.key_file, protocol)


@lru_cache(maxsize=8)
def _context(
    ca_file: str | None, verify: bool, cert_file: str | None, key_file: str | None, protocol: str
) -> "ssl.SSLContext":
    import ssl  # Not before it is needed: Locust must be able to patch it first.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols([protocol])
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise InputError(
                f"Cannot read target.ca_file {ca_file}: {error.strerror}. It must hold PEM certificates."
            ) from None
    else:
        context.load_default_certs()
        if not context.cert_store_stats()["x509_ca"]:
            import certifi

            context.load_verify_locations(certifi.where())
    if cert_file:
        try:
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise InputError(
                f"Cannot use target.cert_file {cert_file}: {error.strerror}. It needs a PEM certificate, "
                "and its unencrypted key there or in target.key_file."
            ) from None
    return context
