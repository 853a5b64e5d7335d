"""One record for each op that amp reasons about, in a file for its family, and the sets that follow from them."""

from __future__ import annotations

from amp.graph.ops import attention, elementwise, moves, products, reductions
from amp.graph.ops.record import Flow, Holds

_FAMILIES = (attention, elementwise, moves, products, reductions)
OPS = {name: op for family in _FAMILIES for op in family.RECORDS for name in op.names.split()}


def having(trait: Flow | Holds) -> frozenset[str]:
    return frozenset(name for name, op in OPS.items() if trait in (*op.flow, *op.holds))


SHAPE_READERS = having(Flow.READS_SHAPE)
MOVES = having(Flow.MOVES)
REORDERINGS = having(Flow.REORDERS)
VIEWS = having(Flow.VIEW)
LOOKUPS = having(Flow.LOOKUP)
ELEMENTWISE = having(Flow.ELEMENTWISE)
KEEP_WHOLE = having(Flow.KEEPS_WHOLE)
ROUNDINGS = having(Flow.ROUNDS)
BOUNDED = having(Flow.BOUNDED)
NORMS = having(Flow.NORM)
LAYER_NORMS = having(Flow.LAYER_NORM)
SUMS = having(Flow.SUM)
MEANS = having(Flow.MEAN)
DOT_PRODUCTS = having(Flow.PRODUCT)
SCALABLE = having(Flow.SCALABLE)
INTEGER_PRODUCTS = having(Flow.INTEGER_PRODUCT)
ATTENTIONS = having(Flow.ATTENTION)
RECURRENT = having(Flow.RECURRENT)
RANDOM = having(Flow.RANDOM)
FORMULAS = {name: op.formula for name, op in OPS.items() if op.formula}
POLES = {name: op.pole for name, op in OPS.items() if op.pole is not None}
SKIP_NORMS = {name: op.terms for name, op in OPS.items() if op.terms}
