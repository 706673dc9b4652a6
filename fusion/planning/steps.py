"""A module as ordered steps on values, before the values have buffers.

A value is an `Instruction` with one result. Parameters and constants are values that no step defines. From here on
only a value's size in bytes matters: whoever reads it agrees with its writer on the layout.
"""

from __future__ import annotations

from typing import NamedTuple

from emitters.ir.plan import KernelPlan
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction


class Trips(NamedTuple):
    """The attribute `parallel` of a `while`.

    Its first carry counts `total` trips from 0 as an s32, and the others are invariant, or written apart and never
    read. With `overlap` the last two trips write the same values to some elements, and so stay on one thread.
    """

    total: int
    cycles: int  # of one trip, as an estimate
    overlap: bool = False


@frozen(eq=False)
class Launch:
    """One kernel. It reads `plan.fusion.inputs` and defines `plan.fusion.outputs`."""

    plan: KernelPlan


@frozen(eq=False)
class View:
    """`result` is the same bytes as `source`."""

    result: Instruction
    source: Instruction


@frozen(eq=False)
class Control:
    """A `while` with its condition and body, a `case` with its branches, or a `custom_call` with no blocks.

    It reads the instruction's operands. `results` has the value for each of its results, or None for an unused one.
    """

    instruction: Instruction
    results: tuple[Instruction | None, ...]
    blocks: tuple[Block, ...] = ()


Step = Launch | View | Control


@frozen(eq=False)
class Block:
    """Steps that lead from a computation's parameters to its roots."""

    computation: Computation
    steps: tuple[Step, ...]
