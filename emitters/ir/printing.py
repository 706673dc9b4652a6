"""A schedule as indented text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from emitters.ir.schedule import (
    Allocate,
    Barrier,
    Carry,
    Compute,
    Fetch,
    Function,
    Loop,
    Opaque,
    Primitive,
    Role,
    Schedule,
    Where,
)
from hlo.ir import Instruction
from indexing.expr import Expr, substitute


def schedule_lines(schedule: Schedule, indent: str = "", folding: bool = False) -> Iterator[str]:
    inner = indent + "  "
    for node in schedule:
        match node:
            case Loop(role=Role.GROUP, count=1):
                yield f"{indent}one group:"
                yield from schedule_lines(node.body, inner)
            case Loop():
                yield f"{indent}{_loop(node)}:"
                yield from schedule_lines(node.body, inner, folding)
            case Where(variable, position, bounds, body):
                named = position if position.atom is variable or variable.low == variable.high else None
                subject = f"{variable} = {position}" if named is None else named
                yield f"{indent}where {subject} is {f'in {_span(bounds)}' if len(bounds) > 1 else bounds.start}:"
                yield from schedule_lines(body, inner, folding)
            case Carry(body, result):
                yield f"{indent}carry {', '.join(write.value.name for write in result.statement.writes)}:"
                yield from schedule_lines(body, inner, True)
                yield from schedule_lines((result,), indent)
            case Allocate(array, storage, shape, body):
                yield f"{indent}allocate {array.name}: {shape} in {storage.value}"
                yield from schedule_lines(body, indent)
            case Fetch(transfers, _, body):
                windows = ", ".join(f"{w.rows.length} x {w.run.length} of {w.array.name}" for w in transfers.windows)
                yield f"{indent}{'double-buffer' if transfers.staged else 'prefetch the next'} {windows}"
                yield from schedule_lines(body, indent)
            case Function(name, _, body):
                yield f"{indent}function {name}:"
                yield from schedule_lines(body, inner)
            case Compute(_, point, ranges) if folding:
                yield f"{indent}fold in [{_listed(point)}] at [{_listed(ranges)}]"
            case Compute(statement, point):
                values = statement.variables_at(point)
                stores = (_element(t, substitute(w.at, values)) for w in statement.writes for t in w.targets)
                yield f"{indent}write {', '.join(stores)}"
            case Primitive(name):
                stores = (_element(access.array, access.index) for access in node.writes)
                yield f"{indent}{name}" + (f" -> {', '.join(stores)}" if node.writes else "")
            case Barrier():
                yield f"{indent}barrier"
            case Opaque():
                yield from (indent + line for line in (f"the emitter's own loops: {node.work}", *node.notes))


def _loop(loop: Loop) -> str:
    start, bounds = loop.start, loop.bounds
    stop = start + loop.count if loop.stop is None else loop.stop
    if start.is_constant and stop.is_constant:
        text = _span(range(max(start.low, bounds.start), min(stop.low, bounds.stop)))
    else:
        text = f"{start} .. {stop}" if loop.stop is not None else f"{start} + 0..{loop.count}"
        clipped = loop.role is Role.SERIAL and (start.low < bounds.start or stop.high > bounds.stop)
        text += f", within {_span(bounds)}" if clipped else ""
    text += f", {loop.stride} threads apart" if loop.stride > 1 else ""
    return f"{loop.role.value} {loop.variable} in {text}" + (f", unrolled by {loop.unroll}" if loop.unroll > 1 else "")


def _span(values: range) -> str:
    return f"{values.start}..{values.stop}"


def _listed(index: Sequence[Expr]) -> str:
    return ", ".join(map(str, index))


def _element(array: Instruction, index: Sequence[Expr]) -> str:
    return f"{array.name}[{_listed(index)}]"
