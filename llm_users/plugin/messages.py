"""What master and workers say to each other, over Locust's own link. None of it is secret.

A single process is its own master and worker, and talks to itself in the same way.
"""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
from locust.runners import Runner

from llm_users.clients import ServerInfo
from llm_users.plugin.timetable import Timetable
from llm_users.workload import Job

TO_WORKER = "llm_users.to_worker"
TO_MASTER = "llm_users.to_master"
# These two never change, so that any two versions can find out that they differ.
VERSION_KEY = "llm_users.version"
REFUSAL = "llm_users.refusal"


class Message(msgspec.Struct, tag=True):
    pass


class Setup(msgspec.Struct):
    """What one User class sends to."""

    config: dict[str, Any]
    server: ServerInfo
    ca_text: str | None


class Prepare(Message):
    worker: str
    setups: dict[str, Setup]
    tokenizer: bytes | None
    """None within one process, which has loaded it already."""
    workers: int


class Ping(Message):
    sent: float


class Pong(Message):
    """The master's time. With no `sent`, it only shows that the master lives."""

    now: float
    sent: float | None = None


class Ready(Message):
    problem: str | None = None
    warnings: list[str] = []


class Deal(Message):
    """Jobs with a time are sent at that time. The others wait in the worker's stock for a user."""

    jobs: list[Job]


class Drain(Message):
    """Give open requests `seconds`, cut off the rest, and answer with `Report.drained`."""

    seconds: float
    number: int


class Reset(Message):
    """The web UI's Reset button was pressed."""


class Report(Message, kw_only=True):
    """Each request of a dealt job is either `settled`, by a record in this report, or `refunded`."""

    records: bytes = b""
    settled: int = 0
    refunded: int = 0
    in_flight: int = 0
    received: int = 0
    """Jobs that have gone into the stock so far."""
    stock: int = 0
    waiting: int = 0
    """Users that have no job."""
    takers: int = 0
    """Users that take jobs from the stock."""
    finished_users: int = 0
    """Users whose own workload has run out."""
    stalled: float = 0.0
    """Seconds in which it could not send: frozen, out of jobs, or without word from the master."""
    cpu: float = 0.0
    clock: Literal["kernel", "process"] = "kernel"
    started: bool = False
    """Locust's `test_start` has run on it, and in an open loop `on_start` too."""
    leaving: bool = False
    drained: int = 0
    last: bool = False


ToWorker = Prepare | Pong | Timetable | Deal | Drain | Reset
ToMaster = Ping | Ready | Report


def send(runner: Runner, channel: str, run: int, message: ToWorker | ToMaster, to: str | None = None) -> None:
    runner.send_message(channel, msgspec.msgpack.encode((run, message)), client_id=to)


def listen(runner: Runner, channel: str, handler: Callable[[str, int, Any], None]) -> None:
    """Call `handler(sender, run, message)`, which must not block, for each message."""
    decode = msgspec.msgpack.Decoder(
        tuple[int, ToWorker] if channel == TO_WORKER else tuple[int, ToMaster]
    ).decode
    runner.register_message(channel, lambda msg, **_: handler(msg.node_id, *decode(msg.data)))
