"""What an emitter decides before it emits anything, and what it hands back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from emitters.ir.fusion import Fusion
from emitters.ir.target import Config, Tuning
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.work import WorkDimensions

if TYPE_CHECKING:
    from mlir import ir

    from emitters.values.kernel import KernelBuilder


@dataclass(frozen=True)
class Refusal:
    """Why an emitter passes a fusion on to the next one."""

    reason: str


@dataclass(frozen=True)
class KernelPlan:
    """How a fusion becomes a kernel.

    `schedule` is the emitter's own frozen record of its choices. `aliases` maps an output's number to the number of
    the input whose buffer it must be; the driver first copies an input that is still needed. `may_alias` lists the
    (output, input) pairs that are proved safe to share. `temporaries` are arrays that all work groups share, and
    `scratch_bytes` is the stack that each thread needs.
    """

    fusion: Fusion
    hero: Instruction
    work: WorkDimensions
    schedule: Any = None
    aliases: Mapping[int, int] = field(default_factory=dict)
    may_alias: tuple[tuple[int, int], ...] = ()
    temporaries: tuple[Shape, ...] = ()
    scratch_bytes: int = 0
    emitter: str = ""  # this and the rest are filled in by `dispatch.classify`
    refusals: tuple[tuple[str, str], ...] = ()
    tuning: Tuning = field(default_factory=Tuning)


@dataclass(frozen=True)
class Emitter:
    """With `claims`, an emitter from outside the package names the ops that it wants alone in a fusion."""

    name: str
    plan: Callable[[Fusion, Config], KernelPlan | Refusal]
    emit: Callable[[KernelPlan, KernelBuilder], None]
    claims: Callable[[Instruction], bool] | None = None


@dataclass(frozen=True)
class KernelArgument:
    """One buffer. No two arguments of a kernel overlap, unless both are only read."""

    shape: Shape
    alignment: int
    written: bool


@dataclass(frozen=True)
class KernelSpec:
    """A kernel's interface. Its arguments are the inputs, the outputs that alias no input, and the temporaries."""

    name: str
    arguments: tuple[KernelArgument, ...]
    work: WorkDimensions
    index_bits: int = 64


@dataclass(frozen=True)
class KernelDefinition:
    """A named MLIR module that holds the function `spec.name`."""

    spec: KernelSpec
    module: ir.Module
