"""`exp2` and `log2`, exact at the powers of two."""

from __future__ import annotations

import math

import numpy as np

from hlo import dtypes
from hlo.ir import Instruction
from hlo.passes.expand.array import Array


def exp2(operand: Instruction) -> Instruction:
    x = Array(operand).widened()
    if x.dtype.is_complex:
        return (x * math.log(2)).apply("exp").instruction
    info, integer = np.finfo(x.dtype.numpy), dtypes.signed(x.dtype.bits)
    limit = 2 * (info.maxexp - 2)
    x = x.apply("maximum", -limit).apply("minimum", limit)
    whole = x.apply("round_nearest_even")
    result = ((x - whole) * math.log(2)).apply("exp")
    exponent = whole.astype(integer)
    half = exponent.apply("shift_right_arithmetic", 1)
    for step in (half, exponent - half):  # one factor alone could not reach the subnormals or overflow
        result = result * (step + (info.maxexp - 1) << info.nmant).view(x.dtype)
    return result.astype(operand.dtype).instruction


def log2(operand: Instruction) -> Instruction:
    x = Array(operand).widened()
    if x.dtype.is_complex:
        return (x.apply("log") * (1 / math.log(2))).instruction
    info, integer = np.finfo(x.dtype.numpy), dtypes.signed(x.dtype.bits)
    # x = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
    offset = int(np.asarray(math.sqrt(0.5), x.dtype.numpy).view(integer.numpy))
    exponent = (x.view(integer) - offset).apply("shift_right_arithmetic", info.nmant)
    exponent = ((x >= info.tiny) & (x <= info.max)).where(exponent, 0)
    mantissa = (x.view(integer) - (exponent << info.nmant)).view(x.dtype)
    return (mantissa.apply("log") * (1 / math.log(2)) + exponent.astype(x.dtype)).astype(operand.dtype).instruction
