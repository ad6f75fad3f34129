"""A run's outcome in words. They are made from its checks, so they agree with its exit status."""

from llm_users.datatypes.figures import MAIN, label_of
from llm_users.metrics.checks import Check, Kind, Outcome, State, reasons_of
from llm_users.metrics.judge import served
from llm_users.metrics.summary import Stage, Summary, Window
from llm_users.text.safe import one_line
from llm_users.text.wording import capitalized, first_few, number, percent, plural, sentence

MANY_UNFINISHED, _MANY_WAITING = 0.25, 0.1
_MOST_LISTED, _MOST_NAMED = 5, 3
_AT_ONCE_S = 1.0
_FOLLOW_FROM_NO_SUCCESS = (Kind.SUCCESSES, Kind.FINISHED, Kind.ERROR_RATE, Kind.ATTAINMENT, Kind.HELD_OFF)
_RATES = {"audio_s_per_s": "s of audio a second", "output_tokens_per_s": "", "items_per_s": ""}
"""The first of these that a run has is quoted, by these words or else its label."""


def why_not(outcome: Outcome) -> str | None:
    """For a stage or a step: the tester's fault, or all that missed the SLO, or else the first other miss."""
    telling = outcome.unmet[:1] if outcome.untrusted else outcome.slo_misses or outcome.unmet[:1]
    return ", and ".join(reasons_of(telling)) or None


def limit_of(summary: Summary) -> Check | None:
    """Why the lowest stage of a sweep missed, if nothing worse went wrong than that its loads missed."""
    sweep, unmet = summary.sweep, summary.outcome.worst_first
    if sweep is None or sweep.missed is None or not unmet or summary.outcome.untrusted:
        return None
    if sweep.best is None and any(stage.outcome.passed for stage in summary.stages):
        return None  # A load passed above one that missed, so there is no limit to name.
    if unmet[0].kind in (Kind.LEAKS, Kind.OTHER_FAILURES) or summary.outcome.missed(Kind.SUCCESSES, "run"):
        return None
    return next((check for check in unmet if check.stage == sweep.missed), None)


def _distinct(summary: Summary) -> list[Check]:
    """The checks that did not pass, the verdict's own first, without those that only say the same again."""
    outcome, limit = summary.outcome, limit_of(summary)
    unmet = [limit, *outcome.worst_first] if limit else outcome.worst_first
    if (nothing := outcome.missed(Kind.SUCCESSES, "run")) and summary.requests.sent:
        unmet = [check for check in unmet if check is nothing or check.kind not in _FOLLOW_FROM_NO_SUCCESS]
    found: dict[object, Check] = {}
    for check in unmet:
        whose = check.name if check.scope in ("scenario", "flow") else None
        found.setdefault((check.kind, check.figure, whose), check)
    follows = {Kind.JUDGED}
    if outcome.missed(Kind.RECORDS):
        follows.add(Kind.LOAD)
    if outcome.missed(Kind.ERROR_RATE) and not (any(summary.slo.misses.values()) or summary.flows):
        follows.add(Kind.ATTAINMENT)
    return [check for check in found.values() if check.kind not in follows] or list(found.values())


def other_misses(summary: Summary) -> list[str]:
    """What failed besides the check that the verdict gives, worst first."""
    reasons = [sentence(_reason(summary, check)) for check in _distinct(summary)[1:]]
    if len(reasons) > _MOST_LISTED:
        reasons[_MOST_LISTED - 1 :] = [f"{len(reasons) - _MOST_LISTED + 1} more checks; see summary.json."]
    return reasons


def _reason(summary: Summary, check: Check) -> str:
    where = "" if check.stage is None else f"at {summary.stages[check.stage].load}, "
    if (check.kind, check.scope) == (Kind.SUCCESSES, "run"):
        return _no_success(summary)
    failed_for = (
        next(iter(summary.errors), None) if (check.kind, check.scope) == (Kind.ERROR_RATE, "run") else None
    )
    return f"{where}{check.reason}" + (f", most often with {failed_for}" if failed_for else "")


def verdict(summary: Summary) -> str:
    """The outcome with its worst reason, and then at most one sentence on what the figures are of."""
    if summary.refusal and not summary.outcome.missed(Kind.STORED):
        return capitalized(summary.refusal)
    lead = "" if summary.status == "complete" else f"In this {summary.status} run, "
    sentences = [lead + _outcome(summary), "; ".join(_caveats(summary))]
    return " ".join(map(sentence, filter(None, sentences)))


def _outcome(summary: Summary) -> str:
    if summary.outcome.passed:
        return _success(summary)
    worst = _distinct(summary)[0]
    reason = _reason(summary, worst)
    if worst.kind is Kind.STORED:
        return reason
    if summary.outcome.untrusted:
        return f"{reason}, so these figures are not to be trusted"
    if summary.sweep and limit_of(summary):
        if summary.sweep.best is None:
            return f"no load was shown to pass; {reason}"
        return f"the highest load that passed is {summary.stages[summary.sweep.best].load}; {reason}"
    if worst not in summary.outcome.slo_misses:
        return reason
    lead = "the server fell short"
    if worst.state is State.UNDECIDED:
        lead = f"{'the SLO is not met' if summary.has_slo else 'it does not pass'}, for lack of evidence"
    is_pooled = worst.stage is None and worst.kind is not Kind.RECOVERY
    return f"{lead}{_pooled(summary) * is_pooled}: {reason}"


def _pooled(summary: Summary) -> str:
    if not all(stage.judge for stage in summary.stages):
        return ", in the time that was judged"
    return f", over the {count} stages together" if (count := len(summary.stages)) > 1 else ""


def _no_success(summary: Summary) -> str:
    requests = summary.requests
    if not requests.sent and not requests.dropped:
        return "no request was measured"
    fates = {
        "failed": requests.failed - requests.superseded,
        "dropped": requests.dropped,
        "hung": requests.hung,
        "cut off": requests.cut_off - requests.hung,
    }
    counts = ", ".join(f"{count:,} {word}" for word, count in fates.items() if count)
    cause = next(iter(summary.errors), None)
    return f"no request succeeded: {counts}" + (f" (most often {cause})" if cause else "")


def _success(summary: Summary) -> str:
    requests, slo, all_judged = summary.requests, summary.slo, all(each.judge for each in summary.stages)
    if (judged := slo.judged + slo.cut_off_within) and any(
        each.slo.bounds for each in (summary, *summary.scenarios.values())
    ):
        result = f"the SLO was met, by {percent(slo.attainment)} of {plural(judged, 'request')}"
    elif slo.percentiles or any(flow.slo.bounded for flow in summary.flows.values()):
        result = f"the SLO was met, with {plural(requests.begun if all_judged else judged, 'request')}"
    elif not all_judged:
        result = f"{slo.good:,} of {plural(slo.judged, 'request')} succeeded"
    elif requests.ok == requests.begun > 1 and not requests.dropped:
        result = f"all {requests.ok:,} requests succeeded"
    elif not requests.ok:
        result = (
            f"the server was still giving text when the tester cut off {plural(requests.cut_off, 'request')}"
        )
    else:
        result = f"{requests.ok:,} of {plural(requests.begun + requests.dropped, 'request')} succeeded"
    flows = [
        f"median {one_line(name, 40)} flow {number(stats.p50)} ms"
        for name, flow in summary.flows.items()
        if (stats := flow.metrics["flow_ms"])
    ]
    latencies = [
        f"median {label_of(name)} {number(stats.p50)} ms" for name in MAIN if (stats := summary.metrics[name])
    ]
    rates = [
        f"{number(rate)} {words or label_of(name)}"
        for name, words in _RATES.items()
        if (rate := summary.throughput.of(name)) is not None
    ]
    # The run's figures include a spike, so they would not be of the time that was judged.
    facts = ", ".join([*flows[:2], *latencies[:2], *rates[:1]]) * all_judged
    return result + _pooled(summary) + (f": {facts}" if facts else "")


def gave_up(window: Window) -> str | None:
    """No bound that they had not reached can hold these against the server, so a pass must name them."""
    if window.abandoned_waiting <= _MANY_WAITING * window.requests.sent:
        return None
    count = f"{window.abandoned_waiting:,} of the {window.requests.sent:,}"
    return f"{count} requests were abandoned before any text came"


def _outages(summary: Summary) -> list[str]:
    """Nothing is said of one that took the whole run, or of a sweep's, as the outcome has said that."""
    outages, found = summary.outages, []
    throughout = outages and outages[0].ongoing and outages[0].from_s <= summary.warmup_s + _AT_ONCE_S
    if outages and not (throughout or limit_of(summary)):
        spans = [
            f"from {each.from_s:,.1f} s to {'the end' if each.ongoing else f'{each.to_s:,.1f} s'}"
            for each in outages
        ]
        what = "failed or missed the SLO" if summary.has_slo else "failed"
        found.append(f"most requests {what} {first_few(spans, _MOST_NAMED)}")
    took = [stage.recovery_s for stage in summary.stages if stage.recovery_s is not None]
    if took and not summary.outcome.missed(Kind.RECOVERY):
        if max(took):
            found.append(f"it recovered {'at most ' * (len(took) > 1)}{max(took):,.1f} s after the spike")
        else:
            found.append("no outage outlasted the spike")
    return found


def _caveats(summary: Summary) -> list[str]:
    """What a reader should know beside the outcome, though it changes no status."""
    requests, found = summary.requests, _outages(summary)
    if summary.load != summary.load_asked:
        found.append(f"the load was {summary.load}")
    elif short := [stage.load for stage in summary.stages if stage.users_held is not None]:
        found.append(f"a stage held only {short[0]}")
    if len(summary.models) > 1:
        models = [f"{one_line(name, 60)} ({count:,})" for name, count in summary.models.items()]
        found.append(f"the replies came from {first_few(models, _MOST_NAMED)}")
    if summary.sweep and (
        undecided := [stage.load for stage in summary.stages if stage.outcome.needs_samples]
    ):
        found.append(f"there were too few samples to decide at {first_few(undecided, _MOST_NAMED)}")
    if summary.outcome.untrusted and requests.failures:  # Then the outcome is all about the tester.
        cause = next((f", most often with {name}" for name in summary.errors), "")
        found.append(f"{percent(summary.error_rate)} of requests failed{cause}")
    if not summary.outcome.passed:
        return found
    if requests.ok and (unfinished := summary.unfinished - requests.hung) > MANY_UNFINISHED * requests.sent:
        found.append(f"the drain cut off {unfinished:,} of the {requests.sent:,} requests")
    if left := gave_up(summary):
        found.append(left)
    windows: list[Summary | Stage] = [summary, *(each for each in summary.stages if each.judge)]
    if window := next((each for each in windows if served.overloaded(each)), None):
        assert window.queue
        found.append(
            f"the queue kept growing at {window.load}: the server completed only about "
            f"{number(window.queue.served_per_s)} a second, so it cannot keep this load up"
        )
    return found
