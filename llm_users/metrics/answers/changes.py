"""Whether one figure changed between two sets of runs, beyond noise.

Each run brings its figures and their block-bootstrap standard errors (see `intervals`). Repeats add the
noise between runs, which no single run can show. Where there are too few samples for that, requests are
counted instead, with Fisher's exact test.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from llm_users.datatypes.figures import FIGURES
from llm_users.datatypes.record import TOUCHED_MS
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.stats.significance import binomial_tail, fisher, student_t, wilson
from llm_users.metrics.stats.tails import count_beyond
from llm_users.metrics.summary import FlowGroup, Group, Window
from llm_users.text.wording import number, plural

BETTER, WORSE, SAME, UNDECIDED = "better", "worse", "same", "too little data"
ERROR_RATE, CUT_OFF_RATE, SILENT_SHARE = "error_rate", "cut_off_rate", "silent_share"

Compared = Group | FlowGroup
Sides = Sequence[Sequence[Compared]]
"""The base's groups and the new run's: one for each repeat."""

_ERROR_MARGIN = 0.01
_SIGNIFICANCE = 0.01
_SHORTEST_BLOCK_S, _FEWEST_BLOCKS = 4.0, 2.5
"""A server's speed wanders over seconds, so a short run has fewer independent blocks than it was cut into."""
_UNKNOWN_DRIFT = 2.0
_WIDEST = math.log(10)
"""An interval that reaches further than this on a log scale says nothing, and is not given."""
_COLLAPSE = 0.25
"""A drop in throughput this large is never passed over as undecided."""


class Change(Struct, kw_only=True):
    """One figure of a comparison. The `judge_*` functions fill in how it changed."""

    name: str
    label: str
    unit: str
    stage: str | None
    base: float | None
    new: float | None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    note: str | None = None
    tolerance: float
    relative: bool
    """Whether the change is a share of the base, rather than a difference."""
    higher_is_better: bool
    required: bool
    """Whether the whole comparison has too little data if this figure has."""
    verdict: str = UNDECIDED
    scenario: str | None = None


class Estimate(NamedTuple):
    """The change on a log scale."""

    change: float
    stderr: float
    freedom: float


def value_of(group: Compared, name: str) -> float | None:
    """`name` is a rate, a share, or a figure and its statistic, such as `ttft_ms.p50`."""
    figure, _, statistic = name.partition(".")
    if statistic:
        return stats.of(statistic) if (stats := group.metrics.get(figure)) else None
    if name == ERROR_RATE:
        return group.error_rate
    if name == CUT_OFF_RATE:
        return None if type(group) is Group else ratio(group.requests.cut_off, group.requests.sent)
    if not isinstance(group, Window):
        return None
    return group.silence.share or 0.0 if name == SILENT_SHARE else group.throughput.of(name)


def estimate_of(name: str, sides: Sides, seconds: float = math.inf) -> Estimate | None:
    """A random-effects model: the noise within runs, plus whatever more the repeats scatter.

    `seconds` is the length of the shortest run.
    """
    most_blocks = max(seconds / _SHORTEST_BLOCK_S, _FEWEST_BLOCKS)
    means, within, slack, scatter, expected = [], 0.0, 0.0, 0.0, 0.0
    for groups in sides:
        values = [value_of(group, name) or 0 for group in groups]
        found = [group.intervals[name] for group in groups if name in group.intervals]
        if not all(values) or len(found) < len(groups):
            return None
        logs, runs = [math.log(value) for value in values], len(groups)
        variances = [(each.stderr / value) ** 2 for each, value in zip(found, values, strict=True)]
        means.append(fmean(logs))
        within += sum(variances) / runs**2
        slack += sum(
            (v / runs**2) ** 2 / (min(each.blocks, most_blocks) - 1)
            for v, each in zip(variances, found, strict=True)
        )
        scatter += sum((log - means[-1]) ** 2 for log in logs)
        expected += (runs - 1) * fmean(variances)
    variance = within
    if repeats := sum(len(groups) - 1 for groups in sides):
        between = max(scatter - expected, 0) / repeats * sum(1 / len(groups) for groups in sides)
        variance, slack = within + between, slack + between**2 / repeats
    # Satterthwaite's degrees of freedom for a sum of variances.
    return Estimate(means[1] - means[0], math.sqrt(variance), variance**2 / slack if slack else math.inf)


def _margin(figure: Change, base: float) -> float:
    """The tolerance; or the tester's own precision, where that is a larger share of a small figure."""
    name, _, statistic = figure.name.partition(".")
    for_each_token = "tpot_ms" in (name, FIGURES[name].stands_in_for)
    precision = 0 if for_each_token else {"": 0, "p50": 1}.get(statistic, TOUCHED_MS)
    return max(figure.tolerance, precision / base)


def judge_ratio(figure: Change, sides: Sides, confidence: float, seconds: float) -> None:
    base, new = figure.base, figure.new
    if not base or new is None:
        figure.note = "it could not be measured in the new run" if base else None
        return
    figure.change = tidy(new / base - 1)
    sign, margin = -1 if figure.higher_is_better else 1, _margin(figure, base)
    harm = sign * figure.change
    if estimate := estimate_of(figure.name, sides, seconds):
        reach = min(student_t(confidence, estimate.freedom) * estimate.stderr, 20)
        figure.low, figure.high = (tidy(math.expm1(estimate.change + side)) for side in (-reach, reach))
        least, most = sorted((sign * figure.low, sign * figure.high))
        if harm > margin and least > 0:
            figure.verdict = WORSE
        elif harm < -margin and most < 0:
            figure.verdict = BETTER
        elif most <= margin:
            figure.verdict = SAME
        if reach > _WIDEST:
            figure.low = figure.high = None
    if figure.verdict == UNDECIDED and harm > margin:
        if figure.higher_is_better:
            figure.required = harm > _COLLAPSE
        else:
            _judge_tail(figure, sides, margin, had_interval=estimate is not None)


def _judge_tail(figure: Change, sides: Sides, margin: float, had_interval: bool) -> None:
    """Worse if significantly more of the new requests lie beyond the base's percentile and the tolerance.

    Requests slow down together, which an interval allows for and a count does not. So the threshold rises
    by as much as the median may have drifted by chance. And where the tail had an interval, only
    requests that are slower than all of the base's are counted.
    """
    name, _, statistic = figure.name.partition(".")
    base, new = (
        [(stats, group.tails.get(name)) for group in side if (stats := group.metrics.get(name))]
        for side in sides
    )
    if statistic == "p50" or name == "itl_ms" or len(base) + len(new) < sum(map(len, sides)):
        return
    base_count, new_count = (sum(stats.count for stats, _ in side) for side in (base, new))
    median = estimate_of(f"{name}.p50", sides)
    drift = _UNKNOWN_DRIFT
    if median:
        by_chance = min(max(median.change, 0), 4 * median.stderr)
        drift = math.exp(min(by_chance + 2 * median.stderr, 20))
    for key in ("max",) if had_interval else (statistic, "max"):
        threshold = max(stats.of(key) for stats, _ in base) * (1 + margin) * drift
        before = sum(count_beyond(*each, threshold).most for each in base)
        after = sum(count_beyond(*each, threshold).fewest for each in new)
        if (figure.new or 0) > threshold and fisher(after, new_count, before, base_count) < _SIGNIFICANCE:
            figure.verdict = WORSE
            most = sum(count_beyond(*each, threshold).most for each in new)
            count = f"{'at least ' * (most > after)}{after:,} of {new_count:,}"
            figure.note = (
                f"{count} took over {number(threshold)} ms, against {'at most ' * bool(before)}{before:,}"
            )
            return


def _error_share(groups: Sequence[Compared], critical: float) -> tuple[float, float, float] | None:
    """The error rate over all the repeats, and its bounds."""
    found = [group.intervals[ERROR_RATE] for group in groups if ERROR_RATE in group.intervals]
    if len(found) < len(groups):
        return None
    rates = [group.error_rate or 0 for group in groups]
    share, runs = fmean(rates), len(rates)
    within = sum(each.stderr**2 for each in found) / runs**2
    between = sum((rate - share) ** 2 for rate in rates) / max(runs - 1, 1) / runs
    _, ended = _failures(groups)
    return share, *wilson(share, ended, math.sqrt(max(within, between)), critical)


def _failures(groups: Sequence[Compared]) -> tuple[int, int]:
    """The failures, and the requests of which they are a share."""
    failures = sum(group.requests.failures for group in groups)
    return failures, failures + sum(group.requests.ok for group in groups)


def judge_errors(figure: Change, sides: Sides, confidence: float) -> None:
    """Newcombe's interval for a difference of shares, as a ratio means nothing from a base of 0."""
    base_groups, new_groups = sides
    if hung := sum(group.requests.hung for group in new_groups):
        figure.note = f"{plural(hung, 'request')} hung"
    if figure.base is None or figure.new is None:
        figure.required = True
        return
    figure.change = change = tidy(figure.new - figure.base)
    figure.required = change > _ERROR_MARGIN or (hung > 0 and change > 0)
    allowed = figure.tolerance * figure.base
    before, after = (_error_share(groups, student_t(confidence, math.inf)) for groups in sides)
    if before is None or after is None:
        # A server that failed every request needs no test.
        if change == 1 or (
            change > allowed and fisher(*_failures(new_groups), *_failures(base_groups)) < _SIGNIFICANCE
        ):
            figure.verdict = WORSE
        return
    (base, base_low, base_high), (new, new_low, new_high) = before, after
    figure.low = tidy(change - math.hypot(new - new_low, base_high - base))
    figure.high = tidy(change + math.hypot(new_high - new, base - base_low))
    if figure.low > 0 and change > allowed:
        figure.verdict = WORSE
    elif figure.high < 0 and -change > allowed:
        figure.verdict = BETTER
    elif not new or (figure.high <= max(_ERROR_MARGIN, allowed) and not figure.required):
        figure.verdict = SAME


def judge_cut_offs(figure: Change, sides: Sides) -> None:
    """A shorter run has a larger share open at its end, and a longer one more that hung: both must rise."""
    if figure.base is None or figure.new is None:
        return
    figure.change = tidy(figure.new - figure.base)
    base, new = sides
    before, after = (sum(group.requests.cut_off for group in groups) for groups in sides)
    base_sent, new_sent = (sum(group.requests.sent for group in groups) for groups in sides)
    by_count = binomial_tail(after, before + after, len(new) / (len(base) + len(new)))
    rose = figure.change > figure.tolerance * figure.base
    worse = rose and max(by_count, fisher(after, new_sent, before, base_sent)) < _SIGNIFICANCE
    figure.verdict = WORSE if worse else UNDECIDED if rose else SAME
    figure.note = f"{plural(after, 'request')} cut off or abandoned, against {before:,}"


def judge_silence(figure: Change) -> None:
    """Time in which nothing was served is throughput lost, so it has the same tolerance."""
    figure.change = change = tidy((figure.new or 0) - (figure.base or 0))
    figure.verdict = SAME if abs(change) <= figure.tolerance else WORSE if change > 0 else BETTER
