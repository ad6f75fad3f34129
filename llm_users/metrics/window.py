"""What the run and its stages have, as stretches of time, beyond their requests: silence, flows and trust."""

from collections.abc import Callable, Iterator

from llm_users.config import SLO
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.batch import ON_TIME, failures
from llm_users.metrics.group import Requests
from llm_users.metrics.histogram import Json, tidy
from llm_users.text.wording import number, percent, plural

_NOTABLE_STOPS = 0.05


def shortfalls(slo: SLO, requests: Requests, silence: Json, flows: Json) -> Iterator[str]:
    """The reasons for a miss that no single measured request shows."""
    if (silence["share"] or 0) > (allowed := 1 - slo.attainment):
        yield (
            f"it sent nothing for {number(silence['total_s'])} s with requests open, "
            f"{percent(silence['share'])} of the time ({percent(tidy(allowed))} allowed)"
        )
    # These are in no figure, but each has kept its user out of the run.
    failed, ended = failures(requests.totals)
    for count, noun, fate in (
        (requests.hung_warmups, "warm-up request", "hung until the end"),
        (requests.cut_offs["stalled"].sum(), "stream", "stalled in a scenario or stage with no success"),
    ):
        if count and (failed + count) / (ended + count) > slo.max_error_rate:
            yield f"{plural(count, noun)} {fate}"
    if slo.flow_ms is not None and not flows and requests.totals["ok"]:
        yield "slo.flow_ms could not be judged, as no flow was timed"


def weigh_lateness(generator: Json, met: bool, bounded: bool, met_in: Callable[[str], bool]) -> Json:
    """Whether the verdict is the same without the tester's lateness. `met_in` judges a case of ON_TIME."""
    cases = {case: met_in(case) for case in ON_TIME}
    same = all(cases.values()) if met else not any(cases.values())
    return {
        "verdict_holds": not generator["trusted"] and generator["delivered"] and bounded and same,
        "met_on_time": cases["least"],
    }


def losses(run: RunInfo, generator: Json) -> Json:
    """Records that were lost may have been the failures, so such a run cannot pass."""
    if not run.deserted and run.status != "incomplete":
        return {}
    lost = "The last worker left, which ended the run early." if run.deserted else "Records were lost."
    message = " ".join(filter(None, (generator["message"], lost)))
    return {"trusted": False, "delivered": False, "verdict_holds": False, "message": message}


def load_that_ran(load: str, users: int | None, stops: list[float], begin: float, end: float) -> Json:
    """`stops` are the times at which users stopped by themselves."""
    stops = [at for at in stops if at < end]
    lost = sum(end - max(at, begin) for at in stops) / (end - begin) if end > begin else 0
    if not users or lost < _NOTABLE_STOPS * users:
        return {"load": load, "users_stopped": 0}
    ran = f"{max(users - lost, 0):,.1f} users on average ({len(stops):,} of {users:,} stopped early)"
    return {"load": ran, "users_stopped": len(stops)}
