"""Writing an angle as k pi/2 + r, with |r| about pi/4 at most."""

from __future__ import annotations

import math

from mlir import ir

from emitters.values.builder import Value
from emitters.values.elemental.bits import as_unsigned, format_of
from emitters.values.elemental.floats import round_nearest_even
from emitters.values.elemental.polynomial import numbers, two_product, two_sum
from emitters.values.elemental.rare import rarely
from hlo.dtypes import F32, F64
from hlo.frozen import frozen

# Up to here, three floats of pi/2 give r to full precision even for the angle nearest to a multiple.
_MODERATE = {F32: 2.0**20, F64: 2.0**40}


@frozen
class Angle:
    """r is `lead` less `count` times `piece`, which is the last and smallest piece of pi/2."""

    k: Value  # an integer whose low two bits are right
    lead: Value
    count: Value
    piece: float

    def rest(self) -> Value:
        return self.count.fma(-self.piece, self.lead)


def reduce_angle(x: Value) -> Angle:
    """Range reduction by multiples of pi / 2. It is memoised, so a sine and a cosine of one value share it."""
    return x.builder.cached((reduce_angle, x), lambda: _reduce(x))


def _reduce(x: Value) -> Angle:
    origin = 1.5 * 2 ** format_of(x.dtype).mantissa_bits
    shifted = x.fma(2 / math.pi, origin)
    k = shifted - origin
    first, second, third = numbers("half_pi", x)
    r = k.fma(-second, k.fma(-first, x))
    huge = abs(x) > _MODERATE[x.dtype]

    def general() -> list[Value]:
        far_k, far_r = _reduce_by_register(x)
        return [huge.select(far_k + origin, shifted), huge.select(far_r, r), huge.select(0, k)]

    quadrant, lead, count = rarely(huge, [shifted, r, k], general)
    return Angle(as_unsigned(quadrant), lead, count, third)


def _reduce_by_register(x: Value) -> list[Value]:
    """Rotate the lanes through one register, so that the code is as short for a wide vector as for a narrow one."""
    width = x.builder.target.lanes(F64)
    if x.lanes <= width:
        return _payne_hanek(x)
    count = -(-x.lanes // width)
    lanes = count * width

    def step(_: Value, state: list[Value]) -> list[Value]:
        results = _payne_hanek(state[1].shuffle(range(width)))
        picks = range(width, lanes + width)
        return [old.shuffle(picks, new.widened(lanes)) for old, new in zip(state, results, strict=True)]

    start = [x.builder.constant(0, x.dtype, lanes), x.shuffle([lane % x.lanes for lane in range(lanes)])]
    return [value.shuffle(range(x.lanes)) for value in x.builder.fold(0, count, 1, start, step)]


def _payne_hanek(x: Value) -> list[Value]:
    """Multiply by 2/pi exactly, one f64 of its digits at a time, and drop whole turns from each partial product."""
    builder, digits = x.builder, numbers("two_over_pi", x)
    table = builder.constant(digits, F64)
    dynamic = {"static_position": ir.DenseI64ArrayAttr.get([ir.ShapedType.get_dynamic_size()])}

    def step(position: Value, state: list[Value]) -> list[Value]:
        angle, k, high, low = state
        digit = builder.op("vector.extract", [table.raw, position.raw], [builder.type(F64)], dynamic).result
        for part in two_product(angle, Value(builder, digit, F64)):
            part = round_nearest_even(part * 0.25).fma(-4, part)
            high, error = two_sum(high, part)
            whole = round_nearest_even(high)
            k, (high, low) = k + whole, two_sum(high - whole, low + error)
        return [angle * 2.0**-53, k, high, low]

    zero = builder.constant(0, F64, x.lanes)
    _, k, high, low = builder.fold(0, len(digits), 1, [x.to(F64), zero, zero, zero], step)
    first, second, _ = numbers("half_pi", high)
    return [k.to(x.dtype), high.fma(first, high.fma(second, low * first)).to(x.dtype)]
