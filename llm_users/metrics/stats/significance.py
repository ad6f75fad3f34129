"""How likely a count is by chance alone, and how wide an interval must be. SciPy would be 100 MB for this."""

import math
from functools import lru_cache

import numpy as np

CONFIDENCE = 0.95


def _log_ways(among: int, chosen: int) -> float:
    return math.lgamma(among + 1) - math.lgamma(chosen + 1) - math.lgamma(among - chosen + 1)


def binomial_tail(hits: int, tries: int, chance: float) -> float:
    """The chance of at least `hits`."""
    if not 0 < chance < 1:
        return float(hits <= tries * chance)
    mean = tries * chance
    reach = int(10 * math.sqrt(mean * (1 - chance))) + 10  # Further out, the terms are too small to matter.
    counts = range(max(hits, int(mean) - reach), min(max(hits, int(mean)) + reach, tries) + 1)
    logs = (_log_ways(tries, n) + n * math.log(chance) + (tries - n) * math.log1p(-chance) for n in counts)
    return min(sum(map(math.exp, logs)), 1.0)


def fisher(hits: int, tries: int, other_hits: int, other_tries: int) -> float:
    """The chance of at least `hits` of all the hits falling on this side, if both sides are alike."""
    both = hits + other_hits
    whole = _log_ways(tries + other_tries, both)
    return sum(
        math.exp(_log_ways(tries, here) + _log_ways(other_tries, both - here) - whole)
        for here in range(hits, min(both, tries) + 1)
    )


@lru_cache(maxsize=256)
def student_t(confidence: float, freedom: float) -> float:
    """The two-sided critical value. With t = √freedom · tan θ, the density of θ is cos^(freedom - 1)."""
    freedom = min(freedom, 1000)
    edges = np.linspace(0, math.pi / 2, 4097)
    area = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * area[-1], area, edges[1:]))


def wilson(share: float, count: float, stderr: float, critical: float) -> tuple[float, float]:
    """An interval for a share that holds near 0 and 1. Events that come in bursts count for fewer."""
    if stderr > 0 and 0 < share < 1:
        count = min(count, share * (1 - share) / stderr**2)
    pull = critical**2 / count
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((share + pull / 2 - reach) / (1 + pull), 0), min((share + pull / 2 + reach) / (1 + pull), 1)
