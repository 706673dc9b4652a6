"""A module, once everything about it is decided."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder.core import new_context
from fusion.planning.backend import PlanningBackend
from fusion.planning.buffers import assign_buffers
from fusion.planning.kernels import SharedKernel, share_kernels
from fusion.planning.program import Program
from fusion.planning.steps import Block, Launch
from hlo.frozen import frozen
from hlo.ir import Computation, Module


@frozen(eq=False)
class Planned:
    """Everything that is decided about a module before any MLIR exists. `module` has the signature that callers see."""

    module: Module
    block: Block
    program: Program
    kernels: tuple[SharedKernel, ...]
    backend: PlanningBackend

    @staticmethod
    def of(module: Module, block: Block, backend: PlanningBackend, donated: Mapping[int, int] | None = None) -> Planned:
        program = assign_buffers(block, donated)
        return Planned(module, block, program, share_kernels(program), backend)

    @property
    def config(self) -> Config:
        return self.backend.config

    def configured(self, **changes: Any) -> Planned:
        """The same plans, to be lowered under other options."""
        return replace(self, backend=replace(self.backend, config=replace(self.config, **changes)))

    def alone(self, kernel: SharedKernel) -> Planned:
        """A program of one kernel, whose parameters are the kernel's inputs."""
        fusion = kernel.plan.fusion
        computation = Computation(kernel.name, fusion.inputs, fusion.outputs)
        return Planned.of(Module(kernel.name, computation), Block(computation, (Launch(kernel.plan),)), self.backend)

    def emit_kernel(self, kernel: SharedKernel) -> ir.Module:
        """The kernel's MLIR, in the current context."""
        return self.backend.lower(kernel.plan, kernel.symbol, kernel.alignments).module

    def kernel_text(self, *numbers: int) -> str:
        with new_context(), ir.Location.unknown():
            return self.backend.text_of([self.emit_kernel(self.kernels[number]) for number in numbers])
