"""What happens around a run is blamed neither on the model nor on amp."""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from graphs import converted, mlp

import amp
from amp.runtime import worker


def test_a_worker_that_is_killed_once_changes_nothing(monkeypatch):
    """Each request but the original's own loses its worker at the first try, in a stage of its own."""
    expected, ask, stage = converted(mlp()).report, worker.Worker.ask, [""]
    to_kill = {"verifying", "running the result"}

    def killing(self, method, *arguments, **keywords):
        if method == "run" and stage[0] in to_kill:
            to_kill.remove(stage[0])
            self._process.kill()
        return ask(self, method, *arguments, **keywords)

    monkeypatch.setattr(worker.Worker, "ask", killing)
    found = converted(mlp(), progress=lambda name, *_: stage.__setitem__(0, name)).report
    assert not to_kill
    assert (found.verdict, found.fp32_nodes, found.notes) == ("passed", expected.fp32_nodes, expected.notes)


def test_a_worker_starts_whatever_python_prints_and_has_no_telemetry(folder, monkeypatch):
    Path("sitecustomize.py").write_text(
        "import os\nprint('hello', end='')\nopen('seen', 'w').write(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    fresh = worker.Worker("a test")
    try:
        assert fresh.ask("close", doing="closing", limit=60).error is None
    finally:
        fresh.stop()
    assert Path("seen").read_text() == "1"


@pytest.fixture
def in_a_deleted_folder(folder, monkeypatch):
    Path("gone").mkdir()
    monkeypatch.chdir("gone")
    (folder / "gone").rmdir()


def test_absolute_paths_work_from_a_deleted_folder(folder, in_a_deleted_folder):
    code = f"import amp; print(amp.convert({str(folder / 'model.onnx')!r}).report.verdict)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "inconclusive\n"


@pytest.mark.parametrize(
    "arguments", [["convert", "model.onnx"], ["convert", "{}", "-o", "out.onnx"], ["record", "{}"]]
)
def test_relative_paths_from_a_deleted_folder_are_bad_input(folder, cli, in_a_deleted_folder, arguments):
    ran = cli(*(argument.format(folder / "model.onnx") for argument in arguments))
    assert (ran.code, "the working folder has been deleted" in ran.err) == (2, True), ran.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_stdout_is_named_and_the_reports_are_written(folder):
    command = [sys.executable, "-m", "amp", "convert", "model.onnx", "--no-verify", "--report", "report.json"]
    with Path("/dev/full").open("w") as full:
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr.splitlines()[-1]) == (
        2,
        "amp: error: stdout: cannot write: No space left on device",
    )
    assert amp.load_reports("report.json")[0].verdict == "unverified"


def no_space(*arguments, **keywords):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_names_the_users_path_and_no_hidden_one(cli, monkeypatch):
    Path("app").mkdir()
    Path("model.onnx").rename("app/model.onnx")
    monkeypatch.setattr(os, "fsync", no_space)
    ran = cli("convert", "app", "--no-verify", "-o", "out")
    assert (ran.code, "error: out/model.onnx: cannot write: No space left on device" in ran.err) == (2, True)


def test_an_error_of_the_system_is_no_bug_wherever_it_happens(cli, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", no_space)
    ran = cli("convert", "model.onnx", "--data", "data")
    assert (ran.code, "No space left on device" in ran.err, "bug" in ran.err) == (2, True, False)
    with pytest.raises(amp.InputError, match="No space left on device"):
        amp.convert("model.onnx", data="data")
