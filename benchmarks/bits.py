"""Size, error and time of quantised files, beside onnxruntime's quantisers and NNCF: bits.py ZOO [NAME ...]

Every file runs on the CPU provider, and is judged here, without amp, on the held-out inputs.
NNCF needs `pip install nncf`.
"""

import contextlib
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from measure import header, report, row

LOOSE = ("--bits", 4, "--tolerance", 1, "--max-size")
WAYS = {
    "minilm": [("--bits", 8), (*LOOSE, 0.23), (*LOOSE, 0.18), (*LOOSE, 0.17, "--target", "cuda")],
    "smollm2-135m": [(*LOOSE, 0.29), (*LOOSE, 0.2)],
    "smollm2-cache": [(*LOOSE, 0.2)],
    "resnet50": [("--bits", 8)],
    "whisper-tiny-encoder": [("--bits", 8)],
}


def part(folder, name):
    return folder / f"{name}-text" if (folder / f"{name}-text").is_dir() else folder / name


def session(path, threads=0):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options)


def first_outputs(path, samples):
    """On real tokens alone, where a mask says which those are."""
    model = session(path)
    for sample in samples:
        output = model.run([model.get_outputs()[0].name], sample)[0]
        mask = sample.get("attention_mask")
        yield output if mask is None or output.ndim != 3 else output[mask[:, -output.shape[1] :] == 1]


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64))


def error(wanted, path, samples, is_language_model):
    """The mean KL divergence over all tokens, or the relative L2 error of the worst sample."""
    pairs = zip(wanted, first_outputs(path, samples), strict=True)
    if not is_language_model:
        return max(float(np.linalg.norm(got - want) / np.linalg.norm(want)) for want, got in pairs)
    logs = ((log_softmax(want), log_softmax(got)) for want, got in pairs)
    return f"KL {np.concatenate([(np.exp(want) * (want - got)).sum(-1) for want, got in logs]).mean():.2g}"


def time_share(original, path, sample):
    """On one thread, the best of runs that take turns."""
    models, best, end = [session(original, 1), session(path, 1)], [np.inf, np.inf], time.process_time() + 4
    while time.process_time() < end:
        for index, model in enumerate(models):
            start = time.process_time()
            model.run(None, sample)
            best[index] = min(best[index], time.process_time() - start)
    return best[1] / best[0]


def processor_seconds():
    """Of this process and its children, summed over all cores."""
    return sum(os.times()[:4])


def size(path):
    model = onnx.load(path, load_external_data=False)
    names = {entry.value for each in model.graph.initializer for entry in each.external_data if entry.key == "location"}
    return sum(file.stat().st_size for file in (path, *map(path.with_name, names)))


def nbits(bits):
    def quantise(original, output):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(onnx.load(original), bits, block_size=32, is_symmetric=True, accuracy_level=4)
        quantiser.process()
        onnx.save(quantiser.model.model, output)

    return quantise


def dynamic(original, output):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(original, output, per_channel=True, weight_type=QuantType.QUInt8)


def with_nncf(mode, **options):
    def quantise(original, output):
        os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
        import nncf

        nncf.set_log_level(logging.ERROR)
        model = onnx.version_converter.convert_version(onnx.load(original), 21)  # which its formats need
        model.ir_version = max(model.ir_version, 10)
        with contextlib.redirect_stdout(sys.stderr):
            compressed = nncf.compress_weights(model, mode=nncf.CompressWeightsMode[mode], **options)
        onnx.save(compressed, output)

    return quantise


PEERS = {
    8: {"onnxruntime, dynamic int8": dynamic, "onnxruntime, 8 bits": nbits(8), "NNCF, 8 bits": with_nncf("INT8_ASYM")},
    4: {"onnxruntime, 4 bits": nbits(4), "NNCF, 4 bits": with_nncf("INT4_SYM", group_size=32)},
}


def measure(folder, scratch):
    original, output = folder / "model.onnx", scratch / "out.onnx"
    samples = [dict(np.load(path)) for path in sorted(part(folder, "eval").glob("*.npz"))]
    wanted, timed = list(first_outputs(original, samples)), dict(np.load(folder / "eval" / "1.npz"))

    def figures():
        measured = error(wanted, output, samples, folder.name.startswith("smollm2"))
        return f"{size(output) / size(original):.3f}", measured, time_share(original, output, timed)

    data = ("--data", part(folder, "calib"), "--eval-data", part(folder, "eval"), "--target", "cpu")
    for flags in WAYS[folder.name]:
        start = processor_seconds()
        verdict = report("convert", original, *data, *flags, "-o", output, "--keep-failed")["verdict"]
        seconds = round(processor_seconds() - start)
        row(folder.name, f"amp {' '.join(map(str, flags))}: {verdict}", *figures(), seconds)
    for bits in sorted({flags[1] for flags in WAYS[folder.name]} | {8}, reverse=True):
        for name, quantise in PEERS[bits].items():
            start = processor_seconds()
            try:
                quantise(original, output)
                seconds = round(processor_seconds() - start)
                row(folder.name, name, *figures(), seconds)
            except Exception as failure:  # a peer may raise anything
                row(folder.name, name, f"fails: {str(failure)[:80]}", "", "", "")
            output.unlink(missing_ok=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    header("model", "tool", "size", "error", "time, of fp32's", "processor seconds to convert")
    for name in sys.argv[2:] or WAYS:
        with tempfile.TemporaryDirectory() as temporary:
            measure(Path(sys.argv[1], name), Path(temporary))
