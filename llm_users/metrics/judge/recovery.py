"""Part of the fourth question: did the SLO hold again soon enough after a stage that is not judged?"""

from collections.abc import Iterator
from itertools import pairwise, takewhile

from llm_users.metrics.checks import Check, Kind, reasons_of
from llm_users.metrics.judge.evidence import RUN
from llm_users.metrics.stats.arrays import tidy
from llm_users.metrics.summary import Outage, Stage, Summary
from llm_users.text.wording import number


def judge_spikes(summary: Summary, allowed: float | None, judged: list[int]) -> list[Check]:
    """Gives the checks, and fills in each spike's `recovery_s` and what they add to `slo.met`.

    `judged` has the number of requests that were judged in each stage.
    """
    for spike in _spikes(summary):
        spike.recovery_s = _seconds_to_recover(spike, summary, allowed or 0)
    checks = [] if allowed is None else list(_checks(summary, allowed, judged))
    if reasons := reasons_of(checks):
        summary.slo.met, summary.slo.undecided = False, False
        summary.slo.reasons[:0] = reasons
    return checks


def _spikes(summary: Summary) -> list[Stage]:
    """The unjudged stages that a judged one follows."""
    return [stage for stage, after in pairwise(summary.stages) if after.judge and not stage.judge]


def _outage_after(spike: Stage, summary: Summary, within: float) -> Outage | None:
    """The last one that outlasted the spike, and had begun `within` seconds of its end."""
    end = spike.start_s + spike.duration_s
    found = [each for each in summary.outages if each.from_s <= end + within and each.to_s > end]
    return found[-1] if found else None


def _seconds_to_recover(spike: Stage, summary: Summary, allowed: float) -> float | None:
    """None if it never did, or no request came after it."""
    outage = _outage_after(spike, summary, allowed)
    if (outage and outage.ongoing) or not any(
        each.requests.sent for each in summary.stages[spike.index + 1 :]
    ):
        return None
    return tidy(outage.to_s - spike.start_s - spike.duration_s) if outage else 0.0


def _checks(summary: Summary, allowed: float, judged: list[int]) -> Iterator[Check]:
    if all(stage.judge for stage in summary.stages):
        return
    if not _spikes(summary):
        yield RUN.check(Kind.RECOVERY, "no judged stage follows the spike to show a recovery", undecided=True)
    for spike in _spikes(summary):
        after = takewhile(lambda stage: stage.judge, summary.stages[spike.index + 1 :])
        count, took = sum(judged[stage.index] for stage in after), spike.recovery_s
        reason, terms = None, f"after the stage at {spike.load}"
        if took is not None and took > allowed:
            reason = f"it took {number(took)} s to recover {terms} ({number(allowed)} s allowed)"
        elif not count:
            reason = f"no request was judged later than slo.recovery {terms}; lengthen the next stage"
        elif took is None:
            reason = f"it did not recover {terms} ({number(allowed)} s allowed)"
        undecided = not count and (took is None or took <= allowed)
        yield RUN.check(Kind.RECOVERY, reason, undecided=undecided, value=took, limit=allowed, count=count)
