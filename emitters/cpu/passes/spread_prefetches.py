"""Spreads the prefetch of a whole tile through the loops that follow it, a few cache lines for each iteration.

A core can wait for only a few lines at once, so a burst of prefetches would stall it as a copy does. Each innermost
loop takes a share of the lines that matches its share of the work, and finds them from the loop counters alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from mlir import ir

from emitters.ir.target import CACHE_LINE, Config
from emitters.values.builder import marks
from emitters.values.builder.editing import Cursor, body_of, constant_value, defining_op, find_ops, is_constant
from emitters.values.builder.views import strides_of
from hlo.frozen import frozen

_LEAST_SHARE = 1 / 16  # a loop with less of the work is left alone
_MOST_LINES = 16  # of one tile in one iteration; the rest is then left to the hardware
_LOOP_OPS = 4  # stands for the index arithmetic, which is not vector work


@frozen
class _Host:
    """An innermost loop, after the loops around it. Each comes with its trip count."""

    loops: tuple[tuple[ir.Operation, int], ...]
    work: int

    @property
    def trips(self) -> int:
        return math.prod(trips for _, trips in self.loops)


def spread_prefetches(module: ir.Module, config: Config) -> None:
    by_block: dict[ir.Operation, list[ir.Operation]] = {}
    for prefetch in find_ops(module, "memref.prefetch"):
        if (view := defining_op(prefetch.operands[0])) is not None and marks.TILE in view.attributes:
            by_block.setdefault(prefetch.parent.operation, []).append(prefetch)
    for parent, prefetches in by_block.items():
        ops = [op.operation for op in body_of(parent).operations]
        hosts = list(_hosts(ops[max(map(ops.index, prefetches)) :], config.target.vector_bytes))
        total = sum(host.work for host in hosts)
        hosts = [host for host in hosts if host.work >= _LEAST_SHARE * total]
        total, done = sum(host.work for host in hosts), 0
        for host in hosts:
            _spread(prefetches, host, done / total, host.work / total)
            done += host.work
        for prefetch in prefetches:
            view = prefetch.operands[0].owner
            prefetch.erase()
            view.erase()


def _hosts(ops: Sequence[ir.Operation], vector_bytes: int) -> Iterator[_Host]:
    stack = [(loop,) for loop in reversed(_counted_loops(ops))]
    while stack:
        loops = stack.pop()
        body = [op.operation for op in body_of(loops[-1][0]).operations]
        if inner := [loop for loop in _counted_loops(body) if loop[1] > 1 or loops[-1][1] == 1]:
            stack += [(*loops, loop) for loop in reversed(inner)]  # type: ignore[misc]
        else:
            work = _LOOP_OPS + sum(_registers(op, vector_bytes) for op in body)
            yield _Host(loops, work * math.prod(trips for _, trips in loops))


def _counted_loops(ops: Sequence[ir.Operation]) -> list[tuple[ir.Operation, int]]:
    return [(op, trips) for op in ops if op.name == "scf.for" and (trips := _trips(op)) > 0]


def _trips(loop: ir.Operation) -> int:
    if marks.TRIPS in loop.attributes:
        return loop.attributes[marks.TRIPS].value
    bounds = list(loop.operands)[:3]
    return len(range(*map(constant_value, bounds))) if all(map(is_constant, bounds)) else 0


def _registers(op: ir.Operation, vector_bytes: int) -> int:
    if op.name in ("vector.broadcast", "vector.shuffle", "vector.bitcast") or len(op.results) != 1:
        return op.name == "vector.store"
    kind = op.result.type
    return -(-4 * kind.shape[0] // vector_bytes) if isinstance(kind, ir.VectorType) else 0


def _spread(prefetches: Sequence[ir.Operation], host: _Host, done: float, share: float) -> None:
    at = Cursor(ir.InsertionPoint.at_block_begin(body_of(host.loops[-1][0])))
    iteration = at.constant(0)
    for loop, trips in host.loops:
        counter = at.arith("divui", at.arith("subi", body_of(loop).arguments[0], loop.operands[0]), loop.operands[2])
        iteration = at.arith("addi", at.arith("muli", iteration, trips), counter)
    for prefetch in prefetches:
        view = prefetch.operands[0]
        (memory, first), (rows, run), stride = view.owner.operands, view.type.shape, strides_of(view)[0]
        line = CACHE_LINE * 8 // memory.type.element_type.width
        run += -run % line
        hints = {name: prefetch.attributes[name] for name in ("isWrite", "localityHint", "isDataCache")}
        step = min(math.ceil(rows * run * share / host.trips), _MOST_LINES * line)
        start = at.arith("addi", at.arith("muli", iteration, step), int(rows * run * done) // line * line)
        for offset in range(0, step, line):
            position = at.arith("addi", start, offset)
            if rows > 1:
                position = at.arith("addi", position, at.arith("muli", at.arith("divui", position, run), stride - run))
            at.op("memref.prefetch", [memory, at.arith("addi", first, position)], [], hints)
