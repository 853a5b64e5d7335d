from collections import namedtuple
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, samples

from amp.cli import main

Ran = namedtuple("Ran", "code out err")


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
