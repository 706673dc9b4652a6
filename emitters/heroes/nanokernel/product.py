"""Dots and convolutions in one form: C[batch, row, column] is the sum over depth of A times B."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from emitters.ir.building import below
from emitters.ir.schedule import Access
from hlo import ops
from hlo.dtypes import BF16, F16, F32, F64, S32, S64, DType
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, Index, Variable, of_atom, substitute, variable_atom
from indexing.reads import delinearize

Axes = tuple[Variable, ...]  # walked as one axis, in row-major order


def extent(axes: Axes) -> int:
    return math.prod(axis.high + 1 for axis in axes)


def spread(axes: Axes, position: Expr) -> dict[Variable, Expr]:
    """The value of each of `axes` at one position along them all."""
    return dict(zip(axes, delinearize(position, [axis.high + 1 for axis in axes]), strict=True))


@frozen
class Operand:
    """`array` is a view of an operand, in the order in which it would best be stored: its depth comes last.

    `depth_rank` counts its dimensions of depth. It is None for a convolution's input, whose patches overlap.
    """

    array: Instruction
    index: Index
    depth_rank: int | None

    def converted(self, dtype: DType) -> Operand:
        return replace(self, array=ops.convert(self.array, dtype))


@frozen
class Product:
    """The indices of `a`, `b` and the `result` are in terms of the four kinds of axes. Lanes run along `columns`."""

    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes
    a: Operand
    b: Operand
    result: Index

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The extents of the batch, the rows, the columns and the depth."""
        return extent(self.batch), extent(self.rows), extent(self.columns), extent(self.depth)

    def point(
        self, batch: Expr = ZERO, row: Expr = ZERO, column: Expr = ZERO, depth: Expr = ZERO
    ) -> dict[Variable, Expr]:
        outer = spread(self.batch, batch) | spread(self.rows, row)
        return outer | spread(self.columns, column) | spread(self.depth, depth)

    def reads(self, batch: Expr, row: Expr, column: Expr, depth: Expr) -> list[Access]:
        """The elements of A and B that meet at a point, wherever that lies within the product."""
        point, (_, rows, columns, length) = self.point(batch, row, column, depth), self.sizes
        sides = (self.a, below(row, rows)), (self.b, below(column, columns))
        return [Access(x.array, substitute(x.index, point), (inside, below(depth, length))) for x, inside in sides]

    def swapped(self) -> Product:
        """The transposed product, in which the operands trade being broadcast for being loaded."""
        return replace(self, rows=self.columns, columns=self.rows, a=self.b, b=self.a)

    def with_columns(self, count: int) -> Product:
        """Only the last `count` axes stay columns, and the others join the batch."""
        return replace(self, batch=(*self.batch, *self.columns[:-count]), columns=self.columns[-count:])

    def padded(self, multiple: int) -> Product:
        """With zeros at the end of the innermost depth, so that its size is a multiple of `multiple`."""
        last = self.depth[-1]
        extra = -(last.high + 1) % multiple
        if not extra:
            return self
        longer = variable_atom(last.name, 0, last.high + extra)

        def pad(operand: Operand) -> Operand:
            zeros = [0] * operand.array.shape.rank
            array = zero_pad(operand.array, zeros, [*zeros[1:], extra], zeros)
            return replace(operand, array=array, index=(*operand.index[:-1], of_atom(longer)))

        return replace(self, depth=(*self.depth[:-1], longer), a=pad(self.a), b=pad(self.b))


def accumulator_of(op: Instruction) -> DType | None:
    """The type that sums are kept in, or None if the nanokernels have none for this op."""
    operands = [operand.dtype for operand in op.operands[:2]]
    if op.dtype.is_float:
        return F64 if F64 in (op.dtype, *operands) else F32
    if op.dtype.is_integer and all(dtype.is_integer for dtype in operands):
        return S64 if op.dtype.bits == 64 else S32  # sums wrap, so their low bits are the same in any wider type
    return None


def product_of(op: Instruction, stored: Container[Instruction] = ()) -> Product:
    """The left operand is A. Operands are taken from before any exact widening that is not `stored`."""
    lhs, rhs = (_narrowest(operand, stored) for operand in op.operands)
    return dot_product(lhs, rhs, op.attributes) if op.opcode == "dot" else _convolution(op, lhs, rhs)


def zero_pad(array: Instruction, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Instruction:
    if not any((*low, *high, *interior)):
        return array
    dims = [a + n + (n - 1) * gap + b for n, a, b, gap in zip(array.dims, low, high, interior, strict=True)]
    attributes = {"low": tuple(low), "high": tuple(high), "interior": tuple(interior)}
    return Instruction("pad", array.shape.with_dims(dims), [array, ops.constant(0, array.dtype)], attributes)


def dot_product(lhs: Instruction, rhs: Instruction, numbers: Mapping[str, tuple[int, ...]]) -> Product:
    """`numbers` has a dot's attributes."""
    pairs = zip(numbers["lhs_contracting"], numbers["rhs_contracting"], strict=True)
    ordered = sorted(pairs, key=lambda pair: (lhs.dims[pair[0]] > 1, pair))
    batch = _index("g", [lhs.dims[d] for d in numbers["lhs_batch"]])
    depth = _depth([lhs.dims[d] for d, _ in ordered])
    free, operands = [], []
    for side, (array, name) in enumerate(((lhs, "lhs"), (rhs, "rhs"))):
        shared, contracted = numbers[f"{name}_batch"], [pair[side] for pair in ordered]
        own = [d for d in range(array.shape.rank) if d not in (*shared, *contracted)]
        free.append(_index("mn"[side], [array.dims[d] for d in own]))
        view = ops.transpose(array, (*shared, *own, *contracted))
        operands.append(Operand(view, (*batch, *free[-1], *depth), len(depth)))
    result = (*batch, *free[0], *free[1])
    return Product(_axes(batch), _axes(free[0]), _axes(free[1]), _axes(depth), operands[0], operands[1], result)


def _convolution(op: Instruction, lhs: Instruction, rhs: Instruction) -> Product:
    """A row is an output pixel, and the depth runs over the taps and then over the channels of one group."""
    groups = op["feature_group_count"] * op["batch_group_count"]
    images, features, *pixels = (op.dims[d] for d in op["out_dims"])
    _, channels, *window = (rhs.dims[d] for d in op["rhs_dims"])
    rank = len(window)

    image = ops.transpose(lhs, (op["lhs_dims"][0], *op["lhs_dims"][2:], op["lhs_dims"][1]))
    if op["feature_group_count"] > 1:
        image = ops.reshape(image, (*image.dims[:-1], groups, channels))
        image = ops.transpose(image, (rank + 1, *range(rank + 1), rank + 2))
    else:
        image = ops.reshape(image, (groups, images, *image.dims[1:]))
    low, high = ([0, 0, *(pair[side] for pair in op["padding"]), 0] for side in (0, 1))
    image = zero_pad(image, low, high, [0, 0, *(dilation - 1 for dilation in op["lhs_dilation"]), 0])

    weights = ops.transpose(rhs, (op["rhs_dims"][0], *op["rhs_dims"][2:], op["rhs_dims"][1]))
    weights = ops.reshape(weights, (groups, features // groups, *window, channels))
    if flipped := tuple(2 + d for d in range(rank) if op["window_reversal"][d]):
        weights = Instruction("reverse", weights.shape, [weights], {"dimensions": flipped})

    (group,), (feature,) = _index("g", [groups]), _index("n", [features // groups])
    number, *pixel = _index("m", [images, *pixels])
    *taps, channel = depth = _depth([*window, channels])
    steps = zip(pixel, op["window_strides"], taps, op["rhs_dilation"], strict=True)
    patches = Operand(image, (group, number, *(p * stride + t * gap for p, stride, t, gap in steps), channel), None)
    logical = (number, group * (features // groups) + feature, *pixel)
    result = tuple(logical[op["out_dims"].index(d)] for d in range(rank + 2))
    rows = _axes([expr for expr in result if expr is not logical[1]])
    filters = Operand(weights, (group, feature, *depth), len(depth))
    return Product(_axes([group]), rows, _axes([feature]), _axes(depth), patches, filters, result)


def _index(prefix: str, sizes: Sequence[int]) -> Index:
    return tuple(of_atom(variable_atom(f"{prefix}{d}", 0, n - 1)) if n > 1 else ZERO for d, n in enumerate(sizes))


def _depth(sizes: Sequence[int]) -> Index:
    """The innermost depth stays a variable even if it has one value, so that it can be padded."""
    return (*_index("k", sizes[:-1]), of_atom(variable_atom("c", 0, sizes[-1] - 1)))


def _axes(index: Sequence[Expr]) -> Axes:
    return tuple(expr.atom for expr in index if isinstance(expr.atom, Variable))


def _narrowest(value: Instruction, stored: Container[Instruction]) -> Instruction:
    while value.opcode == "convert" and value not in stored and _widens(value.operands[0].dtype, value.dtype):
        value = value.operands[0]
    return value


def _widens(source: DType, target: DType) -> bool:
    if source.is_integer and target.is_integer:
        (least, most), (low, high) = source.integer_range, target.integer_range
        return low <= least and most <= high
    return source in (BF16, F16) and target is F32
