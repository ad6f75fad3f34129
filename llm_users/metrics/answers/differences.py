"""What makes a comparison of runs unfair: other work, other definitions, or a faulty run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from llm_users.config import Config
from llm_users.datatypes.figures import label_of
from llm_users.metrics.answers.changes import value_of
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.checks import Check, Kind, Outcome
from llm_users.metrics.judge.evidence import RUN
from llm_users.metrics.stats.significance import fisher
from llm_users.metrics.summary import DEFINITIONS, Stats, Summary, Window
from llm_users.text.wording import number, percent

LENGTHS_DIFFER = 0.1
_USERS_DIFFER = 0.25
_SIGMAS, _SIGNIFICANCE = 3, 0.003
WORK = ("input_tokens", "output_tokens")


class Result(NamedTuple):
    name: str
    summary: Summary
    config: Config | None = None
    search: SearchResult | None = None


def _settings(config: Config, with_load: bool) -> dict[str, Any]:
    """What makes the work differ. The server, the model, the seed and the run's length do not."""
    load = {"users", "rate", "arrivals", "burstiness", "stages"} if with_load else {"arrivals", "burstiness"}
    sections = {
        "target": config.target.model_dump(include={"api", "stream", "client", "params", "ignore_eos"}),
        "workload": config.workload.model_dump(exclude={"salt"}),
        "load": {key: value for key, value in config.load.model_dump().items() if key in load},
    }
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def differing_settings(results: Sequence[Result], *, with_load: bool) -> list[str]:
    found = [_settings(result.config, with_load) for result in results if result.config]
    keys = dict.fromkeys(key for each in found for key in each)
    return [key for key in keys if any(each.get(key) != found[0].get(key) for each in found)]


def differing_work(sides: Sequence[tuple[str, Sequence[Result]]]) -> Iterator[str]:
    for metric in WORK:
        means = [
            (fmean(values), name)
            for name, results in sides
            if (values := [v for result in results if (v := value_of(result.summary, f"{metric}.mean"))])
        ]
        if means and max(means)[0] > min(means)[0] * (1 + LENGTHS_DIFFER):
            (first, here), (second, there) = sorted((min(means), max(means)), key=means.index)
            yield (
                f"The work done differs: a mean of {number(first)} {label_of(metric)} in {here}, "
                f"and {number(second)} in {there}."
            )


def _mean_and_variance(found: Sequence[Stats]) -> tuple[float, float]:
    """A summary has no deviation, so it is taken as the widest that a normal curve needs to fit it."""
    deviations = [max((s.p90 - s.p50) / 1.28, (s.p99 - s.p50) / 2.33, (s.p50 - s.min) / 2) for s in found]
    variance = sum(deviation**2 / stats.count for deviation, stats in zip(deviations, found, strict=True))
    return fmean(stats.mean for stats in found), variance / len(found) ** 2


def gave_less(one: Sequence[Window], other: Sequence[Window]) -> bool:
    """Whether the replies of `one` were shorter beyond chance, which makes a server look fast."""
    sides = [[stats for each in side if (stats := each.metrics["output_tokens"])] for side in (one, other)]
    if not all(sides):
        return False
    (less, noise), (more, more_noise) = map(_mean_and_variance, sides)
    return more - less > max(LENGTHS_DIFFER * more, _SIGMAS * math.sqrt(noise + more_noise))


def _users_held(result: Result) -> list[int]:
    """Of each stage, or else of the run. 0 where it has no users, or their number is not known."""
    summary, config = result.summary, result.config
    of_run = summary.users_held or (config and config.load.users)
    return [stage.users_held or stage.users or 0 for stage in summary.stages] or [of_run or 0]


def _same_load(base: Result, new: Result) -> bool:
    """Two runs may end a user apart in their ramps by chance."""
    plans = [[(s.users, s.rate, s.to) for s in each.summary.stages] for each in (base, new)]
    if base.summary.load_asked != new.summary.load_asked or plans[0] != plans[1]:
        return False
    pairs = zip(_users_held(base), _users_held(new), strict=True)
    return all(math.isclose(a, b, rel_tol=_USERS_DIFFER, abs_tol=1) for a, b in pairs if a and b)


def _more_hollow(base: Sequence[Result], new: Sequence[Result]) -> str | None:
    if any(each.summary.hollow_replies is None or not each.summary.requests.ok for each in (*base, *new)):
        return None
    before, after = (sum(each.summary.hollow_replies or 0 for each in side) for side in (base, new))
    base_ok, new_ok = (sum(each.summary.requests.ok for each in side) for side in (base, new))
    if (
        after / new_ok - before / base_ok <= LENGTHS_DIFFER
        or fisher(after, new_ok, before, base_ok) > _SIGNIFICANCE
    ):
        return None
    shares = f"{percent(after / new_ok)} of replies, against {percent(before / base_ok)}"
    return f"the runs did not do the same work: {shares}, held no text or were refusals"


def same_work(base: Sequence[Result], new: Sequence[Result], tolerances: Mapping[str, float]) -> Check:
    """A server that does less work looks fast. It is undecided where the difference may be chance."""
    first = base[0].summary
    if other := next((each.summary for each in new if not _same_load(base[0], each)), None):
        loads = "their stages differ" if first.load == other.load else f"{other.load}, against {first.load}"
        return RUN.check(Kind.SAME_WORK, f"the runs did not hold the same load: {loads}")
    checks = [RUN.check(Kind.SAME_WORK, _more_hollow(base, new))]
    for metric in WORK:
        sides = [[stats for each in side if (stats := each.summary.metrics[metric])] for side in (base, new)]
        if not all(sides):
            continue
        (before, noise), (after, more_noise) = map(_mean_and_variance, sides)
        if abs(after - before) > tolerances[metric] * before:
            means = f"{number(after)} {label_of(metric)} a request, against {number(before)}"
            by_chance = abs(after - before) < _SIGMAS * math.sqrt(noise + more_noise)
            reason = f"the runs {'may not have done' if by_chance else 'did not do'} the same work: {means}"
            checks.append(RUN.check(Kind.SAME_WORK, reason, undecided=by_chance, figure=metric))
    return next(iter(Outcome(checks).worst_first), checks[0])


def newly_missed(base: Sequence[Result], new: Sequence[Result]) -> Check | None:
    """A check that a new run missed, and no base did. The tester's are weighed apart."""

    def missed(results: Sequence[Result]) -> list[Check]:
        outcomes = [each.summary.outcome for each in results]
        return [check for each in outcomes for check in each.worst_first if check not in each.tester_faults]

    before = {(check.kind, check.figure) for check in missed(base)}
    if (Kind.SLO, None) in before:  # An older summary does not say which terms it missed.
        return None
    trusted = [each for each in new if not each.summary.outcome.untrusted]
    return next((check for check in missed(trusted) if (check.kind, check.figure) not in before), None)


def caveats(result: Result) -> Iterator[str]:
    name, summary = result.name, result.summary
    requests = summary.requests
    if not summary.generator.trusted:
        yield f"{name} is not to be trusted. {summary.generator.message}"
    if summary.status != "complete":
        yield f"{name} is an {summary.status} run."
    if (cut := summary.unfinished) > 0.05 * requests.sent:
        yield f"{name} has {cut:,} requests that were cut off, and its latencies leave them out."
    if older := summary.uncorrected:
        how = "its records" if summary.definitions == DEFINITIONS else "a summary without records"
        yield (
            f"{name} was measured by older definitions. These could not be corrected from {how}: "
            f"{'; '.join(older)}. Run it again to compare like with like."
        )
