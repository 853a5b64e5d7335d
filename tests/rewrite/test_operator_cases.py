"""ONNX's own operator cases, each converted with its ops on the allow list."""

import os
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from graphs import low_ops
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import amp
from amp.graph.types import tensor_type_of
from amp.model import walk

ALL_CASES = bool(os.environ.get("AMP_ALL_OPERATOR_CASES"))
"""CI sets it. Otherwise the first case of each op will do."""


def loadable_cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = collect_testcases(None)
    chosen, ops = [], set()
    for case in cases:
        op = case.model.graph.node[0].op_type if len(case.model.graph.node) == 1 else "several"
        if (ALL_CASES or op not in ops) and has_fp32(case.model) and loads(case.model):
            chosen.append(case)
            ops.add(op)
    return chosen


def has_fp32(model):
    tensors = (tensor_type_of(value.type) for value in (*model.graph.input, *model.graph.output))
    return any(tensor is not None and tensor.elem_type == TensorProto.FLOAT for tensor in tensors)


def loads(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception:
        return False
    return True


def feeds_of(case):
    """The case's own inputs, less the NaNs and infinities with which an original cannot be judged."""
    values = [numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in case.data_sets[0][0]]
    for index, value in enumerate(values):
        if isinstance(value, np.ndarray) and "float" in value.dtype.name:
            values[index] = np.where(np.isfinite(value.astype(np.float64)), value, np.ones_like(value))
    return dict(zip((value.name for value in case.model.graph.input), values, strict=True))


def outcome(case, dtype):
    """Fails if the converted case is invalid, does not load, or is wrong; else says how far it got."""
    options = {"dtype": dtype, "allow": sorted({walk.op_name(node) for node in walk.nodes(case.model.graph)})}
    model = amp.convert(case.model, verify=False, **options).model
    assert passes_checker(model) or not passes_checker(case.model), case.name
    assert loads(model if dtype == "fp16" else amp.twin(model)), case.name
    try:
        report = amp.verify(case.model, model, data=feeds_of(case), steps=0)  # other tests feed state back
    except amp.InputError as error:
        assert "the original" in str(error), case.name
        return "original does not run"
    if report.verdict != "failed":
        return "16-bit and right" if low_ops(model) else "fp32 and right"
    # Some cases leave 16 bits' range or digits on purpose. Then the samples must lead to a right result.
    assert not report.verification.faults, case.name
    try:
        amp.convert(case.model, data=feeds_of(case), steps=0, **options)
    except amp.VerificationError as error:
        assert "only with nothing left in 16 bits" in str(error), case.name
    return "needs fp32"


def test_every_case_stays_valid_loadable_and_right():
    """One test for both formats, since each process that runs one must collect the cases, which takes seconds."""
    cases = loadable_cases()
    assert len(cases) > (400 if ALL_CASES else 100)
    for dtype in ("fp16", "bf16"):
        outcomes = Counter(outcome(case, dtype) for case in cases)
        assert outcomes["16-bit and right"] > 0.75 * len(cases), outcomes
        assert outcomes["needs fp32"] + outcomes["original does not run"] < 0.05 * len(cases), outcomes


def passes_checker(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True
