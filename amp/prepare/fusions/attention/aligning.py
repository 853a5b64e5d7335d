"""Adding masked tokens up to a multiple of 8, without which CUDA's fused kernel takes no bias."""

from __future__ import annotations

from typing import NamedTuple

from amp.graph.patterns.fused_attention import ALIGNMENT, JOINED, STANDARD, is_aligned
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.arranging import SPLIT
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.attention.sizes import OpSizes
from amp.prepare.fusions.attention.wirings import Wiring
from amp.prepare.fusions.masking import largest_bias


class Alignment(NamedTuple):
    """Which tokens are padded. onnxruntime's own ops choose their kernel by the queries, and need the keys too."""

    queries: bool = False
    keys: bool = False

    @classmethod
    def needed(cls, attention: Attention, wiring: Wiring) -> Alignment:
        queries, keys = attention.queries.sizes["S"], attention.keys.sizes["S"]
        return cls(wiring.op != STANDARD and not is_aligned(queries), not is_aligned(keys))

    def operands(self, out: Emitter, wiring: Wiring, sizes: OpSizes, data: list[str]) -> list[str]:
        """The op's first inputs. The new keys are padded so that they and the cache together are aligned."""
        if wiring.op == JOINED:
            return [
                _padded(out, data[0], 3, {1: _missing(out, sizes.query_count())}) if self.keys else data[0],
                data[1],
            ]
        padded = list(data)
        for place, operand in enumerate(wiring.operands):
            if self.keys if place else self.queries:
                rank = 4 if operand.axes == SPLIT else 3
                count = sizes.key_count() if place else sizes.query_count()
                padded[place] = _padded(out, data[place], rank, {rank - 2: _missing(out, count)})
        return padded

    def bias(self, out: Emitter, sizes: OpSizes, bias: str) -> str:
        def make() -> str:
            counts = {2: sizes.query_count()} if self.queries else {}
            counts |= {3: sizes.key_count()} if self.keys else {}
            missing = {axis: _missing(out, count) for axis, count in counts.items()}
            return _padded(out, bias, 4, missing, out.constant(-largest_bias(out)))

        return out.shared((self, bias), make) if any(self) else bias

    def results(self, out: Emitter, sizes: OpSizes, result: str, presents: list[str]) -> list[str]:
        """Without the added tokens."""

        def cut(name: str, axis: int, count: str) -> str:
            return out.op("Slice", name, out.ints([0]), count, out.ints([axis]))

        presents = [cut(name, 2, sizes.key_count()) if self.keys else name for name in presents]
        return [cut(result, 1, sizes.query_count()) if self.queries else result, *presents]


def _missing(out: Emitter, count: str) -> str:
    def make() -> str:
        blocks = out.op("Div", out.op("Add", count, out.ints([ALIGNMENT - 1])), out.ints([ALIGNMENT]))
        return out.op("Sub", out.op("Mul", blocks, out.ints([ALIGNMENT])), count)

    return out.shared(("missing", count), make)


def _padded(out: Emitter, name: str, rank: int, missing: dict[int, str], value: str = "") -> str:
    def pads() -> str:
        ends = [missing.get(axis, out.ints([0])) for axis in range(rank)]
        return out.op("Concat", out.ints([0] * rank), *ends, axis=0)

    return out.op("Pad", name, out.shared(("pads", rank, *missing.items()), pads), value)
