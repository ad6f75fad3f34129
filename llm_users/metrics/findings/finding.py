"""One finding, and how its figures are written."""

from typing import NamedTuple

import numpy as np

from llm_users.metrics.histogram import Floats, Json
from llm_users.text.wording import number


class Finding(NamedTuple):
    kind: str
    text: str
    lost_ms: float
    """What it costs the mean request, by which findings are ordered."""
    figures: dict[str, float | str | None]

    def as_json(self) -> Json:
        figures = {
            name: round(float(value), 3) if isinstance(value, float) else value
            for name, value in self.figures.items()
        }
        return {"kind": self.kind, "text": self.text, **figures}


def time(ms: float) -> str:
    return f"{number(ms / 1000)} s" if ms >= 1000 else f"{number(round(ms, 1 if ms >= 1 else 0))} ms"


def share(part: float) -> str:
    return f"{part:.0%}" if part >= 0.01 or part == 0 else "under 1%"


def quantile(values: Floats, part: float = 0.5) -> float:
    """What `np.quantile` gives, which takes several times as long and imports `numpy.ma`."""
    ordered, (rank, within) = np.sort(values), divmod(part * (len(values) - 1), 1)
    low, high = ordered[int(rank)], ordered[int(rank) + bool(within)]
    return float(low + (high - low) * within)


def median(values: Floats) -> float | None:
    """Of those that are known."""
    known = values[~np.isnan(values)]
    return quantile(known) if len(known) else None
