"""The script that derives lists/targets/*.toml, on made-up registries and documents, and its results."""

import sys
import tomllib
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "lists" / "targets"))

import regenerate
from regenerate import OPEN, Kernel, Version

FP32 = frozenset({"float"})
FP16 = FP32 | {"float16"}
BF16 = FP16 | {"bfloat16"}
HISTORY = [
    Version("Cast", (1, OPEN), {"T2": BF16, "T1": BF16}),
    Version("Conv", (1, 10), {"T": FP16}),
    Version("Conv", (11, 21), {"T": FP16}),
    Version("Conv", (22, OPEN), {"T": BF16}),
]
CAST = Kernel("Cast", (1, OPEN), {"T1": BF16, "T2": BF16})


@pytest.mark.parametrize(
    ("registered", "opsets"),
    [
        ([(11, OPEN)], "11-21"),
        ([(1, 10), (11, OPEN)], "1-21"),
        ([(1, 10), (22, OPEN)], "1-10, 22+"),
        ([(1, 11), (22, OPEN)], "1+"),
    ],
)
def test_kernel_versions_become_model_opsets(registered, opsets):
    kernels = [CAST, *(Kernel("Conv", versions, {"T": FP16}) for versions in registered)]
    assert regenerate.resolve(kernels, HISTORY)["fp16"]["Conv"] == opsets


def test_a_kernel_serves_only_the_types_that_the_schema_allows():
    tables = regenerate.resolve([CAST, Kernel("Conv", (1, 22), {"T": BF16})], HISTORY)
    assert tables["bf16"]["Conv"] == "22+"


def test_a_dtype_needs_a_cast_in_both_directions():
    one_way = Kernel("Cast", (1, OPEN), {"T1": FP16, "T2": BF16})
    tables = regenerate.resolve([one_way, Kernel("Conv", (22, OPEN), {"T": BF16})], HISTORY)
    assert list(tables) == ["fp32", "fp16"]


def test_the_schema_history_ends_a_version_where_the_next_begins():
    conv = {version.opsets for version, _ in regenerate.schema_history() if version.op == "Conv"}
    assert {(1, 10), (11, 21)} <= conv


def test_kernel_doc_is_read_for_one_provider_and_two_domains():
    doc = """
## Operators implemented by Mine
|**Operator Domain:** *ai.onnx*||||
|Foo|*in* X:**T**<br><br>or<br><br>*in* Y:**T**|13+|**S** = seq(tensor(float))<br/> **T** = tensor(float)|
|||[6, 12]|**T** = tensor(float), tensor(float16)|
|||5|**T** = tensor(float)|
|**Operator Domain:** *com.microsoft*||||
|Bar|*in* X:**T**|1+|**T** = tensor(float)|
|**Operator Domain:** *com.other*||||
|Baz|*in* X:**T**|1+|**T** = tensor(float)|
## Operators implemented by Theirs
|**Operator Domain:** *ai.onnx*||||
|Qux|*in* X:**T**|1+|**T** = tensor(float)|
"""
    assert list(regenerate.parse_kernel_doc(doc, "Mine")) == [
        Kernel("Foo", (13, OPEN), {"S": FP32, "T": FP32}),
        Kernel("Foo", (6, 12), {"T": FP16}),
        Kernel("Foo", (5, 5), {"T": FP32}),
        Kernel("com.microsoft.Bar", (1, OPEN), {"T": FP32}),
    ]


def test_tensorrt_doc_is_clipped_to_its_opsets_and_the_schemas():
    doc = """TensorRT 1.2 supports everything from opset 9 to opset 22.
| Cast | Y | FP32, BF16
| Conv | Y | FP32, BF16 | not FP16 |
| Relu | N |
"""
    tables, release = regenerate.parse_tensorrt_doc(doc, HISTORY)
    assert release == "1.2"
    assert tables == {"fp32": {"Cast": "9-22", "Conv": "9-22"}, "bf16": {"Cast": "9-22", "Conv": "22"}}


def test_tensorrt_doc_can_be_extended_to_a_later_opset():
    doc = "TensorRT 1.2 supports everything from opset 9 to opset 21.\n| Cast | Y | BF16\n| Conv | Y | BF16\n"
    tables, _ = regenerate.parse_tensorrt_doc(doc, HISTORY, last_opset=23)
    assert tables == {"bf16": {"Cast": "9-23", "Conv": "22-23"}}


def test_only_fp16_registrations_are_read_from_source():
    source = """
class TYPED_KERNEL_CLASS_NAME(cpu, kOnnxDomain, 1, MLFloat16, OnlyDeclared);
Status RegisterFp16Kernels(Registry& registry) {
  table = {
    VERSIONED_TYPED_KERNEL_CLASS_NAME(cpu, kOnnxDomain, 11, 21,
                                      MLFloat16, Conv),
    // TYPED_KERNEL_CLASS_NAME(cpu, kOnnxDomain, 1, MLFloat16, CommentedOut),
    TYPED_KERNEL_CLASS_NAME(cpu, kOtherDomain, 1, MLFloat16, Conv),
    TYPED_KERNEL_CLASS_NAME(cpu, kOnnxDomain, 1, float, Conv),
  };
}
Status RegisterOtherKernels(Registry& registry) {
  TYPED_KERNEL_CLASS_NAME(cpu, kOnnxDomain, 1, MLFloat16, Other);
}
Status RegisterFp16MoreKernels(Registry& registry) {
  TYPED_KERNEL_CLASS_NAME(cpu, kMSDomain, 1, MLFloat16, Bar);
}
"""
    history = [*HISTORY, Version("com.microsoft.Bar", (1, OPEN), {"U": BF16})]
    assert list(regenerate.parse_fp16_registrations(source, history)) == [
        Kernel("Conv", (11, 21), {"T": {"float16"}}),
        Kernel("com.microsoft.Bar", (1, OPEN), {"U": {"float16"}}),
    ]


def test_a_source_file_without_registrations_is_refused(tmp_path):
    (tmp_path / "wrong.cc").write_text("int main() {}")
    with pytest.raises(SystemExit, match="registers no fp16 kernels"):
        list(regenerate.read_arm([tmp_path / "wrong.cc"], HISTORY))


def test_a_rendered_table_reads_back():
    tables = {"fp16": {"Conv": "1-21", "com.microsoft.BiasGelu": "1+"}}
    target = tomllib.loads(
        regenerate.render(Path(regenerate.__file__).with_name("cuda.toml").read_text(), "a test", tables)
    )
    assert target["kernels"] == tables
    assert target["arithmetic"] == {"accumulate": "fp32", "flush_subnormals": False, "tf32": True}


def shipped(name):
    return tomllib.loads(Path(regenerate.__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "dtype", "op", "opsets"),
    [
        ("tensorrt", "fp16", "MatMul", "9-25"),
        ("tensorrt", "fp16", "Attention", "23-25"),
        ("tensorrt", "fp16", "Swish", "24-25"),
        ("tensorrt", "fp32", "DequantizeLinear", "10-25"),
        ("tensorrt", "fp16", "STFT", None),
        ("tensorrt", "bf16", "Conv", "22-25"),
        ("tensorrt", "bf16", "GridSample", None),
        ("arm", "fp16", "MatMul", "1+"),
        ("arm", "fp16", "Conv", "11+"),
        ("arm", "fp16", "Add", "14+"),
        ("arm", "fp16", "Gelu", "20+"),
        ("arm", "fp16", "com.microsoft.FusedConv", "1+"),
        ("arm", "fp16", "Softmax", None),
        ("arm", "fp16", "ConvTranspose", None),
        ("cpu", "fp16", "MatMul", None),
        ("cpu", "fp16", "Conv", None),
    ],
)
def test_shipped_tables_hold_known_kernels(name, dtype, op, opsets):
    assert shipped(name)["kernels"][dtype].get(op) == opsets


def test_arm_adds_only_fp16_kernels_to_cpu():
    arm, cpu = shipped("arm")["kernels"], shipped("cpu")["kernels"]
    assert arm["fp16"].keys() > cpu["fp16"].keys()
    assert (arm["fp32"], arm["bf16"]) == (cpu["fp32"], cpu["bf16"])


def test_arm_sums_in_fp16_and_admits_that_it_was_not_run():
    arm = shipped("arm")
    assert arm["arithmetic"]["accumulate"] == "16-bit"
    assert arm["store_weights"]
    assert "not run" in arm["source"]
