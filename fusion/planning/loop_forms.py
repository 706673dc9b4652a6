"""What became of each loop, for `explain` and the log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusion.planning.steps import Block, Control
from fusion.runtime.artifact import LoopSummary
from hlo.ir import Instruction


def loop_forms(block: Block, places: Mapping[Instruction, str]) -> Iterator[LoopSummary]:
    """In the order of the text. The loops over tiles are left out, since the loops in them say so.

    `places` has further words on where some of them run.
    """
    pending = list(reversed(block.steps))
    while pending:
        if isinstance(step := pending.pop(), Control):
            op = step.instruction
            if (form := op.attributes.get("form")) or (form is None and op in places):
                yield LoopSummary(op.name, str(op.source), "; ".join(filter(None, (form, places.get(op)))))
            pending += reversed([each for inner in step.blocks for each in inner.steps])
