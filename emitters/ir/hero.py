"""Finding the instruction that decides how a fusion is iterated."""

from __future__ import annotations

from emitters.ir.fusion import Fusion, Stage
from hlo.ir import Instruction

_HEROIC = ("concatenate", "transpose", "dynamic_update_slice")
_MANY_OPERANDS = 16  # an estimate


def is_wide_concatenate(op: Instruction) -> bool:
    """Whether `op` has too many operands for one loop body to choose among them."""
    return op.opcode == "concatenate" and len(op.operands) > _MANY_OPERANDS


def find_hero(fusion: Fusion) -> Instruction:
    """The first stage's reduction or other special op, or else the hero of the last stage."""
    special = (stage.hero for stage in fusion.stages if stage.hero.kind in ("reduction", "hero"))
    return next(special, None) or stage_hero(fusion.stages[-1])


def stage_hero(stage: Stage) -> Instruction:
    """The one notable op that the results reach through elementwise ops alone, which are then its epilogue.

    With none or several of them, it is the first result.
    """
    seen, stack, found = set(stage.inputs), list(stage.heroes), []
    while stack:
        op = stack.pop()
        if op not in seen:
            seen.add(op)
            if op.kind == "elementwise":
                stack.extend(op.operands)
            elif op.opcode in _HEROIC or op.kind in ("reduction", "hero"):
                found.append(op)
    return found[0] if len(found) == 1 else stage.hero
