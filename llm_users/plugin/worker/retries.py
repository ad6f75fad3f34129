"""Whether and when a failed request is sent again, by the rules of OpenAI's and Anthropic's SDKs. No I/O."""

import random

from llm_users.clients import failures
from llm_users.config import Retries
from llm_users.datatypes.record import Record

_LONGEST_BACKOFF = 8.0
_JITTER = 0.25
_RETRIED = {
    *("http_408", "http_409", "http_429", "grpc_resource_exhausted", "grpc_unavailable"),
    *(failures.CONNECT_FAILED, failures.CONNECTION_RESET, failures.STREAM_CUT, failures.TIMEOUT),
}


def pause_before_retry(retries: Retries, record: Record) -> float | None:
    """In seconds. None if this attempt is the last, as it is once its reply has begun."""
    error = record.error or ""
    may_help = error in _RETRIED or error.startswith("http_5")
    if not may_help or record.ttft_ms is not None or record.attempt >= retries.attempts:
        return None
    doubled: float = min(retries.backoff * 2 ** (record.attempt - 1), max(_LONGEST_BACKOFF, retries.backoff))
    return record.retry_after_s or doubled * (1 - _JITTER * random.random())
