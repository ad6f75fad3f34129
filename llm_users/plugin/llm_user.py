"""The base of the User classes."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeGuard
from weakref import WeakValueDictionary

import gevent
from gevent.lock import Semaphore
from locust import User
from locust.env import Environment

from llm_users.clients.net.poller import poller
from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from llm_users.plugin.user_client import UserClient
from llm_users.plugin.worker.arrivals import Arrival
from llm_users.plugin.worker.control import WORKERS
from llm_users.plugin.worker.user_tracker import UserTracker

_LOCKS: WeakValueDictionary[int, Semaphore] = WeakValueDictionary()
"""A lock for each workload's iterator, by id. Users may share a generator, which is not reentrant."""


class LLMUser(User):
    """A user of any API: `target.api`, else the server's. With no task of its own, it runs the workload."""

    abstract = True
    client: UserClient

    workload: Iterable[Request] | Callable[..., Iterable[Request]] | None = None
    """Requests to send in place of the config's: an iterable, or a method that gives one.

    Each user goes through it once, and the run ends early if all have.
    """

    _apis: ClassVar[tuple[str, ...]] = ()
    """The values of `target.api` that the class speaks, the default first. Empty for all."""
    _declares_tasks: ClassVar[bool] = False

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self.client = UserClient(self)
        self._user_tracker = WORKERS[environment].user_tracker if environment in WORKERS else UserTracker()
        self._requests: Iterator[Request] | None = None
        self._iterating = Semaphore()
        self._stopped_by_locust = False
        # Set on the instance: subclasses inherit a class's tasks, so it would run beside their own.
        self.tasks = self.tasks if self._has_tasks() else [_run_workload]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._declares_tasks = bool(cls.tasks)

    def start(self, group: Any) -> Any:
        poller().catch_up()  # Read waiting tokens, as Locust starts hundreds of users without yielding.
        self._user_tracker.started(self)
        greenlet = super().start(group)
        greenlet.rawlink(lambda _: self._user_tracker.ended(self, by_itself=not self._stopped_by_locust))
        return greenlet

    def stop(self, force: bool = False) -> Any:
        self._stopped_by_locust |= gevent.getcurrent() is not self.greenlet
        return super().stop(force)

    @classmethod
    def _has_tasks(cls) -> bool:
        """Whether the class defines tasks, even if `--tags` has filtered them all out."""
        return cls._declares_tasks or bool(cls.tasks)

    @property
    def _runs_workload(self) -> bool:
        """Whether it sends the config's workload, and nothing of its own."""
        return self.workload is None and not self._has_tasks()

    def _send_next(self) -> bool:
        """Send the next request of the user's own workload. False if there is none."""
        if self._requests is None:
            with self._iterating:
                if self._requests is None:
                    assert self.workload is not None
                    self._requests = iter(self.workload() if callable(self.workload) else self.workload)
                    self._iterating = _LOCKS.setdefault(id(self._requests), self._iterating)
        with self._iterating:
            request = next(self._requests, None)
        if request is None:
            self._user_tracker.finished(self)
            return False
        if not isinstance(request, Request):
            self._requests, self._iterating = iter(()), Semaphore()
            raise TypeError(
                f"{type(self).__name__}.workload must give llm_users.Request, not {request!r:.80}"
            )
        self.client._send(request)
        return True

    def _set_up_for_arrivals(self) -> None:
        self._user_tracker.started(self)
        self.client._pacer.set_up_for_arrivals()

    def _arrive(self, arrival: Arrival) -> None:
        """Serve one arrival of an open loop."""
        if self._runs_workload:
            self.client._pacer.play_arrival(arrival)
        elif self._has_tasks():
            task: Any = random.choice(self.tasks)
            self.client._pacer.serve(arrival, lambda: task(self))
        else:
            self.client._pacer.serve(arrival, self._send_next)


def is_llm_user(user_class: Any) -> TypeGuard[type[LLMUser]]:
    return issubclass(user_class, LLMUser)


def _run_workload(user: LLMUser) -> None:
    if user.environment not in WORKERS:
        raise InputError("a workload needs a run. Start it with `locust` or `llm-users run`, or add a task.")
    if user.workload is None:
        user.client._pacer.play_next()
    elif not user._send_next():
        user.client._pacer.sender.pause(None)
