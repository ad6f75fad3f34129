"""Why a server was slow, worked out from a run's records. Each kind of finding has a module.

Records are read in windows of bounded size. Each window is searched for pauses and has its TTFT split;
the other kinds are judged on an even sample of the rows that come out of that.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llm_users.config import Config
from llm_users.datatypes.record import Record
from llm_users.metrics.findings import cache_misses, held_back, picture, silence, slow_replica, ttft
from llm_users.metrics.findings.finding import Finding
from llm_users.metrics.findings.pauses import Pauses
from llm_users.metrics.findings.prefill import Prefill
from llm_users.metrics.findings.rows import RowSample, Servers, groups, windows
from llm_users.metrics.histogram import Json

MOST_FINDINGS = 4


class Found(NamedTuple):
    findings: list[Json]
    """`kind`, `text` and the figures in the text; those that cost the most time come first."""
    picture: Json | None
    """The streams around the worst pause, where pauses are a finding."""


def find(read: Callable[[], Iterable[Sequence[Record]]], summary: Json, config: Config) -> Found:
    """`read` gives the records in batches, roughly in the order of their ends. It may be called twice."""
    servers, sample, prefill = Servers(config), RowSample(), Prefill()
    pauses = Pauses(summary)
    for rows, gaps in windows(read(), servers):
        prefill.split(rows)
        pauses.add(rows, gaps)
        sample.add(rows.compress(rows["measured"]))

    rows = sample.rows
    found = [silence.find(rows, summary), pauses.find(), held_back.find(rows, summary)]
    for target in groups(rows["target"]):
        own = rows if len(target) == len(rows) else rows.take(target)
        found += [ttft.find(own, summary), cache_misses.find(own, summary), slow_replica.find(own, servers)]
    worst: dict[str, Finding] = {}
    for finding in sorted(filter(None, found), key=lambda finding: -finding.lost_ms):
        worst.setdefault(finding.kind, finding)
    findings = [finding.as_json() for finding in worst.values()][:MOST_FINDINGS]
    if pauses.worst and any(finding["kind"] == "pauses" for finding in findings):
        return Found(findings, picture.around(pauses.worst, read(), servers))
    return Found(findings, None)
