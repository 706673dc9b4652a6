"""Uniformly quantised types. Such an array is its stored integers, and arithmetic dequantises and quantises again."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence

import numpy as np

from hlo import dtypes, ops
from hlo.dtypes import S16, S32, S64, DType
from hlo.errors import UnsupportedError
from hlo.frozen import frozen
from hlo.ir import Instruction
from hlo.passes.expand.array import Array

_UNIFORM = re.compile(r"!quant\.uniform<(u|i|si|ui)(\d+)(?:<(-?\d+):(-?\d+)>)?:(\w+)(?::(\d+))?, \{?([^{}]*)\}?>")


@frozen
class Quantisation:
    """With an `axis`, each position along it has a scale and a zero point of its own."""

    storage: DType
    low: int
    high: int
    expressed: DType
    scales: tuple[float, ...]
    zeros: tuple[int, ...]
    axis: int | None

    @staticmethod
    def parse(text: str) -> Quantisation:
        """The bindings have no class for these types, so they are read from their text."""
        if not (match := _UNIFORM.fullmatch(text)):
            raise UnsupportedError(f"the type {text[:200]} is not supported")
        sign, bits, low, high, expressed, axis, parameters = match.groups()
        storage = dtypes.from_name(f"{'u' if 'u' in sign else 's'}{bits}")
        bounds = (int(low), int(high)) if low else storage.integer_range
        pairs = [pair.strip().partition(":") for pair in parameters.split(",")]
        scales, zeros = tuple(_float(scale) for scale, _, _ in pairs), tuple(int(zero or 0) for _, _, zero in pairs)
        return Quantisation(storage, *bounds, dtypes.from_name(expressed), scales, zeros, int(axis) if axis else None)

    def quantise(self, value: Instruction) -> Instruction:
        x = Array(value).astype(self.expressed)
        x = x / _spread(self.scales, x, self.axis) + _spread(self.zeros, x, self.axis)
        x = x.apply("maximum", self.low).apply("minimum", self.high)
        return x.apply("round_nearest_even").astype(self.storage).instruction

    def centred(self, stored: Instruction) -> Instruction:
        """The integers less their zero points, in a type that holds them."""
        if not any(self.zeros):
            return stored
        x = Array(stored).astype(S16 if self.storage.bits <= 8 else S32 if self.storage.bits <= 16 else S64)
        return (x - _spread(self.zeros, x, self.axis)).instruction

    def dequantise(self, stored: Instruction) -> Instruction:
        x = Array(self.centred(stored)).astype(self.expressed)
        return (x * _spread(self.scales, x, self.axis)).instruction


def scaled_product(product: Instruction, lhs: Quantisation, rhs: Quantisation) -> Instruction | None:
    """The value of a dot or a convolution of centred integers. None if a sum mixes scales or may overflow."""
    weights, axis = product.operands[1], None
    if product.opcode == "dot":
        summed = product["rhs_contracting"]
        free = [d for d in range(weights.shape.rank) if d not in summed + product["rhs_batch"]]
        places = dict(zip(free, range(product.shape.rank - len(free), product.shape.rank), strict=True))
    else:
        summed, places = product["rhs_dims"][1:], {product["rhs_dims"][0]: product["out_dims"][1]}
    largest = np.prod([weights.dims[d] for d in summed], dtype=float) * _reach(lhs) * _reach(rhs)
    if largest >= 2**31 or lhs.axis is not None or (rhs.axis is not None and (axis := places.get(rhs.axis)) is None):
        return None
    x = Array(product).astype(dtypes.F32 if lhs.expressed.is_narrow_float else lhs.expressed)
    return (x * _spread([lhs.scales[0] * scale for scale in rhs.scales], x, axis)).instruction


def _reach(quantisation: Quantisation) -> int:
    low, high = quantisation.storage.integer_range
    return max(high - min(quantisation.zeros), max(quantisation.zeros) - low)


def _float(text: str) -> float:
    return struct.unpack("<d", struct.pack("<Q", int(text, 16)))[0] if text.startswith("0x") else float(text)


def _spread(numbers: Sequence[float], like: Array, axis: int | None) -> Array:
    if axis is None:
        return like.like(numbers[0])
    return Array(ops.constant(numbers, like.dtype)).broadcast(like.dims, [axis])
