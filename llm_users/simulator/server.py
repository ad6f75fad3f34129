"""Puts the simulator together: two ports, one engine, one thread."""

import gc
import ssl
import sys
from contextlib import ExitStack, suppress
from functools import partial

from llm_users.errors import InputError
from llm_users.simulator.engine import Engine
from llm_users.simulator.http import HttpSession
from llm_users.simulator.link import Link, Listener, Session
from llm_users.simulator.log import Log
from llm_users.simulator.loop import Loop
from llm_users.simulator.routes import Routes
from llm_users.simulator.settings import Settings


class Server:
    """Listens from the moment that it is made, and answers while `run` runs."""

    def __init__(self, settings: Settings) -> None:
        _raise_open_files_limit()
        self._loop = loop = Loop()
        with ExitStack() as stack:
            log = Log(settings.log, settings.log_prompts)
            stack.callback(log.close)
            self._engine = Engine(loop, settings, log)
            self._routes = Routes(self._engine)
            host = settings.host
            http = Listener(loop, host, settings.port, "--port", _tls(settings, "http/1.1"), self._speak_http)
            stack.callback(http.close)
            grpc = Listener(
                loop, host, settings.grpc_port, "--grpc-port", _tls(settings, "h2"), self._speak_grpc
            )
            stack.callback(grpc.close)
            stack.callback(self._engine.shut_down)
            self._cleanup = stack.pop_all()
        secure = "s" if settings.tls_cert else ""
        host = f"[{host}]" if ":" in host else host
        self.url = f"http{secure}://{host}:{http.port}"
        self.grpc_url = f"grpc{secure}://{host}:{grpc.port}"

    def run(self) -> None:
        # A collection stops every stream at once, so make them rare and small.
        gc.freeze()
        gc.set_threshold(20_000, 50, 100)
        with self._cleanup:
            self._loop.run()

    def stop(self) -> None:
        self._loop.stop()

    def _speak_http(self, link: Link) -> Session:
        return HttpSession(link, self._routes.handle)

    def _speak_grpc(self, link: Link) -> Session:
        from llm_users.simulator import http2, triton_grpc

        return http2.GrpcSession(link, partial(triton_grpc.handle, self._engine))


def _tls(settings: Settings, protocol: str) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise InputError(
            f"Cannot load the certificate {settings.tls_cert} and its key: {error.strerror}. "
            "--tls-cert and --tls-key take PEM files with no password."
        ) from None
    return context


def _raise_open_files_limit() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS calls the hard limit infinite, and then refuses that.
        wanted = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
