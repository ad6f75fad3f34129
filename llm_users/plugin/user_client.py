"""`self.client` of a user."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, overload

from locust import User

from llm_users.datatypes.record import Record
from llm_users.datatypes.request import DEFAULT_SCENARIO, Request
from llm_users.datatypes.untyped import WireObject
from llm_users.plugin.own_request import checked, plain_name
from llm_users.plugin.worker import flows
from llm_users.plugin.worker.caught import CaughtReply
from llm_users.plugin.worker.control import WORKERS
from llm_users.plugin.worker.pacer import Pacer
from llm_users.plugin.worker.standalone import Standalone

_Prompt = str | list[WireObject]


class TargetClient:
    """Sends to one target. Each call waits for the whole reply, and gives its `llm_users.Record`.

    A failure does not raise: it is counted, and named in the record's `error`. `name` names the rows in
    the stats, and `params` are laid over the target's. With `catch_response`, judge it in a `with` block.
    """

    def __init__(self, send: Callable[[Request, bool], Any], target: str | None) -> None:
        self._send_request, self._target = send, target

    @overload
    def generate(
        self, prompt: _Prompt, max_tokens: int | None = None, *, catch_response: Literal[True], **options: Any
    ) -> CaughtReply: ...
    @overload
    def generate(self, prompt: _Prompt, max_tokens: int | None = None, **options: Any) -> Record: ...
    def generate(
        self,
        prompt: _Prompt,
        max_tokens: int | None = None,
        *,
        name: str = DEFAULT_SCENARIO,
        model: str | None = None,
        tools: list[WireObject] | None = None,
        headers: dict[str, str] | None = None,
        catch_response: bool = False,
        **params: Any,
    ) -> Any:
        """Send a prompt or chat messages. `tools` are in OpenAI's chat form, whatever the API."""
        if not isinstance(prompt, str | list):
            raise TypeError(f"generate() takes a string or a list of messages, not {type(prompt).__name__}")
        text, messages = (prompt, None) if isinstance(prompt, str) else ("", prompt)
        request = Request(text, max_tokens, messages, name, model, params, tools=tools, headers=headers)
        return self._to_target(request, catch_response)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        name: str = DEFAULT_SCENARIO,
        model: str | None = None,
        headers: dict[str, str] | None = None,
        catch_response: bool = False,
        **params: Any,
    ) -> Any:
        """The record's `vectors` are the embeddings."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        request = Request(texts=texts, scenario=name, model=model, params=params, headers=headers)
        return self._to_target(request, catch_response)

    def rerank(
        self,
        query: str,
        documents: list[str],
        *,
        name: str = DEFAULT_SCENARIO,
        model: str | None = None,
        headers: dict[str, str] | None = None,
        catch_response: bool = False,
        **params: Any,
    ) -> Any:
        """The record's `scores` are in the order of the documents."""
        request = Request(query, texts=documents, scenario=name, model=model, params=params, headers=headers)
        return self._to_target(request, catch_response)

    def _to_target(self, request: Request, catch_response: bool) -> Any:
        if self._target:
            request.target = self._target
            request.scenario = self._target if request.scenario == DEFAULT_SCENARIO else request.scenario
        return self._send_request(request, catch_response)


class UserClient(TargetClient):
    def __init__(self, user: User) -> None:
        super().__init__(self._send, None)
        self._user = user

    def to(self, target: str) -> TargetClient:
        """The client of a server under `targets`. Its rows have the target's name, unless `name` is given."""
        return TargetClient(self._send, plain_name(target))

    @contextmanager
    def flow(self, name: str) -> Iterator[None]:
        """Time a block as a whole. It fails if any request inside it does, plain Locust requests too."""
        with flows.timed(self._user.environment, *self._sender.begin_flow(plain_name(name))):
            yield

    @cached_property
    def _pacer(self) -> Pacer:
        run = WORKERS[self._user.environment].current_run()
        return Pacer(self._user, run, run.endpoints[type(self._user).__name__])

    @property
    def _sender(self) -> Pacer | Standalone:
        return self._pacer if self._user.environment in WORKERS else Standalone(self._user)

    def _send(self, request: Request, catch_response: bool = False) -> Any:
        request, caught = checked(request), CaughtReply() if catch_response else None
        if request.conversation is None and (around := flows.around_caller()):
            request.conversation = around[0].conversation
        record = self._sender.send(request, caught)
        return caught or record
