"""A graph's inputs. Each is a style and a seed, so that a failure of any size prints as a few lines."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from hlo import dtypes
from hlo.dtypes import PRED
from hlo.ir import Instruction
from hlo.shape import Shape

_SPECIAL = (math.nan, math.inf, -math.inf, -0.0, 0.0)


def make_input(shape: Shape, style: str, seed: int) -> Instruction:
    return Instruction("parameter", shape, (), {"style": style, "seed": seed})


def input_array(shape: Shape, style: str, seed: int) -> np.ndarray:
    """The styles, where they suit the type:

    - `unit`, `small` and `spread`: whole numbers up to 1, 4 and 100 in size, whose sums and products are exact
    - `special`: `small`, with a few NaNs, infinities and zeros of both signs, or a few extreme integers
    - `real`: normally distributed floats
    - `steady`: one fraction throughout, whose roundings in a long sum all lean the same way
    - `scattered`: floats of sizes far apart, and `vast`: a third of the largest float, or 0
    - `bits`: any bit pattern, and `normal`: any but a subnormal's
    - `below N`: indices, of which a few are negative or too large
    """
    rng, dtype, size = np.random.default_rng(seed), shape.dtype, shape.size
    if dtype.is_complex:
        parts = Shape(dtype.part, (size, 2))
        return input_array(parts, style, seed).view(dtype.numpy).reshape(shape.dims)
    if dtype is PRED:
        return (rng.random(size) < rng.choice((0.5, 0.5, 0.02, 0.98))).reshape(shape.dims)
    reach = {"unit": 1, "spread": 100}.get(style, 4)
    with np.errstate(all="ignore"):
        if style in ("bits", "normal"):
            raw = rng.integers(0, 1 << dtype.bits, size, np.uint64)
            values = raw.astype(f"u{dtype.bytes}").view(dtype.numpy)
            if style == "normal" and dtype.is_float:
                values[np.abs(values.astype(np.float64)) < float(ml_dtypes.finfo(dtype.numpy).tiny)] = 1
        elif style.startswith("below"):
            values = rng.integers(-1, int(style.split()[1]) + 2, size).astype(dtype.numpy)
        elif style == "real" and dtype.is_float:
            values = (rng.standard_normal(size) * rng.choice((0.5, 1, 8))).astype(dtype.numpy)
        elif style == "steady" and dtype.is_float:
            values = np.full(size, rng.choice((0.1, 0.7, -1.3))).astype(dtype.numpy)
        elif style in ("scattered", "vast") and dtype.is_float:
            largest = float(ml_dtypes.finfo(dtype.numpy).max)
            vast, scattered = rng.random(size).round() * (largest / 3), largest ** rng.uniform(-0.3, 0.3, size)
            values = (vast if style == "vast" else scattered * rng.choice((-1, 1), size)).astype(dtype.numpy)
        else:
            whole = rng.integers(0 if dtype.kind == "unsigned" else -reach, reach + 1, size)
            values = (whole.astype(np.float32) if dtype.is_float else whole).astype(dtype.numpy)
        if size and (style == "special" or style.startswith("below")):
            places = rng.integers(0, size, rng.integers(1, 2 + math.isqrt(size)))
            values[places] = rng.choice(_extremes(dtype), len(places))
    return values.reshape(shape.dims)


def _extremes(dtype: dtypes.DType) -> np.ndarray:
    if dtype.is_float:
        return np.array(_SPECIAL).astype(dtype.numpy)
    low, high = dtype.integer_range
    numbers = [n for n in (low, low + 1, high, high - 1, -1, 0, dtype.bits, 1 << 31, 1 << 32) if low <= n <= high]
    return np.array(numbers, np.int64 if dtype.is_signed else np.uint64).astype(dtype.numpy)
