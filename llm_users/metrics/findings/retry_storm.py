"""Retries that kept an overload going after the burst that began it had passed."""

import math

import numpy as np

from llm_users.metrics.finding import RetryStorm
from llm_users.metrics.findings.candidate import Candidate, share, time
from llm_users.metrics.findings.rows import Rows
from llm_users.metrics.stats.arrays import Floats
from llm_users.metrics.summary import Outage, Summary
from llm_users.text.wording import number

_BURST = 1.25
"""New requests are a burst while they come this many times as fast as the server was seen to serve them."""
_SIGMAS = 3
_SHORTEST_S = 3.0
_LEAST_ADDED = 0.5
_STILL_SERVED = 0.5


def find(rows: Rows, each_stands_for: float, summary: Summary) -> Candidate | None:
    """`rows` are an even sample of the attempts."""
    if not rows.retry.any():
        return None
    found = (_after_burst(rows, each_stands_for, summary, outage) for outage in summary.outages)
    return max(filter(None, found), key=lambda each: each.lost_ms, default=None)


def _rate_held(starts: Floats, summary: Summary, outage: Outage) -> float:
    """Of new requests, in the time without an outage before it or after it, whichever was higher."""
    begin = max([summary.warmup_s, *(each.to_s for each in summary.outages if each.to_s <= outage.from_s)])
    end = min([starts[-1], *(each.from_s for each in summary.outages if each.from_s >= outage.to_s)])
    spans = [(low, high) for low, high in ((begin, outage.from_s), (outage.to_s, end)) if high - low >= 1]
    return max((float(np.ptp(starts.searchsorted(span))) / (span[1] - span[0]) for span in spans), default=0)


def _after_burst(rows: Rows, each_stands_for: float, summary: Summary, outage: Outage) -> Candidate | None:
    starts = np.sort(rows.start[~rows.retry])
    during = starts[(starts >= outage.from_s) & (starts < outage.to_s)]
    if not (len(during) and (held := _rate_held(starts, summary, outage))):
        return None
    # The burst ended where the new requests were furthest ahead of that rate.
    expected = _BURST * held * (during - outage.from_s)
    last = int(np.argmax(np.arange(len(during)) - expected))
    passed, seconds = float(during[last]), outage.to_s - float(during[last])
    if last - expected[last] < _SIGMAS * math.sqrt(expected[last] + 1) or seconds < _SHORTEST_S:
        return None
    after = (rows.start > passed) & (rows.start < outage.to_s)
    new, retries = int((after & ~rows.retry).sum()), int((after & rows.retry).sum())
    # An overloaded server keeps serving, or keeps clients waiting. One that is broken refuses them at once.
    late = after & (rows.start > passed + seconds / 2)
    serves = rows.served[late].sum() >= _STILL_SERVED * held * seconds / 2
    if not (new and (serves or 2 * rows.hung_up[late].sum() > late.sum())) or retries < _LEAST_ADDED * new:
        return None
    rate, total = (count * each_stands_for / seconds for count in (new, new + retries))
    lasted = (
        f"to the end of the run, {time(1000 * seconds)}" if outage.ongoing else f"for {time(1000 * seconds)}"
    )
    text = (
        f"Retries kept the overload going {lasted} after the burst had passed at {passed:,.1f} s. "
        f"New requests were back at {number(rate)} a second, which it had served, but retries "
        f"added {share(retries / new)}, to make {number(total)}. Give clients fewer attempts or a longer "
        "backoff, and have the server refuse at once, with Retry-After, what it cannot serve in time."
    )
    if outage.ongoing and not serves:
        text += " First check in its log that it was still working: a server that has hung looks the same."
    return Candidate(RetryStorm(text, seconds, retries / new), 1000 * seconds)
