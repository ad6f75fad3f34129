"""The highest load that meets the SLO. This chooses and judges the steps; the plugin runs them."""

import math

from llm_users.config import Config
from llm_users.datatypes.run_info import RunInfo
from llm_users.errors import Exit, InputError
from llm_users.metrics.growth import GROWING
from llm_users.metrics.histogram import Json
from llm_users.metrics.tally import FORMAT
from llm_users.metrics.verdict import others_failed, why_untrusted
from llm_users.text.wording import load_of, number, percent, plural, sentence

_PRECISION = 1.05
_RUNAWAY = 1.25
"""A rate this many times what the server completes ends its step early."""
_MOST_UNFINISHED = 0.1
_FEW_REQUESTS = 100
_LONGEST_STEP = 3600


def _believed(step: Json) -> bool:
    """Whether the tester's lateness cannot have changed how the step came out."""
    generator = step["generator"]
    # Lateness that grows would also look like a growing queue, which the SLO's bounds say nothing of.
    doubtful = step["rate"] and step["queue"]["growing"] and step["slo"]["met"]
    return bool(generator["trusted"] or (generator["verdict_holds"] and not doubtful))


def _running_away(stage: Json) -> bool:
    """Held against the requests that really came, as a few random arrivals may be far from the rate."""
    queue = stage["queue"]
    if not (stage["rate"] and queue["growing"]):
        return False
    return bool(min(stage["rate"], queue["arrived_per_s"]) > _RUNAWAY * queue["served_per_s"])


class Search:
    """Doubles the load from `min` until a step fails, then bisects between the last pass and that."""

    def __init__(self, config: Config, allow_untrusted: bool = False) -> None:
        if config.search is None:
            raise InputError(
                "The config has no `search` section. Add one, such as "
                "`search: {over: rate, min: 1, max: 100, step_duration: 30}`."
            )
        self._plan = config.search
        self._slos = [config.slo, *(s.slo for s in config.workload.scenarios if s.slo is not None)]
        self._steps: list[Json] = []
        self._early_reason: str | None = None
        self._repeated: set[float | None] = set()
        self._allow_untrusted = allow_untrusted
        self._progress = (-1, 0.0)
        """The samples that undecided percentiles have in the running step, and when they last grew."""

    def _bracket(self) -> tuple[Json | None, Json | None]:
        """The highest step that passed and the lowest that did not."""
        passed = [step for step in self._steps if step["passed"]]
        failed = [step for step in self._steps if not step["passed"]]
        return passed[-1] if passed else None, failed[-1] if failed else None

    def next_load(self) -> float | None:
        """The users or the rate to try next; None when the search is over."""
        plan, (passed, failed) = self._plan, self._bracket()
        users = plan.over == "users"
        if passed is None:
            return None if failed else int(plan.min) if users else plan.min
        low: float = passed["value"]
        if failed is None:
            top = int(plan.max) if users else plan.max
            return min(low * 2, top) if low < top else None
        high: float = failed["value"]
        if users:
            return int(low + high) // 2 if high - low > 1 else None
        return float(f"{math.sqrt(low * high):.4g}") if high > low * _PRECISION else None

    def hopeless(self, stage: Json) -> bool:
        """Whether the running step is already sure to fail, so that it can be ended now."""
        self._early_reason = self._early_reason or self._sure_failure(stage)
        return self._early_reason is not None

    def needs_more(self, stage: Json) -> bool:
        """Whether a step whose time is up should go on, because a percentile cannot be decided yet."""
        slos = [stage["slo"], *(flow["slo"] for flow in stage["flows"].values())]
        counts = [each["count"] for slo in slos for each in slo["percentiles"] if each["met"] is None]
        sent, seconds = stage["requests"]["sent"], stage["duration_s"]
        waiting = stage["slo"]["undecided"] or (not sent and any(slo.percentiles for slo in self._slos))
        if not waiting or seconds >= _LONGEST_STEP or _running_away(stage):
            return False
        if sum(counts) != self._progress[0]:
            self._progress = sum(counts), seconds
        # A server that has stopped answering, or a figure that no reply has, must not hold the search.
        slowest = (stage["metrics"]["e2e_ms"] or {"max": 0})["max"] / 1000
        count, since = self._progress
        between = since / count if count else 1 / (stage["rate"] or math.inf)
        return bool(seconds - since < max(self._plan.step_duration, 2 * slowest, 10 * between))

    def _stands(self, step: Json) -> bool:
        return self._allow_untrusted or _believed(step)

    def _sure_failure(self, stage: Json) -> str | None:
        slo, requests = stage["slo"], stage["requests"]
        done = stage["duration_s"] / self._plan.step_duration
        if not 0 < done < 1:
            return None
        if stage["rate"]:
            expected = stage["rate"] * self._plan.step_duration
        else:
            expected = (requests["sent"] + (stage["users"] or 0)) / done
        if slo["reasons"]:
            # Twice what the whole step could afford, under the most lenient of the SLOs.
            failed = requests["failed"] + requests["dropped"] - stage["generator"]["tester_errors"]
            late = slo["judged"] - slo["good"] - failed
            for each in slo["percentiles"]:
                afforded = max(expected, each["needed"]) * (1 - each["percent"] / 100)
                if each["metric"] != "itl_ms" and each["over"] > 2 * afforded + 2:
                    return self._shortfall(stage)
            if failed > 2 * expected * max(each.max_error_rate for each in self._slos) + 2:
                return self._shortfall(stage)
            if late > 2 * expected * max(1 - each.attainment for each in self._slos) + 2:
                return self._shortfall(stage)
        e2e = stage["metrics"]["e2e_ms"]
        settled = done > 1 / 3 and e2e and stage["duration_s"] > 5 * e2e["min"] / 1000
        if settled and _running_away(stage):
            return self._shortfall(stage)
        return None

    def _shortfall(self, stage: Json) -> str | None:
        requests = stage["requests"]
        if not self._stands(stage):
            return why_untrusted(stage["generator"])
        if stage["slo"]["reasons"]:
            return ", and ".join(stage["slo"]["reasons"])
        if self._plan.over == "rate" and (overload := self._overload(stage)):
            return overload
        if not requests["ok"]:
            return "no request was completed; lengthen search.step_duration or load.drain"
        unfinished = (requests["cut_off"] - stage["abandoned"]) / requests["sent"]
        if self._plan.over == "rate" and unfinished > _MOST_UNFINISHED:
            return f"{percent(unfinished)} of requests were still open after load.drain"
        return None

    def _overload(self, stage: Json) -> str | None:
        """Random arrivals come a little faster or slower than asked, which must not decide a step.

        While its queue grows, a server shows how many requests a second it can serve. A step is held to
        that, unless it has itself shown that more is possible.
        """
        rate, queue = stage["rate"], stage["queue"]
        if queue["growing"]:
            if queue["served_per_s"] >= rate:
                return None
            return f"the queue kept growing (latency gained {queue['growth'] * 1000:,.0f} ms a second)"
        full = [s for s in self._steps if s["queue"]["growing"] and self._stands(s) and not s["passed"]]
        if full and queue["arrived_per_s"]:
            most = max(step["queue"]["served_per_s"] for step in full)
            if queue["served_per_s"] <= most * (1 + GROWING) < rate:
                return f"the queue would grow, as the server completes only {number(most)} requests/s"
        return None

    def observe(self, stage: Json) -> str:
        """Take the figures of the step that `next_load` asked for, once it has drained. Gives the finding."""
        value, early_reason, self._early_reason = self.next_load(), self._early_reason, None
        self._progress = (-1, 0.0)
        only_for_lateness = stage["slo"]["reasons"] and stage["generator"]["met_on_time"]
        if (not self._stands(stage) or only_for_lateness) and value not in self._repeated:
            self._repeated.add(value)  # One pause of the machine should not end the search.
            return "the tester was late, so this step is run again"
        reason = self._shortfall(stage) or early_reason
        outcome = {"passed": reason is None, "ended_early": early_reason is not None, "reason": reason}
        self._steps.append({"value": value, **outcome, **stage})
        return reason or "passed"

    def _limit(self) -> str:
        passed, failed = self._bracket()
        if self.next_load() is not None:
            return "unfinished"
        if failed is None:
            return "max"
        if not self._stands(failed):
            return "tester"
        return "server" if passed else "min"

    def result(self, run: RunInfo | None = None) -> Json:
        """search.json. `run`, once it has ended, tells what went wrong outside the steps."""
        sentences, status = [self._verdict()], search_status({"limit": self._limit()})
        if run and run.other_failures:
            sentences += map(sentence, others_failed(run.other_failures))
            status = max(status, Exit.FELL_SHORT)
        if run and (run.deserted or any(worker.lost for worker in run.workers.values())):
            sentences.append("A worker was lost or left, so this is not to be trusted.")
            status = status if self._allow_untrusted else Exit.UNTRUSTED
        passed, failed = self._bracket()
        low, high = (step["value"] if step else None for step in (passed, failed))
        return {
            "format": FORMAT,
            "verdict": " ".join(sentences),
            "exit_status": int(status),
            "capacity": {"over": self._plan.over, "value": low, "low": low, "high": high},
            "limit": self._limit(),
            "allow_untrusted": self._allow_untrusted,
            "best": self._steps.index(passed) if passed else None,
            "throughput": passed["throughput"] if passed else None,
            "cost": passed["cost"] if passed else None,
            "warnings": self._warnings(),
            "steps": self._steps,
        }

    def _verdict(self) -> str:
        limit, (passed, failed) = self._limit(), self._bracket()
        low, high = (load_of(self._plan.over, step["value"]) if step else "" for step in (passed, failed))
        reason = failed["reason"] if failed else ""
        if failed and failed["slo"]["undecided"] and limit in ("min", "server"):
            met = f"The SLO is met at {low}" if passed else "No load was shown to meet the SLO"
            return f"{met}; at {high}, {reason}."
        if limit == "min":
            return f"Even search.min, {high}, does not meet the SLO: {reason}."
        if limit == "tester":
            met = f"the SLO is met at {low}" if passed else "no load was shown to meet the SLO"
            return f"The limit was the tester, not the server: {met}, and at {high} {reason}."
        if limit == "max":
            return f"The SLO is still met at search.max, {low}; raise it to find the limit."
        if limit == "unfinished":
            known = [*([f"met at {low}"] if passed else []), *([f"missed at {high}"] if failed else [])]
            return "The search did not finish" + (f": the SLO is {' and '.join(known)}." if known else ".")
        return f"The highest load that meets the SLO is {low}; at {high}, {reason}."

    def _warnings(self) -> list[str]:
        passed, failed = self._bracket()
        found = [
            f"At {step['load']}: {step['generator']['message']}"
            for step in (passed, failed)
            if step and step["generator"]["message"]
        ]
        if passed and (count := passed["slo"]["judged"]) < _FEW_REQUESTS:
            found.append(
                f"The best step had only {plural(count, 'request')}, so the capacity is rough. "
                "Lengthen search.step_duration."
            )
        return found


def search_status(result: Json) -> Exit:
    statuses = {"server": Exit.OK, "max": Exit.OK, "tester": Exit.UNTRUSTED}
    return Exit(result.get("exit_status", statuses.get(result["limit"], Exit.FELL_SHORT)))
