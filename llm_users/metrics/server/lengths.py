"""The lengths of a server's requests, from the histograms on its metrics page."""

import math
from contextlib import suppress
from typing import NamedTuple

from llm_users.limits import PROMPT_TOKENS
from llm_users.metrics.server.names import LENGTHS
from llm_users.metrics.server.page import pattern_of, read_lines
from llm_users.metrics.server.parser import STARTED, series_of

_WANTED = pattern_of([STARTED, *(f"{name}_(?:bucket|sum)" for names in LENGTHS for name in names)])


class Histogram(NamedTuple):
    buckets: dict[float, float]
    """Cumulative counts by their upper bounds."""
    tokens: float

    @property
    def requests(self) -> float:
        return self.buckets[math.inf]

    def since(self, before: "Histogram") -> "Histogram | None":
        """None if a count has fallen, as after a restart."""
        rise = {bound: count - before.buckets.get(bound, 0) for bound, count in self.buckets.items()}
        counts = [0, *rise.values()]
        return Histogram(rise, self.tokens - before.tokens) if counts == sorted(counts) else None

    def bars(self) -> list[tuple[int, int, int]]:
        """The shortest length, the longest and the count of each bucket that has requests.

        Buckets are wide, so all are narrowed towards the same end until the mean is the server's own.
        """
        bars: list[tuple[int, int, int]] = []
        low, below = 1, 0.0
        for bound, count in self.buckets.items():
            if count > below and bound == math.inf:  # It takes the tokens that the others leave.
                left = self.tokens - sum((first + last) / 2 * weight for first, last, weight in bars)
                bound = 2 * left / (count - below) - low
            if count > below:
                bars.append((low, int(min(max(bound, low), PROMPT_TOKENS)), round(count - below)))
            low, below = int(min(bound + 1, PROMPT_TOKENS)), count
        widths = sum((last - first) * weight for first, last, weight in bars)
        place = (self.tokens - sum(first * weight for first, _, weight in bars)) / (widths or 1)
        ends = [min(max(end, 0), 1) for end in (2 * place - 1, 2 * place)]
        return [
            (first + round(ends[0] * (last - first)), first + round(ends[1] * (last - first)), weight)
            for first, last, weight in bars
        ]


class PageLengths(NamedTuple):
    """Summed over the page's models and engines, since the server's start."""

    inputs: Histogram
    outputs: Histogram
    models: set[str]
    started: float | None
    """When the server started, in Unix time."""


def read_lengths(body: bytes) -> PageLengths | None:
    """None if the page has no such histograms, or only damaged ones."""
    lines = list(read_lines(body, _WANTED))
    series = {name: sum(values) for name, values in series_of(lines).items()}

    def histogram(name: str) -> Histogram:
        bounds = {float(key.partition("/")[2]): key for key in series if key.startswith(f"{name}_bucket/")}
        buckets = {bound: series[bounds[bound]] for bound in sorted({*bounds, math.inf})}
        if not all(bound >= 0 for bound in buckets) or [*buckets.values()] != sorted(buckets.values()):
            raise ValueError("not a cumulative histogram")
        return Histogram(buckets, series[f"{name}_sum"])

    models = {labels.get("model_name") or labels.get("model", "") for _, labels, _ in lines} - {""}
    for inputs, outputs in LENGTHS:
        with suppress(KeyError, ValueError):
            return PageLengths(histogram(inputs), histogram(outputs), models, series.get(STARTED))
    return None
