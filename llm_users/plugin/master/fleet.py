"""The workers that are connected to this process, from one run to the next, and the link to them."""

from collections.abc import Callable
from typing import Any

from locust.runners import Runner

from llm_users import __version__
from llm_users.plugin import locust_compat
from llm_users.plugin.link import Link
from llm_users.plugin.messages import LOCAL, REFUSAL, VERSION_KEY, Reset, ToMaster


class Fleet:
    """`on_refusal(worker, why)` is called for each worker of another version."""

    def __init__(self, runner: Runner, on_refusal: Callable[[str, str], None]) -> None:
        self._runner, self._on_refusal = runner, on_refusal
        self.link = Link(runner, self._receive, master=True)
        self.refused: set[str] = set()
        self._verified = {LOCAL}
        self.listeners: dict[int, Callable[[str, ToMaster], None]] = {}
        """The handler of each run's messages, by the run's number."""
        runner.environment.events.worker_report.add_listener(self._check_version)
        runner.environment.events.reset_stats.add_listener(self._reset)

    def connected(self) -> dict[str, str]:
        """The connected workers' names, by id."""
        return {LOCAL: LOCAL} if self.link.local else locust_compat.connected_workers(self._runner)

    def verified(self) -> dict[str, str]:
        """The connected workers that have reported the same version as ours."""
        return {each: name for each, name in self.connected().items() if each in self._verified}

    def refuse(self, worker: str, why: str) -> None:
        self.refused.add(worker)
        self._runner.send_message(REFUSAL, why, client_id=worker)

    def count_from(self, time: float, afresh: bool) -> None:
        """Have Locust's stats span the measured time."""
        if afresh:
            self._runner.stats.reset_all()
        locust_compat.count_from(self._runner.stats, time)

    def _receive(self, sender: str, run: int, message: ToMaster) -> None:
        if run in self.listeners:
            self.listeners[run](sender, message)

    def _reset(self, **_: Any) -> None:
        """Workers hold up to 3 s of samples, which would come back after the reset."""
        if not self.link.local:
            self.link.send(0, Reset())

    def _check_version(self, client_id: str, data: dict[str, Any], **_: Any) -> None:
        version = data.get(VERSION_KEY)
        if version == __version__:
            self._verified.add(client_id)
        elif version is not None and client_id not in self.refused:
            why = (
                f"it runs llm-users {version!s:.40}, and the master {__version__}. Install the same on both."
            )
            self.refuse(client_id, why)
            self._on_refusal(client_id, why)
