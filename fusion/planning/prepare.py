"""Rewrites that shape a computation for fusion, one computation at a time."""

from __future__ import annotations

import math

from emitters.ir.fusion import producer
from emitters.ir.reductions import fold_length
from emitters.values.monoid import Monoid, identity
from fusion.planning.heroes import updated_operands
from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite

# The split of a sum depends on its shape alone, so its bits are the same for every thread count.
_FEW_RESULTS = 8  # rows, or strips of columns, that are too few to keep threads busy
_FEW_FOR_MANY_CORES = 512  # a work group may take eight of them
_MOST_CHAINED = 1 << 16  # a normalisation of this many elements stays in scratch, which is worth more than more groups
_PART = 16384  # elements that one part of a long row folds
_STRIP = 64  # columns that one pass down the rows holds in registers
_BAND = 32  # rows of a part, when the columns are many: few enough for the prefetchers to follow
_MOST_STRIP_ROWS = 2048  # a strip of this many rows stays in the L2 cache through a whole normalisation
_LARGE, _LARGE_IN_TEAM = 1 << 17, 1 << 15  # elements
_LARGER = 1 << 21  # from here, parts are shortened to give many cores enough of them
_CHAIN = 32  # steps of a float reducer before its result joins others, as in XLA


def split_long_reductions(computation: Computation, in_team: bool) -> Computation:
    """Reduce in two steps where one step would leave threads idle, or stride through memory.

    In a loop that keeps a team, one thread would also fetch all rows on every trip, so smaller totals are split.
    """

    def is_large(op: Instruction) -> bool:
        if op.opcode != "reduce":
            return False
        return op.operands[0].shape.size >= (_LARGE_IN_TEAM if in_team and op.shape.size <= 1 else _LARGE)

    def rule(op: Instruction) -> list[Instruction] | None:
        if not is_large(op) or not Monoid.of(op).regroups:
            return None
        dims, reduced = op.operands[0].dims, op["dimensions"]
        axis = next((d for d in reduced if dims[d] > 1), reduced[0])
        behind, columns = fold_length(op) // dims[axis], math.prod(dims[reduced[-1] + 1 :])
        is_chained = (dims, reduced) in normalised and fold_length(op) * min(columns, _STRIP) <= _MOST_CHAINED
        if (dims, reduced) in normalised and columns > _STRIP and fold_length(op) <= _MOST_STRIP_ROWS:
            return None
        if columns > _STRIP and fold_length(op) >= 16 * _BAND:
            rows = _BAND if fold_length(op) <= 128 * _BAND else 4 * _BAND
        elif op.shape.size // min(columns, _STRIP) < (_FEW_RESULTS if is_chained else _FEW_FOR_MANY_CORES):
            size = op.operands[0].shape.size
            rows = (_PART // 4 if size < _LARGE or _LARGER <= size < _FEW_FOR_MANY_CORES * _PART else _PART) // columns
        else:
            return None
        step = max(1, rows // behind)
        step = next((size for size in range(step, step // 2, -1) if dims[axis] % size == 0), step)
        return in_parts(op, axis, step) if step * behind > 1 and 2 * step <= dims[axis] else None

    if any(map(_is_long_chain, computation.instructions)):
        computation = rewrite(computation, in_short_chains)
    if not any(map(is_large, computation.instructions)):
        return computation
    normalised = {
        (op.operands[0].dims, op["dimensions"])
        for op in computation.instructions
        if op.opcode == "reduce" and _is_broadcast_back(op, computation)
    }
    return rewrite(computation, rule)


def _is_long_chain(op: Instruction) -> bool:
    if op.opcode != "reduce" or fold_length(op) <= 8 * _CHAIN or not any(shape.dtype.is_float for shape in op.shapes):
        return False
    return not Monoid.of(op).regroups


def in_short_chains(op: Instruction) -> list[Instruction] | None:
    """A float reducer that must see its elements in order, such as `logaddexp`, as a tree of short folds."""
    if not _is_long_chain(op):
        return None
    while fold_length(op) > 2 * _CHAIN:
        count, dims = len(op.shapes), op.operands[0].dims
        axis = next(d for d in reversed(op["dimensions"]) if dims[d] > 1)
        others = [d - (d > axis) for d in op["dimensions"] if d != axis]
        inputs, inits = op.operands[:count], op.operands[count:]
        partials = ops.reduce(inputs, inits, [axis], op["body"])
        while fold_length(last := producer(partials[0])) > 2 * _CHAIN:
            partials = in_parts(last, axis, _CHAIN)
        if not others:
            return partials
        op = producer(ops.reduce(partials, inits, others, op["body"])[0])
    return ops.results(op)


def _is_broadcast_back(reduce: Instruction, computation: Computation) -> bool:
    """Whether the result meets an array of the operand's shape again, as in a softmax."""
    seen, stack = {reduce}, [reduce]
    while stack:
        for user in computation.users[stack.pop()]:
            if user.opcode == "broadcast" and user.dims == reduce.operands[0].dims:
                return True
            if user.kind in ("elementwise", "movement") and user.shape.size == reduce.shape.size and user not in seen:
                seen.add(user)
                stack.append(user)
    return False


def in_parts(op: Instruction, axis: int, step: int) -> list[Instruction]:
    """Reduce each run of `step` along `axis`, then what is left over, and then those partial results."""
    count, monoid = len(op.shapes), Monoid.of(op)
    inputs, inits, reduced, body = op.operands[:count], op.operands[count:], op["dimensions"], op["body"]
    dims = inputs[0].dims
    neutral = [
        ops.constant(identity(name, t), t) for name, t in zip(monoid.opcodes, monoid.dtypes, strict=False)
    ] or inits

    def partial(start: int, parts: int, size: int) -> list[Instruction]:
        split = (*dims[:axis], parts, size, *dims[axis + 1 :])
        pieces = [ops.reshape(ops.slice_along(x, axis, start, start + parts * size), split) for x in inputs]
        return ops.reduce(pieces, neutral, [d + (d >= axis) for d in reduced], body)

    parts, rest = divmod(dims[axis], step)
    position = axis - sum(d < axis for d in reduced)
    partials = [partial(0, parts, step), *([partial(parts * step, 1, rest)] if rest else [])]
    return ops.reduce(
        [ops.concatenate(each, position) for each in zip(*partials, strict=True)], inits, [position], body
    )


def own_fills(computation: Computation) -> Computation:
    """Give each user that needs a broadcast or an iota in a buffer its own copy.

    Filling a buffer is cheaper than copying one, and the other users go on computing the value in registers.
    """

    def own(value: Instruction) -> Instruction:
        return value.replace() if value.opcode in ("broadcast", "iota") else value

    def rule(op: Instruction) -> Instruction | None:
        count = len(op.operands) if op.opcode in ("while", "case", "custom_call") else len(updated_operands(op))
        operands = (*map(own, op.operands[:count]), *op.operands[count:])
        return None if operands == op.operands else op.replace(operands)

    done = rewrite(computation, rule)
    return Computation(done.name, done.parameters, tuple(map(own, done.roots)), done.effects)
