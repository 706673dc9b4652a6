"""Two lowerings of DMA for a CPU, which has no engine for it.

In both, a tag becomes a record of its pending transfer. `dma_start` fills that in, and `dma_wait` moves the elements.

- `lower_dma` has each compute region prefetch the far side of the transfers that are in flight, a few lines in each
  iteration of its loops. So the trip to memory overlaps the computation, and the wait only copies within the caches.
- `lower_poisoned_dma` checks a schedule: it sets all bits of the destination at the start, which is NaN or -1. So a
  missing or late wait gives wrong numbers.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from emitters.cpu.passes.ping_pong import COMPUTE, anchor_of
from emitters.ir.target import Config
from emitters.values.builder import marks
from emitters.values.builder.editing import Cursor, body_of, defining_op, find_ops
from emitters.values.builder.views import VIEWS, base_of, flattened, offset_of, prefetch_tile, strides_of
from hlo.errors import FusionError
from hlo.frozen import frozen

_SOURCE, _TARGET, _ROWS, _RUN = range(4)  # the fields of a tag's record; the first two are offsets
_VECTORS_A_STEP = 2


@frozen
class _Channel:
    """What all the transfers of one tag share. `bases` and `strides` are the source's and then the target's."""

    record: ir.Value
    bases: tuple[ir.Value, ir.Value]
    strides: tuple[int, int]

    def get(self, at: Cursor, field: int) -> ir.Value:
        return at.op("memref.load", [self.record, at.constant(field)], [ir.IndexType.get()]).result

    def set(self, at: Cursor, field: int, value: ir.Value) -> None:
        at.op("memref.store", [value, self.record, at.constant(field)])


def lower_dma(module: ir.Module, config: Config) -> None:
    _lower(module, config, poison=False)


def lower_poisoned_dma(module: ir.Module, config: Config) -> None:
    _lower(module, config, poison=True)


def _lower(module: ir.Module, config: Config, poison: bool) -> None:
    starts, waits = find_ops(module, "memref.dma_start"), find_ops(module, "memref.dma_wait")
    channels: dict[ir.Value, _Channel] = {}
    for start in starts:
        source, target, tag = _memrefs(start)
        bases, strides = (base_of(source), base_of(target)), (strides_of(source)[0], strides_of(target)[0])
        channel = channels.get(tag) or channels.setdefault(tag, _Channel(_record(tag), bases, strides))
        if (channel.bases, channel.strides) != (bases, strides):
            raise FusionError("the transfers of one DMA tag must be between the same two buffers")
    for region in () if poison else find_ops(module, "scf.execute_region"):
        if anchor_of(region) == COMPUTE:
            _prefetch_in_flight(region, starts, waits, channels)
    for start in starts:
        at, channel = Cursor(ir.InsertionPoint(start)), channels[_memrefs(start)[2]]
        _note(at, start, channel)
        if poison:
            _move(at, channel, config, _poison)
        start.erase()
    for wait in waits:
        if wait.operands[0] in channels:
            _move(Cursor(ir.InsertionPoint(wait)), channels[wait.operands[0]], config, _load)
        wait.erase()
    _tidy(module)


def _memrefs(start: ir.Operation) -> list[ir.Value]:
    return [value for value in start.operands if isinstance(value.type, ir.MemRefType)]


def _record(tag: ir.Value) -> ir.Value:
    if (alloc := defining_op(tag)) is None:
        raise FusionError("a DMA tag must be allocated in the function that uses it")
    at, segments = Cursor(ir.InsertionPoint(alloc)), {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0])}
    record = at.op("memref.alloca", [], [ir.MemRefType.get([4], ir.IndexType.get())], segments).result
    for field in (_SOURCE, _TARGET):  # these are prefetched from even before the first transfer
        at.op("memref.store", [at.constant(0), record, at.constant(field)])
    return record


def _note(at: Cursor, start: ir.Operation, channel: _Channel) -> None:
    operands = list(start.operands)
    for field in (_SOURCE, _TARGET):
        view, rank = operands[0], operands[0].type.rank
        channel.set(at, field, offset_of(at, view, operands[1 : 1 + rank]))
        operands = operands[1 + rank :]
    count, tag = operands[:2]
    strided = len(operands) > 2 + tag.type.rank
    channel.set(at, _RUN, operands[-1] if strided else count)
    channel.set(at, _ROWS, at.arith("divui", count, operands[-1]) if strided else at.constant(1))


def _prefetch_in_flight(
    region: ir.Operation, starts: list[ir.Operation], waits: list[ir.Operation], channels: dict[ir.Value, _Channel]
) -> None:
    """A tag is in flight if the loop around the region starts it, and the region's own half does not wait for it."""
    half = [op.operation for op in region.block.operations]
    awaited = {wait.operands[0] for wait in waits if wait in half or wait.parent.operation in half}
    loop = region.parent.operation.parent.operation
    at = Cursor(ir.InsertionPoint.at_block_begin(body_of(region)))
    for tag, start in {_memrefs(start)[2]: start for start in starts if _is_within(start, loop)}.items():
        if tag not in awaited:
            channel = channels[tag]
            owner = defining_op(channel.bases[_SOURCE])
            far = _TARGET if owner is not None and owner.name == "memref.alloc" else _SOURCE
            rows, run = _largest_tile(_memrefs(start)[1 - far])
            prefetch_tile(at, flattened(at, channel.bases[far]), channel.get(at, far), rows, run, channel.strides[far])


def _is_within(op: ir.Operation, loop: ir.Operation) -> bool:
    while op != loop and op.name != "builtin.module":
        op = op.parent.operation
    return op == loop


def _largest_tile(near: ir.Value) -> tuple[int, int]:
    """The static size of a view, or for a ragged tile that of the whole tile which it is cut from."""
    while not near.type.has_static_shape:
        near = near.owner.operands[0]
    rows, run = (1, *near.type.shape)[-2:]
    return rows, run


_Fill = Callable[[Cursor, ir.Value, ir.Value, ir.Type], ir.Value]


def _load(at: Cursor, source: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
    return at.op("vector.load", [source, offset], [kind]).result


def _poison(at: Cursor, source: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
    element = ir.IntegerType.get_signless(kind.element_type.width)
    bits = ir.VectorType.get(kind.shape, element)
    ones = {"value": ir.DenseElementsAttr.get_splat(bits, ir.IntegerAttr.get(element, -1))}
    return at.op("arith.bitcast", [at.op("arith.constant", [], [bits], ones).result], [kind]).result


def _move(at: Cursor, channel: _Channel, config: Config, fill: _Fill) -> None:
    """Fill the target's rows with whole vectors, and their ends one element at a time."""
    source, target = (flattened(at, base) for base in channel.bases)
    element = source.type.element_type
    lanes = _VECTORS_A_STEP * config.target.vector_bytes * 8 // element.width
    *corners, rows, run = (channel.get(at, field) for field in range(4))
    zero, whole = at.constant(0), at.arith("andi", run, -lanes)
    with at.loop(zero, rows, 1) as (in_row, row):
        starts = [
            in_row.arith("addi", corner, in_row.arith("muli", row, stride))
            for corner, stride in zip(corners, channel.strides, strict=True)
        ]
        for first, last, step in ((zero, whole, lanes), (whole, run, 1)):
            with in_row.loop(first, last, step, marks.unrolled_by(1)) as (inner, column):
                here, there = (inner.arith("addi", start, column) for start in starts)
                inner.op("vector.store", [fill(inner, source, here, ir.VectorType.get([step], element)), target, there])


def _tidy(module: ir.Module) -> None:
    """Erase the views, now unused, and turn the buffers and tags into scratch on the stack."""
    for op in (op for name in ("memref.dealloc", *VIEWS) for op in reversed(find_ops(module, name))):
        if not any(True for result in op.results for _ in result.uses):
            op.erase()
    for alloc in find_ops(module, "memref.alloc"):
        attributes = {name: alloc.attributes[name] for name in alloc.attributes}
        alloca = Cursor(ir.InsertionPoint(alloc)).op("memref.alloca", [], [alloc.result.type], attributes)
        alloc.result.replace_all_uses_with(alloca.result)
        alloc.erase()
