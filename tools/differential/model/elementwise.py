"""Elementwise ops. Floats are computed in f64, and an operand's error is carried through by trying its extremes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special  # type: ignore[import-untyped]

from hlo import dtypes
from hlo.dtypes import F32, F64, PRED, DType
from hlo.ir import Instruction
from tools.differential.model.values import OpenResultError, Value, cast, format_of, rounded, wide

_Table = dict[str, Callable[..., Any]]

_ULPS = 3 + 2  # the stated bound, and NumPy's own error
_COMPLEX_ULPS = 32
_COMPARE: _Table = {
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal,
}  # fmt: skip


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return -_maximum(-a, -b)


_EXACT: _Table = {
    "abs": np.abs, "negate": np.negative, "floor": np.floor, "ceil": np.ceil, "round_nearest_even": np.rint,
    "round_nearest_afz": lambda x: np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x)),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)), "remainder": np.fmod, "maximum": _maximum, "minimum": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high), "real": lambda x: x, "imag": np.zeros_like,
}  # fmt: skip
_ROUNDED: _Table = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide, "sqrt": np.sqrt,
}  # fmt: skip
_APPROXIMATE: _Table = {
    "rsqrt": lambda x: 1 / np.sqrt(x), "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "tan": np.tan,
    "cbrt": np.cbrt, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh, "erf": special.erf, "erfc": special.erfc,
    "erf_inv": special.erfinv, "lgamma": special.gammaln, "digamma": special.digamma, "power": np.power,
    "atan2": np.arctan2,
}  # fmt: skip
_ON_FLOATS: _Table = {**_EXACT, **_ROUNDED, **_APPROXIMATE, "convert": np.positive}
_ON_COMPLEX: _Table = {**_ROUNDED, **_APPROXIMATE, "abs": np.abs, "sign": lambda z: z / np.abs(z)}
_SCIPY = ("erf", "erfc", "erf_inv", "lgamma", "digamma")
_MONOTONE = "add subtract multiply divide sqrt rsqrt exp expm1 log log1p logistic tanh erf atan asinh"
_MONOTONE += " abs negate maximum minimum clamp convert"


def elementwise(op: Instruction, operands: Sequence[Value], strict: bool) -> Value:
    opcode, source = op.opcode, op.operands[-1].dtype
    if opcode == "copy":
        return operands[0]
    if opcode == "select":
        test, a, b = operands[0].exact, operands[1], operands[2]
        error = None if a.error is None and b.error is None else np.where(test, a.bounds, b.bounds)
        return Value(np.where(test, a.array, b.array), error, a.given and b.given)
    if opcode == "bitcast_convert":
        return Value(operands[0].bits.view(op.dtype.numpy), given=True)
    if opcode == "compare" and op["total_order"]:
        return Value(_COMPARE[op["direction"]](*map(total_order, operands)))
    if not strict:
        for operand in operands:
            refuse_subnormals(operand.array)
    if opcode == "compare":
        return Value(_COMPARE[op["direction"]](*(wide(operand.exact) for operand in operands)))
    if opcode == "is_finite":
        return Value(np.isfinite(wide(operands[0].exact)))
    if opcode == "convert" and not (source.is_float and op.dtype.is_float):
        converted = _convert(operands[0].exact, source, op.dtype)
        if not strict:
            refuse_subnormals(converted)
        return Value(converted)
    if opcode == "complex":
        return Value(np.stack([operand.exact for operand in operands], -1).view(op.dtype.numpy)[..., 0])
    if source.is_complex:
        return _complex(op, [wide(operand.exact) for operand in operands])
    if source is PRED:
        return Value(cast(_integer(_ON_PREDICATES.get(opcode, opcode), operands, PRED) & np.uint64(1), PRED))
    if source.is_integer:
        return Value(cast(_integer(opcode, operands, source), source))
    result = _float(op, operands, strict)
    if not strict and result.error is None:
        refuse_subnormals(result.array)
    return result


def refuse_subnormals(array: np.ndarray) -> None:
    dtype = dtypes.from_numpy(array.dtype)
    if (dtype.is_float or dtype.is_complex) and (tiny := format_of(dtype).tiny) < 1e-30:
        for part in (array.real, array.imag) if dtype.is_complex else (array.astype(np.float64),):
            if ((np.abs(part) < max(tiny, 1.2e-38 * (dtype.bits == 8))) & (part != 0)).any():
                raise OpenResultError("a subnormal may be flushed")


def total_order(value: Value) -> np.ndarray:
    dtype = dtypes.from_numpy(value.array.dtype)
    if not dtype.is_float:
        return wide(value.exact)
    if dtype.name.endswith(("fnu", "fnuz")):  # these have one NaN, with no sign of its own
        return wide(Value(value.exact).bits.view(dtype.numpy))
    bits, sign = value.bits.astype(np.int64), dtype.bits - 1
    size = bits & (1 << sign) - 1
    return np.where(bits >> sign != 0, ~size, size)


def _convert(array: np.ndarray, source: DType, dtype: DType) -> np.ndarray:
    x = wide(array)
    if source.is_complex and not dtype.is_complex:
        if dtype is PRED:
            raise OpenResultError("XLA tests both parts, and StableHLO the real one")
        x = x.real
    if dtype is PRED:
        return x != 0
    if dtype.is_integer and x.dtype.kind == "f":
        low, high = dtype.integer_range
        whole = np.where((x > low) & (x < float(high + 1)), x, 0).astype("i8" if dtype.is_signed else "u8")
        x = np.where(x >= float(high + 1), whole.dtype.type(high), np.where(x <= low, whole.dtype.type(low), whole))
    elif dtype.is_narrow_float and x.dtype.kind != "f":
        if (np.abs(x.astype(np.float64)) >= 2.0**53).any():
            raise OpenResultError("the model would round twice")
        x = x.astype(np.float64)
    if dtype.bits == 4 and dtype.is_float and (x != x).any():
        raise OpenResultError("the type has no NaN")
    return cast(x, dtype)


_ON_PREDICATES = {"add": "or", "multiply": "and"}


def _integer(opcode: str, operands: Sequence[Value], dtype: DType) -> np.ndarray:
    x, y, z = (*(wide(operand.exact) for operand in operands), None, None)[:3]
    assert x is not None
    bits, mask = dtype.bits, np.uint64((1 << dtype.bits) - 1)
    field = x.astype(np.uint64) & mask
    if y is None:
        if opcode == "clz":
            return bits - sum((field >> np.uint64(k) != 0).astype(np.int64) for k in range(bits))  # type: ignore[return-value]
        unary: _Table = {"abs": np.abs, "negate": np.negative, "sign": np.sign, "not": np.invert}
        return np.bitwise_count(field) if opcode == "popcnt" else unary[opcode](x)
    amount = y.astype(np.uint64) & mask
    match opcode:
        case "clamp":
            return np.minimum(np.maximum(y, x), z)  # type: ignore[arg-type]
        case "divide" | "remainder":
            minus_one = y == -1 if dtype.is_signed else np.zeros(y.shape, bool)
            safe = np.where((y == 0) | minus_one, 1, y)
            rest = np.fmod(x, safe)
            if opcode == "remainder":
                return np.where(y == 0, x, rest)
            return np.where(y == 0, ~np.zeros_like(x), np.where(minus_one, -x, (x - rest) // safe))
        case "shift_left" | "shift_right_logical":
            return np.where(amount < bits, field << amount if opcode == "shift_left" else field >> amount, 0)
        case "shift_right_arithmetic":
            return (field << np.uint64(64 - bits)).astype(np.int64) >> 64 - bits >> np.minimum(amount, 63).astype("i8")
        case "power":
            power = x.astype(np.uint64) ** (np.where(y < 0, y & 1, y).astype(np.uint64) & np.uint64(63))
            return np.where((y < 0) & (np.abs(x) != 1) | (x & 1 == 0) & (y >= 64), 0, power)
        case "mulhi":
            products = (int(a) * int(b) >> bits & int(mask) for a, b in zip(x.flat, y.flat, strict=True))
            return np.fromiter(products, np.uint64).reshape(x.shape)
    name = f"bitwise_{opcode}" if opcode in ("and", "or", "xor") else opcode
    return getattr(np, name)(x, y)


def _float(op: Instruction, operands: Sequence[Value], strict: bool) -> Value:
    opcode, dtype, form = op.opcode, op.dtype, format_of(op.dtype)
    if opcode == "next_after":
        return Value(np.nextafter(operands[0].exact, operands[1].exact))
    if opcode == "reduce_precision":
        return Value(cast(_reduce_precision(wide(operands[0].exact), op), dtype))
    function = _ON_FLOATS[opcode]
    x = [wide(operand.array) for operand in operands]
    result = np.asarray(function(*x))
    finite = np.isfinite(result)
    if dtype.bits == 4 and (result != result).any():
        raise OpenResultError("the type has no NaN")
    if dtype.name == "f8e8m0fnu" and opcode != "convert":  # what underflows in f32 is 0, which this type lacks
        result = np.where(result.astype(np.float32) == 0, 0, result)
    error = np.zeros(result.shape)
    if opcode in _APPROXIMATE:
        eps = format_of(F64 if dtype is F64 else F32).eps
        size = np.abs(result) + (opcode in ("lgamma", "digamma"))  # these cancel near their zeros
        if opcode == "digamma":  # the terms of its reflection are this large, as docs/numerics.md says
            size = np.maximum(size, np.log1p(np.maximum(-x[0], 0)))
        ulps = 1000 if opcode in _SCIPY and dtype is F64 else _ULPS
        error = np.where(finite, ulps * eps * size + 1e-300, 0)
        if opcode in ("lgamma", "digamma"):  # libraries differ at the poles
            error = np.where((x[0] <= 0) & (x[0] == np.floor(x[0])) | ~finite, np.inf, error)
    elif not strict and opcode != "convert" and (dtype.is_narrow_float or opcode == "multiply"):
        inexact = wide(cast(result, dtype)) != result  # a user may see it unrounded
        inexact &= result == result
        if dtype is F64:
            inexact = (
                np.isfinite(x[0]) & np.isfinite(x[1]) & ((x[0].astype("f4") != x[0]) | (x[1].astype("f4") != x[1]))
            )
        elif dtype.is_narrow_float:
            inexact |= (result != result) & np.isfinite(wide(cast(result, dtype)))
        error = np.where(inexact, 1e-300, 0)
    if not strict:
        error = np.where((np.abs(result) < form.tiny) & (result != 0) & (form.tiny < 1e-30), error + form.tiny, error)
    if any(operand.error is not None for operand in operands):
        error = error + _spread(opcode, function, x, [operand.bounds for operand in operands], result)
    return rounded(result, dtype, error)


def _spread(
    opcode: str, function: Callable[..., Any], x: list[np.ndarray], errors: list[np.ndarray], result: np.ndarray
) -> np.ndarray:
    if opcode not in _MONOTONE.split():
        raise OpenResultError("an operand is inexact")
    spread = np.full(result.shape, 1e-300)
    for signs in itertools.product(*((-1, 1) if error.any() else (0,) for error in errors)):
        corner = function(
            *(a + sign * (e + np.abs(a) * 3e-16) if sign else a for a, sign, e in zip(x, signs, errors, strict=True))
        )
        spread = np.maximum(spread, np.abs(corner - result) * 1.001)
    unknown = ~np.isfinite(spread) | ~np.isfinite(sum(errors))
    if opcode == "divide":
        unknown |= (errors[1] > 0) & (errors[1] >= np.abs(x[1]))
    return np.where(sum(errors) == 0, 0, np.where(unknown, np.inf, spread))


def _reduce_precision(x: np.ndarray, op: Instruction) -> np.ndarray:
    form, exponent_bits = format_of(op.dtype), op["exponent_bits"]
    if ((np.abs(x) < form.tiny) & (x != 0)).any():
        raise OpenResultError("a subnormal has no fixed number of digits")
    fraction, exponent = np.frexp(x)
    x = np.ldexp(np.rint(np.ldexp(fraction, op["mantissa_bits"] + 1)), exponent - op["mantissa_bits"] - 1)
    bias = 2 ** (exponent_bits - 1) - 1
    if 2.0 ** (1 - bias) <= form.tiny:
        return x
    return np.copysign(
        np.where(np.abs(x) >= 2.0 ** (bias + 1), np.inf, np.abs(x) * (np.abs(x) >= 2.0 ** (1 - bias))), x
    )


def _complex(op: Instruction, x: list[np.ndarray]) -> Value:
    opcode = op.opcode
    if opcode in ("real", "imag", "negate", "add", "subtract"):
        result = cast(getattr(np, opcode.replace("negate", "negative"))(*x), op.dtype)
        refuse_subnormals(result)
        return Value(result)
    result = _ON_COMPLEX[opcode](*x)
    if opcode == "multiply" and all(((a == np.round(a)) & (np.abs(a) < 2000)).all() for a in x):
        return Value(cast(result, op.dtype))
    parts = [np.abs(part) for a in x for part in (a.real, a.imag)]
    ordinary = np.logical_and.reduce([(part > 1e-3) & (part < 30) for part in parts])  # far from cuts and overflow
    ulps = _COMPLEX_ULPS * (30 if opcode in ("power", "logistic") else 1)
    size = np.abs(result) + (opcode in ("log", "log1p", "expm1"))
    return rounded(result, op.dtype, np.where(ordinary, ulps * format_of(op.dtype).eps * size, np.inf))
