"""The tiled emitter, for fusions with reuse to gain from: reductions, transposes, windows, scans and stencils.

One stage is tiled for registers. With several, a work group computes its tile of each stage in turn, and keeps the
values between them close by.
"""

from __future__ import annotations

from emitters.heroes.loop import needs_own_emitter
from emitters.heroes.tiled.reuse import reuse_in
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion
from emitters.ir.hero import find_hero
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Schedule
from emitters.ir.tile_axes import tile_axes


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    if refusal := needs_own_emitter(fusion):
        return refusal
    hero, stages = find_hero(fusion), fusion.stages
    scan = next((stage.hero for stage in stages if stage.hero.opcode == "cumulative"), None)
    schedule: Schedule | Refusal
    if hero.opcode == "dynamic_update_slice":
        return Refusal(f"{hero.name} writes only a part of its result")
    if len(stages) > 1:
        if scan:
            return Refusal(f"{scan.name} carries a value from one tile to the next")
        schedule, reason = backend.chain(fusion, tile_axes(stages)), f"its {len(stages)} stages share their tiles"
    elif scan:
        schedule, reason = backend.scan(scan), f"{scan.name} is a scan"
    elif reuse := reuse_in(stages[0], fusion.stored_shape):
        schedule, reason = backend.tile(fusion, stages[0]), f"it has {reuse}"
    else:
        return Refusal(f"{hero.name} has no reduction, transpose, window or stencil to gain reuse from")
    return schedule if isinstance(schedule, Refusal) else KernelPlan(fusion, hero, schedule, reason)


EMITTER = Emitter("tiled", plan)
