"""The ways to reach Triton. Each is a module, imported only when it is used."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, cast

from llm_users.clients import failures
from llm_users.clients.api import Transport
from llm_users.clients.checks import CHECK_TIMEOUT, target_address
from llm_users.clients.failures import Failure
from llm_users.clients.reply import Reply
from llm_users.clients.route import Address
from llm_users.clients.triton.backends import Inference
from llm_users.config import Target
from llm_users.request import Request

Plan = Callable[[Request, Reply], Inference]


class Wire(Protocol):
    """The questions raise Failure, and answer in the shapes of Triton's HTTP API."""

    def transport(self, target: Target, plan: Plan) -> Transport: ...

    def is_ready(self, target: Target, model: str | None) -> bool:
        """Whether the model is ready, or with None the server."""

    def config(self, target: Target, model: str) -> Any: ...

    def index(self, target: Target) -> Any:
        """The models of the repository, each with its name and state."""


def wire(target: Target) -> Wire:
    module = "over_grpc" if target_address(target).grpc else "over_http"
    return cast(Wire, import_module(f"{__package__}.{module}"))


def base_address(target: Target) -> Address:
    """The target's address with any prefix, but without Triton's own route if that was pasted too."""
    address = target_address(target)
    return address._replace(path=re.sub(r"/v2(/models(/[^/]+(/\w+)?)?)?$", "", address.path))


def run_once(transport: Transport, reply: Reply) -> None:
    """Make the transport's one call, and close it. Any failure is left in the reply."""
    try:
        transport.run(Request(), reply)
    except Failure as failure:
        reply.fail(failure)
    finally:
        transport.close()


def ask_once(target: Target, transport: Transport) -> None:
    """`run_once` for a question before a run. Raises Failure."""
    reply = Reply(timeout=min(CHECK_TIMEOUT, target.timeout))
    run_once(transport, reply)
    if reply.failure is not None and reply.failure.name == failures.TIMEOUT:
        name = failures.CONNECT_FAILED if reply.sent is None else failures.TIMEOUT
        raise Failure(name, f"No answer from {target_address(target).url} in {reply.timeout:g} s")
    if reply.failure is not None:
        raise reply.failure
