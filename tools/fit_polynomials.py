"""Write emitters/values/elemental/coefficients.py. Needs mpmath.

Each polynomial is a weighted minimax fit on a Chebyshev grid. Its coefficients are rounded lowest first, so that the
later ones make up for the earlier ones' rounding. A weight turns the polynomial's error into the function's.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parents[1] / "emitters" / "elemental" / "coefficients.py"
PRECISIONS = {"F32": 24, "F64": 53}
GRID_POINTS = 160
LAWSON_STEPS = 300

Real = Any  # an mpmath number
Entry = tuple[str, Sequence[Real], str]  # name, numbers, remark


@dataclass(frozen=True)
class Fit:
    name: str
    terms: tuple[int, int]  # in f32 and f64
    interval: tuple[Real, Real]
    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]


def rounded(x: Real, bits: int, rounding: str = "n") -> Real:
    return mp.fadd(x, 0, prec=bits, rounding=rounding)


def grid(low: Real, high: Real) -> list[Real]:
    return [(low + high) / 2 - (high - low) / 2 * mp.cospi(mp.mpf(i + 0.5) / GRID_POINTS) for i in range(GRID_POINTS)]


def minimax(columns: list[list[Real]], goal: list[Real], bits: int) -> tuple[list[Real], float]:
    """The rounded mix of `columns` that is nearest to `goal`, and its largest error in units of 2^-bits."""
    basis: list[list[Real]] = []
    triangle = []
    for column in reversed(columns):
        parts = [mp.fdot(column, unit) for unit in basis]
        rest = [value - mp.fdot(parts, [unit[i] for unit in basis]) for i, value in enumerate(column)]
        norm = mp.sqrt(mp.fdot(rest, rest))
        basis.append([value / norm for value in rest])
        triangle.append([*parts, norm])
    mix = [mp.fdot(goal, unit) for unit in basis]

    # What least squares leaves is small and the basis is orthonormal, so Lawson's iteration can run in doubles.
    residual = np.array([float(value - mp.fdot(mix, [unit[i] for unit in basis])) for i, value in enumerate(goal)])
    matrix, weights = np.array(basis, float).T, np.ones(len(goal))
    for _ in range(LAWSON_STEPS):
        step = np.linalg.solve(matrix.T * weights @ matrix, matrix.T * weights @ residual)
        weights *= abs(residual - matrix @ step)
        weights = weights / weights.max() + 1e-9
    mix = [value + float(change) for value, change in zip(mix, step, strict=True)]

    coefficients = []
    for parts in reversed(triangle):
        coefficients.append(rounded(mix.pop() / parts[-1], bits))
        mix = [value - coefficients[-1] * part for value, part in zip(mix, parts[:-1], strict=True)]
    error = max(abs(value - mp.fdot(coefficients, [column[i] for column in columns])) for i, value in enumerate(goal))
    return coefficients, float(error * 2**bits)


def fit_polynomial(fit: Fit, bits: int) -> Entry:
    points = grid(*map(mp.mpf, fit.interval))
    weights = [abs(fit.weight(t)) for t in points]
    columns = [[w * t**power for t, w in zip(points, weights, strict=True)] for power in range(fit.terms[bits > 24])]
    coefficients, error = minimax(columns, [w * fit.function(t) for t, w in zip(points, weights, strict=True)], bits)
    return fit.name, coefficients, f"error {error:.2f}"


def fits(bits: int) -> Iterator[Fit]:
    sqrt, pi, half = mp.sqrt, mp.pi, mp.mpf(0.5)
    edge = mp.ln2 / 2 * 1.001

    def of_root(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
        return lambda z: function(sqrt(z))

    def odd(name: str, terms: tuple[int, int], limit: Real, f: Callable[[Real], Real]) -> Fit:
        """f(r) = r + r^3 P(r^2)"""
        return Fit(name, terms, (0, limit**2), of_root(lambda r: (f(r) - r) / r**3), of_root(lambda r: r**3 / f(r)))

    def even(name: str, terms: tuple[int, int], limit: Real, f: Callable[[Real], Real], first: Real = 1) -> Fit:
        """f(r) = first + r^2 P(r^2)"""
        return Fit(name, terms, (0, limit**2), lambda z: (f(sqrt(z)) - first) / z, lambda z: z / f(sqrt(z)))

    yield Fit("exp", (5, 11), (-edge, edge), lambda r: mp.expm1(r) / r, lambda r: r if r < 0 else r / 2)
    yield Fit("expm1", (5, 10), (-edge, edge), lambda r: (mp.expm1(r) - r) / r**2, lambda r: r * r / mp.expm1(r))
    yield even("tanh", (2, 5), edge / 2, lambda r: r * mp.coth(r))
    gain = mp.mpf(27) / 64
    yield even("logistic", (2, 5), edge, lambda r: gain * r * mp.coth(r / 2), 2 * gain)
    yield odd("sinh", (2, 5), edge, mp.sinh)
    yield even("cosh", (3, 5), edge, mp.cosh)

    ratio = (sqrt(2) - 1) / (sqrt(2) + 1) * 1.001
    yield Fit("log", (3, 7), (0, ratio**2), of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3), lambda z: z / 2)
    twelfth = rounded(mp.mpf(1) / 12, bits)
    yield Fit(  # pow multiplies this error by as much as the logarithm of the largest float
        "precise_log", (4, 8), (0, 4 * ratio**2),
        of_root(lambda s: (2 * mp.atanh(s / 2) - s) / s**3 - twelfth), lambda z: z * (89 if bits == 24 else 710),
    )  # fmt: skip

    octant = pi / 4 + (0.045 if bits == 24 else 0.001)  # 2/pi is rounded, so a large angle may overshoot
    yield odd("sin", (3, 6), octant, mp.sin)
    yield even("cos", (3, 6), octant, mp.cos)
    yield odd("tan", (7, 14), octant, mp.tan)
    yield odd("asin", (5, 12), half, mp.asin)
    yield odd("atan", (8, 20), mp.mpf(1), mp.atan)

    yield Fit("erf", (6, 12), (0, 1), of_root(lambda a: mp.erf(a) / a - 1), of_root(lambda a: a / mp.erf(a)))
    yield Fit(  # the floor under the weight keeps the root's error linear
        "erf_tail", (7, 18), (0, 3 if bits == 24 else 5),
        lambda t: mp.root(mp.erfc(t + 1), 8), lambda t: 8 * mp.root(max(mp.erfc(t + 1), 2 ** (-bits - 1)), 8) ** 7,
    )  # fmt: skip

    def scaled_erfc(t: Real) -> Real:
        v = t + half
        a = 4 * v / (1 - v)
        return ((1 + 2 * a) * mp.erfc(a) * mp.exp(a * a) - 1) / v

    yield Fit("erfc", (10, 22), (-half, 0.225 if bits == 24 else 0.375), scaled_erfc, lambda t: t + half)

    def inverse_ratio(w: Real) -> Real:
        x = sqrt(-mp.expm1(-w))
        return mp.erfinv(x) / x

    start = 1 + rounded(sqrt(pi) / 2 - 1, bits)
    yield Fit(
        "erf_inv", (10, 23), (-3.125, 3.126),
        lambda t: (inverse_ratio(t + 3.125) - start) / (t + 3.125), lambda t: (t + 3.125) / inverse_ratio(t + 3.125),
    )  # fmt: skip
    middle, last = (3.25, 4) if bits == 24 else (4.25, 6.01)
    yield Fit(
        "erf_inv_tail", (9, 29), (2.499 - middle, last - middle),
        lambda t: inverse_ratio((t + middle) ** 2) - (t + middle), lambda t: 1 / (t + middle),
    )  # fmt: skip

    slope = rounded(1 - mp.euler, bits)
    yield Fit(
        "lgamma", (9, 19), (-half, half),
        lambda z: (mp.loggamma(2 + z) - slope * z) / z**2, lambda z: z * z / mp.loggamma(1 + z),
    )  # fmt: skip
    yield Fit(
        "stirling", (2, 6), (0, 1 / mp.mpf(6.5) ** 2),
        of_root(lambda v: (mp.loggamma(1 / v) - (1 / v - half) * mp.log(1 / v) + 1 / v - mp.log(2 * pi) / 2) / v),
        sqrt,
    )  # fmt: skip
    yield odd("sin_pi", (4, 8), half, lambda z: mp.sinpi(z) / pi)

    root = rounded(digamma_root(), bits)
    value, gradient = mp.digamma(root), rounded(mp.psi(1, root), bits)
    yield Fit(
        "digamma", (10, 22), (1 - root, 2 - root),
        lambda d: (mp.digamma(root + d) - value - gradient * d) / d**2, lambda d: d * d / mp.digamma(root + d),
    )  # fmt: skip
    yield Fit(
        "digamma_tail", (5, 20), (0, 1 / mp.mpf(1.5) ** 2),
        of_root(lambda v: (mp.digamma(1 / v + half) + mp.log(v)) / v**2),
        of_root(lambda v: v * v / mp.digamma(1 / v + half)),
    )  # fmt: skip
    yield Fit("cot_pi", (7, 15), (0, 0.25), of_root(lambda z: (pi * mp.cot(pi * z) - 1 / z) / z), sqrt)


def digamma_root() -> Real:
    return mp.findroot(mp.digamma, 1.46)


def pieces(x: Real, *widths: int) -> list[Real]:
    """Positive numbers of these many bits whose sum is nearly `x`."""
    found: list[Real] = []
    for width in widths:
        found.append(rounded(x - sum(found), width, "d"))
    return found


def constants(bits: int) -> Iterator[Entry]:
    yield "ln2", pieces(mp.ln2, 16 if bits == 24 else 42, bits), "the first times any exponent is exact"
    yield "half_pi", pieces(mp.pi / 2, bits, bits, bits), ""
    pairs = [(mp.mpf(k), rounded(mp.pi / 2 / k, bits)) for k in range(1, 256, 2)]
    yield "half_pi_factors", min(pairs, key=lambda pair: abs(pair[0] * pair[1] - mp.pi / 2)), ""
    with mp.workprec(1400):
        digits = [mp.floor(mp.frac(2 / mp.pi * 2 ** (53 * i)) * 2**53) / 2**53 for i in range(4 if bits == 24 else 23)]
    yield "two_over_pi", digits, "53 bits at a time, as f64"
    yield "erf_inv_start", [rounded(mp.sqrt(mp.pi) / 2 - 1, bits)], ""
    yield "lgamma_slope", [rounded(1 - mp.euler, bits)], ""
    root = rounded(digamma_root(), bits)
    yield "digamma_root", [root, *(rounded(mp.psi(order, root), bits) for order in (0, 1))], "place, value and slope"


def main() -> None:
    mp.mp.prec = 300
    lines = [
        '"""Written by tools/fit_polynomials.py, which says what each entry approximates.',
        "",
        "Coefficients come lowest first. An error is that of the fit alone, in units of 2^-24 or 2^-53.",
        '"""',
        "",
        "from hlo.dtypes import F32, F64, DType",
        "",
        "# fmt: off",
        "COEFFICIENTS: dict[DType, dict[str, tuple[float, ...]]] = {",
    ]
    for dtype, bits in PRECISIONS.items():
        lines.append(f"    {dtype}: {{")
        for name, numbers, remark in (*constants(bits), *(fit_polynomial(fit, bits) for fit in fits(bits))):
            lines.append(f'        "{name}": (' + (f"  # {remark}" if remark else ""))
            text = " ".join(f"{float(number)!r}," for number in numbers)
            lines += [" " * 12 + line for line in textwrap.wrap(text, 108, break_on_hyphens=False)]
            lines.append("        ),")
        lines.append("    },")
    OUTPUT.write_text("\n".join([*lines, "}", ""]))


if __name__ == "__main__":
    main()
