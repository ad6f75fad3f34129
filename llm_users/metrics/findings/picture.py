"""The data for a picture of the streams around a pause. Times are ms from the pause's start."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from llm_users.datatypes.record import Record
from llm_users.metrics.findings.pauses import Pause
from llm_users.metrics.findings.rows import Servers

MOST_STREAMS = 24
MOST_TICKS = 200
_MOST_ARRIVALS = 6


class StreamPicture(Struct):
    cause: bool
    """Whether its prefill is the likely cause of the pause."""
    wait_ms: tuple[float, float] | None
    tokens_ms: list[float]


class PausePicture(Struct):
    at_s: float
    pause_ms: float
    from_ms: float
    to_ms: float
    cause_tokens: int | None
    """The length of the prompt that is the likely cause, if there is one."""
    streams: list[StreamPicture]


class _Stream(NamedTuple):
    sent: float
    first: float
    record: Record


def picture_of(pause: Pause, batches: Iterable[Sequence[Record]], servers: Servers) -> PausePicture:
    margin = min(max(1.5 * pause.ms, 300), 3000)
    begin, end = -margin, pause.ms + margin

    def nearby() -> Iterator[_Stream]:
        for batch in batches:
            for record in batch:
                if record.ttft_ms is None or record.e2e_ms is None:
                    continue
                sent = (record.elapsed - pause.start) * 1000
                if sent < pause.ms and sent + record.e2e_ms > 0 and servers.of(record)[0] == pause.server:
                    yield _Stream(sent, sent + record.ttft_ms, record)

    # These were open at one moment, so the load bounds their number.
    streams = sorted(nearby(), key=lambda stream: stream.first)
    arrivals = nlargest(
        _MOST_ARRIVALS,
        (stream for stream in streams if pause.ms / 2 < stream.first < end),
        key=lambda stream: (stream.record.input_tokens or 0) - (stream.record.cached_tokens or 0),
    )
    running = [stream for stream in streams if stream.first <= pause.ms / 2]
    running = running[:: len(running) // (MOST_STREAMS - _MOST_ARRIVALS + 1) + 1]
    cause = arrivals[0].record if pause.in_prefill and arrivals else None

    def drawn(sent: float, first: float, record: Record) -> StreamPicture:
        times = first + np.concatenate(([0.0], np.cumsum(record.gaps_ms)))
        times = times[(times >= begin) & (times <= end)]
        return StreamPicture(
            cause=record is cause,
            wait_ms=(round(max(sent, begin), 1), round(first, 1)) if first > begin else None,
            tokens_ms=np.round(times[:: len(times) // (MOST_TICKS + 1) + 1], 1).tolist(),
        )

    return PausePicture(
        at_s=round(pause.start, 3),
        pause_ms=round(pause.ms, 1),
        from_ms=round(begin, 1),
        to_ms=round(end, 1),
        cause_tokens=cause.input_tokens or 0 if cause else None,
        streams=[drawn(*stream) for stream in (*arrivals, *running)],
    )
