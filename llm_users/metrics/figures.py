"""The figures that every set of requests has: the run, a stage, a scenario, a turn or a URL."""

from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.batch import COUNTED_BY, LATENCIES, METRICS, Totals, failures
from llm_users.metrics.group import Requests, request_counts
from llm_users.metrics.histogram import PERCENTILES, Json, ratio, samples_needed, tidy


def _few_samples(metrics: Json) -> dict[str, list[str]]:
    marks = {
        name: [key for key, share in PERCENTILES.items() if stats["count"] < samples_needed(share)]
        for name, stats in metrics.items()
        if stats and name in (*LATENCIES, "ttft_est_ms", "tpot_est_ms")
    }
    return {name: keys for name, keys in marks.items() if keys}


def _throughput(totals: Totals, metrics: Json, work: Totals, seconds: float) -> Json:
    # Replies whose tokens could not be counted, or that have none, must not read as 0 tokens a second.
    known = {name: metrics[name] or not totals["ok"] for name in ("input_tokens", "output_tokens")}
    known["output_tokens"] = known["output_tokens"] and totals["with_items"] < max(
        totals["ok"] + totals["failed"], 1
    )
    known |= {name: True for name in ("items", "audio_s") if totals[f"with_{name}"]}
    return {
        "requests_per_s": ratio(work["done"], seconds),
        **{f"{name}_per_s": ratio(work[name], seconds) if there else None for name, there in known.items()},
    }


def group_figures(
    requests: Requests, work: Totals, seconds: float, estimates: Json, cache_reported: bool
) -> Json:
    """`cache_reported` says that some reply of the run had a cached count, so that the others mean 0."""
    totals = requests.totals
    metrics = {name: requests.histograms.stats(name) for name in METRICS} | estimates
    sent, returned = int(totals["canaries"]), int(totals["canaries_back"])
    return {
        "requests": request_counts(totals) | {"hung": int(totals["hung"])},
        "error_rate": ratio(*failures(totals)),
        "metrics": metrics,
        "few_samples": _few_samples(metrics),
        "throughput": _throughput(totals, metrics, work, seconds),
        "tokens": {
            "cached_share": ratio(totals["cached"], totals["cacheable"]) if cache_reported else None,
            "ideal_cached_share": ratio(totals["ideal"], totals["ideal_base"]),
        },
        "canary": {"sent": sent, "returned": returned, "share": ratio(returned, sent)} if sent else None,
    }


def token_figures(shares: Json, totals: Totals, run: RunInfo) -> Json:
    """The whole run's. The server's metrics stand in where no reply had a cached count."""
    source = "usage" if shares["cached_share"] is not None else None
    if source is None and run.server_cached_share is not None and totals["cacheable"]:
        shares, source = shares | {"cached_share": tidy(run.server_cached_share)}, "metrics"
    counted_by = {name: int(totals[name]) for name in COUNTED_BY if totals[name]}
    return {"tokenizer": run.tokenizer or None, "counted_by": counted_by, **shares, "cached_from": source}


def cost_figures(per_hour: float | None, throughput: Json) -> Json | None:
    if per_hour is None:
        return None
    tokens_in, tokens_out = throughput["input_tokens_per_s"], throughput["output_tokens_per_s"]
    if tokens_out is None and "items_per_s" in throughput:
        both = tokens_in
    else:
        both = None if tokens_in is None or tokens_out is None else tokens_in + tokens_out
    return {
        "per_hour": per_hour,
        "per_million_output_tokens": ratio(per_hour / 3600 * 1e6, tokens_out),
        "per_million_tokens": ratio(per_hour / 3600 * 1e6, both),
    }
