"""The choices that the tuner tries for a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.cpu.nest.unroll import FACTORS
from emitters.ir.plan import KernelPlan
from emitters.ir.target import Config, Overlap, Variant

_TILE_SCALES = (0.25, 0.5, 1, 2, 4)  # of the L1 cache
_BLOCK_VECTORS = (2, 3, 4, 1, 5, 6)


def knobs(plan: KernelPlan, config: Config) -> dict[str, Sequence[int]]:
    """Fields of `Tuning` with their values. Those that tend to matter most come first, in case time runs out."""
    found: dict[str, Sequence[int]] = {}
    if plan.emitter == "nanokernel":
        found["block_vectors"] = _BLOCK_VECTORS
    found["overlap"] = tuple(Overlap)
    found["unroll"] = FACTORS if plan.emitter != "tiled" else (*FACTORS, 16)
    found["tile_bytes"] = [int(scale * config.target.l1_bytes) for scale in _TILE_SCALES]
    if config.threaded:
        found["variant"] = (Variant.VECTOR,)
    return found
