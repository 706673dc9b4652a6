"""Which function emits each elementwise opcode, for each kind of type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emitters.values.builder import Value
from emitters.values.elemental import (
    error_function,
    exponential,
    floats,
    gamma,
    integers,
    logarithm,
    powers,
    trigonometric,
)
from emitters.values.elemental.conversion import carrier, convert, reinterpret
from hlo.dtypes import PRED, DType
from hlo.errors import UnsupportedError

_Table = Mapping[str, Callable[..., Value]]

_PREDICATE_OPS: _Table = {
    "not": operator.invert,
    "xor": operator.xor,
    **dict.fromkeys(("or", "add", "maximum"), operator.or_),
    **dict.fromkeys(("and", "multiply", "minimum"), operator.and_),
}

# These compute in the type's carrier, and their result is then wrapped or rounded.
_INTEGER_OPS: _Table = {
    "abs": lambda x: abs(x) if x.dtype.is_signed else x,
    "negate": operator.neg,
    "sign": integers.sign,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": integers.divide,
    "remainder": integers.remainder,
    "power": integers.power,
    "maximum": Value.max,
    "minimum": Value.min,
}
_FLOAT_OPS: _Table = {
    "abs": abs,
    "negate": operator.neg,
    "sign": floats.sign,
    "floor": floats.floor,
    "ceil": floats.ceil,
    "round_nearest_even": floats.round_nearest_even,
    "round_nearest_afz": floats.round_nearest_afz,
    "is_finite": floats.is_finite,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": floats.divide,
    "fma": Value.multiply_add,
    "maximum": floats.maximum,
    "minimum": floats.minimum,
    "sqrt": floats.sqrt,
    "rsqrt": floats.rsqrt,
    "power": powers.power,
    "cbrt": powers.cbrt,
    "remainder": powers.remainder,
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "logistic": exponential.logistic,
    "tanh": exponential.tanh,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "erf_inv": error_function.erf_inv,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
}

# These see the operands' own type.
_INTEGER_BIT_OPS: _Table = {
    "shift_left": integers.shift_left,
    "shift_right_logical": integers.shift_right_logical,
    "shift_right_arithmetic": integers.shift_right_arithmetic,
    "popcnt": integers.popcnt,
    "clz": integers.clz,
    "mulhi": integers.mulhi,
}
_FLOAT_BIT_OPS: _Table = {
    "real": lambda x: x,
    "imag": lambda x: x.like(0),
    "next_after": floats.next_after,
    "reduce_precision": floats.reduce_precision,
}


def apply(
    opcode: str, operands: Sequence[Value], dtype: DType | None = None, attributes: Mapping[str, Any] = {}
) -> Value:
    """An elementwise op on any mix of scalars and vectors of one length.

    `dtype` is the result's type. By default it is the last operand's, or pred for `compare` and `is_finite`.
    """
    dtype = dtype or (PRED if opcode in ("compare", "is_finite") else operands[-1].dtype)
    result = _emit(opcode, operands, dtype, attributes)
    return convert(result, dtype).splat(max([operand.lanes for operand in operands]))


def _emit(opcode: str, operands: Sequence[Value], dtype: DType, attributes: Mapping[str, Any]) -> Value:
    first, source = operands[0], operands[0].dtype
    if opcode in ("copy", "convert"):
        return first
    if opcode == "bitcast_convert":
        return reinterpret(first, dtype)
    if opcode == "select":
        return first.select(operands[1], operands[2])
    if opcode == "compare":
        return _compare(first, operands[1], attributes["direction"], attributes.get("total_order", False))
    if opcode == "clamp":
        low, x, high = (convert(operand, carrier(source)) for operand in operands)
        return apply("minimum", [apply("maximum", [x, low]), high])
    if source.is_float:
        bit_ops, ops = _FLOAT_BIT_OPS, _FLOAT_OPS
    else:
        bit_ops, ops = ({}, _PREDICATE_OPS) if source is PRED else (_INTEGER_BIT_OPS, _INTEGER_OPS)
    if opcode in ops:
        return ops[opcode](*[convert(operand, carrier(operand.dtype)) for operand in operands])
    if opcode in bit_ops:
        return bit_ops[opcode](*operands, **attributes)
    raise UnsupportedError(f"there is no elementwise {opcode} on {source}")


def _compare(x: Value, y: Value, direction: str, total_order: bool) -> Value:
    if total_order and x.dtype.is_float:
        return floats.total_order_key(x).compare(direction, floats.total_order_key(y))
    return convert(x, carrier(x.dtype)).compare(direction, convert(y, carrier(y.dtype)))
