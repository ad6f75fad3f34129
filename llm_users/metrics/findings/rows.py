"""Records as rows of numbers, in windows and a sample of bounded size. Times are ms into the load."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.config import Config
from llm_users.datatypes.record import TOUCHED_MS, Record
from llm_users.metrics.columns import fields_of, table_of
from llm_users.metrics.findings.gaps import read_gaps
from llm_users.metrics.histogram import Floats, Ints, Mask

WINDOW_ROWS = 50_000
WINDOW_GAPS = 500_000
SAMPLE_ROWS = 50_000
_BATCH_ROWS = 500
_BATCH_BYTES = 1 << 18

Rows = NDArray[Any]
"""Many are picked with `take` and `compress`, as indexing copies a field at a time."""

_COPIED = {
    "stage": "stage",
    "ttft": "ttft_ms",
    "tpot": "tpot_ms",
    "e2e": "e2e_ms",
    "input": "input_tokens",
    "output": "output_tokens",
    "cached": "cached_tokens",
    "ideal": "ideal_cached_tokens",
    "age_s": "prefix_age_s",
}
_FITTED = ("prefill", "spread", "slope", "slope_limit")  # see prefill.py
# NaN is unknown. `ttft`, `tpot` and `e2e` are known only for successes that we timed well.
ROW = np.dtype(
    [
        *((name, np.intp) for name in ("server", "target", "open", "slots")),
        *((name, bool) for name in ("measured", "served", "streamed", "held")),
        *((name, float) for name in (*_COPIED, "uncached", "start", "first", "last", "end")),
        *((name, float) for name in ("burst", "first_burst", "true_gap")),  # see gaps.py
        *((name, float) for name in _FITTED),
    ]
)
_NUMBERS = (*_COPIED.values(), "start", "late_ms", "warmup", "probe")


class Servers:
    """Numbers the servers, and the targets whose replicas they are."""

    def __init__(self, config: Config) -> None:
        self.urls: list[str | None] = []
        self._config = config
        self._known: dict[tuple[str, str | None, bool], tuple[int, int]] = {}
        self._servers: dict[tuple[int, str | None], int] = {}
        self._targets: dict[object, int] = {}

    def of(self, record: Record) -> tuple[int, int]:
        """The numbers of a record's server and target."""
        key = record.scenario, record.url, record.items is None
        return self._known.get(key) or self._known.setdefault(key, self._number(*key))

    def _number(self, scenario: str, url: str | None, generates: bool) -> tuple[int, int]:
        config = self._config
        named = next((each for each in config.workload.scenarios if each.name == scenario), None)
        own = config.target_of(named)
        # A locustfile may send to any target under any name.
        targets = (own, config.target, *config.targets.values())
        target = next((each for each in targets if url in each.urls), own)
        number = self._targets.setdefault((id(target), generates), len(self._targets))
        if (number, url) not in self._servers:
            self._servers[number, url] = len(self.urls)
            self.urls.append(url)
        return self._servers[number, url], number


def groups(numbers: Ints) -> list[Ints]:
    """For each value, the places that hold it."""
    return [np.flatnonzero(numbers == number) for number in np.flatnonzero(np.bincount(numbers))]


def open_at(starts: Floats, ends: Floats) -> Ints:
    """For each span, how many had begun and not ended at its start, itself included."""
    order = np.argsort(starts, kind="stable")
    counts = np.empty(len(starts), np.intp)
    counts[order] = np.arange(1, len(starts) + 1) - np.searchsorted(np.sort(ends), starts[order], "right")
    return np.maximum(counts, 1)


def open_weight(starts: Floats, ends: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Sorted times, and the total weight of the spans that are open after each."""
    times = np.concatenate((starts, ends))
    order = np.argsort(times, kind="stable")
    return times[order], np.cumsum(np.concatenate((weights, -weights))[order])


def windows(batches: Iterable[Sequence[Record]], servers: Servers) -> Iterator[tuple[Rows, Rows]]:
    """Rows, and the long gaps of their streams."""
    tables: list[Rows] = []
    long_gaps: list[Rows] = []
    count = gap_count = 0
    origin = None
    for records in _rebatch(batches):
        origin = records[0].start - records[0].elapsed if origin is None else origin
        rows, gaps = _rows(records, servers, origin)
        gaps["row"] += count
        tables.append(rows)
        long_gaps.append(gaps)
        count, gap_count = count + len(rows), gap_count + len(gaps)
        if count >= WINDOW_ROWS or gap_count >= WINDOW_GAPS:
            yield _joined(tables), _joined(long_gaps)
            count = gap_count = 0
    if tables:
        yield _joined(tables), _joined(long_gaps)


def _joined(tables: list[Rows]) -> Rows:
    """Empties the list, so that a window is held only once."""
    joined = np.concatenate(tables)
    tables.clear()
    return joined


def pick(rows: Rows, which: Mask, *fields: str) -> Rows:
    """A copy of some rows with only those fields, which is far smaller and quicker than one with all."""
    picked = np.empty(np.count_nonzero(which), [(name, ROW[name]) for name in fields])
    for name in fields:
        picked[name] = rows[name][which]
    return picked


def _rebatch(batches: Iterable[Sequence[Record]]) -> Iterator[list[Record]]:
    """The records that reached a server, cut so that the result does not depend on how they were read."""
    records: list[Record] = []
    size = 0
    for batch in batches:
        for record in batch:
            if record.e2e_ms is not None and record.status != "dropped":
                records.append(record)
                size += len(record.gaps)
                if len(records) >= _BATCH_ROWS or size >= _BATCH_BYTES:
                    yield records
                    records, size = [], 0
    if records:
        yield records


def _rows(records: list[Record], servers: Servers, origin: float) -> tuple[Rows, Rows]:
    rows, fields = np.zeros(len(records), ROW), fields_of(records)
    *copied, start, late, warmup, probe = table_of(fields, _NUMBERS)
    for name, column in zip(_COPIED, copied, strict=True):
        rows[name] = column
    rows["server"], rows["target"] = zip(*map(servers.of, records), strict=True)
    ok = np.array([status == "ok" for status in fields["status"]])
    rows["measured"] = (warmup == 0) & (probe == 0)
    rows["served"] = ok | ~np.isnan(rows["ttft"])
    rows["uncached"] = np.fmax(rows["input"] - np.fmax(rows["cached"], 0), 0)
    rows["start"] = (start - origin) * 1000
    rows["first"], rows["end"] = rows["start"] + rows["ttft"], rows["start"] + rows["e2e"]
    gaps = read_gaps(fields, rows)
    for name in ("ttft", "tpot", "e2e"):
        span = rows["last"] - rows["first"] if name == "tpot" else rows[name]
        spoiled = ~ok | (late > np.fmax(TOUCHED_MS, span / 10)) | (rows["held"] & (name != "e2e"))
        rows[name][spoiled] = np.nan
    for name in _FITTED:
        rows[name] = np.nan
    return rows, gaps


class RowSample:
    """An even sample, in the order of arrival. The same records give the same sample."""

    def __init__(self) -> None:
        self.rows: Rows = np.zeros(0, ROW)
        self._keys: Floats = np.zeros(0)
        self._random = np.random.default_rng(0)

    def add(self, rows: Rows) -> None:
        keys = np.concatenate((self._keys, self._random.random(len(rows))))
        kept = np.sort(np.argsort(keys)[:SAMPLE_ROWS])
        self.rows, self._keys = np.concatenate((self.rows, rows)) if len(self.rows) else rows, keys[kept]
        if len(kept) < len(keys):
            self.rows = self.rows.take(kept)
