"""A model whose MatMul overflows fp16, converted so that the MatMul still runs in fp16. Needs no network."""

import numpy as np
import onnx

import amp

model = onnx.parser.parse_model("""
<ir_version: 9, opset_import: ["": 18]>
small (float[batch, 64] x) => (float[batch, 64] y) {
    [project] wide = MatMul(x, large)
    [normalise] tame = LayerNormalization(wide, gamma)
    [classify] y = MatMul(tame, head)
}
""")
random = np.random.default_rng(0)
for name, values in {
    "large": 5000 * random.standard_normal((64, 64)),
    "gamma": np.ones(64),
    "head": random.standard_normal((64, 64)) / 8,
}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
samples = [{"x": random.standard_normal((8, 64))} for _ in range(4)]

blind = amp.verify(model, amp.convert(model, verify=False).model, data=samples)
print(f"converted without samples: {blind.verdict}; {blind.verification.first_bad_tensor}")

report = amp.convert(model, data=samples).report
print(f"converted with samples: {report.verdict}; error {report.verification.outputs[0].error:.2g}")
print(f"work in 16 bits: {report.census.work_share:.0%}")
for node in (*report.rescaled_nodes, *report.fp32_nodes):
    print(f"  {node.name} ({node.rule}): {node.reason}")
