"""Jobs from a trace."""

from collections import Counter
from itertools import islice
from pathlib import Path

from llm_users.config import Config
from llm_users.errors import InputError
from llm_users.request import DEFAULT_SCENARIO
from llm_users.workload.files import read_trace
from llm_users.workload.job import Job, Turn
from llm_users.workload.room import CLIPPED, Room
from llm_users.workload.text import BLOCK_TOKENS

_ROWS_CHECKED = 20_000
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
        self._found = self._check()
        self._rows = iter(self._reader)
        self._lap = 0

    @property
    def warnings(self) -> list[str]:
        return [*self._found, *self._reader.warnings]

    def __next__(self) -> Job:
        row = next(self._rows, None)
        if row is None and self._speed is None:
            self._rows, self._lap = iter(self._reader), self._lap + 1
            row = next(self._rows, None)
        if row is None:
            raise StopIteration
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

    def _check(self) -> list[str]:
        room, found = self._room, []
        rows = list(islice(self._reader, _ROWS_CHECKED))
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
        if any((len(row.hash_ids) - 1) * BLOCK_TOKENS > row.input_tokens for row in rows):
            found.append(
                f"{self._name} has more hash_ids than its prompts have blocks of {BLOCK_TOKENS} tokens. "
                "If its blocks are smaller, prompts will share more than they did."
            )
        return found
