"""Handlers for CHLO, for its twins in MHLO, and for composites."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo import dtypes, ops
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.passes.expand.array import Array
from hlo.read import lowering
from hlo.read.regions import call
from hlo.read.scope import Handler, Op, RegionScope, Value
from hlo.shape import Shape

# Each has an opcode of the same name.
WHOLE = frozenset((
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan", "erf", "erfc", "erf_inv", "lgamma",
    "digamma", "next_after", "mulhi",
))  # fmt: skip
_BROADCASTING = (
    "add", "and", "atan2", "compare", "complex", "divide", "maximum", "minimum", "multiply", "next_after", "or",
    "power", "remainder", "select", "shift_left", "shift_right_arithmetic", "shift_right_logical", "subtract", "xor",
)  # fmt: skip


def top_k(op: Op, k: int, largest: bool) -> Sequence[Value]:
    operand = op.operands[0]
    dims = (*operand.dims[:-1], k)
    shapes = [Shape(operand.dtype, dims), Shape(dtypes.S32, dims)]
    return op.results(Instruction("top_k", shapes, [operand], {"k": k, "largest": largest}, op.name, op.source))


def _broadcasting(op: Op) -> Instruction:
    opcode, dims = op.kind.removeprefix("chlo.broadcast_"), op.shape.dims
    operands = []
    for operand in op.operands:
        trailing = range(len(dims) - operand.shape.rank, len(dims))
        stated = op.get("broadcast_dimensions") if operand.shape.rank < len(dims) else None
        operands.append(ops.broadcast(operand, dims, stated or trailing))
    if opcode == "compare":
        total_order = operands[0].dtype.is_float and op.enum("compare_type") == "TOTALORDER"
        return op.make(opcode, operands, direction=op.enum("comparison_direction"), total_order=total_order)
    return op.make(opcode, operands)


def _conjugate(op: Op) -> Sequence[Value]:
    if not op.shape.dtype.is_complex:
        return op.operands
    z = Array(op.operands[0])
    return [op.make("complex", [z.real.instruction, (-z.imag).instruction])]


def _square(op: Op) -> Instruction:
    if not op.shape.dtype.is_complex:
        return op.make("multiply", op.operands * 2)
    z = Array(op.operands[0])
    x, y = z.real, z.imag
    real = (x.apply("is_finite") & abs(x).eq(abs(y))).where(0, (x - y) * (x + y))
    return op.make("complex", [real.instruction, (x * y * 2).instruction])


def _is_infinite(op: Op) -> Instruction:
    x = Array(op.operands[0]).widened()  # some narrow floats have no infinity
    return {"chlo.is_inf": abs(x), "chlo.is_pos_inf": x, "chlo.is_neg_inf": -x}[op.kind].eq(math.inf).instruction


def _constant_like(op: Op) -> Instruction:
    if op.shape.dtype.is_complex:
        raise UnsupportedError("a complex value is not supported here")
    return ops.full(op.shape, op["value"])


def _legalized(op: Op) -> Sequence[Value]:
    """An op that jaxlib can state in simpler ones."""
    importer = op.importer
    module, key = lowering.isolate(op.operation)
    if key not in importer.legalized:
        body = lowering.legalize(module, op.kind)
        importer.legalized[key] = importer.region(body, RegionScope(None, [])).finish(op.kind.partition(".")[2])
    return call(op, importer.legalized[key])


def _scan(op: Op) -> Sequence[Value]:
    """The running sum that JAX lowers `cumsum` to for a GPU. Any other scan is a loop."""
    block = op.operation.regions[0].blocks[0]
    first, *rest = (view.operation for view in block.operations)
    sums = (
        len(op.operands) == 2 and len(rest) == 1 and first.name == "stablehlo.add" and op.get("is_associative", False)
    )
    if not sums or {*first.operands} != {*block.arguments} or list(rest[0].operands) != [first.result] * 2:
        return _legalized(op)
    (source, init), axis, reverse = op.operands, op["dimension"], op.get("is_reverse", False)
    if (start := ops.splat_value(init)) is None or not source.shape.size:
        return _legalized(op)
    attributes = {"dimension": axis, "reverse": reverse, "body": ops.reducer("add", source.dtype)}
    totals = Instruction("cumulative", op.shape, [source, ops.constant(start)], attributes, op.name, op.source)
    last = 0 if reverse else source.dims[axis] - 1
    return [totals, ops.reshape(ops.slice_along(totals, axis, last, last + 1), init.dims)]


def _composite(op: Op) -> Sequence[Value]:
    dialect, _, name = op["name"].partition(".")
    if dialect in ("chlo", "mhlo") and all(isinstance(operand, Instruction) for operand in op.operands):
        attributes = dict(op.get("composite_attributes", ()))
        arity = 2 if name in ("next_after", "mulhi") else 1
        if name in WHOLE and [operand.shape.dims for operand in op.operands] == [op.shape.dims] * arity:
            return [op.make(name)]
        if name in ("top_k", "topk") and "k" in attributes and len(op.types) == 2:
            return top_k(op, attributes["k"], attributes.get("largest", True))
    return call(op, op.importer.function(op["decomposition"]))


HANDLERS: dict[str, Handler] = {
    "stablehlo.composite": _composite,
    "chlo.scan": _scan,
    "chlo.conj": _conjugate,
    "chlo.square": _square,
    "chlo.constant_like": _constant_like,
    "chlo.top_k": lambda op: top_k(op, op["k"], True),
    "mhlo.topk": lambda op: top_k(op, op["k"], op.get("largest", True)),
}
HANDLERS |= {f"{dialect}.{name}": lambda op: op.make(op.kind[5:]) for dialect in ("chlo", "mhlo") for name in WHOLE}
HANDLERS |= {f"chlo.broadcast_{name}": _broadcasting for name in _BROADCASTING}
HANDLERS |= {f"chlo.is_{name}": _is_infinite for name in ("inf", "pos_inf", "neg_inf")}
HANDLERS |= dict.fromkeys(
    [
        "chlo.bessel_i1e",
        "chlo.zeta",
        "chlo.polygamma",
        "chlo.broadcast_zeta",
        "chlo.broadcast_polygamma",
        "chlo.ragged_dot",
        "chlo._asin_acos_kernel",
        "stablehlo.einsum",
        "stablehlo.unary_einsum",
        "stablehlo.torch_index_select",
    ],
    _legalized,
)
