"""An `fft` becomes `dft`s: transforms along one dimension, of lengths that fit a kernel and have only small factors.

A `dft` runs one transform in each lane. So a long one, or one with few others beside it, is split into two short ones,
and a large prime factor takes a matrix product or a convolution. Complex arrays are already pairs of real ones here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlo import ops
from hlo.dtypes import S32
from hlo.fourier import LARGEST_RADIX, LONGEST_DFT, prime_factors, roots_of_unity
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction
from hlo.passes.expand.array import Array, stack
from hlo.passes.rewrite import rewrite_opcodes

_FEW = 4  # fewer transforms side by side than this leave most lanes idle
_WORTH_SPLITTING = 128  # points; an estimate
_LARGEST_DENSE = 61  # the largest prime for which a matrix product was no slower than a convolution, on Zen 5
_LARGEST_TABLE = 1 << 16  # more twiddle factors than this are the products of two smaller tables


def expand_ffts(computation: Computation) -> Computation:
    return rewrite_opcodes(computation, ("fft",), _expanded)


@frozen
class _Pair:
    re: Array
    im: Array

    @property
    def dims(self) -> tuple[int, ...]:
        return self.re.dims

    def map(self, function: Callable[[Instruction], Instruction]) -> _Pair:
        return _Pair(Array(function(self.re.instruction)), Array(function(self.im.instruction)))

    def table(self, values: np.ndarray, *axes: int) -> _Pair:
        """A constant whose dimensions lie along `axes`, broadcast like this array."""
        parts = (Array(ops.constant(part, self.re.dtype)) for part in (values.real, values.imag))
        return _Pair(*(part.broadcast(self.dims, axes) for part in parts))

    def resized(self, axis: int, count: int, sizes: Sequence[int]) -> _Pair:
        """With `sizes` in place of the `count` dimensions from `axis` on."""
        return self.map(lambda x: ops.reshape(x, (*x.dims[:axis], *sizes, *x.dims[axis + count :])))

    def moved(self, axis: int, place: int) -> _Pair:
        return self.map(lambda x: ops.transpose(x, _moved(range(len(self.dims)), axis, place)))

    def fitted(self, axis: int, size: int) -> _Pair:
        """Cut to `size` along `axis`, or padded with zeros."""
        if size <= self.dims[axis]:
            return self.map(lambda x: ops.slice_along(x, axis, 0, size))
        zeros = (0,) * len(self.dims)
        dims = [size if d == axis else old for d, old in enumerate(self.dims)]
        padding = {"low": zeros, "high": tuple(a - b for a, b in zip(dims, self.dims, strict=True)), "interior": zeros}
        return self.map(lambda x: Instruction("pad", x.shape.with_dims(dims), [x, ops.constant(0, x.dtype)], padding))

    def __mul__(self, other: _Pair) -> _Pair:
        return _Pair(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)


def _moved(items: Sequence[int], source: int, place: int) -> list[int]:
    rest = [item for number, item in enumerate(items) if number != source]
    return [*rest[:place], items[source], *rest[place:]]


def _expanded(op: Instruction) -> list[Instruction] | None:
    if 0 in op.dims or 0 in op.operands[0].dims:
        return None
    kind, lengths = op["fft_type"], op["fft_length"]
    inverse, axes = kind.startswith("I"), list(range(op.shape.rank - len(lengths), op.shape.rank))
    # JAX moves the axes to the end and back. The transform works on them where they lay, and the transposes cancel.
    order = op.operands[0]["permutation"] if op.operands[0].opcode == "transpose" else range(op.shape.rank)
    parts = [Array(ops.transpose(part, np.argsort(order).tolist())) for part in op.operands]
    axes = [order[axis] for axis in axes]
    z = _from_real(parts[0], axes[-1]) if kind == "RFFT" else _Pair(*parts)
    for axis in sorted(axes[:-1] if "R" in kind else axes, reverse=True):
        z = _complex(z, axis, axis, inverse, z.dims[axis] if inverse else 1)
    results = [_to_real(z, axes[-1], lengths[-1])] if kind == "IRFFT" else [z.re, z.im]
    return [ops.transpose(result.instruction, order) for result in results]


def _dft(
    parts: Sequence[Array], dims: Sequence[int], results: int, axes: tuple[int, int], inverse: bool, divisor: int
) -> list[Array]:
    attributes = {"dimension": axes[0], "result_dimension": axes[1], "inverse": inverse, "divisor": divisor}
    attributes |= {"interleaved_operand": False, "interleaved_result": False}
    shapes = [parts[0].instruction.shape.with_dims(dims)] * results
    return list(map(Array, ops.results(Instruction("dft", shapes, [x.instruction for x in parts], attributes))))


def _is_direct(length: int, others: int) -> bool:
    """Whether one `dft` should take `others` complex transforms of this length."""
    wastes_lanes = others < _FEW and length >= _WORTH_SPLITTING
    return 1 < length <= LONGEST_DFT and max(prime_factors(length)) <= LARGEST_RADIX and not wastes_lanes


def _complex(z: _Pair, axis: int, place: int, inverse: bool, divisor: int) -> _Pair:
    """The transform along `axis`, divided by `divisor`, with that dimension moved to `place`."""
    length, last = z.dims[axis], len(z.dims) - 1
    if length == 1:
        return _Pair(z.re / divisor, z.im / divisor).moved(axis, place)
    if 1 < math.prod(z.dims[axis + 1 :]) < _FEW:
        return _complex(z.moved(axis, last), last, last, inverse, divisor).moved(last, place)
    if _is_direct(length, math.prod(z.dims) // length):
        return _Pair(*_dft([z.re, z.im], _moved(z.dims, axis, place), 2, (axis, place), inverse, divisor))
    prime = max(prime_factors(length))
    method = _bluestein if prime > _LARGEST_DENSE else _dense if length == prime else _four_step
    return method(z, axis, inverse, divisor).moved(axis, place)


def _balanced_divisor(number: int) -> int:
    """The greatest divisor that is not above the square root."""
    return next(d for d in range(math.isqrt(number), 0, -1) if number % d == 0)


def _four_step(z: _Pair, axis: int, inverse: bool, divisor: int) -> _Pair:
    """See the signal as a matrix: transform its columns, twiddle, and transform its rows into columns."""
    length = z.dims[axis]
    height = prime if (prime := max(prime_factors(length))) > LARGEST_RADIX else _balanced_divisor(length)
    width = length // height
    z = _complex(z.resized(axis, 1, [height, width]), axis, axis, inverse, 1)

    def twiddles(rows: np.ndarray) -> np.ndarray:
        return roots_of_unity(np.outer(rows, np.arange(width)), length, inverse)

    if length <= _LARGEST_TABLE or height == prime:
        z = z * z.table(twiddles(np.arange(height)), axis, axis + 1)
    else:
        step = _balanced_divisor(height)
        grid = z.resized(axis, 1, [height // step, step])
        coarse = grid.table(twiddles(np.arange(0, height, step)), axis, axis + 2)
        fine = grid.table(twiddles(np.arange(step)), axis + 1, axis + 2)
        z = z * (coarse * fine).resized(axis, 2, [height])
    return _complex(z, axis + 1, axis, inverse, divisor).resized(axis, 2, [length])


def _dense(z: _Pair, axis: int, inverse: bool, divisor: int) -> _Pair:
    """A real matrix times both parts of the signal, one behind the other."""
    length = z.dims[axis]
    roots = roots_of_unity(np.outer(*[np.arange(length)] * 2), length, inverse) / divisor
    both = ops.concatenate([z.re.instruction, z.im.instruction], axis)
    product, place = _product(np.block([[roots.real, -roots.imag], [roots.imag, roots.real]]), both, axis)
    halves = (Array(ops.slice_along(product, place, start, start + length)) for start in (0, length))
    return _Pair(*halves).moved(place, axis)


def _dense_from_real(x: Array, axis: int) -> _Pair:
    """The parts of the result alternate, as they do in a complex array."""
    length, count = x.dims[axis], x.dims[axis] // 2 + 1
    roots = roots_of_unity(np.outer(np.arange(count), np.arange(length)), length)
    product, place = _product(np.stack([roots.real, roots.imag], 1).reshape(-1, length), x.instruction, axis)
    before, after = product.dims[:place], product.dims[place + 1 :]
    pairs = ops.reshape(product, (*before, count, 2, *after))
    parts = (Array(ops.slice_along(pairs, place + 1, n, n + 1)).reshape(*before, count, *after) for n in (0, 1))
    return _Pair(*parts).moved(place, axis)


def _product(matrix: np.ndarray, x: Instruction, axis: int) -> tuple[Instruction, int]:
    """The matrix times each line of `x` along `axis`, and the dimension along which the new lines lie."""
    place, weights = axis * (axis == x.shape.rank - 1), ops.constant(matrix, x.dtype)
    operands, summed = ([x, weights], (axis, 1)) if place else ([weights, x], (1, axis))
    numbers = {"lhs_batch": (), "rhs_batch": (), "lhs_contracting": summed[:1], "rhs_contracting": summed[1:]}
    dims = _moved([len(matrix) if d == axis else size for d, size in enumerate(x.dims)], axis, place)
    return Instruction("dot", x.shape.with_dims(dims), operands, numbers), place


def _bluestein(z: _Pair, axis: int, inverse: bool, divisor: int) -> _Pair:
    """jk = (j^2 + k^2 - (k - j)^2) / 2 makes the transform a convolution with a chirp, which may be padded."""
    length = z.dims[axis]
    size = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 9))
    chirp = roots_of_unity(np.arange(length) ** 2, 2 * length, inverse)
    taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _complex((z * z.table(chirp, axis)).fitted(axis, size), axis, axis, False, 1)
    filtered = spectrum * spectrum.table(np.fft.fft(taps), axis)
    return _complex(filtered, axis, axis, True, size * divisor).fitted(axis, length) * z.table(chirp, axis)


def _is_direct_real(dims: Sequence[int], axis: int, length: int) -> bool:
    """Whether one `dft` should take real signals of this length along `axis`."""
    has_lanes = not 1 < math.prod(dims[axis + 1 :]) < _FEW
    return length % 2 == 0 and has_lanes and _is_direct(length // 2, math.prod(dims) // dims[axis])


def _from_real(x: Array, axis: int) -> _Pair:
    """An even length is a complex signal of half that, with the odd samples imaginary."""
    before, length, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    last, half = len(x.dims) - 1, length // 2
    if length % 2 and 1 < length <= _LARGEST_DENSE:
        return _dense_from_real(x, axis)
    if length % 2 or half == 1:
        return _complex(_Pair(x, x.like(0)), axis, axis, False, 1).fitted(axis, half + 1)
    if _is_direct_real(x.dims, axis, length):
        return _Pair(*_dft([x], [*before, half + 1, *after], 2, (axis, axis), False, 1))
    if axis != last:
        return _from_real(Array(ops.transpose(x.instruction, _moved(range(last + 1), axis, last))), last).moved(
            last, axis
        )
    pairs = x.reshape(*before, half, 2)
    z = _complex(_Pair(pairs.take(0), pairs.take(1)), last, last, False, 2)
    return _untangled(z.map(lambda part: ops.concatenate([part, ops.slice_along(part, last, 0, 1)], last)), False)


def _to_real(z: _Pair, axis: int, length: int) -> Array:
    """The imaginary parts that a real signal's spectrum cannot have are ignored."""
    dims, last, half = (*z.dims[:axis], length, *z.dims[axis + 1 :]), len(z.dims) - 1, length // 2
    if _is_direct_real(z.dims, axis, length):
        return _dft([z.re, z.im], dims, 1, (axis, axis), True, length)[0]
    if axis != last:
        signal = _to_real(z.moved(axis, last), last, length)
        return Array(ops.transpose(signal.instruction, _moved(range(last + 1), last, axis)))
    frequency = Array.iota(S32, z.dims, last)
    alone = frequency.eq(0) if length % 2 else frequency.eq(0) | frequency.eq(half)
    z = _Pair(z.re, alone.where(0, z.im))
    if length % 2:
        doubled = _Pair(alone.where(z.re, z.re * 2), z.im * 2)  # each stands for its mirror image too
        return _complex(doubled.fitted(last, length), last, last, True, length).re
    z = _complex(_untangled(z, True).fitted(last, half), last, last, True, length)
    return stack([z.re, z.im]).reshape(*dims)


def _untangled(z: _Pair, inverse: bool) -> _Pair:
    """Between the spectrum of a real signal and that of its samples in pairs, both with their last frequency."""
    last, half = len(z.dims) - 1, z.dims[-1] - 1
    mirror = z.map(lambda part: Instruction("reverse", part.shape, [part], {"dimensions": (last,)}))
    turn = roots_of_unity(2 * np.arange(half + 1) + half, 4 * half, inverse)
    odd = _Pair(z.re - mirror.re, z.im + mirror.im) * z.table(turn, last)
    return _Pair(z.re + mirror.re + odd.re, z.im - mirror.im + odd.im)
