"""Rules for dynamic slices and updates, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlo import ops
from hlo.dtypes import PRED
from hlo.ir import Instruction
from hlo.passes.simplify.bodies import apply_body, commutative_opcode
from hlo.passes.simplify.fold import is_known, known_array
from hlo.passes.simplify.graph import Outcome, RuleTable, ValueGraph
from hlo.passes.simplify.movement import constant_starts, same_splat, slice_at

# An estimate: up to this size, copying the operand costs less than an in-place kernel that nothing fuses with.
_MAX_CONCATENATED_UPDATE = 64
_MAX_SELECTED_UPDATE = 8  # elements, which one or two registers hold


def _dynamic_slice(op: Instruction, _: ValueGraph) -> Outcome:
    source, *indices = op.operands
    starts = constant_starts(indices, source.dims, op.dims)
    if None not in starts:
        return slice_at(source, [range(start or 0, (start or 0) + n) for start, n in zip(starts, op.dims, strict=True)])
    if source.opcode == "broadcast":
        axes = source["dimensions"]
        small = op.replace(
            [source.operands[0], *(indices[d] for d in axes)], op.shape.with_dims(op.dims[d] for d in axes)
        )
        return ops.broadcast(small, op.dims, axes)
    if source.opcode == "dynamic_update_slice" and source.operands[2:] == op.operands[1:]:
        return source.operands[1] if source.operands[1].dims == op.dims else None
    return None


def _dynamic_update_slice(op: Instruction, _: ValueGraph) -> Outcome:
    source, update, *indices = op.operands
    if update.dims == op.dims:
        return update
    if same_splat(source, update) or (update.opcode == "dynamic_slice" and update.operands == (source, *indices)):
        return source
    starts = [start for start in constant_starts(indices, op.dims, update.dims) if start is not None]
    if len(starts) < len(indices):
        return _selected_update(op)
    if (fill := ops.splat_value(source)) is not None:
        high = tuple(n - start - w for n, start, w in zip(op.dims, starts, update.dims, strict=True))
        attributes = {"low": tuple(starts), "high": high, "interior": (0,) * len(starts)}
        return Instruction("pad", op.shape, [update, ops.constant(fill, op.dtype)], attributes)
    axes = [d for d, size in enumerate(op.dims) if size != update.dims[d]]
    if len(axes) > 1 or op.shape.size > _MAX_CONCATENATED_UPDATE:
        return None
    axis, start = axes[0], starts[axes[0]]
    after = ops.slice_along(source, axis, start + update.dims[axis], op.dims[axis])
    return ops.concatenate([ops.slice_along(source, axis, 0, start), update, after], axis)


def _selected_update(op: Instruction) -> Instruction | None:
    """One element of a short vector is set by a select, since a load of the whole would wait for a store of one."""
    source, update, *indices = op.operands
    if update.dims != (1,) or op.shape.size > _MAX_SELECTED_UPDATE or indices[0].dtype.bits < 8:
        return None
    first, last = (ops.constant(bound, indices[0].dtype) for bound in (0, op.shape.size - 1))
    start = ops.broadcast(ops.elementwise("clamp", first, indices[0], last), op.dims, ())
    chosen = ops.compare("EQ", ops.iota(start.shape, 0), start)
    return ops.elementwise("select", chosen, ops.broadcast(ops.reshape(update, ()), op.dims, ()), source)


def _window_starts(indices: Instruction, dimensions: Sequence[int], rank: int) -> list[Instruction]:
    """The scalar starts that a single index vector gives."""
    vector, starts = ops.reshape(indices, [len(dimensions)]), [ops.constant(0, indices.dtype)] * rank
    for component, d in enumerate(dimensions):
        starts[d] = ops.reshape(ops.slice_along(vector, 0, component, component + 1), ())
    return starts


def _gather_of_one_window(op: Instruction, _: ValueGraph) -> Outcome:
    source, indices = op.operands
    if indices.shape.size != len(op["start_index_map"]):
        return None
    starts = _window_starts(indices, op["start_index_map"], source.shape.rank)
    window = source.shape.with_dims(max(size, 1) for size in op["slice_sizes"])
    return ops.reshape(Instruction("dynamic_slice", window, [source, *starts]), op.dims)


def _progression(indices: Instruction, vector_dim: int, dimensions: Sequence[int]) -> tuple[list[int], int, int] | None:
    """(first vector, component, step) for known index vectors in which just one component moves, by a fixed step."""
    flat = indices.operands[0] if indices.opcode == "reshape" else indices
    if flat.opcode == "iota" and len(dimensions) == 1 and flat.dims[0] - 1 <= flat.dtype.integer_range[1]:
        return [0], 0, 1
    if not is_known(indices) or indices.dtype.bits < 8:
        return None
    array = known_array(indices)
    vectors = np.moveaxis(array, vector_dim, -1) if vector_dim < array.ndim else array
    vectors = vectors.reshape(-1, len(dimensions))
    if len(vectors) < 2 or vectors.min() < 0 or int(vectors.max()) >= 1 << 62:
        return None
    steps = np.diff(vectors.astype(np.int64), axis=0)
    moving = np.flatnonzero(steps[0])
    if len(moving) > 1 or (steps != steps[0]).any():
        return None
    component = int(moving[0]) if len(moving) else 0
    return vectors[0].tolist(), component, int(steps[0, component])


def _progression_picks(
    found: tuple[list[int], int, int], dimensions: Sequence[int], window: Sequence[int], count: int, dims: Sequence[int]
) -> list[range] | None:
    """The one strided slice that `count` evenly spaced windows amount to, if it lies inside `dims`."""
    first, component, step = found
    starts = dict(zip(dimensions, first, strict=True))
    picks = [range(starts.get(d, 0), starts.get(d, 0) + size) for d, size in enumerate(window)]
    axis = dimensions[component]
    if step:
        if window[axis] != 1:
            return None
        picks[axis] = range(starts[axis], starts[axis] + step * count, step)[:: 1 if step > 0 else -1]
    return picks if all(pick[-1] < size for pick, size in zip(picks, dims, strict=True)) else None


def _gather_of_progression(op: Instruction, _: ValueGraph) -> Outcome:
    source, indices = op.operands
    dimensions, window = op["start_index_map"], op["slice_sizes"]
    if op["operand_batching_dims"] or 0 in window:
        return None
    if not (found := _progression(indices, op["index_vector_dim"], dimensions)):
        return None
    batch = [d for d in range(op.shape.rank) if d not in op["offset_dims"]]
    count = math.prod(op.dims[d] for d in batch)
    if not (picks := _progression_picks(found, dimensions, window, count, source.dims)):
        return None
    block, axis, step = slice_at(source, picks), dimensions[found[1]], found[2]
    offsets = [op.dims[d] for d in op["offset_dims"]]
    if step == 0:
        return ops.broadcast(ops.reshape(block, offsets), op.dims, op["offset_dims"])
    if step < 0:
        block = Instruction("reverse", block.shape, [block], {"dimensions": (axis,)})
    kept = [d for d in range(source.shape.rank) if d not in op["collapsed_slice_dims"]]
    # The batch dimensions take the place of `axis`.
    places = [place for d, place in zip(kept, op["offset_dims"], strict=True) if d < axis]
    places += batch + list(op["offset_dims"][len(places) :])
    return ops.broadcast(ops.reshape(block, [op.dims[d] for d in places]), op.dims, places)


def _gather_of_broadcast(op: Instruction, _: ValueGraph) -> Outcome:
    source = op.operands[0]
    uniform = source.opcode == "broadcast" and not source["dimensions"]
    return ops.broadcast(source.operands[0], op.dims, ()) if uniform else None


def _slice_of_gather(op: Instruction, _: ValueGraph) -> Outcome:
    """One window out of a gather with known indices is a slice of its operand."""
    gather = op.operands[0]
    if gather.opcode != "gather" or gather["operand_batching_dims"] or not is_known(indices := gather.operands[1]):
        return None
    batch = [d for d in range(op.shape.rank) if d not in gather["offset_dims"]]
    if any(op.dims[d] > 1 for d in batch) or indices.dtype.bits < 8:
        return None
    places = [range(op["starts"][d], op["starts"][d] + 1) for d in batch]
    if gather["index_vector_dim"] < indices.shape.rank:
        places.insert(gather["index_vector_dim"], range(len(gather["start_index_map"])))
    shape = gather.shape.with_dims(1 if d in batch else size for d, size in enumerate(gather.dims))
    window = gather.replace([gather.operands[0], slice_at(indices, places)], shape)
    picks = map(range, op["starts"], op["limits"], op["strides"])
    return slice_at(window, [range(1) if d in batch else pick for d, pick in enumerate(picks)])


def _scatter_window(op: Instruction) -> list[int]:
    sizes = iter(op.operands[-1].dims[d] for d in op["update_window_dims"])
    dropped = (*op["inserted_window_dims"], *op["input_batching_dims"])
    return [1 if d in dropped else next(sizes) for d in range(op.shape.rank)]


def _update_window(
    op: Instruction, updates: Sequence[Instruction], starts: Sequence[Instruction], in_bounds: Instruction
) -> Outcome:
    inputs, dims = op.operands[: len(updates)], updates[0].dims
    old = [Instruction("dynamic_slice", x.shape.with_dims(dims), [x, *starts]) for x in inputs]
    combined = apply_body(op["body"], [*old, *updates])
    if combined is None or any(x.dtype is not new.dtype for x, new in zip(inputs, combined, strict=True)):
        return None
    mask = ops.broadcast(in_bounds, dims, ())
    return [
        Instruction("dynamic_update_slice", x.shape, [x, ops.elementwise("select", mask, new, was), *starts])
        for x, new, was in zip(inputs, combined, old, strict=True)
    ]


def _scatter_of_one_window(op: Instruction, _: ValueGraph) -> Outcome:
    count, dimensions = len(op.shapes), op["scatter_dims_to_operand_dims"]
    indices = op.operands[count]
    if indices.shape.size != len(dimensions):
        return None
    window, starts = _scatter_window(op), _window_starts(indices, dimensions, op.shape.rank)
    in_bounds = ops.constant(True, PRED)
    for d in dimensions:
        last = min(op.dims[d] - window[d], indices.dtype.integer_range[1])
        for direction, bound in (("GE", 0), ("LE", last)):
            check = ops.compare(direction, starts[d], ops.constant(bound, indices.dtype))
            in_bounds = ops.elementwise("and", in_bounds, check)
    return _update_window(op, [ops.reshape(update, window) for update in op.operands[count + 1 :]], starts, in_bounds)


def _scatter_of_adjacent_windows(op: Instruction, _: ValueGraph) -> Outcome:
    count, dimensions = len(op.shapes), op["scatter_dims_to_operand_dims"]
    indices, updates = op.operands[count], op.operands[count + 1 :]
    found = None if op["input_batching_dims"] else _progression(indices, op["index_vector_dim"], dimensions)
    if not found or found[2] != 1:
        return None
    window = _scatter_window(op)
    if not (picks := _progression_picks(found, dimensions, window, indices.shape.size // len(dimensions), op.dims)):
        return None
    kept = [d for d in range(op.shape.rank) if d not in op["inserted_window_dims"]]
    before = sum(d < dimensions[found[1]] for d in kept)
    batch = [d for d in range(updates[0].shape.rank) if d not in op["update_window_dims"]]
    order = [*op["update_window_dims"][:before], *batch, *op["update_window_dims"][before:]]
    blocks = [ops.reshape(ops.transpose(update, order), map(len, picks)) for update in updates]
    starts = [ops.constant(pick.start, indices.dtype) for pick in picks]
    return _update_window(op, blocks, starts, ops.constant(True, PRED))


def _scatter_sum_to_one_place(op: Instruction, _: ValueGraph) -> Outcome:
    """When every window lands in the same place, sum them first. Float sums may be reordered."""
    if (
        commutative_opcode(op["body"]) != "add"
        or op["input_batching_dims"]
        or op["body"].roots[0].dtype is not op.dtype
    ):
        return None
    x, indices, updates = op.operands
    count = len(op["scatter_dims_to_operand_dims"])
    if (start := ops.splat_value(indices)) is None or indices.shape.size == count or updates.dtype is not op.dtype:
        return None
    batch = [d for d in range(updates.shape.rank) if d not in op["update_window_dims"]]
    total = ops.reduce([updates], [ops.constant(-0.0 if op.dtype.is_float else 0, op.dtype)], batch, op["body"])[0]
    vector = ops.full(indices.shape.with_dims([count]), start)
    return op.replace([x, vector, total], update_window_dims=tuple(range(total.shape.rank)), index_vector_dim=0)


RULES: RuleTable = [
    ("dynamic_slice", _dynamic_slice),
    ("dynamic_update_slice", _dynamic_update_slice),
    ("gather", _gather_of_broadcast),
    ("gather", _gather_of_one_window),
    ("gather", _gather_of_progression),
    ("slice", _slice_of_gather),
    ("scatter", _scatter_sum_to_one_place),
    ("scatter", _scatter_of_one_window),
    ("scatter", _scatter_of_adjacent_windows),
]
