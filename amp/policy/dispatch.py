"""Which kernel a runtime picks for an attention op, by the rules that its target lists.

One op may run on any of several kernels. The runtime takes the first that accepts the card, the type and the op's
inputs. A kernel that is not fused writes all the scores to memory, and takes several times as long.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from amp.errors import InputError
from amp.graph.ops import ATTENTIONS
from amp.graph.patterns.fused_attention import AttentionCall, Trait
from amp.model.formats import FORMATS
from amp.policy.tables import check_keys, check_strings, choose

NEWEST_SM = 999
FP32_SCORES, UNSCALED_SCORES = "fp32", "16-bit, unscaled"
_KEYS = {
    **dict.fromkeys(("name", "when", "when_biased", "scores", "limit"), str),
    **dict.fromkeys(("ops", "dtypes", "refuses", "wrong_with", "head_sizes"), list),
    **dict.fromkeys(("from_sm", "to_sm", "head_multiple", "largest_head"), int),
    **dict.fromkeys(("fused", "sums_in_fp16"), bool),
}
_SCORES = (FP32_SCORES, "16-bit", UNSCALED_SCORES)


@dataclass(frozen=True)
class AttentionKernel:
    name: str
    ops: tuple[str, ...]
    dtypes: tuple[str, ...] = tuple(FORMATS)
    from_sm: int = 75
    """The oldest card that runs it, as a compute capability: 75 is 7.5."""
    to_sm: int = NEWEST_SM
    refuses: frozenset[Trait] = frozenset()
    head_multiple: int = 1
    largest_head: int = 1 << 16
    head_sizes: tuple[int, ...] = ()
    """If there are any, the only ones that it takes."""
    when: str = ""
    """A condition that only the run decides, as a phrase such as "up to 128 keys"."""
    when_biased: str = ""
    """The same, for an op that has a bias and is not known to be aligned."""
    limit: str = ""
    """The inputs on which it throws, though the original would not, as a phrase such as "beyond 12,288 keys"."""
    fused: bool = True
    scores: str = FP32_SCORES
    """How it holds the matmul of queries and keys."""
    sums_in_fp16: bool = False
    wrong_with: frozenset[Trait] = frozenset()
    """Calls that it takes, and then gets wrong."""

    def takes(self, call: AttentionCall, dtype: str, sm: int) -> bool:
        if call.op not in self.ops or dtype not in self.dtypes or not self.from_sm <= sm <= self.to_sm:
            return False
        size = call.head_size
        if size and (size % self.head_multiple or size > self.largest_head or size not in (self.head_sizes or [size])):
            return False
        return self.refuses.isdisjoint(call.traits)

    def condition(self, call: AttentionCall) -> str:
        """Empty if it runs every call that it takes."""
        if call.head_size is None and (self.head_multiple > 1 or self.head_sizes):
            return "if it takes the size of the heads"
        is_unaligned = Trait.BIAS in call.traits and Trait.ALIGNED not in call.traits
        return self.when_biased if self.when_biased and is_unaligned else self.when


class Route(NamedTuple):
    """The kernels that a call may get on some cards. Each but the last has a condition."""

    from_sm: int
    to_sm: int
    kernels: tuple[AttentionKernel, ...]


def routes(kernels: Sequence[AttentionKernel], call: AttentionCall, dtype: str) -> list[Route]:
    """One for each span of cards that the rules tell apart, oldest first."""
    usable = [kernel for kernel in kernels if dtype in kernel.dtypes]
    borders = sorted({kernel.from_sm for kernel in usable} | {kernel.to_sm + 1 for kernel in usable})
    found = []
    for first, beyond in pairwise(borders):
        tried = []
        for kernel in usable:
            if kernel.takes(call, dtype, first):
                tried.append(kernel)
                if not kernel.condition(call):
                    break
        if tried and (dtype != "bf16" or beyond > 80):  # no older card has bf16
            found.append(Route(first, beyond - 1, tuple(tried)))
    return found


def reachable(kernels: Sequence[AttentionKernel], call: AttentionCall, dtype: str) -> set[AttentionKernel]:
    """Those that some card runs on some input."""
    return {kernel for route in routes(kernels, call, dtype) for kernel in route.kernels}


def read_kernels(given: Sequence[Any], where: str, spelt: Callable[[str], str]) -> tuple[AttentionKernel, ...]:
    kernels = []
    for table in given:
        if not isinstance(table, Mapping) or not {"name", "ops"} <= table.keys():
            raise InputError(f"{where}: each kernel must be a table with a name and ops, not {table!r}")
        kernels.append(_read_kernel(table, f"{where}: kernel {table['name']!r}", spelt))
    return tuple(kernels)


def _upgraded(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """Up to version 3, a kernel could only be wrong about the scale."""
    upgraded = {key: value for key, value in table.items() if key != "ignores_scale"}
    return upgraded | {"wrong_with": [Trait.OWN_SCALE]} if table.get("ignores_scale") else upgraded


def _read_kernel(table: Mapping[str, Any], where: str, spelt: Callable[[str], str]) -> AttentionKernel:
    table = _upgraded(table)
    check_keys(table, _KEYS, where)

    def words(key: str, choices: Sequence[str], spelt: Callable[[str], str] = str) -> tuple[str, ...]:
        given = check_strings(table.get(key, []), f"{where}: {key}")
        return tuple(choose(f"word in {key}", spelt(word), tuple(choices), where) for word in given)

    sizes = table.get("head_sizes", [])
    if not all(isinstance(size, int) and size > 0 for size in (*sizes, table.get("head_multiple", 1))):
        raise InputError(f"{where}: head_sizes and head_multiple must be positive integers")
    checked = {
        "ops": words("ops", sorted(ATTENTIONS), spelt),
        "dtypes": words("dtypes", list(FORMATS)) or tuple(FORMATS),
        "refuses": frozenset(map(Trait, words("refuses", [trait.value for trait in Trait]))),
        "wrong_with": frozenset(map(Trait, words("wrong_with", [trait.value for trait in Trait]))),
        "head_sizes": tuple(sizes),
        "scores": choose("scores", table.get("scores", FP32_SCORES), _SCORES, where),
    }
    return AttentionKernel(**{**table, **checked})
