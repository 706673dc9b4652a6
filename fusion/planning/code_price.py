"""What code costs: the cycles that one more instruction has to save to be worth compiling."""

from __future__ import annotations

from emitters.ir.target import Target
from emitters.model.work import op_cycles
from hlo.ir import Computation

_EXCHANGE = 0.05  # a compile that is a fifth longer has to gain 1% of the program's time
# Counted on convolutional networks and transformers: a compile's fixed cost in instructions, and those of each op.
_FIXED_INSTRUCTIONS, _OP_INSTRUCTIONS = 500, 20


def code_price(entry: Computation, target: Target) -> float:
    """The longer a program runs for its size, the less its small kernels matter.

    A loop may repeat any of them without end and a branch may skip the rest, so in such a program code is free.
    """
    if any(op.opcode in ("while", "case") for op in entry.instructions):
        return 0
    ops = [op for op in entry.instructions if op.kind in ("elementwise", "reduction")]
    cycles = sum(op_cycles(op, target) for op in ops)
    return _EXCHANGE * cycles / (_FIXED_INSTRUCTIONS + _OP_INSTRUCTIONS * len(ops))
