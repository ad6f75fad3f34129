"""Jobs from a trace."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import gevent

from llm_users.config import Config
from llm_users.errors import InputError
from llm_users.request import DEFAULT_SCENARIO
from llm_users.workload.files import TraceRow, read_trace
from llm_users.workload.job import Job, Turn
from llm_users.workload.room import CLIPPED, Room

_ROWS_CHECKED = 10_000
"""Rows that are read before the load begins. A trace of any size must start in seconds."""


class Replay:
    """Plays a trace once at its own times, or goes round it for its lengths."""

    def __init__(self, config: Config, room: Room, counts: Counter[str]) -> None:
        workload = config.workload
        assert workload.trace
        self._name = Path(workload.trace).name
        self._reader = read_trace(workload.trace, workload.window)
        self._speed = workload.speed if config.plays_trace else None
        self._room = room
        self._counts = counts
        # A reader is slow to give its first row, so the first rows are kept from here on.
        self._rest = iter(self._reader)
        self._head = list(islice(self._rest, _ROWS_CHECKED))
        self._found = self._check(self._head)
        self._rows = iter(self._head)
        self._reopening: Any = None
        self._lap = 0

    @property
    def warnings(self) -> list[str]:
        return [*self._found, *self._reader.warnings]

    def __next__(self) -> Job:
        row = self._next_row()
        lengths = row.input_tokens, row.output_tokens
        if self._room.spare(*lengths) < 0:
            lengths = self._room.clip(*lengths)
            self._counts[CLIPPED] += 1
        return Job(
            0,
            [Turn(*lengths)],
            at=None if self._speed is None else row.at / self._speed,
            scenario=row.scenario or DEFAULT_SCENARIO,
            hash_ids=row.hash_ids,
            lap=self._lap,
        )

    def _next_row(self) -> TraceRow:
        if row := next(self._rows, None):
            return row
        if (reopening := self._reopening) is not None:
            rest = reopening.get()
            if self._reopening is reopening:  # Another greenlet may have been waiting too.
                self._rest, self._reopening = rest, None
            return self._next_row()
        if row := next(self._rest, None):
            return row
        if self._speed is not None:
            raise StopIteration
        self._rows, self._lap = iter(self._head), self._lap + 1
        if len(self._head) == _ROWS_CHECKED:
            self._reopening = gevent.get_hub().threadpool.spawn(self._after_head)
        return next(self._rows)

    def _after_head(self) -> Iterator[TraceRow]:
        rows = iter(self._reader)
        next(islice(rows, _ROWS_CHECKED - 1, None), None)
        return rows

    def _check(self, rows: list[TraceRow]) -> list[str]:
        room, found = self._room, []
        if not rows:
            raise InputError(f"{self._name} has no request to play. Check the file, and `workload.window`.")
        if over := [row for row in rows if room.spare(row.input_tokens, row.output_tokens) < 0]:
            worst = min(over, key=lambda row: room.spare(row.input_tokens, row.output_tokens))
            first = "the first " if len(rows) == _ROWS_CHECKED else ""
            what = f"{len(over)} of {first}{len(rows)} rows of {self._name} are too long, with up to"
            found.append(room.judge(what, worst.input_tokens, worst.output_tokens))
        elif room.limited and len(rows) == _ROWS_CHECKED:
            found.append(
                f"The first {len(rows)} rows of {self._name} fit the server's limits. "
                "Any later row that does not will be clipped."
            )
        return found
