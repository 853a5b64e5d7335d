"""Random graphs that are grown a node at a time, and onnxruntime's value for every tensor in them."""

from contextlib import suppress

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from amp.graph.assumptions import Assumed
from amp.graph.granted import assumptions
from amp.graph.shapes.equations import Equations
from amp.graph.shapes.sequences import axis_name
from amp.graph.view import View
from amp.model.load import load

END = 2**31


class Grower:
    """A node stays only if it runs on the first inputs. Every axis has the same name, which must prove nothing."""

    def __init__(self, seed, inputs):
        self.random = np.random.default_rng(seed)
        self.inputs, self.values = inputs, dict(inputs)
        self.nodes, self.constants = [], []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def value(self, kinds, ranks=range(5)):
        """An earlier value of one of numpy's kinds of type, most often a recent one."""
        names = [name for name, array in self.values.items() if array.dtype.kind in kinds and array.ndim in ranks]
        names = [name for name in names if not name.startswith("constant")]
        return self.pick(*names[-self.pick(3, 100) :]) if names else self.pick(*self.inputs)

    def size(self):
        """A vector of one element: the length of an axis of some value."""
        name = self.value("fb", range(1, 5))
        return self.add("Gather", self.add("Shape", name), [self.random.integers(self.values[name].ndim)])

    def add(self, op, *operands, outputs=1, **attributes):
        reads = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        writes = [f"t{len(self.nodes)}_{k}" for k in range(outputs)]
        domain, _, op_type = op.rpartition(".")
        node = helper.make_node(op_type, reads, writes, domain=domain, **attributes)
        feeds = {name: self.values[name] for name in reads if name}
        results = _session(_model([node], feeds, [])).run(None, feeds)
        if any(not 0 < result.size < 5000 or result.ndim > 5 for result in results):
            raise ValueError("of no use")
        self.nodes.append(node)
        self.values.update(zip(writes, results, strict=True))
        return writes[0]

    def grow(self, steps, count):
        for _ in range(count):
            with suppress(Exception):  # onnxruntime's errors have no other class in common
                self.pick(*steps)(self)
        model = _model(self.nodes, self.inputs, self.constants)
        typed = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in self.values.items()}
        for output in model.graph.output:
            output.type.tensor_type.elem_type = typed[output.name]
        return model

    def _constant(self, value):
        array, name = np.asarray(value), f"constant{len(self.constants)}"
        self.values[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(self.values[name], name))
        return name


def runs(model, samples):
    """The view, with all values of each sample that onnxruntime takes and that keeps to what is assumed."""
    view = View(load(model))
    try:
        session = _session(model)
    except Fail:  # its kernels take more than its shape inference does
        return view, []
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    found = []
    for sample in samples:
        if all(_holds(assumption, sample) for assumption in assumptions(view)):
            with suppress(Exception):
                results = zip((output.name for output in model.graph.output), session.run(None, sample), strict=True)
                found.append({**stored, **sample, **dict(results)})
    return view, found


def with_sizes(view, values, **places):
    """Equations that give each axis of the inputs its length in this run, and each position its place."""
    known = Equations([])
    for entry in view.root.graph.input:
        known.solved.update({axis_name(entry.name, axis): size for axis, size in enumerate(values[entry.name].shape)})
    known.solved.update({f"@{name}": place for name, place in places.items()})
    return known


def _holds(assumption, sample):
    if assumption.kind is Assumed.FLAGS:
        return np.isin(sample[assumption.inputs[0]], (0, 1)).all()
    first, *others = (sample[name].shape[axis] for name, axis in zip(assumption.inputs, assumption.axes, strict=True))
    return first == sum(others)


def _model(nodes, inputs, constants):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), ["n"] * array.ndim)
        for name, array in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for node in nodes for name in node.output]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "grown", declared, outputs, constants)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads, options.enable_mem_reuse = 4, 1, False
    unnamed = type(model).FromString(model.SerializeToString())
    for entry in unnamed.graph.input:  # onnxruntime believes the names
        for dim in entry.type.tensor_type.shape.dim:
            dim.Clear()
    return onnxruntime.InferenceSession(unnamed.SerializeToString(), options)
