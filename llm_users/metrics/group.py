"""The figures of any set of requests: the run, a stage, a scenario or a turn."""

from collections.abc import Iterable

import numpy as np

from llm_users.metrics.batch import LATENCIES, METRICS, SERIES, TOTALS, Batch
from llm_users.metrics.histogram import PERCENTILES, Floats, Histograms, Json, Mask, add_rows, ratio
from llm_users.metrics.slo import Objectives, Totals, failures


def named(row: Floats) -> Totals:
    return dict(zip(TOTALS, row.tolist(), strict=True))


def request_counts(totals: Totals) -> dict[str, int]:
    counts = {name: int(totals[name]) for name in ("ok", "failed", "cut_off", "warmup", "dropped")}
    return {"sent": counts["ok"] + counts["failed"] + counts["cut_off"], **counts}


def _few_samples(metrics: Json) -> dict[str, list[str]]:
    """With fewer than 3 / (1 - p) samples, the true percentile may well lie above them all."""
    marks = {
        name: [key for key, share in PERCENTILES.items() if stats["count"] < round(3 / (1 - share))]
        for name, stats in metrics.items()
        if stats and name in (*LATENCIES, "ttft_est_ms", "tpot_est_ms")
    }
    return {name: keys for name, keys in marks.items() if keys}


class Group:
    def __init__(self, objectives: Objectives, parts: Iterable["Group"] = ()) -> None:
        self._objectives = objectives
        self.histograms = Histograms(SERIES)
        self.sums = np.zeros((len(objectives.slos), len(TOTALS)))
        """A row of TOTALS for the requests under each SLO."""
        for part in parts:
            self.histograms.merge(part.histograms)
            self.sums += part.sums

    @property
    def totals(self) -> Totals:
        return named(self.sums.sum(axis=0))

    def add(self, batch: Batch, which: Mask) -> None:
        self.histograms.add(batch.samples_of(which & batch.measured))
        add_rows(self.sums, batch.objective[which], batch.totals[which])

    def figures(
        self, seconds: float | None, estimates: Json, *, slo: int = 0, tokens: Floats | None = None
    ) -> Json:
        """`tokens`, in and out, stands in for the group's own where it has a window of its own."""
        totals = self.totals
        tokens_in, tokens_out = (
            (totals["input_tokens"], totals["output_tokens"]) if tokens is None else tokens
        )
        metrics = {name: self.histograms.stats(name) for name in METRICS} | estimates
        # Replies whose tokens could not be counted must not read as 0 tokens a second.
        unknown = {name for name in ("input_tokens", "output_tokens") if totals["ok"] and not metrics[name]}
        return {
            "requests": request_counts(totals),
            "error_rate": ratio(*failures(totals)),
            "metrics": metrics,
            "few_samples": _few_samples(metrics),
            "throughput": {
                "requests_per_s": ratio(totals["ok"], seconds),
                "input_tokens_per_s": None if "input_tokens" in unknown else ratio(tokens_in, seconds),
                "output_tokens_per_s": None if "output_tokens" in unknown else ratio(tokens_out, seconds),
            },
            "slo": self._objectives.judge(totals, [named(row) for row in self.sums], seconds, slo),
        }
