"""What the gaps between tokens tell of each stream: its long gaps, and whether it came in bursts."""

import numpy as np

from llm_users.metrics.findings.table import Table
from llm_users.metrics.stats.arrays import Floats, Ints, Mask
from llm_users.metrics.tally.columns import Columns

TOGETHER_MS = 0.3
"""Events closer than this arrived together."""
LONG_FACTOR = 3
LONG_MS = 25.0
"""A long gap is this many times the stream's usual one, and this much longer."""
_LEAST_BURST = 4
_HELD_SHARE = 0.75
_HELD_GAP_MS = 100.0
"""Speculative decoding gives bursts too, but smaller ones, or more often."""
_BETWEEN_BURSTS_MS = 5.0
"""A proxy may need several writes to pass on one burst."""


class LongGaps(Table):
    row: Ints
    start: Floats
    end: Floats
    excess: Floats
    """How many milliseconds longer it was than the stream's usual gap."""
    by_tester: Mask


class Bursts(Table):
    held: Mask
    """The stream came in bursts throughout. Its first event may have come alone."""
    burst: Floats
    """The events in the larger of its first two bursts."""
    first_burst: Floats
    true_gap: Floats
    """The gap that its tokens had before they were held."""


def _bursts_of(c: Columns, suspects: Mask) -> Bursts:
    count = len(suspects)
    found = Bursts(np.zeros(count, bool), np.zeros(count), np.zeros(count), np.full(count, np.nan))
    for row in np.flatnonzero(suspects):
        gaps = c.gaps[c.first_gaps[row] :][: c.gap_counts[row]]
        breaks = np.flatnonzero(gaps > _BETWEEN_BURSTS_MS)
        sizes = np.diff(breaks, prepend=-1, append=len(gaps))
        if sizes[sizes >= _LEAST_BURST].sum() > _HELD_SHARE * len(gaps) and sizes[:2].max() >= _LEAST_BURST:
            found.held[row], found.burst[row], found.first_burst[row] = True, sizes[:2].max(), sizes[0]
            if len(breaks):
                found.true_gap[row] = gaps.sum() / (len(gaps) + 1 - sizes[0])
    return found


def read_gaps(c: Columns, has_gaps: Mask) -> tuple[Bursts, LongGaps]:
    gaps, counts = c.gaps, c.gap_counts

    def sums(values: Floats | Mask) -> Floats:
        totals = np.zeros(len(counts))
        totals[counts > 0] = (
            np.add.reduceat(values, c.first_gaps[counts > 0], dtype=float) if len(values) else 0
        )
        return totals

    # The usual gap is a mean without bursts and without outliers, which costs less than a median.
    total, apart = sums(gaps), gaps >= TOGETHER_MS
    separate = sums(apart)
    ordinary = apart & (gaps <= np.repeat(1.5 * total / np.maximum(separate, 1), counts))
    usual = sums(gaps * ordinary) / np.maximum(sums(ordinary), 1)

    bursty = (separate <= (1 - _HELD_SHARE) * counts) & ((usual >= _HELD_GAP_MS) | (separate == 0))
    bursts = _bursts_of(c, has_gaps & ((bursty & ~c.touched & ~c.read_late) | c.buffered))

    least = np.where(has_gaps & ~bursts.held, np.maximum(LONG_FACTOR * usual, usual + LONG_MS), np.inf)
    places = np.flatnonzero(gaps > np.repeat(least, counts))
    owners = np.searchsorted(c.first_gaps + counts, places, "right")
    ends, excess = c.gap_ends[places], gaps[places] - usual[owners]
    backed_up = c.read_late & (bursty | c.flag("buffered"))
    by_tester = ~c.own_gaps[places] | (c.late[owners] > excess / 2) | backed_up[owners]
    return bursts, LongGaps(owners, ends - gaps[places] / 1000, ends, excess, by_tester)
