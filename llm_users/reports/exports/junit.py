"""JUnit XML. A file has a failure exactly where the command's exit status is not 0."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from llm_users.errors import Exit
from llm_users.metrics.answers.changes import UNDECIDED, WORSE
from llm_users.metrics.answers.compare import Comparison
from llm_users.metrics.summary import FlowGroup, Group, Summary
from llm_users.reports.text import comparisons, facts, headline, tables
from llm_users.reports.text.groups import bound_name, result_of
from llm_users.text.safe import one_line
from llm_users.text.wording import number

_LONGEST = 2000


class _Case(NamedTuple):
    name: str
    message: str
    outcome: str | None = None
    """`failure`, `skipped`, or None for a pass."""


class RunEnding(NamedTuple):
    status: int
    folder: str
    summary: Summary | None
    """None if the run left no results."""


def _text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", one_line(text, _LONGEST))


def _suite(name: str, classname: str, cases: Sequence[_Case], output: Sequence[str]) -> ElementTree.Element:
    outcomes = [case.outcome for case in cases]
    counts = {"tests": len(cases), "failures": outcomes.count("failure"), "errors": 0}
    counts["skipped"] = outcomes.count("skipped")
    suite = ElementTree.Element("testsuite", {"name": _text(name)} | {k: str(n) for k, n in counts.items()})
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=_text(classname), name=_text(case.name))
        if case.outcome:
            ElementTree.SubElement(element, case.outcome, message=_text(case.message))
        ElementTree.SubElement(element, "system-out").text = _text(case.message)
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(_text, output))
    return suite


def _document(suites: Sequence[ElementTree.Element]) -> str:
    root = ElementTree.Element("testsuites")
    root.extend(suites)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def comparison_junit(comparison: Comparison) -> str:
    """A test case for each figure."""
    cases, status = [], comparison.exit_status
    for figure in comparison.figures:
        verdict = figure.verdict
        outcome = "failure" if verdict == WORSE else None
        if verdict == UNDECIDED:
            outcome = "failure" if comparison.strict and figure.required else "skipped"
        base, new = (comparisons.amount(figure, value) for value in (figure.base, figure.new))
        detail = figure.note or comparisons.change_interval(figure)
        message = f"{comparisons.verdict(figure)}: {base} to {new}, {comparisons.change(figure)} ({detail})"
        cases.append(_Case(comparisons.figure_name(figure), message, outcome))
    if status == Exit.UNTRUSTED:
        cases.append(_Case("the tester kept up", comparison.verdict, "failure"))
    elif status != Exit.OK and not any(case.outcome == "failure" for case in cases):
        cases.append(_Case("the verdict", comparison.verdict, "failure"))
    output = [comparison.verdict, *comparison.warnings]
    return _document([_suite("llm-users compare", "llm-users.compare", cases, output)])


def _run_cases(summary: Summary, status: int) -> list[_Case]:
    """The verdict, then the parts of the SLO. A part that missed without failing the run is skipped."""
    passed = summary.passed_in_full and status == Exit.OK
    missed = "skipped" if passed else "failure"
    said = summary.verdict if passed == summary.passed_in_full else f"The run ended with status {status}."
    cases = [_Case("the verdict", said, None if passed else "failure")]
    for bound in summary.slo.percentiles:
        name = f"{bound_name(bound)} within {number(bound.bound)} ms"
        message = f"{tables.percentile_result(bound).text}: {number(bound.value)} ms"
        cases.append(_Case(name, message, None if bound.met else missed))
    kinds: dict[str, Mapping[str, Group | FlowGroup]] = {"scenario": summary.scenarios, "flow": summary.flows}
    for kind, groups in kinds.items():
        for name, group in groups.items():
            if group.slo.bounded and (kind == "flow" or len(groups) > 1):
                result = result_of(group)
                message = f"{result.text}: {result.small}".removesuffix(": ")
                cases.append(
                    _Case(f"the SLO of {kind} {name}", message, None if group.outcome.passed else missed)
                )
    return cases


def runs_junit(runs: Sequence[RunEnding]) -> str:
    """A test suite for each run. Its name is the same in every build."""
    suites, label = [], next((run.summary.label for run in runs if run.summary), None)
    for repeat, (status, folder, summary) in enumerate(runs, 1):
        name = (label or "run") + (f", repeat {repeat}" if len(runs) > 1 else "")
        if summary:
            cases = _run_cases(summary, status)
            output = [folder, facts.heading(summary), summary.verdict, *headline.misses(summary, None)]
            output += [*headline.warnings(summary, None), *(text for _, text in headline.notes(summary))]
        else:
            cases, output = [_Case("the verdict", f"There are no results (status {status}).", "failure")], []
        suite = _suite(f"llm-users {name}", f"llm-users.{name}", cases, output)
        suite.set("time", str(summary.duration_s if summary else 0))
        suites.append(suite)
    return _document(suites)
