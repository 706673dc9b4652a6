"""Short discrete Fourier transforms, unrolled in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from emitters.values.number import Number
from hlo.fourier import prime_factors, roots_of_unity


def radices(length: int) -> list[int]:
    """The sizes of the butterflies in each pass. The largest comes last, where it needs no twiddle factors."""
    factors = prime_factors(length)
    eights, rest = divmod(factors.count(2), 3)
    twos = [8] * (eights - 1) + [4, 4] if rest == 1 and eights else [8] * eights + [1 << rest] * bool(rest)
    return sorted(twos + [factor for factor in factors if factor > 2])


def butterfly(load: Callable[[int], Number], size: int, inverse: bool) -> list[Number]:
    """The transform of 2, 4, 8 or an odd number of points, unscaled. Each is loaded just before its first use."""
    spectrum = _odd([load(j) for j in range(size)]) if size % 2 else _even(load, range(size))
    return spectrum[:1] + spectrum[:0:-1] if inverse else spectrum


def _even(load: Callable[[int], Number], points: range) -> list[Number]:
    size = len(points)
    if size == 1:
        return [load(points[0])]
    pairs = []
    for k, (even, odd) in enumerate(zip(_even(load, points[::2]), _even(load, points[1::2]), strict=True)):
        eighths = 8 * k // size
        if eighths == 0:
            pairs.append((even + odd, even - odd))
        elif eighths == 2:
            pairs.append(_turned(even, odd))
        else:
            total, difference = odd.re + odd.im, odd.im - odd.re
            turned = Number([total, difference] if eighths == 1 else [difference, -total])
            pairs.append((even.plus_scaled(turned, math.sqrt(0.5)), even.plus_scaled(turned, -math.sqrt(0.5))))
    return [pair[side] for side in (0, 1) for pair in pairs]


def _odd(points: Sequence[Number]) -> list[Number]:
    """Mirrored points share a cosine and have opposite sines, and so do mirrored frequencies."""
    size, half = len(points), range(1, len(points) // 2 + 1)
    sums, differences = {j: points[j] + points[-j] for j in half}, {j: points[j] - points[-j] for j in half}
    roots = roots_of_unity(np.arange(size), size, inverse=True).tolist()
    spectrum = [sum(sums.values(), points[0])] * size
    for k in half:
        cosines, sines = points[0], differences[1].scaled(roots[k].imag)
        for j in half:
            cosines = cosines.plus_scaled(sums[j], roots[j * k % size].real)
            sines = sines.plus_scaled(differences[j], roots[j * k % size].imag) if j > 1 else sines
        spectrum[k], spectrum[-k] = _turned(cosines, sines)
    return spectrum


def _turned(x: Number, y: Number) -> tuple[Number, Number]:
    """x - iy and x + iy."""
    return Number([x.re + y.im, x.im - y.re]), Number([x.re - y.im, x.im + y.re])
