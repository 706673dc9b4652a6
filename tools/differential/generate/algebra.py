"""Steps of linear algebra."""

from __future__ import annotations

import math

import numpy as np

from hlo import dtypes, ops
from hlo.dtypes import BF16, C64, C128, F32, F64, S8, S32, U8, DType
from hlo.ir import Instruction
from hlo.shape import Shape
from tools.differential.generate.arithmetic import softmax
from tools.differential.generate.draw import Draw
from tools.differential.generate.folds import draw_windows, window_counts

_MOST_PRODUCTS = 20_000_000
_MIXES = {F32: BF16, S32: S8, S8: U8, U8: S8}  # the type of the other operand


def _result_type(draw: Draw, dtype: DType) -> DType:
    widest = F32 if dtype.is_float else S32
    return widest if 1 < dtype.bits < 32 and draw.chance(0.6) else dtype


def _dot(lhs: Instruction, rhs: Instruction, dtype: DType, *numbers: tuple[int, ...]) -> Instruction:
    free = [[n for d, n in enumerate(x.dims) if d not in numbers[k] + numbers[2 + k]] for k, x in enumerate((lhs, rhs))]
    shape = Shape(dtype, (*(lhs.dims[d] for d in numbers[0]), *free[0], *free[1]))
    names = "lhs_batch", "rhs_batch", "lhs_contracting", "rhs_contracting"
    return Instruction("dot", shape, [lhs, rhs], dict(zip(names, numbers, strict=True)))


def dot(draw: Draw, x: Instruction) -> Instruction | None:
    rank = x.shape.rank
    shared = draw.permutation(rank)[: draw.choice((min(rank, 1), max(rank - 1, 0), draw.randint(0, rank)))]
    cut = draw.choice((0, max(len(shared) - 1, 0), draw.randint(0, len(shared))))
    rows = x.shape.size // max(1, math.prod(x.dims[d] for d in shared[cut:]))
    room = min(
        4 * draw.scale // max(1, rows, math.prod(x.dims[d] for d in shared)), _MOST_PRODUCTS // (x.shape.size + 1)
    )
    free = list(draw.dims(draw.choice((0, 1, 1, 1, 2)), max(1, min(room, 300))))
    places = draw.permutation(len(shared) + len(free))[: len(shared)]
    dims = [x.dims[shared[places.index(d)]] if d in places else free.pop() for d in range(len(shared) + len(free))]
    y, dtype = draw.value(x.shape.with_dims(dims)), _result_type(draw, x.dtype)
    if draw.chance(0.5):
        return _dot(x, y, dtype, shared[:cut], places[:cut], shared[cut:], places[cut:])
    return _dot(y, x, dtype, places[:cut], shared[:cut], places[cut:], shared[cut:])


def matmul(draw: Draw, x: Instruction) -> Instruction | None:
    """A product with the sizes that nanokernels take, skinny or deep ones too."""
    if draw.scale < 1000:
        return None
    rows, columns, depth = 3 + draw.size(100), 7 + draw.size(130), 23 + draw.size(300)
    if draw.chance(0.25):
        rows, columns, depth = draw.size(9), 127 + draw.size(130), 255 + draw.size(50)
    elif draw.chance(0.2):
        rows, columns, depth = 3 + draw.size(13), 7 + draw.size(13), 1000 + draw.size(2049)
    batch = [draw.size(3)] if draw.chance(0.3) else []
    sides, numbers = [], []
    for free in draw.sample([rows, columns], 2):
        dims = [*batch, *([free // 2, 2] if free > 3 and draw.chance(0.2) else [free]), depth]
        order = draw.permutation(len(dims))
        shape = Shape(x.dtype, tuple(dims[d] for d in order))
        sides.append(draw.constant(shape) if draw.chance(0.15) else draw.value(shape))
        numbers.append(((order.index(0),) * len(batch), (order.index(len(dims) - 1),)))
    if x.dtype in _MIXES and draw.chance(0.3):
        sides[1] = ops.convert(sides[1], _MIXES[x.dtype])
    return _dot(sides[0], sides[1], _result_type(draw, x.dtype), *(side[k] for k in (0, 1) for side in numbers))


def convolution(draw: Draw, x: Instruction) -> Instruction | None:
    rank = x.shape.rank
    if rank < 3 or draw.chance(0.3):
        x = draw.value(x.shape.with_dims(draw.dims(draw.choice((3, 4, 4)), draw.scale)))
        rank = x.shape.rank
    last = (0, rank - 1, *range(1, rank - 1))
    usual = draw.choice(((last, (rank - 1, rank - 2, *range(rank - 2)), last), (tuple(range(rank)),) * 3))
    lhs_dims, rhs_dims, out_dims = usual if draw.chance(0.7) else (draw.permutation(rank) for _ in range(3))
    batch, features, *spatial = (x.dims[d] for d in lhs_dims)
    groups = [1, 1]
    if draw.chance(0.35):
        which = int(draw.chance(0.3))
        whole = (features, batch)[which]
        groups[which] = draw.choice([n for n in range(1, whole + 1) if whole % n == 0] or [1])
    numbers = draw_windows(draw, spatial, 27)
    if draw.chance(0.2):  # transposed
        numbers[1:4] = (1,) * len(spatial), tuple(draw.choice((1, 2, 2, 3)) for _ in spatial), (1,) * len(spatial)
    window, strides, base, dilations, padding = numbers
    counts = window_counts(spatial, *numbers)
    room = min(
        (4 * draw.scale + 20_000 * (draw.scale > 1000)) // (batch * math.prod(counts) + 1),
        _MOST_PRODUCTS // (x.shape.size * math.prod(window) + 1),
    )
    outputs = max(groups) * max(draw.size(min(room, 100) / max(groups)) for _ in "ab")
    if outputs * features // groups[0] * math.prod(window) > 300_000:
        return None

    def placed(sizes: list[int], dimensions: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sizes[dimensions.index(d)] for d in range(rank))

    kernel = Shape(x.dtype, placed([outputs, features // groups[0], *window], rhs_dims))
    weights = draw.input(kernel, "special") if draw.chance(0.2) else draw.value(kernel)
    attributes = {
        "lhs_dims": lhs_dims, "rhs_dims": rhs_dims, "out_dims": out_dims, "window_strides": strides, "padding": padding,
        "lhs_dilation": base, "rhs_dilation": dilations, "window_reversal": tuple(draw.chance(0.15) for _ in spatial),
        "feature_group_count": groups[0], "batch_group_count": groups[1],
    }  # fmt: skip
    shape = Shape(_result_type(draw, x.dtype), placed([batch // groups[1], outputs, *counts], out_dims))
    return Instruction("convolution", shape, [x, weights], attributes)


def _row_to_column(direction: str, dims: tuple[int, ...]) -> Instruction:
    row, column = (ops.iota(Shape(S32, dims), len(dims) - back) for back in (2, 1))
    return ops.compare(direction, row, column)


def attention(draw: Draw, _: Instruction) -> Instruction | None:
    if draw.scale < 1000:
        return None
    heads, queries, keys, depth, width = (
        draw.size(3),
        15 + draw.size(70),
        31 + draw.size(130),
        draw.size(33),
        draw.size(65),
    )
    dtype = draw.choice((F32, F32, BF16))
    q, k = (draw.input(Shape(dtype, (heads, length, depth)), "unit") for length in (queries, keys))
    v = draw.input(Shape(dtype, (heads, keys, width)), draw.choice(("unit", "unit", "vast")))
    scores = _dot(q, k, F32, (0,), (0,), (2,), (2,))
    scores = ops.elementwise("multiply", scores, ops.full(scores.shape, 0.25))
    if draw.chance(0.5):
        causal = _row_to_column(draw.choice(("GE", "LE", "GT")), scores.dims)
        scores = ops.elementwise("select", causal, scores, ops.full(scores.shape, draw.choice((-math.inf, -1e30))))
    return _dot(softmax(scores, 2), ops.convert(v, F32), F32, (0,), (0,), (2,), (1,))


def fft(draw: Draw, x: Instruction) -> Instruction | None:
    if not x.dims or not 0 < x.shape.size <= 40_000:
        return None
    kind, real = draw.choice(("FFT", "IFFT", "RFFT", "IRFFT")), F64 if x.dtype in (F64, C128) else F32
    spectral, lengths = dtypes.complex_of(real), x.dims[-draw.choice((1, 1, 1, 2, 3)) :]
    shape = Shape(spectral, x.dims)
    if kind == "RFFT":
        shape = shape.with_dims((*x.dims[:-1], x.dims[-1] // 2 + 1))
    elif kind == "IRFFT":
        lengths = (*lengths[:-1], max(1, 2 * lengths[-1] - draw.randint(1, 2)))
        shape = Shape(real, (*x.dims[:-1], lengths[-1]))
    x = ops.convert(x, real if kind == "RFFT" else spectral)
    return Instruction("fft", shape, [x], {"fft_type": kind, "fft_length": lengths})


def triangular(draw: Draw, x: Instruction) -> Instruction:
    """The matrices are diagonally dominant, and the triangle that must not be read holds other numbers."""
    n, dtype = max(1, draw.size(min(70, math.isqrt(draw.scale)))), draw.choice((F32, F32, F64, C64, C128))
    batch = [max(1, size) for size in draw.dims(draw.choice((0, 1, 2)), min(40, draw.scale // (n * n)))]
    shape = Shape(dtype, (*batch, n, n))
    diagonal = _row_to_column("EQ", shape.dims)
    rest = ops.elementwise("multiply", draw.input(shape, "unit"), ops.full(shape, 2.0 ** -np.ceil(np.log2(2 * n))))
    if dtype.is_complex:
        rest = draw.input(shape, "unit")
    a = ops.elementwise("select", diagonal, ops.full(shape, 2 * n if dtype.is_complex else 2), rest)
    if draw.chance(0.4):
        return Instruction("cholesky", shape, [a], {"lower": draw.chance(0.5)})
    left, columns = draw.chance(0.5), max(1, draw.size(40))
    b = draw.value(Shape(dtype, (*batch, n, columns) if left else (*batch, columns, n)))
    attributes = {"left_side": left, "lower": draw.chance(0.5), "unit_diagonal": draw.chance(0.3)}
    transpose = draw.choice(("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"))
    return Instruction("triangular_solve", b.shape, [a, b], {**attributes, "transpose_a": transpose})
