"""A compiled module as plain data: everything that is needed to run it, and nothing that is tied to a process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fusion.runtime.library import ObjectCode
    from hlo.ir import Instruction
    from hlo.shape import Shape
    from indexing.work import WorkDimensions


@dataclass(frozen=True)
class KernelSummary:
    name: str
    emitter: str
    work_dimensions: WorkDimensions


@dataclass(frozen=True, repr=False)
class Artifact:
    """`constants` is the constant pool, and `scratch_bytes` the most stack that a kernel takes on all its threads."""

    name: str
    parameters: tuple[Shape, ...]
    results: tuple[Shape, ...]
    code: ObjectCode
    constants: bytes
    arena_bytes: int
    scratch_bytes: int
    kernels: tuple[KernelSummary, ...]
    foreign_sites: tuple[Instruction, ...]
