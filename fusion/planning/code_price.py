"""What code costs: the cycles that one more instruction has to save to be worth compiling."""

from __future__ import annotations

import math

from emitters.ir.target import Target
from hlo.ir import Computation, Instruction
from hlo.opcodes import OPCODES
from indexing.reads import range_sizes

_EXCHANGE = 0.05  # a compile that is a fifth longer has to gain 1% of the program's time
# Counted on convolutional networks and transformers: a compile's fixed cost in instructions, and those of each op.
_FIXED_INSTRUCTIONS, _OP_INSTRUCTIONS = 500, 20
_VECTORS_PER_CYCLE = 2


def code_price(entry: Computation, target: Target) -> float:
    """The longer a program runs for its size, the less its small kernels matter.

    A loop may repeat any of them without end and a branch may skip the rest, so in such a program code is free.
    """
    if any(op.opcode in ("while", "case") for op in entry.instructions):
        return 0
    ops = [op for op in entry.instructions if op.kind in ("elementwise", "reduction")]
    cycles = sum(_vectors(op, target) for op in ops) / _VECTORS_PER_CYCLE
    return _EXCHANGE * cycles / (_FIXED_INSTRUCTIONS + _OP_INSTRUCTIONS * len(ops))


def _vectors(op: Instruction, target: Target) -> float:
    shape = op.shapes[0]
    each: float = OPCODES[op.opcode].cost
    if op.kind == "reduction":  # the instructions for narrow operands, such as AMX's, may be many times as fast
        each = math.prod(range_sizes(op)) * min(1, op.operands[0].dtype.bytes / 4) ** 4
    return shape.size * each / target.lanes(shape.dtype)
