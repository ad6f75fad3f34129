"""What is kept of any set of requests: the run, a stage, a scenario, a turn or a URL."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from llm_users.metrics.stats.arrays import Ints, Mask
from llm_users.metrics.stats.histogram import Histograms
from llm_users.metrics.tally.batch import SERIES, Batch
from llm_users.metrics.tally.hung import Suspects
from llm_users.metrics.tally.totals import WIDTH, Totals, counts_of, unpack


class Part:
    """The requests of a group to which one SLO applies, or would if they were judged."""

    def __init__(self, parts: Iterable["Part"] = ()) -> None:
        self.histograms = Histograms(SERIES)
        self.sums = np.zeros(WIDTH)
        for part in parts:
            self.histograms.merge(part.histograms)
            self.sums += part.sums


class GroupTally:
    def __init__(self, groups: Iterable["GroupTally"] = ()) -> None:
        found = [group.parts for group in groups]
        self.parts: dict[int, Part] = {
            index: Part(parts[index] for parts in found if index in parts)
            for index in {index for parts in found for index in parts}
        }
        """By `Batch.part`."""

    def add(self, batch: Batch, which: Mask) -> None:
        for index in set(batch.part[which].tolist()):
            if index not in self.parts:
                self.parts[index] = Part()
            mine = which & (batch.part == index)
            self.parts[index].histograms.add(batch.samples_of(mine & batch.measured))
            self.parts[index].sums += batch.totals[mine].sum(axis=0)

    @property
    def totals(self) -> Totals[float]:
        return unpack(sum((self.parts[index].sums for index in sorted(self.parts)), np.zeros(WIDTH)))


class Breakdown:
    """A group for each key. Most runs have one scenario, turn and URL, whose group is the whole run's."""

    def __init__(self, whole: GroupTally) -> None:
        self._whole = whole
        self.groups: dict[int, GroupTally] = {}

    def add(self, batch: Batch, keys: Ints, which: Mask) -> None:
        """Call this before the batch is added to the whole."""
        present = set(keys[which].tolist())
        if len(present | self.groups.keys()) == 1:
            self.groups[present.pop()] = self._whole
            return
        for key, group in self.groups.items():
            if group is self._whole:
                self.groups[key] = GroupTally([group])
        for key in present:
            self.groups.setdefault(key, GroupTally()).add(batch, which & (keys == key))


class Requests:
    """A group together with those of its requests that may have hung, once it is known which did."""

    def __init__(self, group: GroupTally, suspects: Suspects) -> None:
        self.parts, self._suspects = dict(sorted(group.parts.items())), suspects
        self.suspects = suspects[~suspects["warmup"]]
        self.hung = self.suspects[self.suspects["hung"]]
        self.hung_warmups = suspects[suspects["warmup"] & suspects["hung"]]
        self.totals = group.totals
        self.totals.judged += int(self.hung["judgeable"].sum())
        self.giving = int(self.totals.giving + self.suspects["giving"].sum())
        self.counts = counts_of(self.totals, len(self.hung))

    @cached_property
    def judged(self) -> "Requests":
        """Without those of an unjudged stage, and of the time to recover from it."""
        if min(self.parts, default=0) >= 0:
            return self
        group = GroupTally()
        group.parts = {index: part for index, part in self.parts.items() if index >= 0}
        return Requests(group, self._suspects[self._suspects["part"] >= 0])

    @cached_property
    def histograms(self) -> Histograms:
        parts = list(self.parts.values())
        return (parts[0] if len(parts) == 1 else Part(parts)).histograms
