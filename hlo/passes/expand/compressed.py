"""The operands of a dot that are stored in scaled blocks, or with structured sparsity, as plain arrays."""

from __future__ import annotations

from collections.abc import Sequence

from hlo import dtypes, ops
from hlo.dtypes import DType
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.passes.expand.array import Array


def per_element(
    blocks: Instruction,
    dims: Sequence[int],
    sizes: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Instruction:
    """An array of `dims` in which each element has the value of its block. Surplus blocks are padding.

    Along a dimension, a block is `size` elements in runs of `step` that start `stride` apart. A step of 0 is one run.
    """
    if 0 in dims:
        return ops.full(blocks.shape.with_dims(dims), 0)
    for d, length in enumerate(dims):
        size = sizes[d] if sizes else length // blocks.dims[d]
        step, stride = (steps[d], strides[d]) if steps and strides and steps[d] else (size, size)
        if stride < 1:
            raise UnsupportedError(f"the runs of its blocks are {stride} elements apart")
        ways = stride // step  # blocks that interleave
        groups = -(-length // (size * ways))
        used = Array(ops.slice_along(blocks, d, 0, groups * ways))
        before, after = used.dims[:d], used.dims[d + 1 :]
        spread = (*before, groups, size // step, ways, step, *after)
        kept = [axis for axis in range(len(spread)) if axis not in (d + 1, d + 3)]
        repeated = used.reshape(*before, groups, ways, *after).broadcast(spread, kept)
        blocks = ops.slice_along(repeated.reshape(*before, groups * ways * size, *after).instruction, d, 0, length)
    return blocks


def scaled(stored: Instruction, scales: Instruction, zeros: Instruction | None, result: DType) -> Instruction:
    """`(stored - zeros) * scales`, in f32 or wider unless these and the dot's `result` are all integers."""
    types = [result, *(each.dtype for each in (stored, scales, zeros) if each is not None)]
    double = dtypes.F64 in types or dtypes.C128 in types
    if any(each.is_complex for each in types):
        result = dtypes.C128 if double else dtypes.C64
    elif any(each.is_float for each in types):
        result = dtypes.F64 if double else dtypes.F32
    values = Array(stored).astype(result)
    if zeros is not None:
        values = values - Array(zeros).astype(result)
    return (values * Array(scales).astype(result)).instruction


def dense(stored: Instruction, slots: Instruction, dimension: int, size: int, stride: int) -> Instruction:
    """Each stored value at its slot in a group of `size` elements that are `stride` apart. The others are zero."""
    before, length, after = stored.dims[:dimension], stored.dims[dimension], stored.dims[dimension + 1 :]
    spread = (*before, length // stride, size, stride, *after)
    kept = [axis for axis in range(len(spread)) if axis != dimension + 1]
    index = dtypes.S64 if slots.dtype.bits > 32 else dtypes.S32
    values, places = (
        each.reshape(*before, length // stride, stride, *after).broadcast(spread, kept)
        for each in (Array(stored), Array(slots).astype(index))
    )
    filled = places.eq(Array.iota(index, spread, dimension + 1)).where(values, 0)
    return filled.reshape(*before, length * size, *after).instruction
