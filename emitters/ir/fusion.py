"""A fusion as the emitters receive it: stages of instructions between buffers."""

from __future__ import annotations

from functools import cached_property

from hlo.frozen import frozen
from hlo.ir import Computation, Instruction, copied, post_order, structural_key
from hlo.ops import parameter
from hlo.shape import Shape


def producer(value: Instruction) -> Instruction:
    """The op that computes `value`."""
    return value.operands[0] if value.opcode == "get_tuple_element" else value


@frozen(eq=False)
class Stage:
    """One function of a partitioned fusion: values that are computed by one loop nest and then stored.

    `results` are the stored values. `inputs` are the stored values that they are computed from, and everything in
    between is computed in registers. `heroes` decide the loops: they are the results themselves, or for an op with
    several results that op, whose results are its live `get_tuple_element`s.
    """

    results: tuple[Instruction, ...]
    inputs: tuple[Instruction, ...]

    @cached_property
    def heroes(self) -> tuple[Instruction, ...]:
        return tuple(dict.fromkeys(map(producer, self.results)))

    @property
    def hero(self) -> Instruction:
        return self.heroes[0]

    @cached_property
    def stored(self) -> frozenset[Instruction]:
        return frozenset(self.inputs)

    @cached_property
    def instructions(self) -> list[Instruction]:
        """What this stage computes, operands first."""
        return [instruction for instruction in post_order(self.results, self.stored) if instruction not in self.stored]

    def __repr__(self) -> str:
        return f"Stage({', '.join(r.name for r in self.results)} <- {', '.join(i.name for i in self.inputs)})"


@frozen(eq=False)
class Fusion:
    """What one kernel computes. A stage reads the fusion's `inputs` and the results of earlier stages.

    `outputs` are the results that are needed outside. `layouts` names the inputs and results that are not row-major.
    """

    name: str
    stages: tuple[Stage, ...]
    outputs: tuple[Instruction, ...]
    layouts: tuple[tuple[Instruction, tuple[int, ...]], ...] = ()

    @cached_property
    def results(self) -> tuple[Instruction, ...]:
        return tuple(result for stage in self.stages for result in stage.results)

    @cached_property
    def inputs(self) -> tuple[Instruction, ...]:
        results = set(self.results)
        return tuple(dict.fromkeys(i for stage in self.stages for i in stage.inputs if i not in results))

    @cached_property
    def instructions(self) -> list[Instruction]:
        return list(dict.fromkeys(instruction for stage in self.stages for instruction in stage.instructions))

    def stored_shape(self, value: Instruction) -> Shape:
        """The shape of an input or a result, with its layout in memory."""
        layout = next((layout for owner, layout in self.layouts if owner is value), None)
        return Shape(value.dtype, value.dims, layout)

    @cached_property
    def key(self) -> bytes:
        """A digest that two fusions share only if the same kernel serves both."""
        structure = (
            [len(stage.results) for stage in self.stages],
            [self.results.index(output) for output in self.outputs],
            [self.stored_shape(value).layout for value in (*self.inputs, *self.results)] if self.layouts else None,
        )
        return structural_key(self.results, self.inputs, structure)

    def as_computation(self) -> Computation:
        """The fusion on its own, for printing and analysis."""
        new = {value: parameter(n, self.stored_shape(value), value.name) for n, value in enumerate(self.inputs)}
        return Computation(self.name, tuple(new.values()), copied(self.outputs, new))

    def __repr__(self) -> str:
        return f"Fusion({self.name}: {'; '.join(map(repr, self.stages))})"
