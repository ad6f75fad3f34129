"""The rows of requests and flows in Locust's stats."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from locust.env import Environment

from llm_users.datatypes.record import Flow, Record, unpack_gaps
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import UserData
from llm_users.plugin import events, locust_compat
from llm_users.text.safe import one_line

REQUEST_TYPE = "LLM"


class RequestFailed(Exception):
    """Locust groups failures by their text, so this holds only the error's name. The record has the rest."""

    def __repr__(self) -> str:
        return str(self)


@lru_cache(maxsize=1024)
def _row(name: str) -> str:
    """A safe name for a stats row. Locust prints it and writes it to CSV, where it could be a formula."""
    text = one_line(name, 1000)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def token_listener(request: Request) -> Callable[[str, float, str], None] | None:
    """Fires `events.token`. None if nobody listens."""
    if not locust_compat.has_listeners(events.token):
        return None
    return lambda text, ms, kind: events.token.fire(request=request, text=text, elapsed_ms=ms, kind=kind)


def publish(environment: Environment, record: Record, context: UserData) -> None:
    """Fire a request's events. Its token rows follow in `log_tokens`, which is cheaper in batches."""
    name = _row(f"{record.scenario} (probe)" if record.probe else record.scenario)
    if record.superseded and not record.warmup:
        environment.stats.get(name, "RETRIED").log((record.e2e_ms or 0) - record.retry_wait_ms, 0)  # type: ignore[arg-type]
    elif not record.warmup:
        if record.status == "cut_off":
            environment.stats.get(name, "CUT_OFF").log(record.e2e_ms, 0)  # type: ignore[arg-type]
        failed = record.status in ("failed", "dropped")
        environment.events.request.fire(
            request_type=REQUEST_TYPE,
            name=name,
            # With no time, a request is counted but stays out of the latencies.
            response_time=record.e2e_ms if record.status == "ok" else None,
            response_length=len(record.body or record.text.encode(errors="replace")),
            response=record,
            exception=RequestFailed(record.error) if failed else None,
            context=context,
            start_time=record.start,
        )
    events.record.fire(record=record)


def log_tokens(environment: Environment, records: Iterable[Record]) -> None:
    """Token figures are rows of their own, and never `request` events, which Aggregated would count."""
    scenarios: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.status == "ok" and not (record.warmup or record.probe):
            scenarios[record.scenario].append(record)
    for scenario, group in scenarios.items():
        name = _row(scenario)
        rows: dict[str, list[Any]] = {
            "TTFT": [each.ttft_ms for each in group],
            "TPOT": [each.tpot_ms for each in group],
            "MS_PER_TOKEN": [each.ms_per_output_token for each in group if each.ttft_ms is None],
            "TOKENS_IN": [each.input_tokens for each in group],
            "TOKENS_OUT": [each.output_tokens for each in group],
        }
        if (
            any(each.reasoning_tokens for each in group)
            or (name, "TOKENS_REASONING") in environment.stats.entries
        ):
            rows["FIRST_ANSWER"] = [each.first_answer_ms for each in group]
            rows["TOKENS_REASONING"] = [each.reasoning_tokens or 0 for each in group]
        for kind, values in rows.items():
            locust_compat.log_many(
                environment.stats, name, kind, [each for each in values if each is not None]
            )
        gaps = [np.delete(each.gaps_ms, each.late_gaps) for each in group if each.late_gaps]
        gaps.append(unpack_gaps(b"".join(each.gaps for each in group if not each.late_gaps)))
        locust_compat.log_many(environment.stats, name, "ITL", np.concatenate(gaps))


def log_flow(environment: Environment, flow: Flow) -> None:
    """Log a flow in a row of its own. Its calls are in Aggregated and among the failures already."""
    if not flow.warmup:
        row: Any = environment.stats.get(_row(flow.name), "FLOW")
        row.log(flow.flow_ms if flow.status == "ok" else None, 0)
        if flow.status == "failed":
            row.log_error(flow.error)
