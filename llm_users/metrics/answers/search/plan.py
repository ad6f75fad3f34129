"""How many replicas a peak needs, from a load that one was seen to hold."""

import math

from msgspec import Struct

from llm_users.metrics.stats.arrays import ratio, tidy

HOURS_A_MONTH = 730


class Plan(Struct):
    peak: float
    replicas: int
    """With none to spare."""
    headroom: float
    """By how much the peak may grow."""
    load_after_loss: float | None
    """On each replica that is left at the peak, when one is lost. It is above the capacity, as there is no
    spare. None where there is only one."""
    cost_per_month: float | None


def plan_for(peak: float, capacity: float, cost_per_hour: float | None) -> Plan:
    # A peak of exactly three capacities needs three, whatever their quotient is in floating point.
    replicas = max(math.ceil(round(peak / capacity, 9)), 1)
    return Plan(
        peak=peak,
        replicas=replicas,
        headroom=max(tidy(replicas * capacity / peak - 1), 0.0),
        load_after_loss=ratio(peak, replicas - 1),
        cost_per_month=None if cost_per_hour is None else tidy(replicas * cost_per_hour * HOURS_A_MONTH),
    )
