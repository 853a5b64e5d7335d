import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import case, low_ops, mlp

import amp


@pytest.fixture
def broken(folder):
    """A model that fails without the tuner, and its sample."""
    onnx.save(case("cancellation"), "broken.onnx")
    np.save("x.npy", np.ones((2, 4)))


def test_convert_writes_beside_the_model_and_sums_up_briefly(cli):
    ran = cli("convert", "model.onnx", "--data", "data")
    assert (ran.code, ran.out.split()[0]) == (0, "passed")
    assert len(ran.out.splitlines()) <= 8
    assert "calibrating" in ran.err
    assert "\x1b" not in ran.out + ran.err
    assert low_ops(onnx.load("model.fp16.onnx"))
    assert cli("verify", "model.onnx", "model.fp16.onnx", "--data", "data").code == 0


def test_verbose_prints_what_the_summary_leaves_out(cli):
    arguments = ["convert", "model.onnx", "--data", "data", "--deny", "Relu"]
    assert "deny list" not in cli(*arguments).out
    assert "deny list" in cli(*arguments, "--verbose").out


def test_a_smaller_file_is_a_gain_whatever_computes_in_fp32(cli):
    out = cli("convert", "model.onnx", "--data", "data", "--level", "weights").out
    assert ("is fit to ship: fp16 weights" in out, "no gain" in out) == (True, False)


def test_inspect_heads_a_file_with_what_it_holds(cli):
    cli("convert", "model.onnx", "--no-verify")
    assert "model.onnx: fp32;" in cli("inspect", "model.onnx").out.splitlines()[0]
    assert "model.fp16.onnx: fp16;" in cli("inspect", "model.fp16.onnx").out.splitlines()[0]


def test_help_shows_the_everyday_options_first(cli):
    assert re.findall(r"^  (?:-o, )?(--[\w-]+)", cli("convert", "--help").out, re.M)[:3] == [
        "--data",
        "--output",
        "--target",
    ]


def test_amp_toml_is_read_and_comes_before_pyproject(cli):
    Path("pyproject.toml").write_text("[tool.amp]\nstrict = true")
    Path("amp.toml").write_text('dtype = "bf16"')
    assert (cli("convert", "model.onnx").code, Path("model.bf16.onnx").exists()) == (0, True)


def test_failure_exits_1_with_reports_and_no_model(cli, broken):
    arguments = ["convert", "broken.onnx", "--data", "x.npy", "--no-tune"]
    ran = cli(*arguments, *(f"--report=r.{kind}" for kind in ("json", "md", "xml", "html")))
    assert (ran.code, ran.out.split()[0]) == (1, "failed")
    assert "'down'" in ran.out
    assert len(list(Path().glob("r.*"))) == 4
    assert not Path("broken.fp16.onnx").exists()
    assert cli(*arguments, "--keep-failed").code == 1
    assert cli("verify", "broken.onnx", "broken.fp16.onnx").code == 1


def test_inconclusive_exits_3_only_under_strict(cli):
    assert cli("convert", "model.onnx").code == 0
    assert cli("convert", "model.onnx", "--strict").code == 3
    assert cli("verify", "model.onnx", "model.fp16.onnx", "--strict").code == 3


def test_json_is_all_that_stdout_holds(cli):
    Path("scores.py").write_text(
        "import numpy\ndef ones(run):\n    print('noise')\n    return run({'x': numpy.ones((1, 64))})['y'].max()"
    )
    ran = cli("convert", "model.onnx", "--json", "--metric", "scores:ones", "--max-drop", "0.1", "--report", "r.json")
    report = json.loads(ran.out)
    assert (report["verdict"], report["verification"]["metric"]["name"]) == ("passed", "ones")
    assert report["census"]["size"] == Path("model.fp16.onnx").stat().st_size
    assert amp.load_reports("r.json")[0].output == "model.fp16.onnx"


def test_an_html_report_gets_the_error_along_the_depth(cli):
    assert cli("convert", "model.onnx", "--data", "data", "--report", "r.html", "--report", "r.json").code == 0
    [report] = amp.load_reports("r.json")
    assert [tensor.name for tensor in report.verification.depth][:3] == ["m0", "a0", "r0"]
    assert all(0 < tensor.error < 0.01 for tensor in report.verification.depth)
    assert len(report.ranges) == 10


def test_reports_are_written_for_bad_input_too(cli):
    assert cli("convert", "gone.onnx", "--report", "r.json").code == 2
    assert "gone.onnx" in amp.load_reports("r.json")[0].problems[0]


def test_inspect_shows_what_would_overflow(cli):
    onnx.save(case("matmul_overflows"), "wide.onnx")
    np.save("x.npy", np.ones((2, 4)))
    ran = cli("inspect", "wide.onnx", "--data", "x.npy")
    assert ran.code == 0
    assert "wide" in ran.out
    assert "fp16 ends at 65504" in ran.out
    assert "overflow" not in cli("inspect", "wide.onnx").out


def test_inspect_counts_the_precisions_of_a_converted_model(cli):
    cli("convert", "model.onnx", "--dtype", "bf16", "--keep-fp32", "m1")
    report = json.loads(cli("inspect", "model.bf16.onnx", "--json").out)
    assert report["dtype"] == "bf16"
    assert {"op_type": "MatMul", "low": 2, "fp32": 1} in report["census"]["ops"]
    assert {"name": "m1", "op_type": "MatMul", "rule": "--keep-fp32", "reason": "matches 'm1'"} in report["fp32_nodes"]


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["convert"],
        ["convert", "model.onnx", "--dtype", "fp8"],
        ["convert", "model.onnx", "--report", "r.txt"],
        ["verify", "model.onnx"],
    ],
)
def test_bad_usage_exits_2_with_one_line(cli, arguments):
    ran = cli(*arguments)
    assert (ran.code, len(ran.err.splitlines())) == (2, 1)


def test_a_bug_exits_70(cli, monkeypatch):
    monkeypatch.setattr("amp.pipeline.convert.open_model", lambda source: 1 / 0)
    ran = cli("convert", "model.onnx")
    assert ran.code == 70
    assert "this is a bug in amp" in ran.err


def test_debug_logs_each_decision(cli):
    assert "fp32: 'r0': deny list" in cli("convert", "model.onnx", "--deny", "Relu", "--debug").err
    assert "fp32: 'r0'" not in cli("convert", "model.onnx", "--deny", "Relu").err


def test_a_shell_can_complete_flags():
    words = {"_AMP_COMPLETE": "bash_complete", "COMP_WORDS": "amp convert --keep-f", "COMP_CWORD": "2"}
    ran = subprocess.run([sys.executable, "-m", "amp"], env=os.environ | words, capture_output=True, text=True)
    assert ran.stdout.split() == ["plain,--keep-fp32", "plain,--keep-failed"]


def test_help_does_not_import_onnx():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "amp", "--help"], capture_output=True, text=True)
    assert (ran.returncode, "convert" in ran.stdout) == (0, True)
    assert not {"onnx", "numpy", "networkx"} & {line.split()[-1] for line in ran.stderr.splitlines()}


def test_the_public_names_and_a_silent_library(capfd):
    assert sorted(amp.__all__) == [
        *("AmpError", "InputError", "Report", "Result", "VerificationError", "__version__"),
        *("convert", "emulate", "inspect", "load_reports", "record", "twin", "verify"),
    ]
    assert all(getattr(amp, name) for name in amp.__all__)
    amp.convert(case("cancellation"))
    assert capfd.readouterr() == ("", "")


CONFIG = """
[project]
name = "mine"

[tool.amp]
format = 1
data = "data"
deny = ["Relu"]
report = ["out/all.json"]

[[tool.amp.models]]
model = "gone.onnx"

[[tool.amp.models]]
model = "broken.onnx"
data = "x.npy"
no-tune = true

[[tool.amp.models]]
model = "model.onnx"
output = "out/good.onnx"
dtype = "bf16"
tolerance = { y = 0.05 }
min_work = 0.9
"""


def test_every_listed_model_gets_its_turn(cli, broken):
    Path("pyproject.toml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert cli("convert").code == 2
    reports = amp.load_reports("out/all.json")
    assert [report.verdict for report in reports] == ["failed", "failed", "passed"]
    assert (reports[2].dtype, reports[2].verification.outputs[0].tolerance) == ("bf16", 0.05)
    assert "Relu" not in low_ops(onnx.load("out/good.onnx"))
    onnx.save(mlp(), "gone.onnx")
    assert cli("convert").code == 1
    assert cli("convert", "--tune").code == 0


def test_flags_beat_the_configuration(cli):
    Path("pyproject.toml").write_text(CONFIG)
    report = json.loads(
        cli("convert", "model.onnx", "--dtype", "fp16", "--allow", "Relu", "--json", "--report=r.md").out
    )
    assert Path("r.md").exists() and Path("out/all.json").exists()
    assert (report["dtype"], report["fp32_nodes"], report["gates"][0]["name"]) == ("fp16", [], "min-work")


def test_paths_are_relative_to_the_configuration(cli):
    Path("ci").mkdir()
    Path("ci/amp.toml").write_text('models = ["../model.onnx"]\ndata = "../data"\nstrict = true')
    assert cli("convert", "--config", "ci/amp.toml").code == 0
    assert Path("model.fp16.onnx").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tolerence = 1", "did you mean 'tolerance'"),
        ('dtype = "fp8"', "invalid choice"),
        ('strict = "yes"', "must be true or false"),
        ('dtype = ["fp16"]', "takes one value"),
        ("format = 9", "format 9 is unknown"),
        ('[[models]]\ndtype = "bf16"', "needs model"),
        ('models = ["model.onnx", "other.onnx"]\noutput = "one.onnx"', "written twice"),
        ("[tool.other]", "no [tool.amp] table"),
    ],
)
def test_mistakes_in_the_configuration_are_named(cli, text, message):
    Path("amp.toml").write_text(text)
    ran = cli("convert", "--config", "amp.toml")
    assert ran.code == 2
    assert message in ran.err


def test_a_second_data_adds_to_the_first(cli):
    first, second = ["data/0.npz", "data/1.npz"], ["data", "data/2.npz"]
    ran = cli("convert", "model.onnx", "--json", *(f"--data={path}" for path in first))
    assert json.loads(ran.out)["verification"]["samples"] == 2
    Path("amp.toml").write_text(f"data = {first}\neval-data = {second}")
    assert json.loads(cli("convert", "model.onnx", "--json", "--config=amp.toml").out)["verification"]["samples"] == 5
