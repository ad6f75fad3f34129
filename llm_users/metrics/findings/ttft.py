"""TTFT, split into waiting and prefill."""

import numpy as np

from llm_users.metrics.finding import Prefill, Waiting
from llm_users.metrics.findings.candidate import Candidate, share, time
from llm_users.metrics.findings.prefill import LEAST_WAIT_MS
from llm_users.metrics.findings.rows import Rows
from llm_users.metrics.stats.arrays import Mask
from llm_users.metrics.stats.quantiles import median, quantile
from llm_users.metrics.summary import Summary

LEAST_REQUESTS = 10
LEAST_WAIT_SHARE = 0.25
LONG_PREFILL_MS = 300.0


def find(rows: Rows, summary: Summary) -> Candidate | None:
    rows = rows.take(~np.isnan(rows.ttft + rows.prefill))
    if len(rows) < LEAST_REQUESTS:
        return None
    ttft, tokens = float(rows.ttft.mean()), float(rows.uncached.mean())
    prefill = min(float(rows.prefill.mean()), ttft)
    wait, slope = ttft - prefill, median(rows.slope)
    per_1000 = None if slope is None else 1000 * slope
    if per_1000 is not None:
        cost = f"{time(per_1000)} for each 1,000 uncached tokens"
    else:
        cost = f"at most {time(1000 * quantile(rows.slope_limit))} for each 1,000 uncached tokens"
    split = f"Of a mean TTFT of {time(ttft)}, {time(wait)} was waiting and {time(prefill)} prefill ({cost})."

    waited = rows.ttft > np.maximum(
        rows.prefill * np.where(rows.slots, 2, np.maximum(2, 1.2 * rows.spread)),
        rows.prefill + LEAST_WAIT_MS,
    )
    level = _dominates_from(rows, waited)
    if level and wait >= LEAST_WAIT_SHARE * ttft and not _from_silence(rows, waited, summary):
        slots = int(quantile(rows.slots))
        where = "on a replica" if np.ptp(rows.server) else "at once"
        text = f"{split} Waiting dominates from {level:,} requests open {where}"
        text += _first_stage(rows, waited, summary)
        if slots:
            text += (
                f"; the server runs {slots:,} at a time. "
                "Add replicas, or raise its batch limit if it has the memory."
            )
        else:
            text += (
                ". Add replicas or lower the load; if the server's KV cache is full, give that more memory."
            )
        return Candidate(Waiting(text, wait, prefill, per_1000, level, slots or None), wait)

    by_length = 0 if slope is None else slope * tokens
    missed = summary.slo.misses["ttft_ms"] and not summary.outcome.slo_met
    if by_length >= ttft / 2 and (by_length >= LONG_PREFILL_MS or missed):
        text = (
            f"Long prompts make TTFT: {share(min(by_length / ttft, 1))} of it grows with their length, "
            f"{tokens:,.0f} uncached tokens on average. {split} "
            "Shorten the prompts, put what they share first so that it is cached, or give prefill more GPUs."
        )
        # Prefill is work that has to be done, so it is listed after any time that was wasted.
        return Candidate(Prefill(text, wait, prefill, per_1000), 0)
    return None


def _dominates_from(rows: Rows, waited: Mask) -> int | None:
    """The number of open requests that best separates those that mostly waited from those that did not."""
    hits = np.cumsum(np.bincount(rows.open, waited)[::-1])[::-1]
    totals = np.cumsum(np.bincount(rows.open)[::-1])[::-1]
    gain = 2 * hits - totals
    level = int(np.flatnonzero(gain == gain.max())[-1])
    enough = hits[level] >= max(LEAST_REQUESTS, 0.05 * len(rows)) and hits[level] >= 0.6 * totals[level]
    return level if enough else None


def _from_silence(rows: Rows, waited: Mask, summary: Summary) -> bool:
    """Requests pile up while a server is silent, and that is no lack of capacity."""
    silent = summary.silence.share or 0
    return bool(silent and waited.mean() < 3 * silent)


def _first_stage(rows: Rows, waited: Mask, summary: Summary) -> str:
    for index, stage in enumerate(summary.stages):
        if (own := rows.stage == index).any() and waited[own].mean() > 0.5:
            return f", first in stage {index + 1} ({stage.load})"
    return ""
