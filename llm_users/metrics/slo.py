"""Whether a set of requests met the SLO, and if not, why."""

import math
from collections.abc import Iterator

import numpy as np

from llm_users.metrics.batch import ON_TIME, Totals, failures, named
from llm_users.metrics.group import Requests
from llm_users.metrics.histogram import Histograms, Json, ratio, samples_needed
from llm_users.metrics.objectives import BOUNDS, Objectives
from llm_users.metrics.significance import binomial_tail
from llm_users.text.wording import LABELS, number, percent

UNDECIDED = "is undecided"
_SURE = 0.05


def judge_percentile(
    histograms: Histograms, series: str, bound: tuple[str, float, float], slowest: int
) -> Json:
    """`slowest` never ended, and lie beyond the bound. Few samples can prove a miss, but no pass."""
    metric, rank, limit = bound
    share, count = rank / 100, histograms.count(series) + slowest
    (value,) = histograms.quantiles(series, [share], slowest) or [math.inf]
    met: bool | None = value <= limit
    over = histograms.count_over(series, limit) + slowest
    if count < samples_needed(share):
        met = False if binomial_tail(over, count, 1 - share) < _SURE else None
    return {
        "metric": metric,
        "percent": rank,
        "bound": limit,
        "value": value if value < math.inf else None,
        "count": count,
        "over": over,
        "needed": samples_needed(share),
        "met": met,
    }


def percentile_shortfall(found: Json, whose: str) -> str | None:
    name = f"the p{found['percent']:g} {LABELS[found['metric']]} of {whose}"
    if found["met"] is None:
        return f"{name} {UNDECIDED}, with {found['count']:,} of the {found['needed']:,} samples that it needs"
    if found["met"]:
        return None
    allowed = f"({number(found['bound'])} ms allowed)"
    if found["value"] is None:
        return f"{name} falls among those that never ended {allowed}"
    return f"{name} was {number(found['value'])} ms {allowed}"


class Judgement:
    """`case` is "least" or "most" to judge what would have been measured with the tester on time."""

    def __init__(self, objectives: Objectives, requests: Requests, why: str, case: str | None = None) -> None:
        """`why` ends a clause about figures that could not be measured."""
        self._objectives, self._requests, self._why, self._case = objectives, requests, why, case
        self.percentiles: list[Json] = []
        self.reasons: list[str] = []
        for index, sums in requests.sums.items():
            totals, scenario = named(sums), objectives.scenarios[index]
            whose = f"{scenario} requests" if scenario else "requests"
            self.reasons += self._too_many_failures(index, totals, whose)
            self.reasons += self._too_few_good(index, totals, whose)
            if totals["ok"] or totals["cut_off"] or totals["timed_out"]:
                self.reasons += self._percentiles_missed(index, totals, whose)

    def _too_many_failures(self, index: int, totals: Totals, whose: str) -> Iterator[str]:
        allowed, (failed, ended) = self._objectives.slos[index].max_error_rate, failures(totals)
        if ended and failed / ended > allowed:
            counts = {
                "failed": totals["failed"] - totals["tester_errors"],
                "were dropped": totals["dropped"],
                "hung": totals["hung"],
            }
            how = " or ".join(word for word, count in counts.items() if count)
            if how == "hung":
                share = f"{percent(failed / ended)}; {percent(allowed)} allowed"
                yield f"{failed:,.0f} of {ended:,.0f} {whose} hung ({share})"
            else:
                hung = f"; {totals['hung']:,.0f} hung" if totals["hung"] else ""
                yield f"{percent(failed / ended)} of {whose} {how} ({percent(allowed)} allowed{hung})"

    def _too_few_good(self, index: int, totals: Totals, whose: str) -> Iterator[str]:
        limits, needed = self._objectives.limits[index], self._objectives.slos[index].attainment
        good, unproven = totals[f"good_at_{self._case}" if self._case else "good"], totals["unproven"]
        if not limits:
            return
        if not (count := totals["judged"] + unproven):
            if totals["cut_off"] > totals["abandoned"]:
                yield f"no {whose} ended in time to be judged"
            return
        if good / count >= needed:
            return
        if totals["judged"] and (share := good / totals["judged"]) < needed:
            worst = max(limits, key=lambda name: totals[name])
            cause = f"; {totals[worst]:,.0f} had {LABELS[worst]} over {number(limits[worst])} ms"
            cause = cause if totals[worst] else ""
            yield f"{percent(share)} of {whose} met the SLO ({percent(needed)} needed{cause})"
        elif unproven:
            yield self._unmeasured(max(limits, key=lambda name: totals[f"{name}.unmeasured"]), totals, whose)

    def _unmeasured(self, metric: str, totals: Totals, whose: str) -> str:
        why = self._why if metric in ("tpot_ms", "itl_ms") else ""
        if metric == "first_answer_ms" and not totals["ttft_ms.unmeasured"]:
            why = ", because no answer was streamed after the reasoning"
        count = f"{totals[f'{metric}.unmeasured']:,.0f} of {totals['ok']:,.0f}"
        return (
            f"{LABELS[metric]} could not be measured for {count} {whose}{why or ', as no token was streamed'}"
        )

    def _percentiles_missed(self, index: int, totals: Totals, whose: str) -> Iterator[str]:
        histograms, rows = self._requests.parts[index].histograms, self._requests.cut_offs
        rows = rows[rows["objective"] == index]
        for bound in self._objectives.percentiles[index]:
            metric, _, limit = bound
            series = ON_TIME.get(self._case or "", {}).get(metric, metric)
            # A request stands for as many gaps as a reply usually has.
            weight = max(histograms.count(metric) // max(int(totals["ok"]), 1), 1)
            past = rows["reached"][:, BOUNDS.index(metric)] > limit
            never = rows["hung"].sum() + totals["timed_out"]
            slowest = int(weight * never + np.count_nonzero(past & ~rows["hung"]))
            found = judge_percentile(histograms, series, bound, slowest)
            reason = percentile_shortfall(found, whose)
            unmeasured = totals[f"{metric}.unmeasured"] - (totals["touched"] if self._case == "least" else 0)
            if unmeasured > 0 and found["met"] is not False:
                at_worst = judge_percentile(histograms, series, bound, slowest + weight * int(unmeasured))
                if at_worst["met"] is False:
                    found["met"], reason = False, self._unmeasured(metric, totals, whose)
            self.percentiles.append(found | {"scenario": self._objectives.scenarios[index]})
            if reason:
                yield reason

    def figures(self, work: Totals, seconds: float | None, shown: int) -> Json:
        """`shown` is the SLO whose terms are quoted."""
        totals, slo = self._requests.totals, self._objectives.slos[shown]
        bounds = self._objectives.limits[shown]
        return {
            **outcome(list(dict.fromkeys(self.reasons)), bool(totals["judged"])),
            "attainment": ratio(totals["good"], totals["judged"]),
            "goodput_per_s": ratio(work["done_well"], seconds),
            "bounds": dict(bounds),
            "percentiles": self.percentiles,
            "required_attainment": slo.attainment if bounds else None,
            "max_error_rate": slo.max_error_rate,
            "judged": int(totals["judged"]),
            "good": int(totals["good"]),
            "unjudged": int(totals["unjudged"]),
            "misses": {name: int(totals[name]) for name in BOUNDS},
        }


def outcome(reasons: list[str], judged: bool) -> Json:
    """`undecided` says that only more samples stand between this and a pass."""
    return {
        "met": not reasons if reasons or judged else None,
        "undecided": bool(reasons) and all(UNDECIDED in reason for reason in reasons),
        "reasons": reasons,
    }
