"""A recurrence through a table, `x[k] = f(x[k - 1])`, carries its last slice and does not read it back.

A load waits long for a narrower or masked store before it. A table that is then only written is a plain stack.
"""

from __future__ import annotations

from fusion.planning.iterate.stacks import Counter, affine, counters
from hlo import ops
from hlo.ir import Instruction, copied
from hlo.passes.rewrite import substituted, with_carries

_MOST_BYTES = 256  # of a slice, so that it stays in registers


def forward_slices(loop: Instruction) -> list[Instruction] | None:
    """The results of the loop with one more carry for each slice that reads what the trip before wrote."""
    if loop.opcode != "while" or "form" in loop.attributes or not (found := _reads_of_last_writes(loop)):
        return None
    body, carries = loop["body"], [ops.parameter(-1, read.shape, read.name) for read in found]
    inits = copied(list(found), dict(zip(body.parameters, loop.operands, strict=True)))
    longer = with_carries(loop, body, carries, inits, list(found.values()))
    forwarding = longer.replace(body=substituted(longer["body"], dict(zip(found, carries, strict=True))))
    return ops.results(forwarding)[: len(loop.shapes)]


def _reads_of_last_writes(loop: Instruction) -> dict[Instruction, Instruction]:
    """Each such `dynamic_slice`, with the update. Starts that are equal are clamped alike, so any range will do."""
    body = loop["body"]
    pairs = [
        (read, update)
        for table, update in zip(body.parameters, body.roots, strict=True)
        if update.opcode == "dynamic_update_slice" and update.operands[1].shape.bytes <= _MOST_BYTES
        for read in body.users[table]
        if read.opcode == "dynamic_slice" and read.operands[0] is table and read.dims == update.operands[1].dims
    ]
    trips, counting = counters(loop) if pairs else (None, {})

    def follows(read: Instruction, written: Instruction) -> bool:
        late, early = (affine(start, counting, trips or 0) for start in (read, written))
        return early is not None and late == Counter(early.first - early.step, early.step)

    return {
        read: update.operands[1]
        for read, update in pairs
        if trips and all(map(follows, read.operands[1:], update.operands[2:]))
    }
