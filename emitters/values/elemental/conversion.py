"""Correctly rounded conversions among all real types."""

from __future__ import annotations

import math

import numpy as np
from mlir import ir

from emitters.values.builder import Value
from emitters.values.elemental.bits import as_signed, as_unsigned, format_of, is_nan
from hlo import dtypes
from hlo.dtypes import BF16, F16, F32, F64, PRED, S8, S32, S64, U8, U16, U32, DType

E8M0 = dtypes.BY_NAME["f8e8m0fnu"]  # powers of two alone: no sign, no zero and no mantissa

_F32_INFINITY = 0x7F80_0000
_F64_INFINITY = 0x7FF << 52
_F32_NAN = 0x7FC0_0000
_F32_QUIET = 0x0040_0000
_F32_HALF_LEAST_NORMAL = 0x0040_0000


def convert(value: Value, dtype: DType) -> Value:
    """Floats round to nearest even, floats saturate into integers with NaN as 0, and integers wrap."""
    source = value.dtype
    if source is dtype:
        return value
    if value.known is not None and _holds(dtype, number := value.known.item()):
        return value.builder.constant(number, dtype, value.lanes)
    if source.is_narrow_float:
        return convert(_widen(value), dtype)
    if source.is_integer and source.bits < 8:
        return convert(value.bitcast(carrier(source)), dtype)
    if source is F64 and dtype is E8M0:
        return _f64_to_e8m0(value)
    if dtype.is_narrow_float:
        return _narrow(_to_f32_for(value, dtype), dtype)
    if dtype.is_integer:
        return _saturate(value, dtype) if source.is_float else wrap(value.to(carrier(dtype)), dtype)
    if source is PRED:
        return value.select(value.builder.constant(1, dtype, value.lanes), 0)
    if source is S64 and dtype is F64 and value.lanes > 1 and _lacks(value, "avx512dq"):
        return _s64_to_f64(value)
    return value.to(dtype)


def carrier(dtype: DType) -> DType:
    """The type that the machine computes `dtype` in."""
    if dtype.is_narrow_float:
        return F32
    if dtype.is_integer and dtype.bits < 8:
        return S8 if dtype.is_signed else U8
    return dtype


def wrap(value: Value, dtype: DType) -> Value:
    """The low bits of `value` as the integer type `dtype`, which takes as many bytes."""
    if dtype.bits >= 8:
        return value.bitcast(dtype)
    low = as_unsigned(value) & (1 << dtype.bits) - 1
    if dtype.is_signed:  # x86 has no vector shift of bytes
        sign = 1 << dtype.bits - 1
        low = (low ^ sign) - sign
    return low.bitcast(dtype)


def reinterpret(value: Value, dtype: DType) -> Value:
    """The same bits as another type of the same width."""
    if value.dtype is PRED or dtype is PRED:
        return value.to(U8).bitcast(dtype) if dtype is not PRED else as_unsigned(value).ne(0)
    if dtype.bits < 8:
        return wrap(value, dtype if dtype.is_integer else dtypes.unsigned(dtype.bits)).bitcast(dtype)
    return value.bitcast(dtype)


def _holds(dtype: DType, number: float) -> bool:
    """Whether a constant converts exactly, and so can stay a constant."""
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return float(np.asarray(float(number)).astype(dtype.numpy)) == number
    low, high = dtype.integer_range
    return isinstance(number, int) and low <= number <= high


def _saturate(x: Value, dtype: DType) -> Value:
    low, high = dtype.integer_range
    x = is_nan(x).select(0, x).max(low) if dtype.is_signed else x.max(0)
    if high.bit_length() <= format_of(x.dtype).mantissa_bits:
        return x.min(high).to(dtype if dtype is U32 else S32).to(dtype)
    return (x >= float(high + 1)).select(high, x.to(dtype))  # the lanes that don't fit are never chosen


def _lacks(x: Value, x86_feature: str) -> bool:
    target = x.builder.target
    if target.name == "vulkan":  # its conversions to f16 may round either way
        return x86_feature == "f16c"
    return target.triple.startswith("x86") and x86_feature not in target.features


def _s64_to_f64(x: Value) -> Value:
    """Each half becomes the low bits of a float, so only their sum rounds. LLVM would convert lane by lane."""
    bits = as_unsigned(x)
    high = (bits >> 32 ^ 0x4530_0000_8000_0000).bitcast(F64)  # 2^84 + 2^63 + the upper half
    low = (bits & 0xFFFF_FFFF | 0x4330_0000_0000_0000).bitcast(F64)  # 2^52 + the lower half
    return high - (2.0**84 + 2.0**63 + 2.0**52) + low


def _f16_type(lanes: int) -> ir.Type:
    return ir.VectorType.get([lanes], ir.F16Type.get(), loc=ir.Location.unknown()) if lanes > 1 else ir.F16Type.get()


def _widen(x: Value) -> Value:
    """A narrow float as f32. No step has a subnormal operand, so flushing loses nothing."""
    builder, dtype = x.builder, x.dtype
    if dtype is F16 and not _lacks(x, "f16c"):
        half = builder.op("arith.bitcast", [x.raw], [_f16_type(x.lanes)]).result
        return Value(builder, builder.op("arith.extf", [half], [builder.type(F32, x.lanes)]).result, F32, x.lanes)
    code = as_unsigned(x).to(U32)
    if dtype is BF16:
        return (code << 16).bitcast(F32)
    if dtype is E8M0:
        return code.eq(0xFF).select(_F32_NAN, (code << 23).max(_F32_HALF_LEAST_NORMAL)).bitcast(F32)
    form = format_of(dtype)
    magnitude = as_signed(code & form.sign_bit - 1)
    normal = (magnitude << 23 - form.mantissa_bits) + (127 - form.bias << 23)
    subnormal = magnitude.to(F32) * math.ldexp(form.least_normal, -form.mantissa_bits)
    bits = (magnitude < 1 << form.mantissa_bits).select(as_signed(subnormal), normal)
    if form.infinity is not None:
        bits = (magnitude > form.largest).select(bits | _F32_INFINITY, bits)
    elif form.nan is not None:
        is_nan_code = magnitude > form.largest if form.has_negative_zero else code.eq(form.nan)
        bits = is_nan_code.select(_F32_NAN, bits)
    return (as_unsigned(bits) | (code & form.sign_bit) << 32 - dtype.bits).bitcast(F32)


def _to_f32_for(x: Value, dtype: DType) -> Value:
    """An f32 that rounds to the same `dtype` as `x` does."""
    if x.dtype is F32 or x.dtype.bits <= 16:
        return convert(x, F32)
    if x.dtype.is_integer:
        if format_of(dtype).exponent_bits < 8:  # whatever f32 would round is far too large anyway
            return x.to(F32)
        if x.dtype.bits == 64:
            x = (as_unsigned(abs(x) if x.dtype.is_signed else x) >> 53).eq(0).select(x, _round_to_odd(x, 12))
        x = x.to(F64)
    # 13 mantissa bits are two more than f16 needs, and few enough to be exact where bf16 is subnormal.
    return _round_to_odd(as_unsigned(x), 52 - 13).bitcast(F64).to(F32)


def _f64_to_e8m0(x: Value) -> Value:
    """Not through f32, in which a small number would become 0 and so NaN."""
    bits = as_unsigned(x)
    code = (as_signed(bits + (1 << 51) >> 52) - (1023 - 127)).max(0).min(0xFF)
    return (bits - 1 >= _F64_INFINITY).select(0xFF, code).to(U8).bitcast(E8M0)


def _round_to_odd(bits: Value, dropped: int) -> Value:
    """Clear the low bits, and set the lowest that remains if any of them was set."""
    low = (1 << dropped) - 1
    return (bits | (bits & low) + low) >> dropped << dropped


def round_off(bits: Value, dropped: int) -> Value:
    """`bits` plus what makes dropping its low bits round to nearest even."""
    return bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)


def _narrow(x: Value, dtype: DType) -> Value:
    builder = x.builder
    if dtype is F16 and not _lacks(x, "f16c"):
        half = builder.op("arith.truncf", [x.raw], [_f16_type(x.lanes)]).result
        return Value(builder, builder.op("arith.bitcast", [half], [builder.type(F16, x.lanes)]).result, F16, x.lanes)
    bits = as_unsigned(x)
    if dtype is BF16:
        return (is_nan(x).select(bits | _F32_QUIET, round_off(bits, 16)) >> 16).to(U16).bitcast(BF16)
    if dtype is E8M0:
        code = (bits < _F32_HALF_LEAST_NORMAL * 3 // 2).select(0, bits + (1 << 22) >> 23)
        return (bits - 1 >= _F32_INFINITY).select(0xFF, code).to(U8).bitcast(E8M0)
    form = format_of(dtype)
    dropped = 23 - form.mantissa_bits
    size = abs(x)
    normal = as_signed(round_off(as_unsigned(size), dropped) >> dropped) - (127 - form.bias << form.mantissa_bits)
    anchor = x.like(math.ldexp(form.least_normal, dropped))  # its last place is the least subnormal
    code = (size < form.least_normal).select(as_signed(size + anchor) - as_signed(anchor), normal)
    sign = as_signed(bits >> 32 - dtype.bits & form.sign_bit)
    if form.nan is None:
        code = is_nan(x).select(sign ^ form.sign_bit, code.min(form.largest) | sign)
    elif not form.has_negative_zero:
        code = (code > form.largest).select(form.nan, code.eq(0).select(0, code | sign))
    elif form.infinity is None:
        code = code.min(form.nan) | sign
    else:
        code = is_nan(x).select(form.nan, code.min(form.infinity)) | sign
    return code.to(dtypes.unsigned(8 * dtype.bytes)).bitcast(dtype)
