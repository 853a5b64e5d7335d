from xml.etree import ElementTree

import pytest
from report_samples import BAD_INPUT, HOSTILE_NAMES, INCONCLUSIVE, PASSED, UNVERIFIED, failed

from amp.report.escaping import printable
from amp.report.junit import to_junit


def parse(*reports):
    return ElementTree.fromstring(to_junit(reports).encode())


def outcomes(report):
    cases = parse(report).iter("testcase")
    return {case.get("name"): case[0].tag.replace("system-out", "passed") for case in cases}


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (PASSED, {"model": "passed", "output logits": "passed"}),
        (INCONCLUSIVE, {"model": "skipped", "output logits": "skipped"}),
        (UNVERIFIED, {"model": "skipped"}),
        (BAD_INPUT, {"model": "failure"}),
    ],
)
def test_only_what_was_shown_to_hold_passes(report, expected):
    assert outcomes(report) == expected


def test_each_check_is_a_case():
    assert outcomes(failed()) == {
        "state": "skipped",
        "model": "failure",
        "output logits": "skipped",
        "output state": "failure",
        "metric accuracy": "failure",
        "gate min-top1": "failure",
        "gate max-size": "passed",
    }


def test_each_model_is_a_suite_and_the_totals_add_up():
    root = parse(PASSED, INCONCLUSIVE, BAD_INPUT)
    totals = [[int(element.get(key)) for key in ("tests", "failures", "skipped")] for element in (root, *root)]
    assert totals == [[5, 1, 2], [2, 0, 0], [2, 0, 2], [1, 1, 0]]
    assert root.find(".//failure").get("message") == "failed: gone.onnx: no such file"


@pytest.mark.parametrize("name", [*HOSTILE_NAMES, bytes(range(256)).decode(errors="surrogateescape")], ids=len)
def test_names_stay_text(name):
    assert outcomes(failed(name))[f"output {printable(name)}"] == "failure"
