"""Batch normalisation and quantised ops as StableHLO's specification has them, and XLA's random bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlo.dtypes import F32, F64
from hlo.ir import Instruction
from tools.differential.model.algebra import moderate
from tools.differential.model.folds import CHAIN, is_whole
from tools.differential.model.values import OpenResultError, Value, format_of, rounded

_WORD = 0xFFFFFFFF
_ROUNDINGS = 8  # in one of batch normalisation's formulas, apart from its sums


def batch_norm(op: Instruction, operands: Sequence[Value]) -> list[Value]:
    """Narrow floats must be worked in f32."""
    axes = tuple(d for d in range(op.shape.rank) if d != op["feature"])
    x, scale, *rest = (a if a.shape == op.dims else np.expand_dims(a, axes) for a in map(moderate, operands))
    count, epsilon = math.prod(op.dims[d] for d in axes), float(np.float32(op["epsilon"]))
    slack = (min(count, CHAIN) + _ROUNDINGS) * format_of(F64 if op.dtype is F64 else F32).eps

    def total(a: np.ndarray) -> np.ndarray:
        return a.sum(axes, keepdims=True)

    if op["target"] == "batch_norm_grad":
        mean, variance, gradient = rest

        def gradients(scale: Any, centred: Any, gradient: Any, sign: int) -> list[np.ndarray]:
            deviation, correlation = np.sqrt(variance + epsilon), total(gradient * centred)
            shared = (total(gradient) + centred * correlation / deviation**2) / count
            return [scale / deviation * (gradient + sign * shared), correlation / deviation, total(gradient)]

        results = gradients(scale, x - mean, gradient, -1)
        errors = [slack * size for size in gradients(abs(scale), abs(x - mean), abs(gradient), 1)]
    else:
        offset, *given = rest
        mean, variance = given or (total(x) / count, total((x - total(x) / count) ** 2) / count)
        off_mean = slack * total(abs(x)) / count * (not given)
        off_variance = slack * variance + off_mean * (2 * np.sqrt(variance) + off_mean)
        factor, share = scale / np.sqrt(variance + epsilon), off_variance / (variance + epsilon)
        error = abs(factor) * (1 + share) * (off_mean + abs(x - mean) * (share + slack)) + slack * abs(offset)
        results = [(x - mean) * factor + offset, mean, variance]
        errors = [np.where(share < 0.5, error, np.inf), off_mean, off_variance]
    return [
        rounded(result.reshape(shape.dims), op.dtype, np.where(result == result, error + 1e-300, 0).reshape(shape.dims))
        for shape, result, error in zip(op.shapes, results, errors, strict=False)
    ]


def quantised(op: Instruction, operands: Sequence[Value]) -> Value:
    """Dequantise, apply the function in f32, and quantise again."""
    *types, last = op["quantisations"]
    x = [_snapped(moderate(value).astype(np.float32), each) for value, each in zip(operands, types, strict=True)]
    if op["function"] == "dot_general":
        if not is_whole(x[0] * 8) or (abs(x[0]) @ abs(x[1]) * 64 > format_of(F32).whole).any():
            raise OpenResultError("the sum depends on its order")
        result = x[0] @ x[1] + np.float32(0)
    else:
        names = {"uniform_quantize": "positive", "uniform_dequantize": "positive", "negate": "negative"}
        result = getattr(np, names.get(op["function"], op["function"]))(*x)
    is_float_product = op["function"] == "dot_general" and last is None  # whose zeros may have either sign
    return Value(np.asarray(_snapped(result, last)), np.where(result == 0, 1e-300, 0) if is_float_product else None)


def _snapped(x: np.ndarray, quantisation: tuple[Any, ...] | None) -> np.ndarray:
    if quantisation is None:
        return x
    _, low, high, *numbers, axis = quantisation
    scale, zero = (np.float32(each).reshape([-1 if d == axis else 1 for d in range(x.ndim)]) for each in numbers)
    return (np.rint(np.clip(x / scale + zero, low, high)) - zero + np.float32(0)) * scale


def random_bits(op: Instruction, state: Value) -> list[Value]:
    """Words are held in u64. How XLA lays a block's words out in the result is part of what is checked."""
    key, counter, *rest = map(int, state.exact)
    shape = op.shapes[1]
    wide, dims = shape.dtype.bits == 64, list(shape.dims or (1,))
    if op["algorithm"] == "THREE_FRY":
        axis = next((d for d, n in enumerate(dims) if n % 2 == 0), int(np.argmax(dims)))
        blocks = [-(-n // 2) if d == axis and not wide else n for d, n in enumerate(dims)]
        count = math.prod(blocks)
        a, b = _threefry(key, (np.arange(count, dtype="u8") + np.uint64(counter)).reshape(blocks))
        paired = np.stack([a, b], axis + 1).reshape(*blocks[:axis], 2 * blocks[axis], *blocks[axis + 1 :])
        bits = a | b << 32 if wide else paired.take(range(dims[axis]), axis)
    else:
        count = -(-shape.size // (2 if wide else 4))
        counter += (rest[0] if rest else key) << 64
        numbers = np.arange(count).astype(object) + counter
        words = _philox(key, [(numbers >> 32 * k & _WORD).astype("u8") for k in range(4)])
        bits = np.stack(words, -1).astype("u4").ravel().view("u8" if wide else "u4")[: shape.size]
    after = [key, (counter + count) % 2**64, (counter + count >> 64) % 2**64][: op.shape.size]
    return [Value(np.array(after, "u8")), Value(bits.reshape(shape.dims).astype(shape.dtype.numpy))]


def _threefry(key: int, counters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys = key & _WORD, key >> 32, (key ^ key >> 32) & _WORD ^ 0x1BD11BDA
    a, b = counters & _WORD, counters >> 32
    for number in range(21):
        if number % 4 == 0:
            a, b = a + keys[number // 4 % 3] & _WORD, b + keys[(number // 4 + 1) % 3] + number // 4 & _WORD
        if number < 20:
            turn, a = (13, 15, 26, 6, 17, 29, 16, 24)[number % 8], a + b & _WORD
            b = (b << turn | b >> 32 - turn) & _WORD ^ a
    return a, b


def _philox(key: int, words: list[np.ndarray]) -> list[np.ndarray]:
    for number in range(10):
        low, high = key + number * 0x9E3779B9 & _WORD, (key >> 32) + number * 0xBB67AE85 & _WORD
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [second >> 32 ^ words[1] ^ low, second & _WORD, first >> 32 ^ words[3] ^ high, first & _WORD]
    return words
