"""Move work that is the same on every trip out of while loops."""

from __future__ import annotations

from hlo import ops
from hlo.ir import Computation, Instruction, copied
from hlo.passes.rewrite import everywhere, rewrite, substituted, with_carries

_FREE_TO_REPEAT = frozenset(("parameter", "constant", "iota", "broadcast", "reshape", "slice"))
# An estimate: a value this small is worth keeping even when it is larger than what it was computed from.
_MAX_INFLATED_BYTES = 1024


def hoist_invariants(computation: Computation) -> Computation:
    """Innermost loops first, so that work can leave several loops. Each hoisted value becomes an unchanging carry."""

    def hoist_loops(outer: Computation) -> Computation:
        effects = set(outer.effects)
        if not any(op.opcode == "while" and op not in effects for op in outer.instructions):
            return outer
        return rewrite(outer, _hoist)

    return everywhere(computation, hoist_loops, ("while", "case"))


def _worth_hoisting(body: Computation) -> list[Instruction]:
    """The invariant values nearest to the rest of the body that take no more memory than their inputs."""
    # For each invariant value, the bytes that it is computed from or that it takes itself, whichever is less.
    footprint = {p: p.shape.bytes for p, root in zip(body.parameters, body.roots, strict=True) if p is root}
    for op in body.instructions:
        runs_anywhere = op.kind != "control" or op.opcode == "get_tuple_element"
        if op.opcode != "parameter" and runs_anywhere and all(operand in footprint for operand in op.operands):
            size = sum(shape.bytes for shape in op.shapes)
            inputs = sum(footprint[operand] for operand in set(op.operands))
            footprint[op] = min(size, inputs) if op.kind in ("elementwise", "movement") or op.opcode == "iota" else size

    def is_read_anyway(value: Instruction) -> bool:
        return ops.splat_value(value) is not None or any(user not in footprint for user in body.users[value])

    needed, hoisted = {*body.roots, *body.effects}, []
    for op in reversed(body.instructions):
        if op not in needed:
            continue
        computed = op in footprint and op.opcode not in _FREE_TO_REPEAT
        if op.opcode == "compare" and op.dims and all(map(is_read_anyway, op.operands)):
            computed = False  # a stored predicate costs more to load and widen than a compare does
        if computed and op.shape.bytes <= max(footprint[op], _MAX_INFLATED_BYTES):
            hoisted.append(op)
        else:
            needed.update(op.operands)
    return hoisted[::-1]


def _hoist(loop: Instruction) -> list[Instruction] | None:
    if loop.opcode != "while" or loop["body"].effects or loop["condition"].effects:
        return None
    body, count = loop["body"], len(loop.shapes)
    if not (hoisted := _worth_hoisting(body)):
        return None
    outside = copied(hoisted, dict(zip(body.parameters, loop.operands, strict=True)))

    carries = {value: ops.parameter(count + n, value.shape, value.name) for n, value in enumerate(hoisted)}
    added = list(carries.values())
    return ops.results(with_carries(loop, substituted(body, carries), added, outside, added))[:count]
