"""Row reductions, and chains of stages around them such as softmax and layer normalisation.

A team of threads takes a row through every stage. After a reduction each member has the result, and what a stage
hands on along the row stays in the private memory of the thread that computed it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial as bind

from emitters.gpu.buffers import DeviceBuffer
from emitters.gpu.folds import Folds, Partial
from emitters.gpu.indices import stride_along
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.sweep import widest_unroll
from emitters.gpu.target import THREADS, gpu_of
from emitters.gpu.thread_maps import GpuSchedule, Placement, below
from emitters.ir.accesses import op_cost
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.hero import find_hero
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.ir.tile_axes import TileAxis, extent, own_axes, tile_axes
from emitters.stages import folds, stage_loads, stage_writes
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.monoid import Monoid, fold_length
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, Index, constant
from indexing.reads import delinearize, identity_index, linearize, offset_in, range_sizes
from indexing.rounding import power_of_two_above
from indexing.work import WorkDimensions

# Estimates.
_STEPS = 4  # vectors for each thread: enough loads in flight, and as many as are unrolled by choice
_MOST_PRIVATE_STEPS = 8
_MOST_PRIVATE_BYTES = 256
_LEAST_STRIDED_LENGTH = 64  # a team shares a fold that strides through memory only if it is this long,
_MOST_STRIDED_ROWS = 1024  # and the results are too few to fill the device


@dataclass(frozen=True)
class Rows(GpuSchedule):
    """A group has `slots` teams of `team` threads. At each step a thread takes `unroll` of its row's elements."""

    axes: tuple[TileAxis, ...]
    length: int
    unroll: int
    team: int
    slots: int
    private: tuple[Instruction, ...]  # the results that are as long as a row, and that a later stage reads

    @property
    def rows(self) -> int:
        return math.prod(map(extent, self.axes))

    @property
    def vectors(self) -> int:
        return self.length // self.unroll

    @property
    def steps(self) -> int:
        return -(-self.vectors // self.team)

    def row(self, group: Expr, thread: Expr) -> Expr:
        return group * self.slots + thread // self.team

    def vector(self, thread: Expr, step: Expr) -> Expr:
        return step * self.team + thread % self.team

    def is_wide(self, stage: Stage) -> bool:
        return stage.hero.shape.size > self.rows

    def index(self, stage: Stage, row: Expr, column: Expr = ZERO) -> Index:
        dims, along = stage.hero.dims, _along_row(stage, self.axes)
        found = dict(zip(along, delinearize(column, [dims[d] for d in along]), strict=True))
        found.update(zip((a[stage] for a in self.axes), delinearize(row, [*map(extent, self.axes)]), strict=True))
        return tuple(found[d] for d in range(len(dims)))

    def placements(self, plan: KernelPlan, group: Expr, thread: Expr) -> Iterator[Placement]:
        extents = self.steps, self.unroll
        step, within = identity_index(extents, "s")
        row, vector = self.row(group, thread), self.vector(thread, step)
        column, inside = vector * self.unroll + within, [below(row, self.rows), below(vector, self.vectors)]
        for stage in plan.fusion.stages:
            wide = self.is_wide(stage)
            for write in stage_writes(stage, self.index(stage, row, column if wide else ZERO))[0]:
                ranges = write.ranges and delinearize(column, range_sizes(write.value))
                storing = inside if wide else [*inside, below(column, 1)]
                yield Placement(replace(write, ranges=ranges), extents, inside, storing)


def runs_along_rows(stage: Stage) -> bool:
    """Whether the largest array that a reduction reads is denser along the reduced range than along the results."""
    loads = stage_loads(stage)
    if not loads:
        return True
    array, index = max(loads, key=lambda load: load[0].shape.size)

    def stride(point: Index) -> float:
        last = next((expr for expr in reversed(point) if expr.terms), None)
        return (last and stride_along(offset_in(array.shape, index), last)) or math.inf

    along_range = stride(identity_index(range_sizes(stage.hero), "r"))
    return along_range < stride(identity_index(stage.hero.dims))


def schedule_rows(stages: Sequence[Stage], config: Config) -> Rows | Refusal:
    instructions = [op for stage in stages for op in stage.instructions]
    if other := next((op for op in instructions if op.kind == "hero"), None):
        return Refusal(f"{other.name} is a {other.opcode}, which is not computed element by element")
    reducing = [stage for stage in stages if folds(stage.hero)]
    if not reducing or not all(stage.hero.shape.size for stage in stages):
        return Refusal("it has no long reduction")
    axes = own_axes(stages[0]) if len(stages) == 1 else tile_axes(stages)
    rows, length = math.prod(map(extent, axes)), fold_length(reducing[0].hero)
    for stage in stages:
        if refusal := _misfit(stage, rows, length):
            return refusal
    private = _handed_on(stages, axes, rows)
    if isinstance(private, Refusal):
        return private

    arrays = [value for stage in stages for value in (*stage.inputs, *stage.results) if value.shape.size >= length]
    cost = sum(map(op_cost, instructions))
    unroll = widest_unroll([array.dtype for array in arrays] or [reducing[0].hero.dtype], cost, config)
    unroll = math.gcd(unroll, next(n for n in reversed(range_sizes(reducing[0].hero)) if n > 1))
    vectors, width = length // unroll, gpu_of(config).subgroup
    team = max(min(power_of_two_above(vectors), width), min(power_of_two_above(vectors // _STEPS), THREADS))
    slots = min(THREADS // team, max(power_of_two_above(rows), width // team))
    found = Rows(tuple(axes), length, unroll, team, slots, private)
    kept = found.steps * unroll * sum(max(4, value.dtype.bytes) for value in private)
    if private and (found.steps > _MOST_PRIVATE_STEPS or kept > _MOST_PRIVATE_BYTES):
        return Refusal(f"rows of {length} do not fit in the registers of a team")
    return found


def _misfit(stage: Stage, rows: int, length: int) -> Refusal | None:
    hero = stage.hero
    if not folds(hero):
        fits = hero.shape.size in (rows, rows * length)
        return None if fits else Refusal(f"{hero.name} has neither one element for each row, nor a whole row")
    if not all(Monoid.of(each).regroups for each in stage.heroes):
        return Refusal(f"{hero.name} must fold its elements in order")
    if hero.shape.size != rows or fold_length(hero) != length:
        return Refusal(f"{hero.name} does not reduce the same rows as the other stages")
    along = hero.opcode in ("reduce", "dot") and runs_along_rows(stage)  # windows overlap, and so are better apart
    if not along and (length < _LEAST_STRIDED_LENGTH or rows > _MOST_STRIDED_ROWS):
        return Refusal(f"{hero.name} does not reduce along memory")
    return None


def _along_row(stage: Stage, axes: Sequence[TileAxis]) -> list[int]:
    return [d for d in range(len(stage.hero.dims)) if all(axis[stage] != d for axis in axes)]


def _handed_on(stages: Sequence[Stage], axes: Sequence[TileAxis], rows: int) -> tuple[Instruction, ...] | Refusal:
    """The row-long results that later stages read, if each thread reads only what it has itself computed."""

    def column(stage: Stage, index: Index) -> Expr:
        along = _along_row(stage, axes)
        return linearize([index[d] for d in along], [stage.hero.dims[d] for d in along])

    makers = {result: stage for stage in stages for result in stage.results if result.shape.size > rows}
    found = []
    for stage in stages:
        sizes = range_sizes(stage.hero)
        own = column(stage, identity_index(stage.hero.dims))
        own = linearize(identity_index(sizes, "r"), sizes) if folds(stage.hero) else own
        for array, index in stage_loads(stage):
            if array in makers:
                if own.is_constant or column(makers[array], index) is not own:
                    return Refusal(f"{stage.hero.name} reads elements of {array.name} that other threads compute")
                found.append(array)
    return tuple(dict.fromkeys(found))


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    rows = schedule_rows(fusion.stages, config)
    if isinstance(rows, Refusal):
        return rows
    work = WorkDimensions(-(-rows.rows // rows.slots), rows.team * rows.slots, (rows.steps, rows.unroll))
    return KernelPlan(fusion, find_hero(fusion), work, rows)


def emit(plan: KernelPlan, kernel: GpuKernel) -> None:
    team = _Team(kernel, plan.schedule)
    for stage in plan.fusion.stages:
        if team.rows.is_wide(stage):
            team.along_row(stage)
        else:
            team.once(stage)


class _Team:
    """A team past the last row computes that row again and stores nothing, so it still meets every barrier."""

    def __init__(self, kernel: GpuKernel, rows: Rows) -> None:
        self.kernel, self.rows = kernel, rows
        self.own_row = rows.row(kernel.group, kernel.thread)
        self.row = kernel.indices.clamped(self.own_row, 0, rows.rows - 1)
        self.unrolled = bool(rows.private) or rows.steps <= _STEPS
        self.step = ZERO

    def once(self, stage: Stage) -> None:
        kernel, rows = self.kernel, self.rows
        index = rows.index(stage, self.row)
        if folds(stage.hero):
            values = self._reduced(stage, index)
        else:
            values = {result: kernel.value(result, index) for result in stage.results}
        if outputs := [result for result in stage.results if result in kernel.outputs]:
            with kernel.within(self.own_row, rows.rows), kernel.within(kernel.thread % rows.team, 1):
                for output in outputs:
                    kernel.outputs[output].store(index, values[output])
        for result, value in values.items():
            kernel.hold(result, bind(value.splat, 1))

    def _reduced(self, stage: Stage, index: Index) -> dict[Instruction, Value]:
        kernel, rows = self.kernel, self.rows
        reductions = Folds(kernel, stage.heroes, rows.unroll)

        def visit(step: Expr, partial: Partial) -> Partial:
            def update(vector: Expr) -> Partial:
                return reductions.step(partial, index, vector * rows.unroll + lane(rows.unroll))

            self.step = step
            return kernel.update_within(rows.vector(kernel.thread, step), rows.vectors, partial, update)

        partial = reductions.across_lanes(reductions.over(rows.steps, visit, self.unrolled))
        return reductions.finish(reductions.across_team(partial, rows.team), stage_writes(stage, index)[0])

    def along_row(self, stage: Stage) -> None:
        kernel, rows = self.kernel, self.rows
        kept = {r: kernel.private(r.dtype, rows.steps, rows.unroll) for r in stage.results if r in rows.private}
        if self.unrolled:
            for step in range(rows.steps):
                self._vector(stage, constant(step), kept)
        else:
            with kernel.loop(0, rows.steps) as counter:
                self._vector(stage, counter, kept)
        for result, buffer in kept.items():
            kernel.hold(result, bind(self._in_hand, buffer))

    def _vector(self, stage: Stage, step: Expr, kept: dict[Instruction, DeviceBuffer]) -> None:
        kernel, rows, self.step = self.kernel, self.rows, step
        with kernel.within(rows.vector(kernel.thread, step), rows.vectors) as vector:
            index = rows.index(stage, self.row, vector * rows.unroll + lane(rows.unroll))
            values = {result: kernel.value(result, index) for result in stage.results}
            for result, buffer in kept.items():
                buffer.store((step, lane(rows.unroll)), values[result])
            if outputs := [result for result in stage.results if result in kernel.outputs]:
                with kernel.within(self.own_row, rows.rows):
                    for output in outputs:
                        kernel.outputs[output].store(index, values[output])

    def _in_hand(self, buffer: DeviceBuffer) -> Value:
        return buffer.load((self.step, lane(self.rows.unroll)))
