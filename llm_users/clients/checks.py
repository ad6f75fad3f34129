"""Looking at a server without generating anything: before a run, and for its metrics during one."""

import json
import time
from collections.abc import Callable
from typing import Any

import gevent

from llm_users.clients import failures
from llm_users.clients.api import Progress, ServerInfo, Transport, load_api
from llm_users.clients.failures import Failure, error_words
from llm_users.clients.http1 import Call, Headers, http_pool
from llm_users.clients.reply import Reply
from llm_users.clients.route import Address, find_proxy, parse_address
from llm_users.config import Target
from llm_users.config.secrets import credentials
from llm_users.errors import InputError
from llm_users.request import Request
from llm_users.text import one_line

CHECK_TIMEOUT = 10.0
_SILENCE = (failures.TIMEOUT, failures.CONNECTION_RESET, failures.STREAM_CUT)


def target_address(target: Target) -> Address:
    """The target's URL, with any ${NAME} in its query filled in."""
    address = parse_address(target.url)
    return (
        address._replace(query=f"?{credentials(target).query}".replace(" ", "%20"))
        if address.query
        else address
    )


def scrubber(target: Target) -> Callable[[str], str]:
    """Takes the target's secrets, and the proxy's, out of a text."""
    scrub, proxy = credentials(target).scrub, find_proxy(target_address(target))

    def scrub_all(text: str) -> str:
        for secret in proxy.secrets if proxy else ():
            text = text.replace(secret, "***")
        return scrub(text)

    return scrub_all


def check_server(target: Target, progress: Progress = lambda _: None) -> ServerInfo:
    """Wait until the server is ready, and learn its model and limits. Raises InputError."""
    scrub, address = scrubber(target), target_address(target)

    def clean(text: str) -> str:
        return one_line(scrub(text), 1000)

    try:
        server = load_api(target.api).check(target, lambda text: progress(clean(text)))
    except Failure as failure:
        advice = " Check target.url, and that the server is running."
        plain = failure.name in (failures.CONNECT_FAILED, failures.BAD_REPLY, *_SILENCE)
        raise InputError(clean(failure.message.rstrip(".") + "." + advice * plain)) from None
    except InputError as error:
        raise InputError(clean(str(error))) from None
    if proxy := find_proxy(address):
        server.warnings.append(
            f"Requests go through the proxy {proxy.address.origin} ({proxy.variable}), and its delays are in "
            f"every figure. To go direct, add {address.host} to NO_PROXY."
        )
    if address.tls and not target.verify_tls:
        server.notes.append("The server's certificate is not checked (target.verify_tls is false).")
    if target.metrics_url is not None:
        server.metrics_url = target.metrics_url or None
    server.notes, server.warnings = list(map(clean, server.notes)), list(map(clean, server.warnings))
    return server


def fetch(target: Target, url: str, timeout: float) -> tuple[int, bytes]:
    """GET `url` with the target's TLS settings. Credentials go to the target's own host alone."""
    try:
        return get(target, parse_address(url), timeout)
    except Failure as failure:
        raise InputError(one_line(scrubber(target)(failure.message))) from None


class _Page:
    """A parser that keeps what it is given."""

    status, body = 200, b""

    def event(self, data: bytes) -> None:
        raise NotImplementedError("the reply to a GET is read whole")

    def end(self) -> None:
        raise NotImplementedError("the reply to a GET is read whole")

    def document(self, body: bytes, headers: Headers) -> None:
        self.body = body

    def keep(self, status: int, body: bytes) -> None:
        self.status, self.body = status, body


def get(target: Target, address: Address, timeout: float = CHECK_TIMEOUT) -> tuple[int, bytes]:
    """Like `fetch`, but raises Failure."""
    own, page = target_address(target), _Page()
    trusted = address.host == own.host and (address.tls or not own.tls)
    call = Call(address.path, None, page, on_status=page.keep)
    ask_once(target, http_pool(target, address, lambda *_: call, anonymous=not trusted), timeout, address.url)
    return page.status, page.body


def run_once(transport: Transport, reply: Reply) -> None:
    """Make the transport's one call, and close it. Any failure is left in the reply."""
    try:
        transport.run(Request(), reply)
    except Failure as failure:
        reply.fail(failure)
    finally:
        transport.close()


def ask_once(target: Target, transport: Transport, timeout: float | None = None, url: str = "") -> None:
    """`run_once` for a question that generates nothing. Raises Failure."""
    reply = Reply(timeout=timeout or min(CHECK_TIMEOUT, target.timeout))
    run_once(transport, reply)
    if reply.failure is not None and reply.failure.name == failures.TIMEOUT:
        name = failures.CONNECT_FAILED if reply.sent is None else failures.TIMEOUT
        raise Failure(name, f"No answer from {url or target_address(target).url} in {reply.timeout:g} s")
    if reply.failure is not None:
        raise reply.failure


def wait_until_ready(target: Target, progress: Progress, not_ready: Callable[[], str | None]) -> None:
    """Call `not_ready` until it gives no more reason to wait, for up to `target.ready_timeout`."""
    began, told, pause = time.monotonic(), -60.0, 0.1
    while (reason := not_ready()) is not None:
        waited = time.monotonic() - began
        if waited >= target.ready_timeout:
            raise InputError(
                f"{target_address(target).url} was not ready after {target.ready_timeout:g} s: {reason}. "
                "Look at the server's log, or raise target.ready_timeout."
            )
        if waited - told >= 5:
            told = waited
            progress(f"Waiting for the server ({waited:.0f} s of {target.ready_timeout:g}): {reason}")
        gevent.sleep(min(pause, target.ready_timeout - waited))
        pause = min(pause * 1.5, 2.0)


class Survey:
    """Asks an HTTP server for pages that it need not have."""

    def __init__(self, target: Target, address: Address, progress: Progress) -> None:
        self._target, self._address, self._progress = target, address, progress
        self._mute = False
        self._waking = (502, 503) if address.host.endswith(".huggingface.cloud") else (503,)

    def page(self, path: str, *, essential: bool = False, waits: bool = False) -> bytes | None:
        """The body, or None. `waits` waits out a 503; `essential` also makes 401 or no server an error."""
        address = self._address._replace(path=path)
        status, body = 0, b""

        def not_ready() -> str | None:
            nonlocal status, body
            try:
                status, body = get(self._target, address, min(CHECK_TIMEOUT, self._target.timeout))
            except Failure as failure:
                if status in self._waking:
                    return failure.message  # It may restart as it wakes.
                if essential and failure.name not in _SILENCE:
                    raise
                self._mute = failure.name == failures.TIMEOUT
            if (essential or waits) and status in self._waking:
                return f"status {status}, {one_line(scrubber(self._target)(error_words(body)), 120)}".strip(
                    ", "
                )
            return None

        if not self._mute:
            wait_until_ready(self._target, self._progress, not_ready)
        if essential and status == 401:
            raise InputError(key_refused(self._target, f"{address.url} answered 401", error_words(body)))
        if status == 407:
            raise InputError("The proxy answered 407. Put user:password@ in its URL, or use NO_PROXY.")
        return body if status == 200 else None

    def json(self, path: str, *, essential: bool = False) -> dict[str, Any]:
        """The page's JSON object, or an empty one."""
        try:
            found = json.loads(self.page(path, essential=essential) or b"{}")
        except (ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}

    def metrics_url(self, path: str) -> str | None:
        """The URL of `path`, if the user named none and Prometheus text is served there."""
        if self._target.metrics_url is not None:
            return None
        body = self.page(path) or b""
        known = (b"# TYPE ", b"# HELP ", b"tgi_", b"vllm:", b"sglang:", b"llamacpp:")
        found = any(line.startswith(known) for line in body[:65536].splitlines())
        return self._address.origin + path if found else None


def key_refused(target: Target, what: str, words: str) -> str:
    if target.api_key_env:
        fix = f"Check the key in ${target.api_key_env}."
    else:
        fix = "Put the key in an environment variable, and name that in target.api_key_env."
    reason = one_line(scrubber(target)(words)).rstrip(".")
    return f"{what}: {reason}. {fix}" if reason else f"{what}. {fix}"


def positive(value: Any) -> int | None:
    """A limit that a server states, if it makes sense."""
    return value if type(value) is int and value > 0 else None
