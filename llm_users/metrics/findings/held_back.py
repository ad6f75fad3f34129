"""Streams that something on the way collects and passes on in bursts."""

from llm_users.metrics.finding import HeldBack
from llm_users.metrics.findings.candidate import Candidate, share, time
from llm_users.metrics.findings.rows import Rows
from llm_users.metrics.findings.scope import Scope
from llm_users.metrics.stats.quantiles import median
from llm_users.metrics.tally.columns import SILENCE_MS

LEAST_STREAMS = 3
LEAST_SHARE = 0.05
LEAST_DELAY_MS = 50.0


def find(rows: Rows, scope: Scope) -> Candidate | None:
    tpots, held = rows.tpot[rows.has_gaps], rows.take(rows.held)
    # Requests that were sent into a silence may be answered in a burst, but most of those are slow.
    silent = scope.silence.share or 0
    slow = int((held.end - held.start >= SILENCE_MS / 1000).sum())
    explained = min(1.5 * silent * len(tpots), 2 * slow)
    if len(held) < max(LEAST_STREAMS, LEAST_SHARE * len(tpots), explained):
        return None
    part, burst = len(held) / len(tpots), median(held.burst) or 0
    waited = 1000 * (median(held.first - held.start) or 0)
    gap = median(held.true_gap) or median(tpots)
    delay = None if gap is None else gap * (burst - 1)
    if median(held.first_burst) == 1:
        effect = f"at once, so that tokens were up to {time(delay or 0)} late"
    elif delay is None:
        effect = f"at once, so their TTFT of {time(waited)} is really the time of the whole reply"
    else:
        delay = min(delay, waited)
        effect = f"at once, which added about {time(delay)} to their TTFT"
    if (waited if delay is None else delay) < LEAST_DELAY_MS:
        return None
    text = (
        f"Streams are held back on their way: in {share(part)} of them {burst:,.0f} events came {effect}. "
        "Turn off buffering and compression in proxies and gateways (nginx: proxy_buffering off)."
    )
    return Candidate(HeldBack(text, part, delay), part * (delay or waited))
