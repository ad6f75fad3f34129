"""`client.flow()`: several calls timed as a whole, and which flow a request belongs to."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from secrets import token_hex
from time import monotonic
from typing import Any
from weakref import WeakSet

import gevent
from locust.env import Environment
from locust.exception import CatchResponseError

from llm_users.datatypes.record import Flow, Record
from llm_users.plugin.worker.caught import CONTROL_FLOW
from llm_users.plugin.worker.stats import log_flow
from llm_users.workload.checks import CHECK_FAILED


@dataclass(eq=False)
class OpenFlow:
    flow: Flow
    began: float
    """On the monotonic clock."""
    environment: Environment
    keep: Callable[[Flow], None] | None
    """Stores the finished flow. None once it has ended."""
    conversation: str
    cut_short: bool = False
    has_calls: bool = False
    progress_at: float = 0.0
    """When a call inside it last ended or got a token, on the monotonic clock."""

    def end(self) -> None:
        flow, keep, self.keep = self.flow, self.keep, None
        if keep:
            flow.flow_ms = round((monotonic() - self.began) * 1000, 3)
            flow.status = "failed" if flow.error else "cut_off" if self.cut_short else "ok"
            if flow.status == "cut_off":
                flow.silent_ms = min(round((monotonic() - self.progress_at) * 1000, 3), flow.flow_ms)
            keep(flow)
            log_flow(self.environment, flow)


_OPEN: dict[Any, list[OpenFlow]] = {}
"""The open flows, by the greenlet that opened them."""
_LISTENING: WeakSet[Environment] = WeakSet()

FAILED_CALLS: Counter[str] = Counter()
"""Plain Locust requests that failed inside a flow, by type and name. They count as the flow's failure."""


@contextmanager
def timed(environment: Environment, flow: Flow, began: float, keep: Callable[[Flow], None]) -> Iterator[None]:
    if environment not in _LISTENING:
        _LISTENING.add(environment)
        environment.events.request.add_listener(_on_request)
    gevent.config.track_greenlet_tree = True  # To find the flow around a spawned greenlet.
    opened, greenlet = OpenFlow(flow, began, environment, keep, token_hex(8)), gevent.getcurrent()
    _OPEN.setdefault(greenlet, []).append(opened)
    try:
        yield
    except (gevent.GreenletExit, *CONTROL_FLOW):
        opened.cut_short = True
        raise
    except Exception as error:
        flow.error = flow.error or type(error).__name__
        raise
    finally:
        _OPEN[greenlet].remove(opened)
        if not _OPEN[greenlet]:
            del _OPEN[greenlet]
        opened.end()


def around_caller() -> list[OpenFlow]:
    """The open flows of this greenlet and of those that spawned it, outermost first."""
    found: list[OpenFlow] = []
    greenlet = gevent.getcurrent()
    while _OPEN and greenlet is not None:
        found[:0] = _OPEN.get(greenlet, ())
        spawner = getattr(greenlet, "spawning_greenlet", None)
        greenlet = spawner and spawner()
    return found


def end_with_load() -> None:
    """End the caller's flows, as the load ended before its next request. One with no calls is dropped."""
    for opened in around_caller():
        opened.cut_short, opened.keep = True, opened.keep if opened.has_calls else None
        opened.end()


def still_open() -> list[OpenFlow]:
    return [opened for flows in _OPEN.values() for opened in flows if opened.keep]


def _on_request(request_type: str, name: str, exception: Any = None, response: Any = None, **_: Any) -> None:
    ours = isinstance(response, Record)
    flows = around_caller()
    if flows and exception and not ours:
        FAILED_CALLS[f"{request_type} {name}"] += 1
    for opened in flows:
        opened.has_calls = True
        if not (ours and response.status == "cut_off"):
            opened.progress_at = monotonic()
        elif response.ttft_ms is not None:
            opened.progress_at = max(opened.progress_at, monotonic() - response.silent_ms / 1000)
        if exception:
            opened.flow.error = opened.flow.error or (response.error if ours else _name(exception, response))
        elif ours and response.status == "cut_off":
            opened.cut_short = True


def _name(exception: object, response: object) -> str:
    if isinstance(exception, CatchResponseError):
        return CHECK_FAILED
    status = getattr(response, "status_code", 0)
    return f"http_{status}" if isinstance(status, int) and status >= 400 else type(exception).__name__
