"""Jobs from the user's own prompts, which are read and counted ahead in another thread."""

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import gevent
from gevent.monkey import get_original

from llm_users.config import Scenario, Workload
from llm_users.errors import InputError
from llm_users.workload.files import OwnPrompt, read_prompts
from llm_users.workload.job import Job, Turn
from llm_users.workload.layout import message, text_of
from llm_users.workload.lengths import longest_but, sampler
from llm_users.workload.meter import Counted, Meter
from llm_users.workload.room import CLIPPED, LEFT_OUT, Room
from llm_users.workload.tokenizer import Tokenizer

_DEFAULT_OUTPUT: int = Workload.model_fields["output_tokens"].default
_AHEAD_JOBS = 512
_AHEAD_TOKENS = 100_000
_BREATH_SECONDS = 0.0003
"""How long the thread keeps the GIL. Left to itself, Python would make the loop wait 5 ms."""
_CHECKED_TOKENS = 300_000
"""How much of a file is checked against the server's limits before the load begins."""
_KEPT_TOKENS = 2_000_000
"""A file of no more than this is counted once, and then kept in memory."""


class _Record(NamedTuple):
    history: tuple[tuple[dict[str, Any], int], ...]
    turns: list[Counted]
    outputs: list[int | None]
    """None where the config decides."""
    carried: int
    """The history's length, with what a template puts around it."""

    @property
    def size(self) -> int:
        """A measure of the work and the memory that it takes."""
        return 10 + self.carried + sum(tokens for _, tokens in self.turns) + sum(filter(None, self.outputs))


class OwnPrompts:
    def __init__(
        self,
        scenario: Scenario,
        room: Room,
        stream: Callable[[str], random.Random],
        counts: Counter[str],
        tokenizer: Tokenizer,
    ) -> None:
        assert scenario.file
        self._scenario = scenario
        self._name = Path(scenario.file).name
        self._reader = read_prompts(scenario.file)
        self._room = room
        self._counts = counts
        self._tokenizer = tokenizer
        self._meter = Meter(tokenizer, lambda: None)
        self._system_tokens = tokenizer.count(scenario.system or "")
        self._output = sampler(scenario.output_tokens or _DEFAULT_OUTPUT, stream("output"))
        self._turns = sampler(scenario.turns, stream("turns")) if scenario.turns else None
        self._dealt = 0
        self._repeats_after: int | None = None
        records = map(self._measure, self._reader)
        checked: list[_Record] = []
        self._found = self._check(records, checked) if room.limited else []
        self._jobs = self._all_jobs(chain(checked, records))
        self._ready: deque[tuple[Job, Counter[str]]] = deque()
        self._refill: Any = None
        self._error: Exception | None = None
        self._batch_size = 0
        self._skips: list[str] = []
        self._read_ahead()
        if self._error:
            raise self._error

    @property
    def warnings(self) -> list[str]:
        found = [*self._found, *self._skips]
        if self._repeats_after:
            found.append(
                f"The {self._repeats_after} prompts of {self._name} are used up and have begun to repeat. "
                "A server with a prefix cache answers them faster; add prompts, or turn the cache off."
            )
        return found

    def __next__(self) -> Job:
        while True:
            idle = self._refill is None or self._refill.ready()
            if idle and not self._error and len(self._ready) <= self._batch_size // 2:
                self._refill = gevent.get_hub().threadpool.spawn(self._read_ahead)
            if self._ready:
                break
            if self._error:
                raise self._error
            self._refill.wait()
        # What happened to a job is counted when it is dealt, as those read ahead may never be.
        job, events = self._ready.popleft()
        self._counts.update(events)
        if job.lap and not self._repeats_after:
            self._repeats_after = self._dealt
        self._dealt += 1
        return job

    def _read_ahead(self) -> None:
        jobs = tokens = 0
        sleep, breathed = get_original("time", "sleep"), time.monotonic()
        try:
            while jobs < _AHEAD_JOBS and tokens < _AHEAD_TOKENS:
                job, events, size = next(self._jobs)
                self._ready.append((job, events))
                jobs, tokens = jobs + 1, tokens + size
                if time.monotonic() - breathed > _BREATH_SECONDS:
                    sleep(1e-5)
                    breathed = time.monotonic()
        except Exception as error:  # Raised where the job is asked for.
            self._error = error
        self._batch_size = jobs
        self._skips = self._reader.warnings  # Taken here, as the reader is not for two threads at once.

    def _all_jobs(self, first_lap: Iterator[_Record]) -> Iterator[tuple[Job, Counter[str], int]]:
        kept: list[_Record] = []
        size = 0
        events: Counter[str] = Counter()
        for lap in count():
            usable = False
            for record in (kept or map(self._measure, self._reader)) if lap else first_lap:
                if lap == 0:
                    size += record.size
                    kept.append(record)
                    if size > _KEPT_TOKENS:
                        kept.clear()
                if job := self._job(record, lap, events):
                    yield job, events, record.size
                    usable, events = True, Counter()
            if not usable:
                why = f" that fits: {self._room.describe()}" if events else ""
                raise InputError(f"{self._name} holds no prompt{why}. Check `workload.file`.")

    def _measure(self, prompt: OwnPrompt) -> _Record:
        history, texts = list(prompt.messages or ()), list(prompt.turns)
        if history:
            plain = history[-1] == message("user", text_of(history[-1]))
            texts = [text_of(history.pop()) if plain else ""]
        if prompt.system is not None and not (history and history[0].get("role") == "system"):
            history.insert(0, message("system", prompt.system))
        outputs: list[int | None] = [*prompt.output_tokens, *[None] * len(texts)][: len(texts)]
        if self._scenario.output_tokens is None:
            for number, reply in enumerate(prompt.replies[: len(texts)]):
                if reply and outputs[number] is None:
                    outputs[number] = self._tokenizer.count_all([reply])[0] or None
        lengths = self._tokenizer.count_all([*map(text_of, history), *texts])
        carried = sum(lengths[: len(history)]) + len(history) * ((self._room.further + 1) // 2)
        if history and history[0].get("role") == "system":
            carried -= self._system_tokens  # It takes the place of the config's.
        turns = list(zip(texts, lengths[len(history) :], strict=True))
        return _Record(tuple(zip(history, lengths, strict=False)), turns, outputs, carried)

    def _job(self, record: _Record, lap: int, events: Counter[str]) -> Job | None:
        taken = record.turns[: self._turns() if self._turns else None]
        turns = [
            Turn(tokens, output or self._output(), text)
            for (text, tokens), output in zip(taken, record.outputs, strict=False)
        ]
        job = Job(0, turns, scenario=self._scenario.name, lap=lap, history=record.history)
        room, first = self._room, turns[0]
        if room.spare(record.carried + first.input_tokens, first.output_tokens) < 0:
            most, first.output_tokens = room.clip(record.carried + first.input_tokens, first.output_tokens)
            first.text, first.input_tokens = self._meter.shorten(taken[0], max(most - record.carried, 0))
            if most < record.carried or (taken[0][0] and not first.text):
                events[LEFT_OUT] += 1
                return None
            events[CLIPPED] += 1
        if room.limited:
            room.end_in_time(job, record.carried, events)
        return job

    def _check(self, records: Iterator[_Record], checked: list[_Record]) -> list[str]:
        usual_output = longest_but(self._scenario.output_tokens or _DEFAULT_OUTPUT, 1e-3)
        size = 0
        for number, record in enumerate(records, 1):
            checked.append(record)
            lengths = record.carried + record.turns[0][1], record.outputs[0] or usual_output
            if self._room.spare(*lengths) < 0:
                return [self._room.judge(f"prompt {number} of {self._name} has", *lengths)]
            size += record.size
            if size > _CHECKED_TOKENS:
                return [
                    f"The first {number} prompts of {self._name} fit the server's limits. "
                    "Any later one that does not will be clipped."
                ]
        return []
