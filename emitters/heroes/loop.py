"""The loop emitter: iterate over the results, and compute each element from its index. It takes what is left."""

from __future__ import annotations

from emitters.ir.fusion import Fusion
from emitters.ir.hero import find_hero
from emitters.ir.plan import Emitter, KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.stages import emit_in_sequence, foreign_op, plan_in_sequence


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    """Lanes run along the results only, so a reduction folds its elements one after another in each lane."""
    return foreign_op(fusion) or plan_in_sequence(fusion, find_hero(fusion), config, tiles=False)


EMITTER = Emitter("loop", plan, emit_in_sequence)
