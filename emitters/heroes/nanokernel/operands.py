"""Where an operand lies in memory, and staging one that a nanokernel cannot read there."""

from __future__ import annotations

import math
from typing import NamedTuple

from emitters.heroes.nanokernel.product import Axes, Operand
from emitters.ir.accesses import trace
from emitters.ir.fusion import Fusion
from emitters.ir.target import CACHE_LINE, Target
from hlo import ops
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Expr, Variable
from indexing.reads import live_reads, offset_in

# What a nanokernel loses when its strided loads miss the L1 cache, and when they miss the L2 too. Measured on Zen 3.
_FROM_L2, _FROM_L3 = 1.12, 2.0


class Run(NamedTuple):
    """`size` elements that lie `stride` apart."""

    size: int
    stride: int


@frozen
class OperandPlace:
    """An operand's element is at `offset` in `array`, which is an input unless it is `staged` by this kernel."""

    array: Instruction
    offset: Expr
    staged: bool = False


def in_place(operand: Operand, fusion: Fusion) -> OperandPlace | None:
    """Where the operand lies, if it is an input with nothing but its indices changed."""
    array, index = operand.array, operand.index
    while array not in fusion.inputs:
        if array.kind != "movement" or array.opcode == "dynamic_update_slice":
            return None
        reads = live_reads(array, index)
        if array.opcode in ("pad", "concatenate") and (len(reads) != 1 or reads[0].conditions):
            return None
        array, index = array.operands[reads[-1].number], reads[-1].index
    return OperandPlace(array, offset_in(fusion.stored_shape(array), index))


def staged(operand: Operand) -> OperandPlace:
    """The operand in a temporary of its own: converted, transposed, padded, and with its producers computed."""
    copy = ops.elementwise("copy", operand.array)
    return OperandPlace(copy, offset_in(copy.shape, operand.index), staged=True)


def runs(offset: Expr, axes: Axes) -> list[Run] | None:
    """`axes` as the fewest loops with fixed strides, outermost first. None if `offset` is not linear in them."""
    if any(not isinstance(atom, Variable) and not atom.variables.isdisjoint(axes) for atom, _ in offset.terms):
        return None
    found: list[Run] = []
    for axis in axes:
        size, stride = axis.high + 1, offset.coefficient(axis)
        if size > 1:
            found.append(Run(size * (found.pop().size if found and found[-1].stride == size * stride else 1), stride))
    return found or [Run(1, 1)]


class OperandLoad(NamedTuple):
    """The offset of the largest load behind an operand, if there is one, and whether it is read under conditions."""

    offset: Expr | None
    conditional: bool


def source_of(operand: Operand, fusion: Fusion) -> OperandLoad:
    found = trace([(operand.array, operand.index, None)], set(fusion.inputs))
    if not found.loads:
        return OperandLoad(None, False)
    array, index = max(found.loads, key=lambda load: load[0].shape.size)
    return OperandLoad(offset_in(fusion.stored_shape(array), index), bool(found.conditions))


def stride_penalty(stride_bytes: int, count: int, target: Target) -> float:
    """How much slower a nanokernel runs if `count` of its loads are this far apart.

    A stride with a large power of two in it reaches only a few of a cache's sets.
    """
    if abs(stride_bytes) <= CACHE_LINE:
        return 1
    taken = count * max(CACHE_LINE, math.gcd(stride_bytes, 1 << 16))
    return 1 if taken <= target.l1_bytes else _FROM_L2 if 2 * taken <= target.l2_bytes else _FROM_L3
