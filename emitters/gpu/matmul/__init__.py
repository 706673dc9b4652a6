"""Dots and convolutions, tiled for the block, the warp and the thread.

While a group multiplies one tile of each operand in workgroup memory, the next is on its way into a second buffer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from emitters.cpu.nest import Write
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.matmul.multipliers import OuterProducts, TensorCores
from emitters.gpu.matmul.staging import Stager, plan_side
from emitters.gpu.sweep import compute_and_store
from emitters.gpu.target import THREADS, gpu_of
from emitters.gpu.thread_maps import GpuSchedule, Placement, below
from emitters.heroes import nanokernel
from emitters.heroes.nanokernel.product import Product, accumulator_of, product_of
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config, Variant
from emitters.stages import folds, stage_loads, stage_writes
from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.indices import lane
from hlo import ops
from hlo.dtypes import BF16, F16, F32, DType
from indexing.expr import ZERO, Expr, Index, substitute, variable
from indexing.reads import delinearize, identity_index, linearize, reshape_index
from indexing.rounding import power_of_two_above
from indexing.work import WorkDimensions

# Estimates.
_LEAST_SIDE = 4  # a thinner product is a reduction
_ENOUGH_GROUPS = 128  # about as many as a device has multiprocessors
_LARGE_TILE, _SMALL_TILE = 128, 64  # the small one is for 64-bit sums, and for a product with too few groups


@dataclass(frozen=True)
class Matmul(GpuSchedule):
    product: Product
    multiplier: OuterProducts | TensorCores
    accumulator: DType

    @property
    def grid(self) -> tuple[int, int, int]:
        batches, rows, columns, _ = self.product.sizes
        return batches, -(-rows // self.multiplier.a.tile), -(-columns // self.multiplier.b.tile)

    def results(self, group: Expr, thread: Expr) -> Iterator[tuple[Expr, Expr, range]]:
        """A thread's sums in vectors that lie wholly inside the result or outside: the row, the vector and the sums."""
        _, down, across = delinearize(group, self.grid)
        for row, column, sums in self.multiplier.pieces(thread):
            lanes = math.gcd(len(sums), self.product.columns[-1].high + 1)
            for k in range(0, len(sums), lanes):
                vector = (across * self.multiplier.b.tile + column + k) // lanes
                yield down * self.multiplier.a.tile + row, vector, sums[k : k + lanes]

    def index(self, group: Expr, row: Expr, column: Expr) -> Index:
        return substitute(self.product.result, self.product.point(delinearize(group, self.grid)[0], row, column))

    def placements(self, plan: KernelPlan, group: Expr, thread: Expr) -> Iterator[Placement]:
        """Each thread is taken to read the elements that it multiplies, whoever stages them."""
        _, rows, columns, depth = self.product.sizes
        batch, along = delinearize(group, self.grid)[0], variable("s1", 0, depth - 1)
        for row, vector, sums in self.results(group, thread):
            column = vector * len(sums) + variable("s0", 0, len(sums) - 1)
            inside = [below(row, rows), below(column, columns)]
            for side, free in ((self.multiplier.a, row), (self.multiplier.b, column)):
                read = side.index(batch, free, along)
                yield Placement(Write(side.operand.array, read, (), read), [len(sums), depth], inside)
            index, last = self.index(group, row, column), plan.fusion.stages[-1]
            if last.hero is plan.hero:
                yield Placement(Write(ops.constant(0, plan.hero.dtype), (), (plan.hero,), index), [len(sums)], inside)
            else:
                for write in stage_writes(last, reshape_index(index, plan.hero.dims, last.hero.dims))[0]:
                    yield Placement(write, [len(sums)], inside)


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    op, gpu, stored = fusion.stages[0].hero, gpu_of(config), set(fusion.inputs)
    accumulator = op.opcode in ("dot", "convolution") and nanokernel.claims(op) and accumulator_of(op)
    if not accumulator:
        return Refusal(f"{op.name} is not a product that is large enough")
    if len(fusion.stages) > 1 and not _has_epilogue(fusion):
        return Refusal(f"what follows {op.name} does not read it index for index")
    product = product_of(op, stored)
    batches, rows, columns, _ = product.sizes
    if min(rows, columns) < _LEAST_SIDE:
        return Refusal(f"{op.name} is too thin to be tiled")
    narrow, cuda = product.a.array.dtype, gpu.name == "cuda" and config.variant != Variant.SCALAR
    tensor = cuda and not config.strict_ieee and accumulator is F32 and narrow in (F16, BF16)
    tensor = tensor and product.b.array.dtype is narrow
    dtype, least = (narrow, (32, 64)) if tensor else (accumulator, (16, 16))
    most = _SMALL_TILE if accumulator.bytes == 8 else _LARGE_TILE
    tiles = [max(low, min(most, power_of_two_above(size))) for low, size in zip(least, (rows, columns), strict=True)]
    for side in (0, 1):
        if batches * -(-rows // tiles[0]) * -(-columns // tiles[1]) < _ENOUGH_GROUPS:
            tiles[side] = min(tiles[side], _SMALL_TILE)
    for depth_tile in (32,) if tensor else (16, 8, 4):
        a, b = (plan_side(product, bool(n), dtype, (tiles[n], depth_tile), stored, cuda) for n in (0, 1))
        if a.bytes + b.bytes <= gpu.workgroup_bytes:
            break
    schedule = Matmul(product, (TensorCores if tensor else OuterProducts)(a, b), accumulator)
    return KernelPlan(fusion, op, WorkDimensions(math.prod(schedule.grid), THREADS, (*tiles, depth_tile)), schedule)


def _has_epilogue(fusion: Fusion) -> bool:
    first, last = fusion.stages[0].hero, fusion.stages[-1]
    own = linearize(identity_index(last.hero.dims), last.hero.dims)
    plain = len(fusion.stages) == 2 and not folds(last.hero) and all(op.kind != "hero" for op in last.instructions)
    if not plain or first in fusion.outputs or first.shape.size != last.hero.shape.size:
        return False
    return all(linearize(index, first.dims) is own for array, index in stage_loads(last) if array is first)


def emit(plan: KernelPlan, kernel: GpuKernel) -> None:
    schedule: Matmul = plan.schedule
    multiplier, builder = schedule.multiplier, kernel.builder
    batch, *blocks = delinearize(kernel.group, schedule.grid)
    stagers = [Stager(kernel, side, batch, at) for side, at in zip((multiplier.a, multiplier.b), blocks, strict=True)]
    copied, fetched = ([s for s in stagers if s.side.copied == kind] for kind in (True, False))
    tiles = -(-schedule.product.sizes[3] // multiplier.a.depth_tile)

    def start_copies(tile: Expr) -> None:
        for stager in copied:
            stager.copy(tile, tile % 2)
        builder.op("nvvm.cp.async.commit.group")

    def step(tile: Expr, sums: list[Value]) -> list[Value]:
        if copied:
            builder.op("nvvm.cp.async.wait.group", [], [], {"n": builder.attribute("0 : i32")})
        kernel.barrier()  # this tile has arrived, and nobody still reads the one before
        if copied and tiles > 1:
            with kernel.within(tile + 1, tiles) as following:
                start_copies(following)
        ahead = [(s, s.fetch(kernel.indices.clamped(tile + 1, 0, tiles - 1))) for s in fetched if tiles > 1]
        sums = multiplier.accumulate(kernel, stagers, tile % 2, sums)
        for stager, values in ahead:
            stager.put(values, (tile + 1) % 2)
        return sums

    if copied:
        start_copies(ZERO)
    for stager in fetched:
        stager.put(stager.fetch(ZERO), ZERO)
    _store(plan, kernel, kernel.fold(0, tiles, [builder.constant(0, schedule.accumulator)] * multiplier.count, step))


def _store(plan: KernelPlan, kernel: GpuKernel, sums: list[Value]) -> None:
    schedule: Matmul = plan.schedule
    op, last, (_, rows, columns, _) = plan.hero, plan.fusion.stages[-1], schedule.product.sizes
    for row, vector, numbers in schedule.results(kernel.group, kernel.thread):
        lanes = len(numbers)
        with kernel.within(row, rows) as row, kernel.within(vector, columns // lanes) as vector:
            index = schedule.index(kernel.group, row, vector * lanes + lane(lanes))
            value = elemental.convert(Value.join([sums[n] for n in numbers]), op.dtype)
            if last.hero is op:
                kernel.outputs[op].store(index, value)
            else:
                kernel.hold(op, partial(value.splat, lanes))
                compute_and_store(kernel, stage_writes(last, reshape_index(index, op.dims, last.hero.dims))[0], lanes)
