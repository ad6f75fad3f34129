"""The User classes."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import locust
from gevent.lock import Semaphore
from locust import User
from locust.env import Environment

from llm_users.errors import InputError
from llm_users.plugin import hooks
from llm_users.plugin.user_client import UserClient
from llm_users.plugin.worker import WORKERS
from llm_users.request import Request
from llm_users.workload import Job

_ITERATING = Semaphore()
"""Users may share one generator, which Python refuses to enter twice."""


class LLMUser(User):
    """A user of whichever API `target.api` names. With no task of its own, it runs the workload."""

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
        self._requests: Iterator[Request] | None = None
        self._finished = False
        # Locust hands tasks down to subclasses, so on the class this would run beside theirs.
        self.tasks = self.tasks if self._has_tasks() else [_run_workload]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._declares_tasks = bool(cls.tasks)

    @classmethod
    def _has_tasks(cls) -> bool:
        """Also where `--tags` has left none of them, which must not set the workload going."""
        return cls._declares_tasks or bool(cls.tasks)

    def _next_request(self) -> Request | None:
        with _ITERATING:
            if self._requests is None:
                assert self.workload is not None
                self._requests = iter(self.workload() if callable(self.workload) else self.workload)
            request = next(self._requests, None)
        if request is None and not self._finished:
            self._finished = True
            self.client._retire()
        if not isinstance(request, Request | None):
            self._requests = iter(())
            raise TypeError(
                f"{type(self).__name__}.workload must give llm_users.Request, not {request!r:.80}"
            )
        return request

    def _arrive(self, job: Job, due: float) -> None:
        """Serve one arrival of an open loop. Its first request leaves at `due`."""
        if self._has_tasks():
            task: Any = random.choice(self.tasks)
            self.client._serve_arrival(job, due, lambda: task(self))
        elif self.workload is not None:
            self.client._serve_arrival(job, due, self._send_next)
        else:
            self.client._run_job(job, due)

    def _send_next(self) -> bool:
        request = self._next_request()
        if request:
            self.client._send(request)
        return request is not None


def _run_workload(user: LLMUser) -> None:
    if user.environment not in WORKERS:
        raise InputError("a workload needs a run. Start it with `locust` or `llm-users run`, or add a task.")
    if user.workload is None:
        user.client._run_job()
    elif not user._send_next():
        user.client._station.rest(None)


class TGIUser(LLMUser):
    """Text Generation Inference, on its native routes."""

    abstract = True
    _apis = ("tgi",)


class OpenAIUser(LLMUser):
    """Any OpenAI-compatible server: chat, or completions where `target.api` says so."""

    abstract = True
    _apis = ("openai-chat", "openai-completions")


class TritonHFUser(LLMUser):
    """NeMo's Hugging Face model on Triton, which does not stream."""

    abstract = True
    _apis = ("triton-hf",)


class TritonStreamUser(LLMUser):
    """Triton's vLLM backend, or its TensorRT-LLM backend where `target.api` says so."""

    abstract = True
    _apis = ("triton-vllm", "triton-trtllm")


locust.events.init_command_line_parser.add_listener(hooks.add_options)
locust.events.init.add_listener(hooks.attach)
