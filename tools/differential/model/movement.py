"""The ops that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlo.ir import Instruction
from tools.differential.model.values import Value, wide

_MOVED = {"pad": 2, "dynamic_update_slice": 2}  # how many leading operands are data, where not one


def movement(op: Instruction, operands: Sequence[Value]) -> Value:
    count = len(operands) if op.opcode == "concatenate" else _MOVED.get(op.opcode, 1)
    data, indices = operands[:count], [operand.exact for operand in operands[count:]]
    if op.opcode == "bitcast" and op.dtype is not op.operands[0].dtype:
        return Value(_move(op, [data[0].bits], []).view(op.dtype.numpy), given=True)
    exact = all(value.error is None for value in data)
    error = None if exact else _move(op, [value.bounds for value in data], indices)
    return Value(_move(op, [value.array for value in data], indices), error, all(value.given for value in data))


def _move(op: Instruction, data: list[np.ndarray], indices: list[np.ndarray]) -> np.ndarray:
    x = data[0]
    match op.opcode:
        case "broadcast":
            sizes = dict(zip(op["dimensions"], x.shape, strict=True))
            x = x.transpose(np.argsort(op["dimensions"])).reshape([sizes.get(d, 1) for d in range(len(op.dims))])
            return np.broadcast_to(x, op.dims)
        case "reshape":
            return x.reshape(op.dims)
        case "bitcast":
            order = op.shape.minor_to_major[::-1]
            in_memory = np.ascontiguousarray(x.transpose(op.operands[0].shape.minor_to_major[::-1]))
            return in_memory.reshape([op.dims[d] for d in order]).transpose(np.argsort(order).tolist())
        case "transpose":
            return x.transpose(op["permutation"])
        case "reverse":
            return np.flip(x, op["dimensions"])
        case "slice":
            return x[tuple(map(slice, op["starts"], op["limits"], op["strides"]))]
        case "concatenate":
            return np.concatenate(data, op["dimension"])
        case "pad":
            return pad(x, data[1], op["low"], op["high"], op["interior"])
        case "dynamic_slice":
            return x[_window(indices, x.shape, op.dims)]
        case "dynamic_update_slice":
            x = x.copy()
            x[_window(indices, x.shape, data[1].shape)] = data[1]
            return x
    starts, offsets = window_positions(op, indices[0], x.ndim, op.dims)
    sizes_ = zip(starts, offsets, x.shape, op["slice_sizes"], strict=True)
    return np.broadcast_to(x[tuple(np.clip(s, 0, n - w) + o for s, o, n, w in sizes_)], op.dims)


def pad(
    x: np.ndarray, fill: np.ndarray, low: Sequence[int], high: Sequence[int], interior: Sequence[int]
) -> np.ndarray:
    for d, (before, after, gap) in enumerate(zip(low, high, interior, strict=True)):
        n = x.shape[d]
        if before or after or gap:
            length = before + after + n + max(n - 1, 0) * gap
            places = before + np.arange(n) * (gap + 1)
            kept = (places >= 0) & (places < length)
            padded = np.full((*x.shape[:d], length, *x.shape[d + 1 :]), fill, x.dtype)
            np.moveaxis(padded, d, 0)[places[kept]] = np.moveaxis(x, d, 0)[kept]
            x = padded
    return x


def _window(starts: Sequence[np.ndarray], dims: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    clamped = [min(max(int(s), 0), n - w) for s, n, w in zip(starts, dims, sizes, strict=True)]
    return tuple(slice(s, s + w) for s, w in zip(clamped, sizes, strict=True))


GATHER_NUMBERS = (
    "offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims", "start_index_map",
    "index_vector_dim",
)  # fmt: skip
SCATTER_NUMBERS = (
    "update_window_dims", "inserted_window_dims", "input_batching_dims", "scatter_indices_batching_dims",
    "scatter_dims_to_operand_dims", "index_vector_dim",
)  # fmt: skip


def window_positions(
    op: Instruction, indices: np.ndarray, rank: int, dims: Sequence[int]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each operand dimension, where each element's window starts and how far into it the element lies."""
    names = GATHER_NUMBERS if op.opcode == "gather" else SCATTER_NUMBERS
    window, dropped, batching, sources, mapped, vector = (op[name] for name in names)
    indices = wide(indices)
    indices = np.minimum(indices, 1 << 40).astype(np.int64).clip(-(1 << 40))
    indices = indices[..., None] if vector == indices.ndim else np.moveaxis(indices, vector, -1)
    grid = np.indices(dims, sparse=True)
    batch = [grid[d] for d in range(len(dims)) if d not in window]
    zero = np.zeros([1] * len(dims), np.int64)
    starts, steps = [zero] * rank, iter(grid[d] for d in window)
    for component, d in enumerate(mapped):
        starts[d] = indices[(*batch, component)] + zero
    for d, source in zip(batching, sources, strict=True):
        starts[d] = batch[source - (source > vector)]
    return starts, [zero if d in dropped + batching else next(steps) for d in range(rank)]


def positions(dims: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(dims)).reshape(dims)
