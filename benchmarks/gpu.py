"""Latency and real error on a GPU: fp32, amp and its peers, in one run.

Needs onnxruntime-gpu, and onnxscript for that peer. Each model is timed on its first sample in eval/, and on that
sample repeated to a large batch, with inputs and outputs on the device. The tools take turns.

A model with a cache decodes from a prompt instead. The cache stays on the device and grows by a token a step, since
some kernels are built anew for each length. Its time is the mean of those steps, and every tool is fed the tokens that
fp32 chose. No tool gets one buffer for its past and its present, which onnxruntime-genai's own runtime would use.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from measure import AMP, header, row, timed, zoo_models

PEERS = Path(__file__).with_name("peers.py")
CPU = "CPUExecutionProvider"
GENAI = "onnxruntime-genai"
WARM_UP = 5
RIGHT = {"fp16": 0.02, "bf16": 0.08}  # amp's default tolerances
AMP_RUNS = {"amp": [], "amp --opset 23": ["--opset", "23"], "amp bf16": ["--dtype", "bf16"]}
WITH_A_MASK = {"amp --padding right": ["--padding", "right"]}
WITH_A_CACHE = {
    "amp --io": ["--io", "past*=low"],
    "amp --io --padding none": ["--io", "past*=low", "--padding", "none"],
}
CHECKPOINTS = {"smollm2-cache": "HuggingFaceTB/SmolLM2-135M-Instruct"}  # what zoo.py exported


def kept(folder, tool):
    """Where a tool's result goes, and whether it has yet to be made. A tool that fails leaves an empty folder."""
    place = folder / re.sub(r"\W+", "-", tool)
    is_new = not place.exists()
    place.mkdir(parents=True, exist_ok=True)
    return place / "model.onnx", is_new


def conversions(model, calib, folder, arguments, amp_runs):
    """Each tool's result; None where it gave none."""
    pythons = dict.fromkeys(("onnxruntime", "onnxruntime-optimiser", "onnxscript"), sys.executable)
    if arguments.autocast_python or (folder / "AutoCast").exists():
        pythons["AutoCast"] = arguments.autocast_python
    results = {"fp32": model}
    for tool in [*amp_runs, *pythons]:
        output, is_new = kept(folder, tool)
        if tool in amp_runs:
            command = [*AMP, "convert", model, "-o", output, "--data", calib, "--target", "cuda", *amp_runs[tool]]
        else:
            command = [pythons[tool], PEERS, tool, model, output, calib]
        if is_new:
            timed(command, arguments.limit)
        results[tool] = output if output.exists() else None
    return results


def built_by_genai(checkpoint, folder, arguments):
    """The builder writes its own graph from the checkpoint, and reads no ONNX model."""
    output, is_new = kept(folder, GENAI)
    if is_new:
        builder = [arguments.genai_python, "-m", "onnxruntime_genai.models.builder"]
        source = ["-i" if Path(checkpoint).is_dir() else "-m", checkpoint]
        with tempfile.TemporaryDirectory() as cache:
            options = ["-o", output.parent, "-c", cache, "-p", "fp16", "-e", "cuda"]
            timed([*builder, *source, *options, "--extra_options", "hf_token=false"], arguments.limit)
    return output if output.exists() else None


def repeated(sample, batch):
    """An input of one axis, such as a time step, serves the whole batch."""
    times = max(1, batch // len(next(iter(sample.values()))))
    return {name: np.concatenate([value] * times) if value.ndim > 1 else value for name, value in sample.items()}


def stretched(sample, length):
    """A text with its tokens repeated in place, so that its padding stays on the right."""
    if "input_ids" not in sample:
        return sample
    return {name: value[:, np.arange(length) * value.shape[1] // length] for name, value in sample.items()}


def relative_error(expected, actual):
    """In L2; inf for a wrong shape or a NaN."""
    if expected.shape != actual.shape or not np.isfinite(actual).all():
        return np.inf
    return float(np.linalg.norm(actual - expected.astype(np.float64)) / np.linalg.norm(expected.astype(np.float64)))


class Contender:
    """One model, with its inputs and outputs bound on the device."""

    def __init__(self, path, provider, options=()):
        providers = [(provider, dict(option.split("=") for option in options))]
        self.session = onnxruntime.InferenceSession(path, providers=providers, enable_fallback=False)
        if provider not in self.session.get_providers():
            sys.exit(f"{provider} did not load, so there is nothing to time")
        self.device, self.times, self.errors = "cpu" if provider == CPU else "cuda", [], []

    def bind(self, sample):
        """Its values are arrays, or on the device already."""
        self.binding = self.session.io_binding()
        for given in self.session.get_inputs():
            value = sample[given.name]
            if isinstance(value, np.ndarray):
                value = value.astype(np.float16) if given.type == "tensor(float16)" else value
                value = onnxruntime.OrtValue.ortvalue_from_numpy(value, self.device)
            self.binding.bind_ortvalue_input(given.name, value)
        for result in self.session.get_outputs():
            self.binding.bind_output(result.name, self.device)

    def run(self):
        self.binding.synchronize_inputs()
        start = time.perf_counter()
        self.session.run_with_iobinding(self.binding)
        self.binding.synchronize_outputs()
        self.times.append(time.perf_counter() - start)

    def outputs(self):
        names = [result.name for result in self.session.get_outputs()]
        return dict(zip(names, self.binding.get_outputs(), strict=True))


class Repeating:
    """The same inputs each time."""

    average = staticmethod(statistics.median)

    def __init__(self, model, sample, arguments):
        self.sample, self.steps = sample, WARM_UP + arguments.runs
        self.expected = onnxruntime.InferenceSession(model, providers=[CPU]).run(None, sample)

    def take_step(self, contender, step):
        if step == 0:
            contender.bind(self.sample)
        contender.run()
        if step == self.steps - 1:
            pairs = zip(self.expected, contender.binding.copy_outputs_to_cpu(), strict=True)
            contender.errors += [relative_error(*pair) for pair in pairs]


class Decoding:
    """The prompt, and then a token at a time. The error is that of the logits."""

    average = staticmethod(statistics.mean)

    def __init__(self, model, prompt, arguments):
        self.steps, self.feeds, self.expected = WARM_UP + arguments.tokens, [], []
        original, feed = Contender(model, CPU), prompt
        for step in range(self.steps):
            self.feeds.append(feed)
            logits = self._logits(original, step)
            mask = np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
            places = mask.sum(axis=1, keepdims=True) - 1
            feed = {"input_ids": logits.argmax(-1), "attention_mask": mask, "position_ids": places}
            self.expected.append(logits)

    def take_step(self, contender, step):
        contender.errors.append(relative_error(self.expected[step], self._logits(contender, step)))

    def _logits(self, contender, step):
        made = contender.outputs() if step else {}
        cache = {name.replace("present", "past_key_values"): value for name, value in made.items()}
        contender.bind({**cache, **self.feeds[step]})
        contender.run()
        return contender.outputs()["logits"].numpy()[:, -1:].copy()


def race(title, results, course, shape, arguments):
    contenders, failures = {}, {tool: "no result" for tool, path in results.items() if path is None}
    for step in range(course.steps):
        for tool in [tool for tool in results if tool not in failures]:
            try:
                if step == 0:
                    contenders[tool] = Contender(results[tool], arguments.provider, arguments.provider_option)
                course.take_step(contenders[tool], step)
            except Exception as error:  # onnxruntime's errors share no other base
                print(f"{title}, {tool}: {error}", file=sys.stderr)
                failures[tool] = "does not run"
    ran = {tool: contender for tool, contender in contenders.items() if tool not in failures}
    took = {tool: 1000 * course.average(contender.times[WARM_UP:]) for tool, contender in ran.items()}
    right = {tool for tool in ran if max(ran[tool].errors) <= RIGHT["bf16" if "bf16" in tool else "fp16"]}
    to_beat = min((took[tool] for tool in right if not tool.startswith("amp")), default=np.nan)
    for tool in results:
        if tool in failures:
            row(title, shape, tool, None, None, None, failures[tool])
        else:
            verdict = "right" if tool in right else "wrong"
            row(title, shape, tool, took[tool], took[tool] / to_beat, max(ran[tool].errors), verdict)


def first_sample(folder):
    """With a cache, the first whose cache is empty: a prompt."""
    for path in sorted(folder.glob("*.npz")):
        sample = dict(np.load(path))
        if not any(value.size for name, value in sample.items() if name.startswith("past")):
            return sample
    sys.exit(f"{folder} holds no sample, or none with an empty cache")


def benchmark(title, model, calib, sample, checkpoint, arguments):
    has_cache = any(name.startswith("past") for name in sample)
    more_runs = WITH_A_CACHE if has_cache else WITH_A_MASK if "attention_mask" in sample else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.results or scratch) / title
        results = conversions(model, calib, folder, arguments, AMP_RUNS | more_runs)
        if (checkpoint and arguments.genai_python) or (folder / GENAI).exists():
            results[GENAI] = built_by_genai(checkpoint, folder, arguments)
        if arguments.convert_only:
            return
        large = repeated(sample if has_cache else stretched(sample, arguments.length), arguments.batch)
        for feed in (sample, large):
            shape = "x".join(map(str, next(iter(feed.values())).shape))
            try:
                course = (Decoding if has_cache else Repeating)(model, feed, arguments)
            except Exception:  # such as a model whose batch is fixed
                row(title, shape, "fp32", None, None, None, "does not run")
            else:
                race(title, results, course, shape, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", help="the folder that zoo.py built")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--decoder", nargs=2, type=Path, metavar=("MODEL", "SAMPLES"), help="a model with a cache")
    parser.add_argument("--checkpoint", help="the folder, or the name on the Hub, that --decoder was exported from")
    parser.add_argument("--genai-python", help="the Python of a venv that has onnxruntime-genai, torch, transformers")
    parser.add_argument("--autocast-python", help="the Python of a venv that has nvidia-modelopt")
    parser.add_argument("--provider", default="CUDAExecutionProvider")
    parser.add_argument("--provider-option", action="append", default=[], metavar="KEY=VALUE", help="for every tool")
    parser.add_argument("--batch", type=int, default=64, help="the large batch")
    parser.add_argument("--length", type=int, default=128, help="the tokens of a text in the large batch")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=128, help="the steps that a model with a cache is timed on")
    parser.add_argument("--limit", type=int, default=600, help="seconds for one conversion")
    parser.add_argument("--results", help="a folder that keeps the converted models, for a later run to reuse")
    parser.add_argument("--convert-only", action="store_true", help="fill --results, which needs no GPU")
    arguments = parser.parse_args()
    if arguments.provider != CPU and not arguments.convert_only:
        if arguments.provider not in onnxruntime.get_available_providers():
            sys.exit(f"this onnxruntime has no {arguments.provider}; install onnxruntime-gpu")
        onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(4)
    header("model", "input", "tool", "ms", "against the fastest right peer", "error", "result")
    for folder in zoo_models(arguments.zoo, arguments.names):
        sample, checkpoint = first_sample(folder / "eval"), CHECKPOINTS.get(folder.name)
        benchmark(folder.name, folder / "model.onnx", folder / "calib", sample, checkpoint, arguments)
    if arguments.decoder:
        model, recorded = arguments.decoder
        benchmark("decoder", model, recorded, first_sample(recorded), arguments.checkpoint, arguments)


if __name__ == "__main__":
    main()
