"""Carries our messages over Locust's own link. In a single process they are not encoded."""

from collections.abc import Callable
from typing import Any

import msgspec
from locust.runners import LocalRunner, Runner

from llm_users.plugin.messages import ToMaster, ToWorker

_TO_WORKER = "llm_users.to_worker"
_TO_MASTER = "llm_users.to_master"


class Link:
    """`receive(sender, run, message)` must not block. `run` is the number of the message's run."""

    def __init__(self, runner: Runner, receive: Callable[[str, int, Any], None], *, master: bool) -> None:
        self._runner, self.local = runner, isinstance(runner, LocalRunner)
        inward, self._outward = (_TO_MASTER, _TO_WORKER) if master else (_TO_WORKER, _TO_MASTER)
        decode = msgspec.msgpack.Decoder(tuple[int, ToMaster] if master else tuple[int, ToWorker]).decode
        runner.register_message(
            inward, lambda msg, **_: receive(msg.node_id, *(msg.data if self.local else decode(msg.data)))
        )

    def send(self, run: int, message: ToWorker | ToMaster, to: str | None = None) -> None:
        data = (run, message) if self.local else msgspec.msgpack.encode((run, message))
        self._runner.send_message(self._outward, data, client_id=to)
