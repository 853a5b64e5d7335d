"""Why a node is fp32: a rule, which decisions may test, and a sentence, which only people read."""

from __future__ import annotations

from typing import NamedTuple

from amp.choices import Word
from amp.graph.ops import DOT_PRODUCTS
from amp.model.formats import Format


class Rule(Word):
    """Plans, reports and metadata store these spellings."""

    KEEP_FP32 = "--keep-fp32"
    SCHEMA = "schema"
    TARGET = "target"
    LEVEL = "level"
    DENY_LIST = "deny list"
    UNLISTED = "unlisted"
    NEIGHBOURS = "neighbours"
    SEQUENCE = "sequence"
    TUNER = "tuner"
    REPAIR = "repair"
    RESCALED = "rescaled"
    PLAN = "plan"
    AS_FOUND = "as found"
    WEIGHTS_CHANGED = "constant out of range"
    # Hazards
    LOSS_SCALING = "loss scaling"
    DECISION = "feeds a decision"
    INTEGERS = "carries integers"
    TOO_LARGE = "constant too large"
    TOO_SMALL = "constant too small"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    NORM = "spelled-out norm"
    ANGLE = "angle"
    QUANTISED = "quantised"
    NEARLY_FREE = "nearly free"


class Why(NamedTuple):
    rule: Rule | str
    """A plain string only where someone wrote their own into a plan file."""
    reason: str

    @classmethod
    def stored(cls, rule: str, reason: str) -> Why:
        return cls(Rule(rule) if rule in list(Rule) else rule, reason)


def number(value: float) -> str:
    """9.1e4, 0.25, 1e-12."""
    if value == 0 or 1e-3 <= abs(value) < 1e4:
        return f"{value:.4g}"
    mantissa, _, exponent = f"{value:.1e}".partition("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}" if exponent else mantissa


def limit(fmt: Format) -> str:
    return f"{fmt.name} ends at {fmt.largest:.5g}".replace("e+", "e")


def lower_limit(fmt: Format) -> str:
    return f"{fmt.name} loses digits below {number(fmt.smallest_normal)}"


def inner_value(op: str) -> str:
    """What the op holds inside that may leave the range."""
    return "a matmul" if op in DOT_PRODUCTS else "a sum"
