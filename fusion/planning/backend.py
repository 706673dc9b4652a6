"""What the planner asks of a backend, beyond what the emitters do."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from mlir import ir

from emitters.ir.backend import Backend
from emitters.ir.target import Tuning, Variant
from fusion.planning.steps import Block
from hlo.ir import Computation, Instruction


class PlanningBackend(Backend):
    relays_records: ClassVar[bool]  # whether an array of short records may be stored field by field

    @abstractmethod
    def prepare(self, computation: Computation) -> Computation:
        """Rewrite a computation into what the emitters do well, before fusions are formed."""

    @abstractmethod
    def text_of(self, kernels: Sequence[ir.Module]) -> str:
        """Kernels of the current context as users are shown them. They are consumed."""

    @abstractmethod
    def form_loops(self, entry: Computation) -> Computation:
        """Rewrite the loops, at any depth, into the forms that this kind of machine runs best."""

    def inside(self, op: Instruction) -> Self:
        """The backend that plans the computations of a `while` or a `case`."""
        if "parallel" in op.attributes:  # each thread runs whole trips
            alone = self.tuned(Tuning(min(self.config.variant, Variant.VECTOR)))
            return replace(alone, config=replace(alone.config, threads=1), in_team=False)
        repeats = op.attributes.get("repeats", self.repeats)
        return replace(self, repeats=repeats, in_team=self.in_team or op.opcode == "while")

    def finish_loop(self, blocks: Sequence[Block]) -> tuple[Block, ...]:
        """The condition and the body of a `while`, with the choices that concern all their kernels."""
        return tuple(blocks)

    def prepare_formed(self, body: Computation) -> Computation:
        """The same for a fusion that arrives formed, which is kept as it is if it can be."""
        return body
