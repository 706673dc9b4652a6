"""Integer ops, with XLA's answers where StableHLO leaves them open. None of them traps."""

from __future__ import annotations

from emitters.values.builder import Value
from emitters.values.elemental.bits import as_unsigned
from emitters.values.elemental.conversion import carrier, convert, wrap
from hlo import dtypes
from hlo.dtypes import F32, F64, S32, S64, U32, U64

_EXPONENT_MASK = 63


def sign(x: Value) -> Value:
    return x.min(1).max(-1) if x.dtype.is_signed else x.min(1)


def divide(x: Value, y: Value) -> Value:
    """x / 0 has every bit set, and the least integer / -1 is itself."""
    ones = -1 if x.dtype.is_signed else x.dtype.integer_range[1]
    if y.known is not None:
        return x.like(ones) if y.known == 0 else -x if int(y.known) == -1 else x / y
    return y.eq(0).select(ones, _quotient(x, _safe_divisor(x, y)))


def remainder(x: Value, y: Value) -> Value:
    """x % 0 is x."""
    if y.known is not None:
        return x if y.known == 0 else x.like(0) if int(y.known) == -1 else x % y
    return x - _quotient(x, _safe_divisor(x, y)) * y


def _safe_divisor(x: Value, y: Value) -> Value:
    if not x.dtype.is_signed:
        return y.max(1)
    return (y.eq(0) | x.eq(x.dtype.integer_range[0]) & y.eq(-1)).select(1, y)


def _quotient(x: Value, y: Value) -> Value:
    """No CPU divides integer vectors. A float quotient truncates exactly if the mantissa is wider than they are."""
    dtype = x.dtype
    if x.lanes == y.lanes == 1 or x.builder.target.divides_lanes:
        return x / y
    if dtype.bits > 32:
        return _wide_quotient(x, y)
    real = F64 if dtype.bits == 32 else F32
    return (x.to(real) / y.to(real)).to(U32 if dtype is U32 else S32).to(dtype)


def _wide_quotient(x: Value, y: Value) -> Value:
    """Most 64-bit integers are small, and then the whole vector goes through f64."""
    converts = "avx512dq" in x.builder.target.features
    narrow, limit = (S64, 1 << 52) if converts else (S32, 1 << 30)
    sizes = as_unsigned(abs(x) | abs(y) if x.dtype.is_signed else x | y)

    def through_floats() -> list[Value]:
        a, b = (value.to(narrow).to(F64) for value in (x, y))
        return [(a / b).to(narrow).to(x.dtype)]

    return x.builder.branch((sizes >= limit).any(), [sizes.to(x.dtype)], lambda: [x / y], through_floats)[0]


def power(x: Value, y: Value) -> Value:
    """Wraps. A negative exponent gives 0, unless the base is 1 or -1.

    As in XLA, only the exponent's low bits count for an odd base. An even one has no bit left by then.
    """
    builder = x.builder
    if y.known is not None and 0 <= y.known <= _EXPONENT_MASK:
        return repeated_product(x, int(y.known))
    lanes = max(x.lanes, y.lanes)

    def step(state: list[Value]) -> list[Value]:
        product, square, rest = state
        return [(rest & 1).ne(0).select(product * square, product), square * square, rest >> 1]

    count = (y < 0).select(y & 1, y) if y.dtype.is_signed else y
    start = [builder.constant(1, x.dtype, lanes), x, as_unsigned(count) & _EXPONENT_MASK]
    product = builder.while_(start, lambda state: state[2].ne(0).any(), step)[0]
    product = ((x & 1).eq(0) & as_unsigned(count).ne(start[2])).select(0, product)
    return ((y < 0) & abs(x).ne(1)).select(0, product) if y.dtype.is_signed else product


def repeated_product(x: Value, count: int) -> Value:
    """x ** count, by squaring."""
    if count == 0:
        return x.like(1)
    product = x
    for bit in f"{count:b}"[1:]:
        product = product * product * x if bit == "1" else product * product
    return product


# The ops below depend on the width, so they take 2-bit and 4-bit integers as they are.


def _field(x: Value, signed: bool) -> Value:
    """The bits of `x`, extended to at least a byte with or without their sign."""
    dtype = dtypes.signed(x.dtype.bits) if signed else dtypes.unsigned(x.dtype.bits)
    return convert(convert(x, dtype), carrier(dtype))


def _zero_if_oversized(shifted: Value, amount: Value, bits: int) -> Value:
    if amount.known is not None:
        return shifted if amount.known < bits else shifted.like(0)
    return (amount < bits).select(shifted, 0)


def shift_left(x: Value, y: Value) -> Value:
    amount = _field(y, False)
    return wrap(_zero_if_oversized(as_unsigned(x) << amount, amount, x.dtype.bits), x.dtype)


def shift_right_logical(x: Value, y: Value) -> Value:
    amount = _field(y, False)
    return wrap(_zero_if_oversized(_field(x, False) >> amount, amount, x.dtype.bits), x.dtype)


def shift_right_arithmetic(x: Value, y: Value) -> Value:
    amount, last = _field(y, False), x.dtype.bits - 1
    return wrap(
        _field(x, True) >> (amount.min(last) if amount.known is None else min(int(amount.known), last)), x.dtype
    )


def popcnt(x: Value) -> Value:
    return wrap(x.builder.apply("math.ctpop", _field(x, False)), x.dtype)


def clz(x: Value) -> Value:
    count = x.builder.apply("math.ctlz", _field(x, False))
    return wrap(count - (8 - x.dtype.bits) if x.dtype.bits < 8 else count, x.dtype)


def mulhi(x: Value, y: Value) -> Value:
    dtype = x.dtype
    if dtype.bits < 64:
        wide = (dtypes.signed if dtype.is_signed else dtypes.unsigned)(max(2 * dtype.bits, 8))
        return convert(convert(x, wide) * convert(y, wide) >> dtype.bits, dtype)
    (x_low, x_high), (y_low, y_high) = ((v & 0xFFFF_FFFF, v >> 32) for v in (x.bitcast(U64), y.bitcast(U64)))
    first = x_high * y_low + (x_low * y_low >> 32)
    second = x_low * y_high + (first & 0xFFFF_FFFF)
    high = (x_high * y_high + (first >> 32) + (second >> 32)).bitcast(dtype)
    return high - (x >> 63 & y) - (y >> 63 & x) if dtype.is_signed else high
