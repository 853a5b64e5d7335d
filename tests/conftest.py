import os
from collections import namedtuple
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, samples

from amp.cli import main

Ran = namedtuple("Ran", "code out err")


def _forbid_skipping(report):
    """In CI only missing hardware excuses a test, with a reason that begins "hardware:"."""
    if os.environ.get("AMP_CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith("hardware:"):
            report.outcome, report.longrepr = "failed", f"CI may not skip this: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skipping((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skipping((yield))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with a sound model.onnx and its samples in data/."""
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")
    Path("data").mkdir()
    for index, sample in enumerate(samples(mlp())):
        np.savez(f"data/{index}.npz", **sample)
    return tmp_path


@pytest.fixture
def cli(folder, capfd):
    def run(*arguments):
        capfd.readouterr()
        return Ran(main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run
