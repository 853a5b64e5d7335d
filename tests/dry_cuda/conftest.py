"""onnxruntime's real CUDA provider, with no GPU. benchmarks/dry_cuda/provider.py says how to set it up."""

import os
import runpy
from contextlib import ExitStack

import pytest
from graphs import ROOT


@pytest.fixture(scope="session")
def cards():
    """By compute capability."""
    if "DRY_CUDA_LIBS" not in os.environ:
        pytest.skip("needs the stand-ins for CUDA's libraries")
    card = runpy.run_path(str(ROOT / "benchmarks" / "dry_cuda" / "provider.py"))["Card"]
    with ExitStack() as stack:
        yield {sm: stack.enter_context(card(sm)) for sm in (75, 86, 90)}
