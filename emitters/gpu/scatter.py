"""The scatter emitter: threads cover the updates, and combine them into the operand's own buffer.

A commutative combiner uses atomics. With any other the order matters, so one thread applies all the updates that
could meet, in the order that the CPU does.
"""

from __future__ import annotations

import math

from mlir import ir

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import THREADS, gpu_of
from emitters.heroes.scatter import Axes, sole_scatter, window_origin, window_starts
from emitters.heroes.solo import live_results
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import groups, loop, loops, where
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Primitive, Repeats, Role
from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.monoid import commutative_opcodes
from emitters.values.site import Site
from hlo import dtypes
from hlo.dtypes import PRED, U8
from hlo.ir import post_order
from indexing.expr import ZERO, Index, variable
from indexing.reads import delinearize, identity_index, offset_in

LONGEST_SERIAL = 256  # an estimate: up to so many updates cost one thread about as much as a launch does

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


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    """Threads share out the parallel axes of the updates, and each loops over the serial ones."""
    op = sole_scatter(fusion)
    if isinstance(op, Refusal):
        return op
    axes, live, count = Axes(op), live_results(fusion), len(op.shapes)
    colliding = colliding_axes(axes)
    atomics = commutative_opcodes(op["body"]) if colliding else ()
    if len(live) < count and not atomics:
        return Refusal(f"{op.name} combines several arrays, and not all of them are results")
    aliases, taken = {}, set(post_order(op.operands[count:], set(fusion.inputs)))
    for number, result in live.items():
        if op.operands[number] not in fusion.inputs or op.operands[number] in taken:
            return Refusal(f"{op.name} does not update a buffer of its own")
        taken.add(op.operands[number])
        aliases[fusion.outputs.index(result)] = fusion.inputs.index(op.operands[number])
    trusted = op["unique_indices"] and math.prod(axes.sizes(colliding)) > LONGEST_SERIAL
    serial = () if atomics or trusted else tuple(colliding)
    parallel = tuple(axis for axis in range(axes.updates[0].shape.rank) if axis not in serial)
    count, width = math.prod(axes.sizes(parallel)), gpu_of(backend.config).subgroup
    if not axes.updates[0].shape.size:
        return KernelPlan(fusion, op, (), f"{op.name} has no updates", aliases)
    threads = min(THREADS, -(-count // width) * width)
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

    name = "combine an update" + (" atomically" if atomics else "")
    core = Primitive(name, emit, (ZERO,), *axes.accesses(own, live.values()), cycles=1, repeats=Repeats.COMBINE)
    body = where(update, group * threads + thread, *loops(Role.SERIAL, steps, core))
    return KernelPlan(fusion, op, groups([group], *loop(Role.THREAD, thread, *body)), "it is a scatter", aliases)


def _combine_atomically(kernel: GpuKernel, buffer: Buffer, index: Index, opcode: str, update: Value) -> None:
    """One instruction where the device has it, and otherwise a loop of compare and swap."""
    builder, dtype = kernel.builder, buffer.memory.dtype
    at, update, kind = kernel.indices.value(offset_in(buffer.shape, index)).raw, elemental.convert(update, dtype), None
    if dtype.is_integer and dtype.bits >= 32 and opcode in _INTEGER_ATOMICS:
        kind = _INTEGER_ATOMICS[opcode][not dtype.is_signed]
    elif dtype.is_float and dtype.bits >= 32 and opcode == "add" and kernel.gpu.name != "vulkan":
        kind = None if kernel.config.strict_ieee else "addf"  # the instruction flushes subnormals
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
