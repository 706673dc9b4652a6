"""JAX's calls of `syevd`, `gesdd`, `geqrf` and `orgqr` on small real matrices, as ops that have the batch last."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Instruction
from hlo.passes.expand.array import Array
from hlo.shape import Shape

ROUTINES = ("syevd", "gesdd", "geqrf", "orgqr")

# Of a matrix, so that a vector of them and their eigenvectors fit a kernel's scratch.
_MOST_ELEMENTS = {"syevd": 44**2, "gesdd": 44**2, "geqrf": 62**2, "orgqr": 62**2}
# A vector of matrices takes as long as one does. On Zen 5 it beats LAPACK if there is a matrix for so many rows.
_ORDER_PER_MATRIX = {"syevd": 8, "gesdd": 5, "geqrf": 12, "orgqr": 12}
_MOST_COUNTED = {32: 8, 64: 4}  # matrices in a vector of AVX2, so that the choice is the same on every target


def decomposed(routine: str, call: Instruction, config: Mapping[str, Any]) -> list[Instruction] | None:
    """The call's results, or None if LAPACK is faster or the call is in a form that JAX does not make."""
    a = call.operands[0]
    *batch, rows, columns = a.dims
    count, least = math.prod(batch), min(rows, columns)
    full = routine == "gesdd" and config.get("mode") == ord("A")
    small = (max(rows, columns) ** 2 if full else rows * columns) <= _MOST_ELEMENTS[routine]
    if not small or max(rows, columns) > _ORDER_PER_MATRIX[routine] * min(count, _MOST_COUNTED[a.dtype.bits]):
        return None
    operands = [_batch_last(operand, len(batch)) for operand in call.operands]
    results: Sequence[Instruction | None] = ()
    match routine, chr(config.get("mode", 0)), len(operands):
        case "syevd", "V" | "N", 1 if rows == columns == 1:  # LAPACK takes it as it is, even if it is not finite
            results = ops.full(operands[0].shape, 1), ops.reshape(operands[0], (1, count)), None
        case "syevd", "V" | "N", 1 if rows == columns and config.get("uplo") in (ord("L"), ord("U")):
            lower = operands[0] if config["uplo"] == ord("L") else _transposed(operands[0])
            values, vectors, info = _apply("syevj", [lower], (rows,), (rows, rows), None)
            results = vectors, values, info
        case "gesdd", "A" | "S" | "N" as mode, 1:
            values, left, right, info = _svd(operands[0], full)
            results = (None, values, None, None, info) if mode == "N" else (None, values, left, right, info)
        case "geqrf", _, 1:
            results = _apply("geqrf", operands, (rows, columns), (least,))
        case "orgqr", _, 2 if len(operands[1].dims) == 2 and 0 < operands[1].dims[0] <= columns <= rows:
            results = _apply("orgqr", operands, (rows, columns))
    if len(results) != len(call.shapes):
        return None
    # What LAPACK leaves undefined, JAX does not read.
    pairs = zip(results, call.shapes, strict=True)
    found = [_batch_first(value, batch) if value else ops.full(Shape(s.dtype, s.dims), 0) for value, s in pairs]
    return found if [(x.dtype, x.dims) for x in found] == [(s.dtype, s.dims) for s in call.shapes] else None


def _svd(a: Instruction, full: bool) -> tuple[Instruction, Instruction, Instruction, Instruction]:
    """The values, U, V transposed, and info. U is the Q of A V, which is orthogonal even where a value is zero."""
    rows, columns, count = a.dims
    if rows < columns:
        values, left, right, info = _svd(_transposed(a), full)
        return values, _transposed(right), _transposed(left), info
    values, right, scaled, info = _apply("gesvj", [a], (columns,), (columns, columns), (rows, columns), None)
    factors, taus = _apply("geqrf", [scaled], (rows, columns), (columns,))
    rest = [ops.full(a.shape.with_dims((rows, rows - columns, count)), 0)] * (full and rows > columns)
    (left,) = _apply("orgqr", [ops.concatenate([factors, *rest], 1), taus], (rows, rows if full else columns))
    flat = ops.reshape(factors, (rows * columns, count))
    diagonal = Array(ops.slice_(flat, (0, 0), (columns * columns, count), (columns + 1, 1)))
    right = (diagonal < 0).broadcast(right.dims, (1, 2)).where(-Array(right), Array(right)).instruction
    return values, left, _transposed(right), info


def _apply(opcode: str, operands: Sequence[Instruction], *results: tuple[int, ...] | None) -> list[Instruction]:
    """`results` has the dimensions for one matrix, or None for its info."""
    first, count = operands[0], operands[0].dims[-1]
    shapes = [Shape(S32, (count,)) if dims is None else Shape(first.dtype, (*dims, count)) for dims in results]
    return ops.results(Instruction(opcode, shapes, operands))


def _transposed(matrices: Instruction) -> Instruction:
    return ops.transpose(matrices, (1, 0, 2))


def _batch_last(value: Instruction, rank: int) -> Instruction:
    flat = ops.reshape(value, (math.prod(value.dims[:rank]), *value.dims[rank:]))
    return ops.transpose(flat, (*range(1, flat.shape.rank), 0))


def _batch_first(value: Instruction, batch: Sequence[int]) -> Instruction:
    last = value.shape.rank - 1
    return ops.reshape(ops.transpose(value, (last, *range(last))), (*batch, *value.dims[:last]))
