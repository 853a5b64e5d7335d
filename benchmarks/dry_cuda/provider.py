"""What one run of a model asks of a card, on onnxruntime's real CUDA provider and with no GPU.

    python3 -m venv gpu && gpu/bin/pip install onnxruntime-gpu nvidia-cuda-runtime nvidia-cuda-crt
    benchmarks/dry_cuda/build gpu/bin/python libs
    export DRY_CUDA_PYTHON=$PWD/gpu/bin/python DRY_CUDA_LIBS=$PWD/libs
    python benchmarks/dry_cuda/provider.py MODEL SAMPLE.npz [SM ...]

The placement of nodes, the checks of inputs, the choice of kernels and their launch sizes are the provider's own.
No kernel computes anything, so there are no results and no times, and a shape that depends on data means nothing.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import amp


@dataclass
class Run:
    kernels: dict = field(default_factory=dict)
    """How often each kernel was launched, by its mangled name."""
    copies: dict = field(default_factory=dict)
    attention: dict = field(default_factory=dict)
    """How many attention ops got each kernel, as the provider names them. MATH is the unfused one."""
    memcpy_nodes: int = 0
    """With any, a CUDA graph cannot capture the run."""
    throws: str = ""

    @property
    def launches(self):
        return sum(self.kernels.values())


class Card:
    """A worker process that takes the card for one of this compute capability: 86 is 8.6."""

    def __init__(self, sm):
        self.sm, self._worker = sm, None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._worker:
            self._worker.communicate()
        self._worker = None

    def run(self, model, feeds, **options):
        """`model` is a ModelProto with its weights, and `options` are the provider's."""
        model, conditions = _with_conditions_as_inputs(model, feeds)
        with tempfile.TemporaryDirectory() as folder:
            job = {"model": f"{folder}/model.onnx", "feeds": f"{folder}/feeds.npz", "options": options}
            onnx.save(model, job["model"])
            np.savez(job["feeds"], **feeds, **conditions)
            worker = self._started()
            print(json.dumps(job), file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
        if not answer:
            self.__exit__()
            return Run(throws=f"the worker ended with {worker.returncode}")
        return Run(**json.loads(answer))

    def _started(self):
        if not self._worker:
            command = [os.environ["DRY_CUDA_PYTHON"], Path(__file__).with_name("worker.py")]
            env = {**os.environ, "LD_LIBRARY_PATH": os.environ["DRY_CUDA_LIBS"], "DRY_CUDA_SM": str(self.sm)}
            self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        return self._worker


def _with_conditions_as_inputs(model, feeds):
    """The card computes nothing, so the CPU works out each If's condition, and the run is given it.

    The nodes that compute a condition still run, and it is still copied to the host, so that they are counted.
    """
    given = {value.name for value in model.graph.input} | {tensor.name for tensor in model.graph.initializer}
    names = sorted({node.input[0] for node in model.graph.node if node.op_type == "If"} - given)
    if not names:
        return model, {}
    values = dict(zip(names, _computed_on_cpu(model, names, feeds), strict=True))
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph, conditions = model.graph, {}
    for index, name in enumerate(names):
        # It is given as the size of an input, since the host has all sizes, and needs no copy.
        conditions[f"dry_input_{index}"] = np.zeros(int(values[name].item()), np.float32)
        graph.input.append(onnx.helper.make_tensor_value_info(f"dry_input_{index}", onnx.TensorProto.FLOAT, [None]))
        graph.node.insert(0, onnx.helper.make_node("Size", [f"dry_input_{index}"], [f"dry_size_{index}"]))
        graph.node.insert(1, onnx.helper.make_node("Cast", [f"dry_size_{index}"], [f"dry_given_{index}"], to=9))
        for node in graph.node:
            if node.op_type == "If" and node.input[0] == name:
                node.input[0] = f"dry_given_{index}"
        graph.node.append(onnx.helper.make_node("Identity", [name], [f"dry_condition_{index}"]))
        graph.output.append(onnx.helper.make_tensor_value_info(f"dry_condition_{index}", onnx.TensorProto.BOOL, None))
    return model, conditions


def _computed_on_cpu(model, names, feeds):

    twin = amp.twin(model, target="onnx")  # it runs what the CPU has no 16-bit kernel for
    twin.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, None) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    session = onnxruntime.InferenceSession(twin.SerializeToString(), options, providers=["CPUExecutionProvider"])
    low = {value.name for value in session.get_inputs() if value.type == "tensor(float16)"}
    given = {value.name: feeds[value.name] for value in session.get_inputs()}
    return session.run(names, given | {name: given[name].astype(np.float16) for name in low})


def by_short_name(kernels):
    plain = subprocess.run(["c++filt", "-p", *kernels], capture_output=True, text=True, check=True).stdout.splitlines()
    counts = Counter()
    for name, count in zip(plain, kernels.values(), strict=True):
        counts[re.sub(r"<.*", "", name).split("::")[-1]] += count
    return dict(counts.most_common())


if __name__ == "__main__":
    path, sample, *cards = sys.argv[1:]
    for sm in cards or ["86"]:
        with Card(int(sm)) as card:
            run = card.run(onnx.load(path), dict(np.load(sample)))
        kernels = by_short_name(run.kernels) if run.kernels else {}
        print(json.dumps({"sm": int(sm), "launches": run.launches, **vars(run), "kernels": kernels}))
