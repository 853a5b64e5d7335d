"""One conversion by another tool, at its defaults, with fp32 inputs and outputs: peers.py TOOL MODEL OUT [CALIB]"""

import sys
from pathlib import Path

import onnx

tool, source, output = sys.argv[1:4]
if tool == "onnxruntime":
    from onnxruntime.transformers.onnx_model import OnnxModel

    wrapped = OnnxModel(onnx.load(source))
    wrapped.convert_float_to_float16(keep_io_types=True)
    wrapped.topological_sort()
    converted = wrapped.model
elif tool == "onnxruntime-bare":  # no symbolic shape inference, and the nodes are left unsorted
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted = convert_float_to_float16(onnx.load(source), keep_io_types=True)
elif tool == "onnxconverter-common":
    from onnxconverter_common.float16 import convert_float_to_float16

    converted = convert_float_to_float16(onnx.load(source), keep_io_types=True)
else:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    converted = convert_to_mixed_precision(source, keep_io_types=True, calibration_data=str(Path(sys.argv[4])))
onnx.save(converted, output)
