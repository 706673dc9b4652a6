"""The dynamic-update-slice emitter: iterate over the update alone, and write into the operand's own buffer."""

from __future__ import annotations

from collections.abc import Container

from emitters.cpu.nest import Write, emit_nest, plan_nest
from emitters.ir.accesses import trace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import Emitter, KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.stages import foreign_op
from emitters.values.kernel import KernelBuilder
from hlo.ir import Instruction
from indexing.expr import Index
from indexing.reads import clamped_starts, identity_index, linearize, reshape_index


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    found = in_place_writes(fusion)
    if isinstance(found, Refusal):
        return found
    updates, writes, aliases = found
    nests = [plan_nest(w.index, (), [w], set(fusion.inputs), fusion.stored_shape, config, tiles=True) for w in writes]
    return KernelPlan(fusion, updates[0], nests[0].work, tuple(nests), aliases)


def in_place_writes(fusion: Fusion) -> tuple[list[Instruction], list[Write], dict[int, int]] | Refusal:
    """The updates, what each writes and the inputs that become the outputs, if that is proved safe."""
    updates = [without_reshapes(output, fusion.inputs) for output in fusion.outputs]
    if other := next((op for op in updates if op.opcode != "dynamic_update_slice" or op in fusion.inputs), None):
        return Refusal(f"the root {other.name} is not a dynamic-update-slice")
    if len(fusion.results) > len(fusion.outputs) or any(
        r in stage.inputs for stage in fusion.stages for r in fusion.results
    ):
        return Refusal("one stage of the fusion reads another's result")
    if refusal := foreign_op(fusion):
        return refusal
    targets = [without_reshapes(op.operands[0], fusion.inputs) for op in updates]
    for op, target in zip(updates, targets, strict=True):
        if target not in fusion.inputs or targets.count(target) > 1:
            return Refusal(f"{op.name} does not update a buffer of its own")
        for reader in updates:
            if conflicts(reader, target, fusion.inputs, writes_it=reader is op):
                return Refusal(f"{reader.name} reads elements of {target.name} that {op.name} may overwrite")
    writes = []
    for output, op in zip(fusion.outputs, updates, strict=True):
        point, at = _window(op)
        writes.append(Write(op.operands[1], point, (output,), reshape_index(at, op.dims, output.dims)))
    return updates, writes, {number: fusion.inputs.index(target) for number, target in enumerate(targets)}


def emit(plan: KernelPlan, kernel: KernelBuilder) -> None:
    for nest in plan.schedule:
        emit_nest(kernel, nest, kernel.outputs)


def conflicts(op: Instruction, target: Instruction, stored: Container[Instruction], writes_it: bool = True) -> bool:
    """Whether computing the update or the starts of `op` reads `target` anywhere but where that point writes."""
    point, at = _window(op)
    values: list[tuple[Instruction, Index, Index | None]] = [(start, (), None) for start in op.operands[2:]]
    if any(array is target for array, _ in trace(values, stored).loads):
        return True
    written = linearize(at, op.dims) if writes_it else None
    loads = trace([(op.operands[1], point, None)], stored).loads
    return any(array is target and linearize(index, target.dims) is not written for array, index in loads)


def without_reshapes(op: Instruction, stored: Container[Instruction]) -> Instruction:
    """The value whose bytes `op` has."""
    while op.opcode == "reshape" and op not in stored:
        op = op.operands[0]
    return op


def _window(op: Instruction) -> tuple[Index, Index]:
    """An index into the update, and where that element lands."""
    window = op.operands[1].dims
    point = identity_index(window)
    return point, tuple(a + b for a, b in zip(clamped_starts(op.operands[2:], op.dims, window), point, strict=True))


EMITTER = Emitter("dynamic_update_slice", plan, emit)
