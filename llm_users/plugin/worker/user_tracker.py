"""Tracks which of a process's LLM users can still send, so that a run ends when none can."""

from collections import Counter
from time import monotonic
from typing import Any

import gevent

from llm_users.errors import InputError
from llm_users.plugin.messages import Users
from llm_users.text.safe import one_line

_ERRORS_IN_A_ROW, _ERRORS_FOR = 10, 2.0
"""A user counts as broken once it has raised this often, over this many seconds, with no request sent."""
_PAUSE_AFTER_ERROR = 0.1
_MOST_ERRORS = 1000


class UserTracker:
    def __init__(self) -> None:
        self._alive: set[Any] = set()
        self._finished: set[Any] = set()
        self._stopped: list[float] = []
        self._failing: dict[Any, tuple[int, float, str]] = {}
        """For each user that has raised since its last request: how often, since when, and what."""
        self._errors: set[str] = set()
        self.held: dict[Any, tuple[str | None, str]] = {}
        """The users that wait because the server has turned them away, with their tenant and the failure."""
        self.error_is_repeat = False
        """Whether to hide the latest traceback: it was shown before, or it ends the run with a message."""

    def clear(self) -> None:
        for known in (self._alive, self._finished, self._stopped, self._failing, self._errors):
            known.clear()

    def started(self, user: Any) -> None:
        self._alive.add(user)
        self._stopped.clear()  # Whenever Locust spawns, it also replaces those that have stopped.

    def sent(self, user: Any) -> None:
        self._failing.pop(user, None)

    def finished(self, user: Any) -> None:
        """The user's own `workload` has run out."""
        self._finished.add(user)
        self._failing.pop(user, None)

    def ended(self, user: Any, by_itself: bool) -> None:
        if by_itself and user in self._alive:
            self._stopped.append(monotonic())
        self._alive.discard(user)
        self._finished.discard(user)
        self._failing.pop(user, None)

    def raised(self, user_instance: Any, exception: Exception) -> None:
        """Note a task's exception. `user_instance` is the user or its TaskSet, as in `user_error`."""
        user = user_instance if user_instance in self._alive else getattr(user_instance, "user", None)
        self.error_is_repeat = False
        if user not in self._alive:
            return
        text = one_line(f"{type(exception).__name__}: {exception}")
        count, since, _ = self._failing.get(user, (0, monotonic(), ""))
        self._failing[user] = count + 1, since, text
        if count >= _ERRORS_IN_A_ROW:
            gevent.sleep(_PAUSE_AFTER_ERROR)  # A task that fails at once would spin on the CPU.
        self.error_is_repeat = text in self._errors or isinstance(exception, InputError)
        if len(self._errors) < _MOST_ERRORS:
            self._errors.add(text)

    def report(self, epoch: float, also_held: Counter[tuple[str | None, str]]) -> Users:
        long_ago = monotonic() - _ERRORS_FOR
        errors = [
            text for n, since, text in self._failing.values() if n >= _ERRORS_IN_A_ROW and since < long_ago
        ]
        idle = len(self._finished) + len(errors)
        stopped = [round(time + epoch, 3) for time in self._stopped]
        active = max(len(self._alive) - idle, 0)
        held = [(*why, count) for why, count in (Counter(self.held.values()) + also_held).items()]
        return Users(active, idle + len(stopped), stopped, next(iter(errors), None), held)
