"""The circular functions and their inverses."""

from __future__ import annotations

from emitters.values.builder import Value
from emitters.values.elemental.bits import as_signed, at_least, at_most, flip, format_of, with_sign
from emitters.values.elemental.floats import sqrt
from emitters.values.elemental.polynomial import numbers, odd_polynomial, polynomial
from emitters.values.elemental.quadrants import reduce_angle


def _is_odd(k: Value) -> Value:
    return as_signed(k << k.dtype.bits - 1) < 0  # a blend reads the top bit


def _sine(k: Value, r: Value) -> Value:
    square = r * r
    sine = r.fma(square, 0).fma(polynomial("sin", square), r)  # adding 0 to the cube keeps the sign of sin(-0)
    cosine = square.fma(polynomial("cos", square), 1)
    return flip(_is_odd(k).select(cosine, sine), k << k.dtype.bits - 2 & format_of(r.dtype).sign_bit)


def sin(x: Value) -> Value:
    angle = reduce_angle(x)
    return _sine(angle.k, angle.rest())


def cos(x: Value) -> Value:
    angle = reduce_angle(x)
    return _sine(angle.k + 1, angle.rest())


def tan(x: Value) -> Value:
    angle = reduce_angle(x)
    r, square = angle.lead, angle.lead * angle.lead
    # The last piece of pi/2 joins the small terms. One more rounding of r would take the reciprocal past 3 ULP.
    tangent = r + (r * square).fma(polynomial("tan", square), angle.count * -angle.piece)
    return _is_odd(angle.k).select(-1 / tangent, tangent)


def _right_angles_minus(count: int, angle: Value) -> Value:
    """The product inside an FMA is exact, and holds pi/2 to more bits than a float does."""
    first, second = numbers("half_pi_factors", angle)
    return angle.like(first * count).fma(second, -angle)


def _arcsine(x: Value) -> tuple[Value, Value]:
    """Where |x| > 1/2, and there acos |x| / 2. Elsewhere, asin |x|."""
    a = abs(x)
    steep = a > 0.5
    square = steep.select(a.fma(-0.5, 0.5), a * a)
    return steep, odd_polynomial("asin", steep.select(sqrt(square), a), square)


def asin(x: Value) -> Value:
    steep, angle = _arcsine(x)
    return with_sign(steep.select(_right_angles_minus(1, angle + angle), angle), x)


def acos(x: Value) -> Value:
    steep, angle = _arcsine(x)
    twice = angle + angle
    near_an_end = (x < 0).select(_right_angles_minus(2, twice), twice)
    return steep.select(near_an_end, _right_angles_minus(1, with_sign(angle, x)))


def _arctangent(ratio: Value, inverted: Value) -> Value:
    angle = odd_polynomial("atan", ratio, ratio * ratio)
    return inverted.select(_right_angles_minus(1, angle), angle)


def atan(x: Value) -> Value:
    a = abs(x)
    return with_sign(_arctangent(at_most(a, 1) / at_least(a, 1), a > 1), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = steep.select(run, rise) / steep.select(rise, run)
    ratio = rise.eq(run).select(run.eq(0).select(run.like(0), 1), ratio)  # two zeros, or two infinities
    angle = _arctangent(ratio, steep)
    return with_sign((as_signed(x) < 0).select(_right_angles_minus(2, angle), angle), y)
