"""Dots and convolutions, tiled for the block, the warp and the thread.

While a group multiplies one tile of each operand in workgroup memory, the next is on its way into a second buffer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.matmul.multipliers import OuterProducts, TensorCores
from emitters.gpu.matmul.staging import Stager, plan_side
from emitters.gpu.target import THREADS, gpu_of
from emitters.heroes import nanokernel
from emitters.heroes.nanokernel.epilogue import epilogue_accesses, write_results
from emitters.heroes.nanokernel.product import Product, accumulator_of, product_of
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import below, groups, loop
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.reductions import folds
from emitters.ir.schedule import Access, Primitive, Role, Schedule
from emitters.ir.statement import stage_loads
from emitters.ir.target import Variant
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.site import Site
from hlo.dtypes import BF16, F16, F32, DType
from indexing.expr import ZERO, Expr, Index, substitute, variable
from indexing.reads import delinearize, identity_index, linearize
from indexing.rounding import power_of_two_above

# Estimates.
_LEAST_SIDE = 4  # a thinner product is a reduction
_ENOUGH_GROUPS = 128  # about as many as a device has multiprocessors
_LARGE_TILE, _SMALL_TILE = 128, 64  # the small one is for 64-bit sums, and for a product with too few groups


@dataclass(frozen=True)
class Matmul:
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

    def schedule(self, fusion: Fusion) -> Schedule:
        """Each thread is taken to read the elements that it multiplies, whoever stages them."""
        (_, rows, columns, depth), a, b = self.product.sizes, self.multiplier.a, self.multiplier.b
        group, thread = variable("group", 0, math.prod(self.grid) - 1), variable("thread", 0, THREADS - 1)
        batch, along = delinearize(group, self.grid)[0], variable("k", 0, depth - 1)
        reads, writes = list[Access](), list[Access]()
        for row, vector, sums in self.results(group, thread):
            column = vector * len(sums) + variable("element", 0, len(sums) - 1)
            inside = below(row, rows), below(column, columns)
            reads += [Access(s.operand.array, s.index(batch, at, along), inside) for s, at in ((a, row), (b, column))]
            others, results = epilogue_accesses(fusion, self.index(group, row, column), inside)
            reads, writes = reads + others, writes + results
        kind = "tensor cores" if isinstance(self.multiplier, TensorCores) else "outer products"
        name = f"multiply double-buffered tiles of {a.tile} x {b.tile} x {a.depth_tile} by {kind}"
        name += ", with asynchronous copies" * (a.copied or b.copied)
        tile, cycles = (variable("sum", 0, self.multiplier.count - 1),), self.multiplier.count * depth
        core = Primitive(name, partial(_emit, self, fusion), tile, reads, writes, cycles)
        return groups([group], *loop(Role.THREAD, thread, core))


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    config = backend.config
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
    matmul = Matmul(product, (TensorCores if tensor else OuterProducts)(a, b), accumulator)
    return KernelPlan(fusion, op, matmul.schedule(fusion), f"{op.name} is a product with enough reuse for tiles")


def _has_epilogue(fusion: Fusion) -> bool:
    first, last = fusion.stages[0].hero, fusion.stages[-1]
    own = linearize(identity_index(last.hero.dims), last.hero.dims)
    plain = len(fusion.stages) == 2 and not folds(last.hero) and all(op.kind != "hero" for op in last.instructions)
    if not plain or first in fusion.outputs or first.shape.size != last.hero.shape.size:
        return False
    return all(linearize(index, first.dims) is own for array, index in stage_loads(last) if array is first)


def _emit(matmul: Matmul, fusion: Fusion, kernel: GpuKernel, site: Site) -> None:
    multiplier, builder = matmul.multiplier, kernel.builder
    batch, *blocks = delinearize(kernel.group, matmul.grid)
    stagers = [Stager(kernel, side, batch, at) for side, at in zip((multiplier.a, multiplier.b), blocks, strict=True)]
    copied, fetched = ([s for s in stagers if s.side.copied == kind] for kind in (True, False))
    tiles = -(-matmul.product.sizes[3] // multiplier.a.depth_tile)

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
    sums = kernel.fold(0, tiles, [builder.constant(0, matmul.accumulator)] * multiplier.count, step)
    _, rows, columns, _ = matmul.product.sizes
    for row, vector, numbers in matmul.results(kernel.group, kernel.thread):
        lanes = len(numbers)
        with kernel.within(row, rows) as row, kernel.within(vector, columns // lanes) as vector:
            index = matmul.index(kernel.group, row, vector * lanes + lane(lanes))
            write_results(kernel, fusion, index, Value.join([sums[n] for n in numbers]))


EMITTER = Emitter("matmul", plan)
