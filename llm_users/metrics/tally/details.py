"""What is kept by name, in bounded memory: errors, finish reasons, models and slow requests."""

import heapq
import re
from collections import Counter
from itertools import compress

import numpy as np

from llm_users.datatypes.record import CROSSTALK, DOUBTS, Record
from llm_users.metrics.summary import ErrorGroup, ErrorMessage, SlowRequest
from llm_users.metrics.tally.batch import Batch
from llm_users.text.safe import one_line

OTHER = "(other)"
"""Where scenarios and errors go once there are too many names, as when code puts an id in the name."""
MOST_NAMES = 100
_LONGEST_NAME = 200
_MOST_MESSAGES, _MESSAGES_SHOWN = 30, 3
_NUMBERED = re.compile(r"(?<![\w-])[\w-]*\d[\w-]*")
_SLOWEST = 10


class Names:
    """Gives each name a number, and all beyond the limit the number of OTHER."""

    def __init__(self, known: list[str] | None = None) -> None:
        self.numbers = {name: index for index, name in enumerate(dict.fromkeys(known or ()))}
        self._most = len(self.numbers) + MOST_NAMES

    def kept(self, name: str) -> str:
        if name not in self.numbers:
            name = name[:_LONGEST_NAME]
            if name not in self.numbers and len(self.numbers) >= self._most:
                name = OTHER
            self.numbers.setdefault(name, len(self.numbers))
        return name

    def number(self, name: str) -> int:
        return self.numbers[self.kept(name)]


def commonest(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


class _Messages:
    """Messages that differ only in numbers or ids count as one. A new one takes the place of the rarest."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def add(self, message: str) -> None:
        message = one_line(message, 1000)
        key = _NUMBERED.sub("#", message)
        if key not in self._counts and len(self._counts) == _MOST_MESSAGES:
            rarest = min(self._counts, key=self._counts.__getitem__)
            del self._counts[rarest], self._examples[rarest]
        self._counts[key] += 1
        self._examples.setdefault(key, message)

    def commonest(self) -> list[ErrorMessage]:
        ranked = list(commonest(self._counts).items())[:_MESSAGES_SHOWN]
        return [ErrorMessage(self._examples[key], count) for key, count in ranked]


class Details:
    def __init__(self) -> None:
        self._error_names, self._reason_names, self._model_names = Names(), Names(), Names()
        self._errors = Counter[str]()
        self._messages: dict[str, _Messages] = {}
        self.finish_reasons = Counter[str]()
        self.models, self.doubts = Counter[str](), Counter[str]()
        self.leaks = Counter[int | None]()
        """By stage, with those of the warm-up."""
        self.no_tpot = Counter[str]()
        self.most_attempts = 0
        self._slowest: list[SlowRequest] = []

    def add(self, batch: Batch) -> list[tuple[int, str]]:
        """Gives the place and the name of each failure."""
        ends = zip(*map(batch.values, ("finish_reason", "no_tpot", "status", "model", "doubts")), strict=True)
        seen = Counter(compress(ends, batch.measured.tolist()))
        for (reason, no_tpot, status, model, doubts), count in seen.items():
            if reason:
                self.finish_reasons[self._reason_names.kept(reason)] += count
            if model:
                self.models[self._model_names.kept(model)] += count
            if status == "ok":
                self.doubts.update({doubt: count for doubt in doubts if doubt in DOUBTS})
            if no_tpot and status == "ok":
                self.no_tpot[self._reason_names.kept(no_tpot)] += count
        self.most_attempts = int(batch.column("attempt")[batch.measured].max(initial=self.most_attempts))
        self._add_slowest(batch)
        return [
            (index, self._add_error(batch.records[index])) for index in np.flatnonzero(batch.failure).tolist()
        ]

    def _add_error(self, record: Record) -> str:
        name = self._error_names.kept(record.error or record.status)
        if record.error == CROSSTALK:
            self.leaks[record.stage] += 1
        if not record.warmup:
            self._errors[name] += 1
            messages = self._messages.setdefault(name, _Messages())
            if record.message:
                messages.add(record.message)
        return name

    def _add_slowest(self, batch: Batch) -> None:
        bar = self._slowest[-1].e2e_ms if len(self._slowest) == _SLOWEST else -1
        slow = np.flatnonzero(
            (batch.e2e > bar) & batch.measured & batch.sent & ~(batch.abandoned | batch.superseded)
        )
        if len(slow):
            slow = slow[np.lexsort((batch.start[slow], -batch.e2e[slow]))[:_SLOWEST]]
            found = [
                SlowRequest(*(getattr(batch.records[index], name) for name in SlowRequest.__struct_fields__))
                for index in slow.tolist()
            ]
            self._slowest = heapq.nsmallest(
                _SLOWEST, self._slowest + found, key=lambda each: (-each.e2e_ms, each.elapsed)
            )

    @property
    def errors(self) -> dict[str, ErrorGroup]:
        groups = {}
        for name, count in commonest(self._errors).items():
            messages = self._messages[name].commonest()
            groups[name] = ErrorGroup(count, messages[0].message if messages else None, messages)
        return groups

    @property
    def slowest(self) -> list[SlowRequest]:
        return list(self._slowest)
