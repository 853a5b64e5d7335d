"""Attention as one op.

`matching` finds it, and `heads` follows its operands. `lowerings` offers each of the `wirings` with each of the
`mask_inputs`, and `building` emits the one that is chosen. A fast one has one of the `guards`, and then a fallback.
"""

from amp.prepare.fusions.attention.lowerings import find

__all__ = ["find"]
