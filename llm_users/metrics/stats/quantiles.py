"""Quantiles of single values, and of values that are counted in buckets."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llm_users.metrics.stats.arrays import Floats

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}

Method = Literal["linear", "inverted_cdf", "smooth"]


def quantiles(
    ordered: Floats, shares: ArrayLike, counts: NDArray[Any] | None = None, method: Method = "linear"
) -> Floats:
    """The quantiles of values in rising order, each of which occurs once, or `counts` times.

    `counts` may have several rows, which give a quantile each. `linear` and `inverted_cdf` are numpy's
    methods of those names: between the two nearest ranks, and the first value that reaches the share.
    `smooth` adds to the latter up to 1, by the rank within its count, for values that are bucket numbers.
    """
    reached = np.arange(1.0, len(ordered) + 1) if counts is None else np.cumsum(counts, -1, np.float64)

    def place_of(rank: Floats) -> NDArray[np.intp]:
        """Of the value at a rank, where the lowest has rank 1."""
        return reached.searchsorted(rank) if reached.ndim == 1 else (reached < rank[:, None]).sum(axis=1)

    if method == "linear":
        rank = np.multiply(shares, reached[..., -1] - 1)
        low, high = ordered[place_of(np.floor(rank) + 1)], ordered[place_of(np.ceil(rank) + 1)]
        finite = high < np.inf
        step = np.subtract(high, low, out=np.zeros_like(rank), where=finite)
        return np.where(finite, low + step * (rank % 1), high)
    rank = np.multiply(shares, reached[..., -1])
    place, within = place_of(rank), 0
    if method == "smooth" and counts is not None:
        cell = place if reached.ndim == 1 else (np.arange(len(counts)), place)
        within = 1 - (reached[cell] - rank) / np.maximum(counts[cell], 1)
    return np.where(rank > 0, ordered[place] + within, np.nan)


def quantile(values: ArrayLike, share: float = 0.5) -> float:
    """Of values in any order. `np.quantile` gives the same, but is slower and imports `numpy.ma`."""
    return float(quantiles(np.sort(np.asarray(values, np.float64)), share))


def median(values: Floats) -> float | None:
    """Of the values that are not NaN."""
    known = values[~np.isnan(values)]
    return quantile(known) if len(known) else None


def samples_needed(share: float) -> int:
    """With fewer samples than this, the true percentile may well lie above them all."""
    return round(3 / (1 - share))
