"""The figures of the last seconds, for what is shown during a run."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from llm_users.datatypes.figures import LATENCIES
from llm_users.metrics.stats.arrays import Ints, add_rows, ratio, tidy
from llm_users.metrics.stats.quantiles import PERCENTILES, quantiles
from llm_users.metrics.summary import Counts, Metrics, Stats, Throughput
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.timeline import BucketCounts, add_latencies, bucket_values
from llm_users.metrics.tally.totals import FATES, FATES_WIDTH, Fates, counts_of, failures_of

_SECONDS = 64
_AMOUNTS = 6


class Recent(Struct):
    """Of the requests that ended in the last `seconds`. Warm-up is shown like any other load."""

    seconds: float
    requests: Counts
    throughput: Throughput
    cached_share: float | None
    error_rate: float | None
    attainment: float | None
    errors: dict[str, int]
    metrics: Metrics


class LastMinute:
    """A ring with a row for each second, by when a request ended."""

    def __init__(self) -> None:
        self._second = np.full(_SECONDS, -1)
        self._counts = BucketCounts(_SECONDS, len(LATENCIES))
        self._sums = np.zeros((_SECONDS, len(LATENCIES)))
        self._totals = np.zeros((_SECONDS, FATES_WIDTH + _AMOUNTS))
        self._errors: list[Counter[str]] = [Counter() for _ in range(_SECONDS)]

    def add(self, batch: Batch, errors: Sequence[tuple[int, str]]) -> None:
        seconds = np.clip(batch.end, 0, 2**31).astype(np.intp)
        rows = seconds % _SECONDS
        for second in sorted(set(seconds[seconds > self._second[rows]].tolist())):
            row = second % _SECONDS
            self._second[row] = second
            self._counts.table[row] = self._sums[row] = self._totals[row] = 0
            self._errors[row].clear()
        fresh = seconds == self._second[rows]
        add_latencies(batch, self._counts, self._sums, rows, fresh)
        of_successes = np.fmax([batch.items, batch.audio_s, batch.cached, batch.cached >= 0], 0) * batch.ok
        totals = np.column_stack(
            (batch.live_totals[:, FATES], batch.tokens_in, batch.tokens_out, *of_successes)
        )
        add_rows(self._totals, rows[fresh], totals[fresh])
        for index, name in errors:
            if fresh[index]:
                self._errors[rows[index]][name] += 1

    def figures(self, seconds: float, now: float) -> Recent:
        since = max(int(now - min(seconds, _SECONDS - 2)), 0)
        rows, span = np.flatnonzero(self._second >= since), max(now - since, 0)
        *sums, tokens_in, tokens_out, items, audio_s, cached, cache_reports = (
            self._totals[rows].sum(axis=0).tolist()
        )
        fates = Fates[float](*sums)
        return Recent(
            seconds=round(span, 3),
            requests=counts_of(fates),
            throughput=Throughput(
                requests_per_s=ratio(fates.ok, span),
                input_tokens_per_s=ratio(tokens_in, span),
                output_tokens_per_s=ratio(tokens_out, span),
                items_per_s=ratio(items or None, span),
                audio_s_per_s=ratio(audio_s or None, span),
            ),
            cached_share=ratio(cached, tokens_in) if cache_reports else None,
            error_rate=ratio(*failures_of(fates)),
            attainment=ratio(fates.good, fates.judged),
            errors=dict(sum((self._errors[row] for row in rows), Counter[str]())),
            metrics={name: self._latency(index, rows) for index, name in enumerate(LATENCIES)},
        )

    def _latency(self, index: int, rows: Ints) -> Stats | None:
        by_second, buckets = self._counts.of(index, rows)
        counts = by_second.sum(axis=0)
        if not (count := int(counts.sum())):
            return None
        # As in the report's timelines, a percentile is a value that occurred, since a window holds few.
        shares = {"min": 0.5 / count, **PERCENTILES, "max": 1}
        found = quantiles(bucket_values(buckets + 0.5), list(shares.values()), counts, "inverted_cdf")
        spread = {key: round(value, 3) for key, value in zip(shares, found.tolist(), strict=True)}
        return Stats(count=count, mean=tidy(self._sums[rows, index].sum() / count), **spread)
