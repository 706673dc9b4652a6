"""exp and the functions made from it. Each writes its argument as k ln 2 + r, with |r| at most ln 2 / 2."""

from __future__ import annotations

import math

from emitters.values.builder import Value
from emitters.values.elemental.bits import as_signed, as_unsigned, at_least, at_most, format_of, with_sign
from emitters.values.elemental.polynomial import numbers, odd_polynomial, polynomial
from hlo.dtypes import F32

LN2 = math.log(2)

_SATURATED = 40  # exp(-40) is lost beside 1, in f64 too
_LOGISTIC_GAIN = 27 / 64  # puts g - r and g + r just under 1, where they round with the least relative error


class Exponent:
    """An integer k, held in the low bits of a float together with the exponent's bias."""

    def __init__(self, shifted: Value) -> None:
        self.shifted, self.form = shifted, format_of(shifted.dtype)

    @staticmethod
    def origin(x: Value) -> float:
        """What `shifted` is for k = 0. Its last place is 1, so adding it rounds to an integer."""
        form = format_of(x.dtype)
        return 1.5 * 2**form.mantissa_bits + form.bias

    @staticmethod
    def nearest(x: Value, factor: float = 1 / LN2, offset: int = 0) -> Exponent:
        return Exponent(x.fma(factor, Exponent.origin(x) + offset))

    def value(self, offset: int = 0) -> Value:
        return self.shifted - (self.origin(self.shifted) + offset)

    def power(self) -> Value:
        """2^k, which is 0 at one below the normal range and infinite at one above."""
        return (as_unsigned(self.shifted) << self.form.mantissa_bits).bitcast(self.shifted.dtype)

    def finite_power(self) -> Value:
        """The largest float stands in for infinity, so that a factor under 1 still gives a finite product."""
        power = self.power()
        if power.dtype is F32:  # the integer minimum has more ports, but AVX2 lacks it for 64 bits
            return as_signed(power).min(self.form.largest).bitcast(F32)
        return power.min(math.nextafter(math.inf, 0))

    def scale(self, x: Value) -> Value:
        """x 2^k in two steps, which reach the subnormals and infinity."""
        first = Exponent.nearest(self.value(), 0.5)
        return x * first.power() * Exponent(self.shifted - first.value()).power()


def _remainder(x: Value, k: Value) -> Value:
    high, low = numbers("ln2", x)
    return k.fma(-low, k.fma(-high, x))


def least_exponent(x: Value) -> int:
    """The k at which a result becomes 0."""
    form = format_of(x.dtype)
    return -form.bias - (form.mantissa_bits + 2 if x.builder.config.strict_ieee else 0)


def _overflowing(x: Value) -> float:
    return (format_of(x.dtype).bias + 1.25) * LN2


def exp(x: Value) -> Value:
    x = at_most(at_least(x, least_exponent(x) * LN2), _overflowing(x))
    k = Exponent.nearest(x)
    r = _remainder(x, k.value())
    mantissa = r.fma(polynomial("exp", r), 1)
    return k.scale(mantissa) if x.builder.config.strict_ieee else mantissa * k.finite_power()


def expm1(x: Value) -> Value:
    clamped = at_most(at_least(x, -_SATURATED), _overflowing(x))
    k = Exponent.nearest(clamped)
    r, power = _remainder(clamped, k.value()), k.finite_power()
    return with_sign(power.fma((r * r).fma(polynomial("expm1", r), r), power - 1), x)


def tanh(x: Value) -> Value:
    """With 2|x| = k ln 2 + 2r and g = r coth r, exp(2r) is (g + r) / (g - r), and g needs few terms."""
    a = at_most(abs(x), _SATURATED / 2)
    k = Exponent.nearest(a, 2 / LN2, -1)
    r = k.value(-1).fma(-LN2 / 2, a)  # the rounding of ln 2 grows with k, but its effect shrinks faster
    square = r * r
    g = square.fma(polynomial("tanh", square), 1)
    growth, total = k.power() - 0.5, g + r
    return with_sign(growth.fma(total, r) / growth.fma(total, g), x)


def logistic(x: Value) -> Value:
    """1 / (1 + exp(-x)), with the exponential as a ratio as in `tanh`, so that one division serves both."""
    clamped = at_most(at_least(x, -_overflowing(x)), _SATURATED)
    k = Exponent.nearest(clamped, -1 / LN2)
    high, low = numbers("ln2", x)
    r = k.value()
    r = r.fma(low, r.fma(high, clamped))
    square = r * r
    g = square.fma(polynomial("logistic", square), 2 * _LOGISTIC_GAIN)
    top = r.fma(_LOGISTIC_GAIN, g)
    result = top / k.power().fma(r.fma(-_LOGISTIC_GAIN, g), top)
    return (x < -_SATURATED).select(exp(x), result) if x.builder.config.strict_ieee else result


def _hyperbolic(x: Value, odd: bool) -> Value:
    """sinh or cosh of k ln 2 + r, by the addition formula."""
    a = at_most(abs(x), _overflowing(x) + LN2)
    k, origin = Exponent.nearest(a), Exponent.origin(x)
    r = _remainder(a, k.value())
    near = k.shifted.min(origin + 60)  # from here on 2^-k is lost beside 2^k, and the rest of k is a plain factor
    up, down = Exponent(near - 1).power(), Exponent(origin - 1 - (near - origin)).power()
    sinh_k, cosh_k, square = up - down, up + down, r * r
    sinh_r, cosh_r_less_one = odd_polynomial("sinh", r, square), square * polynomial("cosh", square)
    if odd:
        result = sinh_k + cosh_k.fma(sinh_r, sinh_k * cosh_r_less_one)
    else:  # nothing cancels, so `down` can join the small terms instead of being rounded into `up`
        result = up + sinh_k.fma(sinh_r, cosh_k.fma(cosh_r_less_one, down))
    return result * Exponent(k.shifted - (near - origin)).power()


def sinh(x: Value) -> Value:
    return with_sign(_hyperbolic(x, odd=True), x)


def cosh(x: Value) -> Value:
    return _hyperbolic(x, odd=False)
