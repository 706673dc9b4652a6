"""The arithmetic that the expansion of `fft` and its emitter share."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hlo.ir import Instruction

LONGEST_DFT = 2048  # complex points: two copies of this many vectors fit a kernel's stack
LARGEST_RADIX = 23  # a butterfly's code grows with the square of its size


class SignalArray(NamedTuple):
    """What a `dft` takes or gives: signals along `axis` of `dims`, whose samples have one or two `parts`."""

    dims: tuple[int, ...]
    axis: int
    parts: int
    interleaved: bool

    @property
    def length(self) -> int:
        return self.dims[self.axis]

    @property
    def array_dims(self) -> tuple[int, ...]:
        return (*self.dims[:-1], self.dims[-1] * 2) if self.interleaved else self.dims


def sides_of(dft: Instruction) -> tuple[SignalArray, SignalArray]:
    def side(dims: tuple[int, ...], axis: int, arrays: int, interleaved: bool) -> SignalArray:
        return (
            SignalArray((*dims[:-1], dims[-1] // 2), axis, 2 * arrays, True)
            if interleaved
            else SignalArray(dims, axis, arrays, False)
        )

    return (
        side(dft.operands[0].dims, dft["dimension"], len(dft.operands), dft["interleaved_operand"]),
        side(dft.dims, dft["result_dimension"], len(dft.shapes), dft["interleaved_result"]),
    )


def prime_factors(number: int) -> list[int]:
    """In ascending order, with repeats."""
    factors, candidate = [], 2
    while candidate * candidate <= number:
        if number % candidate:
            candidate += 1
        else:
            factors.append(candidate)
            number //= candidate
    return [*factors, number] if number > 1 else factors


def roots_of_unity(powers: np.ndarray, order: int, inverse: bool = False) -> np.ndarray:
    """exp(-2 pi i powers / order), or its conjugate. Whole quarter turns are taken out first, so they are exact."""
    quarters, rest = np.divmod(4 * (np.asarray(powers, np.int64) % order) + order // 2, order)
    angle = (rest - order // 2) * (np.pi / 2 / order)
    roots = (np.cos(angle) + 1j * np.sin(angle)) * np.array([1, 1j, -1, -1j])[quarters % 4]
    return roots if inverse else roots.conj()
