"""Finds the token times that a pause of this process may have delayed, and bursts with another cause.

A token that waits in the socket keeps the kernel's time. It loses that only where a later segment joins
it, as a read has the time of its last segment; or where the kernel gives no times.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llm_users.clients.reply import LateRead, Reply

_BURST = 10
"""This many events at once are more than speculative decoding gives."""
_BURST_SECONDS = 0.001
_SURELY_MERGED = 0.025
_FEWEST_GAPS_FOR_A_MEAN = 5


class Lateness(NamedTuple):
    first: float = 0.0
    """The most seconds by which the first token's time is too late."""
    last: float = 0.0
    """The same for the last token, and the end."""
    gaps: tuple[int, ...] = ()
    """The gaps that a pause of ours mostly explains. Gap i lies between `times[i]` and `times[i + 1]`."""


def lateness(reply: Reply) -> Lateness:
    if not reply.late_reads:
        return Lateness()
    times = reply.times
    # A vendor's client is timed before it is known whether the response holds a token.
    reads = [read._replace(events=0) if read.first == len(times) else read for read in reply.late_reads]
    reads = [read for read in reads if _moved_a_time(read, times)]
    gaps = {gap for read in reads for gap in _gaps_explained(read, times)}
    first = max((_first_moved_by(read, times) for read in reads if read.events and not read.first), default=0)
    closing = [read for read in reads if read.first + read.events == len(times)]
    last = max((_last_moved_by(read, times, gaps) for read in closing), default=0)
    return Lateness(first, last, tuple(sorted(gaps)))


def _moved_a_time(read: LateRead, times: Sequence[float]) -> bool:
    if not read.stamped or read.events < 2:
        return True
    # Events that the server sent together would have shared a read even without the pause.
    apart = (read.events - 1) * (times[-1] - times[0]) / (len(times) - 1)
    return read.unwatched > min(apart / 2, _SURELY_MERGED)


def _gaps_explained(read: LateRead, times: Sequence[float]) -> range:
    """Events that share a read get the same time, so their real gaps end up in the gap before them."""
    first = read.first
    if read.events < (2 if read.stamped else 1):
        return range(0)
    before = first > 0 and read.unwatched > (times[first] - times[first - 1]) / 2
    return range(first - before, first + read.events - 1)


def _first_moved_by(read: LateRead, times: Sequence[float]) -> float:
    if not read.stamped:
        return read.unwatched
    later_gaps = len(times) - read.events
    if read.events > 1 and later_gaps < _FEWEST_GAPS_FOR_A_MEAN:
        return read.unwatched
    # The first token came earlier by the gaps inside this read. Take each as twice the later mean gap.
    return min(read.unwatched, 2 * (read.events - 1) * (times[-1] - times[0]) / max(later_gaps, 1))


def _last_moved_by(read: LateRead, times: Sequence[float], late_gaps: set[int]) -> float:
    """With kernel times, the last token has the time of the closing events.

    That is off only if they trailed it, which shows as more time than the longest gaps account for.
    """
    if not read.stamped:
        return read.unwatched
    usual = [times[gap + 1] - times[gap] for gap in range(read.first - 1) if gap not in late_gaps]
    if not usual:
        return 0.0
    return max(0.0, min(read.unwatched, times[-1] - times[read.first - 1] - read.events * max(usual)))


def looks_buffered(reply: Reply) -> bool:
    """Whether much of the stream came in large bursts that no pause of ours explains."""
    if reply.held_for_ack:
        return False  # That burst has a warning of its own.
    times = reply.times
    starts = range(0, len(times) - _BURST + 1, len(times) // 24 + 1)
    bursts = [start for start in starts if times[start + _BURST - 1] - times[start] < _BURST_SECONDS]
    for read in reply.late_reads if bursts else ():
        if read.segments is None or read.events < _BURST * read.segments:
            bursts = [start for start in bursts if not read.first - _BURST < start < read.first + read.events]
    return bool(bursts) and 4 * len(bursts) >= len(starts)


def opens_with_a_burst(times: Sequence[float]) -> bool:
    """Whether more events came with the second one than come together later on."""
    later = [time for time in times if time > times[1]]
    burst = times.count(times[1])
    return len(later) < burst or len(later) < 0.75 * burst * len(set(later))
