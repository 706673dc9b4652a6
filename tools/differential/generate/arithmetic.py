"""Elementwise steps, and the idioms that models and simulations are made of."""

from __future__ import annotations

from hlo import dtypes, ops
from hlo.dtypes import F32, F64, PRED, DType
from hlo.ir import Instruction
from hlo.opcodes import OPCODES
from hlo.shape import Shape
from tools.differential.generate import movement
from tools.differential.generate.draw import Draw

_OWN_STEPS = ("convert", "bitcast_convert", "compare", "select", "fma")
_NOT_COMPLEX = ("maximum", "minimum", "clamp", "atan2", "cbrt")  # StableHLO's answers are of no use, or XLA has none


def _opcodes(dtype: DType) -> list[str]:
    excluded = [*_OWN_STEPS, *(_NOT_COMPLEX if dtype.is_complex else ())]
    excluded += ["abs", "sign"] * (dtype.kind == "unsigned") + ["complex"] * (dtype.bits < 32)
    excluded += ["reduce_precision", "next_after"] * (dtype.bits < 16)
    fitting = (op for op in OPCODES.values() if op.kind == "elementwise" and op.takes(dtype))
    return [op.name for op in fitting if op.name not in excluded]


def any_op(draw: Draw, x: Instruction) -> Instruction | None:
    opcode, dtype = draw.choice(_opcodes(x.dtype)), x.dtype
    if opcode == "mulhi" and x.shape.size > 5000:
        return None
    operands = [x, *(draw.value(x.shape) for _ in range((OPCODES[opcode].arity or 1) - 1))]
    draw.shuffle(operands)
    attributes = {}
    if opcode == "reduce_precision":
        attributes = {"exponent_bits": draw.choice((3, 5, 8)), "mantissa_bits": draw.choice((1, 2, 7, 10, 23))}
    elif opcode == "complex":
        dtype = dtypes.complex_of(dtype)
    elif opcode == "is_finite":
        dtype = PRED
    elif opcode in ("abs", "real", "imag"):
        dtype = dtype.part
    return ops.elementwise(opcode, *operands, dtype=dtype, **attributes)


def mix(draw: Draw, x: Instruction, y: Instruction) -> Instruction:
    """A cheap op, whose result depends on both."""
    names = ("add", "add", "subtract", "multiply", "add" if x.dtype.is_complex else "maximum")
    return ops.elementwise("xor" if x.dtype is PRED else draw.choice(names), *draw.sample([x, y], 2))


def binary(draw: Draw, x: Instruction) -> Instruction:
    return mix(draw, x, draw.value(x.shape))


def convert(draw: Draw, x: Instruction) -> Instruction | None:
    if x.dtype is PRED or x.dtype.is_complex or draw.chance(0.8):
        return ops.convert(x, draw.dtype())
    alike = [dtype for dtype in dtypes.BY_NAME.values() if dtype.bits == x.dtype.bits and not dtype.is_complex]
    return ops.elementwise("bitcast_convert", x, dtype=draw.choice(alike))


def select(draw: Draw, x: Instruction) -> list[Instruction]:
    direction = draw.choice(("EQ", "NE") if x.dtype.is_complex else ("EQ", "NE", "LT", "LE", "GT", "GE"))
    other = draw.value(x.shape)
    a, b = draw.sample([x, other], 2)
    test = ops.compare(direction, a, b, total_order=x.dtype.is_float and draw.chance(0.1))
    other = other if draw.chance(0.4) else draw.value(x.shape)
    return [test, ops.elementwise("select", test, *draw.sample([x, other], 2))]


def stencil(draw: Draw, x: Instruction) -> Instruction | None:
    """Shifted views of one array, combined."""
    reach = [draw.choice((0, 1, 2, 2, 4, n * 3 // 4)) for n in x.dims]
    if draw.chance(0.5):
        attributes = {"low": tuple(r // 2 for r in reach), "high": tuple(r - r // 2 for r in reach)}
        shape = x.shape.with_dims(n + r for n, r in zip(x.dims, reach, strict=True))
        x = Instruction("pad", shape, [x, draw.value(Shape(x.dtype))], {**attributes, "interior": (0,) * len(reach)})
    reach = [min(r, max(n - 1, 0)) for n, r in zip(x.dims, reach, strict=True)]
    total = None
    for _ in range(draw.randint(2, 6)):
        starts = [draw.randint(0, r) for r in reach]
        view = ops.slice_(x, starts, [s + n - r for s, n, r in zip(starts, x.dims, reach, strict=True)])
        total = view if total is None else mix(draw, total, view)
    return total


def fields(draw: Draw, x: Instruction) -> Instruction | None:
    """Take records apart, compute on their fields, and put them together again."""
    if not x.dims or not 0 < x.dims[-1] <= 12:
        return None
    last = x.shape.rank - 1
    parts = [ops.slice_along(x, last, k, k + 1) for k in range(x.dims[-1])]
    return ops.concatenate([mix(draw, part, draw.choice(parts)) for part in parts], last)


def with_itself(draw: Draw, x: Instruction) -> Instruction:
    """One value at two indices, as in `x + x.T`."""
    moved = draw.choice((movement.transpose, movement.reverse))(draw, x)
    return mix(draw, x, ops.reshape(moved, x.dims))


def softmax(x: Instruction, axis: int) -> Instruction:
    kept = [d for d in range(x.shape.rank) if d != axis]

    def folded(value: Instruction, opcode: str, init: float) -> Instruction:
        (result,) = ops.reduce([value], [ops.constant(init, x.dtype)], [axis], ops.reducer(opcode, x.dtype))
        return ops.broadcast(result, x.dims, kept)

    weights = ops.elementwise("exp", ops.elementwise("subtract", x, folded(x, "maximum", -float("inf"))))
    return ops.elementwise("divide", weights, folded(weights, "add", 0))


def normalise(draw: Draw, x: Instruction) -> Instruction | None:
    x = ops.convert(x, F64 if x.dtype is F64 else F32)
    return softmax(x, draw.randrange(x.shape.rank)) if x.dims else None
