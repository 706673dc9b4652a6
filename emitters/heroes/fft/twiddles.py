"""The steps of a transform that have twiddle factors, which come from tables of constants."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from emitters.heroes.fft.butterfly import butterfly
from emitters.values.evaluator import Evaluator
from emitters.values.number import Number
from hlo import ops
from hlo.dtypes import DType
from hlo.fourier import roots_of_unity
from hlo.ir import Instruction
from indexing.expr import Expr, constant


def stockham_step(
    kernel: Evaluator,
    load: Callable[[Expr], Number],
    p: Expr,
    q: Expr,
    radix: int,
    stride: int,
    left: int,
    inverse: bool,
) -> list[tuple[Expr, Number]]:
    """Butterfly `p` of transform `q`, with the place of each result.

    A pass splits `stride` interleaved transforms of `radix * left` points into `radix` times as many of `left` points.
    """
    spectrum = butterfly(lambda j: load(q + (p + j * left) * stride), radix, inverse)
    if left > 1:
        entry = _entries(kernel, pass_twiddles(radix, left, inverse, spectrum[0].re.dtype))
        spectrum[1:] = [value * entry(p, constant(k)) for k, value in enumerate(spectrum[1:])]
    return [(q + (p * radix + k) * stride, value) for k, value in enumerate(spectrum)]


def untangled(kernel: Evaluator, point: Number, mirror: Number, k: Expr, half: int, inverse: bool) -> list[Number]:
    """At `k` and `half - k`: from the spectrum of a real signal's samples in pairs to that of the signal, or back."""
    weight = 1.0 if inverse else 0.5
    turns = weight * roots_of_unity(2 * np.arange(k.high + 1) + half, 4 * half, inverse)
    even = Number([point.re + mirror.re, point.im - mirror.im])
    odd = Number([point.re - mirror.re, point.im + mirror.im]) * _entries(kernel, _table(turns, point.re.dtype))(k)
    even = even if inverse else even.scaled(weight)
    return [even + odd, Number([even.re - odd.re, odd.im - even.im])]


def pass_twiddles(radix: int, left: int, inverse: bool, dtype: DType) -> Instruction:
    """For each butterfly and each result but its first, the real and the imaginary part."""
    return _table(roots_of_unity(np.outer(range(left), range(1, radix)), radix * left, inverse), dtype)


def _table(values: np.ndarray, dtype: DType) -> Instruction:
    return ops.constant(np.stack([values.real, values.imag], -1), dtype)


def _entries(kernel: Evaluator, table: Instruction) -> Callable[..., Number]:
    return lambda *index: Number(kernel.value(table, (*index, constant(part))) for part in (0, 1))
