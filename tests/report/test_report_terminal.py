import io
import re
import sys
from dataclasses import replace

import pytest
from report_samples import (
    BAD_INPUT,
    HOSTILE_NAMES,
    INCONCLUSIVE,
    INSPECTED,
    PASSED,
    UNVERIFIED,
    failed,
    large,
)

from amp.choices import Padding
from amp.graph.assumptions import Assumed, Assumption, statements
from amp.report.terminal import print_in_full, print_summary, progress
from amp.report.wording import percent


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def colour_terminal(monkeypatch):
    for name, value in {"TERM": "xterm", "FORCE_COLOR": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    for name in ("NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def summary(*reports, stream=io.StringIO):
    print_summary(reports, file := stream())
    return file.getvalue()


def in_full(report, stream=io.StringIO):
    print_in_full(report, file := stream())
    return file.getvalue()


def test_the_summary_of_a_good_conversion():
    assert summary(PASSED).splitlines() == [
        "passed   encoder.onnx is fit to ship: fp16 for cuda, emulated on 8 samples",
        "size     45.3 MB, 50.1% of 90.4 MB; 98.4% of multiply-adds in 16 bits",
        "error    0.0031 (limit 0.02) at worst, in logits, top-1 100%",
        "written  encoder.fp16.onnx",
    ]
    assert f"{PASSED}\n" == f"{PASSED!r}\n" == summary(PASSED)


@pytest.mark.parametrize("name", ["state", "long/" * 200, "many words " * 100, *HOSTILE_NAMES], ids=range(11))
@pytest.mark.parametrize("verdict", ["failed", "inconclusive", "passed"])
def test_no_summary_is_longer_than_8_lines_of_120_characters(name, verdict):
    report = failed(name) if verdict == "failed" else replace(failed(name), verdict=verdict, problems=())
    lines = summary(report).splitlines()
    assert len(lines) <= 8
    assert max(map(len, lines)) <= 120
    assert {verdict, "size", "error", "assumes", "written", "next"} <= {line.split()[0] for line in lines}


def test_every_assumption_has_a_place_in_the_summary():
    assumed = [Assumption(kind, ("attention_mask", "input_ids"), (1, 1)) for kind in Assumed]
    text = " ".join(summary(replace(PASSED, assumes=statements(assumed, Padding.RIGHT))).split())
    for said in ("--padding right", "no token to attend to", "sizes that match", "0 and 1", "negative", "empty batch"):
        assert said in text


def test_several_models_get_a_row_each():
    reports = [
        replace(report, model=f"app/{name}.onnx", output=f"low/{name}.onnx")
        for report, name in ((PASSED, "encoder"), (INCONCLUSIVE, "decoder"))
    ]
    assert summary(*reports).splitlines() == [
        "inconclusive  2 models: 1 inconclusive, 1 passed; fp16 for cuda; 90.6 MB, 50.1% of 180.8 MB",
        "inconclusive  decoder.onnx  45.3 MB; 98.4% in 16 bits; error 0.0031 (limit 0.02)",
        "passed        encoder.onnx  45.3 MB; 98.4% in 16 bits; error 0.0031 (limit 0.02)",
        "caveat        decoder.onnx: the inputs were made up",
        "written       low/",
    ]


@pytest.mark.parametrize("report", [BAD_INPUT, INCONCLUSIVE, UNVERIFIED])
def test_the_verdict_is_the_first_word(report):
    assert summary(report).split()[0] == report.verdict


def test_a_failure_says_why_and_what_to_try():
    text = in_full(failed())
    for expected in (
        "output 'state' has new NaN",
        "the graphs first part at state",
        "no sample ran state",
        "accuracy 0.91 to 0.72; beyond the allowed drop of 0.01",
        "12.5 ms before, 7.25 ms after; 1 node on the CPU (state)",
        "min-top1 missed: nothing to measure, limit 99%",
        "max-size met: 45.3 MB, limit 50 MB",
        "12 trials moved 3 nodes to fp32",
        "state was saturated",
        "--keep-fp32 state",
    ):
        assert expected in text


def test_a_large_model_shows_its_worst_output():
    assert re.findall(r"hidden\.\d+", summary(large())) == ["hidden.99"]


def test_what_decides_on_shipping_comes_first_and_trivia_not_at_all():
    report = replace(
        PASSED,
        no_gain="this target has no 16-bit kernels",
        assumes=("right padding", "no empty batch"),
        advice=("--level weights", "a lesser step"),
        notes=("the opset was raised", "7 weights became 0"),
        minor_notes=("7 weights became 0",),
    )
    lines = [tuple(re.split("  +", line)) for line in summary(report).splitlines()]
    assert [label for label, _ in lines[:6]] == ["passed", "size", "error", "no faster", "assumes", "written"]
    assert lines[6:] == [("note", "the opset was raised"), ("next", "--level weights")]


def test_nearly_all_is_not_rounded_to_all():
    assert [percent(share) for share in (0, 0.99999, 1)] == ["0%", "99.9%", "100%"]


def test_inspect_explains_without_a_verdict():
    text = in_full(INSPECTED)
    assert "unverified" not in text
    assert re.search(r"MatMul +47 +1\n", text)
    assert re.search(r"hidden +MatMul +91000 +fp32\n", text)
    assert "Pow is on the deny list: /norm.0/Pow, /norm.1/Pow" in text


def test_inspect_caps_long_lists():
    text = in_full(replace(large(), command="inspect"))
    assert len(text.splitlines()) < 150
    assert "and 2,850 more; --json lists them all" in text


@pytest.mark.parametrize("command", ["convert", "inspect"])
@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text_in_a_log(name, command):
    lines = in_full(replace(failed(name), command=command)).split("\n")
    assert len(lines) == len(in_full(replace(failed(), command=command)).split("\n"))
    lines += summary(failed(name)).split("\n")
    assert all(line.isprintable() for line in lines)
    assert not [line for line in lines if re.search(r"^\s*::|##(vso)?\[", line)]


def test_a_terminal_gets_colour_but_not_from_names():
    text = in_full(failed("[/x]:smile:\x1b]0;t\x07"), Terminal)
    assert text.startswith("\x1b[1;31mfailed")
    assert r"[/x]:smile:\x1b]0;t\x07 was saturated" in text


def test_a_stream_that_cannot_encode_a_name_gets_escapes():
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    print_summary([failed("重")], file)
    print_in_full(failed("重"), file)
    with progress(file) as show:
        show("loading 重", 0, None)
    assert rb"\u91cd was saturated" in file.buffer.getvalue()
    assert rb"loading \u91cd" in file.buffer.getvalue()


def test_progress_in_a_log_is_one_line_a_stage():
    file = io.StringIO()
    with progress(file) as show:
        for done in range(3):
            show("tuning", done, None)
            show("verifying", done, 3)
    assert file.getvalue() == "amp: tuning\namp: verifying\n"


def test_progress_on_a_terminal_is_erased_and_leaves_stdout_alone():
    file, stdout = Terminal(), sys.stdout
    with progress(file) as show:
        show("tuning [/x]", 0, None)
        show("verifying", 1, 8)
        show("verifying", 5, 8)
        assert sys.stdout is stdout
    assert "tuning [/x]" in file.getvalue()
    assert "5/8" in file.getvalue()
    assert file.getvalue().endswith("\x1b[2K")
