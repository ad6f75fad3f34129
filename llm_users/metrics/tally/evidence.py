"""What the judge needs to know of a set of requests."""

import math

from llm_users.config.slo import PercentileBound
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.judge.evidence import (
    LoadEvidence,
    PercentileEvidence,
    Ranking,
    Replies,
    SloEvidence,
    Subject,
    TesterEvidence,
)
from llm_users.metrics.stats.histogram import Histograms
from llm_users.metrics.summary import Metrics, OnTime
from llm_users.metrics.tally.batch import ON_TIME, UNFINISHED
from llm_users.metrics.tally.bounds import Slos
from llm_users.metrics.tally.group import Requests
from llm_users.metrics.tally.totals import Totals, unpack


def ranking_of(
    histograms: Histograms, series: str, bound: PercentileBound, slowest: int, also: str | None = None
) -> Ranking:
    """`slowest` more samples have no value, and lie beyond the bound. `also` is a second series."""
    (value,) = histograms.quantiles(series, [bound.percent / 100], slowest, also) or [math.inf]
    names = [series, also] if also else [series]
    over = sum(histograms.count_over(name, bound.limit) for name in names)
    return Ranking(value, sum(map(histograms.count, names)) + slowest, over + slowest)


def _percentile(
    bound: PercentileBound, histograms: Histograms, totals: Totals[float], case: OnTime | None
) -> PercentileEvidence:
    """An unfinished request counts where it was measured, or is known to lie beyond the bound."""
    figure, (measured, reached) = bound.figure, UNFINISHED[bound.figure]
    series = ON_TIME[case].get(figure, figure) if case else figure
    slowest = histograms.count_over(reached, bound.limit)
    # For ITL, a request stands for as many gaps as a reply usually has.
    weight = max(histograms.count(figure) // max(int(totals.ok), 1), 1)
    unmeasured = weight * int(totals.unmeasured[figure] - (totals.touched if case == "least" else 0))
    at_worst = (
        ranking_of(histograms, series, bound, slowest + unmeasured, measured) if unmeasured > 0 else None
    )
    return PercentileEvidence(bound, ranking_of(histograms, series, bound, slowest, measured), at_worst)


def slo_evidence(
    subject: Subject, requests: Requests, slos: Slos, why_no_gaps: str, case: OnTime | None = None
) -> list[SloEvidence]:
    """One for each SLO. With a `case`, of what would have been measured had the tester been on time."""
    found = []
    for index, part in requests.judged.parts.items():
        totals, scenario = unpack(part.sums), slos.scenarios[index]
        suspects = requests.suspects[requests.suspects["part"] == index]
        hung = suspects[suspects["hung"]]
        percentiles = slos.percentiles[index] if totals.ok or totals.cut_off or totals.timed_out else []
        evidence = SloEvidence(
            subject=Subject("scenario", scenario) if scenario else subject,
            slo=slos.slos[index],
            scenario=scenario,
            has_own_slo=slos.slos[index] != slos.slos[0],
            ok=int(totals.ok),
            failed=int(totals.failed - totals.superseded - totals.tester_errors),
            dropped=int(totals.dropped),
            hung=len(hung),
            unfinished=int(totals.cut_off),
            giving=int(totals.giving + suspects["giving"].sum()),
            replies=Replies(
                without_text=int(totals.no_text and totals.no_text + totals.probes),
                prompts_low=int(totals.prompts_cut),
                refusals=int(totals.refusals),
                calls=int(totals.calls - totals.cut_calls),
                broken_calls=int(totals.broken_calls),
                with_broken_call=int(totals.with_broken_call),
            ),
            limits=slos.limits[index],
            judged=int(totals.judged + hung["judgeable"].sum()),
            good=int({None: totals.good, "least": totals.good_at_least, "most": totals.good_at_most}[case]),
            unproven=int(totals.unproven),
            misses={name: int(count) for name, count in totals.misses.items()},
            unmeasured={name: int(count) for name, count in totals.unmeasured.items()},
            why_no_gaps=why_no_gaps,
            percentiles=[_percentile(bound, part.histograms, totals, case) for bound in percentiles],
        )
        found.append(evidence)
    return found


def on_time_metrics(histograms: Histograms, case: OnTime) -> Metrics:
    return {figure: histograms.stats(series) for figure, series in ON_TIME[case].items()}


def tester_evidence(requests: Requests, run: RunInfo, load: LoadEvidence) -> TesterEvidence:
    totals, histograms = requests.totals, requests.histograms
    return TesterEvidence(
        workers=list(run.workers.values()),
        load=load,
        sent=requests.counts.sent,
        errors=int(totals.tester_errors),
        touched=int(totals.touched),
        late_sends=int(totals.late_sends),
        late_reads=int(totals.late_reads),
        late_gaps=int(totals.late_gaps),
        gaps=histograms.count("itl_ms"),
        send_lag=histograms.stats("send_lag_ms"),
        seen={figure: histograms.stats(figure) for figure in ON_TIME["least"] if totals.touched},
        on_time={case: on_time_metrics(histograms, case) for case in ON_TIME if totals.touched},
    )
