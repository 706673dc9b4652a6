"""A compiled module as plain data: everything that is needed to run it, and nothing that is tied to a process."""

from __future__ import annotations

from dataclasses import field
from typing import TYPE_CHECKING, NamedTuple

from hlo.frozen import frozen

if TYPE_CHECKING:
    from fusion.runtime.library import ObjectCode
    from hlo.ir import Instruction
    from hlo.provenance import Source
    from hlo.shape import Shape
    from indexing.work import WorkDimensions


@frozen
class KernelSummary:
    name: str
    emitter: str
    work_dimensions: WorkDimensions


class LaunchSummary(NamedTuple):
    """A place in the driver that is timed: a call of kernel number `kernel`, or with None a foreign call."""

    kernel: int | None
    name: str
    emitter: str
    source: Source


class LoopSummary(NamedTuple):
    name: str
    source: str
    form: str

    def __str__(self) -> str:
        return f"loop {self.name}{f' at {self.source}' if self.source else ''}: {self.form}"


class Work(NamedTuple):
    """Of one call. The flops include the transcendentals."""

    flops: int = 0
    transcendentals: int = 0
    bytes: int = 0


@frozen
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
    work: Work = field(default=Work(), kw_only=True)
    loops: tuple[LoopSummary, ...] = field(default=(), kw_only=True)
    timed: tuple[LaunchSummary, ...] = field(default=(), kw_only=True)  # only of profiled code
