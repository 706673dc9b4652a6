"""A scatter or a sort whose region holds control flow or arrays becomes a loop around that region.

Their emitters evaluate a region in every lane at once, which only elementwise ops on scalars allow.
"""

from __future__ import annotations

import math

from hlo import ops
from hlo.dtypes import PRED, S32, S64, U64
from hlo.ir import Computation, Instruction
from hlo.passes.expand.array import Array
from hlo.passes.expand.mapping import apply_elementwise, element, repeat, with_element
from hlo.passes.rewrite import rewrite_opcodes
from hlo.shape import Shape

_LANEWISE = ("broadcast", "reshape", "transpose", "reverse", "slice")


def loop_over_regions(computation: Computation) -> Computation:
    def rule(op: Instruction) -> list[Instruction] | None:
        (region,) = op.computations()
        if all(map(_is_lanewise, region.instructions)) or any(0 in operand.dims for operand in op.operands):
            return None
        return _scatter(op) if op.opcode == "scatter" else _sort(op)

    return rewrite_opcodes(computation, ("scatter", "sort"), rule)


def _is_lanewise(op: Instruction) -> bool:
    scalar = len(op.shapes) == 1 and op.shape.size == 1
    return scalar and (op.kind in ("source", "elementwise") or op.opcode in _LANEWISE)


def _scatter(op: Instruction) -> list[Instruction]:
    """One element at a time, in the order of the index vectors."""
    count, windows = len(op.shapes), op["update_window_dims"]
    batch = [d for d in range(op.operands[-1].shape.rank) if d not in windows]
    sources = [*op.operands[count + 1 :], *_destinations(op, batch)]
    flat = [ops.reshape(ops.transpose(x, [*batch, *windows]), [x.shape.size]) for x in sources]

    def step(number: Instruction, *arrays: Instruction) -> list[Instruction]:
        *updates, offset, inside = (element(array, number) for array in arrays[count:])
        old = [element(array, offset) for array in arrays[:count]]
        scalars = [value.shape for value in old]
        # A dropped update never reaches the region, where it might start a loop that has no end.
        keep = ops.computation("keep", scalars * 2, lambda *values: values[:count])
        operands = [ops.convert(inside, S32), *old, *updates]
        new = ops.results(Instruction("case", scalars, operands, {"branches": (keep, op["body"])}))
        written = [with_element(array, offset, value) for array, value in zip(arrays, new, strict=False)]
        return [*written, *arrays[count:]]

    inputs = [ops.reshape(x, [x.shape.size]) for x in op.operands[:count]]
    return [ops.reshape(x, op.dims) for x in repeat(flat[0].shape.size, [*inputs, *flat], step)[:count]]


def _destinations(op: Instruction, batch: list[int]) -> tuple[Instruction, Instruction]:
    """For each element of the updates, its offset in the operand, and whether its whole window lies inside."""
    indices, dims, vector_dim = op.operands[len(op.shapes)], op.operands[-1].dims, op["index_vector_dim"]
    dropped = (*op["inserted_window_dims"], *op["input_batching_dims"])
    windows = dict(zip((d for d in range(op.shape.rank) if d not in dropped), op["update_window_dims"], strict=True))
    batching = zip(op["input_batching_dims"], op["scatter_indices_batching_dims"], strict=True)
    along = windows | {d: batch[source - (source > vector_dim)] for d, source in batching}
    offset, inside = Array(ops.full(Shape(S64, dims), 0)), Array(ops.full(Shape(PRED, dims), True))
    for d, axis in along.items():
        offset += Array.iota(S64, dims, axis) * math.prod(op.dims[d + 1 :])
    for number, d in enumerate(op["scatter_dims_to_operand_dims"]):
        column = ops.slice_along(indices, vector_dim, number, number + 1) if vector_dim < len(indices.dims) else indices
        start = Array(column).reshape(*(dims[axis] for axis in batch)).astype(S64).broadcast(dims, batch)
        inside &= start.view(U64) <= op.dims[d] - (dims[windows[d]] if d in windows else 1)
        offset += start * math.prod(op.dims[d + 1 :])
    return offset.instruction, inside.instruction


def _sort(op: Instruction) -> list[Instruction]:
    """A bitonic network, one round in each step. Positions travel along to break ties."""
    axis, dims = op["dimension"], op.dims
    masks = [
        mask
        for level in range(1, (dims[axis] - 1).bit_length() + 1)
        for mask in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1))))
    ]
    if not masks:
        return list(op.operands)
    numbers = {
        "offset_dims": tuple(d for d in range(len(dims)) if d != axis),
        "slice_sizes": tuple(1 if d == axis else size for d, size in enumerate(dims)),
        "index_vector_dim": 1,
        **dict.fromkeys(("collapsed_slice_dims", "start_index_map"), (axis,)),
        **dict.fromkeys(("operand_batching_dims", "start_indices_batching_dims"), ()),
    }

    def step(number: Instruction, *arrays: Instruction) -> list[Instruction]:
        own = Array.iota(S64, [dims[axis]], 0)
        partner = own ^ Array(element(ops.constant(masks, S64), number)).broadcast(own.dims)
        partner = (partner < dims[axis]).where(partner, own)

        def gathered(places: Array) -> list[Instruction]:
            return [Instruction("gather", x.shape, [x, places.instruction], numbers) for x in arrays]

        def precedes(first: list[Instruction], second: list[Instruction]) -> Array:
            arguments = [x for pair in zip(first[:-1], second[:-1], strict=True) for x in pair]
            return Array(apply_elementwise(op["comparator"], arguments)[0])

        low, high = (gathered(own.apply(end, partner)) for end in ("minimum", "maximum"))
        swap = (Array(high[-1]) < Array(low[-1])).where(~precedes(low, high), precedes(high, low))
        return [swap.where(Array(y), Array(x)).instruction for x, y in zip(arrays, gathered(partner), strict=True)]

    return repeat(len(masks), [*op.operands, ops.iota(Shape(S64, dims), axis)], step)[:-1]
