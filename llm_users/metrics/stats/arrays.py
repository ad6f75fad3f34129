"""The types of arrays, and arithmetic that all figures share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]


def tidy(value: float) -> float:
    """Six decimals. Rounding twice keeps a tie from depending on the order in which values were added."""
    return round(round(float(value), 9), 6)


def ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else tidy(part / whole)


def add_rows(table: Floats, rows: Ints, values: Floats) -> None:
    """`table[rows] += values`, where rows may repeat. numpy is only quick at this in one dimension."""
    width = table.shape[1]
    np.add.at(table.reshape(-1), (rows[:, None] * width + np.arange(width)).reshape(-1), values.reshape(-1))
