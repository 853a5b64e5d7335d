import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from report_samples import BAD_INPUT, HOSTILE_NAMES, INCONCLUSIVE, INSPECTED, PASSED, UNVERIFIED, failed

from amp.errors import InputError
from amp.report.json_format import load_reports, to_json
from amp.report.report import TensorRange
from amp.report.writers import check_report_path, write_reports

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "report.json").write_text(text)
        return load_reports(tmp_path / "report.json")

    return load


def edited(**changes):
    return json.dumps(json.loads(to_json([PASSED])) | changes)


@pytest.mark.parametrize(
    "reports", [[PASSED], [BAD_INPUT], [INSPECTED], [], [failed(name) for name in [*HOSTILE_NAMES, "NaN"]]]
)
def test_reports_round_trip(load, reports):
    assert load(to_json(reports)) == reports


def test_one_report_is_one_flat_object():
    head = list(json.loads(to_json([PASSED])).items())[:4]
    assert head == [("format", "amp-report"), ("version", 1), ("verdict", "passed"), ("command", "convert")]


@pytest.mark.parametrize(
    "reports", [[PASSED, PASSED], [PASSED, UNVERIFIED], [UNVERIFIED, INCONCLUSIVE], [INCONCLUSIVE, BAD_INPUT]]
)
def test_several_reports_carry_the_worst_verdict(reports):
    document = json.loads(to_json(reports))
    assert list(document) == ["format", "version", "verdict", "reports"]
    assert document["verdict"] == reports[1].verdict


def test_numbers_that_json_lacks_are_strings(load):
    ranges = tuple(TensorRange("t", "Add", value, True) for value in (math.inf, -math.inf, math.nan))
    text = to_json([replace(PASSED, ranges=ranges)])
    assert [tensor["largest"] for tensor in json.loads(text)["ranges"]] == ["Infinity", "-Infinity", "NaN"]
    assert [repr(tensor.largest) for tensor in load(text)[0].ranges] == ["inf", "-inf", "nan"]


def test_json_is_safe_to_print_in_a_log():
    text = to_json([failed(name) for name in HOSTILE_NAMES])
    assert text.isascii()
    assert "##" not in text


def test_a_stored_version_1_report_opens():
    (report,) = load_reports(ROOT / "tests/stored/report-v1.json")
    assert (report.verdict, report.census.casts, report.tuning.trials) == ("failed", 14, 12)
    assert report.verification.outputs[1].error == math.inf
    assert report.verification.input_shapes == ({"state": (1, 16), "step": ()},)


def test_unknown_fields_are_passed_over(load):
    assert load(edited(added_later=1)) == [PASSED]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<html>", "not an amp report"),
        ("[1]", "not an amp report"),
        (edited(format="amp-plan"), "not an amp report"),
        (edited(version=2), "has version 2 and this amp reads up to 1"),
        (edited(version="1"), 'version cannot be "1"'),
        (edited(verdict="fine"), 'report.verdict cannot be "fine"'),
        (edited(dtype="fp8"), 'dtype cannot be "fp8"'),
        (edited(problems="one"), 'report.problems cannot be "one"'),
        (edited(gates=[{"name": "min-work"}]), "report.gates[0].limit is missing"),
    ],
    ids=lambda text: text[:30],
)
def test_a_file_that_is_no_report_is_refused(load, text, complaint):
    with pytest.raises(InputError, match=rf"report\.json: .*{re.escape(complaint)}"):
        load(text)


def test_every_field_is_documented():
    keys = set()
    json.loads(to_json([failed("name"), BAD_INPUT]), object_hook=keys.update)
    words = set(re.findall(r"`(\w+)`", (ROOT / "docs/reports.md").read_text(encoding="utf-8")))
    assert keys - words == {"step"}  # An input's name, not a field.


@pytest.mark.parametrize(
    ("name", "start"), [("r.json", "{"), ("r.md", "# failed"), ("r.xml", "<?xml"), ("r.HTML", "<!doctype")]
)
def test_the_extension_picks_the_format(tmp_path, name, start):
    write_reports([PASSED, *map(failed, HOSTILE_NAMES)], tmp_path / "new" / name)
    assert (tmp_path / "new" / name).read_text(encoding="utf-8").startswith(start)


@pytest.mark.parametrize("name", ["report.txt", "report"])
def test_another_extension_is_refused_with_the_choices(name):
    with pytest.raises(InputError, match=re.escape(".json, .md, .xml, .html")):
        check_report_path(Path(name))


def test_printing_does_not_import_jinja():
    code = "import sys, amp.report.terminal, amp.report.json_format; print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
