"""What became of each loop, for `explain` and the log."""

from __future__ import annotations

from collections.abc import Iterator

from fusion.planning.steps import Block, Control
from fusion.runtime.artifact import LoopSummary


def loop_forms(block: Block) -> Iterator[LoopSummary]:
    """In the order of the text. The loops over tiles are left out, since the loops in them say so."""
    pending = list(reversed(block.steps))
    while pending:
        if isinstance(step := pending.pop(), Control):
            if form := step.instruction.attributes.get("form"):
                yield LoopSummary(step.instruction.name, str(step.instruction.source), form)
            pending += reversed([each for inner in step.blocks for each in inner.steps])
