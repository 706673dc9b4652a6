"""Rules for the ops that only move data.

In canonical form a broadcast's operand has no unit dimension and its dimensions keep their order, an iota has rank
one, and whatever only adds, drops or moves unit dimensions is a reshape.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo import ops
from hlo.ir import Instruction
from hlo.passes.simplify.graph import Outcome, RuleTable, ValueGraph
from hlo.shape import reshape_groups

# These two bound the work for one instruction, which keeps the whole walk linear.
_MAX_RESHAPED_OPS = 32
_MAX_FLATTENED_PARTS = 64


def long_axes(dims: Sequence[int]) -> list[int]:
    return [d for d, size in enumerate(dims) if size != 1]


def squeezed(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple([size for size in dims if size != 1])


def is_unit_reshape(op: Instruction) -> bool:
    return op.opcode == "reshape" and squeezed(op.dims) == squeezed(op.operands[0].dims)


def same_splat(a: Instruction, b: Instruction) -> bool:
    x, y = ops.splat_value(a), ops.splat_value(b)
    return x is not None and y is not None and x.tobytes() == y.tobytes()


def _canonical_broadcast(op: Instruction, _: ValueGraph) -> Outcome:
    source, dimensions = op.operands[0], op["dimensions"]
    if 1 in source.dims:
        kept = [dimensions[d] for d in long_axes(source.dims)]
        return ops.broadcast(ops.reshape(source, squeezed(source.dims)), op.dims, kept)
    if source.opcode == "broadcast":
        return ops.broadcast(source.operands[0], op.dims, [dimensions[d] for d in source["dimensions"]])
    if len(dimensions) > 1 and list(dimensions) != sorted(dimensions):
        order = sorted(range(len(dimensions)), key=dimensions.__getitem__)
        return ops.broadcast(ops.transpose(source, order), op.dims, sorted(dimensions))
    return ops.reshape(source, op.dims) if source.shape.size == op.shape.size else None


def _canonical_iota(op: Instruction, _: ValueGraph) -> Outcome:
    size = op.dims[op["dimension"]]
    if size == 1:
        return ops.full(op.shape, 0)
    if op.shape.rank == 1:
        return None
    return ops.broadcast(ops.iota(op.shape.with_dims([size]), 0), op.dims, [op["dimension"]])


def _broadcast_last(op: Instruction, _: ValueGraph) -> Outcome:
    """An elementwise op on broadcasts works on the small shape."""
    sources: list[tuple[Instruction, Sequence[int]]] = []
    for operand in op.operands:
        if operand.opcode == "broadcast":
            sources.append((operand.operands[0], operand["dimensions"]))
        elif 1 not in op.dims:
            return None
        elif operand.opcode in ("constant", "reshape"):
            sources.append((ops.reshape(operand, squeezed(op.dims)), long_axes(op.dims)))
        else:
            return None
    axes = sorted({d for _, dimensions in sources for d in dimensions})
    if len(axes) == len(op.dims):
        return None
    dims = [op.dims[d] for d in axes]
    operands = [ops.broadcast(source, dims, map(axes.index, dimensions)) for source, dimensions in sources]
    return ops.broadcast(op.replace(operands, op.shape.with_dims(dims)), op.dims, axes)


def _merge_reshapes(op: Instruction, _: ValueGraph) -> Outcome:
    source = op.operands[0]
    if source.dims == op.dims:
        return source
    return ops.reshape(source.operands[0], op.dims) if source.opcode == "reshape" else None


def _reshape_of_broadcast(op: Instruction, _: ValueGraph) -> Outcome:
    """Reshape the small operand instead, unless a broadcast dimension merges with one of the operand's."""
    source = op.operands[0]
    if source.opcode != "broadcast":
        return None
    varying, kept = source["dimensions"], []
    for sources, targets in reshape_groups(source.dims, op.dims):
        if all(d in varying for d in sources):
            kept += targets
        elif any(d in varying for d in sources):
            return None
    return ops.broadcast(ops.reshape(source.operands[0], [op.dims[d] for d in kept]), op.dims, kept)


def _cancel_reshapes_around_elementwise(op: Instruction, graph: ValueGraph) -> Outcome:
    tree, leaves = [op.operands[0]], list[Instruction]()
    for member in tree:
        if member.kind != "elementwise" or not graph.has_one_use(member) or len(tree) > _MAX_RESHAPED_OPS:
            return None
        for operand in member.operands:
            undone = operand.opcode == "reshape" and operand.operands[0].dims == op.dims
            (leaves if undone or (operand.opcode == "broadcast" and not operand["dimensions"]) else tree).append(
                operand
            )
    new = {leaf: ops.reshape(leaf, op.dims) for leaf in leaves}
    for member in reversed(tree):
        new[member] = member.replace([new[operand] for operand in member.operands], member.shape.with_dims(op.dims))
    return new[tree[0]]


def _transpose(op: Instruction, _: ValueGraph) -> Outcome:
    source, permutation = op.operands[0], op["permutation"]
    moved = [d for d in permutation if source.dims[d] != 1]
    if moved == sorted(moved):
        return ops.reshape(source, op.dims)
    if source.opcode == "transpose":
        return ops.transpose(source.operands[0], [source["permutation"][d] for d in permutation])
    if source.opcode == "broadcast":
        return ops.broadcast(source.operands[0], op.dims, map(permutation.index, source["dimensions"]))
    if 1 in source.dims and is_unit_reshape(source):
        order = map(long_axes(source.dims).index, moved)
        return ops.reshape(ops.transpose(ops.reshape(source, squeezed(source.dims)), order), op.dims)
    return None


def _reverse(op: Instruction, _: ValueGraph) -> Outcome:
    source, flipped = op.operands[0], {d for d in op["dimensions"] if op.dims[d] > 1}
    if source.opcode == "reverse":
        source, flipped = source.operands[0], flipped ^ set(source["dimensions"])
    elif source.opcode == "broadcast":
        flipped &= set(source["dimensions"])
    if not flipped:
        return source
    if source is op.operands[0] and len(flipped) == len(op["dimensions"]):
        return None
    return op.replace([source], dimensions=tuple(sorted(flipped)))


def slice_at(source: Instruction, picks: Sequence[range]) -> Instruction:
    """The slice that takes the positions `picks` along each axis. Equal slices get equal attributes."""
    steps = [pick.step if len(pick) > 1 else 1 for pick in picks]
    return ops.slice_(source, [pick[0] for pick in picks], [pick[-1] + 1 for pick in picks], steps)


def _shift(pick: range, by: int) -> range:
    return range(pick.start + by, pick.stop + by, pick.step)


def _slice(op: Instruction, graph: ValueGraph) -> Outcome:
    source = op.operands[0]
    if source.dims == op.dims:
        return source
    picks = list(map(range, op["starts"], op["limits"], op["strides"]))
    match source.opcode:
        case "slice":
            outer = map(range, source["starts"], source["limits"], source["strides"])
            merged = [whole[pick.start : pick.stop : pick.step] for whole, pick in zip(outer, picks, strict=True)]
            return slice_at(source.operands[0], merged)
        case "broadcast":
            small = slice_at(source.operands[0], [picks[d] for d in source["dimensions"]])
            return ops.broadcast(small, op.dims, source["dimensions"])
        case "reshape" if is_unit_reshape(source):
            inner, long = source.operands[0], iter(long_axes(source.dims))
            return ops.reshape(
                slice_at(inner, [range(1) if n == 1 else picks[next(long)] for n in inner.dims]), op.dims
            )
        case "iota" if picks[0].start == 0 and picks[0].step == 1:
            return ops.iota(op.shape, 0)
        case "concatenate":
            return _slice_of_concatenate(source, picks, graph)
        case "pad":
            return _slice_of_pad(op, source, picks)
        case "dynamic_update_slice":
            return _slice_of_update(source, picks)
    return None


def _slice_of_concatenate(source: Instruction, picks: list[range], graph: ValueGraph) -> Outcome:
    axis = source["dimension"]
    pick = picks[axis]
    part, start = graph.part_at(source, pick[0])
    if pick[-1] < start + part.dims[axis]:
        return slice_at(part, [*picks[:axis], _shift(pick, -start), *picks[axis + 1 :]])
    if pick.step > 1 or not graph.has_one_use(source):
        return None
    parts, position = [], pick.start
    while position < pick.stop:
        part, start = graph.part_at(source, position)
        stop = min(start + part.dims[axis], pick.stop)
        parts.append(slice_at(part, [*picks[:axis], range(position - start, stop - start), *picks[axis + 1 :]]))
        position = stop
    return ops.concatenate(parts, axis)


def _slice_of_pad(op: Instruction, pad: Instruction, picks: list[range]) -> Outcome:
    inner, fill = pad.operands
    inside = []
    for pick, size, low, interior in zip(picks, inner.dims, pad["low"], pad["interior"], strict=True):
        pick, gap = _shift(pick, -low), interior + 1
        aligned = len(pick) == 1 or pick.step % gap == 0
        if pick[-1] < 0 or pick[0] > (size - 1) * gap or (aligned and pick[0] % gap):
            return ops.broadcast(fill, op.dims, ())
        if aligned and pick[0] >= 0 and pick[-1] <= (size - 1) * gap:
            inside.append(range(pick[0] // gap, pick[-1] // gap + 1, max(pick.step // gap, 1)))
    return slice_at(inner, inside) if len(inside) == len(picks) else None


def constant_starts(starts: Sequence[Instruction], dims: Sequence[int], window: Sequence[int]) -> list[int | None]:
    """Where a dynamic window begins along each axis, or None where that is known only at run time."""
    found: list[int | None] = []
    for start, size, extent in zip(starts, dims, window, strict=True):
        value = 0 if size == extent else ops.splat_value(start)
        found.append(None if value is None else min(max(int(value), 0), size - extent))
    return found


def _slice_of_update(source: Instruction, picks: list[range]) -> Outcome:
    """Only a slice inside the update is forwarded. Reading the old operand would keep it from being overwritten."""
    update, inside = source.operands[1], []
    starts = constant_starts(source.operands[2:], source.dims, update.dims)
    for pick, start, size in zip(picks, starts, update.dims, strict=True):
        if start is None or pick[0] < start or pick[-1] >= start + size:
            return None
        inside.append(_shift(pick, -start))
    return slice_at(update, inside)


def _pad(op: Instruction, graph: ValueGraph) -> Outcome:
    source, fill = op.operands
    if same_splat(source, fill):
        return ops.broadcast(fill, op.dims, ())
    if any(gap and size > 1 for gap, size in zip(op["interior"], source.dims, strict=True)):
        return None
    edges = (*op["low"], *op["high"])
    if max(edges, default=0) <= 0:
        return slice_at(source, [range(-low, size - low) for low, size in zip(op["low"], op.dims, strict=True)])
    nested = source.opcode == "pad" and source.operands[1] is fill and graph.has_one_use(source)
    if nested and min(*edges, *source["low"], *source["high"]) >= 0:
        low, high = (tuple(a + b for a, b in zip(op[side], source[side], strict=True)) for side in ("low", "high"))
        return op.replace(source.operands, low=low, high=high, interior=source["interior"])
    return None


def _concatenate(op: Instruction, graph: ValueGraph) -> Outcome:
    axis, first = op["dimension"], op.operands[0]
    if len(op.operands) == 1:
        return first
    if first.dims[axis] == 1 and all(part is first for part in op.operands):
        return Instruction("broadcast", op.shape, [first], {"dimensions": tuple(range(op.shape.rank))})
    parts: list[Instruction] = []
    for operand in op.operands:
        nested = operand.opcode == "concatenate" and operand["dimension"] == axis and graph.has_one_use(operand)
        for part in operand.operands if nested and len(operand.operands) <= _MAX_FLATTENED_PARTS else (operand,):
            if parts and (joined := _join(parts[-1], part, axis)):
                parts[-1] = joined
            else:
                parts.append(part)
    return None if tuple(parts) == op.operands else ops.concatenate(parts, axis)


def _join(a: Instruction, b: Instruction, axis: int) -> Instruction | None:
    """Two neighbours in a concatenate as one value: equal constants, or adjacent slices of one array."""
    if a.opcode == b.opcode == "slice" and a.operands == b.operands:
        left, right = (list(map(range, s["starts"], s["limits"], s["strides"])) for s in (a, b))
        before, after = left.pop(axis), right.pop(axis)
        if left == right and before.step == after.step == 1 and before.stop == after.start:
            return slice_at(a.operands[0], [*left[:axis], range(before.start, after.stop), *left[axis:]])
    elif same_splat(a, b):
        dims = [size + b.dims[d] * (d == axis) for d, size in enumerate(a.dims)]
        return ops.full(a.shape.with_dims(dims), ops.splat_value(a))
    return None


BEFORE_FOLDING: RuleTable = [
    ("broadcast", _canonical_broadcast),
    ("iota", _canonical_iota),
    ("copy", lambda op, _: op.operands[0]),
    ("elementwise", _broadcast_last),
]
RULES: RuleTable = [
    ("reshape", _merge_reshapes),
    ("reshape", _reshape_of_broadcast),
    ("reshape", _cancel_reshapes_around_elementwise),
    ("transpose", _transpose),
    ("reverse", _reverse),
    ("slice", _slice),
    ("pad", _pad),
    ("concatenate", _concatenate),
]
