"""The figures that every set of requests has: the run, a stage, a scenario, a turn or a URL."""

from msgspec.structs import asdict

from llm_users.config import SLO
from llm_users.datatypes.figures import names_of
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.checks import Outcome, reasons_of
from llm_users.metrics.judge.conditions import Judged
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.stats.quantiles import PERCENTILES, samples_needed
from llm_users.metrics.summary import (
    CacheShares,
    Canaries,
    Group,
    Metrics,
    RequestSlo,
    Slo,
    Throughput,
    Tokens,
)
from llm_users.metrics.tally.batch import METRICS
from llm_users.metrics.tally.group import Requests
from llm_users.metrics.tally.totals import Totals, Work, failures_of


def slo_figures(judged: Judged, slo: SLO, bounds: dict[str, float], attainment: float | None) -> Slo:
    outcome = Outcome(judged.checks)
    return Slo(
        met=outcome.slo_met,
        undecided=outcome.needs_samples,
        reasons=reasons_of(outcome.slo_misses),
        attainment=attainment,
        bounds=dict(bounds),
        percentiles=judged.percentiles,
        required_attainment=slo.attainment if bounds else None,
    )


def _few_samples(metrics: Metrics) -> dict[str, list[str]]:
    marks = {
        name: [key for key, share in PERCENTILES.items() if stats.count < samples_needed(share)]
        for name in names_of("latency", "estimate")
        if (stats := metrics.get(name))
    }
    return {name: keys for name, keys in marks.items() if keys}


def _throughput(totals: Totals[float], metrics: Metrics, work: Work[float], seconds: float) -> Throughput:
    def rate(amount: float, known: object) -> float | None:
        return ratio(amount, seconds) if known else None

    # Replies whose tokens could not be counted, or that have none, must not read as 0 tokens a second.
    generates = totals.with_items < max(totals.ok + totals.failed, 1)
    return Throughput(
        requests_per_s=ratio(work.done, seconds),
        input_tokens_per_s=rate(work.input_tokens, metrics["input_tokens"] or not totals.ok),
        output_tokens_per_s=rate(
            work.output_tokens, generates and (metrics["output_tokens"] or not totals.ok)
        ),
        items_per_s=rate(work.items, totals.with_items),
        audio_s_per_s=rate(work.audio_s, totals.with_audio),
    )


def group_figures(
    requests: Requests,
    work: Work[float],
    seconds: float,
    *,
    judged: Judged,
    slo: SLO,
    bounds: dict[str, float],
    estimates: Metrics,
    cache_reported: bool,
) -> Group:
    """`cache_reported` says that some reply of the run had a cached count, so that the others mean 0."""
    totals = requests.totals
    metrics = {name: requests.histograms.stats(name) for name in METRICS} | estimates
    canaries, returned = int(totals.canaries), int(totals.canaries_back)
    # Where none was judged, as in a spike, the SLO's figures still say how they fared.
    of_slo = requests.judged.totals if requests.judged.parts else totals
    return Group(
        requests=requests.counts,
        error_rate=ratio(*failures_of(totals, requests.counts.hung)),
        metrics=metrics,
        few_samples=_few_samples(metrics),
        throughput=_throughput(totals, metrics, work, seconds),
        tokens=CacheShares(
            cached_share=ratio(totals.cached, totals.cacheable) if cache_reported else None,
            ideal_cached_share=ratio(totals.ideal, totals.ideal_base),
        ),
        canary=Canaries(canaries, returned, ratio(returned, canaries)) if canaries else None,
        slo=RequestSlo(
            **asdict(slo_figures(judged, slo, bounds, ratio(of_slo.good, of_slo.judged))),
            goodput_per_s=ratio(work.done_well, seconds),
            max_error_rate=slo.max_error_rate,
            judged=int(of_slo.judged - of_slo.cut_off_within),
            good=int(of_slo.good - of_slo.cut_off_within),
            cut_off_within=int(of_slo.cut_off_within),
            unjudged=int(of_slo.unjudged),
            misses={name: int(count) for name, count in of_slo.misses.items()},
        ),
        checks=judged.checks,
    )


def token_figures(shares: CacheShares, totals: Totals[float], run: RunInfo) -> Tokens:
    """The whole run's. The server's metrics stand in where no reply had a cached count."""
    tokens = Tokens(
        **asdict(shares),
        tokenizer=run.tokenizer or None,
        counted_by={name: int(count) for name, count in totals.counted_by.items() if count},
        cached_from=None if shares.cached_share is None else "usage",
    )
    if tokens.cached_share is None and run.server_cached_share is not None and totals.cacheable:
        tokens.cached_share, tokens.cached_from = tidy(run.server_cached_share), "metrics"
    return tokens
