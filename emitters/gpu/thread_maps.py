"""Which elements each thread writes and reads, as indexing maps `(group, thread)[step, lane] -> element`.

A schedule states them with the same functions that its emitter places threads with.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from emitters.cpu.nest import Write
from emitters.ir.accesses import trace
from emitters.ir.plan import KernelPlan
from emitters.work_maps import WorkMap
from indexing.expr import Constraint, Expr, Index, Variable
from indexing.map import IndexingMap
from indexing.reads import delinearize, identity_index


class Placement(NamedTuple):
    """A write in terms of the group, the thread and `s0, ...` of `extents`.

    Threads that meet `constraints` read for it. They also store it, unless `storing` says which do.
    """

    write: Write
    extents: Sequence[int]
    constraints: Sequence[Constraint]
    storing: Sequence[Constraint] = ()


class GpuSchedule(ABC):
    @abstractmethod
    def placements(self, plan: KernelPlan, group: Expr, thread: Expr) -> Iterator[Placement]: ...

    def thread_maps(self, plan: KernelPlan) -> list[WorkMap]:
        fusion, dims = plan.fusion, (plan.work.groups, plan.work.items)
        found = []
        for write, extents, constraints, storing in self.placements(plan, *identity_index(dims)):
            for target in write.targets:
                if target in fusion.outputs:
                    stores = IndexingMap.of(dims, write.at, extents, storing or constraints)
                    found.append(WorkMap(target, True, stores))
            stored = {*fusion.inputs, *fusion.results} - {*write.targets}
            for array, index in trace(write.evaluations, stored).loads:
                if array in fusion.inputs:
                    inside = [below(expr, size) for expr, size in zip(index, array.dims, strict=True)]
                    found.append(WorkMap(array, False, IndexingMap.of(dims, index, extents, [*constraints, *inside])))
        return list(dict.fromkeys(found))


def below(position: Expr, size: int) -> Constraint:
    return Constraint(position, 0, size - 1)


def element_of(vector: Expr, lane: Expr, unroll: int, dims: Sequence[int]) -> Index:
    """Neighbouring threads take neighbouring vectors of `unroll` elements, so that their accesses coalesce."""
    return delinearize(vector * unroll + lane, dims)


def point_at(dims: Sequence[int], index: Index) -> dict[Variable, Expr]:
    """The substitution that takes `identity_index(dims)` to `index`."""
    pairs = zip(identity_index(dims), index, strict=True)
    return {own.atom: expr for own, expr in pairs if isinstance(own.atom, Variable)}
