"""Which random arguments must not be negative, so that a check compares numbers and not NaNs."""

from __future__ import annotations

from hlo.ir import Computation
from hlo.passes.dissolve import dissolve_fusions
from hlo.passes.inline import inline

_OF_POSITIVE_NUMBERS = ("sqrt", "rsqrt", "log", "log1p", "power")
_KEEPS_THE_SIGN = ("add", "multiply", "divide", "convert", "copy", "get_tuple_element")


def positive_parameters(computation: Computation) -> set[int]:
    """Those that reach a root or a logarithm with their sign, such as a variance or Adam's second moments.

    The walk stops at a product of two arrays, which may be a square, and at a sum over a dimension.
    """
    flat = inline(dissolve_fusions(computation))
    varying = set(flat.parameters)
    for op in flat.instructions:
        if op.dims and not varying.isdisjoint(op.operands) and (op.opcode != "broadcast" or op.operands[0].dims):
            varying.add(op)
    positive = set()
    for op in reversed(flat.instructions):
        if op.opcode in _OF_POSITIVE_NUMBERS:
            positive.add(op.operands[0])
        elif op in positive and (op.opcode in _KEEPS_THE_SIGN or op.kind == "movement"):
            positive.update(() if op.opcode == "multiply" and varying.issuperset(op.operands) else op.operands)
    return {number for number, value in enumerate(flat.parameters) if value in positive and value.dtype.is_float}
