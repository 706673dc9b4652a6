"""Which operand elements one result element reads. The emitters and the indexing maps both start from here."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.shape import Shape, reshape_groups
from indexing.expr import ZERO, Constraint, Expr, Index, constant, linear_sum, runtime_value, variable
from indexing.interning import keep, recall


class Read(NamedTuple):
    """Operand `number` is read at `index`, where all of `conditions` hold."""

    number: int
    index: Index  # type: ignore[assignment]
    conditions: tuple[Constraint, ...] = ()


def identity_index(dims: Sequence[int], prefix: str = "d") -> Index:
    if found := recall(key := ("identity", prefix, *dims)):
        return found
    return keep(key, tuple(variable(f"{prefix}{d}", 0, size - 1) for d, size in enumerate(dims)), True)


def linearize(index: Sequence[Expr], dims: Sequence[int]) -> Expr:
    """The row-major position of `index`."""
    return linear_sum((expr, math.prod(dims[d + 1 :])) for d, expr in enumerate(index))


def delinearize(position: Expr, dims: Sequence[int]) -> Index:
    """The index at a row-major position."""
    index, stride = [ZERO] * len(dims), 1
    major = next((d for d, size in enumerate(dims) if size > 1), 0)
    for d in reversed(range(len(dims))):
        if dims[d] > 1:
            index[d] = position // stride if d == major else position // stride % dims[d]
            stride *= dims[d]
    return tuple(index)


def offset_in(shape: Shape, index: Sequence[Expr]) -> Expr:
    """The position of `index` in memory, in elements."""
    return linear_sum(zip(index, shape.strides, strict=True))


def reshape_index(index: Index, dims: Sequence[int], new_dims: Sequence[int]) -> Index:
    """The same element's index under `new_dims`. Dimensions that the reshape leaves alone pass straight through."""
    result = [ZERO] * len(new_dims)
    if 0 in dims:
        return tuple(result)
    if found := recall(key := ("reshape", tuple(index), tuple(dims), tuple(new_dims))):
        return found
    for sources, targets in reshape_groups(dims, new_dims):
        position = linearize([index[d] for d in sources], [dims[d] for d in sources])
        for d, expr in zip(targets, delinearize(position, [new_dims[d] for d in targets]), strict=True):
            result[d] = expr
    return keep(key, tuple(result), all(expr.is_static for expr in index))


def clamped_starts(starts: Sequence[Instruction], dims: Sequence[int], window: Sequence[int]) -> Index:
    """Where a dynamic slice or update of size `window` begins."""
    return tuple(runtime_value(s, (), 0, size - w) for s, size, w in zip(starts, dims, window, strict=True))


def range_sizes(instruction: Instruction) -> tuple[int, ...]:
    """The extents that one result element of a reduction ranges over. Other ops have none."""
    match instruction.opcode:
        case "reduce":
            return tuple(instruction.operands[0].dims[d] for d in instruction["dimensions"])
        case "reduce_window":
            return instruction["window_dimensions"]
        case "dot":
            return tuple(instruction.operands[0].dims[d] for d in instruction["lhs_contracting"])
        case "convolution":
            _, feature, *spatial = instruction["rhs_dims"]
            return tuple(instruction.operands[1].dims[d] for d in (*spatial, feature))
    return ()


def reads(instruction: Instruction, index: Index, ranges: Index = ()) -> list[Read]:
    """What the element at `index` reads, at the point `ranges` of `range_sizes`.

    An operand that supplies a runtime index comes before the read that uses it. Pad's fill value and
    dynamic-update-slice's operand are listed without conditions: they apply wherever the other read does not.
    """
    if instruction.kind in ("elementwise", "source") or instruction.opcode == "get_tuple_element":
        return [Read(number, index) for number in range(len(instruction.operands))]
    if instruction.opcode not in _RULES:
        raise UnsupportedError("its results are not computed element by element", instruction)
    return _RULES[instruction.opcode](instruction, index, ranges)


def _broadcast(op: Instruction, index: Index, _: Index) -> list[Read]:
    pairs = zip(op["dimensions"], op.operands[0].dims, strict=True)
    return [Read(0, tuple(ZERO if size == 1 else index[d] for d, size in pairs))]


def _reshape(op: Instruction, index: Index, _: Index) -> list[Read]:
    return [Read(0, reshape_index(index, op.dims, op.operands[0].dims))]


def _bitcast(op: Instruction, index: Index, _: Index) -> list[Read]:
    ours, theirs = op.shape.minor_to_major[::-1], op.operands[0].shape.minor_to_major[::-1]
    dims = op.operands[0].dims
    physical = reshape_index(tuple(index[d] for d in ours), [op.dims[d] for d in ours], [dims[d] for d in theirs])
    return [Read(0, tuple(physical[theirs.index(d)] for d in range(len(dims))))]


def _transpose(op: Instruction, index: Index, _: Index) -> list[Read]:
    return [Read(0, tuple(index[op["permutation"].index(d)] for d in range(len(index))))]


def _reverse(op: Instruction, index: Index, _: Index) -> list[Read]:
    return [Read(0, tuple(op.dims[d] - 1 - e if d in op["dimensions"] else e for d, e in enumerate(index)))]


def _slice(op: Instruction, index: Index, _: Index) -> list[Read]:
    steps = zip(index, op["starts"], op["strides"], strict=True)
    return [Read(0, tuple(e * stride + start for e, start, stride in steps))]


def _dynamic_slice(op: Instruction, index: Index, _: Index) -> list[Read]:
    starts = clamped_starts(op.operands[1:], op.operands[0].dims, op.dims)
    sources = [Read(1 + d, ()) for d in range(len(starts))]
    return [*sources, Read(0, tuple(e + start for e, start in zip(index, starts, strict=True)))]


def _dynamic_update_slice(op: Instruction, index: Index, _: Index) -> list[Read]:
    window = op.operands[1].dims
    starts = clamped_starts(op.operands[2:], op.dims, window)
    inside = tuple(e - start for e, start in zip(index, starts, strict=True))
    conditions = [Constraint(e, 0, w - 1) for e, w, size in zip(inside, window, op.dims, strict=True) if w != size]
    return [*(Read(2 + d, ()) for d in range(len(starts))), Read(0, index), Read(1, inside, tuple(conditions))]


def _undilate(position: Expr, size: int, dilation: int, conditions: list[Constraint]) -> Expr:
    """The element at `position` along an axis whose `size` elements lie `dilation` apart."""
    conditions.append(Constraint(position, 0, (size - 1) * dilation))
    if dilation > 1:
        conditions.append(Constraint(position % dilation, 0, 0))
    return position // dilation


def _pad(op: Instruction, index: Index, _: Index) -> list[Read]:
    conditions: list[Constraint] = []
    axes = zip(index, op.operands[0].dims, op["low"], op["high"], op["interior"], strict=True)
    inside = tuple(
        _undilate(e - low, size, interior + 1, conditions) if low > 0 or high > 0 or interior else e - low
        for e, size, low, high, interior in axes
    )
    return [Read(0, inside, tuple(conditions)), Read(1, ())]


_starts: WeakKeyDictionary[Instruction, list[int]] = WeakKeyDictionary()


def _concatenate(op: Instruction, index: Index, _: Index, in_reach: bool = False) -> list[Read]:
    """With `in_reach`, only the operands that the bounds of `index` meet: there may be thousands of others."""
    axis = op["dimension"]
    if op not in _starts:
        _starts[op] = list(accumulate((operand.dims[axis] for operand in op.operands), initial=0))
    starts, position, numbers = _starts[op], index[axis], range(len(op.operands))
    if in_reach:
        numbers = numbers[max(0, bisect_right(starts, position.low) - 1) : bisect_right(starts, position.high)]
    return [
        Read(
            n,
            (*index[:axis], position - starts[n], *index[axis + 1 :]),
            (Constraint(position, starts[n], starts[n + 1] - 1),),
        )
        for n in numbers
    ]


def _gather(op: Instruction, index: Index, _: Index) -> list[Read]:
    operand, indices = op.operands
    batch = [e for d, e in enumerate(index) if d not in op["offset_dims"]]
    vector_dim = op["index_vector_dim"]
    dropped = (*op["collapsed_slice_dims"], *op["operand_batching_dims"])
    offsets = iter(index[d] for d in op["offset_dims"])
    position = [ZERO if d in dropped else next(offsets) for d in range(operand.shape.rank)]
    for d, source in zip(op["operand_batching_dims"], op["start_indices_batching_dims"], strict=True):
        position[d] = batch[source - (source > vector_dim)]
    found = []
    for component, d in enumerate(op["start_index_map"]):
        at = tuple(batch)
        if vector_dim < indices.shape.rank:
            at = (*batch[:vector_dim], constant(component), *batch[vector_dim:])
        found.append(Read(1, at))
        position[d] += runtime_value(indices, at, 0, operand.dims[d] - max(op["slice_sizes"][d], 1))
    return [*found, Read(0, tuple(position))]


def _inputs_and_inits(op: Instruction, index: Index, conditions: Sequence[Constraint] = ()) -> list[Read]:
    count = len(op.operands) // 2
    return [*(Read(n, index, tuple(conditions)) for n in range(count)), *(Read(count + n, ()) for n in range(count))]


def _reduce(op: Instruction, index: Index, ranges: Index) -> list[Read]:
    kept, reduced = iter(index), dict(zip(op["dimensions"], ranges, strict=True))
    rank = op.operands[0].shape.rank
    return _inputs_and_inits(op, tuple(reduced[d] if d in reduced else next(kept) for d in range(rank)))


def _reduce_window(op: Instruction, index: Index, ranges: Index) -> list[Read]:
    conditions: list[Constraint] = []
    inside = []
    for d, size in enumerate(op.operands[0].dims):
        position = index[d] * op["window_strides"][d] + ranges[d] * op["window_dilations"][d] - op["padding"][d][0]
        padded = max(op["padding"][d]) > 0 or op["base_dilations"][d] > 1
        inside.append(_undilate(position, size, op["base_dilations"][d], conditions) if padded else position)
    return _inputs_and_inits(op, tuple(inside), conditions)


def _dot(op: Instruction, index: Index, ranges: Index) -> list[Read]:
    free, found = iter(index[len(op["lhs_batch"]) :]), []
    for number, side in enumerate(("lhs", "rhs")):
        known = dict(zip(op[f"{side}_batch"], index, strict=False))
        known.update(zip(op[f"{side}_contracting"], ranges, strict=True))
        rank = op.operands[number].shape.rank
        found.append(Read(number, tuple(known[d] if d in known else next(free) for d in range(rank))))
    return found


def _convolution(op: Instruction, index: Index, ranges: Index) -> list[Read]:
    lhs, rhs = op.operands
    batch, feature, *spatial = (index[d] for d in op["out_dims"])
    *taps, channel = ranges
    batches, features = (op.dims[d] for d in op["out_dims"][:2])

    def group(count: int) -> Expr:
        return ZERO if count == 1 else feature // max(features // count, 1)

    at_lhs = [
        batch + group(op["batch_group_count"]) * batches,
        channel + group(op["feature_group_count"]) * rhs.dims[op["rhs_dims"][1]],
    ]
    at_rhs, conditions = [feature, channel], list[Constraint]()
    for d, (position, tap) in enumerate(zip(spatial, taps, strict=True)):
        position = position * op["window_strides"][d] + tap * op["rhs_dilation"][d] - op["padding"][d][0]
        at_lhs.append(_undilate(position, lhs.dims[op["lhs_dims"][2 + d]], op["lhs_dilation"][d], conditions))
        at_rhs.append(rhs.dims[op["rhs_dims"][2 + d]] - 1 - tap if op["window_reversal"][d] else tap)

    def placed(values: list[Expr], dimensions: tuple[int, ...]) -> Index:
        return tuple(values[dimensions.index(d)] for d in range(len(values)))

    return [Read(0, placed(at_lhs, op["lhs_dims"]), tuple(conditions)), Read(1, placed(at_rhs, op["rhs_dims"]))]


_RULES: dict[str, Callable[[Instruction, Index, Index], list[Read]]] = {
    "broadcast": _broadcast,
    "reshape": _reshape,
    "bitcast": _bitcast,
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "gather": _gather,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "dot": _dot,
    "convolution": _convolution,
}


def live_reads(instruction: Instruction, index: Index, ranges: Index = ()) -> list[Read]:
    """`reads` with the conditions that the bounds of `index` decide taken out, and without reads that cannot happen."""
    joins = instruction.opcode == "concatenate"
    found = _concatenate(instruction, index, ranges, in_reach=True) if joins else reads(instruction, index, ranges)
    if instruction.opcode not in ("pad", "concatenate", "dynamic_update_slice", "reduce_window", "convolution"):
        return found
    found = [
        Read(read.number, read.index, tuple(c for c in read.conditions if not c.always))
        for read in found
        if not any(c.never for c in read.conditions)
    ]
    if instruction.opcode == "pad" and len(found) == 2 and not found[0].conditions:
        return found[:1]
    if joins and len(found) == 1:
        return [found[0]._replace(conditions=())]
    return found
