"""The CPU's tiles: a loop nest for each statement, chosen by the cost model."""

from __future__ import annotations

from collections.abc import Container, Sequence
from importlib import import_module

from emitters.cpu import chain, parts, scan
from emitters.cpu.lowering import CpuLowering
from emitters.cpu.nest.schedule import plan_nest
from emitters.cpu.overlap.schedule import overlapped_nest
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.plan import KernelDefinition, KernelPlan, Refusal
from emitters.ir.schedule import Schedule
from emitters.ir.statement import Statement, statement_of
from emitters.ir.tile_axes import TileAxis
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.frozen import frozen
from hlo.ir import Instruction


def _hero(name: str) -> Emitter:
    """The `EMITTER` of `emitters.heroes.<name>`, which is imported when a fusion first gets as far as asking it."""
    return Emitter(name, lambda *asked: import_module(f"emitters.heroes.{name}").EMITTER.plan(*asked))


_HEROES = (
    _hero("nanokernel"),
    _hero("tiled"),
    _hero("concatenate"),
    _hero("dynamic_update_slice"),
    _hero("loop"),
    _hero("scatter"),
    _hero("sort"),
    _hero("linalg"),
    _hero("decompose"),
    _hero("sparse"),
    _hero("fft"),
    _hero("draw"),
)


@frozen
class CpuBackend(Backend):
    """`linked` has the names of the shared functions that are compiled already."""

    linked: Container[str] = ()

    groups_can_wait = cuts_loops = True

    @property
    def emitters(self) -> Sequence[Emitter]:
        if not self.config.emitters:
            return _HEROES
        from emitters.heroes.outside import as_built_in

        return [*map(as_built_in, self.config.emitters), *_HEROES]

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
