"""Cold kernels: those that do so little of a program's work that they may as well compile fast and run slowly."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.ir.schedule import Opaque, Primitive, nodes
from emitters.ir.target import Target
from emitters.model.costs import cycles
from fusion.planning.kernels import SharedKernel
from fusion.planning.program import Call, Program, Switch, While, walk

# Both are estimates, for cold code that is five times slower: it may add 1% to a program's time, or a fraction of a
# microsecond, which is lost in the call from Python.
_COLD_SHARE = 1 / 500
_FREE_CYCLES = 25


def cold_kernels(program: Program, kernels: Sequence[SharedKernel], target: Target) -> frozenset[SharedKernel]:
    """The cheapest kernels outside loops, as many as fit the allowance. A loop's body counts as if it ran once."""
    looped = {call for loop in walk(program.operations) if isinstance(loop, While) for call in walk([loop])}
    optional = {call for each in walk(program.operations) if isinstance(each, Switch) for call in walk([each])}
    work = {kernel: cycles(kernel.plan.schedule, target) for kernel in kernels}
    total = sum(work[kernel] for kernel in kernels for call in kernel.calls if call not in optional)
    allowance, cold = max(_FREE_CYCLES, total * _COLD_SHARE), set()
    for kernel in sorted(kernels, key=lambda kernel: work[kernel] * len(kernel.calls)):
        if _is_counted(kernel) and looped.isdisjoint(kernel.calls):
            allowance -= work[kernel] * len(kernel.calls)
            if allowance < 0:
                break
            cold.add(kernel)
    return frozenset(cold)


def _is_counted(kernel: SharedKernel) -> bool:
    """The time of hand-written code is a rougher estimate, and suffers more without LLVM's passes."""
    return not any(isinstance(node, Primitive | Opaque) for node, _ in nodes(kernel.plan.schedule))


def is_cold_driver(program: Program) -> bool:
    """Whether the driver does nothing but make each call once."""
    return not any(isinstance(o, While) or (isinstance(o, Call) and o.inline) for o in walk(program.operations))
