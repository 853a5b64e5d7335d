import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

ACTION_FILE = Path(__file__).parents[1] / "action.yml"
ACTION = yaml.safe_load(ACTION_FILE.read_text(encoding="utf-8"))
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}

STAND_IN = """#!/usr/bin/env bash
printf '%s\\n' "$@" > arguments
if [[ -n $REPORT ]]; then echo "$REPORT" > "${2#--report=}"; fi
exit "$STATUS"
"""


@pytest.fixture
def convert(tmp_path):
    """Runs the convert step as a runner does, against a stand-in for amp."""
    amp = tmp_path / "stand-in amp"
    amp.write_text(STAND_IN)
    amp.chmod(0o755)
    (tmp_path / "step.sh").write_text(STEPS["convert"]["run"])
    (tmp_path / "runner temp").mkdir()
    summary, arguments = tmp_path / "job summary", tmp_path / "arguments"
    summary.write_text("earlier step\n")
    arguments.touch()

    def run(inputs, status=0, report="the report"):
        context = {f"inputs.{k}": inputs.get(k, spec.get("default", "")) for k, spec in ACTION["inputs"].items()}
        context["steps.install.outputs.amp"] = str(amp)
        env = {name: context[value.strip("${ }")] for name, value in STEPS["convert"]["env"].items()}
        env |= {"RUNNER_TEMP": str(tmp_path / "runner temp"), "GITHUB_STEP_SUMMARY": str(summary)}
        env = os.environ | env | {"STATUS": str(status), "REPORT": report}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "step.sh"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return SimpleNamespace(
            status=done.returncode,
            stderr=done.stderr,
            arguments=arguments.read_text().splitlines(),
            summary=summary.read_text(),
        )

    return run


def test_actionlint_accepts_the_action_and_a_workflow_that_uses_it(tmp_path):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on PATH")
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github/workflows").mkdir(parents=True)
    shutil.copy(ACTION_FILE, tmp_path)
    using = [{"uses": "./", "with": dict.fromkeys(ACTION["inputs"], "x")}]
    # actionlint does not look inside a composite action's steps, so they also run as a job.
    workflow = {
        "on": {"workflow_call": {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}},
        "jobs": {
            "using": {"runs-on": "ubuntu-latest", "steps": using},
            "inside": {"runs-on": "ubuntu-latest", "steps": list(STEPS.values())},
        },
    }
    (tmp_path / ".github/workflows/convert.yml").write_text(yaml.safe_dump(workflow))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_no_expression_is_pasted_into_a_script():
    assert not [name for name, step in STEPS.items() if "${{" in step.get("run", "")]


def test_by_default_the_configured_models_are_converted_strictly(convert):
    command, report, *others = convert({}).arguments
    assert (command, others) == ("convert", ["--strict"])
    assert re.fullmatch(r"--report=.*\.md", report)


def test_every_input_reaches_amp_as_one_untouched_argument(convert, tmp_path):
    path = 'my models/$(touch ran) `touch ran` "it\'s" * \\n;'
    options = [name for name in ACTION["inputs"] if name not in ("model", "strict", "working-directory")]
    result = convert({"model": f"-{path}", "strict": "false"} | {name: path + name for name in options})
    flags = [f"{'-o' if name == 'output' else '--' + name}={path}{name}" for name in options]
    assert result.arguments[2:] == [*flags, "--", f"-{path}"]
    assert not (tmp_path / "ran").exists()


def test_reports_are_one_a_line(convert):
    result = convert({"report": "a b.html\n\n  c.xml\n"})
    assert result.arguments[2:] == ["--report=a b.html", "--report=c.xml", "--strict"]


def test_models_and_samples_are_one_a_line(convert):
    result = convert({"model": "a.onnx\nb c.onnx\n", "data": "one\ntwo\n"})
    assert result.arguments[2:] == ["--data=one", "--data=two", "--strict", "--", "a.onnx", "b c.onnx"]


def test_amp_itself_converts_a_folder(convert, folder):
    Path("app").mkdir()
    Path("model.onnx").rename("app/model.onnx")
    Path("app/config.json").write_text("{}")
    Path("stand-in amp").write_text(f'#!/usr/bin/env bash\nexec "{sys.executable}" -m amp "$@"')
    result = convert({"model": "app", "data": "data", "output": "site", "layout": "hub"})
    assert result.status == 0, result.stderr
    assert "## passed" in result.summary
    assert Path("site/onnx/model_fp16.onnx_data").exists()


@pytest.mark.parametrize("status", [0, 1, 2, 3])
def test_the_report_is_appended_and_the_exit_code_passed_on(convert, status):
    result = convert({}, status)
    assert (result.status, result.summary) == (status, "earlier step\nthe report\n")


def test_a_run_without_a_report_does_not_show_an_earlier_one(convert):
    convert({})
    result = convert({}, status=70, report="")
    assert result.status == 70
    assert result.summary.count("the report\n") == 1
    assert "exit code 70" in result.summary


def test_a_misspelt_strict_is_refused(convert):
    result = convert({"strict": "yes"})
    assert (result.status, result.arguments) == (2, [])
    assert "true or false" in result.stderr
