"""The tiled emitter, for fusions with reuse to gain from: reductions, transposes, windows, scans and stencils.

One stage is tiled for registers. Several stages are also tiled for the cache: a work group computes its tile of each
stage in turn, and keeps the values between them in scratch.
"""

from __future__ import annotations

from emitters.cpu.chain import Chain, emit_chain, plan_chain
from emitters.cpu.reuse import has_reuse
from emitters.ir.fusion import Fusion
from emitters.ir.hero import find_hero
from emitters.ir.plan import Emitter, KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.stages import emit_in_sequence, foreign_op, plan_in_sequence
from emitters.values.kernel import KernelBuilder


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    if refusal := foreign_op(fusion):
        return refusal
    hero = find_hero(fusion)
    if hero.opcode == "dynamic_update_slice":
        return Refusal(f"{hero.name} writes only a part of its result")
    if len(fusion.stages) > 1:
        return plan_chain(fusion, hero, config)
    if not has_reuse(fusion.stages[0], fusion.stored_shape):
        return Refusal(f"{hero.name} has no reduction, transpose, window or stencil to gain reuse from")
    return plan_in_sequence(fusion, hero, config, tiles=True)


def emit(plan: KernelPlan, kernel: KernelBuilder) -> None:
    (emit_chain if isinstance(plan.schedule, Chain) else emit_in_sequence)(plan, kernel)


EMITTER = Emitter("tiled", plan, emit)
