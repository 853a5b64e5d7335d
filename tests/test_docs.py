"""The manual's commands and snippets are run, and its links and flags exist."""

import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import ROOT, model, ops, samples
from transformers_in_text import assert_same_results, run_passes

import amp
from amp.prepare import fusing
from amp.settings import OPTIONS

PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted((ROOT / "docs").glob("*.md"))]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def execute(language, code):
    command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
    ran = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """A model with the manual's input and output, and samples for it."""
    monkeypatch.chdir(tmp_path)
    weight = np.random.default_rng(0).standard_normal((256, 10))
    graph = model("logits = MatMul(x, v)", "(float[8,256] x) => (float[8,10] logits)", v=weight)
    onnx.save(graph, "model.onnx")
    Path("samples").mkdir()
    for index, sample in enumerate(samples(graph)):
        np.savez(f"samples/{index}.npz", **sample)


@pytest.mark.skipif(not os.environ.get("AMP_TEST_NETWORK"), reason="fetches 90 MB; set AMP_TEST_NETWORK=1")
def test_the_first_command_prints_what_the_readme_shows(cli):
    (_, command), (_, shown), *_ = blocks("README.md", "sh", "text")
    shutil.copytree(ROOT / "examples", "examples")
    ran = cli(*command.split()[1:])
    figure = r"\d+\.\d+"  # the last digits differ between processors
    assert re.sub(figure, "", ran.out) == re.sub(figure, "", shown)
    found, expected = ([float(each) for each in re.findall(figure, text)] for text in (ran.out, shown))
    assert found == pytest.approx(expected, rel=0.25)


def test_recording_and_gating_as_shown(exported):
    shutil.rmtree("samples")
    os.renames("model.onnx", "model/model.onnx")
    Path("app.py").write_text(
        "import sys, numpy, onnxruntime\n"
        "for batch in numpy.random.default_rng(0).standard_normal((4, 8, 256), 'float32'):\n"
        "    onnxruntime.InferenceSession(f'{sys.argv[1]}/model.onnx').run(None, {'x': batch})"
    )
    for page in ("docs/samples.md", "docs/ci.md"):
        execute(*blocks(page, "sh")[0])
    for name in ("model.fp16/model.onnx", "plans/model.json", "junit.xml"):
        assert Path(name).stat().st_size


def test_the_api_page(exported, capsys):
    for _, code in blocks("docs/api.md", "python"):
        exec(code, {})
    assert "passed=True" in capsys.readouterr().out


def test_the_lists_and_the_target_shown(exported):
    for name, (_, code) in zip(("lists", "target"), blocks("docs/lists-and-targets.md", "toml"), strict=True):
        Path(f"{name}.toml").write_text(code)
    report = amp.convert("model.onnx", data="samples", lists="lists.toml", target="target.toml").report
    assert (report.verdict, report.target) == ("passed", "npu")


def test_the_configuration_and_the_gitlab_job_shown(exported):
    import yaml

    execute("sh", yaml.safe_load(blocks("docs/ci.md", "yaml")[1][1])["convert"]["script"][1])
    Path("amp.toml").write_text(blocks("docs/ci.md", "toml")[0][1])
    for name in ("encoder", "decoder"):
        shutil.copy("model.onnx", f"{name}.onnx")
    execute("sh", "amp convert")
    assert Path("build/junit.xml").read_text().count("<testsuite ") == 2


def test_the_fusion_shown_in_the_architecture(monkeypatch, caplog):
    fusion = {}
    exec(blocks("ARCHITECTURE.md", "python")[-2][1], fusion)
    monkeypatch.setattr(fusing, "_FINDERS", (fusion["find"],))
    body = "p = MatMul(x, w) e = Exp(p) a = Add(e, one) s = Log(a) t = Tanh(s) y = Mul(t, p)"
    graph = model(body, opset=18, one=1.0)
    with caplog.at_level(logging.DEBUG, "amp"):
        assert "Mish" not in ops(run_passes(graph).view.model.proto)
    assert "activation 'y' stays as it is: onnx has no op for it" in caplog.messages
    prepared = run_passes(graph, kernels={"fp16": ("Mish",)})
    assert ops(prepared.view.model.proto) == ["MatMul", "Mish"]
    assert_same_results(graph, prepared, samples(graph)[0])


def test_the_backend_shown_in_the_architecture_needs_one_file_and_a_target(exported):
    shutil.copytree(ROOT / "amp", "copy/amp")
    shutil.copytree(ROOT / "lists", "copy/lists")
    Path("copy/amp/runtime/backends/reference.py").write_text(blocks("ARCHITECTURE.md", "python")[-1][1])
    Path("copy/lists/targets/reference.toml").write_text('builder = "reference"')
    command = "convert ../model.onnx --data ../samples --target reference --provider reference --report r.json"
    subprocess.run([sys.executable, "-m", "amp", *command.split()], cwd="copy", check=True)
    [report] = amp.load_reports("copy/r.json")
    assert (report.verdict, report.verification.provider.name) == ("passed", "onnx's reference evaluator")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]  # as on GitHub
        assert not anchor or anchor in anchors, (path, anchor)
    of_benchmarks = {"autocast-python", "genai-python", "large", "decoder", "tokens", "results", "convert-only"}
    others = {"config", "help", *of_benchmarks}
    text = "\n".join(line for line in text.splitlines() if "trtexec" not in line)
    flags = {name.replace("_", "-") for name in OPTIONS} | others
    assert {flag.removeprefix("no-") for flag in re.findall(r"(?<![\w-])--([a-z][a-z0-9-]+)(?!\w)", text)} <= flags
