"""The loop emitter: iterate over the results, and compute each element from its index. It takes what is left."""

from __future__ import annotations

from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import in_turn
from emitters.ir.fusion import Fusion
from emitters.ir.hero import find_hero
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Allocate, Storage
from emitters.ir.statement import statement_of


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    """Each stage runs in full before the next. Each result of a reduction folds its elements one after another."""
    if refusal := needs_own_emitter(fusion):
        return refusal
    if len(fusion.stages) > 1 and not backend.groups_can_wait:
        return Refusal("its stages would have to wait for each other")
    schedule = in_turn(*(
        backend.scan(stage.hero) if stage.hero.opcode == "cumulative" else backend.sweep(fusion, [statement_of(stage)])
        for stage in fusion.stages
    ))  # fmt: skip
    for result in reversed(fusion.results):
        if result not in fusion.outputs:
            schedule = (Allocate(result, Storage.ARENA, fusion.stored_shape(result), schedule),)
    return KernelPlan(fusion, find_hero(fusion), schedule, "each element is computed from its index")


def needs_own_emitter(fusion: Fusion) -> Refusal | None:
    """A refusal if some op of the fusion cannot be computed at an index."""
    for op in fusion.instructions:
        if op.kind in ("hero", "control") and op.opcode not in ("cumulative", "get_tuple_element"):
            return Refusal(f"{op.name} is a {op.opcode}, which is not computed element by element")
    return None


EMITTER = Emitter("loop", plan)
