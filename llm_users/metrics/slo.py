"""Which requests missed a bound, and whether a set of requests met the SLO."""

from collections.abc import Mapping, Sequence

import numpy as np

from llm_users.config import Config
from llm_users.metrics.histogram import Floats, Ints, Json, Mask, ratio
from llm_users.metrics.wording import LABELS, number, percent
from llm_users.record import Record

BOUNDS = ("ttft_ms", "tpot_ms", "e2e_ms")

Totals = Mapping[str, float]


def failures(totals: Totals) -> tuple[float, float]:
    """The server's failures, and the requests of which the error rate is a share."""
    failed = totals["failed"] - totals["tester_errors"] + totals["dropped"]
    return failed, failed + totals["ok"]


class Objectives:
    """The run's SLO, at index 0, and after it those of the scenarios that have their own."""

    def __init__(self, config: Config) -> None:
        own = {s.name: s.slo for s in config.workload.scenarios if s.slo not in (None, config.slo)}
        self.slos = [config.slo, *(slo for slo in own.values() if slo is not None)]
        self.index = {name: index for index, name in enumerate(own, 1)}
        self._bounds = np.array([[getattr(slo, name) for name in BOUNDS] for slo in self.slos], np.float64)

    def of(self, records: Sequence[Record]) -> Ints:
        return np.array([self.index.get(record.scenario, 0) for record in records], np.intp)

    def misses(self, which: Ints, ok: Mask, ttft: Floats, tpot: Floats, e2e: Floats, asked: Floats) -> Mask:
        """A row for each of BOUNDS. An unfinished request is judged by the wait that it had so far."""
        ttft = np.where(np.isnan(ttft), e2e, ttft)
        at_best = (e2e - ttft) / np.where(asked > 1, asked - 1, np.nan)
        tpot = np.where(ok, tpot, np.fmax(tpot, at_best))
        over: Mask = np.array([ttft, tpot, e2e]) > self._bounds[which].T
        return over

    def judge(self, total: Totals, parts: Sequence[Totals], seconds: float | None, shown: int) -> Json:
        """`parts` holds the totals under each SLO; `shown` is the SLO whose terms are quoted."""
        reasons = [reason for index, part in enumerate(parts) for reason in self._shortfalls(index, part)]
        slo, bounds = self.slos[shown], self._set_bounds(shown)
        return {
            "met": not reasons if reasons or total["judged"] else None,
            "attainment": ratio(total["good"], total["judged"]),
            "goodput_per_s": ratio(total["good"], seconds),
            "bounds": bounds,
            "required_attainment": slo.attainment if bounds else None,
            "max_error_rate": slo.max_error_rate,
            "judged": int(total["judged"]),
            "good": int(total["good"]),
            "misses": {name: int(total[name]) for name in BOUNDS},
            "reasons": reasons,
        }

    def _set_bounds(self, index: int) -> dict[str, float]:
        bounds = {name: getattr(self.slos[index], name) for name in BOUNDS}
        return {name: bound for name, bound in bounds.items() if bound is not None}

    def _shortfalls(self, index: int, totals: Totals) -> list[str]:
        slo, bounds, reasons = self.slos[index], self._set_bounds(index), []
        whose = f"{list(self.index)[index - 1]} requests" if index else "requests"
        failed, ended = failures(totals)
        if ended and failed / ended > slo.max_error_rate:
            how = "failed or were dropped" if totals["dropped"] else "failed"
            reasons.append(
                f"{percent(failed / ended)} of {whose} {how} ({percent(slo.max_error_rate)} allowed)"
            )
        if bounds and totals["judged"] and (share := totals["good"] / totals["judged"]) < slo.attainment:
            worst = max(bounds, key=lambda name: totals[name])
            cause = f"; {totals[worst]:,.0f} had {LABELS[worst]} over {number(bounds[worst])} ms"
            reasons.append(
                f"{percent(share)} of {whose} met the SLO "
                f"({percent(slo.attainment)} needed{cause if totals[worst] else ''})"
            )
        return reasons
