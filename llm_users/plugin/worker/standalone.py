"""Sending where Locust is used as a library or with `run_single_user`, and there is no run to join."""

import time
from collections.abc import Callable
from functools import cache

import gevent
from locust import User

from llm_users.clients import Client, check_server
from llm_users.clients.detect import detect_api
from llm_users.config import load_config
from llm_users.datatypes.record import Flow, Record
from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from llm_users.plugin.worker.caught import CaughtReply
from llm_users.plugin.worker.stats import log_tokens, publish, token_listener


@cache
def _client(url: str, api: str | None) -> Client:
    settings = {"target.url": url, "target.api": api}
    target = load_config(None, settings, detect=lambda _, target: detect_api(target)).target
    return Client(target, check_server(target, lambda _: None), None)


class Standalone:
    def __init__(self, user: User) -> None:
        self._user = user

    def send(self, request: Request, caught: CaughtReply | None) -> Record:
        user = self._user
        if request.target:
            raise InputError(
                "client.to() needs a config's `targets`. Run this with `locust` or `llm-users run`."
            )
        if not (url := user.environment.host or user.host):
            raise InputError(f"{type(user).__name__} has no server. Set its `host`, or run it with `locust`.")
        client = _client(url, next(iter(getattr(user, "_apis", ())), None))
        # A greenlet of its own, as the client would catch the exception with which Locust stops this user.
        sending = gevent.spawn(client.send, request, None, token_listener(request))

        def count() -> None:
            if isinstance(sending.value, Record):
                publish(user.environment, sending.value, user.context())
                log_tokens(user.environment, [sending.value])

        try:
            record: Record = sending.get()
        except BaseException:
            sending.kill()
            count()
            raise
        if caught:
            caught._hold(record, count)
        else:
            count()
        return record

    def begin_flow(self, name: str) -> tuple[Flow, float, Callable[[Flow], None]]:
        return Flow(name=name, status="ok", start=time.time(), flow_ms=0), time.monotonic(), lambda _: None
