"""Reading the bits of an array as elements of another width."""

from __future__ import annotations

from hlo import dtypes, ops
from hlo.dtypes import PRED, DType
from hlo.errors import FusionError
from hlo.ir import Instruction
from hlo.passes.expand.array import Array, stack
from hlo.shape import Shape


def reinterpret(operand: Instruction, shape: Shape) -> Instruction:
    """The operand's bits, row-major and little-endian, as an array of `shape`."""
    if operand.shape.size * operand.dtype.bits != shape.size * shape.dtype.bits:
        raise FusionError(f"{operand.shape} and {shape} differ in size")
    value, dtype, dims = Array(operand), shape.dtype, shape.dims
    if value.dtype is dtype:
        return ops.reshape(operand, dims)
    if value.dtype.is_complex:
        value = stack([value.real, value.imag])
    if dtype.is_complex:
        parts = Array(reinterpret(value.instruction, Shape(dtype.part, (*dims, 2))))
        return ops.elementwise("complex", parts.take(0).instruction, parts.take(1).instruction, dtype=dtype)
    if value.dtype.bits > dtype.bits:
        value = _split(value, dtype)
    elif value.dtype.bits < dtype.bits:
        value = _join(value.reshape(*dims, dtype.bits // value.dtype.bits), dtype)
    return value.view(dtype).reshape(*dims).instruction


def _split(value: Array, narrow: DType) -> Array:
    wide = dtypes.unsigned(value.dtype.bits)
    rank, dims = len(value.dims), (*value.dims, wide.bits // narrow.bits)
    pieces = value.view(wide).broadcast(dims, range(rank)) >> Array.iota(wide, dims, rank) * narrow.bits
    return (pieces & 1).ne(0) if narrow is PRED else pieces.astype(dtypes.unsigned(narrow.bits))


def _join(pieces: Array, wide: DType) -> Array:
    bits = pieces.dtype.bits
    pieces = (pieces if pieces.dtype is PRED else pieces.view(dtypes.unsigned(bits))).astype(dtypes.unsigned(wide.bits))
    value = pieces.take(0)
    for index in range(1, pieces.dims[-1]):
        value = value | pieces.take(index) << index * bits
    return value
