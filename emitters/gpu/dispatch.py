"""The GPU emitters, in the order in which they are asked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from emitters.gpu import columns, matmul, rows, scan, scatter, sweep, transpose
from emitters.gpu.kernel import GpuKernel
from emitters.ir.fusion import Fusion
from emitters.ir.hero import find_hero
from emitters.ir.plan import KernelDefinition, KernelPlan, Refusal
from emitters.ir.target import Config
from hlo.errors import UnsupportedError


class GpuEmitter(NamedTuple):
    name: str
    plan: Callable[[Fusion, Config], KernelPlan | Refusal]
    emit: Callable[[KernelPlan, GpuKernel], None]


EMITTERS = (
    GpuEmitter("matmul", matmul.plan, matmul.emit),
    GpuEmitter("column_reduction", columns.plan, columns.emit),
    GpuEmitter("row_reduction", rows.plan, rows.emit),
    GpuEmitter("dynamic_update_slice", sweep.plan_update, sweep.emit),
    GpuEmitter("concatenate", sweep.plan_concatenate, sweep.emit),
    GpuEmitter("transpose", transpose.plan, transpose.emit),
    GpuEmitter("loop", sweep.plan_loop, sweep.emit),
    GpuEmitter("scatter", scatter.plan, scatter.emit),
    GpuEmitter("scan", scan.plan, scan.emit),
)


def classify(fusion: Fusion, config: Config) -> KernelPlan:
    """The plan of the first emitter that takes `fusion`, with the reasons of those that did not."""
    refusals: list[tuple[str, str]] = []
    for emitter in EMITTERS:
        plan = Refusal("it is disabled") if emitter.name in config.disable else emitter.plan(fusion, config)
        if isinstance(plan, KernelPlan):
            return replace(plan, emitter=emitter.name, refusals=tuple(refusals))
        refusals.append((emitter.name, plan.reason))
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals)
    raise UnsupportedError(f"no emitter for target {config.target.name} takes it ({reasons})", find_hero(fusion))


def emit_kernel(plan: KernelPlan, name: str, config: Config) -> KernelDefinition:
    """In the current MLIR context."""
    kernel = GpuKernel(plan, name, config)
    with kernel.launch():
        next(emitter for emitter in EMITTERS if emitter.name == plan.emitter).emit(plan, kernel)
    return kernel.finish()
