"""One replica that is slower than the others, for the same work and at the same time."""

import numpy as np

from llm_users.metrics.findings.finding import Finding, quantile, time
from llm_users.metrics.findings.prefill import fit_line
from llm_users.metrics.findings.rows import Rows, Servers
from llm_users.metrics.histogram import Floats, Mask
from llm_users.text.wording import LABELS

PERIODS = 6
"""It must be slower in all but one of this many parts of the run."""
LEAST_REQUESTS = 10
# For each figure, how many times the others' it must be, and by how many ms more.
_LEAST = {"tpot": (1.25, 1.0), "ttft": (1.5, 20.0), "e2e": (1.25, 20.0)}


def find(rows: Rows, servers: Servers) -> Finding | None:
    if not np.ptp(rows["server"]):
        return None
    rows = rows[np.argsort(rows["start"], kind="stable")]
    figures = ("tpot", "ttft") if (~np.isnan(rows["ttft"])).mean() > 0.5 else ("e2e",)
    found = [
        _compare(rows[~np.isnan(rows[figure])], figure, int(server), servers)
        for figure in figures
        for server in np.unique(rows["server"])
    ]
    return max(filter(None, found), key=lambda finding: finding.lost_ms, default=None)


def _ratio(values: Floats, own: Mask) -> float | None:
    periods = np.array_split(np.arange(len(own)), PERIODS)
    ratios = [
        quantile(values[at][own[at]]) / max(quantile(values[at][~own[at]]), 1e-9)
        for at in periods
        if own[at].any() and not own[at].all()
    ]
    return quantile(np.array(ratios)) if sum(ratio > 1.1 for ratio in ratios) >= PERIODS - 1 else None


def _compare(rows: Rows, figure: str, server: int, servers: Servers) -> Finding | None:
    own = rows["server"] == server
    if min(own.sum(), (~own).sum()) < LEAST_REQUESTS:
        return None
    values, outputs = rows[figure], np.fmax(rows["output"], 0)
    if figure != "tpot":
        # Allow for the length of each request, as the other replicas' times do.
        work = outputs if figure == "e2e" and outputs.any() else rows["uncached"]
        values = values / fit_line(work[~own], values[~own]).at(work)
    ratio, usual = _ratio(values, own), quantile(rows[figure][~own])
    least_ratio, least_ms = _LEAST[figure]
    if ratio is None or ratio < least_ratio or usual * (ratio - 1) < least_ms:
        return None
    # A request's own length decides how long it stays, so count the work that was sent, not what was open.
    sizes = outputs if figure == "tpot" else rows["uncached"]
    others = len(np.unique(rows["server"])) - 1
    overloaded = sizes[own].sum() > 1.3 * sizes[~own].sum() / others
    label, url = LABELS[f"{figure}_ms"], servers.urls[server]
    text = (
        f"One replica is slower: for like requests, the {label} of {url} is {ratio:.1f} times that of the "
        f"{'others' if others > 1 else 'other'} ({time(usual * ratio)} against {time(usual)}). "
    )
    if overloaded:
        text += "It was also sent more work: spread the load over more conversations or users."
    else:
        text += "Compare its GPU, clocks and settings with the rest, and look for other load on it."
    each = float(outputs.mean()) if figure == "tpot" else 1
    lost = usual * (ratio - 1) * each * float(own.mean())
    return Finding("slow_replica", text, lost, {"url": url, "figure": f"{figure}_ms", "ratio": ratio})
