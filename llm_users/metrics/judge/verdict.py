"""A run's outcome in words. They are made from its checks, so they agree with its exit status."""

from collections.abc import Iterator

from llm_users.datatypes.figures import MAIN, label_of
from llm_users.metrics.checks import Kind, Outcome, State, reasons_of
from llm_users.metrics.judge import served
from llm_users.metrics.summary import Stage, Summary
from llm_users.text.safe import one_line
from llm_users.text.wording import number, percent, plural, sentence

_MANY_UNFINISHED = 0.25
_RATES = {"audio_s_per_s": "s of audio a second", "output_tokens_per_s": "", "items_per_s": ""}
"""The first of these that a run has is quoted, by these words or else its label."""


def why_not(outcome: Outcome) -> str | None:
    """For a stage or a step: the tester's fault, or all that missed the SLO, or else the first other miss."""
    telling = outcome.unmet[:1] if outcome.untrusted else outcome.slo_misses or outcome.unmet[:1]
    return ", and ".join(reasons_of(telling)) or None


def verdict(summary: Summary) -> str:
    lead = "" if summary.status == "complete" else f"In this {summary.status} run, "
    if summary.outcome.untrusted:
        return sentence(f"{lead}{why_not(summary.outcome)}, so these figures are not to be trusted")
    first, *others = *_of_run_and_stages(summary), *_about_the_load(summary)
    return " ".join(map(sentence, (lead + first, *others)))


def _of_run_and_stages(summary: Summary) -> list[str]:
    """The exit status follows all stages together. A sweep is run to find its limit, so that comes first."""
    stages, sweep, clauses = summary.stages, summary.sweep, [_of_run(summary)]
    if not summary.requests.ok:
        return clauses
    if sweep is None:
        short = [stage for stage in stages if stage.outcome.slo_misses and stage.outcome.result is False]
        return clauses + [_taken_alone(stage) for stage in short[:1] if summary.outcome.slo_met]
    if sweep.missed is not None:
        missed = stages[sweep.missed]
        why = why_not(missed.outcome)
        if sweep.best is None and summary.outcome.passed:
            clauses.append(f"{_taken_alone(missed)}: {why}")
        else:
            best = None if sweep.best is None else stages[sweep.best].load
            limit = f"the highest load that passed is {best}" if best else "no load was shown to pass"
            clauses.insert(0 if missed.settling else 1, f"{limit}; at {missed.load}, {why}")
    if undecided := [stage.load for stage in stages if stage.outcome.needs_samples]:
        clauses.append(f"there were too few samples to decide at {', '.join(undecided)}")
    return clauses


def _taken_alone(stage: Stage) -> str:
    return f"taken alone, the stage of {stage.load} did not pass"


def _pooled(summary: Summary) -> str:
    return f", over the {count} stages together" if (count := len(summary.stages)) > 1 else ""


def _of_run(summary: Summary) -> str:
    outcome = summary.outcome
    others = [check for check in outcome.unmet if check.kind is Kind.OTHER_FAILURES]
    if outcome.missed(Kind.SUCCESSES):
        return _no_success(summary, reasons_of(others))
    if misses := outcome.slo_misses:
        unproven = all(check.state is State.UNDECIDED for check in misses)
        lead = "the SLO is not met, for lack of evidence" if unproven else "the server fell short"
        return f"{lead}{_pooled(summary)}: " + ", and ".join(reasons_of([*misses, *others]))
    return why_not(outcome) or _success(summary)


def _no_success(summary: Summary, other_reasons: list[str]) -> str:
    requests = summary.requests
    if not requests.sent and not requests.dropped:
        return ", and ".join(["no request was measured", *other_reasons])
    fates = {"failed": requests.failed, "dropped": requests.dropped, "cut off": requests.cut_off}
    counts = ", ".join(f"{count:,} {word}" for word, count in fates.items() if count)
    cause = next(iter(summary.errors), None)
    return f"no request succeeded: {counts}" + (f" (most often {cause})" if cause else "")


def _success(summary: Summary) -> str:
    requests, slo = summary.requests, summary.slo
    if slo.judged and any(each.slo.bounds for each in (summary, *summary.scenarios.values())):
        result = f"the SLO was met, by {percent(slo.attainment)} of {plural(slo.judged, 'request')}"
    elif slo.percentiles or any(flow.slo.bounded for flow in summary.flows.values()):
        result = f"the SLO was met, with {plural(requests.sent, 'request')}"
    elif requests.ok == requests.sent > 1 and not requests.dropped:
        result = f"all {requests.ok:,} requests succeeded"
    else:
        result = f"{requests.ok:,} of {plural(requests.sent + requests.dropped, 'request')} succeeded"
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
    facts = ", ".join([*flows[:2], *latencies[:2], *rates[:1]])
    return result + _pooled(summary) + (f": {facts}" if facts else "")


def _about_the_load(summary: Summary) -> Iterator[str]:
    """What a reader should know beside a pass, though it changes no status."""
    requests = summary.requests
    if summary.outcome.slo_met and requests.ok:
        if (unfinished := summary.unfinished - requests.hung) > _MANY_UNFINISHED * requests.sent:
            yield f"but {unfinished:,} of the {requests.sent:,} requests were cut off before they ended"
        for name, scenario in summary.scenarios.items():
            if scenario.requests.sent and not scenario.requests.ok:
                yield f"no request of the scenario {one_line(name, 40)} succeeded"
                break
    windows: list[Summary | Stage] = [summary, *summary.stages]
    for window in windows:
        if window.queue and served.overloaded(window):
            yield (
                f"the queue kept growing at {window.load}: the server completed only about "
                f"{number(window.queue.served_per_s)} a second, so it cannot keep this load up"
            )
            break
