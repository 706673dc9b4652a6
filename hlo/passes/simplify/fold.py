"""Constant folding, for small values and for ops whose result is exactly specified."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hlo import ops
from hlo.dtypes import BF16, F16, F32, F64, PRED, DType
from hlo.ir import Instruction
from hlo.passes.simplify.bodies import commutative_opcode
from hlo.passes.simplify.graph import Outcome, RuleTable, ValueGraph

# An estimate: a table of this size stays in the first-level cache, and takes NumPy microseconds to make.
MAX_FOLDED_ELEMENTS = 1024


def is_known(value: Instruction) -> bool:
    """Whether `known_array` can give the elements of `value`."""
    while value.opcode in ("broadcast", "reshape"):
        if value.shape.size > MAX_FOLDED_ELEMENTS:
            return False
        value = value.operands[0]
    if value.opcode == "iota":
        return value.shape.size <= MAX_FOLDED_ELEMENTS and _has_arithmetic(value.dtype)
    return value.opcode == "constant"


def known_array(value: Instruction) -> np.ndarray:
    if value.opcode == "constant":
        return value["value"].array
    if value.opcode == "reshape":
        return known_array(value.operands[0]).reshape(value.dims)
    if value.opcode == "iota":
        source, dimensions = np.arange(value.dims[value["dimension"]]).astype(value.dtype.numpy), (value["dimension"],)
    else:
        source, dimensions = known_array(value.operands[0]), value["dimensions"]
    aligned = source.reshape([size if d in dimensions else 1 for d, size in enumerate(value.dims)])
    return np.broadcast_to(aligned, value.dims)


def _has_arithmetic(dtype: DType) -> bool:
    return dtype in (PRED, F16, BF16, F32, F64) or (dtype.is_integer and dtype.bits >= 8)


def _fold(op: Instruction, _: ValueGraph) -> Outcome:
    for operand in op.operands:
        if not is_known(operand):
            return None
    if op.opcode == "reshape" and op.operands[0].opcode == "constant":
        return ops.constant(op.operands[0]["value"].array.reshape(op.dims))
    if len(op.shapes) > 1 or op.shape.size > MAX_FOLDED_ELEMENTS:
        return None
    if op.opcode in ("broadcast", "reshape"):
        return None
    arrays = [known_array(operand) for operand in op.operands]
    if op.kind == "movement":
        result = _move(op, arrays)
    elif all(_has_arithmetic(value.dtype) for value in (op, *op.operands)):
        with np.errstate(all="ignore"):
            result = _compute(op, *arrays) if op.kind == "elementwise" else _combine(op, *arrays)
    else:
        return None
    return None if result is None else ops.constant(np.array(result, op.dtype.numpy).reshape(op.dims))


def _broadcast_uniform_axes(op: Instruction, _: ValueGraph) -> Outcome:
    """A constant that repeats along an axis is a broadcast of a smaller one."""
    array = op["value"].array
    if array.size == 1 or array.itemsize > 8:
        return None
    bits, kept = array.view(f"u{array.itemsize}"), []
    for d, size in enumerate(array.shape):
        first = bits[(slice(None),) * d + (slice(1),)]
        if size > 1 and bits.flat[0] == bits[(0,) * d + (-1,)].flat[0] and (bits == first).all():
            bits = first
        else:
            kept.append(d)
    if len(kept) == array.ndim:
        return None
    return ops.broadcast(ops.constant(bits.reshape([op.dims[d] for d in kept]).copy().view(array.dtype)), op.dims, kept)


def _move(op: Instruction, arrays: list[np.ndarray]) -> Any:
    x = arrays[0]
    match op.opcode:
        case "transpose":
            return x.transpose(op["permutation"])
        case "reverse":
            return np.flip(x, op["dimensions"])
        case "slice":
            return x[tuple(map(slice, op["starts"], op["limits"], op["strides"]))]
        case "concatenate":
            return np.concatenate(arrays, op["dimension"])
        case "dynamic_update_slice":
            result, update = x.copy(), arrays[1]
            starts = [min(max(int(s), 0), n - w) for s, n, w in zip(arrays[2:], x.shape, update.shape, strict=True)]
            result[tuple(slice(s, s + w) for s, w in zip(starts, update.shape, strict=True))] = update
            return result
        case "pad" if x.ndim:
            result = np.full(op.dims, arrays[1], x.dtype)
            places = [
                low + np.arange(n) * (gap + 1) for low, n, gap in zip(op["low"], x.shape, op["interior"], strict=True)
            ]
            inside = [(place >= 0) & (place < size) for place, size in zip(places, op.dims, strict=True)]
            result[np.ix_(*(place[mask] for place, mask in zip(places, inside, strict=True)))] = x[np.ix_(*inside)]
            return result
        case "gather" if _has_arithmetic(op.operands[1].dtype):
            return _gather(op, x, arrays[1])
    return None


def _positions(
    indices: np.ndarray,
    dims: tuple[int, ...],
    vector_dim: int,
    window_dims: tuple[int, ...],
    dropped: tuple[int, ...],
    batching: dict[int, int],
    mapped: tuple[int, ...],
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each element of all the windows of a gather or scatter: its window's start, and its offset from there."""
    grid, rank = np.indices(dims), len(window_dims) + len(dropped) + len(batching)
    batch = [grid[d] for d in range(len(dims)) if d not in window_dims]
    inside, zeros = iter(grid[d] for d in window_dims), np.zeros(dims, int)
    offsets, starts = [zeros if d in dropped or d in batching else next(inside) for d in range(rank)], [zeros] * rank
    for d, source in batching.items():
        offsets[d] = batch[source - (source > vector_dim)]
    vectors = np.moveaxis(indices, vector_dim, 0) if vector_dim < indices.ndim else indices[None]
    for component, d in zip(vectors, mapped, strict=True):
        starts[d] = zeros + np.clip(np.asarray(component[tuple(batch)], float), -1, 2.0**62).astype(int)
    return starts, offsets


def _gather(op: Instruction, operand: np.ndarray, indices: np.ndarray) -> Any:
    batching = dict(zip(op["operand_batching_dims"], op["start_indices_batching_dims"], strict=True))
    numbers = op["index_vector_dim"], op["offset_dims"], op["collapsed_slice_dims"], batching, op["start_index_map"]
    axes = zip(*_positions(indices, op.dims, *numbers), operand.shape, op["slice_sizes"], strict=True)
    position = tuple(np.clip(start, 0, size - max(window, 1)) + offset for start, offset, size, window in axes)
    return np.broadcast_to(operand[position], op.dims)


def _scatter(op: Instruction, ufunc: np.ufunc | None, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Any:
    """Without a `ufunc`, each update replaces what was there."""
    batching = dict(zip(op["input_batching_dims"], op["scatter_indices_batching_dims"], strict=True))
    numbers = op["update_window_dims"], op["inserted_window_dims"], batching, op["scatter_dims_to_operand_dims"]
    starts, offsets = _positions(indices, updates.shape, op["index_vector_dim"], *numbers)
    kept, position = np.ones(updates.shape, bool), np.zeros(updates.shape, int)
    for start, offset, size in zip(starts, offsets, x.shape, strict=True):
        kept &= (start >= 0) & (start + offset.max() < size)
        position = position * size + np.minimum(start, size) + offset
    result, order = x.flatten(), np.argsort([d in op["update_window_dims"] for d in range(updates.ndim)], kind="stable")
    kept, position, updates = (each.transpose(*order) for each in (kept, position, updates))  # window by window
    for place, update in zip(position[kept], updates[kept], strict=True):
        result[place] = ufunc(result[place], update) if ufunc else update
    return result


_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "negate": np.negative, "abs": np.abs,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "is_finite": np.isfinite,
    "floor": np.floor, "ceil": np.ceil, "round_nearest_even": np.rint, "sqrt": np.sqrt,
}  # fmt: skip
_INTEGER_UFUNCS: dict[str, np.ufunc] = {"maximum": np.maximum, "minimum": np.minimum, "sign": np.sign}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal,
}  # fmt: skip


def _combine(op: Instruction, x: np.ndarray, *others: np.ndarray) -> Any:
    """Ops with a body. Float reductions are left to the emitters, whose order of summation is more accurate."""
    body, last = op["body"], others[-1]
    if max(x.size, last.size) > MAX_FOLDED_ELEMENTS or not x.dtype == last.dtype == op.dtype.numpy:
        return None
    opcode = commutative_opcode(body) or ""
    ufunc = _UFUNCS.get(opcode) or (None if op.dtype.is_float else _INTEGER_UFUNCS.get(opcode))
    if op.opcode == "scatter":
        return _scatter(op, ufunc, x, *others) if ufunc or body.roots[0] is body.parameters[1] else None
    if op.dtype.is_float or ufunc is None:
        return None
    if op.opcode == "reduce":
        return ufunc(ufunc.reduce(x, op["dimensions"], x.dtype), last)
    flipped = (op["dimension"],) * op["reverse"]
    return ufunc(np.flip(ufunc.accumulate(np.flip(x, flipped), op["dimension"], x.dtype), flipped), last)


def _compute(op: Instruction, *arrays: np.ndarray) -> Any:
    opcode, x, y = op.opcode, arrays[0], arrays[-1]
    is_float = op.operands[0].dtype.is_float
    if opcode in _UFUNCS:
        return _UFUNCS[opcode](*arrays)
    if opcode in _INTEGER_UFUNCS and not is_float:
        return _INTEGER_UFUNCS[opcode](*arrays)
    match opcode:
        case "select":
            return np.where(*arrays)
        case "compare" if not (is_float and op["total_order"]):
            return _COMPARISONS[op["direction"]](x, y)
        case "convert":
            return _convert(x, op.operands[0].dtype, op.dtype)
        case "bitcast_convert":
            return np.array(x).view(op.dtype.numpy)
        case "maximum" | "minimum":
            return _extreme(x, y, opcode == "maximum")
        case "next_after" if op.dtype in (F32, F64):
            return np.nextafter(x, y)
        case "clamp" if is_float:
            return _extreme(_extreme(arrays[1], x, True), y, False)
        case "clamp":
            return np.minimum(np.maximum(arrays[1], x), y)
        case "divide" if is_float:
            return x / y
        case "divide" | "remainder" if not is_float:
            divisor = np.where(y == 0, np.ones_like(y), y)
            rest = np.fmod(x, divisor)
            if opcode == "remainder":
                return np.where(y == 0, x, rest)
            return np.where(y == 0, ~np.zeros_like(x), (x - rest) // divisor)
        case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
            count, last = np.array(y).view(f"u{x.itemsize}"), op.dtype.bits - 1
            value = np.array(x).view(f"{'i' if opcode == 'shift_right_arithmetic' else 'u'}{x.itemsize}")
            by = np.minimum(count, last).astype(value.dtype)
            shifted = value << by if opcode == "shift_left" else value >> by
            if opcode != "shift_right_arithmetic":
                shifted = np.where(count > last, np.zeros_like(value), shifted)
            return np.array(shifted).view(x.dtype)
    return None


def _extreme(x: np.ndarray, y: np.ndarray, greatest: bool) -> np.ndarray:
    """Of two floats. A NaN wins, and -0 is less than 0."""
    first = (x > y) | ((x == y) & np.signbit(y)) if greatest else (x < y) | ((x == y) & np.signbit(x))
    return np.where(first | np.isnan(x), x, y)


def _convert(x: np.ndarray, source: DType, target: DType) -> Any:
    if target is PRED:
        return x != 0
    if source.is_float and target.is_integer:
        least, greatest = target.integer_range
        wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
        too_large = wide >= float(greatest + 1)
        inside = np.where(too_large, 0.0, np.maximum(wide, float(least))).astype(target.numpy)
        return np.where(too_large, np.array(greatest, target.numpy), inside)
    if target.is_narrow_float and source is not F32:
        # Going through f32 would round twice.
        single = x.astype(np.float32)
        return single.astype(target.numpy) if np.all(single.astype(x.dtype) == x) else None
    return x.astype(target.numpy)


RULES: RuleTable = [("constant", _broadcast_uniform_axes), ("elementwise movement reduce cumulative scatter", _fold)]
