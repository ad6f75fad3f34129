"""The tally's columns of many records, in windows and a sample of bounded size."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import asdict

from llm_users.config import Config
from llm_users.datatypes.record import TOUCHED_MS, Record
from llm_users.metrics.findings.gaps import Bursts, LongGaps, read_gaps
from llm_users.metrics.stats.arrays import Floats, Ints, Mask
from llm_users.metrics.tally.columns import Columns

WINDOW_ROWS = 50_000
WINDOW_GAPS = 500_000
SAMPLE_ROWS = 50_000
_MOST_MODELS = 8
"""Each model costs a fit, so any further ones count as one."""
_FEW_TOKENS = 5
_BATCH_ROWS = 500
_BATCH_BYTES = 1 << 18


class Rows(Bursts):
    """A row for each request, with the names and the units of `Columns`. NaN is unknown."""

    server: Ints
    target: Ints
    model: Ints
    stage: Floats
    measured: Mask
    served: Mask
    ok: Mask
    hung_up: Mask
    retry: Mask
    counted: Mask
    """It succeeded, and the server said how many tokens it gave."""
    has_gaps: Mask
    start: Floats
    first: Floats
    """Unknown for a reply that was not streamed."""
    last: Floats
    end: Floats
    ttft: Floats
    tpot: Floats
    e2e: Floats
    """These three are known only for successes that the tester timed well."""
    seen_ttft: Floats
    """Of every success, as the tables count it."""
    sent_ttft: Floats
    """Of every request with a first token, without the tester's lateness."""
    hidden: Floats
    """How long the server may have generated before its first text. Only its own count can show that."""
    late: Floats
    input: Floats
    output: Floats
    requested: Floats
    items: Floats
    cached: Floats
    uncached: Floats
    ideal: Floats
    prefix_age_s: Floats
    # `PrefillFits.split` fills in the rest.
    open: Ints
    """The requests that were open on its server when it started."""
    slots: Ints
    """How many its server runs at once, or 0 if no limit shows."""
    prefill: Floats
    spread: Floats
    slope: Floats
    """Prefill's milliseconds for each token, where that is well known."""
    slope_limit: Floats


class Servers:
    """Numbers the servers, the targets whose replicas they are, and the models that they serve."""

    def __init__(self, config: Config) -> None:
        self.urls: list[str | None] = []
        self._config = config
        self._known: dict[tuple[str, str | None, bool, str | None], tuple[int, int, int]] = {}
        self._servers: dict[tuple[int, str | None], int] = {}
        self._targets: dict[object, int] = {}
        self._models: dict[object, int] = {}

    def of(self, record: Record) -> tuple[int, int, int]:
        """The numbers of a record's server, target and model."""
        key = record.scenario, record.url, record.items is None, record.model
        return self._known.get(key) or self._known.setdefault(key, self._number(*key))

    def _number(
        self, scenario: str, url: str | None, generates: bool, answered: str | None
    ) -> tuple[int, int, int]:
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
        asked = str(named.model if named and named.model else target.model)
        model = self._models.setdefault((asked, answered), len(self._models))
        return self._servers[number, url], number, min(model, _MOST_MODELS)


def windows(batches: Iterable[Sequence[Record]], servers: Servers) -> Iterator[tuple[Rows, LongGaps]]:
    """Rows, and the long gaps of their streams."""
    tables: list[Rows] = []
    long_gaps: list[LongGaps] = []

    def window() -> tuple[Rows, LongGaps]:
        """Empties the lists, so that a window is held only once."""
        joined = Rows.joined(tables), LongGaps.joined(long_gaps)
        del tables[:], long_gaps[:]
        return joined

    count = gap_count = 0
    began = None
    for records in _rebatch(batches):
        began = records[0].start - records[0].elapsed if began is None else began
        rows, gaps = _rows(Columns(records, began), servers)
        gaps.row += count
        tables.append(rows)
        long_gaps.append(gaps)
        count, gap_count = count + len(rows), gap_count + len(gaps)
        if count >= WINDOW_ROWS or gap_count >= WINDOW_GAPS:
            yield window()
            count = gap_count = 0
    if tables:
        yield window()


def _rebatch(batches: Iterable[Sequence[Record]]) -> Iterator[list[Record]]:
    """The records that reached a server, cut so that the result does not depend on how they were read.

    Each attempt is timed from its own start, as the server saw it.
    """
    records: list[Record] = []
    size = 0
    for batch in batches:
        for record in batch:
            if record.e2e_ms is not None and record.status != "dropped":
                records.append(record.timed_from(0) if record.retry_wait_ms else record)
                size += len(record.gaps)
                if len(records) >= _BATCH_ROWS or size >= _BATCH_BYTES:
                    yield records
                    records, size = [], 0
    if records:
        yield records


def _rows(c: Columns, servers: Servers) -> tuple[Rows, LongGaps]:
    count, has_gaps = len(c.records), c.streamed & (c.gap_counts > 0)
    bursts, long_gaps = read_gaps(c, has_gaps)
    server, target, model = np.array(list(map(servers.of, c.records)), np.intp).T

    def if_timed_well(figure: Floats, span: Floats, spoiled: Mask | bool) -> Floats:
        return np.where(~c.ok | (c.late > np.fmax(TOUCHED_MS, span / 10)) | spoiled, np.nan, figure)

    counted = c.ok & (c.numbered("counted_by", lambda way: way == "server") > 0)
    rows = Rows(
        **asdict(bursts),
        server=server,
        target=target,
        model=model,
        stage=c.column("stage"),
        measured=c.measured & ~c.probe,
        served=c.ok | c.streamed,
        ok=c.ok,
        hung_up=c.unfinished,
        retry=c.column("attempt") > 1,
        counted=counted,
        has_gaps=has_gaps,
        start=c.start,
        first=np.where(c.streamed, c.first, np.nan),
        last=np.where(c.streamed, c.last, np.nan),
        end=c.end,
        ttft=if_timed_well(c.ttft, c.ttft, bursts.held),
        tpot=if_timed_well(c.tpot, (c.last - c.first) * 1000, bursts.held),
        e2e=if_timed_well(c.e2e, c.e2e, False),
        seen_ttft=np.where(c.ok, c.ttft, np.nan),
        sent_ttft=c.ttft - c.lag - c.late_first,
        hidden=np.where(bursts.held | (~counted & (c.output < c.requested)), np.nan, _hidden_ms(c)),
        late=c.late,
        input=c.input,
        output=c.output,
        requested=c.requested,
        items=c.items,
        cached=c.cached,
        uncached=np.fmax(c.input - np.fmax(c.cached, 0), 0),
        ideal=c.ideal,
        prefix_age_s=c.prefix_age_s,
        open=np.zeros(count, np.intp),
        slots=np.zeros(count, np.intp),
        prefill=np.full(count, np.nan),
        spread=np.full(count, np.nan),
        slope=np.full(count, np.nan),
        slope_limit=np.full(count, np.nan),
    )
    return rows, long_gaps


def _hidden_ms(c: Columns) -> Floats:
    """The time of the tokens that TPOT leaves out, or of a few that had no event, such as opening marks."""
    untimed = c.output - 1 - 1000 * (c.last - c.first) / np.where(c.tpot > 0, c.tpot, np.nan)
    unseen = c.output - 1 - c.gap_counts
    tokens = np.maximum(untimed, unseen * (unseen <= np.fmax(_FEW_TOKENS, c.output / 20)))
    # A reply that ends by itself has a last token without text.
    return np.where(
        c.streamed & (c.output == 1), 0, np.maximum(tokens - (c.output < c.requested), 0) * c.tpot
    )


class RowSample:
    """An even sample, in the order of arrival. The same records give the same sample."""

    def __init__(self) -> None:
        self.rows: Rows | None = None
        self.added = 0
        self._keys: Floats = np.zeros(0)
        self._random = np.random.default_rng(0)

    def add(self, rows: Rows) -> None:
        self.added += len(rows)
        keys = np.concatenate((self._keys, self._random.random(len(rows))))
        kept = np.sort(np.argsort(keys)[:SAMPLE_ROWS])
        if self.rows:
            earlier = kept < len(self.rows)
            self.rows = Rows.joined(
                [self.rows.take(kept[earlier]), rows.take(kept[~earlier] - len(self.rows))]
            )
        else:
            self.rows = rows if len(kept) == len(rows) else rows.take(kept)
        self._keys = keys[kept]
