"""A search's answer in words."""

from llm_users.datatypes.figures import MAIN, label_of
from llm_users.metrics.answers.search.result import Capacity, LimitedBy, SearchResult, Step
from llm_users.metrics.checks import Kind
from llm_users.text.safe import one_line
from llm_users.text.wording import duration, load_of, number

_CONDITIONS = {
    Kind.QUEUE: "the server's throughput",
    Kind.ERROR_RATE: "the error rate",
    Kind.ATTAINMENT: "the SLO",
}


def range_of(capacity: Capacity) -> str:
    """Such as `between 6.5 and 7.9 requests/s`."""
    low, high = capacity.interval or (0, 0)
    most = load_of(capacity.over, high)
    return most if low == high else f"between {low:,.5g} and {most}"


def _latencies(step: Step) -> str:
    return ", ".join(
        f"median {label_of(name)} {number(stats.p50)} ms (p99 {number(stats.p99)})"
        for name in MAIN
        if (stats := (step.main_load or step).metrics[name])
    )


def _condition(limited_by: LimitedBy) -> str | None:
    what = _CONDITIONS.get(limited_by.kind)
    if limited_by.figure:
        figure, _, percentile = limited_by.figure.partition(".")
        what = f"the bound on {f'{percentile} {label_of(figure)}'.lstrip()}"
    return f"{what} of {one_line(limited_by.name, 40)}" if what and limited_by.name else what


def verdict(result: SearchResult, miss: Step | None, bounded: bool) -> str:
    """`miss` is the step that best shows why there is no more capacity."""
    capacity, limit = result.capacity, result.limit
    why = f": at {miss.load}, {miss.reason}" if miss else ""
    if limit == "unfinished":
        so_far = f" So far, the capacity is {range_of(capacity)}." if capacity.interval else ""
        return f"The search did not finish, so no load was confirmed.{so_far}"
    if result.best is None and limit == "tester":
        return f"The limit was the tester, not the server, and no load was confirmed{why}."
    if result.best is None:
        return f"No load was shown to {'meet the SLO' if bounded else 'hold'}{why}."

    best = result.steps[result.best]
    within = " within the SLO" * bounded
    holds = f"The server holds {best.load}{within}, confirmed for {duration(best.duration_s)}"
    interval = f"{range_of(capacity)} (90% confidence)"
    if limit == "tester":
        return f"{holds}. It may hold more, as the limit was the tester{why}."
    if limit == "max":
        return f"{holds}. That is search.max; raise it to find the {'limit' if bounded else 'bend'}."
    if limit == "bend":
        if (
            capacity.over == "users"
            and capacity.interval
            and capacity.interval[0] == 1 < min(s.value for s in result.steps)
        ):
            interval = "at or below search.min; lower that to find it"
        return (
            f"The bend, past which more load adds more waiting than throughput, is {interval}. "
            f"{holds}, with {_latencies(best)}. "
            "For the capacity within a bound on latency, set slo.ttft_ms or the like."
        )
    what = _condition(result.limited_by) if result.limited_by else None
    cause = f" It is limited by {what}{why}." if what else f" It holds no more{why}." * bool(why)
    return f"{holds}. Its true capacity is {interval}.{cause}"
