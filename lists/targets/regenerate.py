"""Rebuild a target table from its runtime's kernel registry, source or documentation.

Every source is read into a list of `Kernel`s. Those are matched against each version of each
operator's schema, as onnxruntime matches them, which gives ranges of the model's opset.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state as registry
from probe import PROVIDER, Schema, has_webgpu_kernel, signature

DTYPES = {"fp32": "float", "fp16": "float16", "bf16": "bfloat16"}
DOMAINS = {"": "", "ai.onnx": "", "com.microsoft": "com.microsoft."}  # domain -> prefix of its ops
SOURCE_DOMAINS = {"kOnnxDomain": "", "kMSDomain": "com.microsoft."}  # the same, as the C++ spells them
OPEN = 2**31 - 1  # how onnxruntime spells the end of "11+"
NEWEST = onnx.defs.onnx_opset_version()

Span = tuple[int, int]  # first and last opset
Tables = dict[str, dict[str, str]]  # dtype -> op -> opset ranges


@dataclass(frozen=True)
class Kernel:
    op: str
    versions: Span
    types: Mapping[str, frozenset[str]]  # type variable or parameter -> element types


@dataclass(frozen=True)
class Version:
    """One version of an operator's schema."""

    op: str
    opsets: Span  # the model opsets that select it
    floats: Mapping[str, frozenset[str]]  # as `signature` returns it


def element_types(text: str) -> frozenset[str]:
    """The element types named in text such as "tensor(float), seq(tensor(int64))"."""
    return frozenset(re.findall(r"tensor\((\w+)\)", text))


def schema_history() -> Iterator[tuple[Version, Schema]]:
    """Every version of every operator that the installed onnxruntime knows."""
    schemas = [s for s in registry.get_all_operator_schema() if s.domain in DOMAINS]
    # onnx may know of versions that are newer than the runtime. They too end a range.
    starts = defaultdict(set)
    for schema in [*schemas, *onnx.defs.get_all_schemas_with_history()]:
        starts[schema.domain, schema.name].add(schema.since_version)
    for schema in schemas:
        first = schema.since_version
        last = min((v - 1 for v in starts[schema.domain, schema.name] if v > first), default=OPEN)
        floats = {name: element_types(" ".join(types)) for name, types in signature(schema).items()}
        if floats and not schema.deprecated:
            yield Version(DOMAINS[schema.domain] + schema.name, (first, last), floats), schema


def serves(kernel: Kernel, version: Version, element: str) -> bool:
    """Whether onnxruntime would run this version of the op, in this element type, on this kernel."""
    first, last = kernel.versions
    # "11+" promises nothing about versions of the op that came after the kernel was written.
    if not first <= version.opsets[0] <= (first if last == OPEN else last):
        return False
    constrained = [name for name in version.floats if name in kernel.types]
    deciding = constrained if version.op in ("Cast", "CastLike") else constrained[:1]
    return allows(version, element) and all(element in kernel.types[name] for name in deciding)


def allows(version: Version, element: str) -> bool:
    return element in next(iter(version.floats.values()))


def format_spans(spans: Iterable[Span]) -> str:
    merged: list[Span] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            first, end = merged.pop()
            last = max(last, end)
        merged.append((first, last))
    return ", ".join(f"{a}+" if b == OPEN else str(a) if a == b else f"{a}-{b}" for a, b in merged)


def tabulate(support: Iterable[tuple[str, str, Span]]) -> Tables:
    """Group (dtype, op, opsets). A dtype that Cast cannot reach gets no table."""
    spans: dict[str, dict[str, list[Span]]] = {dtype: defaultdict(list) for dtype in DTYPES}
    for dtype, op, span in support:
        spans[dtype][op].append(span)
    return {dtype: {op: format_spans(ops[op]) for op in sorted(ops)} for dtype, ops in spans.items() if "Cast" in ops}


def resolve(kernels: Iterable[Kernel], history: Iterable[Version]) -> Tables:
    # onnxruntime turns a Constant into an initializer, so it needs no kernel.
    by_op = defaultdict(list, Constant=[Kernel("Constant", (1, OPEN - 1), {})])
    for kernel in kernels:
        by_op[kernel.op].append(kernel)
    return tabulate(
        (dtype, version.op, version.opsets)
        for version in history
        for dtype, element in DTYPES.items()
        if any(serves(kernel, version, element) for kernel in by_op[version.op])
    )


def read_registry(provider: str) -> Iterator[Kernel]:
    for kernel in registry.get_all_opkernel_def():
        if kernel.provider == provider and kernel.domain in DOMAINS:
            types = {name: element_types(" ".join(t)) for name, t in kernel.type_constraints.items()}
            yield Kernel(DOMAINS[kernel.domain] + kernel.op_name, kernel.version_range, types)


def parse_fp16_registrations(text: str, history: list[Version]) -> Iterator[Kernel]:
    """Read the kernels that the RegisterFp16...Kernels functions of a C++ source file add on ARM64."""
    code = re.sub(r"//.*", "", text)
    for body in re.findall(r"^Status RegisterFp16\w*Kernels\([^)]*\) \{(.*?)^\}", code, re.MULTILINE | re.DOTALL):
        for arguments in re.findall(r"TYPED_KERNEL_CLASS_NAME\(([^)]*)\)", body):
            _provider, domain, *versions, element, name = (word.strip() for word in arguments.split(","))
            if domain in SOURCE_DOMAINS and element == "MLFloat16":
                op = SOURCE_DOMAINS[domain] + name
                last = int(versions[1]) if len(versions) == 2 else OPEN
                # A registration does not name its type variables, so take them from the schema.
                variables = [variable for version in history if version.op == op for variable in version.floats]
                yield Kernel(op, (int(versions[0]), last), dict.fromkeys(variables, frozenset({"float16"})))


def read_arm(sources: Iterable[Path], history: list[Version]) -> Iterator[Kernel]:
    """The kernels that every CPU has, and those that the source files add on ARM64."""
    yield from read_registry("CPUExecutionProvider")
    for path in sources:
        added = list(parse_fp16_registrations(path.read_text(encoding="utf-8"), history))
        if not added:
            raise SystemExit(f"{path} registers no fp16 kernels.")
        yield from added


def probe_webgpu() -> Iterator[Kernel]:
    for version, schema in schema_history():
        first, last = version.opsets
        # The provider refuses a model older than opset 7, but not an older op in a newer model.
        opset = first if schema.domain else min(max(first, 7), last)
        found = {e for e in DTYPES.values() if allows(version, e) and has_webgpu_kernel(schema, opset, e)}
        yield Kernel(version.op, version.opsets, dict.fromkeys(version.floats, frozenset(found)))


def parse_kernel_doc(text: str, provider: str) -> Iterator[Kernel]:
    """Read one provider's section of onnxruntime's docs/OperatorKernels.md."""
    section = text.partition(f"## Operators implemented by {provider}")[2].partition("\n## ")[0]
    domain = op = ""
    for line in section.splitlines():
        if heading := re.search(r"Operator Domain:\*\* \*([\w.]+)\*", line):
            domain = heading[1]
        elif domain in DOMAINS and (row := re.fullmatch(r"\|(\w*)\|.*\|([\d\[][\d, \]+]*)\|(.*)\|", line)):
            op = row[1] or op
            numbers = [int(number) for number in re.findall(r"\d+", row[2])]
            types = {name: element_types(t) for name, t in re.findall(r"\*\*(\w+)\*\* = ([^<]*)", row[3])}
            yield Kernel(DOMAINS[domain] + op, (numbers[0], OPEN if "+" in row[2] else numbers[-1]), types)


def parse_tensorrt_doc(text: str, history: Iterable[Version], last_opset: int | None = None) -> tuple[Tables, str]:
    """Read onnx-tensorrt's docs/operators.md into tables and the TensorRT release.

    `last_opset` replaces the end of the range of opsets that the document names.
    """
    header = re.search(r"TensorRT ([\d.]+) supports .*? opset (\d+) to opset (\d+)", text)
    if not header:
        raise SystemExit("The document names no TensorRT release and opset range.")
    oldest, newest = int(header[2]), last_opset or int(header[3])
    rows = dict(re.findall(r"^\| *(\w+) *\| *Y[^|]*\|([^|\n]*)", text, re.MULTILINE))
    if "DequantizeLinear" in rows:  # its row names the types that it reads, and it gives what QuantizeLinear takes
        rows["DequantizeLinear"] = rows.get("QuantizeLinear", "")
    tables = tabulate(
        (dtype, version.op, (max(version.opsets[0], oldest), min(version.opsets[1], newest)))
        for version in history
        if version.opsets[0] <= newest and version.opsets[1] >= oldest
        for dtype, element in DTYPES.items()
        if dtype.upper() in rows.get(version.op, "") and allows(version, element)
    )
    return tables, header[1]


def render(earlier: str, source: str, tables: Tables) -> str:
    """The text of a target with new kernel tables. What stands before them is written by hand, and kept."""
    head = earlier.partition("\n[kernels.")[0].rstrip()
    lines = [re.sub(r"(?m)^source = .*", lambda _: f'source = "{source}"', head)]
    for dtype, ops in tables.items():
        lines += ["", f"[kernels.{dtype}]"]
        lines += [f'"{op}" = "{spans}"' if "." in op else f'{op} = "{spans}"' for op, spans in ops.items()]
    return "\n".join(lines) + "\n"


def opsets_in(spans: str) -> set[int]:
    ends = [re.findall(r"\d+|\+", span) for span in spans.split(",") if span]
    return {n for end in ends for n in range(int(end[0]), 1 + (NEWEST if end[-1] == "+" else int(end[-1])))}


def render_added(releases: Mapping[str, Tables]) -> str:
    """For each 16-bit kernel that the oldest of these releases lacks, the one since which it has been there."""
    names = sorted(releases, key=lambda name: [int(part) for part in name.split(".")])
    lines = []
    for dtype in ("fp16", "bf16"):
        lines += ["", f"[added.{dtype}]"]
        for op, spans in releases[names[-1]][dtype].items():
            steady, added = opsets_in(spans), {}
            for earlier, name in reversed(list(pairwise(names))):
                if new := steady - opsets_in(releases[earlier].get(dtype, {}).get(op, "")):
                    added[name] = format_spans((opset, OPEN if opset == NEWEST else opset) for opset in new)
                    steady -= new
            if added:
                entries = ", ".join(f'"{name}" = "{opsets}"' for name, opsets in reversed(added.items()))
                lines.append(f'"{op}" = {{ {entries} }}' if "." in op else f"{op} = {{ {entries} }}")
    return "\n".join(lines) + "\n"


def derive(args: argparse.Namespace) -> tuple[Tables, str]:
    """A target's tables, and what they were derived from."""
    history = [version for version, _ in schema_history()]
    runtime = f"onnxruntime {onnxruntime.__version__}"
    match args.target:
        case "cpu" | "cuda":
            kernels = read_registry(f"{args.target.upper()}ExecutionProvider")
            return resolve(kernels, history), f"the kernel registry of {runtime}"
        case "arm":
            kernels = read_arm([args.provider_source, args.contrib_source], history)
            added = f"the fp16 registrations in the source of {args.revision}"
            return resolve(kernels, history), f"the registry of {runtime} and {added}; not run on ARM hardware"
        case "webgpu":
            return resolve(probe_webgpu(), history), f"one-node models placed on {PROVIDER} by {runtime}"
        case "directml":
            kernels = parse_kernel_doc(args.doc.read_text(encoding="utf-8"), "DmlExecutionProvider")
            return resolve(kernels, history), f"docs/OperatorKernels.md of onnxruntime {args.revision}"
        case "tensorrt":
            tables, release = parse_tensorrt_doc(args.doc.read_text(encoding="utf-8"), history, args.last_opset)
            extended = f", extended to opset {args.last_opset}" if args.last_opset else ""
            return tables, f"docs/operators.md of onnx-tensorrt for TensorRT {release}{extended}"
        case _:
            raise SystemExit(f"{args.target} has no kernel tables.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="target", required=True)
    commands.add_parser("cpu", help="from the installed onnxruntime, on x86-64")
    arm = commands.add_parser("arm", help="from the installed onnxruntime and two of its source files")
    arm.add_argument("provider_source", type=Path, help="cpu_execution_provider.cc")
    arm.add_argument("contrib_source", type=Path, help="cpu_contrib_kernels.cc")
    arm.add_argument("revision", help="the release or commit that the files are from")
    cuda = commands.add_parser("cuda", help="from onnxruntime-gpu, over the stand-ins of benchmarks/dry_cuda/build")
    cuda.add_argument("releases", type=Path, help="a folder that gathers the tables: run each release, the newest last")
    commands.add_parser("webgpu", help="by probing onnxruntime-webgpu, on an adapter with fp16")
    directml = commands.add_parser("directml", help="from onnxruntime's docs/OperatorKernels.md")
    directml.add_argument("doc", type=Path)
    directml.add_argument("revision", help="the release or commit that the document is from")
    tensorrt = commands.add_parser("tensorrt", help="from onnx-tensorrt's docs/operators.md")
    tensorrt.add_argument("doc", type=Path)
    tensorrt.add_argument("--last-opset", type=int, help="if a later release takes newer opsets than the document's")
    args = parser.parse_args()

    tables, source = derive(args)
    if "fp16" not in tables:
        raise SystemExit(f"Found no fp16 kernels for {args.target} in {source}.")
    path = Path(__file__).with_name(f"{args.target}.toml")
    text = render(path.read_text(encoding="utf-8"), source, tables)
    if args.target == "cuda":
        release = onnxruntime.__version__.rpartition(".")[0]
        (args.releases / f"{release}.json").write_text(json.dumps(tables), encoding="utf-8")
        text += render_added({file.stem: json.loads(file.read_bytes()) for file in args.releases.glob("*.json")})
    path.write_text(text, encoding="utf-8")
    print(path.name, *(f"{dtype}: {len(ops)} ops" for dtype, ops in tables.items()), sep="  ")


if __name__ == "__main__":
    main()
