"""What the gaps between tokens tell of each stream: its long gaps, and whether it came in bursts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.metrics.columns import Fields, gaps_of, late_gaps_of
from llm_users.metrics.histogram import Floats, Ints, Mask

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

GAP = np.dtype([("row", np.intp), ("start", float), ("end", float), ("excess", float), ("ours", bool)])


def _read_bursts(gaps: Floats, row: np.void) -> None:
    """A stream that was held comes in bursts throughout, but for the first event perhaps.

    Its row gets the events in its early bursts, and the gap that its tokens had before they were held.
    """
    breaks = np.flatnonzero(gaps > _BETWEEN_BURSTS_MS)
    sizes = np.diff(breaks, prepend=-1, append=len(gaps))
    if sizes[sizes >= _LEAST_BURST].sum() > _HELD_SHARE * len(gaps) and sizes[:2].max() >= _LEAST_BURST:
        row["held"], row["burst"], row["first_burst"] = True, sizes[:2].max(), sizes[0]
        if len(breaks):
            row["true_gap"] = gaps.sum() / (len(gaps) + 1 - sizes[0])


def read_gaps(fields: Fields, rows: NDArray[Any]) -> NDArray[Any]:
    """Fill in the rows' `streamed`, `last` and what tells of bursts, and return the long gaps."""
    gaps, counts = gaps_of(fields)
    ends = np.cumsum(counts)
    begins = ends - counts

    def sums(values: Floats | Mask) -> Floats:
        totals = np.zeros(len(counts))
        totals[counts > 0] = np.add.reduceat(values, begins[counts > 0], dtype=float) if len(values) else 0
        return totals

    # The usual gap is a mean without bursts and without outliers, which costs less than a median.
    total, apart = sums(gaps), gaps >= TOGETHER_MS
    separate = sums(apart)
    ordinary = apart & (gaps <= np.repeat(1.5 * total / np.maximum(separate, 1), counts))
    usual = sums(gaps * ordinary) / np.maximum(sums(ordinary), 1)

    rows["streamed"] = (counts > 0) & ~np.isnan(rows["first"])
    rows["last"] = rows["first"] + total
    rows["true_gap"] = np.nan
    bursty = (separate <= (1 - _HELD_SHARE) * counts) & ((usual >= _HELD_GAP_MS) | (separate == 0))
    bursty &= ~np.array(fields["touched"])
    for row in np.flatnonzero(rows["streamed"] & (bursty | fields["buffered"])):
        _read_bursts(gaps[begins[row] : ends[row]], rows[row])

    least = np.where(
        rows["streamed"] & ~rows["held"], np.maximum(LONG_FACTOR * usual, usual + LONG_MS), np.inf
    )
    places = np.flatnonzero(gaps > np.repeat(least, counts))
    long = np.zeros(len(places), GAP)
    if not len(places):
        return long
    owners: Ints = np.searchsorted(ends, places, "right")
    reached = np.concatenate(([0.0], np.cumsum(gaps)))
    long["row"] = owners
    long["start"] = rows["first"][owners] + reached[places] - reached[begins[owners]]
    long["end"] = long["start"] + gaps[places]
    long["excess"] = gaps[places] - usual[owners]

    marked = late_gaps_of(fields, counts)[places]
    late = np.array(fields["late_ms"])
    # Records with no id are from before `late_gaps`. There a late read shows as a gap and then a burst.
    unflagged = np.array([each is None for each in fields["id"]])[owners]
    caught_up = ~apart[np.minimum(places + 1, ends[owners] - 1)]
    long["ours"] = marked | (late[owners] > long["excess"] / 2) | (unflagged & caught_up)
    return long
