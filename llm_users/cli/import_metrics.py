"""`llm-users import` of a server's metrics page: a workload with the lengths of its histograms."""

import re
import time
from pathlib import Path
from typing import NamedTuple

from llm_users.clients import fetch
from llm_users.config import load_config
from llm_users.config.secrets import filled_url
from llm_users.datatypes.untyped import UserData
from llm_users.errors import InputError
from llm_users.limits import METRICS_PAGE_BYTES
from llm_users.metrics.server.lengths import Histogram, PageLengths, read_lengths
from llm_users.text.decoding import TextFile
from llm_users.text.wording import duration, number, plural

_TIMEOUT = 10.0
_SHORTEST_SPAN = 10.0
"""Copies whose files are closer in time than this were probably copied together, which lost their times."""
_STARTS_LIKE_A_PAGE = re.compile(
    r"(?m)^(# (TYPE|HELP) \w|[\w:]+_(bucket|sum|count|total)(\{.*\})? [\d.e+]+$)"
)
_CANNOT_TELL = (
    "Histograms cannot tell which input went with which output, nor bursts, conversations, tenants or shared "
    "prefixes, so this workload never hits a prefix cache. Import a log for those."
)


class _Page(NamedTuple):
    lengths: PageLengths
    time: float


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def is_page(source: str) -> bool:
    return is_url(source) or bool(_STARTS_LIKE_A_PAGE.search(next(TextFile(source).chunks(), "")))


def import_pages(sources: list[str]) -> tuple[UserData, list[str]]:
    """The config, and what was found. Of two copies, the earlier is subtracted from the later."""
    if len(sources) > 2:
        raise InputError("give one metrics page, or two copies of one server's page.")
    *earlier, page = sorted(map(_read, sources), key=lambda page: page.lengths.inputs.requests)
    inputs, outputs, models, started = page.lengths
    # Only a live page is known to be as old as it looks.
    seconds = page.time - started if started and is_url(sources[0]) else 0
    for before in earlier:
        rises = inputs.since(before.lengths.inputs), outputs.since(before.lengths.outputs)
        if rises[0] is None or rises[1] is None or before.lengths.started != started:
            raise InputError(
                "the two pages are of different servers, or it restarted between them; give one."
            )
        inputs, outputs, seconds = rises[0], rises[1], page.time - before.time
    if inputs.requests < 1 or outputs.requests < 1:
        raise InputError(
            "the server counted no request in that time; save its page again after some traffic."
        )
    when = "between the two copies" if earlier else "since the server started"
    found = [f"Found {plural(inputs.requests, 'request')} {when}, of {plural(len(models) or 1, 'model')}."]
    if seconds >= _SHORTEST_SPAN:
        load = {"rate": float(f"{inputs.requests / seconds:.3g}")}
        by = ", going by when the copies were saved" if earlier else ""
        found.append(
            f"Rate: {number(load['rate'])} requests/s over {duration(seconds)}{by}. Its peak is not known."
        )
    else:
        load = {"users": 8}
        found.append(
            "The rate is not known, so the load is 8 users. For a rate, give two copies saved minutes apart."
        )
    for name, each in (("Input", inputs), ("Output", outputs)):
        found.append(f"{name} tokens: mean {number(each.tokens / each.requests)}.")
    # The lengths hold the chat template already, and this API adds none.
    target = {"api": "openai-completions", "ignore_eos": True} | (
        {"model": min(models)} if len(models) == 1 else {}
    )
    # A long input may be drawn with a long output, which production never had.
    workload = {"input_tokens": _length(inputs), "output_tokens": _length(outputs), "over_limit": "clip"}
    return {"target": target, "workload": workload, "load": load}, [*found, _CANNOT_TELL]


def _length(histogram: Histogram) -> UserData:
    return {"histogram": {f"{low}-{high}": count for low, high, count in histogram.bars()}}


def _read(source: str) -> _Page:
    if is_url(source):
        target = load_config(None, {"target.url": source}).target
        name, (status, body) = "that page", fetch(target, filled_url(target, target.url), _TIMEOUT)
        if status != 200:
            raise InputError(
                f"the server answered with status {status}; give its /metrics page, or a saved copy."
            )
        saved = time.time()
    else:
        name, body = (
            source,
            TextFile(source).read(METRICS_PAGE_BYTES, "a metrics page").encode(errors="replace"),
        )
        saved = Path(source).stat().st_mtime
    if (lengths := read_lengths(body)) is None:
        raise InputError(
            f"{name} has no intact histograms of input and output tokens; give the /metrics page of vLLM, "
            "SGLang, TGI or Dynamo after some traffic, or import a log."
        )
    return _Page(lengths, saved)
