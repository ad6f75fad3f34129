"""The part of a run that findings are about: all of it, or some of its stages."""

from collections.abc import Container

import numpy as np

from llm_users.metrics.checks import Kind
from llm_users.metrics.findings.candidate import time
from llm_users.metrics.findings.rows import Rows, Servers
from llm_users.metrics.stats.arrays import Mask
from llm_users.metrics.summary import Silence, Stage, Summary, Window
from llm_users.text.wording import first_few

_SMALL_MS = 100.0
"""To save the mean request less than this is no reason to buy hardware."""
_MOST_NAMED = 3


class Scope:
    """Its figures are the summary's own, so that a finding agrees with the tables."""

    def __init__(self, summary: Summary, stages: Container[int] | None, servers: Servers) -> None:
        self.summary, self.whole, self._servers = summary, stages is None, servers
        self._stages: list[Stage] = [
            each for each in summary.stages if stages is None or each.index in stages
        ]
        self._windows: list[Window] = [summary] if self.whole else [*self._stages]
        self._judged = [*self._windows, *(each for each in self._stages if each.judge)]
        self.targets = 1
        """How many gave a TTFT. The tables pool them."""

    def holds(self, rows: Rows) -> Mask:
        """Like a stage's figures, this leaves out the time in which it settled."""
        held = np.full(len(rows), self.whole)
        for stage in self._stages:
            begin = stage.start_s if stage.settling and stage.settling.seconds else -np.inf
            held |= (rows.stage == stage.index) & (rows.start >= begin)
        return held

    @property
    def spans(self) -> list[tuple[float, float]]:
        """When each part begins and ends, in seconds since the load began."""
        stages = [(each.start_s, each.start_s + each.duration_s) for each in self._stages]
        return [(self.summary.warmup_s, np.inf)] if self.whole else stages

    @property
    def where(self) -> str:
        """Words to follow a figure, where the run has several loads."""
        if len(self.summary.stages) < 2:
            return ""
        loads = list(dict.fromkeys(stage.load for stage in self._stages))
        together = f" ({len(self._stages)} stages together)" if len(self._stages) > 1 else ""
        return " over all stages" if self.whole else f" at {first_few(loads, _MOST_NAMED)}{together}"

    def mean_ttft(self, rows: Rows) -> tuple[float, str]:
        """Of one target's rows, with the words for it."""
        known = [stats for each in self._windows if (stats := each.metrics["ttft_ms"])]
        retried = self.summary.requests.superseded  # The tables then include the waits between attempts.
        if known and self.targets == 1 and not retried:
            mean = sum(stats.mean * stats.count for stats in known) / sum(stats.count for stats in known)
        else:
            mean = float(np.nanmean(rows.seen_ttft))
        whose = f" on {self._servers.urls[rows.server[0]]}" if self.targets > 1 else ""
        more = " and its replicas" if whose and np.ptp(rows.server) else ""
        return (
            mean,
            f"a mean TTFT of {time(mean)}{' for each attempt' * bool(retried)}{whose}{more}{self.where}",
        )

    @property
    def silence(self) -> Silence:
        parts = [each.silence for each in self._windows]
        if self.whole:
            return parts[0]
        worst, total = max(parts, key=lambda part: part.longest_s), sum(part.total_s for part in parts)
        seconds = sum(stage.duration_s for stage in self._stages)
        return Silence(total, worst.longest_s, worst.longest_at_s, total / seconds if seconds else None)

    def missed_bound(self, figure: str) -> float | None:
        """The lowest bound on this figure that was missed, for each request or on a percentile."""
        bounds = []
        for window in self._judged:
            slo = window.slo
            bounds += [each.bound for each in slo.percentiles if each.metric == figure and each.met is False]
            if figure in slo.bounds and slo.misses[figure] and window.outcome.missed(Kind.ATTAINMENT):
                bounds.append(slo.bounds[figure])
        return min(bounds, default=None)

    def calls_for_hardware(self, lost_ms: float) -> bool:
        """Only where the server missed something or could not keep up, and the time is not small."""
        return lost_ms >= _SMALL_MS and any(
            each.requests.sent and (each.outcome.result is False or (each.queue and each.queue.growing))
            for each in self._judged
        )
