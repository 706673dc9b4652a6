"""Steps with bodies: reductions, windows, scans, scatters and sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlo import dtypes, ops
from hlo.dtypes import PRED, S32, DType
from hlo.ir import Computation, Instruction
from hlo.shape import Shape
from tools.differential.generate.arithmetic import mix
from tools.differential.generate.draw import Draw
from tools.differential.generate.movement import windows
from tools.differential.model.movement import SCATTER_NUMBERS

_IDEMPOTENT = ("maximum", "minimum", "and", "or")
_op = ops.elementwise


def _opcode(draw: Draw, dtype: DType) -> str:
    if dtype.is_complex:
        return "add"
    if dtype.name == "f8e8m0fnu":  # it has no zero
        return "maximum"
    common = ("add", "add", "add", "maximum", "minimum", "multiply")
    return draw.choice(common if dtype.is_float else (*common, "add", "and", "or", "xor"))


def _init(draw: Draw, opcode: str, dtype: DType) -> Instruction:
    """An initial value that may be folded in any number of times."""
    if opcode in _IDEMPOTENT:
        if dtype.bits < 16 or draw.chance(0.3):
            return draw.value(Shape(dtype))
        low, high = (-math.inf, math.inf) if dtype.is_float else dtype.integer_range
        return ops.constant({"maximum": low, "minimum": high, "or": 0, "and": -1 if low else high}[opcode], dtype)
    return ops.constant(np.array(opcode == "multiply").astype(np.float32).astype(dtype.numpy))


def _monoid(
    draw: Draw, x: Instruction, several: bool = True
) -> tuple[list[Instruction], list[Instruction], Computation]:
    """The inputs, initial values and body of a fold."""
    if x.dtype.is_integer and draw.chance(0.1):  # associative and commutative, though it does not look it
        body = ops.computation(
            "body", [Shape(x.dtype)] * 2, lambda a, b: _op("add", _op("add", a, b), _op("multiply", a, b))
        )
        return [x], [_init(draw, "add", x.dtype)], body
    inputs, opcodes = [x], [_opcode(draw, x.dtype)]
    if several and not x.dtype.is_complex and draw.chance(0.15):
        inputs.append(draw.value(Shape(draw.index_type(), x.dims)))
        opcodes = ["maximum" if x.dtype.is_float else opcodes[0], _opcode(draw, inputs[1].dtype)]

    def build(*p: Instruction) -> list[Instruction]:
        return [_op(opcode, *draw.sample(p[n :: len(inputs)], 2)) for n, opcode in enumerate(opcodes)]

    inits = [_init(draw, opcode, each.dtype) for opcode, each in zip(opcodes, inputs, strict=True)]
    return inputs, inits, ops.computation("body", [Shape(each.dtype) for each in inputs] * 2, build)


def reduce(draw: Draw, x: Instruction) -> Sequence[Instruction]:
    """Half of the time the result meets the operand again, as in a normalisation."""
    axes = draw.subset(x.shape.rank) or tuple(range(x.shape.rank))[-1:]
    inputs, inits, body = _monoid(draw, x)
    if draw.chance(0.15):
        inputs[0] = _op("multiply", x, draw.value(x.shape))
    if len(inputs) == 1 and draw.chance(0.2):
        inits = [draw.value(Shape(x.dtype))]  # we fold it in exactly once
    results = ops.reduce(inputs, inits, axes, body)
    if draw.chance(0.5):
        return results
    return [
        *results,
        mix(draw, x, ops.broadcast(results[0], x.dims, [d for d in range(x.shape.rank) if d not in axes])),
    ]


def argmax(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    """JAX's, where the first NaN wins and otherwise the first of the best."""
    if not x.dims or x.dtype.is_complex or (x.dtype.is_float and x.dtype.bits < 16):
        return None
    axis, direction = draw.randrange(x.shape.rank), draw.choice(("GT", "LT"))

    def build(a: Instruction, i: Instruction, b: Instruction, j: Instruction) -> list[Instruction]:
        wins = _op("or", ops.compare(direction, a, b), ops.compare("NE", a, a))
        first = _op("or", wins, _op("and", ops.compare("EQ", a, b), ops.compare("LT", i, j)))
        return [_op("select", wins, a, b), _op("select", first, i, j)]

    bounds = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.integer_range
    inits = [ops.constant(bounds[direction == "LT"], x.dtype), ops.constant(0, S32)]
    body = ops.computation("argmax", [Shape(x.dtype), Shape(S32)] * 2, build)
    results = ops.reduce([x, ops.iota(Shape(S32, x.dims), axis)], inits, [axis], body)
    return results[1:] if x.dtype.is_float else results  # which of two zeros it keeps depends on the order


def window_counts(dims: Sequence[int], *numbers: Sequence[Any]) -> list[int]:
    """`numbers` are the window, the strides, the base dilations, the window dilations and the padding."""
    axes = zip(dims, *numbers, strict=True)
    return [max((max((n - 1) * b + 1, 0) + sum(p) - (w - 1) * d - 1) // s + 1, 0) for n, w, s, b, d, p in axes]


def draw_windows(draw: Draw, dims: Sequence[int], most: int, dilated: bool = True) -> list[tuple[Any, ...]]:
    numbers: list[tuple[Any, ...]] = []
    for n in dims:
        w = draw.choice([w for w in (1, 1, 2, 2, 3, 3, 4, 5, 7, 13, 33) if w <= min(most, n + 1)])
        most //= w
        base, dilation = (draw.choice((1,) * 10 + (2, 2, 3)) if dilated else 1 for _ in range(2))
        edges = (0, 1, 2, w - 1, -1 if n > 2 and dilated else 0)
        padding = draw.choice(((0, 0), ((w - 1) // 2, w // 2), (draw.choice(edges), draw.choice(edges))))
        numbers.append((w, draw.choice((1, 1, 1, 2, w, 3)), base, dilation, padding))
    return [tuple(each[k] for each in numbers) for k in range(5)]


def reduce_window(draw: Draw, x: Instruction) -> Sequence[Instruction]:
    numbers = draw_windows(draw, x.dims, 40 if x.shape.size < 20_000 else 9)
    inputs, inits, body = _monoid(draw, x)
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"
    shapes = [each.shape.with_dims(window_counts(x.dims, *numbers)) for each in inputs]
    attributes = dict(zip(names, numbers, strict=True), body=body)
    return ops.results(Instruction("reduce_window", shapes, [*inputs, *inits], attributes))


def cumulative(draw: Draw, x: Instruction) -> Instruction | None:
    if not x.shape.size or not x.dims:
        return None
    opcode = _opcode(draw, x.dtype)
    attributes = {
        "dimension": draw.randrange(x.shape.rank),
        "reverse": draw.chance(0.3),
        "body": ops.reducer(opcode, x.dtype),
    }
    return Instruction("cumulative", x.shape, [x, _init(draw, opcode, x.dtype)], attributes)


def select_and_scatter(draw: Draw, x: Instruction) -> Instruction | None:
    if x.dtype.is_complex or not x.shape.size or x.dtype.bits < 16:
        return None
    numbers = draw_windows(draw, x.dims, 12, dilated=False)
    direction = draw.choice(("GE", "LE", "GT"))
    attributes = {
        "window_dimensions": numbers[0], "window_strides": numbers[1], "padding": numbers[4],
        "select": ops.computation("select", [Shape(x.dtype)] * 2, lambda a, b: ops.compare(direction, a, b)),
        "scatter": ops.reducer("add", x.dtype),
    }  # fmt: skip
    source = draw.value(x.shape.with_dims(window_counts(x.dims, *numbers)))
    return Instruction("select_and_scatter", x.shape, [x, source, _init(draw, "add", x.dtype)], attributes)


def scatter(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    if 0 in x.dims:
        return None
    indices, shape, numbers, _ = windows(draw, x)
    inputs, _, body = _monoid(draw, x)
    if draw.chance(0.4):
        body = Computation("assign", body.parameters, body.parameters[len(inputs) :])
    updates = [draw.value(shape.with_dtype(each.dtype)) for each in inputs]
    attributes = dict(zip(SCATTER_NUMBERS, numbers, strict=True), unique_indices=False, body=body)
    return ops.results(
        Instruction("scatter", [each.shape for each in inputs], [*inputs, indices, *updates], attributes)
    )


def sort(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    if not x.dims or x.dtype.is_complex or x.shape.size > 40_000:
        return None
    axis = draw.choice((x.shape.rank - 1, draw.randrange(x.shape.rank)))
    if draw.chance(0.25):
        dims = (*x.dims[:-1], draw.choice((min(x.dims[-1], draw.size(x.dims[-1])), x.dims[-1])))
        shapes = [x.shape.with_dims(dims), Shape(S32, dims)]
        return ops.results(Instruction("top_k", shapes, [x], {"k": dims[-1], "largest": draw.chance(0.8)}))
    others = (ops.iota(Shape(S32, x.dims), axis), draw.value(Shape(draw.dtype(), x.dims)))
    operands = [x, *draw.sample(others, draw.randint(0, 2))]
    keys = 2 if len(operands) > 1 and operands[1].dtype.is_integer and draw.chance(0.3) else 1
    direction, kind = draw.choice(("LT", "LT", "GT")), draw.choice(("plain", "total", "keyed"))

    def key(a: Instruction) -> Instruction:
        if kind != "keyed" or a.dtype is PRED or a.dtype.bits < 16:
            return a
        if a.dtype.is_integer:
            return _op("remainder", a, ops.constant(5, a.dtype))
        zero, nan = ops.constant(0, a.dtype), ops.constant(math.nan, a.dtype)  # as JAX sorts floats
        return _op("select", ops.compare("NE", a, a), nan, _op("select", ops.compare("EQ", a, zero), zero, a))

    def build(*p: Instruction) -> Instruction:
        a, b, total = key(p[0]), key(p[1]), kind != "plain" and x.dtype.is_float
        less = ops.compare(direction, a, b, total)
        return (
            _op("or", less, _op("and", ops.compare("EQ", a, b, total), ops.compare("LT", p[2], p[3])))
            if keys > 1
            else less
        )

    comparator = ops.computation("less", [Shape(each.dtype) for each in operands for _ in "ab"], build)
    attributes = {"dimension": axis, "comparator": comparator}
    return ops.results(Instruction("sort", [each.shape for each in operands], operands, attributes))


def long_sum(draw: Draw, _: Instruction) -> Instruction | None:
    """A scan or a reduction along tens of thousands of floats, in a few columns at most."""
    if draw.scale < 1000:
        return None
    dims = [draw.choice((1, 1, 2, 3, 17))]
    axis = draw.randrange(2)
    dims.insert(axis, draw.randint(20_000, 40_000 + 2 * draw.scale) // dims[0])
    dtype = draw.choice((dtypes.F32, dtypes.F32, dtypes.F64))
    x = draw.input(Shape(dtype, tuple(dims)), draw.choice(("steady", "steady", "scattered", "special")))
    zero, add = ops.constant(0, dtype), ops.reducer("add", dtype)
    if draw.chance(0.3):
        return ops.reduce([x], [zero], [axis], add)[0]
    return Instruction("cumulative", x.shape, [x, zero], {"dimension": axis, "reverse": draw.chance(0.3), "body": add})
