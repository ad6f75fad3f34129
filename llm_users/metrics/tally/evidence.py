"""What the judge needs to know of a set of requests."""

import math
from collections.abc import Collection

import numpy as np

from llm_users.config.slo import PercentileBound
from llm_users.datatypes.run_info import RunInfo, WorkerInfo
from llm_users.metrics.judge.evidence import PercentileEvidence, Ranking, SloEvidence, Subject, TesterEvidence
from llm_users.metrics.stats.histogram import Histograms
from llm_users.metrics.summary import Metrics, OnTime
from llm_users.metrics.tally.batch import ON_TIME
from llm_users.metrics.tally.bounds import ROW, Slos
from llm_users.metrics.tally.group import Requests
from llm_users.metrics.tally.hung import CutOffs
from llm_users.metrics.tally.totals import Totals, unpack


def ranking_of(histograms: Histograms, series: str, bound: PercentileBound, slowest: int) -> Ranking:
    """`slowest` more samples have no value, and are taken to lie beyond the bound."""
    (value,) = histograms.quantiles(series, [bound.percent / 100], slowest) or [math.inf]
    over = histograms.count_over(series, bound.limit)
    return Ranking(value, histograms.count(series) + slowest, over + slowest)


def _percentile(
    bound: PercentileBound,
    histograms: Histograms,
    totals: Totals[float],
    cut_offs: CutOffs,
    case: OnTime | None,
) -> PercentileEvidence:
    figure = bound.figure
    series = ON_TIME[case].get(figure, figure) if case else figure
    # For ITL, a request stands for as many gaps as a reply usually has.
    weight = max(histograms.count(figure) // max(int(totals.ok), 1), 1)
    past = cut_offs["reached"][:, ROW[figure]] > bound.limit
    never_ended = cut_offs["hung"].sum() + totals.timed_out
    slowest = int(weight * never_ended + np.count_nonzero(past & ~cut_offs["hung"]))
    unmeasured = int(totals.unmeasured[figure] - (totals.touched if case == "least" else 0))
    at_worst = (
        ranking_of(histograms, series, bound, slowest + weight * unmeasured) if unmeasured > 0 else None
    )
    return PercentileEvidence(bound, ranking_of(histograms, series, bound, slowest), at_worst)


def slo_evidence(
    subject: Subject, requests: Requests, slos: Slos, why_no_gaps: str, case: OnTime | None = None
) -> list[SloEvidence]:
    """One for each SLO. With a `case`, of what would have been measured had the tester been on time."""
    found = []
    for index, part in requests.parts.items():
        totals, scenario = unpack(part.sums), slos.scenarios[index]
        cut_offs = requests.cut_offs[requests.cut_offs["slo"] == index]
        hung = cut_offs[cut_offs["hung"]]
        percentiles = slos.percentiles[index] if totals.ok or totals.cut_off or totals.timed_out else []
        evidence = SloEvidence(
            subject=Subject("scenario", scenario) if scenario else subject,
            slo=slos.slos[index],
            scenario=scenario,
            ok=int(totals.ok),
            failed=int(totals.failed - totals.tester_errors),
            dropped=int(totals.dropped),
            hung=len(hung),
            unfinished=int(totals.cut_off - totals.abandoned),
            limits=slos.limits[index],
            judged=int(totals.judged + hung["judgeable"].sum()),
            good=int({None: totals.good, "least": totals.good_at_least, "most": totals.good_at_most}[case]),
            unproven=int(totals.unproven),
            misses={name: int(count) for name, count in totals.misses.items()},
            unmeasured={name: int(count) for name, count in totals.unmeasured.items()},
            why_no_gaps=why_no_gaps,
            percentiles=[
                _percentile(bound, part.histograms, totals, cut_offs, case) for bound in percentiles
            ],
        )
        found.append(evidence)
    return found


def _stalled_seconds(workers: Collection[WorkerInfo], begin: float, end: float) -> float:
    """The most that one process stalled between two Unix times."""
    return max(
        (
            sum(max(min(high, end) - max(low, begin), 0) for low, high in w.stalls)
            if w.stalls
            else w.stalled_s
            for w in workers
        ),
        default=0,
    )


def on_time_metrics(histograms: Histograms, case: OnTime) -> Metrics:
    return {figure: histograms.stats(series) for figure, series in ON_TIME[case].items()}


def tester_evidence(
    requests: Requests, run: RunInfo, begin: float, end: float, run_end: float
) -> TesterEvidence:
    totals, histograms, workers = requests.totals, requests.histograms, list(run.workers.values())
    # A stall whose time is not known counts in every stage, as a share of the whole run.
    stalls_placed = all(worker.stalls or not worker.stalled_s for worker in workers)
    return TesterEvidence(
        workers=workers,
        seconds=end - begin if stalls_placed else run_end,
        stalled_s=_stalled_seconds(workers, run.start + begin, run.start + end),
        sent=requests.counts.sent,
        errors=int(totals.tester_errors),
        touched=int(totals.touched),
        late_sends=int(totals.late_sends),
        late_reads=int(totals.late_reads),
        late_gaps=int(totals.late_gaps),
        gaps=histograms.count("itl_ms"),
        idled=int(totals.idled),
        idle_ms=totals.idle_ms,
        open_ms=totals.open_ms,
        send_lag=histograms.stats("send_lag_ms"),
        seen={figure: histograms.stats(figure) for figure in ON_TIME["least"] if totals.touched},
        on_time={case: on_time_metrics(histograms, case) for case in ON_TIME if totals.touched},
    )
