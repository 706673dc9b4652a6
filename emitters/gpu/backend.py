"""The tiles of a GPU, where a kernel is one launch whose groups cannot wait for each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from emitters.gpu import fft, linalg, matmul, scatter, sort
from emitters.gpu.columns import plan_columns
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.lowering import GpuLowering
from emitters.gpu.rows import plan_rows, runs_along_rows
from emitters.gpu.scan import plan_scan
from emitters.gpu.sweep import plan_sweep
from emitters.gpu.target import gpu_of
from emitters.gpu.transpose import plan_transpose
from emitters.heroes import concatenate, dynamic_update_slice, loop, tiled
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.plan import KernelDefinition, KernelPlan, Refusal
from emitters.ir.reductions import folds
from emitters.ir.schedule import Schedule
from emitters.ir.statement import Statement
from emitters.ir.target import Tuning
from emitters.ir.tile_axes import TileAxis, own_axes
from emitters.values.site import Site
from hlo.errors import FusionError
from hlo.ir import Instruction

_HEROES = (matmul, tiled, concatenate, dynamic_update_slice, loop, scatter, sort, linalg, fft)


class GpuBackend(Backend):
    groups_can_wait = cuts_loops = False

    def tuned(self, tuning: Tuning) -> Self:
        tuned, threads = super().tuned(tuning), tuning.group_threads
        return (
            replace(tuned, config=replace(tuned.config, target=gpu_of(self.config).for_team(threads)))
            if threads
            else tuned
        )

    @property
    def emitters(self) -> Sequence[Emitter]:
        if outside := self.config.emitters:
            raise FusionError(f"the emitter {outside[0].name} writes CPU code, not {self.config.target.name}")
        return [hero.EMITTER for hero in _HEROES]

    def sweep(self, fusion: Fusion, statements: Sequence[Statement], tiles: bool = False) -> Schedule:
        return plan_sweep(fusion, statements, self.config)

    def tile(self, fusion: Fusion, stage: Stage) -> Schedule | Refusal:
        if folds(stage.hero):
            return plan_columns(stage, self.config) or plan_rows([stage], own_axes(stage), self.config)
        return plan_transpose(fusion, stage, self.config) or Refusal(f"{stage.hero.name} has no square to transpose")

    def chain(self, fusion: Fusion, axes: Sequence[TileAxis]) -> Schedule | Refusal:
        return plan_rows(fusion.stages, axes, self.config)

    def chain_pays(self, stages: Sequence[Stage], axes: Sequence[TileAxis]) -> bool:
        fits = not isinstance(plan_rows(stages, axes, self.config), Refusal)
        return fits and all(runs_along_rows(stage) for stage in stages if folds(stage.hero))

    def scan(self, op: Instruction) -> Schedule:
        return plan_scan(op, self.config)

    def lower(self, plan: KernelPlan, name: str, alignments: Sequence[int] | None = None) -> KernelDefinition:
        """Every buffer on a device has the same alignment."""
        kernel = GpuKernel(plan, name, self.tuned(Tuning(group_threads=plan.tuning.group_threads)).config)
        GpuLowering(kernel).walk(plan.schedule, [Site()])
        return kernel.finish()
