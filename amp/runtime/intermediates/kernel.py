"""The means by which the inside of one kernel is written out."""

from __future__ import annotations

from onnx import NodeProto

from amp.graph.view import View
from amp.model.builder import Builder
from amp.model.formats import FP16, Format

_INSIDE_OF = "amp.inside_of"
_WRITTEN_OUT = "amp.written_out"


class Kernel:
    """It computes exactly, and marks inner tensors for measuring. The twin's kernels also round."""

    fmt: Format = FP16

    def __init__(self, view: View, out: Builder, result: str) -> None:
        """`result` is the op's first output, as the view calls it."""
        self.view, self.out, self._result = view, out, result

    def watch(self, name: str) -> str:
        """Have the range of the tensor that was just made checked."""
        maker = self.out.graph.node[-1]
        assert name in maker.output
        maker.metadata_props.add(key=_INSIDE_OF, value=self._result)
        return name

    def store(self, name: str) -> str:
        """An inner tensor as the kernel keeps it."""
        return name

    def hold(self, name: str) -> str:
        return self.store(self.watch(name))

    def matmul(self, left: str, right: str, *, sums_in_fp16: bool = False) -> str:
        return self.out.op("MatMul", left, right)


def inside_of(node: NodeProto) -> str | None:
    """For a node that makes a watched inner tensor, the result of the op that it is a part of."""
    return next((entry.value for entry in node.metadata_props if entry.key == _INSIDE_OF), None)


def mark_written_out(loop: NodeProto) -> None:
    loop.metadata_props.add(key=_WRITTEN_OUT)


def is_written_out(node: NodeProto) -> bool:
    """Whether the node is a Loop that stands for a kernel, so that its body is no graph of the model."""
    return any(entry.key == _WRITTEN_OUT for entry in node.metadata_props)
