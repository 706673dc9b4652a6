"""Whether a kernel does what its plan says: the groups that it runs, and the elements that it stores."""

from __future__ import annotations

import math

from emitters.ir.plan import KernelPlan
from emitters.ir.reductions import fold_length
from emitters.ir.schedule import Opaque, Primitive, Repeats, forks, group_count, nodes
from emitters.ir.work import write_counts
from fusion.testing.stores import StoreRecord

_MOST_IDLE = 64  # work dimensions may cover this many times the points that there are: a vector, for one element


def broken_promise(plan: KernelPlan, record: StoreRecord) -> str | None:
    leaves = [node for node, _ in nodes(plan.schedule)]
    if any(isinstance(node, Opaque) for node in leaves):
        return _against_declaration(plan, record)
    planned = [count for count in map(group_count, forks(plan.schedule)) if count > 1]
    if planned != list(record.groups):
        return f"runs loops of {list(record.groups)} work groups, and its schedule has {planned}"
    if unproved := plan.unproved_write():
        return f"has a schedule in which {unproved}"
    repeats = {node.repeats for node in leaves if isinstance(node, Primitive)}
    for value, output in zip(plan.fusion.outputs, record.outputs, strict=True):
        counts = write_counts(plan.schedule, value)
        if Repeats.COMBINE in repeats:
            continue
        if output.in_place:  # where an update lands is data
            if counts.sum() != output.most.sum():
                return f"stores {output.most.sum():,} elements of {value.name}, and its schedule has {counts.sum():,}"
        elif Repeats.OVERLAP not in repeats and (differs := counts != output.most).any():
            return f"does not store {output.describe(differs)}, as often as its schedule says"
    return None


def _against_declaration(plan: KernelPlan, record: StoreRecord) -> str | None:
    """An emitter with loops of its own declares its work dimensions. One with no tile says nothing of their size."""
    work = plan.work
    if not any(0 <= work.groups - count <= 1 for count in record.groups or [1]):  # a ragged group may follow the loop
        return f"declares {work}, and runs {' and '.join(map(str, record.groups)) or 1} work groups"
    covered = work.groups * work.items * math.prod(work.tile)
    least = max(value.shape.size for value in plan.fusion.outputs)
    most = max(op.shape.size * fold_length(op) for op in (*plan.fusion.inputs, *plan.fusion.instructions))
    if work.tile and not least <= covered <= _MOST_IDLE * max(1, most):
        return f"declares {work}, which covers {covered:,} elements, and writes {least:,}"
    return None
