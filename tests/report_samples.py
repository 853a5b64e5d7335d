"""Reports for the tests of every rendering."""

import math
import random
from dataclasses import replace
from functools import cache

from amp.graph.work.census import Census, OpCount
from amp.report.report import Gate, NodeReason, Report, TensorRange
from amp.verification.findings import (
    MetricCheck,
    OutputCheck,
    ProviderRun,
    StateCheck,
    StatePair,
    TensorError,
    Tuning,
    Verification,
)

HOSTILE_NAMES = [
    "</script><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\"><!--",
    "a|b\\|c `code` ``more`` **bold** _it_ ~~gone~~ [link](page) &amp; ]]> {{ 7*7 }}",
    "@someone #12 GH-3 :smile: $x$ www.example.invalid https://example.invalid a@example.invalid",
    "[bold red]loud[/] [/unopened] \x1b[31mred\x1b]0;title\x07\x9b",
    "::error::one\n::error::two\r## three ##[error]four ##vso[task.complete]",
    "\x00\x08\ufffe\udc80\u202e\u2028 重み",
    "1. item",
    "---",
]

LOGITS = OutputCheck("logits", True, 0.0031, 0.02, 0.042, 0.999995, 1.0, 0, 3, None)
CHECKED = Verification(
    "emulated fp16 storage, fp32 accumulation",
    8,
    "given",
    ({"ids": (1, 16), "mask": (1, 16)}, {"ids": (4, 128), "mask": (4, 128)}),
    outputs=(LOGITS,),
    blind_spots=("rounding inside a kernel; try --provider on the real device",),
)
PASSED = Report(
    "convert",
    "encoder.onnx",
    "fp16",
    "cuda",
    "passed",
    output="encoder.fp16.onnx",
    level="balanced",
    original_size=90_400_000,
    census=Census(
        45_300_000, 0.984, True, 14, (OpCount("Add", 60, 14), OpCount("MatMul", 47, 1), OpCount("Pow", 0, 2))
    ),
    verification=CHECKED,
    fp32_nodes=(
        NodeReason("/norm.0/Pow", "Pow", "deny list", "Pow is on the deny list"),
        NodeReason("/ffn/MatMul", "MatMul", "overflow", "output reaches 9.1e4, fp16 ends at 65504"),
        NodeReason("/norm.1/Pow", "Pow", "deny list", "Pow is on the deny list"),
    ),
    ranges=(TensorRange("embedded", "Add", 6.5, True), TensorRange("hidden", "MatMul", 91000.0, False)),
)
INCONCLUSIVE = replace(
    PASSED,
    verdict="inconclusive",
    verification=replace(CHECKED, data="made up", doubts=("the inputs were made up",)),
)
UNVERIFIED = replace(PASSED, verdict="unverified", verification=None)
INSPECTED = replace(UNVERIFIED, command="inspect", output=None, original_size=None)
BAD_INPUT = Report("convert", "gone.onnx", "fp16", "cuda", "failed", problems=("gone.onnx: no such file",))


def failed(name="state"):
    """A report with every field filled, and `name` wherever text from a model can stand."""
    node = NodeReason(name, name, "overflow", f"{name} overflows")
    verification = replace(
        CHECKED,
        input_shapes=({name: (1, 16), "step": ()},),
        outputs=(LOGITS, OutputCheck(name, False, math.inf, None, math.inf, None, None, 5, 0, "has new NaN")),
        faults=(f"{name} is refused by the checker",),
        doubts=(f"no sample ran {name}",),
        state=StateCheck(
            pairs=(StatePair(name, name, found=True),),
            steps=20,
            wanted_steps=32,
            grows=True,
            outputs=(replace(LOGITS, name=name, kind="logits", worst_part=f"the piece {name}"),),
            tokens=20,
            agreeing_tokens=19,
            first_changed_step=7,
        ),
        first_bad_tensor=f"the graphs first part at {name}",
        depth=(TensorError("embedded", "Add", 0.0), TensorError(name, name, math.inf)),
        metric=MetricCheck("accuracy", 0.91, 0.72, 0.01, False, False),
        provider=ProviderRun("CUDAExecutionProvider", 12.5, 7.25, (name,)),
    )
    return replace(
        PASSED,
        model=f"{name}.onnx",
        output=f"{name}.fp16.onnx",
        verdict="failed",
        problems=verification.problems,
        census=replace(PASSED.census, ops=(*PASSED.census.ops, OpCount(name, 0, 1))),
        verification=verification,
        tuning=Tuning(12, 3, 1.0),
        gates=(Gate("min-top1", 0.99, None, False), Gate("max-size", 50e6, 45.3e6, True)),
        fp32_nodes=(node, *PASSED.fp32_nodes),
        rescaled_nodes=(node,),
        ranges=(*PASSED.ranges, TensorRange(name, name, 2e5, True)),
        notes=(f"{name} was saturated",),
        assumes=(f"{name} is padded on the right",),
        kernels=(f"{name} gets the fused kernel",),
        no_gain=f"{name} is all in fp32",
        advice=(f"--keep-fp32 {name}",),
    )


@cache
def large(nodes=20_000):
    """Every list is long, and no two nodes share a reason."""
    draw = random.Random(0).lognormvariate
    names = [f"/model/layers.{index // 50}/block/node_{index}" for index in range(nodes)]
    outputs = [replace(LOGITS, name=f"hidden.{index}", error=index / 1e4) for index in range(100)]
    depth = [TensorError(name, "Add", 1e-4 * (1 + i / 200) * draw(0, 0.4)) for i, name in enumerate(names)]
    return replace(
        PASSED,
        verification=replace(CHECKED, outputs=tuple(outputs), depth=tuple(depth)),
        fp32_nodes=tuple(
            NodeReason(name, "Mul", f"rule {i % 7}", f"output reaches {70000 + i}") for i, name in enumerate(names)
        ),
        ranges=tuple(TensorRange(name, "Mul", (top := draw(3, 3)), top < 2e4) for name in names),
    )
