"""Bringing tiles of a product's operands into workgroup memory, through registers or by asynchronous copies."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

from emitters.gpu.indices import is_multiple
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import ALIGNMENT, THREADS
from emitters.heroes.nanokernel.product import Axes, Operand, Product, extent, spread
from emitters.ir.accesses import stride_along, trace
from emitters.ir.building import below
from emitters.values import elemental
from emitters.values.builder import INDEX, Value
from emitters.values.indices import lane, split_by_lane
from hlo.dtypes import DType
from hlo.ir import Instruction, post_order
from indexing.expr import ZERO, Expr, Index, constant, of_atom, substitute, variable
from indexing.reads import offset_in

_VIEWS = ("transpose", "reshape", "slice", "broadcast")
_MOST_STAGES = 4  # an estimate of what covers the latency of global memory


@dataclass(frozen=True)
class OperandTile:
    """One operand's tile: `tile` of its rows or columns, which are the `free` axes, by `depth_tile` of the depth.

    The tile is laid out as the operand is in memory, and is copied in runs of `run` elements. If `copied`, the runs
    go straight from global to workgroup memory.
    """

    product: Product
    operand: Operand
    free: Axes
    dtype: DType
    tile: int
    depth_tile: int
    depth_minor: bool
    run: int
    copied: bool = False
    stages: int = 2

    @property
    def dims(self) -> tuple[int, int, int]:
        """A tile for each stage. Rows are padded, so that threads that read different rows use different banks."""
        major, minor = (self.tile, self.depth_tile) if self.depth_minor else (self.depth_tile, self.tile)
        padding = 8 if self.dtype.bytes == 4 and not self.depth_minor else ALIGNMENT // self.dtype.bytes
        return self.stages, major, minor + padding

    @property
    def bytes(self) -> int:
        return math.prod(self.dims) * self.dtype.bytes

    @property
    def runs(self) -> tuple[int, int]:
        """The elements of one run along the free axes and along the depth."""
        return (1, self.run) if self.depth_minor else (self.run, 1)

    def place(self, stage: Expr, free: Expr, depth: Expr) -> Index:
        return (stage, free, depth) if self.depth_minor else (stage, depth, free)

    def index(self, batch: Expr, free: Expr, depth: Expr) -> Index:
        """The operand's index at a position along each kind of axes."""
        point = spread(self.product.batch, batch) | spread(self.free, free) | spread(self.product.depth, depth)
        return substitute(self.operand.index, point)

    def shares(self, thread: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The runs that a thread brings in: each one's number, and where it lies, counted in `runs`."""
        across = (self.depth_tile if self.depth_minor else self.tile) // self.run
        for first in range(0, self.count, THREADS):
            number = thread + first
            major, minor = number // across, number % across
            yield (number, major, minor) if self.depth_minor else (number, minor, major)

    @property
    def count(self) -> int:
        return self.tile * self.depth_tile // self.run

    def run_index(self, batch: Expr, free: Expr, depth: Expr) -> Index:
        along_free, along_depth = self.runs
        return self.index(batch, free * along_free + lane(along_free), depth * along_depth + lane(along_depth))


def plan_side(
    product: Product,
    columns: bool,
    dtype: DType,
    tiles: tuple[int, int],
    stored: Container[Instruction],
    copies: bool,
) -> OperandTile:
    operand, free = (product.b, product.columns) if columns else (product.a, product.rows)
    loads = trace([(operand.array, operand.index, None)], stored).loads
    depth_minor = True
    if loads and free:
        array, index = max(loads, key=lambda load: load[0].shape.size)
        offset = offset_in(array.shape, index)
        strides = [stride_along(offset, of_atom(axes[-1])) or math.inf for axes in (free, product.depth)]
        depth_minor = strides[1] <= strides[0]
    minor = (product.depth if depth_minor else free)[-1]
    run = math.gcd(ALIGNMENT // dtype.bytes, minor.high + 1, tiles[depth_minor])
    side = OperandTile(product, operand, free, dtype, *tiles, depth_minor, run)
    views = all(op in stored or op.opcode in _VIEWS for op in post_order([operand.array], stored))
    if not copies or not views or operand.array.dtype is not dtype or side.run * dtype.bytes < 4:
        return side
    sizes = extent(product.batch), extent(free) // side.runs[0], extent(product.depth) // side.runs[1]
    anywhere = side.run_index(*(variable(f"p{n}", 0, size - 1) for n, size in enumerate(sizes)))
    return replace(side, copied=_source(side, anywhere, stored) is not None)


def with_stages(sides: Sequence[OperandTile], tiles: int, room: int) -> list[OperandTile]:
    """As many tiles in flight as fit in `room` bytes, for the sides that are copied. The others wait in registers."""
    for stages in range(min(_MOST_STAGES, tiles), 2, -1):
        deeper = [replace(side, stages=stages) if side.copied else side for side in sides]
        if sum(side.bytes for side in deeper) <= room:
            return deeper
    return list(sides)


def _source(side: OperandTile, index: Index, stored: Container[Instruction]) -> tuple[Instruction, Expr] | None:
    """The array and the offset of a run, if it is contiguous and aligned."""
    ((array, at),) = trace([(side.operand.array, index, None)], stored).loads
    base, static, varying = split_by_lane(offset_in(array.shape, at))
    start = base + int(static[0])
    contiguous = not varying.terms and (static - static[0]).tolist() == list(range(side.run))
    return (array, start) if contiguous and is_multiple(start, side.run) else None


class Stager:
    """Rows and columns past the end repeat the last, and are never stored. Depth past the end is zero.

    `corner` gives, for the number of a tile, how many tiles along the free axes and along the depth it lies.
    """

    def __init__(
        self, kernel: GpuKernel, side: OperandTile, batch: Expr, corner: Callable[[Expr], Sequence[Expr]]
    ) -> None:
        self.kernel, self.side, self.batch, self.corner = kernel, side, batch, corner
        self.buffer = kernel.workgroup(side.dtype, *side.dims)

    def factors(self, tile: Expr, starts: Sequence[Expr], run: int, depth: Expr, deep: int) -> list[list[Value]]:
        """At each of `deep` depths, the elements of a staged tile in runs from `starts`."""
        side, load, stage = self.side, self.buffer.load, tile % self.side.stages
        if side.depth_minor:
            loaded = [load(side.place(stage, start, depth + lane(deep))) for start in starts]
            return [[value.lane(k) for value in loaded] for k in range(deep)]
        runs = [[load(side.place(stage, start + lane(run), depth + k)) for start in starts] for k in range(deep)]
        return [[value.lane(k) for value in each for k in range(run)] for each in runs]

    def fetch(self, tile: Expr) -> list[Value]:
        """This thread's share of a tile, in registers."""
        kernel, side, values = self.kernel, self.side, []
        for _, free, depth in side.shares(kernel.thread):
            index, position, size = self._run(tile, free, depth)
            value = elemental.convert(kernel.value(side.operand.array, index), side.dtype)
            inside = below(position, size)
            values.append(value if inside.always else kernel.indices.holds([inside]).select(value, 0))
        return values

    def put(self, values: list[Value], tile: Expr) -> None:
        for (number, free, depth), value in zip(self.side.shares(self.kernel.thread), values, strict=True):
            with self.kernel.within(number, self.side.count):
                self.buffer.store(self._place(tile, free, depth), value)

    def copy(self, tile: Expr) -> None:
        """Start this thread's copies of a tile."""
        kernel, side, builder = self.kernel, self.side, self.kernel.builder
        for number, free, depth in side.shares(kernel.thread):
            with kernel.within(number, side.count):
                (index, position, size), place = self._run(tile, free, depth), self._place(tile, free, depth)
                source = _source(side, index, kernel.stored)
                with kernel.within(position, size):
                    if source:
                        self._start_copy(*source, place)
                    else:
                        self.buffer.store(place, kernel.value(side.operand.array, index))
                if position.high >= size:
                    with builder.when(~kernel.indices.holds([below(position, size)])):
                        self.buffer.store(place, builder.constant(0, side.dtype))

    def _start_copy(self, array: Instruction, offset: Expr, place: Index) -> None:
        kernel, builder, run = self.kernel, self.kernel.builder, self.side.run
        target = split_by_lane(offset_in(self.buffer.shape, place))
        at, origin = kernel.indices.value(target.uniform + int(target.static[0])), kernel.indices.value(offset)
        attributes = {
            "dstElements": builder.attribute(f"{run} : {INDEX}"),
            "operandSegmentSizes": builder.attribute("array<i32: 1, 1, 1, 1, 0>"),
        }
        if run * self.side.dtype.bytes == ALIGNMENT:
            attributes["bypassL1"] = builder.attribute("unit")
        operands = [self.buffer.memory.raw, at.raw, kernel.stored[array].memory.raw, origin.raw]
        token = builder.attribute("!nvgpu.device.async.token").value
        builder.op("nvgpu.device_async_copy", operands, [token], attributes)

    def _run(self, tile: Expr, free: Expr, depth: Expr) -> tuple[Index, Expr, int]:
        """The operand's index of a run, its position along the depth, and how many positions there are."""
        side, clamped = self.side, self.kernel.indices.clamped
        (along_free, along_depth), (block, step) = side.runs, self.corner(tile)
        size, position = extent(side.product.depth) // along_depth, step * (side.depth_tile // along_depth) + depth
        free = clamped(block * (side.tile // along_free) + free, 0, extent(side.free) // along_free - 1)
        return side.run_index(self.batch, free, clamped(position, 0, size - 1)), position, size

    def _place(self, tile: Expr, free: Expr, depth: Expr) -> Index:
        along_free, along_depth = self.side.runs
        first = free * along_free + lane(along_free), depth * along_depth + lane(along_depth)
        return self.side.place(tile % self.side.stages, *first)


def pipelined(
    kernel: GpuKernel,
    stagers: Sequence[Stager],
    tiles: int,
    initial: Sequence[Value],
    work: Callable[[Expr, list[Value]], list[Value]],
    once: Sequence[Stager] = (),
) -> list[Value]:
    """Fold `work` over the tiles, while later ones are on their way. The stagers in `once` have a single tile."""
    builder, copies = kernel.builder, any(stager.side.copied for stager in (*stagers, *once))
    copied, fetched = ([s for s in stagers if s.side.copied == kind] for kind in (True, False))
    ahead = copied[0].side.stages - 1 if copied else 1

    def start_copies(tile: Expr) -> None:
        """A group is committed even past the last tile, so that the count of those in flight stays the same."""
        if tile.low < tiles and copied:
            with kernel.within(tile, tiles) as inside:
                for stager in copied:
                    stager.copy(inside)
        builder.op("nvvm.cp.async.commit.group")

    def step(tile: Expr, carried: list[Value]) -> list[Value]:
        if copies:
            builder.op("nvvm.cp.async.wait.group", [], [], {"n": builder.attribute(f"{ahead - 1} : i32")})
        kernel.barrier()  # this tile has arrived, and nobody still reads the one before
        if copied:
            start_copies(tile + ahead)
        following = [(s, s.fetch(kernel.indices.clamped(tile + 1, 0, tiles - 1))) for s in fetched if tiles > 1]
        carried = work(tile, carried)
        for stager, values in following:
            stager.put(values, tile + 1)
        return carried

    for stager in once:
        if stager.side.copied:
            stager.copy(ZERO)
    for number in range(ahead if copies else 0):
        start_copies(constant(number))
    for stager in (*fetched, *(each for each in once if not each.side.copied)):
        stager.put(stager.fetch(ZERO), ZERO)
    return kernel.fold(0, tiles, initial, step)
