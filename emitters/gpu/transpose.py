"""Transposes through workgroup memory, so that both the loads and the stores coalesce."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from emitters.gpu.indices import stride_along
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.sweep import compute_and_store, only_stage
from emitters.gpu.target import THREADS, gpu_of
from emitters.gpu.thread_maps import GpuSchedule, Placement, below, point_at
from emitters.ir.fusion import Fusion
from emitters.ir.hero import stage_hero
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.stages import folds, stage_loads, stage_writes
from hlo.dtypes import DType
from hlo.ir import Instruction
from indexing.expr import Expr, Index, RuntimeValue, constant, substitute, variable
from indexing.reads import delinearize, identity_index, offset_in
from indexing.work import WorkDimensions

_SIDE = 32
_STEPS = _SIDE * _SIDE // THREADS
_LEAST_SIDE = 8  # an estimate: along a shorter dimension most of a tile's threads would be idle
_MOST_DENSE_STRIDE = 2  # one part of an interleaved complex array still counts as dense
_BANK_BYTES = 4


@dataclass(frozen=True)
class Transpose(GpuSchedule):
    """The results are dense along dimension `written`, and the `staged` reads along `read`. A group takes a square."""

    dims: tuple[int, ...]
    read: int
    written: int
    staged: tuple[tuple[Instruction, Index], ...]

    @property
    def grid(self) -> list[int]:
        return [-(-n // _SIDE) if d in (self.read, self.written) else n for d, n in enumerate(self.dims)]

    def local(self, thread: Expr, step: Expr, loading: bool) -> tuple[Expr, Expr]:
        """A thread's place in the square, along `written` and along `read`."""
        slow, fast = step * (THREADS // _SIDE) + thread // _SIDE, thread % _SIDE
        return (slow, fast) if loading else (fast, slow)

    def index(self, group: Expr, local: tuple[Expr, Expr]) -> list[Expr]:
        index = list(delinearize(group, self.grid))
        for d, within in zip((self.written, self.read), local, strict=True):
            index[d] = index[d] * _SIDE + within
        return index

    def placements(self, plan: KernelPlan, group: Expr, thread: Expr) -> Iterator[Placement]:
        index = self.index(group, self.local(thread, variable("s0", 0, _STEPS - 1), loading=False))
        inside = [below(index[d], self.dims[d]) for d in (self.read, self.written)]
        for write in stage_writes(plan.fusion.stages[0], tuple(index))[0]:
            yield Placement(write, [_STEPS], inside)


def _pitch(dtype: DType) -> int:
    """A row of the square is one bank longer than it need be, so that a column lies in different banks."""
    return _SIDE + max(1, _BANK_BYTES // dtype.bytes)


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    stage = only_stage(fusion)
    if isinstance(stage, Refusal):
        return stage
    dims = stage.hero.dims
    long = [d for d, size in enumerate(dims) if size > 1]
    if folds(stage.hero) or len(long) < 2 or dims[long[-1]] < _LEAST_SIDE or 0 in dims:
        return Refusal(f"{stage.hero.name} has no square to transpose")
    point, written = identity_index(dims), long[-1]
    across: dict[int, list[tuple[Instruction, Index]]] = {}
    for array, index in stage_loads(stage):
        offset = offset_in(fusion.stored_shape(array), index)
        looked_up = any(isinstance(atom, RuntimeValue) and atom.variables for atom in offset.atoms())
        if array in fusion.inputs and not looked_up and stride_along(offset, point[written]) >= _LEAST_SIDE:
            for d in long[:-1]:
                if dims[d] >= _LEAST_SIDE and 0 < stride_along(offset, point[d]) <= _MOST_DENSE_STRIDE:
                    across.setdefault(d, []).append((array, index))
    if not across:
        return Refusal(f"{stage.hero.name} reads no array across its rows")
    read = max(across, key=lambda d: len(across[d]))
    staged, room = [], gpu_of(config).workgroup_bytes
    for array, index in across[read]:
        room -= _SIDE * _pitch(array.dtype) * array.dtype.bytes
        if room >= 0:
            staged.append((array, index))
    schedule = Transpose(dims, read, written, tuple(staged))
    return KernelPlan(fusion, stage_hero(stage), WorkDimensions(math.prod(schedule.grid), THREADS, (_STEPS,)), schedule)


def emit(plan: KernelPlan, kernel: GpuKernel) -> None:
    schedule: Transpose = plan.schedule
    tiles = [kernel.workgroup(array.dtype, _SIDE, _pitch(array.dtype)) for array, _ in schedule.staged]
    for step in map(constant, range(_STEPS)):
        local = schedule.local(kernel.thread, step, loading=True)
        with _element(kernel, schedule, local) as (_, reads):
            for tile, (array, at) in zip(tiles, reads, strict=True):
                tile.store(local, kernel.value(array, at))
    kernel.barrier()
    with kernel.loop(0, _STEPS) as step:
        local = schedule.local(kernel.thread, step, loading=False)
        with _element(kernel, schedule, local) as (index, reads):
            for tile, (array, at) in zip(tiles, reads, strict=True):
                kernel.assume(array, at, tile.load(local))
            compute_and_store(kernel, stage_writes(plan.fusion.stages[0], index)[0], 1)


@contextmanager
def _element(
    kernel: GpuKernel, schedule: Transpose, local: tuple[Expr, Expr]
) -> Iterator[tuple[Index, list[tuple[Instruction, Index]]]]:
    """The index of the results at a place in the square, if there is one, and the staged reads that it makes."""
    index, dims = schedule.index(kernel.group, local), schedule.dims
    with (
        kernel.within(index[schedule.read], dims[schedule.read]),
        kernel.within(index[schedule.written], dims[schedule.written]),
    ):
        # Plain variables with the plan's bounds simplify as the plan's did, so the evaluator asks for these very reads.
        own = tuple(kernel.indices.bind(kernel.indices.value(e), 0, n - 1) for e, n in zip(index, dims, strict=True))
        point = point_at(dims, own)
        yield own, [(array, substitute(at, point)) for array, at in schedule.staged]
