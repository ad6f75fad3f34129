"""One replica that is slower than the others, for the same work and at the same time."""

import numpy as np

from llm_users.datatypes.figures import label_of
from llm_users.metrics.finding import SlowReplica
from llm_users.metrics.findings.candidate import Candidate, time
from llm_users.metrics.findings.prefill import fit_line
from llm_users.metrics.findings.rows import Rows, Servers
from llm_users.metrics.stats.arrays import Floats, Mask
from llm_users.metrics.stats.quantiles import quantile

PERIODS = 6
"""It must be slower in all but one of this many parts of the run."""
LEAST_REQUESTS = 10
# For each figure, how many times the others' it must be, and by how many ms more.
_LEAST = {"tpot_ms": (1.25, 1.0), "ttft_ms": (1.5, 20.0), "e2e_ms": (1.25, 20.0)}


def find(rows: Rows, servers: Servers) -> Candidate | None:
    if not np.ptp(rows.server):
        return None
    rows = rows.take(np.argsort(rows.start, kind="stable"))
    streamed = (~np.isnan(rows.ttft)).mean() > 0.5
    figures = {"tpot_ms": rows.tpot, "ttft_ms": rows.ttft} if streamed else {"e2e_ms": rows.e2e}
    found = []
    for figure, times in figures.items():
        timed, known = rows.take(~np.isnan(times)), times[~np.isnan(times)]
        found += [_compare(timed, figure, known, int(server), servers) for server in np.unique(rows.server)]
    return max(filter(None, found), key=lambda candidate: candidate.lost_ms, default=None)


def _ratio(values: Floats, own: Mask) -> float | None:
    periods = np.array_split(np.arange(len(own)), PERIODS)
    ratios = [
        quantile(values[at][own[at]]) / max(quantile(values[at][~own[at]]), 1e-9)
        for at in periods
        if own[at].any() and not own[at].all()
    ]
    return quantile(np.array(ratios)) if sum(ratio > 1.1 for ratio in ratios) >= PERIODS - 1 else None


def _compare(rows: Rows, figure: str, times: Floats, server: int, servers: Servers) -> Candidate | None:
    own = rows.server == server
    if min(own.sum(), (~own).sum()) < LEAST_REQUESTS:
        return None
    values, outputs = times, np.fmax(rows.output, 0)
    if figure != "tpot_ms":
        # Allow for the length of each request, as the other replicas' times do.
        work = outputs if figure == "e2e_ms" and outputs.any() else rows.uncached
        values = values / fit_line(work[~own], values[~own]).at(work)
    ratio, usual = _ratio(values, own), quantile(times[~own])
    least_ratio, least_ms = _LEAST[figure]
    if ratio is None or ratio < least_ratio or usual * (ratio - 1) < least_ms:
        return None
    # A request's own length decides how long it stays, so count the work that was sent, not what was open.
    sizes = outputs if figure == "tpot_ms" else rows.uncached
    others = len(np.unique(rows.server)) - 1
    overloaded = sizes[own].sum() > 1.3 * sizes[~own].sum() / others
    label, url = label_of(figure), servers.urls[server]
    text = (
        f"One replica is slower: for like requests, the {label} of {url} is {ratio:.1f} times that of the "
        f"{'others' if others > 1 else 'other'} ({time(usual * ratio)} against {time(usual)}). "
    )
    if overloaded:
        text += "It was also sent more work: spread the load over more conversations or users."
    else:
        text += "Compare its GPU, clocks and settings with the rest, and look for other load on it."
    each = float(outputs.mean()) if figure == "tpot_ms" else 1
    lost = usual * (ratio - 1) * each * float(own.mean())
    return Candidate(SlowReplica(text, url, figure, ratio), lost)
