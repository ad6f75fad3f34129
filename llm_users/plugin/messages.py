"""What master and workers say to each other. Times are on the master's clock."""

from typing import Literal

import msgspec

from llm_users.clients import ServerInfo
from llm_users.datatypes.record import Flow, Record
from llm_users.datatypes.untyped import UserData
from llm_users.plugin.budget import Lease, Usage
from llm_users.plugin.schedule import Schedule
from llm_users.workload import Job
from llm_users.workload.corpus import Corpus
from llm_users.workload.prefixes import Fingerprint

LOCAL = "local"
"""The id and the name of the worker in a single process."""
MAIN_TARGET = ""
"""The name of `target`, beside those in `targets`."""

# Never rename these two: master and worker use them to detect a version mismatch.
VERSION_KEY = "llm_users.version"
REFUSAL = "llm_users.refusal"


class Message(msgspec.Struct, tag=True):
    pass


class Setup(msgspec.Struct):
    """The config and the servers of one User class."""

    config: UserData
    servers: dict[str, ServerInfo]
    """By the name of the target, like `ca_texts`."""
    ca_texts: dict[str, str]
    corpora: dict[str, Corpus] = {}
    """By their paths. All classes have the same, so only the first one's setup carries them."""


class Prepare(Message):
    worker: str
    setups: dict[str, Setup]
    tokenizer: bytes | None
    """The packed tokenizer. None in a single process, which has loaded it already."""
    workers: int
    place: int
    """Its number among them, from 0. It keeps them from starting their users in lockstep."""


class Ping(Message):
    sent: float


class Pong(Message):
    now: float
    sent: float


class Ready(Message):
    problem: str | None = None
    warnings: list[str] = []
    reader: str | None = None
    problem_key: str = ""
    """The config's key that `problem` is about."""


class Deal(Message):
    """Jobs with a time start at that time. The others wait in the worker's queue for a user."""

    jobs: list[Job]


class TenantShare(Message):
    """A worker's users of each tenant, each as its place among all the tenant's, from 0 to 1."""

    places: dict[str, list[float]]


class Drain(Message):
    """Cut off the requests that are still open at `until`, and answer with `Report.drained`."""

    until: float
    number: int


class Reset(Message):
    """The web UI's Reset button was pressed."""


class Jobs(msgspec.Struct):
    """A worker's progress with the jobs that it was dealt."""

    taken: int = 0
    """Jobs that have left its queue so far."""
    takers: int = 0
    """Users that take jobs from the queue."""
    waiting: int = 0
    """How many of those users are waiting on an empty queue."""
    arrived: int = 0
    """Timed jobs that have sent their first request so far, or were given up."""
    received: int = 0
    """Timed jobs that have reached it so far."""
    running: int = 0
    """Timed jobs of the main load that have not ended."""


class Users(msgspec.Struct):
    """A worker's LLM users. In an open loop, each class counts as one."""

    active: int = 0
    done: int = 0
    """Users that ran out of workload, stopped by themselves, or whose tasks always raise."""
    stopped: list[float] = []
    """The time at which each user that stopped by itself did so."""
    error: str | None = None
    """The exception of a user whose tasks always raise."""
    held: list[tuple[str | None, str, int]] = []
    """The users that wait because the server has turned them away: the tenant, the failure and the count."""
    of_tenants: dict[str, int] = {}
    """They are not among `active`."""


class Batch(msgspec.Struct):
    """The requests and flows that have ended since the last report."""

    records: list[Record] = []
    fingerprints: list[Fingerprint | None] = []
    """One for each record, like `targets`."""
    targets: list[str | None] = []
    flows: list[Flow] = []
    texts: list[bytes] = []


class Measuring(Message):
    """The warm-up is over. Sent before any of Locust's stats from the measured time."""

    since: float


class Failed(Message):
    """The worker cannot go on."""

    problem: str


class Report(Message, kw_only=True):
    time: float = 0.0
    batch: Batch = msgspec.field(default_factory=Batch)
    failed_in_flows: dict[str, int] = {}
    """Plain Locust requests that have failed inside flows so far, by type and name."""
    raised: bool = False
    """A listener or a greenlet has raised."""
    in_flight: int = 0
    tokens: float = 0.0
    """Output tokens that have arrived since the last report, including those of open requests."""
    latest_output: float = 0.0
    oldest_open: float | None = None
    """When the oldest open request started."""
    usage: Usage = msgspec.field(default_factory=Usage)
    jobs: Jobs = msgspec.field(default_factory=Jobs)
    tenant_jobs: dict[str, Jobs] = {}
    """The queue of each tenant that has users."""
    users: Users = msgspec.field(default_factory=Users)
    stalled: float = 0.0
    """Seconds up to `time` in which it could not send: frozen, out of jobs, or without a lease."""
    cpu: float = 0.0
    cpu_wait: float = 0.0
    clock: Literal["kernel", "process"] = "kernel"
    started: bool = False
    """Locust's `test_start` has run on it, and in an open loop `on_start` too."""
    leaving: bool = False
    drained: int = 0
    last: bool = False


ToWorker = Prepare | Pong | Schedule | Lease | Deal | TenantShare | Drain | Reset
ToMaster = Ping | Ready | Measuring | Failed | Report
