"""When the requests of an open loop are due. A calculation only: nothing here waits."""

import math
import random
from collections.abc import Iterator


def arrival_times(
    kind: str,
    burstiness: float,
    rng: random.Random,
    rate: float,
    to: float | None = None,
    duration: float | None = None,
) -> Iterator[float]:
    """Seconds from the start of a window in which the rate goes evenly from `rate` to `to`.

    Arrivals are drawn at a rate of one, and then placed where the window expects that many.
    """
    slope = (to - rate) / duration if to is not None and duration else 0.0
    total = rate * duration + slope * duration**2 / 2 if duration is not None else math.inf
    if rate <= 0 and slope <= 0:
        return
    shape = burstiness if kind == "gamma" else 1.0
    # The first gap is part of one that was under way. A whole one would start bursty traffic with a
    # burst, and give a short window more than its rate.
    expected = 0.0 if kind == "constant" else rng.random() * rng.gammavariate(shape + 1, 1 / shape)
    while expected < total - 1e-9:
        # Solves rate·t + slope·t²/2 = expected, in the form that holds as the slope nears zero.
        root = math.sqrt(max(rate * rate + 2 * slope * expected, 0))
        yield 2 * expected / (rate + root) if expected else 0.0
        expected += 1 if kind == "constant" else rng.gammavariate(shape, 1 / shape)
