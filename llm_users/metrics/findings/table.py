"""A struct of arrays of one length, whose rows can be picked and joined."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from llm_users.metrics.stats.arrays import Floats, Ints, Mask


class Table(Struct):
    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    def take(self, which: Mask | Ints) -> Self:
        """Some rows, as a copy unless they are all of them."""
        if which.dtype == bool and which.all():
            return self
        places = np.flatnonzero(which) if which.dtype == bool else which
        return type(self)(*(column[places] for column in astuple(self)))

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*map(astuple, tables), strict=True)))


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
