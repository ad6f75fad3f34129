"""Traces: recorded arrival times and lengths, in time order."""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

from llm_users.config import TraceWindow
from llm_users.datatypes.request import DEFAULT_SCENARIO
from llm_users.errors import InputError
from llm_users.limits import PROMPT_TOKENS
from llm_users.text.safe import one_line
from llm_users.workload import blocks
from llm_users.workload.files.data_file import (
    CHECKED_RECORDS,
    BadRecord,
    DataFile,
    Entry,
    Fields,
    Unusable,
    as_key,
    field_name,
    shown,
    take,
    to_fields,
    untaken,
)
from llm_users.workload.files.numbers import Numbers
from llm_users.workload.files.sessions import (
    LOOK_AHEAD,
    Row,
    conversations,
    hold_additions,
    job_of,
    without_template,
)
from llm_users.workload.files.tables import Table, open_records, skip_totals
from llm_users.workload.files.times import MICROSECONDS, Times
from llm_users.workload.files.trace_formats import (
    BAILIAN,
    EXPECTED,
    MOONCAKE,
    OWN,
    detect,
    stated_unit,
    time_columns,
)
from llm_users.workload.job import Job

_READ_AS_WHOLE = (
    "a session's prompts do not always grow by their replies, but input_length is read as the whole prompt; "
    "if it is only what a turn adds, name it new_input_length"
)
_READ_AS_ADDED = (
    "a session's later rows are too short to hold its history, so input_length is read as what a turn adds, "
    "and the history is sent before it; if it is the whole prompt, name it total_input_length"
)
_BATCH = 1000
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 8, 4, 2, 1)


class TraceFile(DataFile):
    """Checks the first rows on opening. Each iteration reads the file from the window's start."""

    def __init__(self, path: str | Path, window: TraceWindow | None, block_size: int | None) -> None:
        super().__init__(path)
        self._block_size = block_size
        self._window = window or TraceWindow()
        self._open()
        self._learn(list(self._sample(self._records.entries(), self._parse)))
        self._begun: Iterator[Row] | None = self._check()
        """The rows that `_check` began to read. The first iteration continues from them."""

    def __iter__(self) -> Iterator[Job]:
        rows, self._begun = self._begun or self._from_window_start(), None
        start = self._time_at(self._window.start)
        end = self._time_at(self._window.end) if self._window.end else math.inf
        rows, size = takewhile(lambda row: row.time < end, rows), self._block_size or 1
        rows = (without_template(row, self.template_tokens, size) for row in rows)
        if self.has_pauses:
            yield from conversations(rows, start, size, self._additions, self._skip_too_long)
        else:
            yield from (job_of(row, start, size) for row in rows)

    def _skip_too_long(self, row: Row) -> None:
        what = f"skipped # whose history is over {PROMPT_TOKENS:,} tokens, the limit"
        self._count(what, (row.place, row.line, None), "; split the session")

    def _time_at(self, seconds: float) -> int:
        """The trace's time that long after its first row."""
        return self._origin + round(seconds * MICROSECONDS)

    def _from_window_start(self) -> Iterator[Row]:
        start = self._time_at(self._window.start)
        rows = self._in_order(self._entries_near(start))
        return dropwhile(lambda row: row.time < start, rows)

    def _open(self) -> None:
        records = open_records(self._file, lambda names: detect(names) is not None, may_be_torn=True)
        line, written = records.names() if records else self._first_line()
        names = [field_name(name) for name in written]
        if records is None or (found := detect(names)) is None:
            raise self._file.error(
                line, f"found {one_line(', '.join(written), 120) or 'nothing'}, but {EXPECTED}"
            )
        self._records, self._format = records, found
        self._written = dict(zip(names, written, strict=True))
        times = ["start"] if found is OWN else time_columns(names)
        for name in (*times, *found.inputs, *found.outputs):
            if names.count(name) > 1 or len(times) > 1:
                twice = [each for each in written if field_name(each) in (times if name in times else [name])]
                raise self._file.error(
                    line, f"{' and '.join(twice)} could each be meant; remove or rename one"
                )
        self._time = times[0] if times else "timestamp"
        self._numbers = Numbers(records.dots_may_group)
        self._times = Times(
            self._written.get(self._time, self._time), stated_unit(self._time), found.unit, self._numbers
        )

    def _learn(self, sample: list[Row]) -> None:
        self.has_times = any(row.is_timed for row in sample)
        self.has_pauses = any(row.key is not None for row in sample)
        self.has_models = any(row.model for row in sample)
        if not self._block_size:
            with_ids = [(row.input_tokens, blocks.count(row.ids)) for row in sample if row.ids]
            self._block_size = _infer_block_size(with_ids, self._format.block_size)

    def _first_line(self) -> tuple[int, list[str]]:
        lines = ((number, [line]) for number, line in enumerate(self._file.lines(), 1) if line.strip())
        return next(lines, (1, []))

    def _check(self) -> Iterator[Row]:
        rows = self._in_order(self._records.entries())
        head = list(islice(rows, CHECKED_RECORDS + 1))
        if not head:
            raise InputError(" ".join([f"{self.path} has no row to send; add some.", *self.warnings]))
        self._origin = head[0].time
        self._additions = "newinputlength" in self._written
        is_stated = self._additions or "totalinputlength" in self._written
        if self._format is MOONCAKE and not is_stated and (reading := hold_additions(head)) is not None:
            self._additions = reading
            self._notes.append(_READ_AS_ADDED if self._additions else _READ_AS_WHOLE)
        if self._times.note:
            self._notes.append(self._times.note)
        if self._window.start:
            rows = self._from_window_start()
            head = list(islice(rows, 1))
            if not head or (head[0].time - self._origin) / MICROSECONDS >= (self._window.end or math.inf):
                raise InputError(
                    f"{self.path} has no row in workload.window, which starts {self._window.start:g} s after "
                    "the trace's first row; move or widen the window"
                )
        return chain(head, rows)

    def _entries_near(self, start: int) -> Iterator[Entry]:
        """Pass over the rows that surely come before `start`, parsing only one in each batch."""
        entries = self._records.entries()
        recent: deque[list[Entry]] = deque(maxlen=self._format.sorted_rows // _BATCH + 2)
        while batch := list(islice(entries, _BATCH)):
            recent.append(batch)
            with suppress(BadRecord, Unusable):
                if (row := self._parse(batch[-1])).is_timed and row.time >= start:
                    break
        return chain(*recent, entries)

    def _in_order(self, entries: Iterator[Entry]) -> Iterator[Row]:
        """Sort within a sliding window of rows. Rows of equal time keep their order."""
        waiting: list[Row] = []
        released = latest = -math.inf
        most = self._format.sorted_rows
        last_times: OrderedDict[str | None, int] = OrderedDict()
        for row in self._parse_all(entries, self._parse):
            if row.ids and not _fits(row.input_tokens, blocks.count(row.ids), size := self._block_size or 1):
                what = f"hash_ids are taken for {size} tokens each, which does not fit #"
                self._count(what, (row.place, row.line, None), "; set workload.block_size")
            if not row.is_timed:  # It stays behind the turn before it.
                time = max(last_times.get(row.key, latest), released)
                row = row._replace(time=0 if time == -math.inf else int(time))
            if row.key is not None:
                last_times[row.key] = row.time
                if len(last_times) > LOOK_AHEAD:
                    last_times.popitem(last=False)
            if row.time < released:
                self._skip_out_of_order(row)
                continue
            if row.time < latest and row.is_timed and row.key is None and self._format is not OWN:
                self._count("put # into time order", (row.place, row.line, None))
            latest = max(latest, row.time)
            if len(waiting) < most:
                heapq.heappush(waiting, row)
            else:
                row = heapq.heappushpop(waiting, row)
                released = row.time
                yield row
        yield from sorted(waiting)

    def _skip_out_of_order(self, row: Row) -> None:
        far = f"more than {self._format.sorted_rows:,} rows out of time order"
        if row.place < 2 * CHECKED_RECORDS:
            raise self._file.error(row.line, f"the row is {far}; sort the file by time, oldest first")
        self._count(f"skipped # {far}", (row.place, row.line, None), "; sort the file by time")

    def _parse(self, entry: Entry) -> Row:
        record = self._records.record(entry)
        fields = to_fields(record)
        needs_time = self._time in self._written
        scenario = take(fields, "scenario")
        time = take(fields, self._time) if needs_time or "sessionid" in self._written else None
        if isinstance(self._records, Table) and (scenario is None or time is None):
            skip_totals(record)
        if self._format is OWN and fields.get("attempt", 1) != 1:
            raise Unusable("that repeat a request, as workload.retries does again")
        key, follows, delay = self._links(fields)
        is_timed = time is not None or (needs_time and key is None)
        time = self._times.read(time) if is_timed else 0
        lengths = self._length(fields, self._format.inputs), self._length(fields, self._format.outputs)
        if not all(lengths):
            raise Unusable("with no tokens in or out, as a failed request has")
        ids = _hash_ids(take(fields, "hashids") or [])
        model, includes_template = None, False
        if "totalinputlength" in self._written:  # A published trace's models are not the target's.
            model = one_line(str(take(fields, "model") or "")) or None
            includes_template = str(take(fields, "includestemplate")).lower() == "true"
        if self._format is not OWN:
            self._note_unused(untaken(record, fields))
        name = one_line(str(scenario or "")) or DEFAULT_SCENARIO
        return Row(
            time, *entry[:2], *lengths, ids, name, is_timed, delay, key, follows, model, includes_template
        )

    def _links(self, fields: Fields) -> tuple[str | None, str | None, float]:
        """A row's key, the key of the row that it follows, and its pause in seconds."""
        if self._format is BAILIAN:
            for name in ("turn", "type"):  # They only describe what was recorded.
                take(fields, name)
            key, parent = (as_key(take(fields, name)) for name in ("chatid", "parentchatid"))
            return key, None if parent in ("-1", "None") else parent, 0
        if self._format is MOONCAKE and (session := take(fields, "sessionid")) is not None:
            delay = self._numbers.number(take(fields, "delay", "delayms") or 0, "delay")
            return as_key(session), as_key(session), max(delay, 0) / 1000
        return None, None, 0

    def _length(self, fields: Fields, names: tuple[str, ...]) -> int:
        for name in names:
            if (value := take(fields, name)) is not None:
                return self._numbers.tokens(value, self._written.get(name, name))
        if self._format is OWN:
            raise Unusable("whose lengths were not recorded")
        name = next(self._written[name] for name in names if name in self._written)
        raise BadRecord(f"{name} is missing; fill it in or remove the record")


def _fits(tokens: int, ids: int, size: int) -> bool:
    """A last, partial block has an id in some traces, and none in others."""
    return abs(ids * size - tokens) < size


def _infer_block_size(rows: list[tuple[int, int]], usual: int) -> int:
    """The size that fits most of these lengths and counts of ids, or the usual one if none fits half."""
    sizes = [usual, *_BLOCK_SIZES]
    for tokens, ids in sorted(rows, key=lambda row: row[1])[-1:]:  # The row with the most ids tells best.
        # Above 512, a row that gives the ids of only its first blocks would fit too.
        sizes += [size for size in (tokens // ids, tokens // ids + 1) if 0 < size < 512]
    fitting = {
        size: max(
            sum(rounded(tokens / size) == ids for tokens, ids in rows) for rounded in (math.ceil, math.floor)
        )
        for size in sizes
    }
    best = max(fitting, key=fitting.__getitem__)
    return best if 2 * fitting[best] > len(rows) else usual


def _hash_ids(value: Any) -> bytes:
    ids: Any = value.strip("[]").replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(ids, list):
        with suppress(ValueError):
            found = ids if {*map(type, ids)} <= {int} else [int(str(each).removesuffix(".0")) for each in ids]
            if not found or (min(found) >= -(2**63) and max(found) < 2**64):
                return blocks.pack(found) if found else b""
    raise BadRecord(f"hash_ids is {shown(value)}; write a list of whole numbers of at most 64 bits")
