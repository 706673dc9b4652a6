"""The scatter emitter: threads cover the updates, and combine them into the operand's own buffer.

A commutative combiner uses atomics. With any other the order matters, and is the CPU's. One thread applies a few
updates that could meet. Many are sorted by the element that they reach, and each element gets a thread.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.sort.bitonic import ArenaTable, Order, RecordSource, Sorter
from emitters.gpu.target import GpuTarget, gpu_of
from emitters.gpu.teams import Team, Teams
from emitters.heroes.scatter import Axes, sole_scatter, window_origin, window_starts
from emitters.heroes.solo import live_results, position
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import allocate, groups, in_turn, loop, loops, where
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Repeats, Role, Schedule, Storage
from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import Value, marks
from emitters.values.monoid import commutative_opcodes
from emitters.values.site import Site
from hlo import dtypes
from hlo.dtypes import PRED, S32, U8, U64
from hlo.ir import Instruction, post_order
from indexing.expr import ZERO, Constraint, Expr, Index, variable
from indexing.reads import delinearize, identity_index, linearize, offset_in

LONGEST_SERIAL = 256  # an estimate: up to so many updates cost one thread about as much as a launch does
_NUMBERS = 1 << 32

# The kind of atomic for signed and for unsigned integers.
_INTEGER_ATOMICS = {
    "add": ("addi", "addi"),
    "and": ("andi", "andi"),
    "or": ("ori", "ori"),
    "maximum": ("maxs", "maxu"),
    "minimum": ("mins", "minu"),
}
# `arith.AtomicRMWKind`, in the order of its numbers.
ATOMIC_KINDS = ("addf", "addi", "andi", "assign", "maximumf", "maxnumf", "maxs", "maxu", "minimumf", "minnumf", "mins",
                "minu", "mulf", "muli", "ori")  # fmt: skip


def colliding_axes(axes: Axes) -> list[int]:
    """The axes of the updates along which two of them may reach one element, those of the indices first."""
    indexed = axes.op["scatter_dims_to_operand_dims"]
    return [*axes.serial, *(axis for d, axis in axes.of_operand.items() if d in indexed)] if axes.serial else []


def atomic_opcodes(axes: Axes) -> Sequence[str]:
    """For each array, how it is combined, if updates may meet and their order does not matter."""
    return (commutative_opcodes(axes.op["body"]) if colliding_axes(axes) else None) or ()


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    """Threads share out the parallel axes of the updates, and each loops over the serial ones."""
    op = sole_scatter(fusion)
    if isinstance(op, Refusal):
        return op
    axes, live, count, gpu = Axes(op), live_results(fusion), len(op.shapes), gpu_of(backend.config)
    colliding, atomics = colliding_axes(axes), atomic_opcodes(axes)
    if len(live) < count and not atomics:
        return Refusal(f"{op.name} combines several arrays, and not all of them are results")
    aliases, taken = {}, set(post_order(op.operands[count:], set(fusion.inputs)))
    for number, result in live.items():
        if op.operands[number] not in fusion.inputs or op.operands[number] in taken:
            return Refusal(f"{op.name} does not update a buffer of its own")
        taken.add(op.operands[number])
        aliases[fusion.outputs.index(result)] = fusion.inputs.index(op.operands[number])
    trusted = op["unique_indices"] and math.prod(axes.sizes(colliding)) > LONGEST_SERIAL
    alone = gpu.threads == 1  # its array may be in local memory, which has no atomics
    serial = () if (atomics or trusted) and not alone else tuple(colliding)
    sortable = op.shape.size < _NUMBERS and 0 < axes.updates[0].shape.size < Sorter.LONGEST
    if math.prod(axes.sizes(serial)) > LONGEST_SERIAL and sortable and not alone:
        schedule = _in_sorted_runs(axes, live, gpu)
        return KernelPlan(fusion, op, schedule, "it is a scatter whose order matters", aliases)
    parallel = tuple(axis for axis in range(axes.updates[0].shape.rank) if axis not in serial)
    count, width = math.prod(axes.sizes(parallel)), gpu.subgroup
    if not axes.updates[0].shape.size:
        return KernelPlan(fusion, op, (), f"{op.name} has no updates", aliases)
    threads = min(gpu.threads, -(-count // width) * width)
    sizes = {"group": -(-count // threads), "thread": threads, "update": count}
    group, thread, update = (variable(name, 0, size - 1) for name, size in sizes.items())
    steps, spread = identity_index(axes.sizes(serial), "step"), delinearize(update, axes.sizes(parallel))
    own = axes.source(dict(zip((*parallel, *serial), (*spread, *steps), strict=True)))

    def emit(kernel: GpuKernel, site: Site) -> None:
        source, buffers = site.each(own), {n: kernel.outputs[result] for n, result in sorted(live.items())}
        starts, inside = window_starts(kernel, axes, dict(enumerate(source)))
        with kernel.builder.when(inside):
            target = axes.target(window_origin(kernel, axes, starts), source)
            updates = {n: kernel.value(axes.updates[n], source) for n in buffers}
            if atomics:
                for n, buffer in buffers.items():
                    _combine_atomically(kernel, buffer, target, atomics[n], updates[n])
            else:
                old = [buffer.load(target) for buffer in buffers.values()]
                for n, value in enumerate(elemental.call(op["body"], [*old, *updates.values()])):
                    buffers[n].store(target, value)

    name = "combine an update" + (" atomically" if atomics and not alone else "")
    core = Primitive(name, emit, (ZERO,), *axes.accesses(own, live.values()), cycles=1, repeats=Repeats.COMBINE)
    body = where(update, group * threads + thread, *loops(Role.SERIAL, steps, core))
    return KernelPlan(fusion, op, groups([group], *loop(Role.THREAD, thread, *body)), "it is a scatter", aliases)


def _in_sorted_runs(axes: Axes, live: dict[int, Instruction], gpu: GpuTarget) -> Schedule:
    """A record is the offset that an update reaches, and then its number. Windows move as one along the `free` axes."""
    op, colliding, rank = axes.op, colliding_axes(axes), axes.updates[0].shape.rank
    batching = [axis for axis in axes.of_indices.values() if axis not in colliding]
    numbered, free = [*batching, *colliding], [a for a in range(rank) if a not in (*batching, *colliding)]
    count, width = (math.prod(axes.sizes(each)) for each in (numbered, free))
    table, teams, size = ArenaTable.of([U64], 1, count), Teams.of(gpu, count * width), op.shape.size

    def source_of(number: Expr, within: Expr = ZERO) -> Index:
        places = (*delinearize(number, axes.sizes(numbered)), *delinearize(within, axes.sizes(free)))
        return axes.source(dict(zip((*numbered, *free), places, strict=True)))

    def target_of(kernel: GpuKernel, source: Index) -> tuple[Index, Value]:
        starts, inside = window_starts(kernel, axes, dict(enumerate(source)))
        starts = {d: inside.select(start, 0) for d, start in starts.items()}
        return axes.target(window_origin(kernel, axes, starts), source), inside

    def record(kernel: GpuKernel, _: Expr, number: Expr) -> list[Value]:
        target, inside = target_of(kernel, source_of(number))
        offset = inside.select(kernel.indices.value(linearize(target, op.dims)).to(U64), size)
        return [offset * _NUMBERS + kernel.indices.value(number).to(U64)]

    def emit(kernel: GpuKernel, site: Site) -> None:
        builder, buffers = kernel.builder, [kernel.outputs[result] for _, result in sorted(live.items())]

        def word(place: Value) -> Value:
            return table.load(kernel, ZERO, position(kernel, place.max(0).min(count - 1), count))[0]

        def source_at(place: Value) -> Index:
            return source_of(position(kernel, word(place) % _NUMBERS, count), task % width)

        def combine(carried: list[Value]) -> list[Value]:
            source = source_at(carried[0])
            updates = [kernel.value(update, source) for update in axes.updates]
            return [carried[0] + 1, *elemental.call(op["body"], [*carried[1:], *updates])]

        with Team(teams, kernel, site).storing() as task:
            first = kernel.indices.value(task // width).to(S32)
            offset = word(first) / _NUMBERS
            with builder.when((offset < size) & (first.eq(0) | (word(first - 1) / _NUMBERS).ne(offset))):
                target = target_of(kernel, source_at(first))[0]
                end, *values = builder.while_(
                    [first, *(buffer.load(target) for buffer in buffers)],
                    lambda carried: (carried[0] < count) & (word(carried[0]) / _NUMBERS).eq(offset),
                    combine,
                )
                end.raw.owner.attributes[marks.TRIPS] = builder.attribute(f"{count} : i64")
                for buffer, value in zip(buffers, values, strict=True):
                    buffer.store(target, value)

    def indices(_: Expr, number: Expr, *where: Constraint) -> list[Access]:
        return [read._replace(where=where) for read in axes.accesses(source_of(number), ())[0][len(axes.updates) :]]

    reads, writes = axes.accesses(source_of(teams.task // width, teams.task % width), live.values(), teams.is_real)
    core = Primitive("combine the updates of an element in order", emit, (ZERO,), reads, writes, 1, Repeats.COMBINE)
    order = Order((U64,), lambda _, __, a, b: ([a[0].min(b[0])], [a[0].max(b[0])]))
    sort = Sorter(gpu, order, 1).schedule(RecordSource(count, record, indices), table.sink)
    return allocate(Storage.ARENA, table.arrays, *in_turn(sort, teams.schedule(core)))


def _combine_atomically(kernel: GpuKernel, buffer: Buffer, index: Index, opcode: str, update: Value) -> None:
    """One instruction where the device has it, and otherwise a loop of compare and swap."""
    builder, dtype = kernel.builder, buffer.memory.dtype
    at, update, kind = kernel.indices.value(offset_in(buffer.shape, index)).raw, elemental.convert(update, dtype), None
    if dtype.is_integer and dtype.bits >= 32 and opcode in _INTEGER_ATOMICS:
        kind = _INTEGER_ATOMICS[opcode][not dtype.is_signed]
    elif dtype.is_float and dtype.bits >= 32 and opcode == "add" and kernel.gpu.name != "vulkan":
        kind = None if kernel.config.strict_ieee else "addf"  # the instruction flushes subnormals
    if kernel.gpu.threads == 1:
        buffer.store(index, elemental.apply(opcode, [buffer.load(index), update]))
        return
    if kind:
        attributes = {"kind": builder.attribute(f"{ATOMIC_KINDS.index(kind)} : i64")}
        builder.op("memref.atomic_rmw", [update.raw, buffer.memory.raw, at], [update.raw.type], attributes)
        return
    word = dtypes.unsigned(8 * dtype.bytes)
    op: ir.Operation = builder.op(
        "memref.generic_atomic_rmw", [kernel.as_integers(buffer), at], [builder.type(word)], None, 1
    )
    block = builder.block(op, 0, [builder.type(word)])
    with builder.inside(block):
        old = elemental.conversion.reinterpret(Value(builder, block.arguments[0], word), dtype)
        new = elemental.apply(opcode, [old, update])
        bits = new.to(U8) if dtype is PRED else new.bitcast(word)
        builder.op("memref.atomic_yield", [(bits & (1 << dtype.bits) - 1 if dtype.bits < 8 else bits).raw])


EMITTER = Emitter("scatter", plan)
