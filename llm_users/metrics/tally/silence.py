"""When the whole server sent nothing, although requests were open.

A frozen server delays only the few requests of a closed loop that are open, so no percentile shows it.
Two things are kept, each in bounded memory: the times at which anything arrived, and the long waits.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from llm_users.metrics.stats.arrays import Floats, Mask, ratio, tidy
from llm_users.metrics.summary import Silence
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.columns import SILENCE_MS, TIMES_USUAL
from llm_users.metrics.tally.hung import Wait, Waits

Span = tuple[float, float]

_LONG = SILENCE_MS / 1000
_MOST_KEPT = 20_000
_COLD_SHARE = 0.25
_TIMES_PREFILL = 3
"""A prefill may hold up every stream, so a silence must also be this many times the median TTFT."""


class SilenceTracker:
    """Times are seconds since the load began."""

    def __init__(self) -> None:
        self._heard_from, self._heard_to = np.empty(0), np.empty(0)
        """Stretches in which the server was never quiet for long."""
        self._waits = np.empty((0, 5))
        """The start and the end of each long wait, 1 if its reply had begun, and its request's two sizes."""

    def add(self, batch: Batch, which: Mask) -> None:
        """A pause of ours counts as hearing from the server, as it may have sent something."""
        long = (batch.gaps >= SILENCE_MS) & batch.own_gaps
        if not which.all():
            long &= which[batch.gap_owners]
        resumed = batch.gap_ends[long]
        interrupted = batch.gap_owners[long] if long.any() else np.zeros(0, np.intp)
        paused = resumed - batch.gaps[long] / 1000
        heard = (batch.streamed | batch.answered) & which
        first = batch.first - np.where(batch.streamed, batch.late_first, batch.late_last) / 1000
        quiet_from = batch.end - batch.silent / 1000
        last = np.where(batch.answered, batch.end, np.maximum(quiet_from, batch.last))
        self._hear(np.concatenate((first[heard], resumed)), np.concatenate((last[heard], paused)))

        sent, never_ended = batch.due + batch.lag / 1000, batch.sent & ~batch.answered & which
        begins = np.concatenate((sent[heard], paused, quiet_from[never_ended]))
        ends = np.concatenate((first[heard], resumed, batch.end[never_ended]))
        # Requests that are given up before any reply may together cover a long silence, one after another.
        in_vain = np.concatenate(
            (np.zeros(len(ends) - never_ended.sum(), bool), ~batch.streamed[never_ended])
        )
        if (long := (ends - begins >= _LONG) | in_vain).any():
            begun = np.concatenate((np.zeros(heard.sum()), np.ones(len(paused)), batch.streamed[never_ended]))
            sizes = batch.sizes[
                np.concatenate((np.flatnonzero(heard), interrupted, np.flatnonzero(never_ended)))
            ]
            self._keep(np.column_stack((begins, ends, begun, sizes))[long].astype(np.float64))

    def _hear(self, begins: Floats, ends: Floats) -> None:
        if not len(begins):
            return
        begins = np.sort(np.concatenate((self._heard_from, begins)))
        ends = np.sort(np.concatenate((self._heard_to, ends)))
        breaks = begins[1:] - ends[:-1]
        kept = np.flatnonzero(breaks >= _LONG)
        if len(kept) > _MOST_KEPT:
            kept = np.sort(kept[np.argsort(breaks[kept])[-_MOST_KEPT // 2 :]])
        self._heard_from, self._heard_to = (
            np.append(begins[0], begins[kept + 1]),
            np.append(ends[kept], ends[-1]),
        )

    def _keep(self, waits: Floats) -> None:
        self._waits = waits = np.concatenate((self._waits, waits))
        if len(waits) > _MOST_KEPT:
            begins, ends = self._quiet()
            waits = waits[np.searchsorted(begins, waits[:, 1]) > np.searchsorted(ends, waits[:, 0], "right")]
            self._waits = waits[np.argsort(waits[:, 0] - waits[:, 1])[: _MOST_KEPT // 2]]

    def _quiet(self) -> tuple[Floats, Floats]:
        """The stretches in which some request waited, and nothing was heard."""
        edges = (self._heard_from, self._heard_to, self._waits[:, 0], self._waits[:, 1])
        # A sweep over the edges: each wait adds 1, and hearing from the server outweighs them all.
        outweighs_all = len(self._waits) + 1
        times = np.concatenate(edges)
        steps = np.repeat([-outweighs_all, outweighs_all, 1, -1], [len(each) for each in edges])
        order = np.argsort(times, kind="stable")
        changes = np.diff((np.cumsum(steps[order]) > 0).astype(np.intp), prepend=0)
        begins, ends = times[order][changes > 0], times[order][changes < 0]
        return begins[ends > begins], ends[ends > begins]

    def spans(self, waits: Waits, stage_at: Callable[[float], int]) -> list[Span]:
        """The quiet stretches that are as long as the silence of a hung request.

        Those with nothing heard between them count together, though no request was open in between.
        """
        spans: list[Span] = []
        begins, ends = self._quiet()
        heard_before = np.searchsorted(self._heard_from, begins, "right")
        totals = np.bincount(heard_before, ends - begins)
        for index in np.flatnonzero(totals >= _LONG).tolist():
            its = list(
                zip(begins[heard_before == index].tolist(), ends[heard_before == index].tolist(), strict=True)
            )
            begin, end = its[0][0], its[-1][1]
            waiting = self._waits[(self._waits[:, 0] < end) & (self._waits[:, 1] >= begin + 1e-3)]
            # Leave this silence's own waits out of the baseline p99. At the start of a run they stay in, as
            # the first requests fill the server's caches, unless they took much of the run.
            together = len(waiting) > 1 and len(self._heard_from) > 0
            together = together and (begin > self._heard_from[0] or end > _COLD_SHARE * self._heard_to[-1])
            cells, unbegun = waits.during(stage_at(begin)), waiting[waiting[:, 2] == 0]
            kinds: list[Wait] = ["gap" if len(unbegun) < len(waiting) else "first", "whole"]
            sizes = np.vstack(([1, 1], unbegun[:, 3:]))
            usual = waits.usual(cells, kinds, sizes, left_out=len(waiting) * together)
            prefill = waits.usual(cells, ["first", "whole"], sizes, 0.5)
            for_any, *by_size = np.maximum(TIMES_USUAL * usual, _TIMES_PREFILL * prefill) / 1000
            # A large request explains no more than its own wait.
            explained = np.minimum(by_size, unbegun[:, 1] - unbegun[:, 0] + _LONG).max(initial=for_any)
            if totals[index] >= explained:
                spans += its
        return spans


def joined(spans: Iterable[Span]) -> list[Span]:
    """In their order, and those that overlap as one."""
    found: list[Span] = []
    for begin, end in sorted(spans):
        if found and begin < found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((begin, end))
    return found


def silence_figures(spans: list[Span], begin: float, end: float, left_out: Sequence[Span] = ()) -> Silence:
    """`left_out` are times that do not count, in their order."""
    edges = np.clip([begin, *(edge for span in left_out for edge in span), end], begin, end).tolist()
    counted = list(zip(edges[::2], edges[1::2], strict=True))
    inside = [
        (min(high, last) - max(low, first), max(low, first))
        for low, high in spans
        for first, last in counted
        if low < last and high > first and last > first
    ]
    total, (longest, at) = sum(seconds for seconds, _ in inside), max(inside, default=(0, None))
    share = ratio(total, sum(last - first for first, last in counted))
    return Silence(tidy(total), tidy(longest), None if at is None else tidy(at), share)
