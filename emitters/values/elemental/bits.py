"""Floats as bit patterns."""

from __future__ import annotations

import math
from functools import cache

import ml_dtypes
import numpy as np

from emitters.values.builder import Value
from emitters.values.builder.value import Operand
from hlo import dtypes
from hlo.dtypes import PRED, DType
from hlo.frozen import frozen


@frozen
class Format:
    """The layout of a float type. Codes are bit patterns without the sign, and None where there is no such value."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    sign_bit: int
    largest: int
    infinity: int | None
    nan: int | None

    @property
    def has_negative_zero(self) -> bool:
        """False for the fnuz types, in which that bit pattern is NaN."""
        return self.nan != self.sign_bit

    @property
    def least_normal(self) -> float:
        return math.ldexp(1.0, 1 - self.bias)


def bits_of(number: float, dtype: DType) -> int:
    return int(np.asarray(number, dtype.numpy).view(f"u{dtype.bytes}"))


@cache
def format_of(dtype: DType) -> Format:
    info = ml_dtypes.finfo(dtype.numpy)

    def holds(value: float) -> bool:
        return str(float(np.asarray(value, dtype.numpy))) == str(value)

    return Format(
        exponent_bits=info.nexp,
        mantissa_bits=info.nmant,
        bias=bits_of(1.0, dtype) >> info.nmant,
        sign_bit=1 << info.nexp + info.nmant,
        largest=bits_of(float(info.max), dtype),
        infinity=bits_of(math.inf, dtype) if holds(math.inf) else None,
        nan=bits_of(math.nan, dtype) if holds(math.nan) else None,
    )


def as_signed(x: Value) -> Value:
    return x.bitcast(dtypes.signed(8 * x.dtype.bytes))


def as_unsigned(x: Value) -> Value:
    return x.bitcast(dtypes.unsigned(8 * x.dtype.bytes))


def is_nan(x: Value) -> Value:
    unordered = {"predicate": x.builder.attribute("14 : i64")}
    return x.builder.apply("arith.cmpf", x, x, dtype=PRED, attributes=unordered)


def sign_bit(x: Value) -> Value:
    """The bits of `x` with all but the sign cleared."""
    return as_unsigned(x) & format_of(x.dtype).sign_bit


def flip(x: Value, sign: Value) -> Value:
    """`x`, negated where `sign` has its top bit set. The other bits of `sign` are clear."""
    return (as_unsigned(x) ^ sign).bitcast(x.dtype)


def with_sign(magnitude: Operand, x: Value) -> Value:
    """`magnitude`, whose sign bit is clear or already that of `x`, with the sign of `x`."""
    return (as_unsigned(x.like(magnitude)) | sign_bit(x)).bitcast(x.dtype)


def at_most(x: Value, limit: float) -> Value:
    """One instruction, which passes NaN on."""
    return x.like(limit).min(x)


def at_least(x: Value, limit: float) -> Value:
    """One instruction, which passes NaN on."""
    return x.like(limit).max(x)


def nan_where(condition: Value, x: Value) -> Value:
    return condition.select(math.nan, x)
