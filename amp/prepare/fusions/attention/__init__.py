"""Attention as one op: `matching` finds it, `heads` follows its operands, and `forms` offers the ops for it."""

from amp.prepare.fusions.attention.forms import find

__all__ = ["find"]
