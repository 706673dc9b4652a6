"""The scatter emitter: iterate over the updates, and combine them into the operand's own buffer.

Every element receives its updates in the row-major order of their index vectors, whatever the loops and threads.
Updates that differ along a *free* axis can never meet, so those axes may be moved outwards and dealt to threads.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, reduce

from emitters.heroes.solo import each_vector, is_cheap, live_results, nested_loops, position, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import allocate, below, counter, groups, in_turn, loops, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Repeats, Role, Schedule, Storage
from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import INDEX, Value
from emitters.values.builder.memory import Memory
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import S64, U64
from hlo.frozen import frozen
from hlo.ir import Instruction, post_order
from indexing.expr import ZERO, Constraint, Expr, Index, constant, runtime_value
from indexing.reads import delinearize, identity_index

_ROWS_AT_ONCE = 4  # rows that share one load and check of an index
_SHORT_WINDOW = 32  # trailing window dimensions are run as one up to this many elements
# Owners each read every index, which pays only for windows of a cache line or more, and enough of them. Estimates.
_OWNED_WINDOW_BYTES = 64
_OWNED_BYTES = 1 << 19
_WINDOW_BYTES_AN_OWNER = 4  # with more owners than this allows, they would do little but read the indices
_SIFT_CYCLES = 2
_BATCH = 256  # index vectors that an owner sifts at a time

Point = dict[int, Expr]  # a position along each of some dimensions of the updates


@frozen
class Axes:
    """The dimensions of a scatter's updates, by their roles. Those of size one take no loop and are left out."""

    op: Instruction

    @property
    def indices(self) -> Instruction:
        return self.op.operands[len(self.op.shapes)]

    @property
    def updates(self) -> tuple[Instruction, ...]:
        return self.op.operands[len(self.op.shapes) + 1 :]

    def sizes(self, axes: Sequence[int]) -> list[int]:
        return [self.updates[0].dims[axis] for axis in axes]

    @cached_property
    def of_indices(self) -> dict[int, int]:
        """The update dimension that each dimension of the indices runs along."""
        ours = [d for d in range(self.updates[0].shape.rank) if d not in self.op["update_window_dims"]]
        theirs = [d for d in range(self.indices.shape.rank) if d != self.op["index_vector_dim"]]
        return dict(zip(theirs, ours, strict=True))

    @cached_property
    def of_operand(self) -> dict[int, int]:
        """The update dimension that each window or batching dimension of the operand runs along."""
        op = self.op
        batching = zip(op["input_batching_dims"], op["scatter_indices_batching_dims"], strict=True)
        found = {d: self.of_indices[source] for d, source in batching}
        kept = [d for d in range(op.shape.rank) if d not in found and d not in op["inserted_window_dims"]]
        found.update(zip(kept, op["update_window_dims"], strict=True))
        return {d: axis for d, axis in sorted(found.items()) if self.updates[0].dims[axis] > 1}

    def window(self, dimension: int) -> int:
        return self.updates[0].dims[self.of_operand[dimension]] if dimension in self.of_operand else 1

    def source(self, point: Point) -> Index:
        """The index of an update."""
        return tuple(point.get(axis, ZERO) for axis in range(self.updates[0].shape.rank))

    def target(self, origin: Mapping[int, Expr], source: Index) -> Index:
        """The element that the update at `source` reaches, in the window that starts at `origin`."""
        return tuple(
            origin.get(d, ZERO) + (source[self.of_operand[d]] if d in self.of_operand else 0)
            for d in range(self.op.shape.rank)
        )

    def start_index(self, component: int, point: Point) -> Index:
        """Where one component of a window's start lies in the indices."""
        along = self.of_indices
        return tuple(
            point.get(along[k], ZERO) if k in along else constant(component) for k in range(self.indices.shape.rank)
        )

    def starts(self, source: Index) -> dict[int, Expr]:
        """The start of the window of the update at `source`, if it lies inside the operand."""
        point, indexed = dict(enumerate(source)), enumerate(self.op["scatter_dims_to_operand_dims"])
        return {
            d: runtime_value(self.indices, self.start_index(n, point), 0, self.op.dims[d] - self.window(d))
            for n, d in indexed
        }

    def accesses(
        self, source: Index, targets: Iterable[Instruction], *where: Constraint
    ) -> tuple[list[Access], list[Access]]:
        """What combining the update at `source` reads and writes."""
        at, components = self.target(self.starts(source), source), range(len(self.op["scatter_dims_to_operand_dims"]))
        reads = [Access(update, source, where) for update in self.updates]
        reads += [Access(self.indices, self.start_index(n, dict(enumerate(source)))) for n in components]
        return reads, [Access(target, at, where) for target in targets]

    @cached_property
    def outer(self) -> list[int]:
        """The batching axes, and the free window axes that are more major in the operand than all that is indexed."""
        indexed = self.op["scatter_dims_to_operand_dims"]
        first = min((d for d in indexed if self.op.dims[d] > 1), default=-1)
        batching = self.op["input_batching_dims"]
        return [axis for d, axis in self.of_operand.items() if d in batching or d < first]

    @cached_property
    def serial(self) -> list[int]:
        """The axes along which updates may collide."""
        return [a for a in self.of_indices.values() if a not in self.outer and self.updates[0].dims[a] > 1]

    @cached_property
    def inner(self) -> list[int]:
        return [axis for axis in self.of_operand.values() if axis not in self.outer]

    @cached_property
    def contiguous(self) -> list[int]:
        """The trailing inner axes that cover one run of memory."""
        run: list[int] = []
        for d in reversed([d for d, size in enumerate(self.op.dims) if size > 1]):
            if self.of_operand.get(d) not in self.inner:
                break
            if run and math.prod(self.sizes(run)) * self.window(d) > _SHORT_WINDOW:
                break
            run.insert(0, self.of_operand[d])
            if self.window(d) < self.op.dims[d]:
                break
        return run


def may_fuse(op: Instruction, number: int) -> bool:
    """Whether the indices or updates `number` are better computed here, perhaps in few lanes, than stored."""
    axes = Axes(op)
    run = math.prod(axes.sizes(axes.contiguous)) * op.dtype.bytes
    return is_cheap(op.operands[number]) or (number > len(op.shapes) and run >= _OWNED_WINDOW_BYTES)


def sole_scatter(fusion: Fusion) -> Instruction | Refusal:
    """The scatter that `fusion` consists of, if its combiner can run in lanes."""
    op = sole_hero(fusion, ("scatter",), "a scatter")
    if isinstance(op, Refusal):
        return op
    if not elemental.is_lanewise(op["body"]):
        return Refusal(f"the combiner of {op.name} holds more than elementwise ops on scalars")
    return op


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    """An accumulator that is not its operand's own buffer is filled first."""
    op = sole_scatter(fusion)
    if isinstance(op, Refusal):
        return op
    live, count = live_results(fusion), len(op.shapes)
    taken = set(post_order(op.operands[count:], set(fusion.inputs)))
    aliases, fills = {}, []
    accumulators = [live.get(n) or workspace("unused", shape.dtype, *shape.dims) for n, shape in enumerate(op.shapes)]
    for number, operand in enumerate(op.operands[:count]):
        if number in live and operand in fusion.inputs and operand not in taken:
            aliases[fusion.outputs.index(live[number])] = fusion.inputs.index(operand)
            taken.add(operand)
        else:
            fills.append(backend.fill(fusion, operand, accumulators[number]))
    combining = _combining(Axes(op), accumulators, 3 + len(fusion.instructions), backend.config)
    dead = [value for number, value in enumerate(accumulators) if number not in live]
    return KernelPlan(
        fusion, op, allocate(Storage.ARENA, dead, *in_turn(*fills, combining)), "it is a scatter", aliases
    )


def _combining(axes: Axes, accumulators: Sequence[Instruction], cycles: float, config: Config) -> Schedule:
    """Work groups take `rows` steps of the last outer axis, or are owners of ranges of the first indexed dimension."""
    lanes, rows = min(config.lanes(value.dtype) for value in accumulators), _rows(axes)
    sizes, first = axes.sizes(axes.outer), axes.op["scatter_dims_to_operand_dims"][0]
    place = identity_index([*sizes[:-1], sizes[-1] // rows] if sizes else [], "outer")
    owner, serial = counter("owner", _owners(axes, config)), identity_index(axes.sizes(axes.serial), "update")
    row, inner = counter("row", rows), identity_index(axes.sizes(axes.inner), "element")
    span = -(-axes.op.dims[first] // (owner.high + 1))
    owned = workspace("owned", S64, _BATCH)

    def outer(place: Index, row: Expr | int) -> Point:
        return dict(zip(axes.outer, [*place[:-1], place[-1] * rows + row] if place else [], strict=True))

    def emit(kernel: KernelBuilder, site: Site) -> None:
        buffers, points = [kernel.outputs[a] for a in accumulators], [outer(site.each(place), n) for n in range(rows)]

        def apply(steps: Sequence[Expr]) -> None:
            own = dict(zip(axes.serial, steps, strict=True))
            _apply_window(kernel, axes, lanes, buffers, [point | own for point in points], checked=bool(owner.terms))

        if owner.terms:
            _each_owned(kernel, axes, points[0], site(owner) * span, span, kernel.stored[owned].memory, apply)
        else:
            apply(site.each(serial))

    source = axes.source(outer(place, row) | dict(zip((*axes.serial, *axes.inner), (*serial, *inner), strict=True)))
    cycles *= rows * math.prod(axes.sizes(axes.inner)) / min(lanes, math.prod(axes.sizes(axes.contiguous)))
    if not owner.terms:
        accesses = axes.accesses(source, accumulators)
        core = Primitive("combine a window", emit, (row, *inner), *accesses, cycles, Repeats.COMBINE)
        return groups(place, *loops(Role.SERIAL, serial, core))
    accesses = axes.accesses(source, accumulators, below(axes.starts(source)[first] - owner * span, span))
    cycles = math.prod(axes.sizes(axes.serial)) * (_SIFT_CYCLES + cycles / (owner.high + 1))
    name, tile = "combine the windows that land in this owner's range", (*serial, row, *inner)
    core = Primitive(name, emit, tile, *accesses, cycles, Repeats.COMBINE)
    return groups([*place, owner], *allocate(Storage.SCRATCH, [owned], core))


def _rows(axes: Axes) -> int:
    if not axes.outer or axes.inner or axes.outer[-1] in axes.of_indices.values():
        return 1
    size = axes.sizes(axes.outer)[-1]
    return next(rows for rows in range(_ROWS_AT_ONCE, 0, -1) if size % rows == 0)


def _owners(axes: Axes, config: Config) -> int:
    op, first = axes.op, axes.op["scatter_dims_to_operand_dims"][0]
    window_bytes = math.prod(axes.sizes(axes.inner)) * op.dtype.bytes
    wide, most = window_bytes >= _OWNED_WINDOW_BYTES, window_bytes // _WINDOW_BYTES_AN_OWNER
    if not config.threaded or not wide or axes.updates[0].shape.bytes < _OWNED_BYTES or axes.window(first) > 1:
        return 1
    return min(-(-config.threads // math.prod(axes.sizes(axes.outer))), op.dims[first], most)


def window_starts(kernel: KernelBuilder, axes: Axes, point: Point) -> tuple[dict[int, Value], Value]:
    """Where a window starts along each indexed dimension, and whether all of it lies inside the operand."""
    op, starts, checks = axes.op, {}, []
    for component, d in enumerate(op["scatter_dims_to_operand_dims"]):
        # In 64 unsigned bits a negative start is a huge one, and no bound overflows.
        starts[d] = kernel.value(axes.indices, axes.start_index(component, point)).to(S64).to(U64)
        checks.append(starts[d] <= op.dims[d] - axes.window(d))
    return starts, reduce(operator.and_, checks)


def window_origin(kernel: KernelBuilder, axes: Axes, starts: Mapping[int, Value]) -> dict[int, Expr]:
    """The starts as indices, where the window is known to lie inside the operand."""
    return {d: position(kernel, start, axes.op.dims[d] - axes.window(d) + 1) for d, start in starts.items()}


def _apply_window(
    kernel: KernelBuilder, axes: Axes, lanes: int, buffers: list[Buffer], points: list[Point], checked: bool
) -> None:
    """Combine the windows at `points`, which share an index vector."""
    op = axes.op
    starts, inside = window_starts(kernel, axes, points[0])

    def combine(point: Point) -> None:
        source = axes.source(point)
        target = axes.target(origin, source)
        old = [buffer.load(target) for buffer in buffers]
        new = elemental.call(op["body"], [*old, *(kernel.value(update, source) for update in axes.updates)])
        for buffer, value in zip(buffers, new, strict=True):
            buffer.store(target, value)

    run, looped = axes.contiguous, [axis for axis in axes.inner if axis not in axes.contiguous]
    with nullcontext() if checked else kernel.builder.when(inside):
        origin = window_origin(kernel, axes, starts)
        with nested_loops(kernel, axes.sizes(looped)) as steps:

            def vector(along: Expr) -> None:
                within = dict(zip([*looped, *run], [*steps, *delinearize(along, axes.sizes(run))], strict=True))
                for point in points:
                    combine(point | within)

            each_vector(kernel, math.prod(axes.sizes(run)), lanes, vector)


def _each_owned(
    kernel: KernelBuilder,
    axes: Axes,
    row: Point,
    start: Expr,
    span: int,
    owned: Memory,
    apply: Callable[[Sequence[Expr]], None],
) -> None:
    """Apply the windows that land in `span` from `start`. Listing them first avoids an unpredictable branch."""
    builder = kernel.builder
    first, sizes = axes.op["scatter_dims_to_operand_dims"][0], axes.sizes(axes.serial)
    total, low = math.prod(sizes), kernel.indices.value(start).to(U64)

    def sift(step: Expr, count: list[Value]) -> list[Value]:
        starts, inside = window_starts(
            kernel, axes, row | dict(zip(axes.serial, delinearize(step, sizes), strict=True))
        )
        owned.store(count[0], kernel.indices.value(step).to(S64))
        return [count[0] + (inside & (starts[first] - low < span)).to(INDEX)]

    with kernel.loop(0, -(-total // _BATCH)) as batch:
        (count,) = kernel.fold(batch * _BATCH, (batch + 1) * _BATCH, [builder.index(0)], sift, range(total))
        with builder.loop(0, count) as k:
            apply(delinearize(position(kernel, owned.load(k), total), sizes))


EMITTER = Emitter("scatter", plan)
