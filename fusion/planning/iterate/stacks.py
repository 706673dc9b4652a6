"""Stacks: the carries that a loop writes one row of on each trip, and never reads, as `scan` does its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import everywhere, rewrite, with_carries
from hlo.passes.simplify.induction import analyze_induction, constant_range

_MOST_INDEX_OPS = 8


class Counter(NamedTuple):
    """On trip k it is `first + k * step`."""

    first: int
    step: int


def counters(loop: Instruction) -> tuple[int | None, dict[Instruction, Counter]]:
    """The number of trips, and those parameters of the body that count from a constant and never wrap."""
    induction = analyze_induction(loop, constant_range)
    found = {}
    for number, step in induction.steps.items():
        if (first := ops.splat_value(loop.operands[number])) is not None and number in induction.ranges:
            found[loop["body"].parameters[number]] = Counter(int(first), step)
    return induction.trips, found


def is_write_only(loop: Instruction, number: int) -> bool:
    body, condition = loop["body"], loop["condition"]
    root, parameter = body.roots[number], body.parameters[number]
    updates = (
        root.opcode == "dynamic_update_slice" and root.operands[0] is parameter and root.operands[1] is not parameter
    )
    once = body.users[parameter] == [root] and not body.users[root] and body.roots.count(root) == 1
    return updates and once and parameter not in body.roots and not condition.users[condition.parameters[number]]


def rows_written(loop: Instruction, number: int) -> tuple[int, range] | None:
    """For a stack whose trips write apart: the axis along which they do, and where each of them starts."""
    trips, counting = counters(loop)
    if not trips or not is_write_only(loop, number):
        return None
    update = loop["body"].roots[number]
    for axis, start in enumerate(update.operands[2:]):
        if (position := affine(start, counting, trips)) and position.step:
            starts, height = (
                range(position.first, position.first + trips * position.step, position.step),
                update.operands[1].dims[axis],
            )
            if (
                height <= abs(starts.step)
                and 0 <= min(starts[0], starts[-1]) <= max(starts[0], starts[-1]) <= update.dims[axis] - height
            ):
                return axis, starts
    return None


def is_overwritten(loop: Instruction, number: int) -> bool:
    """Whether the loop writes every element of a carry, and reads none."""
    found = rows_written(loop, number)
    update = loop["body"].roots[number]
    return found is not None and len(found[1]) * update.operands[1].shape.size == update.shape.size


def allocate(like: Instruction) -> Instruction:
    return Instruction("allocate", like.shape, name=like.name, source=like.source)


def with_invariants(loop: Instruction, body: Computation, added: Mapping[Instruction, Instruction]) -> Instruction:
    """The loop with a new body, which also reads the parameters that are the keys of `added`."""
    return with_carries(loop, body, list(added), list(added.values()), list(added))


def skip_dead_fills(computation: Computation) -> Computation:
    """A stack that is overwritten needs no initial value."""

    def rule(op: Instruction) -> Instruction | None:
        dead = [n for n in range(len(op.operands)) if is_overwritten(op, n)] if op.opcode == "while" else []
        return op.replace(allocate(x) if n in dead else x for n, x in enumerate(op.operands)) if dead else None

    return everywhere(computation, lambda inner: rewrite(inner, rule), ("while", "case"))


def affine(
    value: Instruction, counting: dict[Instruction, Counter], trips: int, depth: int = _MOST_INDEX_OPS
) -> Counter | None:
    """An integer scalar as a function of the trip, if it is linear in that and stays within its type."""
    if value in counting:
        return counting[value]
    if not value.dtype.is_integer or not depth:
        return None
    if (constant := ops.splat_value(value)) is not None:
        return Counter(int(constant), 0)
    if value.opcode not in ("add", "subtract", "multiply", "convert"):
        return None
    parts = [part for operand in value.operands if (part := affine(operand, counting, trips, depth - 1))]
    if len(parts) < len(value.operands) or (value.opcode == "multiply" and parts[0].step and parts[1].step):
        return None
    a, b = parts[0], parts[-1]
    found = {
        "add": Counter(a.first + b.first, a.step + b.step),
        "subtract": Counter(a.first - b.first, a.step - b.step),
        "multiply": Counter(a.first * b.first, a.first * b.step + a.step * b.first),
        "convert": a,
    }[value.opcode]
    low, high = value.dtype.integer_range
    return found if all(low <= found.first + k * found.step <= high for k in (0, trips - 1)) else None
