"""Dots, convolutions and attention, tiled for the block, the warp and the thread.

While a group multiplies one tile of each operand in workgroup memory, later ones are on their way into other buffers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.matmul import tensor_cores
from emitters.gpu.matmul.attention import choose_attention
from emitters.gpu.matmul.multipliers import OuterProducts, vectors_of
from emitters.gpu.matmul.staging import Stager, pipelined, plan_side, with_stages
from emitters.gpu.matmul.tensor_cores import FRAGMENT_BYTES, TensorCores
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
from hlo.dtypes import DType
from indexing.expr import Expr, Index, substitute, variable
from indexing.reads import delinearize, identity_index, linearize
from indexing.rounding import power_of_two_above

# Estimates.
LEAST_SIDE = 4  # a thinner product is a reduction
_LARGE_TILE, SMALL_TILE = 128, 64  # the small one is for 64-bit sums, and for a product with too few groups


@dataclass(frozen=True)
class Matmul:
    product: Product
    multiplier: OuterProducts | TensorCores
    accumulator: DType

    @property
    def grid(self) -> tuple[int, int, int]:
        batches, rows, columns, _ = self.product.sizes
        return batches, -(-rows // self.multiplier.a.tile), -(-columns // self.multiplier.b.tile)

    def results(self, group: Expr, thread: Expr) -> Iterator[tuple[Expr, Expr, Sequence[int]]]:
        (_, down, across), multiplier = delinearize(group, self.grid), self.multiplier
        return vectors_of(multiplier.pieces(thread), self.product, down * multiplier.a.tile, across * multiplier.b.tile)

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
        name = f"multiply tiles of {a.tile} x {b.tile} x {a.depth_tile} by {kind}"
        name += f", with asynchronous copies in {max(a.stages, b.stages)} stages" * (a.copied or b.copied)
        tile, cycles = (variable("sum", 0, self.multiplier.count - 1),), self.multiplier.count * depth
        core = Primitive(name, partial(_emit, self, fusion), tile, reads, writes, cycles)
        return groups([group], *loop(Role.THREAD, thread, core))


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    config = backend.config
    op, gpu, stored = fusion.stages[0].hero, gpu_of(config), set(fusion.inputs)
    accumulator = nanokernel.claims(op) and accumulator_of(op)
    if not accumulator:
        return Refusal(f"{op.name} is not a product that is large enough")
    if gpu.threads < THREADS:
        return Refusal(f"its tiles take {THREADS} threads, and a group has {gpu.threads}")
    if len(fusion.stages) > 1 and not _has_epilogue(fusion):
        return Refusal(f"what follows {op.name} does not read it index for index")
    if op.opcode == "attention":
        if not (chosen := choose_attention(op, stored, config)):
            return Refusal(f"a block of {op.name} does not fit in workgroup memory")
        return KernelPlan(fusion, op, chosen.schedule(fusion), "its scores need never be stored")
    product = product_of(op, stored)
    batches, rows, columns, depth = product.sizes
    if min(rows, columns) < LEAST_SIDE:
        return Refusal(f"{op.name} is too thin to be tiled")
    cuda = gpu.name == "cuda" and config.variant != Variant.SCALAR
    tensor = cuda and not (config.strict_ieee and accumulator.is_float)
    tensor = tensor and tensor_cores.takes(product, accumulator, stored)
    dtypes = [x.array.dtype if tensor else accumulator for x in (product.a, product.b)]
    least = (32, 64) if tensor else (16, 16)
    most = SMALL_TILE if accumulator.bytes == 8 else _LARGE_TILE
    tiles = [max(low, min(most, power_of_two_above(size))) for low, size in zip(least, (rows, columns), strict=True)]
    for side in (0, 1):
        if batches * -(-rows // tiles[0]) * -(-columns // tiles[1]) < gpu.units:
            tiles[side] = min(tiles[side], SMALL_TILE)
    for depth_tile in (2 * FRAGMENT_BYTES // dtypes[0].bytes,) if tensor else (16, 8, 4):
        a, b = (plan_side(product, bool(n), dtypes[n], (tiles[n], depth_tile), stored, cuda) for n in (0, 1))
        if a.bytes + b.bytes <= gpu.roomy_bytes:
            break
    a, b = with_stages([a, b], -(-depth // depth_tile), gpu.roomy_bytes)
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
    multiplier, (batch, down, across) = matmul.multiplier, delinearize(kernel.group, matmul.grid)
    stagers = [
        Stager(kernel, multiplier.a, batch, lambda tile: (down, tile)),
        Stager(kernel, multiplier.b, batch, lambda tile: (across, tile)),
    ]
    tiles, zero = -(-matmul.product.sizes[3] // multiplier.a.depth_tile), kernel.builder.constant(0, matmul.accumulator)
    sums = pipelined(kernel, stagers, tiles, [zero] * multiplier.count, partial(multiplier.accumulate, kernel, stagers))
    _, rows, columns, _ = matmul.product.sizes
    for row, vector, numbers in matmul.results(kernel.group, kernel.thread):
        lanes = len(numbers)
        with kernel.within(row, rows) as row, kernel.within(vector, columns // lanes) as vector:
            index = matmul.index(kernel.group, row, vector * lanes + lane(lanes))
            write_results(kernel, fusion, index, Value.join([sums[n] for n in numbers]))


EMITTER = Emitter("matmul", plan)
