"""One conversion by another tool, at its defaults, with fp32 inputs and outputs: peers.py TOOL MODEL OUT [CALIB]"""

import sys
from pathlib import Path

import onnx

tool, source, output = sys.argv[1:4]
if tool == "onnxruntime":
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted = convert_float_to_float16(onnx.load(source), keep_io_types=True)
elif tool == "onnxconverter-common":
    from onnxconverter_common.float16 import convert_float_to_float16

    converted = convert_float_to_float16(onnx.load(source), keep_io_types=True)
else:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    converted = convert_to_mixed_precision(source, keep_io_types=True, calibration_data=str(Path(sys.argv[4])))
onnx.save(converted, output)
