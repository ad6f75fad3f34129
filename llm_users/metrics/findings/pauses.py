"""Pauses that hit most of a server's streams at once, and whether other requests' prefills fill them."""

from typing import NamedTuple

import numpy as np

from llm_users.metrics.finding import Pauses
from llm_users.metrics.findings.candidate import Candidate, share, time
from llm_users.metrics.findings.gaps import LongGaps
from llm_users.metrics.findings.overlap import PrefillWork, ends_with_first_token
from llm_users.metrics.findings.rows import Rows
from llm_users.metrics.findings.scope import Scope
from llm_users.metrics.findings.table import groups, open_weight
from llm_users.metrics.stats.arrays import Floats, Mask
from llm_users.metrics.stats.quantiles import quantile
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally.columns import SILENCE_MS
from llm_users.text.wording import plural

LEAST_STREAMS = 3
SHARE_OF_STREAMS = 0.6
LEAST_LOST_TO_PREFILL = 0.02
LEAST_LOST = 0.05
"""The share of the streams' time that pauses must take, with prefill as their cause and without."""
LEAST_UNEXPLAINED_MS = 50.0
_BY_TESTER = 0.25
"""A pause is put down to the tester if this share of its gaps is."""
_CHUNK_SETTINGS = {
    "vllm": "--max-num-batched-tokens",
    "triton-vllm": "max_num_batched_tokens in model.json",
    "tgi": "--max-batch-prefill-tokens",
    "sglang": "--chunked-prefill-size",
    "llama.cpp": "--batch-size",
    "tensorrt_llm": "--max_num_tokens",
}
"""By a server's software, or else its API."""


class Pause(NamedTuple):
    ms: float
    start: float
    server: int
    streams: int
    in_prefill: bool


def _shared(streams: Rows, gaps: LongGaps) -> tuple[Floats, Floats]:
    """The starts and ends of the times in which most streams were in a long gap."""
    # Each gap is cut down to its excess, so that pauses with a token between them stay apart.
    begins = (gaps.start + gaps.end - gaps.excess / 1000) / 2
    times, paused = open_weight(begins, begins + gaps.excess / 1000, np.ones(len(gaps)))
    running = np.searchsorted(np.sort(streams.first), times, "right")
    running -= np.searchsorted(np.sort(streams.last), times, "right")
    edges = np.diff(paused >= np.maximum(LEAST_STREAMS, SHARE_OF_STREAMS * running), prepend=False)
    return times[edges][::2], times[edges][1::2]


class PauseFinder:
    def __init__(self, summary: Summary) -> None:
        self.worst: Pause | None = None
        self._had_silence = bool(summary.silence.total_s)
        self._random = np.random.default_rng(0)
        self._count = self._requests = 0
        self._in_prefill = self._by_chance = self._paused_ms = self._lost_ms = self._streamed_ms = 0.0

    def add(self, rows: Rows, gaps: LongGaps) -> None:
        streams = rows.has_gaps & ~rows.held
        self._streamed_ms += 1000 * float((rows.last - rows.first)[streams & rows.measured].sum())
        self._requests += int(rows.measured.sum())
        servers = rows.server[gaps.row]
        for places in groups(servers):
            own = rows.server == servers[places[0]]
            measured = rows.measured[gaps.row[places]]
            self._add_server(rows.take(own), rows.take(own & streams), gaps.take(places), measured)

    def _add_server(self, rows: Rows, streams: Rows, gaps: LongGaps, measured: Mask) -> None:
        starts, ends = _shared(streams, gaps)
        if not len(starts):
            return
        middles = (gaps.start + gaps.end) / 2
        which = np.searchsorted(starts, middles, "right") - 1
        inside = (which >= 0) & (middles <= ends[which])

        def total(values: Floats | Mask) -> Floats:
            return np.bincount(which[inside], values[inside], len(starts)).astype(float)

        hit, lost = total(np.ones(len(gaps))), total(gaps.excess * measured)
        lengths = total(gaps.excess) / np.maximum(hit, 1)
        margin = quantile(gaps.end - gaps.start - gaps.excess / 1000) / 2
        in_step = ends_with_first_token(rows, starts - margin, ends + margin)
        starts = (starts + ends - lengths / 1000) / 2
        work = PrefillWork(rows)
        filled = in_step | work.fills(starts, lengths / 1000)
        kept = (hit >= LEAST_STREAMS) & (lost > 0) & (total(gaps.by_tester) < _BY_TESTER * hit)
        if self._had_silence:
            kept &= (lengths < SILENCE_MS) | filled
        kept &= (lengths >= LEAST_UNEXPLAINED_MS) | filled
        if not kept.any():
            return
        self._count += int(kept.sum())
        self._in_prefill += float(filled[kept].sum())
        self._paused_ms += float(lengths[kept].sum())
        self._lost_ms += float(lost[kept].sum())
        # On a server that is always prefilling, any pause falls within a prefill. So try other times too.
        tries = np.resize(lengths[kept] / 1000, max(int(kept.sum()), 200))
        drawn = self._random.integers(len(streams), size=len(tries))
        anywhere = self._random.uniform(streams.first[drawn], streams.last[drawn])
        self._by_chance += float(work.fills(anywhere, tries).mean() * (kept & ~in_step).sum())
        at = int(np.argmax(lengths * kept))
        pause = Pause(
            float(lengths[at]), float(starts[at]), int(rows.server[0]), int(hit[at]), bool(filled[at])
        )
        self.worst = max(pause, self.worst or pause)

    def find(self, software: str, scope: Scope) -> Candidate | None:
        if not self.worst:
            return None
        worst, count = self.worst, self._count
        lost, in_prefill = self._lost_ms / self._streamed_ms, self._in_prefill / count
        chance = self._by_chance / count
        beyond_chance = max((1 - chance) / 2, 2.5 * (chance * (1 - chance) / count) ** 0.5)
        from_prefill = in_prefill - chance > beyond_chance
        if lost < (LEAST_LOST_TO_PREFILL if from_prefill else LEAST_LOST) or (count < 3 and worst.ms < 1000):
            return None
        mean, lost_ms = self._paused_ms / count, self._lost_ms / self._requests
        text = (
            f"Streams stop together: {plural(count, 'pause')} of {time(mean)} on average took {share(lost)} "
            f"of the streaming time, and the worst held {worst.streams:,} streams for {time(worst.ms)}, "
            f"{worst.start:,.1f} s into the run. "
            f"{share(in_prefill).capitalize()} of them fell within other requests' prefills"
        )
        if from_prefill:
            flag = f" ({_CHUNK_SETTINGS[software]})" if software in _CHUNK_SETTINGS else ""
            more = ", or run prefill on GPUs of its own" if scope.calls_for_hardware(lost_ms) else ""
            text += f". Turn on chunked prefill or make its chunks smaller{flag}{more}."
        else:
            text += f", as would {share(chance)} by chance" if in_prefill else ""
            text += (
                ". Look for preemption, garbage collection or a full CPU at the server, "
                "or for a stall in the network."
            )
        finding = Pauses(
            text,
            pauses=count,
            pause_ms=mean,
            worst_ms=worst.ms,
            lost_share=lost,
            prefill_share=in_prefill,
            cause="prefill" if from_prefill else None,
        )
        return Candidate(finding, lost_ms)
