"""Brings what an earlier release stored to today's shape as it is loaded, so that no other code need ask.

Release 0.1 measured by definitions 1, and stored fewer keys. Neither it nor 0.2 stored `checks`.
Releases 0.2 and 0.3 measured by definitions 2.
"""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from llm_users.datatypes.record import Record
from llm_users.datatypes.run_info import RunInfo
from llm_users.datatypes.untyped import WireObject
from llm_users.errors import Exit
from llm_users.metrics.answers.search.result import SearchResult, Step, capacity_check
from llm_users.metrics.checks import Check, Kind, Outcome, Scope
from llm_users.metrics.findings.gaps import TOGETHER_MS
from llm_users.metrics.judge import conditions
from llm_users.metrics.judge.evidence import RUN, Subject
from llm_users.metrics.judge.slo import anything_judged
from llm_users.metrics.summary import UNCORRECTED, FlowGroup, Group, Summary

_NEED_RECORDS = ("requests/s", "goodput", "hung requests", "a silent server", "trust")
"""What can be corrected from the records of definitions 1, but not from a summary alone."""
_UNSTREAMED = "the throughput of replies that were not streamed"
"""The same for definitions 2."""
_RENAMED_KINDS = {"hung_warmups": Kind.HELD_OFF, "stalled_streams": Kind.ERROR_RATE}

_GROUP: WireObject = {
    "requests": {"hung": 0},
    "tokens": {"cached_share": None, "ideal_cached_share": None},
    "canary": None,
    "slo": {"undecided": False, "percentiles": [], "unjudged": 0, "cut_off_within": 0},
    "checks": [],
}
_WINDOW: WireObject = _GROUP | {
    "silence": {"total_s": 0, "longest_s": 0, "longest_at_s": None, "share": None},
    "flows": {},
    "generator": {
        "late": [],
        "cause": None,
        "late_gaps": 0,
        "idle_share": None,
        "stalled_s": 0,
        "cpu_wait": None,
    },
    "queue": None,
    "users_stopped": 0,
}
_STAGE: WireObject = _WINDOW | {"settling": None, "queue": {"served_per_s": None}}
_SUMMARY: WireObject = _WINDOW | {
    "definitions": 1,
    "uncorrected": [*_NEED_RECORDS, *UNCORRECTED],
    "label": None,
    "allow_untrusted": False,
    "target": {"has_output": True},
    "tokens": _GROUP["tokens"] | {"cached_from": None},
    "generator": _WINDOW["generator"] | {"reader": None},
    "other_failures": {},
    "finish_reasons": {},
    "models": {},
    "tool_calls": {"count": 0, "broken": 0},
    "slowest": [],
    "sweep": None,
    "urls": {},
}
"""The keys that were added after 0.1, with what stands for them."""


def _filled(stored: WireObject, defaults: WireObject) -> WireObject:
    filled = defaults | stored
    for key, inner in defaults.items():
        if isinstance(inner, dict) and isinstance(filled[key], dict):
            filled[key] = inner | filled[key]
    return filled


def _window(stored: WireObject, defaults: WireObject) -> WireObject:
    window = _filled(stored, defaults)
    window["generator"].setdefault("delivered", window["generator"]["trusted"] or None)
    window["flows"] = {name: {"checks": []} | flow for name, flow in window["flows"].items()}
    window["checks"] = [
        check | {"kind": _RENAMED_KINDS.get(check["kind"], check["kind"])} for check in window["checks"]
    ]
    return window


def _terms(subject: Subject, group: Group | FlowGroup) -> list[Check]:
    """The stored verdict on the SLO, as checks. It cannot be made again without the records."""
    slo = group.slo
    needed = max((each.needed for each in slo.percentiles), default=1) if slo.undecided else None
    terms = [
        subject.check(Kind.SLO, reason, undecided=slo.undecided, needed=needed) for reason in slo.reasons
    ]
    return [*terms, anything_judged(subject, slo.met is not None)]


def summary(stored: WireObject) -> Summary:
    stored = _window(stored, _SUMMARY)
    stored.setdefault("load_asked", stored["load"])
    stored["target"].setdefault("urls", [stored["target"]["url"]])
    stored["generator"]["workers"] = {
        name: {"cpu_wait": 0, "reader": None} | worker
        for name, worker in stored["generator"]["workers"].items()
    }
    stored["errors"] = {name: {"messages": []} | error for name, error in stored["errors"].items()}
    stored["stages"] = [_window(stage, _STAGE) for stage in stored["stages"]]
    stored["turns"] = [_filled(turn, _GROUP) for turn in stored["turns"]]
    for key in ("scenarios", "urls"):
        stored[key] = {name: _filled(group, _GROUP) for name, group in stored[key].items()}
    found = msgspec.convert(stored, Summary)
    if found.definitions < 3 and not found.metrics["ttft_ms"]:
        found.uncorrected = [*found.uncorrected, _UNSTREAMED]
    if not found.checks:
        _add_checks(found)
    return found


def _add_checks(found: Summary) -> None:
    found.checks = conditions.judge_run(found, _terms(RUN, found))
    for stage in found.stages:
        stage.checks = conditions.judge_stage(stage, _terms(Subject("stage", stage.load), stage))
    named: dict[Scope, Iterable[tuple[str, Group | FlowGroup]]] = {
        "scenario": found.scenarios.items(),
        "url": found.urls.items(),
        "turn": [(str(turn.turn), turn) for turn in found.turns],
        "flow": [each for window in (found, *found.stages) for each in window.flows.items()],
    }
    for scope, groups in named.items():
        for name, group in groups:
            group.checks = _terms(Subject(scope, name), group)


def search(stored: WireObject) -> SearchResult:
    capacity = capacity_check(stored["limit"])
    defaults = {"allow_untrusted": False, "exit_status": int(Outcome([capacity]).status), "checks": []}
    defaults |= {"limited_by": None, "plan": None}
    steps = [_window(step, _STAGE) for step in stored["steps"]]
    found = msgspec.convert(defaults | stored | {"steps": steps}, SearchResult)
    if not found.checks:
        found.checks = [capacity]
        if found.exit_status != Outcome(found.checks).status:
            kind = Kind.RECORDS if found.exit_status == Exit.UNTRUSTED else Kind.OTHER_FAILURES
            found.checks.append(RUN.check(kind, "something went wrong outside the steps"))
    for step in found.steps:
        step.checks = step.checks or _step_checks(step, found.allow_untrusted)
    return found


def _step_checks(step: Step, allow_untrusted: bool) -> list[Check]:
    """A step keeps the result that it was given, whatever today's rules would say of it."""
    subject = Subject("stage", step.load)
    step.checks = _terms(subject, step)
    judged = Outcome(conditions.judge_step(step, allow_untrusted))
    if step.passed:
        return [check for check in judged.checks if check.passed or check.waived]
    return [*judged.checks, *[subject.check(Kind.SLO, step.reason or "it did not pass")] * judged.passed]


def definitions_of(record: Record) -> int:
    """For a run whose run.json is lost."""
    return 1 if record.url is None else 2


def records(batches: Iterable[list[Record]]) -> Iterator[list[Record]]:
    """0.1 stored only the tester's longest delay. Unless that was the send, it may be at either end."""
    for batch in batches:
        for record in batch:
            if record.late_ms > record.send_lag_ms + 0.002 and not (
                record.late_first_ms or record.late_last_ms
            ):
                record.late_first_ms = record.late_last_ms = record.late_ms
        yield batch


def records_for_findings(batches: Iterable[list[Record]], run: RunInfo) -> Iterator[list[Record]]:
    """0.1 stored no `late_gaps`. There a late read shows as a gap that a burst follows.

    That is enough not to blame the server for a pause, but too rough to take gaps out of ITL.
    """
    for batch in batches:
        for record in batch if run.definitions < 2 else ():
            if not record.buffered:
                record.late_gaps = tuple(np.flatnonzero(record.gaps_ms[1:] < TOGETHER_MS).tolist())
        yield batch
