"""What a hero asks of a kind of machine: its tiles. The same object lowers the schedule that comes of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

from emitters.ir.fusion import Fusion, Stage
from emitters.ir.plan import KernelDefinition, KernelPlan, Refusal
from emitters.ir.schedule import Schedule
from emitters.ir.statement import Statement
from emitters.ir.target import Config, Overlap, Tuning, Variant
from emitters.ir.tile_axes import TileAxis
from hlo.frozen import frozen
from hlo.ir import Instruction


class Emitter(NamedTuple):
    """`plan` is pure."""

    name: str
    plan: Callable[[Fusion, Backend], KernelPlan | Refusal]


@frozen
class Backend(ABC):
    """`config` has the user's options. The other fields are the compiler's own, for the kernel in hand.

    `code_price` is the cycles that each further instruction has to save, beyond the models' own least. `repeats` is
    about how often a kernel runs that serves one tile of a loop, which is what its code has to pay for.
    """

    config: Config
    tuning: Tuning = Tuning()
    code_price: float = 0
    repeats: int = 1
    in_team: bool = False  # in a loop whose kernels share out their work among threads

    groups_can_wait: ClassVar[bool]  # whether a barrier may stand between the group loops of one kernel
    cuts_loops: ClassVar[bool]  # whether `sweep` cuts a loop where a pad or a concatenate changes branch

    def tuned(self, tuning: Tuning) -> Self:
        config = self.config if tuning.variant is None else replace(self.config, variant=tuning.variant)
        return replace(self, config=config, tuning=tuning)

    @property
    def overlap(self) -> Overlap | None:
        """What is asked for. None leaves it to the cost model."""
        if self.tuning.overlap is not None or self.config.variant == Variant.AUTO:
            return self.tuning.overlap
        return Overlap.STAGED if self.config.variant == Variant.DOUBLE_BUFFER else Overlap.NONE

    @property
    @abstractmethod
    def emitters(self) -> Sequence[Emitter]:
        """In the order in which they are asked."""

    @abstractmethod
    def sweep(self, fusion: Fusion, statements: Sequence[Statement], tiles: bool = False) -> Schedule:
        """Every point of statements that do not depend on each other.

        Each result of a reduction folds in order, unless `tiles` leaves the backend free to regroup and to transpose.
        """

    def fill(self, fusion: Fusion, value: Instruction, target: Instruction) -> Schedule:
        """All of `value` into the buffer of `target`, as a step of a kernel whose time goes elsewhere."""
        plain = replace(self, tuning=replace(self.tuning, overlap=Overlap.NONE))
        return plain.sweep(fusion, [Statement.storing(value, target, set(fusion.inputs))], tiles=True)

    @abstractmethod
    def tile(self, fusion: Fusion, stage: Stage) -> Schedule | Refusal:
        """A stage that has reuse to gain from. Lanes or threads may share a reduction."""

    @abstractmethod
    def chain(self, fusion: Fusion, axes: Sequence[TileAxis]) -> Schedule | Refusal:
        """Each work group takes one tile along `axes` through all the stages."""

    @abstractmethod
    def chain_pays(self, stages: Sequence[Stage], axes: Sequence[TileAxis]) -> bool:
        """Whether the planner should form a fusion of these stages."""

    @abstractmethod
    def scan(self, op: Instruction) -> Schedule:
        """A cumulative op."""

    @abstractmethod
    def lower(self, plan: KernelPlan, name: str, alignments: Sequence[int] | None = None) -> KernelDefinition:
        """In the current MLIR context. `alignments` has the bytes that each argument is aligned to."""
