"""Steps for the ops that the importer expands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlo import dtypes, ops
from hlo.dtypes import BF16, F16, F32, F64, U64
from hlo.ir import Instruction
from hlo.shape import Shape
from tools.differential.generate import arithmetic, control
from tools.differential.generate.draw import Draw

_MOST_MAPPED_SINGLY = 40  # elements: the model takes one step for each if the body is not elementwise
_STORAGE = {"i8": (-128, 127), "u8": (0, 255), "i4": (-8, 7), "i16": (-32768, 32767)}
_SCALES = (0.125, 0.25, 0.5, 0.75, 1.0, 1.5, 3.0)  # of few bits, so that dequantised values add and multiply exactly
_UNARY = ("uniform_dequantize", "uniform_quantize", "abs", "negate")
_BINARY = ("add", "subtract", "multiply", "maximum", "minimum", "dot_general", "dot_general")


def _op(target: str, shapes: Sequence[Shape], operands: Sequence[Instruction], **attributes: Any) -> list[Instruction]:
    return ops.results(Instruction("custom_call", shapes, operands, {"target": target, **attributes}))


def map_(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    """In a small graph the body may be anything. Scalar inputs that it uses are captured, and arrays are constants."""
    if draw.depth >= control.MOST_DEPTH:
        return None
    mapped, steps = [x, *(draw.value(Shape(draw.dtype(), x.dims)) for _ in range(draw.randint(0, 2)))], draw.steps
    if max(draw.scale, x.shape.size) > _MOST_MAPPED_SINGLY or draw.chance(0.3):
        draw.steps = arithmetic.any_op, arithmetic.binary, arithmetic.convert, arithmetic.select
    elements = [draw.input(Shape(each.dtype), "small") for each in mapped]
    given, results = control.inside(draw, elements, lambda _: [value for value in draw.pool if not value.dims][-1:])
    draw.steps, captured = steps, control.captured(results)
    scalars, arrays = [each for each in captured if not each.dims], [each for each in captured if each.dims]
    body = control.closed(given + scalars, results, {each: ops.constant(draw.model(each).array) for each in arrays})
    return _op("map", [Shape(results[0].dtype, x.dims)], mapped + scalars, mapped=len(mapped), body=body)


def batch_norm(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    if not x.dims:
        return None
    x = ops.convert(x, x.dtype if x.dtype in (F64, BF16, F16) else F32)
    kind, feature = draw.choice(("inference", "training", "grad")), draw.randrange(x.shape.rank)
    whole, row = x.shape.with_dims(x.dims), x.shape.with_dims([x.dims[feature]])
    scale, offset, mean, variance = (draw.value(row) for _ in range(4))
    variance = ops.elementwise("abs", variance)
    shapes, operands = {
        "inference": ([whole], [x, scale, offset, mean, variance]),
        "training": ([whole, row, row], [x, scale, offset]),
        "grad": ([whole, row, row], [x, scale, mean, variance, draw.value(whole)]),
    }[kind]
    return _op(f"batch_norm_{kind}", shapes, operands, epsilon=draw.choice((1e-5, 1e-3, 0.5)), feature=feature)


def random_bits(draw: Draw, x: Instruction) -> Sequence[Instruction]:
    algorithm = draw.choice(("THREE_FRY", "PHILOX", "DEFAULT"))
    words = Shape(U64, (2 if algorithm == "THREE_FRY" else draw.choice((2, 3)),))
    state = draw.value(words) if draw.chance(0.4) else draw.input(words, draw.choice(("bits", "special")))
    bits = Shape(dtypes.unsigned(draw.choice((8, 16, 32, 32, 64))), x.dims)
    return _op("rng_bit_generator", [words, bits], [state], algorithm=algorithm)


def quantised(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    function, storage = draw.choice(_UNARY + _BINARY), draw.choice(("i8", "i8", *_STORAGE))
    x, shape = ops.convert(x, F32), Shape(F32, x.dims)
    low, high = _STORAGE[storage][0], _STORAGE[storage][1] - draw.choice((0, 0, 1))

    def quantisation(dims: Sequence[int] = (), axis: int | None = None, centred: bool = False) -> tuple[Any, ...]:
        count = dims[axis] if axis is not None and 0 < dims[axis] <= 64 else 0
        points = (0,) if centred else (0, 3, 4, max(low, -5))
        scales, zeros = (tuple(draw.choices(each, k=count or 1)) for each in (_SCALES, points))
        return storage, low, high, scales, zeros, axis if count else None

    operands, types = [x], list[Any]((quantisation(), quantisation()))
    if function == "uniform_dequantize":
        types = [quantisation(x.dims, draw.choice((None, *range(x.shape.rank)))), None]
    elif function == "dot_general":
        if not x.dims:
            return None
        weights = draw.value(Shape(F32, (x.dims[-1], draw.size(min(40, 4 * draw.scale // max(1, x.dims[-1]))))))
        operands, shape = [x, weights], shape.with_dims((*x.dims[:-1], weights.dims[1]))
        first, last = (None, None) if draw.chance(0.3) else types
        types = [first, quantisation(weights.dims, draw.choice((None, 1)), centred=True), last]
    elif function in _BINARY:
        operands, types = [x, draw.value(shape)], [*types, quantisation()]
    return _op("quantised", [shape], operands, function=function, quantisations=tuple(types))
