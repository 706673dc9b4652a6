"""Each launch of a module in the user's terms: the line and the layer that it came from, and how often it runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from emitters.ir.fusion import Fusion
from fusion.planning.steps import Block, Control, Launch, View
from hlo.ir import Instruction, map_computations
from hlo.passes.dissolve import dissolve_fusions
from hlo.passes.inline import inline
from hlo.passes.simplify.induction import constant_trips
from hlo.provenance import Rank, Source


class Origin(NamedTuple):
    """`runs` is for one call of the module. Unless it is `exact`, an unknown loop or a branch has counted once."""

    source: Source
    runs: int = 1
    exact: bool = True


def origins(block: Block) -> dict[Fusion | Instruction, Origin]:
    """For the fusion of each launch, and for each foreign call."""
    return dict(_origins(block, Origin(Source())))


def _origins(block: Block, outer: Origin) -> Iterator[tuple[Fusion | Instruction, Origin]]:
    for step, own in zip(block.steps, _step_sources(block), strict=True):
        origin = outer._replace(source=own.called_from(outer.source))
        if isinstance(step, Launch):
            yield step.plan.fusion, origin
        elif isinstance(step, Control) and step.instruction.opcode == "custom_call":
            yield step.instruction, origin
        elif isinstance(step, Control):
            trips = _trips(step.instruction) if step.instruction.opcode == "while" else None
            counts = [1] * len(step.blocks) if trips is None else [trips + 1, trips]
            for inner, count in zip(step.blocks, counts, strict=True):
                yield from _origins(inner, Origin(origin.source, outer.runs * count, outer.exact and trips is not None))


def _trips(loop: Instruction) -> int | None:
    """In an optimised dump, the counter is stepped and tested inside fusions."""
    if not any(op.opcode == "fusion" for op in loop["condition"].instructions + loop["body"].instructions):
        return constant_trips(loop)
    return constant_trips(loop.replace(**map_computations(loop.attributes, lambda c: inline(dissolve_fusions(c)))))


def _step_sources(block: Block) -> list[Source]:
    """A step that a compiler made up, such as a copy, takes the source of what reads it or else of what it reads."""
    sources, reads, defines = [], [], []
    for step in block.steps:
        if isinstance(step, Launch):
            source, read, defined = fusion_source(step.plan.fusion), step.plan.fusion.inputs, step.plan.fusion.outputs
        elif isinstance(step, View):
            source, read, defined = Source(), (step.source,), (step.result,)
        else:
            source, read = step.instruction.source or Source(), step.instruction.operands
            defined = tuple(filter(None, step.results))
        sources.append(source)
        reads.append(read)
        defines.append(defined)
    numbers = range(len(sources))
    for order, asks, tells in ((reversed(numbers), defines, reads), (numbers, reads, defines)):
        known: dict[Instruction, Source] = {}
        for number in order:
            if sources[number].rank < Rank.INSTALLED:
                sources[number] = next((known[value] for value in asks[number] if value in known), sources[number])
            if sources[number].rank >= Rank.INSTALLED:
                known.update(dict.fromkeys(tells[number], sources[number]))
    return sources


def working_ops(fusion: Fusion) -> list[Instruction]:
    """Those that depend on an input, if any do. Equal constants are shared across layers, so their sources mislead."""
    working = dict.fromkeys(fusion.inputs)
    for op in fusion.instructions:
        if not working.keys().isdisjoint(op.operands):
            working[op] = None
    return list(working)[len(fusion.inputs) :] or fusion.instructions


def fusion_source(fusion: Fusion) -> Source:
    """The source of the op that stands for the fusion: a product or a reduction, or else its last arithmetic."""

    def weight(op: Instruction) -> tuple[int, ...]:
        source, product = op.source or Source(), op.opcode in ("dot", "convolution", "attention", "attention_gradient")
        largest = max(value.shape.size for value in (op, *op.operands)) if op.kind in ("reduction", "hero") else 0
        return source.rank, product, largest, bool(source.layer), op.kind == "elementwise"

    best = max(reversed(working_ops(fusion)), key=weight, default=None)
    return best.source if best and best.source else Source()
