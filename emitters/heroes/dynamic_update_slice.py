"""The dynamic-update-slice emitter: iterate over the update alone, and write into the operand's own buffer."""

from __future__ import annotations

from collections.abc import Container

from emitters.heroes.loop import needs_own_emitter
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion
from emitters.ir.in_place import first_conflict
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.statement import Statement, Write
from hlo.ir import Instruction
from indexing.reads import clamped_starts, identity_index, reshape_index


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    updates = [_without_reshapes(output, fusion.inputs) for output in fusion.outputs]
    if other := next((op for op in updates if op.opcode != "dynamic_update_slice" or op in fusion.inputs), None):
        return Refusal(f"the root {other.name} is not a dynamic-update-slice")
    if any(r not in fusion.outputs or r in stage.inputs for stage in fusion.stages for r in fusion.results):
        return Refusal("one stage of the fusion reads another's result")
    if refusal := needs_own_emitter(fusion):
        return refusal
    statements = [_update(op, output, set(fusion.inputs)) for op, output in zip(updates, fusion.outputs, strict=True)]
    targets = [_without_reshapes(op.operands[0], fusion.inputs) for op in updates]
    for op, output, target in zip(updates, fusion.outputs, targets, strict=True):
        if target not in fusion.inputs or targets.count(target) > 1:
            return Refusal(f"{op.name} does not update a buffer of its own")
        if conflict := first_conflict(statements, output, target, fusion.stored_shape):
            reader = updates[statements.index(conflict)]
            return Refusal(f"{reader.name} reads elements of {target.name} that {op.name} may overwrite")
    reason = f"{updates[0].name} reads nothing that another point overwrites, so it runs in place"
    aliases = {number: fusion.inputs.index(target) for number, target in enumerate(targets)}
    return KernelPlan(fusion, updates[0], backend.sweep(fusion, statements, tiles=True), reason, aliases)


def conflicts(op: Instruction, stored: Container[Instruction]) -> bool:
    """Whether computing the update or the starts of `op` reads its operand anywhere but where that point writes."""
    statement = _update(op, op, stored)
    return first_conflict([statement], op, op.operands[0], lambda value: value.shape.with_dims(value.dims)) is not None


def _update(op: Instruction, output: Instruction, stored: Container[Instruction]) -> Statement:
    update = op.operands[1]
    point, starts = identity_index(update.dims), clamped_starts(op.operands[2:], op.dims, update.dims)
    at = reshape_index(tuple(a + b for a, b in zip(starts, point, strict=True)), op.dims, output.dims)
    return Statement(update.dims, (Write(update, point, (output,), at),), stored)


def _without_reshapes(op: Instruction, stored: Container[Instruction]) -> Instruction:
    """The value whose bytes `op` has."""
    while op.opcode == "reshape" and op not in stored:
        op = op.operands[0]
    return op


EMITTER = Emitter("dynamic_update_slice", plan)
