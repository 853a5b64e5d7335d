"""Runs models on onnxruntime's real CUDA provider, over the stand-ins that `build` makes. `provider.py` starts it.

Each line of the standard input is a job as JSON, and each line of the standard output is its answer.
"""

import json
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime as ort


def logged_run(session, feeds, log):
    """What the second run asks of the card. The first also prepares weights and algorithms."""
    binding = session.io_binding()
    for value in session.get_inputs():
        array = feeds[value.name].astype(np.float16) if value.type == "tensor(float16)" else feeds[value.name]
        binding.bind_ortvalue_input(value.name, ort.OrtValue.ortvalue_from_numpy(array, "cuda"))
    for value in session.get_outputs():
        binding.bind_output(value.name, "cpu" if value.name.startswith("dry_condition") else "cuda")
    session.run_with_iobinding(binding)
    os.truncate(log, 0)
    session.run_with_iobinding(binding)
    return Path(log).read_text(errors="replace")


def answer(job, log):
    options = ort.SessionOptions()
    options.log_severity_level = 2  # the provider warns of each graph to which it adds Memcpy nodes
    provider = ("CUDAExecutionProvider", job["options"])
    os.truncate(log, 0)
    session = ort.InferenceSession(job["model"], options, providers=[provider], enable_fallback=False)
    if session.get_providers()[0] != provider[0]:
        raise SystemExit("the CUDA provider did not load")
    memcpy_nodes = sum(map(int, re.findall(r"(\d+) Memcpy nodes", Path(log).read_text(errors="replace"))))
    with np.load(job["feeds"]) as feeds:
        text = logged_run(session, feeds, log)
    return {
        "kernels": Counter(re.findall(r"^launch (.*)", text, re.MULTILINE)),
        "copies": Counter(re.findall(r"^copy (.*)", text, re.MULTILINE)),
        "attention": Counter(re.findall(r"SdpaKernel=(\w+)", text)),
        "memcpy_nodes": memcpy_nodes,
    }


def main():
    # The stand-ins and the provider all write to one log, so the answers need a descriptor of their own.
    with tempfile.NamedTemporaryFile("a") as log, os.fdopen(os.dup(1), "w") as answers:
        os.environ.update(DRY_CUDA_LOG=log.name, ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO="1")
        appending = os.open(log.name, os.O_WRONLY | os.O_APPEND)
        os.dup2(appending, 1)
        os.dup2(appending, 2)
        for line in sys.stdin:
            try:
                result = answer(json.loads(line), log.name)
            except Exception as error:  # onnxruntime's errors have no base class of their own
                result = {"throws": str(error)[-600:]}
            print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main()
