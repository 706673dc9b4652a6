"""Cold kernels: those that do so little of a program's work that they may as well compile fast and run slowly."""

from __future__ import annotations

import math
from collections.abc import Sequence

from emitters.ir.plan import KernelPlan
from fusion.planning.kernels import SharedKernel
from fusion.planning.program import Call, Loop, Program, Switch, walk
from hlo.ir import Instruction
from hlo.opcodes import OPCODES
from indexing.reads import range_sizes

# Work counts one op on one element. Both are estimates, for cold code that is five times slower: it may add 1% to a
# program's time, or a fraction of a microsecond, which is lost in the call from Python.
_COLD_SHARE = 1 / 500
_FREE_WORK = 500
_VECTOR = 8  # fewer elements than this take as long
_PRODUCT_DISCOUNT = 8  # a nanokernel's multiply-adds cost this much less than the ops of other kernels
_PLAIN_EMITTERS = ("loop", "concatenate", "dynamic_update_slice", "tiled")  # for the others, the count may be too low


def cold_kernels(program: Program, kernels: Sequence[SharedKernel]) -> frozenset[SharedKernel]:
    """The cheapest kernels outside loops, as many as fit the allowance. A loop's body counts as if it ran once."""
    looped = {call for loop in walk(program.operations) if isinstance(loop, Loop) for call in walk([loop])}
    optional = {call for each in walk(program.operations) if isinstance(each, Switch) for call in walk([each])}
    work = {kernel: _work(kernel.plan) for kernel in kernels}
    total = sum(work[kernel] for kernel in kernels for call in kernel.calls if call not in optional)
    allowance, cold = max(_FREE_WORK, total * _COLD_SHARE), set()
    for kernel in sorted(kernels, key=lambda kernel: work[kernel] * len(kernel.calls)):
        if kernel.plan.emitter in _PLAIN_EMITTERS and looped.isdisjoint(kernel.calls):
            allowance -= work[kernel] * len(kernel.calls)
            if allowance < 0:
                break
            cold.add(kernel)
    return frozenset(cold)


def is_cold_driver(program: Program) -> bool:
    """Whether the driver does nothing but make each call once."""
    return not any(isinstance(o, Loop) or (isinstance(o, Call) and o.inline) for o in walk(program.operations))


def _work(plan: KernelPlan) -> int:
    """An op inside the kernel counts no more elements than the kernel loops over: a slice may need few of them."""
    fusion = plan.fusion
    ops = [op for op in fusion.instructions if op.kind != "source"]
    heroes = [hero for stage in fusion.stages for hero in stage.heroes]
    looped = [*heroes, *(op for op in ops if op.kind == "reduction")]
    most = max((_elements(op, bool(plan.aliases)) for op in looped), default=0)
    work = max(most, sum(max(_VECTOR, min(most, _elements(op, True))) * OPCODES[op.opcode].cost for op in ops))
    return work // _PRODUCT_DISCOUNT if plan.emitter == "nanokernel" else work


def _elements(op: Instruction, in_place: bool) -> int:
    if in_place and op.opcode in ("dynamic_update_slice", "scatter"):
        return op.operands[-1 if op.opcode == "scatter" else 1].shape.size
    return op.shapes[0].size * math.prod(range_sizes(op))
