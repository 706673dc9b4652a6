"""The second stage of double buffering: the anchored copies of a ping-pong loop become asynchronous DMA.

Each buffer gets a tag, which is released with it. A copy becomes a `memref.dma_start`. A half waits, just before it
computes, for its own tile to have arrived and for the write-back that it started two tiles ago to have left. The last
two write-backs are awaited after the loop. A wait names the size of its buffer, which a ragged tile may not fill.
A copy with no anchor is awaited at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from mlir import ir

from emitters.cpu.passes.ping_pong import COMPUTE, PREFETCH, WRITE_BACK, anchor_of
from emitters.values.builder.editing import Cursor, body_of, find_ops
from emitters.values.builder.views import base_of, sizes_of, strides_of


def form_async_dma(module: ir.Module) -> None:
    copies = {op: anchor for op in find_ops(module, "memref.copy") if (anchor := anchor_of(op))}
    near = {op: base_of(op.operands[anchor == PREFETCH]) for op, anchor in copies.items()}
    tags = {buffer: _tag(buffer) for buffer in dict.fromkeys(near.values())}
    choices = (op.parent.operation for op in find_ops(module, "scf.execute_region") if anchor_of(op) == COMPUTE)
    for choice in dict.fromkeys(choices):
        halves = [[op.operation for op in region.blocks[0].operations] for region in choice.regions]
        for number, half in enumerate(halves):
            guards = (op for op in halves[1 - number] if op.name == "scf.if")
            arriving = [near[op] for guard in guards for op in _ops(guard) if copies.get(op) == PREFETCH]
            leaving = [near[op] for op in half if copies.get(op) == WRITE_BACK]
            compute = next(op for op in half if anchor_of(op) == COMPUTE)
            _wait(Cursor(ir.InsertionPoint(compute)), arriving, tags)
            if leaving:
                _await_write_backs(choice.parent.operation, compute, number, leaving, tags)
    for copy, anchor in copies.items():
        _start(copy, copy.operands[anchor == WRITE_BACK], tags[near[copy]])
        copy.erase()
    for copy in find_ops(module, "memref.copy"):
        _block_on(copy)


def _ops(guard: ir.Operation) -> list[ir.Operation]:
    return [op.operation for op in body_of(guard).operations]


def _new_tag(at: Cursor) -> ir.Value:
    kind = ir.MemRefType.get([1], ir.IntegerType.get_signless(32))
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0])}
    return at.op("memref.alloc", [], [kind], segments).result


def _tag(buffer: ir.Value) -> ir.Value:
    tag = _new_tag(Cursor(ir.InsertionPoint(buffer.owner)))
    release = next(use.owner for use in buffer.uses if use.owner.name == "memref.dealloc")
    Cursor(ir.InsertionPoint(release)).op("memref.dealloc", [tag])
    return tag


def _wait(at: Cursor, buffers: Sequence[ir.Value], tags: Mapping[ir.Value, ir.Value]) -> None:
    for buffer in buffers:
        at.op("memref.dma_wait", [tags[buffer], at.constant(0), at.constant(math.prod(buffer.type.shape))])


def _await_write_backs(
    loop: ir.Operation, compute: ir.Operation, half: int, buffers: Sequence[ir.Value], tags: Mapping[ir.Value, ir.Value]
) -> None:
    """Wait for a half's previous write-back before its buffer is reused, and for the last after the loop."""
    lower, upper, step = list(loop.operands)[:3]
    for point, reached in (
        (ir.InsertionPoint(compute), body_of(loop).arguments[0]),
        (ir.InsertionPoint.after(loop), upper),
    ):
        at = Cursor(point)
        with at.when(at.less(at.arith("addi", lower, step) if half else lower, reached)) as inside:
            _wait(inside, buffers, tags)


def _block_on(copy: ir.Operation) -> None:
    at = Cursor(ir.InsertionPoint(copy))
    tag = _new_tag(at)
    at.op("memref.dma_wait", [tag, at.constant(0), _start(copy, copy.operands[0], tag)])
    at.op("memref.dealloc", [tag])
    copy.erase()


def _start(copy: ir.Operation, far: ir.Value, tag: ir.Value) -> ir.Value:
    """The result is the number of elements."""
    at, (source, target) = Cursor(ir.InsertionPoint(copy)), copy.operands
    zero, sizes, strides = at.constant(0), sizes_of(at, far), strides_of(far)
    corner = [zero] * len(sizes)
    count = at.arith("muli", *sizes) if len(sizes) > 1 else sizes[0]
    strided = [at.constant(strides[0]), sizes[1]] if len(sizes) > 1 else []
    at.op("memref.dma_start", [source, *corner, target, *corner, count, tag, zero, *strided])
    return count
