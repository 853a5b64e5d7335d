import os
import shutil
import subprocess
import sys

from graphs import ROOT

SKIPPING = """
import pytest
def test_package(): pytest.importorskip("absent")
@pytest.mark.skip(reason="hardware: needs a GPU")
def test_hardware(): pass
"""


def test_in_ci_a_skip_fails_unless_hardware_is_missing(tmp_path):
    for name in ("conftest.py", "graphs.py"):
        shutil.copy(ROOT / "tests" / name, tmp_path)
    (tmp_path / "test_skipping.py").write_text(SKIPPING)
    command = [sys.executable, "-m", "pytest", "-q"]
    ran = subprocess.run(command, cwd=tmp_path, env=os.environ | {"AMP_CI": "1"}, capture_output=True, text=True)
    assert "1 failed, 1 skipped" in ran.stdout
