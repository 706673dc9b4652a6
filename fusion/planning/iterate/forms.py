"""One op on one tile, in the layout that its operands have: as in the program, or with the tile's axis minor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeVar

from hlo import ops
from hlo.dtypes import F32, F64
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.reads import range_sizes
from indexing.separable import OperandAxes

_T = TypeVar("_T")

_PER_DIMENSION = {
    "slice": ("starts", "limits", "strides"),
    "pad": ("low", "high", "interior"),
    "reduce_window": ("window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"),
}
_PERMUTABLE = (
    *_PER_DIMENSION, "broadcast", "reshape", "transpose", "reverse", "concatenate", "dynamic_slice",
    "dynamic_update_slice", "reduce", "cumulative", "allocate",
)  # fmt: skip


class TileLayout(Enum):
    ROWS = "the dimensions in the program's order"
    LANES = "the tile's axis last, so that vectors run across elements"


def minor(items: Sequence[_T], axis: int) -> tuple[_T, ...]:
    """With the item at `axis` moved to the end."""
    return (*items[:axis], *items[axis + 1 :], items[axis])


def tile_shape(shape: Shape, axis: int, tile: int, layout: TileLayout) -> Shape:
    dims = [tile if d == axis else size for d, size in enumerate(shape.dims)]
    return shape.with_dims(dims if layout is TileLayout.ROWS else minor(dims, axis))


def works_in_lanes(op: Instruction, axis: int) -> bool:
    """Whether the op's result can have the layout `LANES` without a transpose."""
    batched = op.opcode == "scatter" and axis in op["input_batching_dims"]
    return op.kind == "elementwise" or op.opcode in _PERMUTABLE or batched


def operand_layouts(op: Instruction, axes: OperandAxes, layout: TileLayout, lanes: bool) -> list[TileLayout]:
    """For a result in `layout`. With `lanes`, an array that each element indexes for itself has its axis minor."""
    if op.opcode in ("gather", "scatter"):
        batching = op["operand_batching_dims" if op.opcode == "gather" else "input_batching_dims"]
        own = TileLayout.LANES if lanes and axes[0] in batching else TileLayout.ROWS
        return [own if n < len(op.shapes) else TileLayout.ROWS for n in range(len(axes))]
    return [layout] * len(axes)


def on_tile(
    op: Instruction, operands: list[Instruction], axis: int, axes: OperandAxes, tile: int, layouts: Sequence[TileLayout]
) -> Instruction:
    """`layouts` has those of the operands, and then that of the result."""
    attributes: dict[str, Any] = dict(op.attributes)
    for name, along in (("limits", axis), ("slice_sizes", axes[0] if axes else None)):
        if name in attributes and along is not None and attributes[name][along] > 1:
            attributes[name] = tuple(tile if d == along else n for d, n in enumerate(attributes[name]))
    if op.opcode in ("gather", "scatter"):
        if layouts[0] is TileLayout.LANES:
            attributes |= _renumbered_operand(op, attributes, axes[0] or 0)
    elif layouts[-1] is TileLayout.LANES:
        attributes |= _permuted(op, attributes, axis, axes)
        if op.opcode in ("dynamic_slice", "dynamic_update_slice"):
            arrays = len(operands) - op.shape.rank
            operands = [*operands[:arrays], *minor(operands[arrays:], axis)]
    shapes = [tile_shape(shape, axis, tile, layouts[-1]) for shape in op.shapes]
    return op.replace(operands, shapes, **attributes)


def as_sum(dot: Instruction) -> Instruction | None:
    """A product as a reduction of a multiply, which works in any layout."""
    if dot.dtype not in (F32, F64) or any(operand.dtype is not dot.dtype for operand in dot.operands):
        return None
    dims, factors, free = (*dot.dims, *range_sizes(dot)), [], itertools.count(len(dot["lhs_batch"]))
    for side, operand in zip(("lhs", "rhs"), dot.operands, strict=True):
        places = {d: n for n, d in enumerate(dot[f"{side}_batch"])}
        places |= {d: dot.shape.rank + n for n, d in enumerate(dot[f"{side}_contracting"])}
        targets = [places[d] if d in places else next(free) for d in range(operand.shape.rank)]
        order = sorted(range(len(targets)), key=targets.__getitem__)
        factors.append(ops.broadcast(ops.transpose(operand, order), dims, sorted(targets)))
    terms, zero = ops.elementwise("multiply", *factors), ops.constant(0, dot.dtype)
    return ops.reduce([terms], [zero], range(dot.shape.rank, len(dims)), ops.reducer("add", dot.dtype))[0]


def _new_numbers(rank: int, axis: int | None) -> list[int]:
    """Where each dimension is once `axis` is last."""
    return [d if axis is None or d < axis else rank - 1 if d == axis else d - 1 for d in range(rank)]


def _permuted(op: Instruction, attributes: dict[str, Any], axis: int, axes: OperandAxes) -> dict[str, Any]:
    ours = _new_numbers(op.shape.rank, axis)
    theirs = _new_numbers(op.operands[0].shape.rank, axes[0]) if axes else []
    match op.opcode:
        case "broadcast":
            targets = [ours[d] for d in op["dimensions"]]
            return {"dimensions": tuple(targets) if axes[0] is None else minor(targets, axes[0])}
        case "transpose":
            return {"permutation": minor([theirs[d] for d in op["permutation"]], axis)}
        case "reverse" | "reduce":
            return {"dimensions": tuple(theirs[d] for d in op["dimensions"] if d != axes[0])}
        case "concatenate" | "cumulative":
            return {"dimension": ours[op["dimension"]]}
    return {name: minor(attributes[name], axis) for name in _PER_DIMENSION.get(op.opcode, ())}


def _renumbered_operand(op: Instruction, attributes: dict[str, Any], axis: int) -> dict[str, Any]:
    """No window holds a batching dimension, so moving one leaves the windows as they are."""
    numbers = _new_numbers(op.operands[0].shape.rank, axis)
    if op.opcode == "gather":
        names, rest = ("collapsed_slice_dims", "operand_batching_dims", "start_index_map"), ["slice_sizes"]
    else:
        names, rest = ("inserted_window_dims", "input_batching_dims", "scatter_dims_to_operand_dims"), []
    return {name: tuple(numbers[d] for d in op[name]) for name in names} | {n: minor(attributes[n], axis) for n in rest}
