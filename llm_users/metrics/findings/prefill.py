"""What a server needs for a first token when nothing is in the way: a line over the uncached tokens.

The rest of TTFT is waiting. The line is fitted to requests whose wait is known: either the server is seen
to run a fixed number at once, which gives the time at which each was let in, or they met the least load.
"""

from typing import NamedTuple

import numpy as np

from llm_users.metrics.findings.rows import Rows
from llm_users.metrics.findings.table import Table, groups, open_at
from llm_users.metrics.stats.arrays import Floats, Ints, Mask
from llm_users.metrics.stats.quantiles import quantile

LEAST_ROWS = 6
LEAST_WAIT_MS = 25.0
"""Any request may wait about this long, for the step that is being decoded."""
_MOST_ROWS = 2000
_SLOTS_TRIED = 16
_LEAST_RANGE, _LEAST_RANGE_TOKENS = 0.1, 16


class _Served(Table):
    """The columns of `Rows` that a fit needs, as it copies them several times."""

    start: Floats
    first: Floats
    last: Floats
    end: Floats
    ttft: Floats
    uncached: Floats
    open: Ints
    timed_well: Mask
    """Of any model. `ttft` is known only for the one that is fitted."""


class LinearFit(NamedTuple):
    base: float
    slope: float
    slope_error: float
    spread: float
    """Nine in ten of the requests that it was fitted to took at most this many times its value."""

    def at(self, tokens: Floats) -> Floats:
        return np.maximum(self.base + self.slope * tokens, 0.01)


def fit_line(tokens: Floats, ms: Floats) -> LinearFit:
    """By least absolute deviations, which outliers do not pull. It is flat unless the slope is clear."""
    stride = len(ms) // _MOST_ROWS + 1
    tokens, ms = tokens[::stride], ms[::stride]
    base, slope, error = quantile(ms), 0.0, np.inf
    if np.ptp(tokens):
        weights, floor = np.ones(len(ms)), max(abs(base) / 100, 0.01)
        for _ in range(12):
            x, y = tokens - weights @ tokens / weights.sum(), ms - weights @ ms / weights.sum()
            slope = float((weights * x) @ y / ((weights * x) @ x))
            residuals = y - slope * x
            weights = 1 / np.maximum(np.abs(residuals), floor)
        x = tokens - tokens.mean()
        # Noise grows with the prompt, so each point has its own; a few points understate it.
        noise = np.clip(np.abs(residuals), floor, max(quantile(np.abs(residuals), 0.95), floor))
        error = float(np.linalg.norm(x * noise) / (x @ x)) * (1.25 + LEAST_ROWS / len(ms))
        if slope > 3 * error:
            base = quantile(ms - slope * tokens)
        else:
            slope, error = 0.0, error + max(slope, 0) / 2
    line = LinearFit(base, slope, error, 1)
    return line._replace(spread=quantile(ms / line.at(tokens), 0.9))


def _is_slower(tokens: Floats, ttft: Floats, unqueued: int, line: LinearFit) -> bool:
    """Whether, by this line, the requests after the first `unqueued` took longer than those."""
    expected = line.at(tokens)
    before, after = np.sort((ttft / expected)[:unqueued]), (ttft / expected)[unqueued:]
    if quantile(ttft[unqueued:] - expected[unqueued:] * quantile(before)) < LEAST_WAIT_MS:
        return False
    # Mann and Whitney's test, or a difference beyond doubt.
    above = np.searchsorted(before, after).mean() / unqueued
    z = (above - 0.5) / np.sqrt((len(ttft) + 1) / (12 * unqueued * len(after)))
    return bool(quantile(after) > (1.15 * quantile(before) if z > 2.5 else 2 * quantile(before, 0.9)))


def _fit_least_loaded(tokens: Floats, ttft: Floats, order: Ints) -> LinearFit:
    """Take in groups of ever more loaded requests, but for those slower than their lengths can explain."""
    unqueued, seen = order[:LEAST_ROWS], LEAST_ROWS
    line = fit_line(tokens[unqueued], ttft[unqueued])
    while seen < len(order) and len(unqueued) < _MOST_ROWS:
        group = order[seen : seen + max(2 * LEAST_ROWS, seen // 2)]
        seen += len(group)
        more = np.concatenate((unqueued, group))
        both = tokens[more], ttft[more]
        if _is_slower(*both, len(unqueued), line) and _is_slower(*both, len(unqueued), fit_line(*both)):
            continue
        # A flat line says nothing of prompts that are longer than those it was fitted to.
        known = (tokens[group] <= tokens[unqueued].max()) | bool(line.slope)
        waited = known & (ttft[group] > 2 * line.spread * line.at(tokens[group]) + LEAST_WAIT_MS)
        unqueued = np.concatenate((unqueued, group[~waited]))
        line = fit_line(tokens[unqueued], ttft[unqueued])
    return line


class ServerFit(NamedTuple):
    line: LinearFit
    slots: int


def _fit_slots(served: _Served) -> ServerFit | None:
    """The number of requests run at once that explains TTFT best, if any explains it better than no limit."""
    served = served.take(np.argsort(served.start, kind="stable"))
    starts, ends, timed = served.start, np.sort(served.end), ~np.isnan(served.ttft)
    tokens, first = served.uncached[timed], served.first[timed]

    def attempt(slots: int) -> tuple[float, LinearFit, Floats]:
        let_in = starts.copy()
        let_in[slots:] = np.maximum(starts[slots:], ends[: max(len(ends) - slots, 0)])
        service = (first - let_in[timed]) * 1000
        line = fit_line(tokens, service)
        return float(np.abs(service - line.at(tokens)).mean()), line, service

    decoding = int(open_at(served.first[served.timed_well], served.last[served.timed_well]).max())
    tried = range(decoding, min(decoding + _SLOTS_TRIED, int(served.open.max())))
    attempts = {slots: attempt(slots) for slots in tried}
    if not attempts:
        return None
    slots = min(attempts, key=lambda slots: attempts[slots][0])
    loss, line, service = attempts[slots]
    expected, ttft = line.at(tokens), served.ttft[timed]
    fits = quantile(np.abs(service / expected - 1), 0.8) < 0.6
    # Where prefill itself varies much, it is enough that those let in at once were far quicker than the rest.
    at_once = ttft - service < LEAST_WAIT_MS
    if not fits and at_once.any() and not at_once.all():
        quick, slow = quantile((ttft / expected)[at_once]), quantile((ttft / expected)[~at_once], 0.25)
        fits = quick < 2 and slow > 2.5 * quick and quantile(service, 0.05) > 0
    return ServerFit(line, slots) if fits and loss < 0.8 * attempt(len(served))[0] else None


def _fit(served: _Served) -> ServerFit | None:
    timed = served.take(~np.isnan(served.ttft))
    if len(timed) < LEAST_ROWS:
        return None
    tokens, ttft = timed.uncached, timed.ttft
    # A request waits for a slot, or for the prefills ahead of it.
    loads = timed.open, open_at(timed.start, timed.first)
    lines = [_fit_least_loaded(tokens, ttft, np.lexsort(keys)) for keys in (loads, loads[::-1])]
    unqueued = min(lines, key=lambda line: (not line.slope, line.at(tokens).mean()))
    limited = _fit_slots(served)
    if limited:
        # The line of the requests that did not queue rests on few samples. So prefer the line that assumes
        # slots, unless only the other has a slope.
        margin = 0.67 if unqueued.slope and not limited.line.slope else 1.5
        if limited.line.at(tokens).mean() < margin * unqueued.at(tokens).mean():
            return limited
    return ServerFit(unqueued, 0)


def _lengths_vary(tokens: Floats) -> bool:
    """A few odd prompts, or a few tokens of a template, show nothing of what length costs."""
    if len(tokens) < LEAST_ROWS:
        return False
    low, high = np.sort(tokens)[[1, -2]]
    return bool(high - low >= max(_LEAST_RANGE_TOKENS, _LEAST_RANGE * high))


class PrefillFits:
    """A line for each model of each server. A window in which every request queued keeps the one before."""

    def __init__(self) -> None:
        self._fits: dict[tuple[int, int], ServerFit] = {}

    def split(self, rows: Rows) -> None:
        """Fill in `open`, `slots`, `prefill`, `spread`, `slope` (if it is well known) and `slope_limit`."""
        for own in groups(rows.server):
            rows.open[own] = open_at(rows.start[own], rows.end[own])
            for places in groups(rows.model[own]):
                self._split_model(rows, own[rows.served[own]], own[places])

    def _split_model(self, rows: Rows, of_server: Ints, own: Ints) -> None:
        """The server's other models take up its slots, but their times say nothing of this one's prefill."""
        key, tokens = (int(rows.server[own[0]]), int(rows.model[own[0]])), rows.uncached[own]
        columns = rows.start, rows.first, rows.last, rows.end, rows.ttft, rows.uncached, rows.open
        served = _Served(*columns, ~np.isnan(rows.ttft)).take(of_server)
        served.ttft[rows.model[of_server] != key[1]] = np.nan
        if not _lengths_vary(served.uncached[~np.isnan(served.ttft)]):
            served.uncached[:] = quantile(tokens)
        fit, before = _fit(served), self._fits.get(key)
        if before and (not fit or fit.line.at(tokens).mean() > 1.5 * before.line.at(tokens).mean()):
            fit = before
        if not fit:
            return
        line, rows.slots[own] = self._fits[key] = fit
        rows.prefill[own], rows.spread[own] = line.at(tokens), line.spread
        rows.slope[own] = line.slope if line.slope > 5 * line.slope_error else np.nan
        most = line.slope or 2 * line.slope_error
        rows.slope_limit[own] = np.minimum(most, line.at(tokens) / np.maximum(tokens, 1))
