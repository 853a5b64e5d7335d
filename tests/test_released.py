"""The interface and the stored formats of release 0.1.0. Add to this file; never change what it expects."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, model, samples

import amp
from amp.cli import main

# Each option with a value that suits the `folder` fixture.
LISTS = {"dtype": "fp16", "allow": ["Exp"], "deny": ["Tanh"], "fallback": ["Log"], "lists": "lists.toml"}
PRECISION = {
    "level": "balanced",
    "keep_fp32": ["m0"],
    "force_low": ["m1"],
    "io": ["x=low"],
    "low_weights": True,
    "fuse_norms": False,
    "freeze_initializers": True,
}
RUNNING = {"data": "data", "target": "cuda", "custom_ops": [], "report": ["r.json"]}
JUDGING = {
    "shape": ["x=2x64"],
    "tolerance": ["y=0.05"],
    "atol": 0.5,
    "rtol": 0.5,
    "metric": "released_scores:peak",
    "max_drop": 0.5,
    "lower_is_better": True,
    "provider": "cpu",
    "provider_option": ["use_arena=1"],
    "min_top1": "50%",
    "min_work": 0.5,
    "max_size": "1MB",
    "trace": True,
}
CONVERTING = {
    "output": "out.onnx",
    "verify": True,
    "strict": False,
    "eval_data": "data",
    "keep_failed": True,
    "tune": True,
    "max_trials": 5,
    "save_plan": "plan.json",
}
SCALING = {
    "loss_seed": "seed",
    "gradients": ["grad"],
    "loss_scale": 128,
    "scale_growth": 4,
    "growth_interval": 7,
    "scale_backoff": 0.25,
    "backoff_interval": 3,
    "fixed_scale": True,
}
OPTIONS = {
    "convert": LISTS | PRECISION | RUNNING | JUDGING | CONVERTING,
    "verify": RUNNING | JUDGING,
    "inspect": LISTS | PRECISION | RUNNING,
}
MODELS = {"convert": ["model.onnx"], "verify": ["model.onnx", "half.onnx"], "inspect": ["model.onnx"]}


@pytest.fixture
def files(folder, monkeypatch):
    Path("lists.toml").write_text('format = 1\nreplace = false\ndeny = ["Sqrt"]\n[bf16]\nallow = ["Exp"]')
    Path("released_scores.py").write_text(
        "import numpy\ndef peak(run): return run({'x': numpy.ones((1, 64))})['y'].max()"
    )
    monkeypatch.syspath_prepend(folder)
    amp.convert("model.onnx", verify=False, output="half.onnx")


def as_flags(options):
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            for item in value if isinstance(value, list) else [value]:
                yield from (f"--{name}", item)


def as_toml(options, separator):
    return "\n".join(f"{key.replace('_', separator)} = {json.dumps(value)}" for key, value in options.items())


def run_as(way, command, models, options, cli):
    """The report of one run, with the options given as keywords, flags or configuration."""
    if way == "keywords":
        getattr(amp, command)(*models, **options)
    elif way == "flags":
        assert cli(command, *models, *as_flags(options)).code == 0
    else:
        Path("amp.toml").write_text("format = 1\n" + as_toml(options, way))
        assert cli(command, *models, "--config", "amp.toml", "--report", "r.json").code == 0
    return amp.load_reports("r.json")[0]


WAYS = pytest.mark.parametrize("way", ["keywords", "flags", "-", "_"])


@WAYS
@pytest.mark.parametrize("command", OPTIONS)
def test_every_option_is_taken(cli, files, command, way):
    report = run_as(way, command, MODELS[command], OPTIONS[command], cli)
    assert (report.command, report.target) == (command, "cuda")
    if command != "verify":
        assert "--keep-fp32" in [node.rule for node in report.fp32_nodes]
    if command != "inspect":
        assert [gate.limit for gate in report.gates] == [0.5, 0.5, 1e6]
        assert (report.verification.metric.lower_is_better, report.verification.outputs[0].tolerance) == (True, 0.05)
    if command == "convert":
        assert Path("out.onnx").exists()
        assert run_as(way, command, MODELS[command], {"plan": "plan.json", "report": ["r.json"]}, cli).target == "cuda"


@WAYS
def test_every_option_of_loss_scaling_is_taken(cli, way):
    onnx.save(
        model("a = Mul(x, seed) grad = MatMul(a, w)", "(float[2,4] x, float seed) => (float[2,4] grad)"), "s.onnx"
    )
    run_as(way, "convert", ["s.onnx"], SCALING | {"output": "out.onnx", "report": ["r.json"]}, cli)
    stamp = next(entry.value for entry in onnx.load("out.onnx").metadata_props if entry.key == "amp.plan")
    assert list(json.loads(stamp)["preparation"]["loss_scaling"].values()) == [
        "seed",
        ["grad"],
        128,
        4,
        7,
        0.25,
        3,
        True,
    ]


@pytest.mark.parametrize(
    ("command", "more"),
    [("convert", ["plan", "json", *SCALING]), ("verify", ["strict", "json"]), ("inspect", ["json"]), ("lists", LISTS)],
)
def test_help_names_every_flag(command, more):
    shown = subprocess.run([sys.executable, "-m", "amp", command, "-h"], capture_output=True, text=True, check=True)
    flags = {f"--{key.replace('_', '-')}" for key in (*OPTIONS.get(command, ()), *more, "config")}
    assert flags <= set(re.findall(r"--[a-z0-9-]+", shown.stdout))
    assert "exit codes" in shown.stdout


@pytest.mark.parametrize("spelling", [["-o", "o.onnx"], ["-o=o.onnx"], ["-oo.onnx"], ["--output=o.onnx"]])
def test_spellings_of_a_flag(cli, spelling):
    assert cli("convert", "--no-verify", "--json", "--no-json", *spelling, "--", "model.onnx").out[0] != "{"
    assert Path("o.onnx").exists()


def test_exit_codes(cli):
    assert cli("convert", "model.onnx").code == 0
    assert cli("convert", "model.onnx", "--max-size", "1kB").code == 1
    assert cli("convert", "model.onnx", "--tol", "1").code == 2
    assert cli("convert", "model.onnx", "--strict").code == 3
    shown = subprocess.run([sys.executable, "-m", "amp", "--version"], capture_output=True, text=True, check=True)
    assert shown.stdout == f"amp {amp.__version__}\n"


@pytest.mark.parametrize(("raised", "code"), [(ZeroDivisionError, 70), (KeyboardInterrupt, 130)])
def test_exit_codes_of_a_bug_and_an_interrupt(folder, monkeypatch, raised, code):
    def load(*arguments, **keywords):
        raise raised

    monkeypatch.setattr(onnx, "load", load)
    assert main(["convert", "model.onnx"]) == code


def test_public_names(folder):
    names = "AmpError InputError Report Result VerificationError __version__ convert inspect load_reports twin verify"
    assert set(names.split()) <= set(amp.__all__)
    assert issubclass(amp.InputError, amp.AmpError) and issubclass(amp.VerificationError, amp.AmpError)
    stages = []
    result = amp.convert(model=mlp(), data=iter(samples(mlp())), dtype=None, progress=lambda *step: stages.append(step))
    assert isinstance(result, amp.Result) and isinstance(result.report, amp.Report)
    assert ("calibrating", 0, 4) in stages
    result.save(path="out.onnx")
    result.save_plan(path="plan.json")
    assert amp.verify(original=mlp(), converted=result.model, data=samples(mlp())[0]).verdict == "passed"
    assert isinstance(amp.twin(result.model, target="cuda"), onnx.ModelProto)

    from amp.report.json_format import load_reports

    assert load_reports is amp.load_reports


def test_keywords_take_dicts_and_single_values():
    options = {"io": {"x": "low"}, "shape": {"x": (2, 64)}, "tolerance": {"y": 0.1}, "deny": "Relu,Exp"}
    found = amp.convert(mlp(), keep_fp32="m0", **options).report.verification
    assert (found.input_shapes, found.outputs[0].tolerance) == (({"x": (2, 64)},), 0.1)
    assert amp.convert(mlp(), data=np.ones((2, 64)), tolerance=0.1).report.verdict == "passed"
