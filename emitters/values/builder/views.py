"""Making a `memref.subview` or a `memref.reinterpret_cast`, and seeing through them to the memory beneath."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import TypeAlias

from mlir import ir

from emitters.values.builder import Builder
from emitters.values.builder.editing import Cursor, defining_op
from emitters.values.builder.marks import TILE
from hlo.errors import FusionError, UnsupportedError

VIEWS = ("memref.subview", "memref.reinterpret_cast")
DYNAMIC = -(1 << 63)  # MLIR's mark for an offset, a size or a stride that is an operand
_KEYS = "static_offsets", "static_sizes", "static_strides"

Number: TypeAlias = int | ir.Value


def reinterpreted(
    at: Cursor | Builder,
    flat: ir.Value,
    offset: Number,
    sizes: Sequence[Number],
    strides: Sequence[Number],
    kind: ir.Type | None = None,
) -> ir.Value:
    """A `memref.reinterpret_cast` of flat memory. By default the result's type has the static strides."""
    kind = kind or _strided_type(flat, offset, sizes, strides)
    return _view(at, "memref.reinterpret_cast", flat, kind, [offset], sizes, strides)


def subview(
    at: Cursor | Builder,
    source: ir.Value,
    starts: Sequence[Number],
    sizes: Sequence[Number],
    strides: Sequence[int],
    offset: int | None,
) -> ir.Value:
    """`strides` are the source's, and `offset` is the result's if that is known."""
    kind = _strided_type(source, DYNAMIC if offset is None else offset, sizes, strides)
    return _view(at, "memref.subview", source, kind, starts, sizes, [1] * len(strides))


def _static(numbers: Sequence[Number]) -> list[int]:
    return [number if isinstance(number, int) else DYNAMIC for number in numbers]


def _strided_type(source: ir.Value, offset: Number, sizes: Sequence[Number], strides: Sequence[Number]) -> ir.Type:
    layout = ir.StridedLayoutAttr.get(*_static([offset]), _static(strides))
    return ir.MemRefType.get(_static(sizes), source.type.element_type, layout, loc=ir.Location.unknown())


def _view(at: Cursor | Builder, name: str, source: ir.Value, kind: ir.Type, *lists: Sequence[Number]) -> ir.Value:
    attributes = {key: ir.DenseI64ArrayAttr.get(_static(numbers)) for key, numbers in zip(_KEYS, lists, strict=True)}
    dynamic = [[number for number in numbers if not isinstance(number, int)] for numbers in lists]
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([1, *map(len, dynamic)])
    return at.op(name, [source, *chain(*dynamic)], [kind], attributes).result


def base_of(view: ir.Value) -> ir.Value:
    while (op := defining_op(view)) is not None and op.name in VIEWS:
        view = op.operands[0]
    return view


def strides_of(view: ir.Value) -> list[int]:
    strides, _ = view.type.get_strides_and_offset()
    if len(strides) not in (1, 2) or strides[-1] != 1 or DYNAMIC in strides:
        raise FusionError(f"a DMA moves rows of consecutive elements at a fixed stride, not {view.type}")
    return strides


def sizes_of(at: Cursor, view: ir.Value) -> list[ir.Value]:
    if view.type.has_static_shape:
        return [at.constant(size) for size in view.type.shape]
    op = defining_op(view)
    if op is None or op.name not in VIEWS:
        raise FusionError(f"the size of {view.type} is not known")
    return _mixed(at, op, "static_sizes")


def offset_of(at: Cursor, view: ir.Value, indices: Sequence[ir.Value]) -> ir.Value:
    """Of one element, from the start of `base_of(view)`."""
    total = at.constant(0)
    while True:
        for index, stride in zip(indices, strides_of(view), strict=True):
            total = at.arith("addi", total, at.arith("muli", index, stride))
        op = defining_op(view)
        if op is None or op.name not in VIEWS:
            return total
        view, indices = op.operands[0], _mixed(at, op, "static_offsets")
        if op.name == "memref.reinterpret_cast":
            return at.arith("addi", total, indices[0])


def strided_layout(view: ir.Value) -> tuple[ir.Value, Number, list[Number]]:
    """The memory beneath a `memref.reinterpret_cast`, or else the view itself, and the view's offset and strides."""
    op = defining_op(view)
    if op and op.name == "memref.reinterpret_cast":
        return base_of(view), _numbers(op, "static_offsets")[0], _numbers(op, "static_strides")
    strides, offset = view.type.get_strides_and_offset()
    if DYNAMIC in (offset, *strides):
        raise UnsupportedError(f"the layout of {view.type} is not known")
    return view, offset, strides


def flattened(at: Cursor, base: ir.Value) -> ir.Value:
    if base.type.rank == 1:
        return base
    size = base.type.shape[0] * base.type.shape[1]
    return reinterpreted(at, base, 0, [size], [1], ir.MemRefType.get([size], base.type.element_type))


def prefetch_tile(at: Cursor | Builder, flat: ir.Value, first: ir.Value, rows: int, run: int, stride: int) -> None:
    """Have the loops that follow fetch a tile bit by bit. The L1 cache is for the tile in hand, so it goes to L2."""
    view = reinterpreted(at, flat, first, [rows, run], [stride or run, 1])
    view.owner.attributes[TILE] = ir.UnitAttr.get()
    zero = at.op("arith.constant", [], [first.type], {"value": ir.IntegerAttr.get(first.type, 0)}).result
    hints = {"isWrite": "false", "localityHint": "2 : i32", "isDataCache": "true"}
    at.op("memref.prefetch", [view, zero, zero], [], {name: ir.Attribute.parse(text) for name, text in hints.items()})


def _mixed(at: Cursor, op: ir.Operation, name: str) -> list[ir.Value]:
    return [at.constant(n) if isinstance(n, int) else n for n in _numbers(op, name)]


def _numbers(op: ir.Operation, name: str) -> list[Number]:
    """The op's offsets, sizes or strides, whether they are attributes or operands."""
    first = sum(list(op.attributes["operandSegmentSizes"])[: 1 + _KEYS.index(name)])
    dynamic = iter(list(op.operands)[first:])
    return [next(dynamic) if n == DYNAMIC else n for n in op.attributes[name]]
