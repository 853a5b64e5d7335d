"""The script that derives lists/targets/*.toml, on made-up registries and documents."""

import sys
import tomllib
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "lists" / "targets"))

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


def test_a_rendered_table_reads_back():
    tables = {"fp16": {"Conv": "1-21", "com.microsoft.BiasGelu": "1+"}}
    target = tomllib.loads(regenerate.render("cuda", "a test", tables))
    assert target["kernels"] == tables
    assert target["arithmetic"] == {"accumulate": "fp32", "flush_subnormals": False, "tf32": True}
