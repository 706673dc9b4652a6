"""Large factorisations and triangular solves as smaller ones and matrix products, by recursion on halves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from hlo import dtypes, ops
from hlo.dtypes import S32
from hlo.frozen import frozen
from hlo.ir import Instruction
from hlo.passes.expand.array import Array
from hlo.passes.lapack import permutation_of
from hlo.shape import Shape


@frozen
class _Matrices:
    """A batch, as one array or as its real and imaginary parts."""

    parts: tuple[Instruction, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return self.parts[0].dims

    def map(self, function: Callable[..., Instruction], *others: _Matrices) -> _Matrices:
        return _Matrices(tuple(map(function, self.parts, *(other.parts for other in others))))

    def split(self, axis: int, at: int) -> tuple[_Matrices, _Matrices]:
        """`axis` counts from the end."""
        axis += len(self.dims)
        return self.map(lambda x: ops.slice_along(x, axis, 0, at)), self.map(
            lambda x: ops.slice_along(x, axis, at, x.dims[axis])
        )

    def joined(self, axis: int, other: _Matrices) -> _Matrices:
        return self.map(lambda x, y: ops.concatenate([x, y], axis + len(x.dims)), other)

    def quarters(self, at: int) -> list[_Matrices]:
        return [quarter for half in self.split(-2, at) for quarter in half.split(-1, at)]

    def transposed(self, conjugate: bool = False) -> _Matrices:
        *batch, rows, columns = range(len(self.dims))
        re, *im = self.map(lambda x: ops.transpose(x, (*batch, columns, rows))).parts
        return _Matrices((re, *(ops.elementwise("negate", x) if conjugate else x for x in im)))

    def minus_product(self, x: _Matrices, y: _Matrices) -> _Matrices:
        batch = tuple(range(len(self.dims) - 2))
        numbers = {"lhs_batch": batch, "rhs_batch": batch}
        numbers |= {"lhs_contracting": (len(batch) + 1,), "rhs_contracting": (len(batch),)}

        def dot(i: int, j: int) -> Array:
            return Array(Instruction("dot", self.parts[0].shape, [x.parts[i], y.parts[j]], numbers))

        terms = [dot(0, 0)] if len(self.parts) == 1 else [dot(0, 0) - dot(1, 1), dot(0, 1) + dot(1, 0)]
        return _Matrices(tuple((Array(own) - term).instruction for own, term in zip(self.parts, terms, strict=True)))

    def rows(self, permutation: Instruction) -> _Matrices:
        batch = tuple(range(len(self.dims) - 2))
        numbers = {
            "offset_dims": (len(batch) + 1,), "collapsed_slice_dims": (len(batch),), "operand_batching_dims": batch,
            "start_indices_batching_dims": batch, "start_index_map": (len(batch),), "index_vector_dim": len(batch) + 1,
            "slice_sizes": (*[1] * (len(batch) + 1), self.dims[-1]),
        }  # fmt: skip
        return self.map(lambda x: Instruction("gather", x.shape, [x, permutation], numbers))


def in_blocks(op: Instruction, is_small: Callable[[int, int], bool]) -> list[Instruction] | None:
    """`is_small(height, width)` says which matrices a kernel takes whole."""
    if op.opcode not in ("cholesky", "potrf", "getrf", "triangular_solve") or not op.shape.size:
        return None
    if is_small(*op.operands[0].dims[-2:]):
        return None
    working = op.dtype if op.dtype.bits >= 32 else dtypes.F32
    operands, blocks = [ops.convert(operand, working) for operand in op.operands], _Blocks(is_small)
    if op.opcode == "triangular_solve":
        count = len(operands) // 2
        a, b = _Matrices(tuple(operands[:count])), _Matrices(tuple(operands[count:]))
        lower, turned = op["lower"], op["transpose_a"] != "NO_TRANSPOSE"
        a = a.transposed(op["transpose_a"] == "ADJOINT") if turned else a
        result, rest = blocks.solve(a, b, op["left_side"], lower != turned, op["unit_diagonal"]), []
    elif op.opcode == "getrf":
        result, *rest = blocks.lu(_Matrices(tuple(operands)))
    else:
        given = _Matrices(tuple(operands))
        result, info = blocks.cholesky(given if op["lower"] else given.transposed())
        result, rest = result if op["lower"] else result.transposed(), [info]
        if op.opcode == "cholesky":
            result, rest = result.map(lambda x: _as_xla_gives_it(Array(x), Array(info), op["lower"])), []
    return [*(ops.convert(part, op.dtype) for part in result.parts), *rest]


def _as_xla_gives_it(factor: Array, info: Array, lower: bool) -> Instruction:
    """With zeros in the other triangle, or NaN throughout if it failed."""
    rank = len(factor.dims)
    row, column = (Array.iota(S32, factor.dims, rank - back) for back in (2, 1))
    cleared = (row >= column if lower else row <= column).where(factor, 0)
    return info.eq(0).broadcast(factor.dims, range(rank - 2)).where(cleared, math.nan).instruction


def _first_failure(first: Instruction, second: Instruction, offset: int) -> Instruction:
    early, late = Array(first), Array(second)
    return (early.eq(0) & late.ne(0)).where(late + offset, early).instruction


@frozen
class _Blocks:
    is_small: Callable[[int, int], bool]

    @staticmethod
    def _half(order: int) -> int:
        """A power of two, so that many blocks are alike and share a kernel."""
        return 1 << (order - 1).bit_length() - 1

    @staticmethod
    def _whole(opcode: str, operands: Sequence[_Matrices], *extra: tuple[int, ...], **attributes: Any) -> list[Any]:
        """The matrices that the op gives, and then its integer results, whose last dimensions are `extra`."""
        last = operands[-1]
        shapes = [*(part.shape for part in last.parts), *(Shape(S32, (*last.dims[:-2], *dims)) for dims in extra)]
        results = ops.results(Instruction(opcode, shapes, [x for each in operands for x in each.parts], attributes))
        return [_Matrices(tuple(results[: len(last.parts)])), *results[len(last.parts) :]]

    def solve(self, a: _Matrices, b: _Matrices, left: bool, lower: bool, unit: bool) -> _Matrices:
        if self.is_small(*a.dims[-2:]):
            form = {"left_side": left, "lower": lower, "unit_diagonal": unit, "transpose_a": "NO_TRANSPOSE"}
            return self._whole("triangular_solve", [a, b], **form)[0]
        half, axis = self._half(a.dims[-1]), -2 if left else -1
        first, above, below, last = a.quarters(half)
        steps, across = list(zip((first, last), b.split(axis, half), strict=True)), below if lower else above
        (early, known), (late, rest) = steps if left == lower else steps[::-1]
        x = self.solve(early, known, left, lower, unit)
        y = self.solve(late, rest.minus_product(*((across, x) if left else (x, across))), left, lower, unit)
        return x.joined(axis, y) if left == lower else y.joined(axis, x)

    def cholesky(self, a: _Matrices) -> list[Any]:
        """The lower factor beside the other triangle of `a`, and LAPACK's `info`."""
        if self.is_small(*a.dims[-2:]):
            return self._whole("potrf", [a], (), lower=True)
        half = self._half(a.dims[-1])
        first, above, below, last = a.quarters(half)
        first, early = self.cholesky(first)
        below = self.solve(first.transposed(conjugate=True), below, left=False, lower=False, unit=False)
        factor, late = self.cholesky(last.minus_product(below, below.transposed(conjugate=True)))
        row, column = (Array.iota(S32, last.dims, len(last.dims) - back) for back in (2, 1))
        last = factor.map(lambda new, old: (row >= column).where(Array(new), Array(old)).instruction, last)
        return [first.joined(-1, above).joined(-2, below.joined(-1, last)), _first_failure(early, late, half)]

    def lu(self, a: _Matrices) -> list[Any]:
        """The factors, the pivots and `info`, as from LAPACK."""
        *batch, height, width = a.dims
        steps = min(height, width)
        if self.is_small(height, width) or width == 1:
            return self._whole("getrf", [a], (steps,), ())
        half = min(self._half(width), height)
        left, right = a.split(-1, half)
        left, pivots, early = self.lu(left)
        first, below = left.split(-2, half)
        above, last = right.rows(permutation_of(Array(pivots) - 1, height)).split(-2, half)
        top = first.joined(-1, above := self.solve(first, above, left=True, lower=True, unit=True))
        if half == height:
            return [top, pivots, early]
        last, later, late = self.lu(last.minus_product(below, above))
        below = below.rows(permutation_of(Array(later) - 1, height - half))
        pivots = ops.concatenate([pivots, (Array(later) + half).instruction], len(batch))
        return [top.joined(-2, below.joined(-1, last)), pivots, _first_failure(early, late, half)]
