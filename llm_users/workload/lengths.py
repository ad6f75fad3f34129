"""Draws lengths from the config's distributions."""

import math
import random
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import NormalDist, fmean
from typing import TypeVar

from llm_users.config import Choice, Empirical, Length, Lognormal, Normal, Uniform
from llm_users.config.lengths import longest

T = TypeVar("T")


def weighted(items: Sequence[T], weights: Sequence[float], rng: random.Random) -> Callable[[], T]:
    edges = list(accumulate(weights))
    return lambda: rng.choices(items, cum_weights=edges)[0]


def sampler(length: Length, rng: random.Random) -> Callable[[], int]:
    """A function that draws one length a call."""
    match length:
        case int():
            return lambda: length
        case Uniform():
            return lambda: rng.randint(length.min, length.max)
        case Choice():
            return weighted(length.values, length.weights or [1] * len(length.values), rng)
        case Empirical():
            bars = [(bar.min, bar.max) for bar in length.histogram]
            draw_bar = weighted(bars, [bar.weight for bar in length.histogram], rng)
            return lambda: rng.randint(*draw_bar())
    quantile = _quantile_function(length)
    return lambda: quantile(rng.random())


def longest_without_tail(length: Length, share: float) -> int:
    """The longest draw, leaving out that share of a bell curve's tail. Listed lengths have no tail."""
    match length:
        case Normal() | Lognormal():
            return _quantile_function(length)(1 - share)
        case Choice() if length.weights:
            return max(value for value, weight in zip(length.values, length.weights, strict=True) if weight)
        case Empirical():
            return max(bar.max for bar in length.histogram if bar.weight)
    return longest(length)


def average(length: Length) -> float:
    """The mean of the draws. That of a bell curve is approximate, as its bounds move it."""
    match length:
        case int():
            return length
        case Uniform():
            return (length.min + length.max) / 2
        case Choice():
            return fmean(length.values, length.weights)
        case Empirical():
            bars = length.histogram
            return fmean([(bar.min + bar.max) / 2 for bar in bars], [bar.weight for bar in bars])
    return fmean(map(_quantile_function(length), (share / 100 for share in range(1, 100))))


def _quantile_function(length: Normal | Lognormal) -> Callable[[float], int]:
    """The inverse CDF of the distribution truncated to its bounds, so that no draw is ever repeated."""
    low, high = length.min, longest(length)
    if length.stddev < 1e-6 * length.mean:
        return lambda share: round(length.mean)
    scale: Callable[[float], float] = float
    unscale: Callable[[float], float] = float
    curve = NormalDist(length.mean, length.stddev)
    if isinstance(length, Lognormal):
        variance = math.log1p((length.stddev / length.mean) ** 2)
        curve = NormalDist(math.log(length.mean) - variance / 2, math.sqrt(variance))
        scale, unscale = math.log, math.exp
    first, last = max(curve.cdf(scale(low - 0.5)), 1e-15), min(curve.cdf(scale(high + 0.5)), 1 - 1e-15)
    return lambda share: min(max(round(unscale(curve.inv_cdf(first + share * (last - first)))), low), high)
