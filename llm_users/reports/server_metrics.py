"""Queue depth, batch size and cache use, from the Prometheus page of any server that we know."""

import math
import re

# A metric's name, and a label that its line must hold. Of each list, the first that a server has is used.
Series = tuple[str, str]
_TRT_REQUESTS, _TRT_BLOCKS = "nv_trt_llm_request_metrics", "nv_trt_llm_kv_cache_block_metrics"
_QUEUE: list[Series] = [
    ("vllm:num_requests_waiting", ""),
    ("tgi_queue_size", ""),
    ("llamacpp:requests_deferred", ""),
    ("sglang:num_queue_reqs", ""),
    (_TRT_REQUESTS, 'request_type="waiting"'),
    ("nv_inference_pending_request_count", ""),
]
_BATCH: list[Series] = [
    ("vllm:num_requests_running", ""),
    ("tgi_batch_current_size", ""),
    ("llamacpp:requests_processing", ""),
    ("sglang:num_running_reqs", ""),
    (_TRT_REQUESTS, 'request_type="scheduled"'),
]
_CACHE: list[Series] = [
    ("vllm:kv_cache_usage_perc", ""),
    ("vllm:gpu_cache_usage_perc", ""),
    ("llamacpp:kv_cache_usage_ratio", ""),
    ("sglang:token_usage", ""),
    (_TRT_BLOCKS, 'kv_cache_block_type="fraction"'),
]
_LABELS_AND_VALUE = re.compile(r'[ \t]*(\{(?:[^"}\n]|"(?:[^"\\\n]|\\.)*+")*+\}|(?<=[ \t]))[ \t]*(\S+)')


def _values(page: str, name: str, label: str = "") -> list[float]:
    """The finite values of one metric. Searching for its name skips the thousands of histogram lines."""
    values = []
    # Some exporters write an underscore for the colon.
    for spelling in {name, name.replace(":", "_")}:
        at = 0
        while (found := page.find("\n" + spelling, at)) >= 0:
            at = found + 1 + len(spelling)
            line = _LABELS_AND_VALUE.match(page, at)
            if line and label in line[1]:
                try:
                    values.append(float(line[2]))
                except ValueError:
                    continue
    return [value for value in values if math.isfinite(value)]


def _first(page: str, choices: list[Series]) -> list[float]:
    return next((values for series in choices if (values := _values(page, *series))), [])


class Reader:
    """Turns one server's successive pages into queue depth, batch size and the share of cache in use."""

    def __init__(self) -> None:
        self._counters: tuple[float, float] | None = None

    def read(self, body: bytes) -> dict[str, float | None]:
        page = "\n" + body.decode("latin-1")
        queue, batch = _first(page, _QUEUE), _first(page, _BATCH)
        return {
            "queue": sum(queue) if queue else None,
            "batch": sum(batch) if batch else self._mean_batch(page),
            "cache": _cache(page),
        }

    def _mean_batch(self, page: str) -> float | None:
        """Plain Triton has no gauge: the batch is the inferences for each execution since the last page."""
        now = sum(_values(page, "nv_inference_count")), sum(_values(page, "nv_inference_exec_count"))
        before, self._counters = self._counters, now
        if before is None or now[1] <= before[1] or now[0] < before[0]:
            return None
        return round((now[0] - before[0]) / (now[1] - before[1]), 2)


def _cache(page: str) -> float | None:
    if shares := _first(page, _CACHE):
        return round(sum(shares) / len(shares), 4)
    used = _values(page, _TRT_BLOCKS, 'kv_cache_block_type="used"')
    blocks = sum(_values(page, _TRT_BLOCKS, 'kv_cache_block_type="max"'))
    return round(sum(used) / blocks, 4) if used and blocks else None
