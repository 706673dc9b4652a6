"""What an emitter decides, and the kernel that comes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from emitters.ir.fusion import Fusion
from emitters.ir.in_place import safe_aliases
from emitters.ir.printing import schedule_lines
from emitters.ir.schedule import Allocate, Fetch, Node, Parent, Schedule, Storage, nodes
from emitters.ir.target import Tuning
from emitters.ir.work import WorkMap, unproved_write, work_dimensions, work_maps
from hlo.frozen import frozen
from hlo.ir import Instruction, post_order
from hlo.shape import Shape
from indexing.work import WorkDimensions

if TYPE_CHECKING:
    from mlir import ir

_PRICE_SLACK = 8  # a price is an estimate, and a second kernel costs more code than a higher one would save


@frozen
class Refusal:
    """Why an emitter passes a fusion on to the next one."""

    reason: str


class Thrift(NamedTuple):
    """The fields of a `Backend` that say how much code a kernel may have."""

    code_price: float = 0
    repeats: int = 1

    def covers(self, other: Thrift) -> bool:
        """Whether a kernel that is planned so gets about as much code as it would under `other`, or more."""
        own, theirs = ((each.code_price + 1) / each.repeats for each in (self, other))
        return own <= _PRICE_SLACK * theirs


@frozen
class KernelPlan:
    """How a fusion becomes a kernel, and the `reason` why the emitter took it.

    `aliases` maps an output's number to the number of the input whose buffer it must be. The driver first copies an
    input that is still needed. With an `original`, the schedule is that plan's, and speaks of its equal fusion.
    """

    fusion: Fusion
    hero: Instruction
    schedule: Schedule
    reason: str
    aliases: Mapping[int, int] = field(default_factory=dict)
    emitter: str = ""  # this and the rest are filled in by `dispatch.classify`
    refusals: tuple[tuple[str, str], ...] = ()
    tuning: Tuning = field(default_factory=Tuning)
    thrift: Thrift = Thrift()
    original: KernelPlan | None = None

    def for_twin(self, fusion: Fusion) -> KernelPlan:
        """The same plan for a fusion with the same key."""
        own, theirs = (post_order(each.results, set(each.inputs)) for each in (self.fusion, fusion))
        return replace(self, fusion=fusion, hero=theirs[own.index(self.hero)], original=self)

    def to_emit(self) -> KernelPlan:
        """This plan with the fusion that its schedule speaks of."""
        return replace(self.original, aliases=self.aliases) if self.original else self

    @cached_property
    def work(self) -> WorkDimensions:
        return work_dimensions(self.schedule)

    @cached_property
    def may_alias(self) -> tuple[tuple[int, int], ...]:
        """The (output, input) pairs that are proved safe to share a buffer."""
        return self.original.may_alias if self.original else safe_aliases(self.schedule, self.fusion)

    @cached_property
    def in_arena(self) -> tuple[Allocate, ...]:
        """The arrays that all work groups share. They are the kernel's last arguments."""
        found = (node for node, _ in nodes(self.schedule) if isinstance(node, Allocate))
        return tuple(node for node in found if node.storage is Storage.ARENA)

    @property
    def temporaries(self) -> tuple[Shape, ...]:
        return tuple(node.shape for node in self.in_arena)

    @cached_property
    def scratch_bytes(self) -> int:
        """The most that one thread holds at once."""
        return scratch_bytes(self.schedule)

    def work_maps(self) -> list[WorkMap]:
        return work_maps(self.schedule, set(self.fusion.inputs), self.fusion.outputs)

    def unproved_write(self) -> str | None:
        """None if the schedule shows that each element of the outputs is written once."""
        updated = {output for output, source in self.aliases.items() if (output, source) not in self.may_alias}
        return unproved_write(self.schedule, self.fusion.outputs, updated)

    def schedule_lines(self) -> list[str]:
        return list(schedule_lines(self.schedule))


def scratch_bytes(schedule: Schedule) -> int:
    def own(node: Node) -> int:
        if isinstance(node, Allocate) and node.storage is Storage.SCRATCH:
            return node.shape.bytes
        return node.transfers.scratch_bytes if isinstance(node, Fetch) else 0

    return max((own(node) + scratch_bytes(node.body) for node in schedule if isinstance(node, Parent)), default=0)


@frozen
class KernelArgument:
    """One buffer. No two arguments of a kernel overlap, unless both are only read."""

    shape: Shape
    alignment: int
    written: bool


@frozen
class KernelSpec:
    """A kernel's interface. Its arguments are the inputs, the outputs that alias no input, and the temporaries."""

    name: str
    arguments: tuple[KernelArgument, ...]
    work: WorkDimensions
    index_bits: int = 64


@frozen
class KernelDefinition:
    """A named MLIR module that holds the function `spec.name`."""

    spec: KernelSpec
    module: ir.Module
