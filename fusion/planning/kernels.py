"""The distinct kernels of a program. Calls that the same code can serve share one."""

from __future__ import annotations

import re
from collections.abc import Hashable
from functools import cached_property

from emitters.ir.plan import KernelPlan
from fusion.planning.program import Call, Program, walk
from hlo.frozen import frozen


@frozen(eq=False)
class SharedKernel:
    """`name` is unique in the program, and `symbol` is also safe to link. The `alignments` hold for all the calls."""

    name: str
    symbol: str
    calls: tuple[Call, ...]
    alignments: tuple[int, ...]

    @cached_property
    def plan(self) -> KernelPlan:
        return self.calls[0].plan.to_emit()

    @property
    def inline(self) -> bool:
        return any(call.inline for call in self.calls)


def share_kernels(program: Program) -> tuple[SharedKernel, ...]:
    """In the order of their first calls."""
    groups: dict[Hashable, list[Call]] = {}
    for call in walk(program.operations):
        if isinstance(call, Call):
            plan = call.plan
            key = plan.fusion.key, plan.emitter, plan.tuning, plan.thrift, tuple(plan.aliases.items())
            groups.setdefault(key, []).append(call)
    kernels: dict[str, SharedKernel] = {}
    for number, calls in enumerate(groups.values()):
        name = calls[0].plan.fusion.name
        symbol = f"kernel{number}_{re.sub(r'[^A-Za-z0-9_]', '_', name)[:64]}"
        while name in kernels:
            name = f"{name}.{number}"
        columns = zip(*(call.arguments for call in calls), strict=True)
        alignments = tuple(min(program.alignments[buffer] for buffer in column) for column in columns)
        kernels[name] = SharedKernel(name, symbol, tuple(calls), alignments)
    return tuple(kernels.values())
