"""Whether one figure changed between two sets of runs, beyond noise.

Each run brings its figures and their block-bootstrap standard errors (see `intervals`). Repeats add the
noise between runs, which no single run can show. Where there are too few samples for that, requests are
counted instead, with Fisher's exact test.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from llm_users.datatypes.record import TOUCHED_MS
from llm_users.metrics.histogram import Json, ratio, tidy
from llm_users.metrics.significance import binomial_tail, fisher, student_t, wilson
from llm_users.metrics.tails import count_beyond
from llm_users.text.wording import number, plural

BETTER, WORSE, SAME, UNDECIDED = "better", "worse", "same", "too little data"
ERROR_RATE, CUT_OFF_RATE, SILENT_SHARE = "error_rate", "cut_off_rate", "silent_share"

Sides = Sequence[Sequence[Json]]
"""The base's groups and the new run's: one for each repeat."""

_ERROR_MARGIN = 0.01
_UNLIKELY = 0.01
"""A count that chance gives less often than this is no chance."""
_UNKNOWN_DRIFT = 2.0
_COLLAPSE = 0.25
"""A drop in throughput this large is never passed over as undecided."""


class Estimate(NamedTuple):
    """The change on a log scale."""

    change: float
    stderr: float
    freedom: float


def _counts(group: Json) -> Json:
    """A flow has its counts beside its figures."""
    counts: Json = group.get("requests", group)
    return counts


def _unfinished(group: Json) -> int:
    return int(_counts(group)["cut_off"] - group.get("abandoned", 0))


def value_of(group: Json, name: str) -> float | None:
    """None for a figure that an older summary lacks."""
    metric, _, stat = name.partition(".")
    if stat:
        stats = group["metrics"].get(metric)
        return float(stats[stat]) if stats else None
    if name == CUT_OFF_RATE:
        return ratio(_unfinished(group), _counts(group)["sent"])
    if name == SILENT_SHARE:
        return float(group.get("silence", {}).get("share") or 0)
    value: float | None = group[name] if name == ERROR_RATE else group["throughput"].get(name)
    return value


def estimate_of(name: str, sides: Sides) -> Estimate | None:
    """A random-effects model: the noise within runs, plus whatever more the repeats scatter."""
    means, within, slack, scatter, expected = [], 0.0, 0.0, 0.0, 0.0
    for groups in sides:
        values = [value_of(group, name) or 0 for group in groups]
        found = [group["intervals"].get(name) for group in groups]
        if not all(values) or not all(found):
            return None
        logs, runs = [math.log(value) for value in values], len(groups)
        variances = [(each["stderr"] / value) ** 2 for each, value in zip(found, values, strict=True)]
        means.append(fmean(logs))
        within += sum(variances) / runs**2
        slack += sum(
            (v / runs**2) ** 2 / (each["blocks"] - 1) for v, each in zip(variances, found, strict=True)
        )
        scatter += sum((log - means[-1]) ** 2 for log in logs)
        expected += (runs - 1) * fmean(variances)
    variance = within
    if repeats := sum(len(groups) - 1 for groups in sides):
        between = max(scatter - expected, 0) / repeats * sum(1 / len(groups) for groups in sides)
        variance, slack = within + between, slack + between**2 / repeats
    # Satterthwaite's degrees of freedom for a sum of variances.
    return Estimate(means[1] - means[0], math.sqrt(variance), variance**2 / slack if slack else math.inf)


def _margin(figure: Json) -> float:
    """The tolerance; or the tester's own precision, where that is a larger share of a small figure."""
    metric, _, stat = figure["name"].partition(".")
    precision = 0 if metric in ("tpot_ms", "ms_per_output_token") else {"": 0, "p50": 1}.get(stat, TOUCHED_MS)
    return float(max(figure["tolerance"], precision / figure["base"]))


def judge_ratio(figure: Json, sides: Sides, confidence: float) -> None:
    base, new = figure["base"], figure["new"]
    if not base or new is None:
        figure["note"] = "it could not be measured in the new run" if base else None
        return
    figure["change"] = tidy(new / base - 1)
    sign, margin = -1 if figure["higher_is_better"] else 1, _margin(figure)
    harm = sign * figure["change"]
    if estimate := estimate_of(figure["name"], sides):
        reach = min(student_t(confidence, estimate.freedom) * estimate.stderr, 20)
        figure["low"], figure["high"] = (tidy(math.expm1(estimate.change + side)) for side in (-reach, reach))
        least, most = sorted(sign * figure[key] for key in ("low", "high"))
        if harm > margin and least > 0:
            figure["verdict"] = WORSE
        elif harm < -margin and most < 0:
            figure["verdict"] = BETTER
        elif most <= margin:
            figure["verdict"] = SAME
    if figure["verdict"] == UNDECIDED and harm > margin:
        if figure["higher_is_better"]:
            figure["required"] = harm > _COLLAPSE
        else:
            _judge_tail(figure, sides, margin, had_interval=estimate is not None)


def _beyond(group: Json, metric: str, threshold: float) -> tuple[int, int]:
    """The fewest and the most values beyond the threshold. An older summary has only percentiles to tell."""
    stats = group["metrics"][metric]
    if tail := group.get("tails", {}).get(metric):
        return count_beyond(tail, stats["count"], threshold)
    places = {
        "max": 1,
        **{f"p{p}": int((stats["count"] - 1) * (100 - p) / 100) + 1 for p in (99, 95, 90, 50)},
    }
    over = [place for key, place in places.items() if stats[key] > threshold]
    most = min((place for key, place in places.items() if stats[key] <= threshold), default=stats["count"])
    return max(over, default=0), most if over else 0


def _judge_tail(figure: Json, sides: Sides, margin: float, had_interval: bool) -> None:
    """Worse if significantly more of the new requests lie beyond the base's percentile and the tolerance.

    Requests slow down together, which an interval allows for and a count does not. So the threshold rises
    by as much as the median may have drifted by chance. And where the tail had an interval, only
    requests that are slower than all of the base's are counted.
    """
    metric, _, stat = figure["name"].partition(".")
    base, new = sides
    if (
        stat == "p50"
        or metric == "itl_ms"
        or not all(group["metrics"].get(metric) for group in (*base, *new))
    ):
        return
    tries = [sum(group["metrics"][metric]["count"] for group in groups) for groups in sides]
    median = estimate_of(f"{metric}.p50", sides)
    drift = _UNKNOWN_DRIFT
    if median:
        by_chance = min(max(median.change, 0), 4 * median.stderr)
        drift = math.exp(min(by_chance + 2 * median.stderr, 20))
    for key in ("max",) if had_interval else (stat, "max"):
        threshold = max(group["metrics"][metric][key] for group in base) * (1 + margin) * drift
        before = sum(_beyond(group, metric, threshold)[1] for group in base)
        after = sum(_beyond(group, metric, threshold)[0] for group in new)
        if figure["new"] > threshold and fisher(after, tries[1], before, tries[0]) < _UNLIKELY:
            note = f"{after:,} of {tries[1]:,} took over {number(threshold)} ms, against {before:,}"
            figure |= {"verdict": WORSE, "note": note}
            return


def _error_share(groups: Sequence[Json], critical: float) -> tuple[float, float, float] | None:
    """The error rate over all the repeats, and its bounds."""
    found = [group["intervals"].get(ERROR_RATE) for group in groups]
    if not all(found):
        return None
    rates = [group[ERROR_RATE] for group in groups]
    share, runs = fmean(rates), len(rates)
    within = sum(each["stderr"] ** 2 for each in found) / runs**2
    between = sum((rate - share) ** 2 for rate in rates) / max(runs - 1, 1) / runs
    return share, *wilson(
        share, _total(groups, "ok", "failed", "dropped", "hung"), math.sqrt(max(within, between)), critical
    )


def _total(groups: Sequence[Json], *keys: str) -> int:
    return sum(_counts(group).get(key, 0) for group in groups for key in keys)


def judge_errors(figure: Json, sides: Sides, confidence: float) -> None:
    """Newcombe's interval for a difference of shares, as a ratio means nothing from a base of 0."""
    if hung := _total(sides[1], "hung"):
        figure["note"] = f"{plural(hung, 'request')} hung"
    if figure["base"] is None or figure["new"] is None:
        figure["required"] = True
        return
    figure["change"] = change = tidy(figure["new"] - figure["base"])
    figure["required"] = change > _ERROR_MARGIN or (hung > 0 and change > 0)
    allowed = figure["tolerance"] * figure["base"]
    before, after = (_error_share(groups, student_t(confidence, math.inf)) for groups in sides)
    if before is None or after is None:
        counts = [
            (_total(g, "failed", "dropped", "hung"), _total(g, "ok", "failed", "dropped", "hung"))
            for g in sides
        ]
        # A server that failed every request needs no test.
        if change == 1 or (change > allowed and fisher(*counts[1], *counts[0]) < _UNLIKELY):
            figure["verdict"] = WORSE
        return
    (base, base_low, base_high), (new, new_low, new_high) = before, after
    figure["low"] = tidy(change - math.hypot(new - new_low, base_high - base))
    figure["high"] = tidy(change + math.hypot(new_high - new, base - base_low))
    if figure["low"] > 0 and change > allowed:
        figure["verdict"] = WORSE
    elif figure["high"] < 0 and -change > allowed:
        figure["verdict"] = BETTER
    elif not new or (figure["high"] <= max(_ERROR_MARGIN, allowed) and not figure["required"]):
        figure["verdict"] = SAME


def judge_cut_offs(figure: Json, sides: Sides) -> None:
    """A shorter run has a larger share open at its end, and a longer one more that hung: both must rise."""
    if figure["base"] is None or figure["new"] is None:
        return
    figure["change"] = tidy(figure["new"] - figure["base"])
    (before, after), sent = (sum(map(_unfinished, g)) for g in sides), [_total(g, "sent") for g in sides]
    by_count = binomial_tail(after, before + after, len(sides[1]) / (len(sides[0]) + len(sides[1])))
    rose = figure["change"] > figure["tolerance"] * figure["base"]
    worse = rose and max(by_count, fisher(after, sent[1], before, sent[0])) < _UNLIKELY
    figure["verdict"] = WORSE if worse else UNDECIDED if rose else SAME
    figure["note"] = f"{plural(after, 'request')} still open at the end, against {before:,}"


def judge_silence(figure: Json) -> None:
    """Time in which nothing was served is throughput lost, so it has the same tolerance."""
    figure["change"] = change = tidy(figure["new"] - figure["base"])
    figure["verdict"] = SAME if abs(change) <= figure["tolerance"] else WORSE if change > 0 else BETTER
