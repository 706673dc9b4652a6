"""Sending calls to XLA's own thread, so that Python runs ahead of them and Ctrl-C need not wait.

XLA runs an executable on the calling thread if it counts under 1,000 flops in it, and it counts none in a custom call.
That saves two switches of thread, so a call that is provably short is left so. Any other is given flops to count.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from emitters.ir.target import Target
from emitters.model.machines import machine_of
from emitters.model.work import longest_cycles
from fusion.jax_backend import stablehlo
from fusion.jax_backend.parts import Part

# Half a millisecond on two cores. From here on the two switches of thread, some 20 us, are lost in the noise of a call.
_SHORT_CYCLES = 3_000_000

COUNTED_FLOPS = 2048


def are_short(parts: Sequence[Part], target: Target) -> bool:
    entries = [(part.module.entry, part.donated) for part in parts]
    written = sum(root.shape.bytes for entry, kept in entries for n, root in enumerate(entry.roots) if n not in kept)
    computing = sum(longest_cycles(entry, target) for entry, _ in entries)
    return computing + written / machine_of(target).l3.bytes_per_cycle < _SHORT_CYCLES


def add_flops_to_count(main: Any, key: int) -> None:
    """Add a branch that is never taken. An all-reduce has flops but, unlike arithmetic, no code for XLA to compile."""
    f32, scalar = ir.F32Type.get(), ir.RankedTensorType.get([], ir.F32Type.get())
    array, flag = ir.RankedTensorType.get([COUNTED_FLOPS], f32), ir.DenseElementsAttr.get(np.array(False))
    create = ir.Operation.create
    with ir.InsertionPoint(stablehlo.terminator(stablehlo.body_of(main))):
        never = create("stablehlo.constant", [flag.type], attributes={"value": flag}).result
        opaque = create("stablehlo.optimization_barrier", [never.type], [never]).result
        branch = create("stablehlo.if", [], [opaque], regions=2)
    untaken, taken = (ir.InsertionPoint(region.blocks.append()) for region in branch.regions)
    source = stablehlo.create_call([], [array], untaken)
    groups = {"replica_groups": ir.DenseIntElementsAttr.get(np.zeros((1, 1), np.int64))}
    total = create("stablehlo.all_reduce", [array], [source.result], groups, regions=1, ip=untaken)
    reducer = total.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(reducer):
        create("stablehlo.return", [], [create("stablehlo.add", [scalar], list(reducer.arguments)).result])
    for call in (source, stablehlo.create_call([total.result], [], untaken)):  # these keep it from being dead code
        stablehlo.bind_call(call, key, True, {})
    for at in (untaken, taken):
        create("stablehlo.return", ip=at)
