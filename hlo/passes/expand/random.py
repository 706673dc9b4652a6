"""Counter-based random bits, with the same bits and states as XLA:CPU, and samples drawn from them.

Both generators are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).
"""

from __future__ import annotations

import math

import numpy as np

from hlo import dtypes, ops
from hlo.dtypes import U32, U64
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.passes.expand.array import Array, stack
from hlo.shape import Shape

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def bit_generator(algorithm: str, state: Instruction, shape: Shape) -> list[Instruction]:
    """The next state, and an array of `shape` with random bits."""
    if state.dtype.bits != 64 or state.dims not in ((2,), (3,)) or shape.dtype.bits < 8 or shape.dtype.is_complex:
        raise UnsupportedError(f"random bits of {shape} from a state of {state.shape} are not supported")
    words = [Array(state).view(U64).take(index) for index in range(state.dims[0])]
    generate = _threefry_bits if algorithm == "THREE_FRY" else _philox_bits
    words, bits = generate(words, shape.dims, shape.dtype.bits == 64)
    bits = bits.astype(dtypes.unsigned(shape.dtype.bits)).view(shape.dtype)
    return [stack(words).view(state.dtype).instruction, bits.instruction]


def _halves(word: Array) -> list[Array]:
    return [word.astype(U32), (word >> 32).astype(U32)]


def _joined(low: Array, high: Array) -> Array:
    return low.astype(U64) | high.astype(U64) << 32


def _threefry(key: Array, counter: Array) -> list[Array]:
    keys = _halves(key)
    keys = [each.broadcast(counter.dims) for each in (*keys, keys[0] ^ keys[1] ^ _THREEFRY_PARITY)]
    x, y = (half + keys[index] for index, half in enumerate(_halves(counter)))
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return [x, y]


def _threefry_bits(state: list[Array], dims: tuple[int, ...], wide: bool) -> tuple[list[Array], Array]:
    key, counter, *rest = state

    def blocks(count: int) -> tuple[list[Array], list[Array]]:
        return [key, counter + count, *rest], _threefry(key, counter.broadcast([count]) + Array.iota(U64, [count], 0))

    if wide:
        state, pair = blocks(math.prod(dims))
        return state, _joined(*pair).reshape(*dims)
    # A block's two words are neighbours along the first even dimension, or else along the longest.
    sizes = dims or (1,)
    split = next((d for d, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    before, half, after = sizes[:split], -(-sizes[split] // 2), sizes[split + 1 :]
    state, pair = blocks(math.prod((*before, half, *after)))
    both = ops.concatenate([word.reshape(*before, half, 1, *after).instruction for word in pair], split + 1)
    bits = ops.slice_along(ops.reshape(both, (*before, 2 * half, *after)), split, 0, sizes[split])
    return state, Array(bits).reshape(*dims)


def _philox(key: Array, words: list[Array]) -> list[Array]:
    keys, dims = _halves(key), words[0].dims
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            (word.apply("mulhi", factor), word * factor)
            for word, factor in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        words = [high1 ^ words[1] ^ keys[0].broadcast(dims), low1, high0 ^ words[3] ^ keys[1].broadcast(dims), low0]
        keys = [each + step for each, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    return words


def _advanced(low: Array, high: Array, steps: Array) -> list[Array]:
    """A 128-bit counter plus `steps`."""
    total = low + steps
    return [total, high + (total < low).astype(U64)]


def _philox_bits(state: list[Array], dims: tuple[int, ...], wide: bool) -> tuple[list[Array], Array]:
    key, low, high = state if len(state) == 3 else (*state, state[0])
    size, per_block = math.prod(dims), 2 if wide else 4
    count = -(-size // per_block)
    counters = _advanced(low.broadcast([count]), high.broadcast([count]), Array.iota(U64, [count], 0))
    words = _philox(key, [half for counter in counters for half in _halves(counter)])
    if wide:
        words = [_joined(*words[:2]), _joined(*words[2:])]
    bits = ops.slice_along(stack(words).reshape(count * per_block).instruction, 0, 0, size)
    return [key, *_advanced(low, high, low.like(count))][: len(state)], Array(bits).reshape(*dims)


def sample(distribution: str, a: Instruction, b: Instruction, shape: Shape, key: Instruction) -> Instruction:
    """Uniform in [a, b), or normal with mean a and deviation b, from the stream that the u64 `key` names."""
    state = stack([Array(key), Array(key).like(0)]).instruction
    dtype, dims = shape.dtype, shape.dims
    first, second = Array(a).broadcast(dims), Array(b).broadcast(dims)
    if not dtype.is_float:
        bits = Array(bit_generator("THREE_FRY", state, Shape(U64, dims))[1])
        low, high = first.astype(U64), second.astype(U64)
        return (low + bits % (high - low)).astype(dtype).instruction
    work = dtypes.F64 if dtype is dtypes.F64 else dtypes.F32
    mantissa = np.finfo(work.numpy).nmant
    bits = Array(bit_generator("THREE_FRY", state, Shape(dtypes.unsigned(work.bits), dims))[1])
    unit = (bits >> work.bits - mantissa).astype(work) * 2.0**-mantissa
    low, high = first.astype(work), second.astype(work)
    if distribution == "NORMAL":
        normal = (unit * 2 - (1 - 2.0**-mantissa)).apply("erf_inv") * math.sqrt(2)
        return (low + high * normal).astype(dtype).instruction
    value = (low + (high - low) * unit).astype(dtype)
    return (value < second).where(value, first).instruction  # rounding may have reached the open end
