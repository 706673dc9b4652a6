"""Whether a coupled loop gains from threads, which is decided for all its kernels together.

Each thread keeps its rows in its own cache from one kernel to the next. A kernel that runs on one thread pulls them all
to that thread, and the next fork deals them out again, which can cost more than the threads save.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emitters.ir.target import Config, Variant
from emitters.model.machines import machine_of
from emitters.model.threads import dealt_loops
from emitters.model.work import bytes_read, touched
from fusion.planning.steps import Block, Launch, Step, View
from hlo.ir import Instruction


def with_team_or_alone(blocks: Sequence[Block], config: Config) -> tuple[Block, ...]:
    """A loop's condition and body, with all their kernels on one thread if that is faster. No schedule changes."""
    machine, launches = machine_of(config.target), [s for b in blocks for s in b.steps if isinstance(s, Launch)]
    if config.threads < 2 or len(launches) < 2:
        return tuple(blocks)
    forks = {s: [(time, d.threads) for time, d in dealt_loops(s.plan.schedule, config) if d] for s in launches}
    saved = sum(time - time / n - machine.fork_cycles(n) for each in forks.values() for time, n in each)
    if not (threads := max((n for each in forks.values() for _, n in each), default=0)):
        return tuple(blocks)
    moved = _moved_bytes(blocks, {step: bool(each) for step, each in forks.items()}, config) * (1 - 1 / threads)
    if not moved or saved > 2 * moved / machine.moved_bytes:  # there and back
        return tuple(blocks)
    return tuple(replace(block, steps=tuple(map(_alone, block.steps))) for block in blocks)


def _moved_bytes(blocks: Sequence[Block], threaded: dict[Launch, bool], config: Config) -> int:
    """Of the arrays that the loop writes and that fit a cache, the part that both kinds of kernel touch."""
    condition, body = (block.computation for block in blocks)
    same = {step.result: step.source for block in blocks for step in block.steps if isinstance(step, View)}
    for own, tested, root in zip(body.parameters, condition.parameters, body.roots, strict=True):
        if root.opcode != "parameter":
            same[own] = same[tested] = root

    def array_of(value: Instruction) -> Instruction:
        seen = set()
        while value in same and value not in seen:
            seen.add(value)
            value = same[value]
        return value

    written: dict[Instruction, dict[bool, int]] = {value: {} for s in threaded for value in s.plan.fusion.outputs}
    for step, is_threaded in threaded.items():
        fusion = step.plan.fusion
        parts = [(value, bytes_read(value, fusion.instructions)) for value in fusion.inputs if value.dims]
        for value, size in [*parts, *((value, touched(value).shape.bytes) for value in fusion.outputs)]:
            if (sizes := written.get(array_of(value))) is not None:
                sizes[is_threaded] = max(size, sizes.get(is_threaded, 0))
    shared = (min(sizes.values()) for sizes in written.values() if len(sizes) > 1)
    return sum(size for size in shared if size <= config.target.l2_bytes)


def _alone(step: Step) -> Step:
    """A tuning record's choice stands."""
    if not isinstance(step, Launch) or step.plan.tuning.variant is not None:
        return step
    return Launch(replace(step.plan, tuning=replace(step.plan.tuning, variant=Variant.VECTOR)))
