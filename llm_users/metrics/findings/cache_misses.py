"""Prefixes that the server had seen before and computed again."""

import numpy as np

from llm_users.config import Target
from llm_users.metrics.finding import CacheMisses
from llm_users.metrics.findings.candidate import Candidate, share, time
from llm_users.metrics.findings.rows import Rows
from llm_users.metrics.findings.scope import Scope
from llm_users.metrics.stats.arrays import Mask
from llm_users.metrics.stats.quantiles import median
from llm_users.metrics.summary import Summary

LEAST_MISSES = 5
LEAST_SHARE = 0.1
"""Misses must make up this share of the input tokens, and cost this share of TTFT."""
ROUNDING_TOKENS = 128
"""Servers cache whole blocks, of up to this size."""


def find(rows: Rows, scope: Scope, target: Target) -> Candidate | None:
    every, rows = rows, rows.take(~np.isnan(rows.ideal + rows.input) & rows.served)
    if not rows.input.sum():
        return None
    if np.isnan(rows.cached).all():
        return _by_server_metrics(rows, scope.summary, target) if scope.whole else None
    cached = np.fmax(rows.cached, 0)
    short = np.minimum(rows.ideal, rows.input) - cached
    missed = short > np.maximum(ROUNDING_TOKENS, rows.ideal / 10)
    # A prefix with no age, beside others that have one, was first sent by this very request.
    missed &= ~np.isnan(rows.prefix_age_s) | np.isnan(rows.prefix_age_s).all()
    lost = float(short[missed].sum() / rows.input.sum())
    if missed.sum() < LEAST_MISSES or lost < LEAST_SHARE:
        return None

    text = (
        f"Of the input, {share(lost)} had been sent before and yet missed the prefix cache, "
        f"in {share(float(missed.mean()))} of the requests. "
    )
    cost, slope = 0.0, None
    if (timed := ~np.isnan(rows.ttft + rows.prefill)).any():
        slope, (ttft, of_ttft) = median(rows.slope), scope.mean_ttft(every)
        cost = float(((slope or rows.slope_limit) * short * missed)[timed].mean())
        if cost < LEAST_SHARE * min(ttft, float(rows.prefill[timed].mean())):
            return None
        text += f"That cost {'about' if slope else 'at most'} {time(cost)} of {of_ttft}. "
    return Candidate(CacheMisses(text + _remedy(rows, missed, target), lost, cost if slope else None), cost)


def _remedy(rows: Rows, missed: Mask, target: Target) -> str:
    if not (rows.cached > 0).any():
        if not target.description.marks_cache:
            return "Nothing at all was cached: turn prefix caching on, or give the cache more memory."
        if not target.params.get("cache_control", True):
            return "Nothing at all was cached, and target.params removes the cache_control that asks for it."
        return (
            "Nothing at all was cached. Anthropic caches only whole marked blocks, and none under the "
            "model's least length. On a server of your own, turn prefix caching on."
        )
    of_misses = median(rows.prefix_age_s[missed])
    of_hits = median(rows.prefix_age_s[~missed & (rows.ideal > ROUNDING_TOKENS)])
    if of_misses and of_hits is not None and of_misses > 2 * of_hits:
        return (
            f"Missed prefixes had been idle for {time(1000 * of_misses)}, "
            f"and hits for {time(1000 * of_hits)}, "
            "so they are evicted: give the cache more memory, or offload it."
        )
    return _usual_remedy(target)


def _usual_remedy(target: Target) -> str:
    how = f"have it route by {target.session_header}" if target.session_header else "target.session_header"
    return f"Give the cache more memory or, behind a router, keep each conversation on one replica ({how})."


def _by_server_metrics(rows: Rows, summary: Summary, target: Target) -> Candidate | None:
    """Where replies do not say what was cached, only the run's total is known, and not what it cost."""
    tokens = summary.tokens
    if tokens.cached_from != "metrics" or tokens.cached_share is None:
        return None
    ideal, cached = float(rows.ideal.sum() / rows.input.sum()), tokens.cached_share
    rounding = float(np.minimum(rows.ideal, ROUNDING_TOKENS).sum() / rows.input.sum())
    if ideal - cached - rounding < LEAST_SHARE:
        return None
    text = (
        f"Of the input, {share(ideal)} had been sent before, but the server's "
        f"metrics count {share(cached)} as cached. {_usual_remedy(target)}"
    )
    return Candidate(CacheMisses(text, ideal - cached, None), 0)
