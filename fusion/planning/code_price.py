"""What code costs: the cycles that one more instruction has to save to be worth compiling."""

from __future__ import annotations

from emitters.ir.target import Target
from emitters.model.work import op_cycles
from hlo.ir import Computation, Instruction
from hlo.passes.simplify.induction import constant_trips

_EXCHANGE = 0.05  # a compile that is a fifth longer has to gain 1% of the program's time
# Counted on convolutional networks and transformers: a compile's fixed cost in instructions, and those of each op.
_FIXED_INSTRUCTIONS, _OP_INSTRUCTIONS = 500, 20


class CodePrices:
    """For each computation of a program, in cycles of one of its runs.

    The longer a program runs for its size, the less its small kernels matter. A loop may repeat its body without end
    and a branch may be skipped, so a price rests only on work that is sure to be done along with the computation.
    """

    def __init__(self, entry: Computation, target: Target) -> None:
        self._target, self._ops = target, 0
        self._cycles: dict[Computation, float] = {}
        self._trips: dict[Instruction, int | None] = {}
        self._least_cycles(entry)
        self._rate = _EXCHANGE / (_FIXED_INSTRUCTIONS + _OP_INSTRUCTIONS * self._ops)

    def of(self, computation: Computation) -> float:
        return self._rate * self._least_cycles(computation)

    def inside(self, op: Instruction, inner: Computation, outer_price: float) -> float:
        """For a computation that `op` calls. It shares in the work around `op` as far as its runs are bounded."""
        own, runs = self.of(inner), self._runs(op) if op.opcode == "while" else 1
        return max(own, outer_price / runs) if runs else own

    def _runs(self, loop: Instruction) -> int | None:
        if loop not in self._trips:
            self._trips[loop] = constant_trips(loop)
        return self._trips[loop]

    def _least_cycles(self, computation: Computation) -> float:
        if computation not in self._cycles:
            cycles = 0.0
            for op in computation.instructions:
                if op.kind in ("elementwise", "reduction"):
                    cycles += op_cycles(op, self._target)
                    self._ops += 1
                elif op.opcode in ("while", "case"):
                    each = sum(map(self._least_cycles, op.computations()))
                    cycles += each * (self._runs(op) or 0) if op.opcode == "while" else 0
            self._cycles[computation] = cycles
        return self._cycles[computation]
