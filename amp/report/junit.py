"""Reports as JUnit XML: a suite per model, a case per check."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from amp.report import sections, wording
from amp.report.escaping import printable
from amp.report.report import Report

_Outcome = Literal["passed", "failure", "skipped"]
_MAX_LINES = 100


class _Case(NamedTuple):
    name: str
    outcome: _Outcome
    message: str
    details: Sequence[str] = ()


def to_junit(reports: Sequence[Report]) -> str:
    suites = [(report, [_whole_model(report), *_checks(report)]) for report in reports]
    root = Element("testsuites", _totals([case for _, cases in suites for case in cases]), name="amp")
    for report, cases in suites:
        # The dtype tells apart two conversions of one model, whose cases CI systems would merge.
        name = printable(f"{report.model} ({wording.number_format(report)})")
        suite = SubElement(root, "testsuite", _totals(cases), name=name)
        suite.extend([_element(case, name) for case in cases])
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _whole_model(report: Report) -> _Case:
    outcomes: dict[str, _Outcome] = {"passed": "passed", "failed": "failure"}
    findings = sections.findings(report, _MAX_LINES)
    lines = [*sections.headline(report, _MAX_LINES), *sections.details(report, _MAX_LINES)]
    message = f"{wording.status(report)}: {findings[0].text if findings else wording.conditions(report)}"
    details = [wording.conditions(report), *(f"{label}: {text}" for label, text in lines)]
    return _Case("model", outcomes.get(report.verdict, "skipped"), message, details)


def _checks(report: Report) -> Iterator[_Case]:
    found = report.verification
    caveats = found.doubts if found else ()
    if found:
        for check in found.outputs:
            result = wording.output_result(check)
            message = f"{check.problem}; {result}" if check.problem else result
            yield _check(f"output {check.name}", check.passed, message, caveats)
        if found.state and found.state.outputs:
            state, worst = found.state, wording.worst_first(found.state.outputs)[0]
            result = f"{wording.steps_result(state)}; {worst.name}: {wording.output_result(worst)}"
            yield _check("state", not state.problems, next(iter(state.problems), result), caveats)
        if metric := found.metric:
            yield _check(f"metric {metric.name}", metric.passed, wording.metric_result(metric), caveats)
    for gate in report.gates:
        # Size and work do not depend on how good the samples are.
        gate_caveats = caveats if gate.name == "min-top1" else ()
        yield _check(f"gate {gate.name}", gate.passed, wording.gate_result(gate), gate_caveats)


def _check(name: str, passed: bool, message: str, caveats: Sequence[str]) -> _Case:
    if passed and caveats:
        return _Case(name, "skipped", f"inconclusive: {caveats[0]}", [message])
    return _Case(name, "passed" if passed else "failure", message)


def _element(case: _Case, suite_name: str) -> Element:
    element = Element("testcase", classname=suite_name, name=printable(case.name))
    if case.outcome == "passed":
        body = SubElement(element, "system-out")
    else:
        body = SubElement(element, case.outcome, message=printable(case.message))
    body.text = "\n".join(map(printable, case.details or [case.message]))
    return element


def _totals(cases: Sequence[_Case]) -> dict[str, str]:
    outcomes = Counter(case.outcome for case in cases)
    return {
        "tests": str(len(cases)),
        "failures": str(outcomes["failure"]),
        "errors": "0",
        "skipped": str(outcomes["skipped"]),
    }
