"""The load at which one condition stops being met, from a curve that is fitted to all steps together.

One step says little: near the limit, requests miss in a few long bursts, so the same load passes and fails
by luck. Each load on a grid is therefore weighed by how well the curves that cross the limit there explain
every step. The shapes of the curves are equally likely beforehand.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from llm_users.metrics.answers.sweep import Served
from llm_users.metrics.stats.arrays import Floats

_GRID = 96
_REACH = 16.0
"""The grid reaches this factor beyond the lowest and the highest load that was tried."""
_SLOPES = np.geomspace(2.5, 400, 14)
"""Misses rise as this power of the load: gently with a few slots, and like a wall under a loose bound."""
_BACKGROUNDS = np.array([0, 0.5])
"""The part of the allowed misses that comes at any load, as from the longest prompts."""
_BURSTS, _BURST_ODDS = np.array([0.6, 1.2, 3]), np.array([0.45, 0.45, 0.1])
"""How much longer a server's bursts of misses may be than queueing theory says, and how likely each is."""
_STRAY_BURSTS = 0.003
"""Expected in any step, whatever its load."""
_FREEDOM = 20
"""Of Student's t, with whose long tails one odd step cannot outvote the rest."""
_SHARPNESS = np.array([1, 1.5, 2.5, 5, 12, 50])
"""How abruptly throughput levels off: 1 where each user slows the others, and 50 with fixed slots."""
_FLUKE = 0.02
"""The least chance that a step misses below the limit, or passes above it."""
_TELLING_REQUESTS = 40
"""A pass is only weak evidence until it has about this many requests."""


class Misses(NamedTuple):
    """What one step shows of a bound whose misses are counted."""

    load: float
    missed: float
    among: float
    filled: float
    """The share of the step in which the server had filled up, since each step finds it idle."""


class Threshold(NamedTuple):
    """The probability distribution of the load at which a condition stops being met."""

    loads: Floats
    below: Floats
    """The chance that it is below each of the loads."""

    def quantile(self, share: float) -> float:
        return float(np.interp(share, self.below, self.loads))

    def chance_at(self, load: float) -> float:
        """That the condition is met at this load."""
        return 1 - float(np.interp(load, self.loads, self.below))


def _threshold(tried: Floats, log_likelihood: Callable[[Floats], Floats]) -> Threshold:
    """`log_likelihood` has a row for each candidate load, and further axes for the shapes of its curve."""

    def on_grid(edges: Floats) -> Threshold:
        edges = np.union1d(edges, tried)  # So that no cell lies on both sides of a load that was tried.
        logs = log_likelihood(np.sqrt(edges[1:] * edges[:-1]))
        weights = np.exp(logs - logs.max()).reshape(len(logs), -1).sum(axis=1) * np.diff(np.log(edges))
        return Threshold(edges, np.concatenate(([0], np.cumsum(weights))) / weights.sum())

    coarse = on_grid(np.geomspace(tried.min() / _REACH, tried.max() * _REACH, _GRID))
    fine = np.geomspace(coarse.quantile(0.002), coarse.quantile(0.998), _GRID)
    return on_grid(np.union1d(coarse.loads[::8], fine))


def _log_t(error: Floats, variance: Floats | float) -> Floats:
    return -(_FREEDOM + 1) / 2 * np.log1p(error**2 / (_FREEDOM * variance))


def _log_compound_poisson(missed: Floats, expected: Floats, burst: Floats) -> Floats:
    """Of a count that comes in a Poisson number of bursts, whose sizes are exponential with this mean."""
    seen, bursts = missed / burst, expected / burst + _STRAY_BURSTS
    # The second term is an approximation of the Bessel function in that distribution's density.
    density = np.log(bursts / burst) - np.log1p(3.5 * (seen * bursts) ** 0.75)
    return np.asarray(density * (missed > 0) + _log_t(np.sqrt(seen) - np.sqrt(bursts), 0.5))


def of_bound(steps: Sequence[Misses], allowed: float, burstiness: float) -> Threshold:
    """Where the share of misses reaches `allowed`.

    `burstiness` is the squared coefficient of variation of the gaps between arrivals, 1 for Poisson's.
    """
    load, missed, among, filled = np.array(steps, np.float64).T
    far_past = among * min(max(10 * allowed, 0.25), (1 + allowed) / 2)
    slope, background = _SLOPES[:, None, None], _BACKGROUNDS[:, None]

    def log_likelihood(thresholds: Floats) -> Floats:
        relative = load / thresholds[:, None, None, None]
        share = allowed * (background + (1 - background) * np.exp(np.minimum(slope * np.log(relative), 30)))
        # The server is saturated where the share reaches 1. As in any queue, bursts grow with the inverse
        # square of the distance from there, and so does the time that an idle server takes to show them.
        busy = relative * allowed ** (1 / slope)
        burst = 1 + 2 * burstiness * busy**2 / ((1 - busy) ** 2 + 8 / among)
        expected = np.minimum(share, 1) * filled * among**2 / (among + 2 * burst)
        # Far past the threshold, it does not matter how far.
        expected = np.where(expected > far_past, np.maximum(missed, far_past), expected)
        logs = _log_compound_poisson(missed, expected[..., None, :], burst[..., None, :] * _BURSTS[:, None])
        return np.asarray(np.log(_BURST_ODDS) + logs.sum(axis=-1))

    return _threshold(load, log_likelihood)


def of_passes(steps: Sequence[tuple[float, bool, int]]) -> Threshold:
    """For a condition that a step just meets or misses. Each has its load, that result, and its requests."""
    load, passed, requests = np.array(steps, np.float64).T
    lucky = np.clip(np.exp(-requests / _TELLING_REQUESTS), _FLUKE, 0.5)

    def log_likelihood(thresholds: Floats) -> Floats:
        passes = np.where(load < thresholds[:, None], 1 - _FLUKE, lucky)
        return np.asarray(np.log(np.where(passed, passes, 1 - passes)).sum(axis=1))

    return _threshold(load, log_likelihood)


def bend_of_rates(steps: Sequence[Served], grew: Sequence[bool]) -> Threshold:
    """A server completes all that arrives up to its bend. Past it, it does no more, and its queue grows."""
    load, throughput, error = np.array(steps, np.float64).T

    def log_likelihood(bends: Floats) -> Floats:
        errors = np.log(throughput / np.minimum(load, bends[:, None]))
        # Within a fifth of the bend, a queue often grows for as long as a step lasts.
        growth = np.clip(20 * np.log(load / bends[:, None]), math.log(_FLUKE), 0) * grew
        return np.asarray((_log_t(errors, error**2) + growth).sum(axis=1))

    return _threshold(np.concatenate((load, throughput)), log_likelihood)


def bend_of_users(steps: Sequence[Served]) -> Threshold:
    """Whatever its sharpness, each of these curves rises as the square root of the load at its bend."""
    load, throughput, error = np.array(steps, np.float64).T
    sharpness = _SHARPNESS[:, None]
    # The further from the loads that were tried most, the less a real server need follow the same curve.
    variance = error**2 + (0.03 * np.log(load / np.median(load))) ** 2

    def log_likelihood(bends: Floats) -> Floats:
        levelling = np.logaddexp(0, sharpness * np.log(load / bends[:, None, None])) / sharpness
        errors = np.log(throughput / load) + levelling
        errors -= np.average(errors, axis=-1, weights=1 / variance, keepdims=True)
        return np.asarray(_log_t(errors, variance).sum(axis=-1))

    return _threshold(load, log_likelihood)
