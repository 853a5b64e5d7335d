"""Seeded random graphs over 4x4 tensors, with subgraphs, sequences, shared weights and Casts of their own."""

import itertools
import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

UNARY = ["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Sin", "Softmax", "Transpose", "Identity", "Erf"]
BINARY = ["MatMul", "MatMul", "Gemm", "Add", "Sub", "Mul", "Max"]
LISTED = sorted({*UNARY, *BINARY, "If", "Loop", "SequenceAt", "SequenceConstruct", "Reshape", "Shape", "Cast"})


def tensor(name, elem_type=TensorProto.FLOAT, shape=(4, 4)):
    return helper.make_tensor_value_info(name, elem_type, shape)


class Maker:
    def __init__(self, seed, own_casts):
        self.random, self.counter, self.own_casts = random.Random(seed), itertools.count(), own_casts

    def name(self):
        return f"v{next(self.counter)}"

    def weight(self, name):
        """Eighths, which are exact in both 16-bit formats."""
        values = [self.random.randint(-8, 8) / 8 for _ in range(16)]
        return numpy_helper.from_array(np.array(values, np.float32).reshape(4, 4), name)

    def graph(self, visible, size, depth):
        """Nodes, initializers, and the values that the nodes made."""
        nodes, stored, made = [], [self.weight(self.name()) for _ in range(2)], []
        visible = [*visible, *(weight.name for weight in stored)]

        def add(op, inputs, **attributes):
            nodes.append(helper.make_node(op, inputs, [self.name()], **attributes))
            return nodes[-1].output[0]

        def pick():
            return self.random.choice(made[-2:] if made and self.random.random() < 0.5 else visible + made)

        for _ in range(size):
            kind = self.random.choice(
                ["unary"] * 4 + ["binary"] * 6 + ["constant", "sequence", "shape", "cast", "flow"]
            )
            if kind == "binary":
                made.append(add(self.random.choice(BINARY), [pick(), pick()]))
            elif kind == "constant":
                visible.append(add("Constant", [], value=self.weight("")))
                made.append(add("Add", [pick(), visible[-1]]))
            elif kind == "sequence":
                made.append(
                    add("SequenceAt", [add("SequenceConstruct", [pick(), pick()]), add("Constant", [], value_int=1)])
                )
            elif kind == "shape":
                made.append(add("Reshape", [pick(), add("Shape", [pick()])]))
            elif kind == "cast":
                between = self.random.choice([TensorProto.FLOAT, TensorProto.DOUBLE, *self.own_casts])
                cast = add("Cast", [pick()], to=between)
                made.append(add("Cast", [cast], to=TensorProto.FLOAT))
            elif kind == "flow" and depth < 2:
                made += self.control_flow(nodes, add, pick, visible + made, depth)
            else:
                made.append(add(self.random.choice(UNARY), [pick()]))
        return nodes, stored, made

    def control_flow(self, nodes, add, pick, visible, depth):
        if self.random.random() < 0.5:
            branches = {}
            for branch in ("then_branch", "else_branch"):
                inner, stored, made = self.graph(visible, 3, depth + 1)
                branches[branch] = helper.make_graph(inner, self.name(), [], [tensor(made[-1])], stored)
            return [add("If", ["switch"], **branches)]
        step, going, still, state = (self.name() for _ in range(4))
        inner, stored, made = self.graph([*visible, state, state], 3, depth + 1)
        inner += [helper.make_node("Identity", [going], [still]), helper.make_node("Tanh", [made[-1]], [self.name()])]
        inputs = [tensor(step, TensorProto.INT64, ()), tensor(going, TensorProto.BOOL, ()), tensor(state)]
        outputs = [tensor(still, TensorProto.BOOL, ()), tensor(inner[-1].output[0])]
        body = helper.make_graph(inner, self.name(), inputs, outputs, stored)
        return [add("Loop", [add("Constant", [], value_int=2), "", pick()], body=body)]


def random_case(seed, own_casts=()):
    """A model, options for converting it, and samples that take both branches."""
    maker = Maker(seed, own_casts)
    choices = maker.random
    nodes, stored, made = maker.graph(["x", "z"], choices.randint(3, 14), 0)
    names = dict.fromkeys([made[-1], *choices.sample([*made, "x", stored[0].name], 2)])
    inputs = [tensor("x"), tensor("z"), tensor("switch", TensorProto.BOOL, ())]
    if choices.random() < 0.2:
        inputs.append(tensor(stored[1].name))
    graph = helper.make_graph(nodes, "random", inputs, [tensor(name) for name in names], stored)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    if choices.random() < 0.5:
        model = onnx.shape_inference.infer_shapes(model)
    moved = choices.sample(LISTED, 6)
    options = {
        "dtype": choices.choice(["fp16", "bf16"]),
        "level": choices.choice(["conservative", "balanced", "balanced", "aggressive"]),
        "allow": moved[:2],
        "deny": moved[2:4],
        "fallback": moved[4:],
        "io": {name: choices.choice(["keep", "keep", "low"]) for name in ("x", *names)},
    }
    values = np.random.default_rng(seed).uniform(-1, 1, (2, 2, 4, 4)).astype(np.float32)
    return model, options, [{"x": x, "z": z, "switch": np.array(k == 0)} for k, (x, z) in enumerate(values)]


FUNCTION_OPS = {
    9: "Elu Selu Softplus Softsign Shrink HardSigmoid LeakyRelu LogSoftmax LpNormalization Hardmax Sign Dropout",
    12: "Celu ThresholdedRelu",
    14: "HardSwish Trilu",
    18: "Mish",
    20: "Gelu",
}
"""Unary ops by their first opset here. ONNX defines most by a function body."""
REDUCTIONS = ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "ReduceMean", "ReduceSum", "ReduceMax"]


class WideMaker(Maker):
    """Adds ops with a function body, sparse weights, and the patterns that amp fuses."""

    def __init__(self, seed, opset):
        super().__init__(seed, (TensorProto.FLOAT16, TensorProto.BFLOAT16))
        self.opset, self.sparse = opset, []

    def graph(self, visible, size, depth):
        nodes, stored, made = super().graph(visible, (size + 1) // 2, depth)

        def add(op, *inputs, **attributes):
            nodes.append(helper.make_node(op, inputs, [self.name()], **attributes))
            return nodes[-1].output[0]

        def constant(value, dtype=np.float32):
            return add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

        def pick():
            return self.random.choice(made[-2:] if self.random.random() < 0.7 else [*visible, *made])

        pieces = [self.function_op, self.reduction, self.norm] * 4 + [self.attention, self.gelu] * 2 + [self.sparse_use]
        for _ in range(size // 2):
            made.append(self.random.choice(pieces)(add, constant, pick))
        return nodes, stored, made

    def function_op(self, add, constant, pick):
        ops = " ".join(names for since, names in FUNCTION_OPS.items() if since <= self.opset)
        return add(self.random.choice(ops.split()), pick())

    def reduced(self, add, constant, op, data):
        if self.opset >= 18 or op == "ReduceSum":
            return add(op, data, constant([-1], np.int64))
        return add(op, data, axes=[-1])

    def reduction(self, add, constant, pick):
        return add("Add", pick(), self.reduced(add, constant, self.random.choice(REDUCTIONS), pick()))

    def norm(self, add, constant, pick):
        data, kind = pick(), self.random.choice(["spelled out", "of images", "layer"])
        if kind == "layer" and self.opset >= 17:
            return add("LayerNormalization", data, constant([1, 2, 1, 2]))
        if kind == "of images":
            images = add(
                "MeanVarianceNormalization", add("Reshape", data, constant([2, 2, 2, 2], np.int64)), axes=[0, 2, 3]
            )
            return add("Reshape", images, constant([4, 4], np.int64))
        centred = add("Sub", data, self.reduced(add, constant, "ReduceMean", data))
        variance = self.reduced(add, constant, "ReduceMean", add("Pow", centred, constant(2)))
        return add(
            "Mul", add("Div", centred, add("Sqrt", add("Add", variance, constant(1e-5)))), constant([1, 2, 1, 2])
        )

    def attention(self, add, constant, pick):
        scores = add("Mul", add("MatMul", pick(), add("Transpose", pick())), constant(0.5))
        mask = constant(np.triu(np.full((4, 4), self.random.choice([-1e4, -3e38, -np.inf])), 1))
        return add("MatMul", add("Softmax", add("Add", scores, mask)), pick())

    def gelu(self, add, constant, pick):
        data = pick()
        gate = add("Add", add("Erf", add("Div", data, constant(2**0.5))), constant(1))
        return add("Mul", add("Mul", data, gate), constant(0.5))

    def sparse_use(self, add, constant, pick):
        if not self.sparse or self.random.random() < 0.5:
            values = numpy_helper.from_array(np.array([1, -0.5, 0.25], np.float32), self.name())
            self.sparse.append(helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([0, 5, 14])), [4, 4]))
        return add(self.random.choice(["MatMul", "Add", "Mul"]), pick(), self.sparse[-1].values.name)


def wide_case(seed):
    """A model at some opset, and options for converting it at any level."""
    maker = WideMaker(seed, opset=13 + seed % 12)
    choices = maker.random
    nodes, stored, made = maker.graph(["x", "z"], choices.randint(4, 14), 0)
    inputs = [tensor("x"), tensor("z"), tensor("switch", TensorProto.BOOL, ())]
    outputs = [tensor(name) for name in dict.fromkeys([made[-1], choices.choice(made)])]
    graph = helper.make_graph(nodes, "random", inputs, outputs, stored, sparse_initializer=maker.sparse)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", maker.opset)])
    options = {
        "dtype": choices.choice(["fp16", "bf16"]),
        "target": choices.choice(["onnx", "onnx", "cuda", "tensorrt"]),
        "io": choices.choice(["keep", "keep", "low"]),
        "low_weights": choices.random() < 0.3,
    }
    return model, options
