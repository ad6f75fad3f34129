"""A run's records as llmperf's two result files and its printed summary.

Keys, order, types and definitions are llmperf's, so that old and new runs compare.
docs/migrating.md maps each figure to ours.
"""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from llm_users.datatypes.record import Record
from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError
from llm_users.metrics.stats.quantiles import quantile
from llm_users.reports.folder.files import write_whole

FORMAT_VERSION = "2023-08-31"
TIMINGS = ("inter_token_latency_s", "ttft_s", "end_to_end_latency_s", "request_output_throughput_token_per_s")
COUNTS = ("number_input_tokens", "number_output_tokens")
QUANTILES = (25, 50, 75, 90, 95, 99)
NO_HTTP_STATUS = -1


def file_stem(model: str, mean_input_tokens: int, mean_output_tokens: int) -> str:
    return re.sub(r"\W+", "-", f"{model}_{mean_input_tokens}_{mean_output_tokens}")


def responses(records: Sequence[Record], *, count_template: bool) -> list[WireObject]:
    """An entry for each request, in the order in which they ended.

    llmperf counts the chat template as input only where its client applies the template.
    """
    return [_response(record, count_template) for record in sorted(records, key=_ended)]


def _response(record: Record, count_template: bool) -> WireObject:
    status = re.fullmatch(r"http_(\d+)", record.error or "")
    ok = record.status == "ok"
    tokens_in = record.input_tokens if count_template else record.prompt_tokens
    tokens_out = record.output_tokens
    return {
        "error_code": None if ok else int(status[1]) if status else NO_HTTP_STATUS,
        "error_msg": "" if ok else record.message or record.error or record.status,
        **dict(zip(TIMINGS, _timings(record) if ok else [None] * len(TIMINGS), strict=True)),
        "number_total_tokens": None if tokens_in is None or tokens_out is None else tokens_in + tokens_out,
        "number_output_tokens": tokens_out,
        "number_input_tokens": tokens_in,
    }


def _timings(record: Record) -> list[float | None]:
    def seconds(ms: float | None) -> float | None:
        # llmperf starts its clock before it connects.
        return None if ms is None else ((record.connect_ms or 0) + ms) / 1000

    ttft, e2e, tokens = seconds(record.ttft_ms), seconds(record.e2e_ms), record.output_tokens
    between = None if ttft is None or not tokens else (ttft + float(record.gaps_ms.sum()) / 1000) / tokens
    return [between, ttft, e2e, tokens / e2e if tokens is not None and e2e else None]


def _ended(record: Record) -> float:
    return record.start + (record.e2e_ms or 0) / 1000


def run_seconds(records: Sequence[Record]) -> float:
    """From before the first connection to the end of the last reply."""
    return max(map(_ended, records)) - min(r.start - (r.connect_ms or 0) / 1000 for r in records)


def results(entries: Sequence[WireObject], seconds: float) -> WireObject:
    """The figures of a run of one request or more. Statistics are of the requests that succeeded."""
    good = [entry for entry in entries if entry["error_code"] is None]
    codes = Counter(entry["error_code"] for entry in entries if entry["error_code"] is not None)
    figures: WireObject = {
        key: _statistics([entry[key] for entry in good if entry[key] is not None], is_count=key in COUNTS)
        for key in TIMINGS + COUNTS
    }
    tokens = sum(entry["number_output_tokens"] or 0 for entry in good)
    return figures | {
        "num_requests_started": len(entries),
        "error_rate": codes.total() / len(entries),
        "number_errors": codes.total(),
        "error_code_frequency": str(dict(codes.most_common())),
        "mean_output_throughput_token_per_s": tokens / seconds if seconds else None,
        "num_completed_requests": len(good),
        "num_completed_requests_per_min": len(good) * 60 / seconds if seconds else None,
    }


def _statistics(values: list[float], *, is_count: bool) -> WireObject:
    # llmperf writes the least and greatest token counts as strings, and its readers expect that.
    extreme = str if is_count else float
    return {
        "quantiles": {f"p{q}": quantile(values, q / 100) if values else None for q in QUANTILES},
        "mean": float(np.mean(values)) if values else None,
        "min": extreme(min(values)) if values else None,
        "max": extreme(max(values)) if values else None,
        "stddev": float(np.std(values, ddof=1)) if len(values) > 1 else None,
    }


def summary(stem: str, settings: WireObject, figures: WireObject, metadata: Mapping[str, str]) -> WireObject:
    head = {"version": FORMAT_VERSION, "name": f"{stem}_summary"}
    return dict(_flatten({**head, **settings, "results": figures})) | {
        **metadata,
        "timestamp": int(time.time()),
    }


def _flatten(tree: WireObject, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}_")
        else:
            yield prefix + key, value


def console_text(figures: WireObject) -> str:
    """The lines that llmperf prints, for scripts that read them."""
    lines = []
    for key in TIMINGS + COUNTS:
        lines.append(key)
        lines += [
            f"    {name.removeprefix('quantiles_')} = {value}" for name, value in _flatten(figures[key])
        ]
    lines.append(f"Number Of Errored Requests: {figures['number_errors']}")
    if figures["number_errors"]:
        lines += ["Error Code Frequency", figures["error_code_frequency"]]
    lines += [
        f"Overall Output Throughput: {figures['mean_output_throughput_token_per_s']}",
        f"Number Of Completed Requests: {figures['num_completed_requests']}",
        f"Completed Requests Per Minute: {figures['num_completed_requests_per_min']}",
    ]
    return "\n".join(lines)


def save(path: Path, content: object) -> Path | None:
    """Write one of the files. An earlier one makes way as NAME.1, NAME.2...; its new path is returned."""
    text, earlier = json.dumps(content, indent=4, allow_nan=False), None
    try:
        if path.exists():
            earlier = path.rename(next(p for n in count(1) if not (p := Path(f"{path}.{n}")).exists()))
        write_whole(path, text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Give another --results-dir.") from error
    return earlier
