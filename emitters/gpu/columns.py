"""Column reductions. Neighbouring threads fold neighbouring columns, so their loads coalesce.

The partial results of a column then lie in different subgroups. They are transposed through workgroup memory, and
shuffles fold them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from emitters.gpu.folds import Folds, Partial
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.rows import runs_along_rows
from emitters.gpu.sweep import only_stage, widest_unroll
from emitters.gpu.target import THREADS, gpu_of
from emitters.gpu.thread_maps import GpuSchedule, Placement, below, element_of
from emitters.ir.accesses import op_cost
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.stages import folds, stage_writes
from emitters.values.indices import lane
from emitters.values.monoid import Monoid, fold_length
from indexing.expr import Expr
from indexing.reads import delinearize, identity_index, range_sizes
from indexing.work import WorkDimensions

_SLOTS = 32  # vectors of columns in a group
# Estimates: one thread is enough for a shorter column, and more results than this fill a device unaided.
_LEAST_LENGTH = 32
_MOST_RESULTS = 1 << 19


@dataclass(frozen=True)
class Columns(GpuSchedule):
    """`team` threads share each vector of `unroll` columns."""

    length: int
    vectors: int
    unroll: int
    team: int

    @property
    def steps(self) -> int:
        return -(-self.length // self.team)

    def folding(self, group: Expr, thread: Expr, step: Expr) -> tuple[Expr, Expr]:
        """The vector of columns that a thread folds, and its position down them."""
        return group * _SLOTS + thread % _SLOTS, step * self.team + thread // _SLOTS

    def finishing(self, group: Expr, thread: Expr) -> tuple[Expr, Expr]:
        """The vector of columns that a thread finishes, and whose partial result it takes up."""
        return group * _SLOTS + thread // self.team, thread % self.team

    def placements(self, plan: KernelPlan, group: Expr, thread: Expr) -> Iterator[Placement]:
        (stage,), extents = plan.fusion.stages, (self.steps, self.unroll)
        step, within = identity_index(extents, "s")
        (vector, position), (finished, member) = self.folding(group, thread, step), self.finishing(group, thread)
        index, at = (element_of(v, within, self.unroll, stage.hero.dims) for v in (vector, finished))
        ranges = delinearize(position, range_sizes(stage.hero))
        for write in stage_writes(stage, index)[0]:
            reading = [below(vector, self.vectors), below(position, self.length)]
            storing = [below(finished, self.vectors), below(member, 1), below(step, 1)]
            yield Placement(replace(write, ranges=ranges, at=at), extents, reading, storing)


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    stage = only_stage(fusion)
    if isinstance(stage, Refusal):
        return stage
    hero, gpu = stage.hero, gpu_of(config)
    if not folds(hero) or fold_length(hero) < _LEAST_LENGTH or not _SLOTS <= hero.shape.size <= _MOST_RESULTS:
        return Refusal(f"{hero.name} is not a long reduction with enough results, and few enough")
    monoids = [Monoid.of(each) for each in stage.heroes]
    if not all(monoid.regroups for monoid in monoids):
        return Refusal(f"{hero.name} must fold its elements in order")
    if runs_along_rows(stage):
        return Refusal(f"{hero.name} reduces along memory")
    dtypes = [dtype for monoid in monoids for dtype in monoid.dtypes]
    unroll = widest_unroll(dtypes, sum(map(op_cost, stage.instructions)), config)
    unroll = math.gcd(unroll, next(n for n in reversed(hero.dims) if n > 1))
    while hero.shape.size < unroll * _SLOTS:
        unroll //= 2
    team = min(gpu.subgroup, THREADS // _SLOTS)
    if team * (_SLOTS + 1) * unroll * sum(dtype.bytes for dtype in dtypes) > gpu.workgroup_bytes // 2:
        return Refusal("its partial results do not fit in workgroup memory")
    columns = Columns(fold_length(hero), hero.shape.size // unroll, unroll, team)
    work = WorkDimensions(-(-columns.vectors // _SLOTS), team * _SLOTS, (columns.steps, unroll))
    return KernelPlan(fusion, hero, work, columns)


def emit(plan: KernelPlan, kernel: GpuKernel) -> None:
    columns: Columns = plan.schedule
    (stage,), group, thread = plan.fusion.stages, kernel.group, kernel.thread
    reductions, within = Folds(kernel, stage.heroes, columns.unroll), lane(columns.unroll)
    vector, member = columns.folding(group, thread, thread * 0)
    own = kernel.indices.clamped(vector, 0, columns.vectors - 1)
    index = element_of(own, within, columns.unroll, stage.hero.dims)

    def visit(step: Expr, partial: Partial) -> Partial:
        _, position = columns.folding(group, thread, step)
        return kernel.update_within(position, columns.length, partial, lambda k: reductions.step(partial, index, k))

    # With one more slot in a row, the members of a team read from different banks.
    shared = [kernel.workgroup(dtype, columns.team, _SLOTS + 1, columns.unroll) for dtype in reductions.dtypes]
    for buffer, value in zip(shared, reductions.over(columns.steps, visit), strict=True):
        buffer.store((member, vector - group * _SLOTS, within), value)
    kernel.barrier()
    vector, member = columns.finishing(group, thread)
    partial = [buffer.load((member, vector - group * _SLOTS, within)) for buffer in shared]
    partial = reductions.across_subgroup(partial, columns.team)
    with kernel.within(member, 1), kernel.within(vector, columns.vectors) as own:
        index = element_of(own, within, columns.unroll, stage.hero.dims)
        for result, value in reductions.finish(partial, stage_writes(stage, index)[0]).items():
            if result in kernel.outputs:
                kernel.outputs[result].store(index, value)
