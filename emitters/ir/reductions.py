"""How many elements a reduction folds, and whether that takes a loop."""

from __future__ import annotations

import itertools
import math

from hlo.ir import Instruction
from indexing.expr import Index, constant
from indexing.reads import range_sizes

_SHORT_FOLD = 12  # covers 3-vectors, 3x3 windows and the like
_WHOLE_ROW, _MANY_ROWS = 16, 256  # rows just short of a register do better with one in each lane too, if they are many


def fold_length(instruction: Instruction) -> int:
    """How many elements each result of a reduction folds."""
    return math.prod(range_sizes(instruction))


def is_unrolled(instruction: Instruction) -> bool:
    """Whether a reduction is short enough to be computed like an elementwise op, wherever it is needed."""
    length = fold_length(instruction)
    if _SHORT_FOLD < length < _WHOLE_ROW and instruction.opcode in ("reduce", "dot"):
        return instruction.shape.size >= _MANY_ROWS
    return length <= 4 or (length <= _SHORT_FOLD and instruction.shape.size >= length)


def folds(hero: Instruction) -> bool:
    """Whether a stage with this hero has loops that reduce."""
    return hero.kind == "reduction" and not is_unrolled(hero)


def range_points(instruction: Instruction) -> list[Index]:
    """Every point that one result of a reduction ranges over, in order."""
    return list(itertools.product(*([constant(k) for k in range(size)] for size in range_sizes(instruction))))
