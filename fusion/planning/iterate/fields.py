"""Small values as fields: one vector across the tile for each element of a value.

Slices, pads and concatenates then vanish, and short sums and products become elementwise ops. A whole loop body can be
one loop over the tile, with no shuffle in it.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence

from emitters.ir.reductions import fold_length
from emitters.values.monoid import Monoid, identity
from hlo import ops
from hlo.dtypes import F32, F64
from hlo.ir import Instruction
from hlo.passes.simplify.bodies import apply_body
from hlo.passes.simplify.movement import constant_starts
from indexing.expr import constant
from indexing.reads import live_reads, range_sizes
from indexing.separable import separable_axes

Position = tuple[int, ...]  # an index of a value, with 0 on the tile's axis
Want = tuple[Instruction, int | None, Position]
Building = Generator[Want, Instruction, Instruction]  # it yields what it needs, and is sent that

STATIC_MOVES = ("broadcast", "reshape", "transpose", "reverse", "slice", "pad", "concatenate")
_MOST_TERMS = 256  # in all the sums of one op


def field_count(value: Instruction, axis: int) -> int:
    return value.shape.size // value.dims[axis]


def positions(value: Instruction, axis: int) -> Iterator[Position]:
    return itertools.product(*(range(1 if d == axis else size) for d, size in enumerate(value.dims)))


def has_field_rule(op: Instruction, axis: int, most_fields: int) -> bool:
    if op.opcode == "get_tuple_element":
        op = op.operands[0]
    if op.kind == "elementwise" or op.opcode in STATIC_MOVES:
        return True
    if op.opcode == "dynamic_update_slice":
        return None not in constant_starts(op.operands[2:], op.dims, op.operands[1].dims)
    if op.opcode not in ("reduce", "dot") or not 0 < fold_length(op) * field_count(op, axis) <= _MOST_TERMS:
        return False
    operands = zip(op.operands, separable_axes(op)[axis], strict=True)
    if any(k is not None and field_count(operand, k) > most_fields for operand, k in operands):
        return False
    if op.opcode == "dot":
        return op.dtype in (F32, F64) and all(operand.dtype is op.dtype for operand in op.operands)
    simple = all(
        inner.kind == "elementwise" or (inner.kind == "source" and not inner.dims) for inner in op["body"].instructions
    )
    return simple and not any(shape.dtype.is_narrow_float for shape in op.shapes)


def widened(field: Instruction, tile: int) -> Instruction:
    """A field that is the same for the whole tile is a scalar, until it meets one that is not."""
    return field if field.dims else ops.broadcast(field, (tile,), ())


def build_field(op: Instruction, axis: int | None, at: Position, tile: int, contracts: bool) -> Building:
    """With `contracts`, a product may go into an FMA."""
    if op.kind == "elementwise":
        operands = []
        for operand in op.operands:
            operands.append((yield operand, axis, at))
        operands = _alike(operands, tile)
        return op.replace(operands, op.shape.with_dims(operands[0].dims))
    if op.opcode in STATIC_MOVES:
        return (yield _reads(op, axis, at)[0])
    if op.opcode == "dynamic_update_slice":
        whole, update, *starts = op.operands
        inside = tuple(
            k - (start or 0) for k, start in zip(at, constant_starts(starts, op.dims, update.dims), strict=True)
        )
        within = all(0 <= k < size for k, size in zip(inside, update.dims, strict=True))
        return (yield (update, axis, inside) if within else (whole, axis, at))
    fold, number = (op.operands[0], op["index"]) if op.opcode == "get_tuple_element" else (op, 0)
    return (yield from _fold(fold, axis, at, tile, contracts))[number]


def _alike(fields: Sequence[Instruction], tile: int) -> list[Instruction]:
    return [widened(field, tile) for field in fields] if any(field.dims for field in fields) else list(fields)


def _reads(op: Instruction, axis: int | None, at: Position, ranges: Position = ()) -> list[Want]:
    axes = (None,) * len(op.operands) if axis is None else separable_axes(op)[axis]
    found = live_reads(op, tuple(map(constant, at)), tuple(map(constant, ranges)))
    return [(op.operands[r.number], axes[r.number], tuple(e.offset for e in r.index)) for r in found]


def _fold(
    op: Instruction, axis: int | None, at: Position, tile: int, contracts: bool
) -> Generator[Want, Instruction, list[Instruction]]:
    count, monoid = len(op.shapes), Monoid.of(op)
    sums = monoid.opcodes == ("add",) and op.dtype.is_float
    totals: list[Instruction] = []
    if op.opcode == "reduce" and not (count == 1 and monoid.opcodes and _is_neutral(op, monoid.opcodes[0])):
        for init in op.operands[count:]:
            totals.append((yield init, None, ()))
    for point in itertools.product(*map(range, range_sizes(op))):
        wants = _reads(op, axis, at, point)[: 2 if op.opcode == "dot" else count]
        if sums and contracts and totals and op.opcode == "reduce" and wants[0][0].opcode == "multiply":
            wants = [(factor, *wants[0][1:]) for factor in wants[0][0].operands]
        terms = []
        for want in wants:
            terms.append((yield want))
        if len(terms) > count and contracts and totals:
            totals = [ops.elementwise("fma", *_alike([*terms, *totals], tile))]
            continue
        if len(terms) > count:
            terms = [ops.elementwise("multiply", *_alike(terms, tile))]
        body = op["body"] if op.opcode == "reduce" else ops.reducer("add", op.dtype)
        totals = (totals and apply_body(body, _alike([*totals, *terms], tile))) or terms
    return totals


def _is_neutral(op: Instruction, opcode: str) -> bool:
    return bool(ops.splat_value(op.operands[1]) == identity(opcode, op.dtype))


def joined(fields: Sequence[Instruction], dims: Sequence[int], tile: int, across: bool) -> Instruction:
    """The array of `dims` with the tile's axis last, if `across`, or else first."""
    if len(fields) == 1:
        return ops.reshape(widened(fields[0], tile), (*dims, tile) if across else (tile, *dims))
    parts = [ops.reshape(widened(field, tile), (1, tile) if across else (tile, 1)) for field in fields]
    return ops.reshape(ops.concatenate(parts, int(not across)), (*dims, tile) if across else (tile, *dims))
