"""Long scans in two levels, for threads and for accuracy. The split depends on the shape alone."""

from __future__ import annotations

import math

from emitters.heroes.tiled.scan import SHORT_CHAIN
from emitters.values.monoid import commutative_opcodes, identity
from hlo import ops
from hlo.dtypes import F32, F64
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite
from hlo.passes.simplify.bodies import apply_body

# Estimates for a CPU.
_LARGE = 1 << 18  # elements, below which one thread is done sooner than two passes are
_PART = 1 << 14  # elements
_ENOUGH_LINES = 8
_STRIP = 256  # columns that one work group takes
_NARROW = 8  # columns, up to which lanes do better to run along the scanned axis


def split_long_scans(computation: Computation) -> Computation:
    def rule(op: Instruction) -> Instruction | None:
        if op.opcode != "cumulative":
            return None
        outer, inner = math.prod(op.dims[: op["dimension"]]), math.prod(op.dims[op["dimension"] + 1 :])
        if op.shape.size < _LARGE or (outer * max(1, inner // _STRIP) >= _ENOUGH_LINES and not 1 < inner <= _NARROW):
            return in_parts(op, op.dims[op["dimension"]])
        return in_parts(op, max(SHORT_CHAIN, _PART // inner), axis_last=inner <= _NARROW)

    return (
        rewrite(computation, rule) if any(op.opcode == "cumulative" for op in computation.instructions) else computation
    )


def _drifts(op: Instruction) -> bool:
    """Whether the error grows with the length of a chain of steps, and the emitters do not compensate for it."""
    opcodes = commutative_opcodes(op["body"])
    return (
        op.dtype.is_float and opcodes not in (("maximum",), ("minimum",)) and not (opcodes and op.dtype in (F32, F64))
    )


def in_parts(op: Instruction, step: int, axis_last: bool = False) -> Instruction:
    """Scan each run of about `step` by itself, scan the runs' totals, and combine each run with those before it.

    With `axis_last`, a run is scanned transposed.
    """
    (source, init), axis, reverse, body = op.operands, op["dimension"], op["reverse"], op["body"]
    length, opcodes = op.dims[axis], commutative_opcodes(body)
    step = min(step, SHORT_CHAIN // 2) if _drifts(op) and length > SHORT_CHAIN else step
    step = next((size for size in range(step, step // 2, -1) if length % size == 0), step)
    if length < 2 * step or apply_body(body, [init, init]) is None:
        return op
    # Any other body is given its identity as the init, which the spec lets a window use any number of times.
    neutral = ops.constant(identity(opcodes[0], op.dtype), op.dtype) if opcodes else init
    others = [d for d in range(op.shape.rank + 1) if d != axis + 1]
    order = [*others, axis + 1] if axis_last else list(range(op.shape.rank + 1))

    def take(array: Instruction, along: int, start: int, stop: int) -> Instruction:
        """A slice along the scanned axis, with positions counted in the scan's direction."""
        size = array.dims[along]
        return ops.slice_along(array, along, *((size - stop, size - start) if reverse else (start, stop)))

    def joined(*pieces: Instruction) -> Instruction:
        return ops.concatenate(pieces[::-1] if reverse else pieces, axis)

    def scanned(start: int, count: int, size: int) -> Instruction:
        runs = ops.reshape(take(source, axis, start, start + count * size), resized(count, size))
        runs = ops.transpose(runs, order)
        local = op.replace([runs, neutral], runs.shape, dimension=order.index(axis + 1))
        return ops.transpose(local, map(order.index, range(len(order))))

    def after(before: Instruction, local: Instruction) -> Instruction:
        pair = ops.broadcast(before, local.dims, others), local
        (whole,) = apply_body(body, pair[::-1] if reverse else pair) or []
        return ops.reshape(whole, resized(local.dims[axis] * local.dims[axis + 1]))

    def resized(*sizes: int) -> tuple[int, ...]:
        return (*op.dims[:axis], *sizes, *op.dims[axis + 1 :])

    parts, rest = divmod(length, step)
    runs = scanned(0, parts, step)
    totals = ops.reshape(take(runs, axis + 1, step - 1, step), resized(parts))
    totals = in_parts(op.replace([totals, init], totals.shape), parts)
    whole = after(joined(ops.broadcast(init, resized(1), ()), take(totals, axis, 0, parts - 1)), runs)
    return joined(whole, after(take(totals, axis, parts - 1, parts), scanned(parts * step, 1, rest))) if rest else whole
