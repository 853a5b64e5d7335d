"""Writes a made-up model of any size, and samples: synthetic.py FOLDER KIND NODES WIDTH SAMPLES"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

folder, kind = Path(sys.argv[1]), sys.argv[2]
count, width, sample_count = map(int, sys.argv[3:6])
random = np.random.default_rng(0)
(folder / "data").mkdir(parents=True)
graph = onnx.GraphProto(name=kind)

with (folder / "weights").open("wb") as file:

    def matmul(source):
        """Weights go straight to the data file, so that a model may be larger than memory."""
        values = random.standard_normal((width, width), np.float32) * np.float32(0.1 / width**0.5)
        weight = graph.initializer.add(name=f"w{len(graph.node)}", data_type=TensorProto.FLOAT, dims=values.shape)
        weight.data_location = TensorProto.EXTERNAL
        for key, value in {"location": "weights", "offset": file.tell(), "length": values.nbytes}.items():
            weight.external_data.add(key=key, value=str(value))
        file.write(values.tobytes())
        return node("MatMul", source, weight.name)

    def node(op, *inputs):
        name = f"t{len(graph.node)}"
        return graph.node.add(op_type=op, name=name, input=inputs, output=[name]).output[0]

    last = "x"
    if kind == "chain":  # one long run of fallback ops: the hardest case for recursion and for the cut
        last = matmul(last)
        while len(graph.node) < count - 1:
            last = node("Relu", last)
        last = matmul(last)
    while len(graph.node) < count:
        last = node("Add", last, node("Tanh", node("Neg", matmul(last))))

graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", width]))
graph.output.append(helper.make_tensor_value_info(last, TensorProto.FLOAT, ["rows", width]))
model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
(folder / "model.onnx").write_bytes(model.SerializeToString())
for index in range(sample_count):
    np.save(folder / "data" / f"{index}.npy", random.standard_normal((64, width), np.float32))
