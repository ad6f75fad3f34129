"""Why a server was slow, worked out from a run's records and the server's own counters.

Records are read in windows of bounded size. Each window is searched for pauses and has its TTFT split;
the other kinds are judged on an even sample of the rows that come out of that.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from llm_users.config import Config
from llm_users.datatypes.record import Record
from llm_users.metrics.finding import Finding, Pauses
from llm_users.metrics.findings import (
    cache_misses,
    extra_work,
    held_back,
    outside,
    preemption,
    retry_storm,
    silence,
    slow_replica,
    ttft,
)
from llm_users.metrics.findings.counters import Counters
from llm_users.metrics.findings.pauses import PauseFinder
from llm_users.metrics.findings.picture import PausePicture, picture_of
from llm_users.metrics.findings.prefill import PrefillFits
from llm_users.metrics.findings.rows import RowSample, Servers, windows
from llm_users.metrics.findings.scope import Scope
from llm_users.metrics.findings.table import groups
from llm_users.metrics.server import ServerSample
from llm_users.metrics.summary import Summary

MOST_FINDINGS = 4


class Found(NamedTuple):
    findings: list[Finding]
    """Those that cost the most time come first."""
    picture: PausePicture | None
    """The streams around the worst pause, where pauses are a finding."""


def find(
    read: Callable[[], Iterable[Sequence[Record]]],
    summary: Summary,
    config: Config,
    software: str | None = None,
    *,
    stages: Container[int] | None = None,
    samples: Sequence[ServerSample] = (),
) -> Found:
    """`read` gives the records in batches, roughly in the order of their ends. It may be called twice.

    `software` is the server's, such as `vllm`. `stages` has the indexes of the stages that the findings are
    to be about. The other stages still show what a prefill takes when nothing is in its way.
    `samples` are the scrapes of the main target's replicas.
    """
    servers, sample, sent, prefill = Servers(config), RowSample(), RowSample(), PrefillFits()
    scope, pauses = Scope(summary, stages, servers), PauseFinder(summary)
    for rows, gaps in windows(read(), servers):
        prefill.split(rows)
        rows.measured &= scope.holds(rows)
        pauses.add(rows, gaps)
        sample.add(rows.take(rows.measured))
        if samples:
            sent.add(rows)

    if not sample.rows:
        return Found([], None)
    rows = sample.rows
    scope.targets = len(groups(rows.target[~np.isnan(rows.seen_ttft)]))
    found = [
        silence.find(rows, scope.silence),
        pauses.find(software or config.target.api, scope),
        held_back.find(rows, scope),
        retry_storm.find(rows, sample.added / len(rows), summary) if scope.whole else None,
    ]
    counters, preempted = Counters(samples, sent.rows or rows, sent.added, servers, scope), None
    if counters.stretches:
        e2e_ms = 1000 * float((rows.end - rows.start).mean())
        preempted = preemption.find(counters, scope, software, e2e_ms)
        found += [outside.find(counters, scope), preempted, *extra_work.find(counters, scope, config, e2e_ms)]
    for target in groups(rows.target):
        own = rows if len(target) == len(rows) else rows.take(target)
        scraped = any(each.samples[0].url == servers.urls[own.server[0]] for each in counters.stretches)
        found += [
            ttft.find(own, scope, counters if scraped else None, scraped and bool(preempted)),
            cache_misses.find(own, scope, config.target),
            slow_replica.find(own, servers),
        ]
    worst: dict[type, Finding] = {}
    for finding, _ in sorted(filter(None, found), key=lambda candidate: -candidate.lost_ms):
        worst.setdefault(type(finding), finding)
    findings = [_rounded(finding) for finding in worst.values()][:MOST_FINDINGS]
    if pauses.worst and any(isinstance(finding, Pauses) for finding in findings):
        return Found(findings, picture_of(pauses.worst, read(), servers))
    return Found(findings, None)


def _rounded(finding: Finding) -> Finding:
    figures = {
        name: round(float(value), 3) for name, value in asdict(finding).items() if isinstance(value, float)
    }
    return replace(finding, **figures)
