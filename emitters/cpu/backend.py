"""The CPU's tiles: a loop nest for each statement, chosen by the cost model."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from emitters.cpu import chain, parts, scan
from emitters.cpu.lowering import CpuLowering
from emitters.cpu.nest.schedule import plan_nest
from emitters.cpu.overlap.schedule import overlapped_nest
from emitters.heroes import (
    concatenate,
    decompose,
    draw,
    dynamic_update_slice,
    fft,
    linalg,
    loop,
    nanokernel,
    outside,
    scatter,
    sort,
    sparse,
    tiled,
)
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.plan import KernelDefinition, KernelPlan, Refusal
from emitters.ir.schedule import Schedule
from emitters.ir.statement import Statement, statement_of
from emitters.ir.tile_axes import TileAxis
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.ir import Instruction

_HEROES = (
    nanokernel,
    tiled,
    concatenate,
    dynamic_update_slice,
    loop,
    scatter,
    sort,
    linalg,
    decompose,
    sparse,
    fft,
    draw,
)


@dataclass(frozen=True)
class CpuBackend(Backend):
    """`linked` has the names of the shared functions that are compiled already."""

    linked: Container[str] = ()

    groups_can_wait = cuts_loops = True

    @property
    def emitters(self) -> Sequence[Emitter]:
        return [*map(outside.as_built_in, self.config.emitters), *(hero.EMITTER for hero in _HEROES)]

    def sweep(self, fusion: Fusion, statements: Sequence[Statement], tiles: bool = False) -> Schedule:
        if len(statements) > parts.MOST_NESTS and len({statement.targets for statement in statements}) == 1:
            return parts.in_functions(fusion, statements, self)
        nests = (plan_nest(statement, fusion.stored_shape, self, tiles) for statement in statements)
        return tuple(node for nest in nests if nest for node in overlapped_nest(nest, fusion, self))

    def tile(self, fusion: Fusion, stage: Stage) -> Schedule | Refusal:
        return self.sweep(fusion, [statement_of(stage)], tiles=True)

    def chain(self, fusion: Fusion, axes: Sequence[TileAxis]) -> Schedule | Refusal:
        return chain.plan_chain(fusion, axes, self)

    def chain_pays(self, stages: Sequence[Stage], axes: Sequence[TileAxis]) -> bool:
        return chain.chain_pays(stages, axes, self.config.target)

    def scan(self, op: Instruction) -> Schedule:
        return scan.plan_scan(op, self.config)

    def lower(self, plan: KernelPlan, name: str, alignments: Sequence[int] | None = None) -> KernelDefinition:
        kernel = KernelBuilder(plan, name, self.tuned(plan.tuning).config, alignments)
        kernel.builder.linked = self.linked
        CpuLowering(kernel).walk(plan.schedule, [Site()])
        return kernel.finish()
