"""The data for a picture of the streams around a pause. Times are ms from the pause's start."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest

import numpy as np

from llm_users.datatypes.record import Record
from llm_users.metrics.findings.pauses import Pause
from llm_users.metrics.findings.rows import Servers
from llm_users.metrics.histogram import Json

MOST_STREAMS = 24
MOST_TICKS = 200
_MOST_ARRIVALS = 6


def around(pause: Pause, batches: Iterable[Sequence[Record]], servers: Servers) -> Json:
    margin = min(max(1.5 * pause.ms, 300), 3000)
    begin, end = -margin, pause.ms + margin

    def nearby() -> Iterator[tuple[float, float, Record]]:
        for batch in batches:
            for record in batch:
                if record.ttft_ms is None or record.e2e_ms is None:
                    continue
                sent = record.elapsed * 1000 - pause.start
                if sent < pause.ms and sent + record.e2e_ms > 0 and servers.of(record)[0] == pause.server:
                    yield sent, sent + record.ttft_ms, record

    # These were open at one moment, so the load bounds their number.
    streams = sorted(nearby(), key=lambda stream: stream[1])
    arrivals = nlargest(
        _MOST_ARRIVALS,
        (stream for stream in streams if pause.ms / 2 < stream[1] < end),
        key=lambda stream: (stream[2].input_tokens or 0) - (stream[2].cached_tokens or 0),
    )
    running = [stream for stream in streams if stream[1] <= pause.ms / 2]
    running = running[:: len(running) // (MOST_STREAMS - _MOST_ARRIVALS + 1) + 1]

    def row(sent: float, first: float, record: Record) -> Json:
        times = first + np.concatenate(([0.0], np.cumsum(record.gaps_ms)))
        times = times[(times >= begin) & (times <= end)]
        return {
            "id": record.id,
            "input_tokens": record.input_tokens,
            "cause": pause.in_prefill and bool(arrivals) and record is arrivals[0][2],
            "wait_ms": [round(max(sent, begin), 1), round(first, 1)] if first > begin else None,
            "tokens_ms": np.round(times[:: len(times) // (MOST_TICKS + 1) + 1], 1).tolist(),
        }

    return {
        "at_s": round(pause.start / 1000, 3),
        "pause_ms": round(pause.ms, 1),
        "from_ms": round(begin, 1),
        "to_ms": round(end, 1),
        "streams": [row(*stream) for stream in (*arrivals, *running)],
    }
